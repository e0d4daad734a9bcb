"""Making gymnasium environments from what the user names. gymnasium is imported only when one is made."""

import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..core.errors import IMPORT_HINT, UserError

FACTORY = re.compile(r"[\w.]+:[\w.]+")
"""A factory's name. "module:Name-v0" is not one: that is gymnasium's way to name an id that a module registers."""
REGISTERING_MODULES = {
    "ALE/": "ale_py",
    "BabyAI-": "minigrid",
    "MiniGrid-": "minigrid",
    "Vizdoom": "vizdoom.gymnasium_wrapper",
}
"""The modules that register well-known ids, by the start of the id."""


@dataclass(frozen=True)
class EnvSource:
    """How to make environments. `env` is a gymnasium id, a factory or its "module:name", or None for `Beacon`."""

    env: str | Callable[..., Any] | None = None
    n_envs: int = 8
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str | None:
        """The name that a checkpoint records. It can recreate the environment, unless it names a local function."""
        if self.env is None or isinstance(self.env, str):
            return self.env
        return f"{getattr(self.env, '__module__', '')}:{getattr(self.env, '__qualname__', 'factory')}"

    @property
    def label(self) -> str:
        """The environment's name in messages."""
        return self.name or "Beacon"

    def make(self) -> Any:
        """Make one environment, or the vector environment that a factory returns."""
        import gymnasium

        try:
            made = self.factory()(**self.kwargs)
        except UserError:
            raise
        except (gymnasium.error.Error, ImportError, TypeError, KeyError, ValueError) as error:
            # An error inside the user's factory keeps its traceback. One from wrong arguments becomes a `UserError`.
            entered = error.__traceback__ is not None and error.__traceback__.tb_next is not None
            own = not isinstance(self.env, str) or FACTORY.fullmatch(self.env)
            if own and entered and not isinstance(error, gymnasium.error.Error):
                raise
            given = ""
            if self.kwargs:
                given = f" with {dict(self.kwargs)}"
            raise UserError(f"The environment {self.label} cannot be made{given}: {str(error).rstrip('.')}.") from error
        if not isinstance(made, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise UserError(f"{self.label} returned a {type(made).__name__}. It must return a gymnasium environment.")
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(made, name, None), gymnasium.Space):
                raise UserError(f"The environment {self.label} has no {name}. Set it to one of gymnasium.spaces.")
        return made

    def factory(self) -> Callable[..., Any]:
        import gymnasium

        from .beacon import Beacon

        if self.env is None:
            return Beacon
        if not isinstance(self.env, str):
            return self.env
        if not FACTORY.fullmatch(self.env):
            _register(self.env)
            # `Checked` takes the place of gymnasium's checker, which only warns, and only at the first step.
            return partial(gymnasium.make, self.env, disable_env_checker=True)
        try:
            return pkgutil.resolve_name(self.env)
        except ModuleNotFoundError as error:
            raise UserError(f"The factory {self.env} cannot be imported: {error}. {IMPORT_HINT}") from error
        except AttributeError as error:
            raise UserError(f"There is no factory {self.env}: {error}.") from error

    def rendering(self, made: Any) -> "EnvSource | None":
        """Return a source with `render_mode="rgb_array"`, or None if `made`, which this one made, cannot have it."""
        parameters = inspect.signature(self.factory()).parameters.values()
        takes_mode = any(each.name == "render_mode" or each.kind == each.VAR_KEYWORD for each in parameters)
        if not takes_mode or "rgb_array" not in made.metadata.get("render_modes", ()):
            return None
        return replace(self, kwargs={**self.kwargs, "render_mode": "rgb_array"})


def _register(env_id: str) -> None:
    import gymnasium

    for start, module in REGISTERING_MODULES.items():
        if env_id.startswith(start) and env_id not in gymnasium.registry:
            try:
                pkgutil.resolve_name(f"{module}:")
            except ImportError as error:
                package = module.partition(".")[0].replace("_", "-")
                raise UserError(f"{env_id} needs {package} ({error}). Run pip install {package}.") from error
