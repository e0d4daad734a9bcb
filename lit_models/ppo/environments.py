"""Stepping several gymnasium environments at once. gymnasium is imported only when they are made."""

import json
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ..core.distributed.worker_signals import ignore_external_signals
from ..core.errors import UserError
from .layout import Layout
from .source import EnvSource


class Spaces(NamedTuple):
    """The sizes that a network must have. `action_size` is the number of logits, or of continuous dimensions."""

    observation_size: int
    action_size: int
    continuous: bool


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
    if not np.issubdtype(space.dtype, np.floating):
        shaped = shaped.round()
    return shaped.clip(space.low, space.high).astype(space.dtype)


class Step(NamedTuple):
    """One step's results. At an episode's end, `next_observations` are the final ones, not those after the reset."""

    next_observations: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def _checked_vector(vector: Any, label: str) -> list[Any]:
    """Check the vector environment that a factory made. Return its members, if they run in this process."""
    import gymnasium

    from .wrappers import Checked

    if vector.metadata.get("autoreset_mode") != gymnasium.vector.AutoresetMode.SAME_STEP:
        raise UserError(
            "The vector environment spends a step on each reset, which would be trained on. Build it with "
            "autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP, or return a single environment."
        )
    if not isinstance(vector.single_observation_space, gymnasium.spaces.Box):
        raise UserError("A vector environment's observations must be a Box. Wrap each in FlattenObservation.")
    inner = vector.unwrapped
    if isinstance(inner, gymnasium.vector.AsyncVectorEnv):
        # `call` runs an attribute of each environment in its worker's process.
        inner.set_attr("ignore_external_signals", ignore_external_signals)
        inner.call("ignore_external_signals")
    if not isinstance(inner, gymnasium.vector.SyncVectorEnv):
        return []
    members = list(inner.envs)
    _require_copies(members, label)
    inner.envs = [Checked(env, label) for env in members]
    return members


def _vector_of(members: list[Any], label: str) -> Any:
    """Join single environments into a vector environment whose observations are a Box."""
    import gymnasium

    from .wrappers import Checked, Flattened, require_numbers

    space = members[0].observation_space
    require_numbers(space, label)
    _require_copies(members, label)
    wrapped: list[Any] = [Checked(env, label, keeps_info=False) for env in members]
    if not isinstance(space, gymnasium.spaces.Box):
        wrapped = [Flattened(env) for env in wrapped]
    return gymnasium.vector.SyncVectorEnv(
        [lambda env=env: env for env in wrapped],  # type: ignore[misc]
        copy=False,
        autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP,
    )


def _require_copies(members: list[Any], label: str) -> None:
    if len({id(env.unwrapped) for env in members}) < len(members):
        raise UserError(f"{label} returns the same environment each time. Make it build a new one on each call.")
    for env in members[1:]:
        for name in ("observation_space", "action_space"):
            first = getattr(members[0], name)
            other = getattr(env, name)
            if other != first:
                raise UserError(f"One copy of {label} has the {name} {first}, and another {other}. Make them alike.")


