"""Choosing the environment to run, from the module's argument, a data module and a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from ..core.errors import UserError
from .source import EnvSource
from .stored import refuse_stored_factory


@runtime_checkable
class HasEnvSource(Protocol):
    """A data module that says which environments to run."""

    source: EnvSource


@dataclass
class EnvChoice:
    """What `PPO` has been told about its environment.

    Attributes:
        env: The module's `env` argument.
        is_stored: Whether `env` came from a checkpoint, and not from the caller.
        trained_in: The name of the environment that trained the weights, or None for the built-in one.
    """

    env: str | Callable[..., Any] | None
    is_stored: bool = False
    trained_in: object = None

    def source(self, datamodule: object) -> EnvSource:
        if isinstance(datamodule, HasEnvSource):
            if self.env is not None and not self.is_stored:
                raise UserError("The environment is given twice. Leave model.env out, and use --data.path.")
            return datamodule.source
        if self.is_stored:
            refuse_stored_factory(self.env, 'load it with env="{}", or give the Trainer a GymDataModule')
        # Without an environment the built-in one runs, and its sizes may happen to fit another's agent.
        if self.env is None and self.trained_in is not None:
            raise UserError(
                f"The agent was trained in {self.trained_in}, and no environment is given. "
                "Give it as the model's env, or in a GymDataModule."
            )
        return EnvSource(self.env)
