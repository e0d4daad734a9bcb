"""The environment that `PPO` learns in."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from ...lit_models.core.errors import require_at_least
from ...lit_models.core.io.checkpoint import to_plain_data
from ...lit_models.ppo import EnvSource, refuse_stored_factory, refuse_stored_kwargs
from ..base import OnlineDataModule


class GymDataModule(OnlineDataModule):
    """Specifies the gymnasium environments for `PPO`, which steps them itself.

    Args:
        path: A gymnasium id such as CartPole-v1, or a factory function (in a config, its "module:name"). A factory
            returns an environment, or a vector environment with `SAME_STEP` autoreset. None uses a built-in
            environment.
        n_envs: Environments per device, unless the factory returns a vector environment.
        env_kwargs: Arguments for `gymnasium.make` or the factory.
    """

    pipeline = "ppo"

    def __init__(
        self, path: str | Callable[..., Any] | None = None, n_envs: int = 8, env_kwargs: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        require_at_least(1, n_envs=n_envs)
        self.source = EnvSource(path, n_envs, env_kwargs or {})
        self.save_hyperparameters(logger=False)
        self.hparams.update(to_plain_data({"path": self.source.name, "env_kwargs": env_kwargs}))

    @classmethod
    def check_stored_arguments(cls, arguments: Mapping[str, Any]) -> None:
        refuse_stored_factory(arguments.get("path"))
        refuse_stored_kwargs(arguments.get("env_kwargs"), "give all of --data.env_kwargs again")

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """Load as Lightning does. A factory, or arguments that may name code, must be given again."""
        data = super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        if "path" not in kwargs:
            refuse_stored_factory(data.source.name, 'load it with path="{}"')
        if "env_kwargs" not in kwargs:
            refuse_stored_kwargs(data.source.kwargs, "load it with env_kwargs=...")
        return data
