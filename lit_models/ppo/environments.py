"""Making gymnasium environments, and stepping several at once. gymnasium is imported only when one is made."""

import json
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ..core.errors import IMPORT_HINT, UserError
from .layout import Layout

_FACTORY = re.compile(r"[\w.]+:[\w.]+")


def refuse_stored_factory(env: object) -> None:
    """A checkpoint may name an environment, but not a function to call, such as `os:system`."""
    if env is not None and not isinstance(env, str):
        raise UserError("The checkpoint's environment is not a name. Use another copy.")
    if env and _FACTORY.fullmatch(env) and not _is_environment_class(env):
        raise UserError(
            f"The checkpoint would have {env} called to make its environment. A file is not trusted with that: "
            f"if you trust it, give --data.path {env} (or --model.env)."
        )


def _is_environment_class(name: str) -> bool:
    import gymnasium

    try:
        return issubclass(pkgutil.resolve_name(name), gymnasium.Env)
    except (ImportError, AttributeError, TypeError, ValueError):
        return False


class Spaces(NamedTuple):
    """The sizes that a network must have. `action_size` is the number of logits, or of continuous dimensions."""

    observation_size: int
    action_size: int
    continuous: bool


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

    def make(self, flatten: bool = True) -> Any:
        """Make one environment, or the vector environment from a factory. `flatten` makes observations a Box."""
        import gymnasium

        from .beacon import Beacon
        from .wrappers import Flattened

        try:
            made = self.factory()(**self.kwargs) if self.env is not None else Beacon()
        except UserError:
            raise
        except (gymnasium.error.Error, ImportError, TypeError, KeyError, ValueError) as error:
            # An error inside the user's factory keeps its traceback. One from wrong arguments becomes a `UserError`.
            entered = error.__traceback__ is not None and error.__traceback__.tb_next is not None
            own = not isinstance(self.env, str) or _FACTORY.fullmatch(self.env)
            if own and entered and not isinstance(error, gymnasium.error.Error):
                raise
            given = f" with {dict(self.kwargs)}" if self.kwargs else ""
            raise UserError(f"The environment {self.env} cannot be made{given}: {str(error).rstrip('.')}.") from error
        if isinstance(made, gymnasium.vector.VectorEnv):
            if made.metadata.get("autoreset_mode") != gymnasium.vector.AutoresetMode.SAME_STEP:
                raise UserError(
                    "The vector environment spends a step on each reset, which would be trained on. Build it with "
                    "autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP, or return a single environment."
                )
            if not isinstance(made.single_observation_space, gymnasium.spaces.Box):
                raise UserError("A vector environment's observations must be a Box. Wrap each in FlattenObservation.")
            return made
        if not isinstance(made, gymnasium.Env):
            raise UserError(f"{self.env} returned a {type(made).__name__}. It must return a gymnasium environment.")
        boxed = isinstance(made.observation_space, gymnasium.spaces.Box)
        return made if boxed or not flatten else Flattened(made)

    def factory(self) -> Callable[..., Any]:
        import gymnasium

        if not isinstance(self.env, str):
            assert self.env is not None
            return self.env
        # "module:Name-v0" is gymnasium's own way to name an environment that a module registers.
        if not _FACTORY.fullmatch(self.env):
            return partial(gymnasium.make, self.env)
        try:
            return pkgutil.resolve_name(self.env)
        except ModuleNotFoundError as error:
            raise UserError(f"The factory {self.env} cannot be imported: {error}. {IMPORT_HINT}") from error
        except AttributeError as error:
            raise UserError(f"There is no factory {self.env}: {error}.") from error

    def vector(self, count: int) -> Any:
        import gymnasium

        first = self.make()
        if isinstance(first, gymnasium.vector.VectorEnv):
            return first
        makers = [lambda: first, *[self.make] * (count - 1)]
        return gymnasium.vector.SyncVectorEnv(
            makers, copy=False, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP
        )


@runtime_checkable
class HasEnvSource(Protocol):
    """A data module that says which environments to run."""

    source: EnvSource


@runtime_checkable
class SavableEnv(Protocol):
    """An environment whose state can go into a checkpoint, so that its episode continues after a resume."""

    def state_dict(self) -> dict[str, Any]: ...


def for_environment(space: Any, actions: np.ndarray) -> np.ndarray:
    """Convert the network's actions to the environment's action space."""
    import gymnasium

    if isinstance(space, gymnasium.spaces.Discrete):
        return actions + space.start
    if isinstance(space, gymnasium.spaces.MultiDiscrete):
        return (actions.reshape(-1, *space.shape) + space.start).astype(space.dtype)
    shaped = np.nan_to_num(actions).reshape(-1, *space.shape)
    shaped = shaped if np.issubdtype(space.dtype, np.floating) else shaped.round()
    return shaped.clip(space.low, space.high).astype(space.dtype)


