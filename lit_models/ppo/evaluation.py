"""Playing whole episodes with a trained policy: their returns, and a video of one."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..core.errors import UserError, warn
from .environments import Environments, EnvSource

LONGEST_EPISODE, MOST_FRAMES, DEFAULT_FPS = 10_000, 2_000, 30

Policy = Callable[[np.ndarray], np.ndarray]


def evaluate_policy(source: EnvSource, act: Policy, episodes: int, seed: int) -> list[float]:
    """The returns of this many episodes. Each environment plays a fixed number, so short ones are not favoured."""
    envs, finished = Environments(source, episodes), list[tuple[int, float]]()
    envs.reset(seed)
    returns: list[list[float]] = [[] for _ in range(envs.count)]
    each = -(-episodes // envs.count)
    for _ in range(LONGEST_EPISODE):
        envs.step(act(envs.observations), finished)
        while finished:
            number, total = finished.pop()
            returns[number].append(total)
        if min(map(len, returns)) >= each:
            break
    else:
        warn(
            f"Some episodes were cut after {LONGEST_EPISODE:,} steps. Give the environment a time limit, as with "
            """--data.env_kwargs '{"max_episode_steps": 200}'."""
        )
        returns = [own + [float(total)] * each for own, total in zip(returns, envs.returns, strict=True)]
    envs.vector.close()
    return [own[episode] for episode in range(each) for own in returns][:episodes]


def rendering(source: EnvSource) -> Environments | None:
    """Make the environment with `render_mode="rgb_array"`, or return None if it does not support that."""
    envs = Environments(source, 1)
    if envs.vector.render_mode == "rgb_array":
        return envs
    envs.vector.close()
    taken = inspect.signature(source.factory()).parameters.values() if source.env is not None else ()
    can_be_told = any(parameter.name == "render_mode" or parameter.kind == parameter.VAR_KEYWORD for parameter in taken)
    if not can_be_told or "rgb_array" not in envs.vector.metadata.get("render_modes", ()):
        return None
    try:
        envs = Environments(replace(source, kwargs={**source.kwargs, "render_mode": "rgb_array"}), 1)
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
                frame = np.asarray(envs.vector.render()[0])
            except Exception as error:  # A missing library or display fails in each renderer's own way.
                raise UserError(f"The environment cannot draw itself: {error!r}") from error
            if frame.dtype != np.uint8 or frame.ndim not in (2, 3):
                raise UserError(f"The environment renders {frame.dtype} {list(frame.shape)}, and not a uint8 picture.")
            yield np.broadcast_to(np.atleast_3d(frame)[..., :3], (*frame.shape[:2], 3)).copy()
            envs.step(act(envs.observations), finished)
            if any(number == 0 for number, _ in finished):
                return
    finally:
        envs.vector.close()