class Environments:
    """A vector environment, with the current observations and returns of its episodes."""

    def __init__(self, source: EnvSource, count: int) -> None:
        import gymnasium

        self.source = source
        self.is_reset = False
        made = source.make()
        if isinstance(made, gymnasium.vector.VectorEnv):
            self.members = _checked_vector(made, source.label)
            """The environments as their factory made them, or none if they run in other processes."""
            self.vector: Any = made
            seen = made.single_observation_space
        else:
            self.members = [made]
            while len(self.members) < count:
                self.members.append(source.make())
            self.vector = _vector_of(self.members, source.label)
            seen = made.observation_space
        self.count = self.vector.num_envs
        self.actions = self.vector.single_action_space
        continuous = isinstance(self.actions, gymnasium.spaces.Box)
        if not (continuous or isinstance(self.actions, gymnasium.spaces.Discrete | gymnasium.spaces.MultiDiscrete)):
            raise UserError(f"The environment's actions are {self.actions}. PPO takes Discrete, MultiDiscrete or Box.")
        observation_size = int(gymnasium.spaces.flatdim(self.vector.single_observation_space))
        action_size = int(gymnasium.spaces.flatdim(self.actions))
        self.spaces = Spaces(observation_size, action_size, continuous)
        self.layout = Layout.of(seen, self.actions)
        # Images stay in uint8, so that a rollout takes a quarter of the memory.
        self._dtype: Any = np.float32
        if self.layout.pictures and self.vector.single_observation_space.dtype == np.uint8:
            self._dtype = np.uint8

    def _flat(self, observations: Any) -> np.ndarray:
        """Return observations as [N,D]. This check also covers environments in other processes, and vector wrappers."""
        flat = np.array(observations, self._dtype).reshape(self.count, -1)
        if flat.shape[1] != self.spaces.observation_size:
            raise UserError(
                f"The environment {self.source.label} returned observations of {flat.shape[1]} numbers, but its "
                f"observation_space declares {self.spaces.observation_size}. Correct one of the two."
            )
        self._require_finite("an observation", flat)
        return flat

    def _require_finite(self, what: str, values: np.ndarray) -> None:
        if values.dtype.kind == "f" and np.count_nonzero(np.isfinite(values)) < values.size:
            raise UserError(
                f"The environment {self.source.label} returned {what} that is not finite in float32. Correct the "
                "environment, or replace such values in a wrapper."
            )

    def random_observations(self, seed: int, steps: int) -> np.ndarray:
        """Reset the environments, take random actions, and return what they show [steps·N,D]."""
        self.vector.action_space.seed(seed)
        observations, _ = self.vector.reset(seed=seed)
        seen = [self._flat(observations)]
        while len(seen) < steps:
            observations, *_ = self.vector.step(self.vector.action_space.sample())
            seen.append(self._flat(observations))
        return np.concatenate(seen)

    def reset(self, seed: int) -> None:
        """Environment i is seeded with seed + i."""
        observations, _ = self.vector.reset(seed=seed)
        self.observations = self._flat(observations)
        self.returns = np.zeros(self.count)
        self.is_reset = True
        self.discounted = np.zeros(self.count)
        """Each episode's running discounted return, which reward normalisation updates."""

    def for_environment(self, actions: np.ndarray) -> np.ndarray:
        return for_environment(self.actions, actions)

    def step(self, actions: np.ndarray, finished: list[tuple[int, float]]) -> Step:
        """Step all environments. For each episode that ends, append (environment index, return) to `finished`."""
        observations, rewards, terminated, truncated, info = self.vector.step(self.for_environment(actions))
        self.observations = self._flat(observations)
        following = self.observations
        rewards = np.asarray(rewards).reshape(self.count)
        self.returns += rewards
        rewards = rewards.astype(np.float32)
        self._require_finite("a reward", rewards)
        if "final_obs" in info:
            following = following.copy()
            for number in np.flatnonzero(terminated | truncated):
                following[number] = np.ravel(info["final_obs"][number])
                finished.append((int(number), float(self.returns[number])))
                self.returns[number] = 0
        return Step(following, rewards, np.array(terminated), np.array(truncated))

    def _savable(self) -> list[Any]:
        """Return the environments if all are savable. Only the outermost wrapper counts, as wrappers have state too."""
        is_wrapped = self.vector.unwrapped is not self.vector
        if is_wrapped or not all(isinstance(env, SavableEnv) for env in self.members):
            return []
        return self.members

    def state_dict(self) -> dict[str, Any] | None:
        """Return the environments' state, or None before the first reset and if they have no `state_dict`."""
        if not self.is_reset:
            return None
        # Store generator states as JSON, because their integers are too large for a weights-only load.
        states = [(env.state_dict(), json.dumps(env.np_random.bit_generator.state)) for env in self._savable()]
        if not states:
            return None
        return {
            "envs": states,
            "observations": self.observations.tolist(),
            "returns": self.returns.tolist(),
            "discounted": self.discounted.tolist(),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> bool:
        """Restore the environments' state, and return whether their episodes could be resumed."""
        if state is None or len(state["envs"]) != len(self._savable()):
            return False
        for env, (own, generator) in zip(self._savable(), state["envs"], strict=True):
            env.load_state_dict(own)
            env.np_random.bit_generator.state = json.loads(generator)
        self.observations = self._flat(state["observations"])
        self.returns = np.array(state["returns"])
        self.discounted = np.array(state.get("discounted", self.discounted))
        return True