class Step(NamedTuple):
    """One step's results. At an episode's end, `next_observations` are the final ones, not those after the reset."""

    next_observations: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Environments:
    """A vector environment, with the current observations and returns of its episodes."""

    def __init__(self, source: EnvSource, count: int) -> None:
        import gymnasium

        from .wrappers import CopyFinalObservation, Flattened

        self.vector = source.vector(count)
        self._wrapped: list[Any] = []
        self.is_reset = False
        seen = self.vector.single_observation_space
        if isinstance(inner := self.vector.unwrapped, gymnasium.vector.SyncVectorEnv):
            seen = inner.envs[0].env.observation_space if isinstance(inner.envs[0], Flattened) else seen
            inner.envs = [CopyFinalObservation(env) for env in inner.envs]
            self._wrapped = inner.envs if inner is self.vector else []
        self.count, self.actions = self.vector.num_envs, self.vector.single_action_space
        continuous = isinstance(self.actions, gymnasium.spaces.Box)
        if not (continuous or isinstance(self.actions, gymnasium.spaces.Discrete | gymnasium.spaces.MultiDiscrete)):
            raise UserError(f"The environment's actions are {self.actions}. PPO takes Discrete, MultiDiscrete or Box.")
        sizes = (gymnasium.spaces.flatdim(space) for space in (self.vector.single_observation_space, self.actions))
        self.spaces = Spaces(int(next(sizes)), int(next(sizes)), continuous)
        self.layout = Layout.of(seen, self.actions)
        # Images stay in uint8, so that a rollout takes a quarter of the memory.
        is_bytes = self.layout.pictures and self.vector.single_observation_space.dtype == np.uint8
        self._dtype: Any = np.uint8 if is_bytes else np.float32

    def _flat(self, observations: Any) -> np.ndarray:
        return np.array(observations, self._dtype).reshape(self.count, -1)

    def reset(self, seed: int) -> None:
        """Environment i is seeded with seed + i."""
        self.observations, self.returns = self._flat(self.vector.reset(seed=seed)[0]), np.zeros(self.count)
        self.is_reset = True
        self.discounted = np.zeros(self.count)
        """Each episode's running discounted return, which reward normalisation updates."""

    def for_environment(self, actions: np.ndarray) -> np.ndarray:
        return for_environment(self.actions, actions)

    def step(self, actions: np.ndarray, finished: list[tuple[int, float]]) -> Step:
        """Step all environments. For each episode that ends, append (environment index, return) to `finished`."""
        observations, rewards, terminated, truncated, info = self.vector.step(self.for_environment(actions))
        self.observations = following = self._flat(observations)
        self.returns += rewards
        if "final_obs" in info:
            following = following.copy()
            for number in np.flatnonzero(terminated | truncated):
                following[number] = np.ravel(info["final_obs"][number])
                finished.append((int(number), float(self.returns[number])))
                self.returns[number] = 0
        return Step(following, np.array(rewards, np.float32), np.array(terminated), np.array(truncated))

    def _savable(self) -> list[Any]:
        """Return the environments if all are savable. Only the outermost wrapper counts, as wrappers have state too."""
        members = [wrapper.env for wrapper in self._wrapped] or [None]
        return members if all(isinstance(env, SavableEnv) for env in members) else []

    def state_dict(self) -> dict[str, Any] | None:
        """Return the environments' state, or None before the first reset and if they have no `state_dict`."""
        if not self.is_reset:
            return None
        # Store generator states as JSON, because their integers are too large for a weights-only load.
        states = [(env.state_dict(), json.dumps(env.np_random.bit_generator.state)) for env in self._savable()]
        arrays = ("observations", "returns", "discounted")
        return {"envs": states} | {name: getattr(self, name).tolist() for name in arrays} if states else None

    def load_state_dict(self, state: dict[str, Any] | None) -> bool:
        """Restore the environments' state, and return whether their episodes could be resumed."""
        if state is None or len(state["envs"]) != len(self._savable()):
            return False
        for env, (own, generator) in zip(self._savable(), state["envs"], strict=True):
            env.load_state_dict(own)
            env.np_random.bit_generator.state = json.loads(generator)
        self.observations, self.returns = self._flat(state["observations"]), np.array(state["returns"])
        self.discounted = np.array(state.get("discounted", self.discounted))
        return True


class PlaceholderLoader:
    """A dataloader for a module that generates its own data. Each empty batch triggers one update or one evaluation."""

    def __init__(self, length: int = 10) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return ({} for _ in range(self.length))

    def state_dict(self) -> dict[str, Any]:
        """Return an empty state. Having this method tells Lightning that resuming within an epoch is safe."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
