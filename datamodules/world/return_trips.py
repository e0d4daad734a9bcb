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
    trips = []
    for window in windows:
        own = room.path(window.episode)
        first = window.start * room.STEP_FRAMES
        labels = trip_labels(to_the_right=(window.episode + window.start) % 2 == 0)
        path = camera_path((*own.position[first].tolist(), own.yaw[first]), labels, room.STEP_FRAMES)
        trip = align(room.path_controls(path), 1 + len(labels), room.STEP_FRAMES)
        scored = room.STEP_FRAMES * np.array([*RETURN, *FIRST_VISIT])
        pixels = room.views(window.episode, path.position[scored], path.yaw[scored]).transpose(0, 3, 1, 2) / 127.5 - 1
        floats = {"w2c": trip["w2c"] @ np.linalg.inv(trip["w2c"][0]), "intrinsic": trip["intrinsic"], "pixels": pixels}
        trips.append(trip | {key: values.astype(np.float32) for key, values in floats.items()})
    batch = {key: torch.from_numpy(np.stack([trip[key] for trip in trips])) for key in trips[0]}
    return batch | {"video": first_latents.repeat(1, batch["action"].shape[1], 1, 1, 1)}


def returns_to_first_view(w2c: np.ndarray, intrinsic: np.ndarray, origin: DataMetadata) -> np.ndarray:
    """Return a mask [T] of the latents where the camera is back at the first view after having left it."""
    poses = torch.tensor(w2c @ np.linalg.inv(w2c[0]))[None]
    lenses = torch.tensor(intrinsic)[None].double()
    first = (poses[:, :1].double(), lenses[:, :1])
    radius = VIEW_DISTANCE_STEPS * origin.steps.move
    seen = view_overlap(poses.double(), lenses, *first, radius), view_overlap(*first, poses.double(), lenses, radius)
    overlap = np.minimum(*(share.flatten().numpy() for share in seen))
    return (overlap >= BACK) & (np.minimum.accumulate(overlap) <= AWAY)
