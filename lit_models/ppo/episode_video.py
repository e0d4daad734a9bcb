"""The pictures of one episode, from an environment that can draw itself."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..core.errors import UserError
from .environments import Environments, EnvSource

MOST_FRAMES, DEFAULT_FPS = 2_000, 30


def rendering(source: EnvSource) -> Environments | None:
    """The environment in the mode in which it renders arrays, or None if it has none."""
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


def episode_frames(envs: Environments, act: Callable[[np.ndarray], np.ndarray], seed: int) -> Iterator[np.ndarray]:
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
