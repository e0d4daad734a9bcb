"""An object model in a simulator: starting an episode, and stepping it by the world model's chunks."""

from dataclasses import replace

import numpy as np

from ...core.errors import warn
from ...objects import ObjectModel, ObjectWorlds
from .robot_state import RobotState


def start_objects(
    model: ObjectModel | None, picture: np.ndarray, robot: RobotState | None, is_recorded: bool
) -> ObjectWorlds | None:
    """Return the episode's world, or None if the world model must run it. An export's own start is never refused."""
    if model is None:
        return None
    if robot is None:
        warn("Without state=, the world model runs this episode, and not the object model that obeys the actions.")
        return None
    if is_recorded and not model.can_start_from(picture):
        warn("An object is not in view at this start, so the world model runs the episode.")
        return None
    worlds = ObjectWorlds.start(model, [picture], robot.values[None])
    if robot.history.action is None:
        return worlds
    return replace(worlds, history=robot.history)


def roll_out(
    worlds: ObjectWorlds, rows: np.ndarray, rows_per_frame: int, size: tuple[int, int]
) -> tuple[np.ndarray, ObjectWorlds]:
    """Take the rows [N,T,A], and return a frame after each `rows_per_frame` of them, uint8 [N,n,h,w,3]."""
    frames = []
    for first in range(0, rows.shape[1], rows_per_frame):
        worlds = worlds.after(rows[:, first : first + rows_per_frame])
        frames.append(worlds.pictures(size))
    return np.stack(frames, axis=1), worlds
