"""Playing whole episodes with a trained policy: their returns, and a video of one."""

from collections.abc import Callable, Iterator

import numpy as np

from ..core.errors import UserError, warn
from .environments import Environments
from .frames import as_rgb, steps_per_second
from .source import EnvSource

LONGEST_EPISODE = 10_000
MOST_FRAMES = 2_000
DEFAULT_FPS = 30

Policy = Callable[[np.ndarray], np.ndarray]


def evaluate_policy(source: EnvSource, act: Policy, episodes: int, seed: int) -> list[float]:
    """The returns of this many episodes. Each environment plays a fixed number, so short ones are not favoured."""
    envs = Environments(source, episodes)
    finished = list[tuple[int, float]]()
    envs.reset(seed)
    returns: list[list[float]] = [[] for _ in range(envs.count)]
    each = -(-episodes // envs.count)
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
        returns = [own + [float(total)] * each for own, total in zip(returns, envs.returns, strict=True)]
    envs.vector.close()
    return [own[episode] for episode in range(each) for own in returns][:episodes]


def _time_limit(envs: Environments) -> int:
    """Return the steps after which the environment says that it ends an episode, or 0 if it does not say."""
    spec = envs.members[0].spec if envs.members else envs.vector.spec
    if spec is None:
        return 0
    return spec.max_episode_steps or spec.kwargs.get("max_num_frames_per_episode") or 0


def frame_rate(envs: Environments) -> float:
    return steps_per_second(envs.members[0] if envs.members else envs.vector) or DEFAULT_FPS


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
