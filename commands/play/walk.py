"""Tracking the camera, to keep it among the places that the model has seen."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ...datamodules.encoding.source_video import SourceVideo
from ...datamodules.sources.room import REACH, Room
from ...lit_models.core.errors import UserError
from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.geometry.cameras import Steps, poses_from_labels
from ...lit_models.world.weights.bundle import Start

FAR_STEPS = 10
"""How many steps from its start the camera counts as far, if there are no recorded paths to compare with."""


class Camera(NamedTuple):
    """The camera's pose, found by adding up its commands.

    Attributes:
        steps: How far a command moves and turns it in one latent frame.
        c2w: Its camera-to-world matrix. The world is the built-in room if `in_room`, and else the start's camera.
        in_room: Whether its place in a built-in room is known, so that the walls can stop it.
    """

    steps: Steps
    c2w: np.ndarray
    in_room: bool

    @classmethod
    def at_start(cls, origin: DataMetadata, room: Room | None, start: Start | None) -> Self:
        if room is None or start is None:
            return cls(origin.steps, np.eye(4), in_room=False)
        first_w2c = room.path(start.episode).w2c()[0]
        return cls(origin.steps, np.linalg.inv(first_w2c), in_room=True)

    def after(self, labels: Sequence[int]) -> Self:
        """Return the camera after one latent frame of each command."""
        return self._replace(c2w=self.c2w @ _path(labels, self.steps)[-1])

    def meets_wall(self, labels: Sequence[int]) -> bool:
        """Return whether these commands lead closer to a wall than the training paths ever came."""
        if not self.in_room:
            return False
        now = np.abs(self.c2w[:3, 3])
        poses = self.c2w @ _path(labels, self.steps)
        later = np.abs(poses[:, :3, 3])
        return bool((later > np.maximum(now, REACH) + 1e-6).any())

    def is_beyond(self, distance: float) -> bool:
        """Return whether the camera is farther than this from its start, in a place without known walls."""
        return not self.in_room and bool(np.linalg.norm(self.c2w[:3, 3]) > distance)


def _path(labels: Sequence[int], steps: Steps) -> np.ndarray:
    """Return camera-to-world matrices [1+T,4,4], beginning with the identity."""
    return np.linalg.inv(poses_from_labels(np.array([0, *labels]), steps))


def latent_labels(rows: np.ndarray, origin: DataMetadata) -> list[int]:
    """Return each latent frame's command, which is that of its last row."""
    return rows[origin.rows_per_latent - 1 :: origin.rows_per_latent].tolist()


def built_in_room(origin: DataMetadata) -> Room | None:
    """Return the data's source if it is the built-in room, or the built-in rooms."""
    if origin.dataset_root is not None:
        return None
    try:
        source = SourceVideo(origin, {0: 1}).source
    except UserError:
        return None
    if isinstance(source, Room):
        return source
    return None


def usual_distance(origin: DataMetadata, starts: Sequence[Start]) -> float:
    """Return how far the camera of a typical recorded episode gets from where it began."""
    distances = []
    for start in starts:
        if start.actions is not None and start.actions.ndim == 1:
            path = _path(latent_labels(start.actions, origin), origin.steps)
            distances.append(np.linalg.norm(path[:, :3, 3], axis=1).max())
    if distances:
        return float(np.median(distances)) + origin.steps.move / 2
    return FAR_STEPS * origin.steps.move
