"""Return trips, where the camera leaves a view and comes back.

`test` uses them to evaluate a model's spatial memory.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.evaluation.return_trip import FIRST_VISIT, RETURN, trip_labels
from ...lit_models.world.geometry.cameras import Steps, view_overlap
from ...lit_models.world.inference.actions import align
from ..clips import Span
from ..loader import Batch
from ..sources.room import Room, camera_path

AWAY = 0.3
BACK = 0.7
"""The camera has left the first view when their overlap falls to `AWAY`, and has returned when it rises to `BACK`."""
VIEW_DISTANCE_STEPS = 8 / Steps().move
"""The viewing distance used to compute the overlap, in typical camera steps."""


def return_trips(room: Room, windows: Sequence[Span], first_latents: Tensor) -> Batch:
    """Build a `WorldBatch` of trips from the clips' first latents [B,1,C,h,w].

    `pixels` has only the evaluated frames.
    """
    trips = [_return_trip(room, window) for window in windows]
    batch = {}
    for key in trips[0]:
        batch[key] = torch.from_numpy(np.stack([trip[key] for trip in trips]))
    frames = batch["action"].shape[1]
    batch["video"] = first_latents.repeat(1, frames, 1, 1, 1)
    return batch


def _return_trip(room: Room, window: Span) -> dict[str, np.ndarray]:
    episode_path = room.path(window.episode)
    first_frame = window.start * room.STEP_FRAMES
    start = (*episode_path.position[first_frame].tolist(), episode_path.yaw[first_frame])
    labels = trip_labels(to_the_right=(window.episode + window.start) % 2 == 0)
    path = camera_path(start, labels, room.STEP_FRAMES)

    trip = align(room.path_controls(path), 1 + len(labels), room.STEP_FRAMES)
    relative_poses = trip["w2c"] @ np.linalg.inv(trip["w2c"][0])
    trip["w2c"] = relative_poses.astype(np.float32)
    trip["intrinsic"] = trip["intrinsic"].astype(np.float32)

    scored_frames = room.STEP_FRAMES * np.array([*RETURN, *FIRST_VISIT])
    views = room.views(window.episode, path.position[scored_frames], path.yaw[scored_frames])
    pixels = views.transpose(0, 3, 1, 2) / 127.5 - 1
    trip["pixels"] = pixels.astype(np.float32)
    return trip


def returns_to_first_view(w2c: np.ndarray, intrinsic: np.ndarray, origin: DataMetadata) -> np.ndarray:
    """Return a mask [T] of the latents where the camera is back at the first view after having left it."""
    relative_poses = w2c @ np.linalg.inv(w2c[0])
    poses = torch.tensor(relative_poses)[None].double()
    lenses = torch.tensor(intrinsic)[None].double()
    first_pose = poses[:, :1]
    first_lens = lenses[:, :1]
    radius = VIEW_DISTANCE_STEPS * origin.steps.move
    forward = view_overlap(poses, lenses, first_pose, first_lens, radius)
    backward = view_overlap(first_pose, first_lens, poses, lenses, radius)
    overlap = np.minimum(forward.flatten().numpy(), backward.flatten().numpy())
    has_left = np.minimum.accumulate(overlap) <= AWAY
    return has_left & (overlap >= BACK)
