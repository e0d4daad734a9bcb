"""Playing whole episodes with a trained policy: their returns, and a video of one."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..core.errors import UserError, warn
from ..core.randomness import derive_seed
from .environments import Environments
from .frames import as_rgb, steps_per_second
from .source import EnvSource

LONGEST_EPISODE = 10_000
MOST_FRAMES = 2_000
DEFAULT_FPS = 30

Policy = Callable[[np.ndarray], np.ndarray]


def evaluation_seed(run_seed: int, is_test: bool) -> int:
    """Validation chooses `best.ckpt`, so tests and predictions play other episodes."""
    return derive_seed(run_seed, is_test) % 2**31


def evaluate_policy(source: EnvSource, act: Policy, episodes: int, seed: int) -> list[float]:
    """The returns of this many episodes. Each environment plays a fixed number, so short ones are not favoured."""
    envs = Environments(source, episodes)
    finished = list[tuple[int, float]]()
    envs.reset(seed)
    returns: list[list[float]] = [[] for _ in range(envs.count)]
    each = math.ceil(episodes / envs.count)
    longest = max(LONGEST_EPISODE, _time_limit(envs))
    for _ in range(longest * each):
        envs.step(act(envs.observations), finished)
        while finished:
            number, total = finished.pop()
            returns[number].append(total)
        if min(map(len, returns)) >= each:
            break
    else:
        warn(
            f"Some episodes were cut after {longest:,} steps. Give the environment a time limit, as with "
            """--data.env_kwargs '{"max_episode_steps": 200}'."""
        )
        for own, unfinished in zip(returns, envs.returns, strict=True):
            own.extend([float(unfinished)] * each)
    envs.vector.close()
    interleaved = []
    for episode in range(each):
        interleaved += [own[episode] for own in returns]
    return interleaved[:episodes]


def _described_env(envs: Environments) -> Any:
    """Return the environment whose spec and metadata count: a member, unless they run in other processes."""
    if envs.members:
        return envs.members[0]
    return envs.vector


def _time_limit(envs: Environments) -> int:
    """Return the steps after which the environment says that it ends an episode, or 0 if it does not say."""
    spec = _described_env(envs).spec
    if spec is None:
        return 0
    if spec.max_episode_steps:
        return spec.max_episode_steps
    return spec.kwargs.get("max_num_frames_per_episode") or 0


def frame_rate(envs: Environments) -> float:
    rate = steps_per_second(_described_env(envs))
    if rate is None:
        return DEFAULT_FPS
    return rate


def rendering(source: EnvSource) -> Environments | None:
    """Make the environment with `render_mode="rgb_array"`, or return None if it does not support that."""
    envs = Environments(source, 1)
    if envs.vector.render_mode == "rgb_array":
        return envs
    envs.vector.close()
    drawing = source.rendering(envs.vector)
    if drawing is None:
        return None
    try:
        envs = Environments(drawing, 1)
        envs.reset(0)
    except Exception as error:  # Some environments open their renderer here.
        raise UserError(f"The environment cannot draw itself: {error!r}") from error
    if envs.vector.render_mode == "rgb_array":
        return envs
    envs.vector.close()
    return None


def first_test_episode(source: EnvSource, act: Policy, run_seed: int) -> tuple[Iterator[np.ndarray], float] | None:
    """Return the episode's frames and frame rate, or None if the environment does not render."""
    envs = rendering(source)
    if envs is None:
        return None
    frames = episode_frames(envs, act, evaluation_seed(run_seed, is_test=True))
    return frames, frame_rate(envs)


def episode_frames(envs: Environments, act: Policy, seed: int) -> Iterator[np.ndarray]:
    """The first environment's pictures [H,W,3], one before each step of its first episode."""
    finished = list[tuple[int, float]]()
    try:
        envs.reset(seed)
        for _ in range(MOST_FRAMES):
            try:
                frame = envs.vector.render()[0]
            except Exception as error:  # A missing library or display fails in each renderer's own way.
                raise UserError(f"The environment cannot draw itself: {error!r}") from error
            yield as_rgb(frame, envs.source.label)
            envs.step(act(envs.observations), finished)
            if any(number == 0 for number, _ in finished):
                return
    finally:
        envs.vector.close()
