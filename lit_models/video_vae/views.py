"""Scoring only the cameras' pixels in a frame that tiles several cameras."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core.errors import require_choice


def camera_crops(frames: Tensor, views: int) -> list[Tensor]:
    """Return the rectangles of frames [...,H,W] that `views` tiled cameras fill, without the black quarters.

    The first two cameras fill the left half, and the third fills the top right quarter. In a frame of an odd size, the
    middle row or column is left out where it is half black.
    """
    require_choice("views", views, (1, 2, 3, 4))
    if views in (1, 4):
        return [frames]
    height, width = frames.shape[-2:]
    left = frames[..., : width // 2]
    if views == 2:
        return [left]
    return [left, frames[..., : height // 2, width // 2 :]]


def shortest_side(frames: Tensor, views: int) -> int:
    """Return the shortest side of the rectangles that are scored."""
    return min(min(crop.shape[-2:]) for crop in camera_crops(frames, views))


def mean_over_cameras(score: Callable[[Tensor, Tensor], Tensor], video: Tensor, truth: Tensor, views: int) -> Tensor:
    """Apply `score`, a mean over pixels, to each rectangle that cameras fill, and average the results by area."""
    ours = camera_crops(video, views)
    theirs = camera_crops(truth, views)
    if len(ours) == 1:
        return score(ours[0], theirs[0])
    areas = [crop.shape[-2] * crop.shape[-1] for crop in ours]
    weighted = [area * score(one, other) for area, one, other in zip(areas, ours, theirs, strict=True)]
    return torch.stack(weighted).sum(dim=0) / sum(areas)


def camera_pixels(frames: Tensor, views: int) -> Tensor:
    """Return the cameras' pixels of frames [...,H,W] as [...,N]."""
    return torch.cat([crop.flatten(-2) for crop in camera_crops(frames, views)], dim=-1)
