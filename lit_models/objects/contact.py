"""Keeping a robot out of the objects that it never overlaps in the recordings, as in a view from above."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .scene import Scene
from .sprites import rotated

CLEARANCE_QUANTILE = 0.01
LEAST_CLEARANCE = 1.0
"""An object is solid if the robot's place stays this many pixels from it in nearly all the recorded rows."""
MOST_CORRECTION = 1.5
"""An object is pushed at most this many times as far as the robot has moved."""


class Contact(nn.Module):
    """One object's silhouette, and the clearance that the robot keeps from it. That is 0 if it is not solid."""

    opacity: Tensor
    clearance: Tensor

    def __init__(self, scene: Scene, number: int) -> None:
        super().__init__()
        self.register_buffer("opacity", scene.sprites[number].texture[3].clone())
        self.register_buffer("clearance", torch.zeros(()))

    def fit(self, paths: Sequence[Tensor], tracks: Sequence[Tensor]) -> None:
        """Take the clearance from the robot's places [T,2] and this object's poses [T,3] in each episode."""
        distances = []
        for path, poses in zip(paths, tracks, strict=True):
            robot, nearest = self._nearest(path, poses)
            distances.append((nearest - robot).norm(dim=1))
        clearance = torch.cat(distances).quantile(CLEARANCE_QUANTILE)
        self.clearance.copy_(clearance * (clearance >= LEAST_CLEARANCE))

    def _nearest(self, place: Tensor, pose: Tensor) -> tuple[Tensor, Tensor]:
        """Return the robot's place and the object's nearest texel, both [B,2] in the object's frame."""
        texels = (self.opacity > self.opacity.max() / 2).nonzero().flip(1) - len(self.opacity) // 2
        robot = rotated(place - pose[:, :2], -pose[:, 2])
        nearest = torch.cdist(robot, texels.float()).argmin(dim=1)
        return robot, texels[nearest].float()

    def pushed_out(self, pose: Tensor, place: Tensor, moved: Tensor, turning_radius: Tensor) -> Tensor:
        """Return the poses [B,3] once the robot, which has `moved` [B,1] pixels to its place, is clear again.

        The object takes the smallest motion that does that, as in position-based dynamics (Müller et al., 2007).
        A `turning_radius` of 0 means that it has no angle.
        """
        robot, nearest = self._nearest(place, pose)
        distance = (nearest - robot).norm(dim=1, keepdim=True)
        normal = (nearest - robot) / distance.clamp_min(1e-6)
        depth = (self.clearance - distance).clamp_min(0).minimum(MOST_CORRECTION * moved)
        lever = nearest[:, :1] * normal[:, 1:] - nearest[:, 1:] * normal[:, :1]
        turn = lever * (turning_radius > 0) / turning_radius.clamp_min(1e-6).square()
        impulse = depth / (1 + lever * turn)
        return pose + impulse * torch.cat([rotated(normal, pose[:, 2]), turn], dim=1)
