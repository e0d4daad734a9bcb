"""Random augmentations of a training clip's latents.

All frames of a clip change in the same way, so the network has to copy a scene from its context and cannot memorise it.
"""

import math
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.resampling import grid_sample, pixel_centres

GAIN_PER_OFFSET = 0.6
STILL_CHANGE = 0.1
"""A pixel of standardised latents is still if its squared change stays well below this."""
CELLS = (3, 4)
LEAST_STILL_EDGES = 0.08
"""A camera is fixed if this share of the edges is still in half of the picture's cells. In the median cell a head
camera has about 0.5, and one on a wrist under 0.03, even if it sees its own gripper."""
DISTRACTOR_RADIUS = 0.23
"""A distractor's typical radius, as a share of the frame's side."""
DISTRACTOR_EDGE_SLOPE = 3.0


def jittered(latents: Tensor, amount: float, uniform: Tensor) -> Tensor:
    """Apply a random gain and offset to each channel of clips [B,T,C,H,W]. `uniform` [B,2,C] is in [0,1]."""
    changes = amount * (2 * uniform - 1)
    gain, offset = changes[:, :, None, :, None, None].unbind(1)
    return torch.addcmul(offset, latents, 1 + GAIN_PER_OFFSET * gain)


def shifted(latents: Tensor, most: int, uniform: Tensor) -> Tensor:
    """Shift each clip by up to `most` latent pixels each way, repeating the edge. `uniform` [B,2] is in [0,1]."""
    steps = ((2 * most + 1) * uniform).long().clamp(max=2 * most) - most
    down, right = steps.unbind(1)
    height, width = latents.shape[3:]
    rows = _shifted_indices(height, down).view(-1, 1, 1, height, 1)
    columns = _shifted_indices(width, right).view(-1, 1, 1, 1, width)
    latents = latents.gather(3, rows.expand_as(latents))
    return latents.gather(4, columns.expand_as(latents))


def _shifted_indices(side: int, steps: Tensor) -> Tensor:
    return (torch.arange(side, device=steps.device) + steps[:, None]).clamp(0, side - 1)


class Stillness(NamedTuple):
    """What stays as it is in clips [N,T,C,H,W] of one camera each.

    Attributes:
        pixels: [N,1,H,W], near 1 where no frame differs from the first, and near 0 where any does.
        camera: [N,1,1,1], True if the camera is fixed. That shows in edges, since a plain area looks still anyway.
    """

    pixels: Tensor
    camera: Tensor

    @classmethod
    def of(cls, clips: Tensor) -> Self:
        first = clips[:, 0]
        largest_change = (clips - first[:, None]).square().mean(dim=2).amax(dim=1, keepdim=True)
        pixels = torch.exp(-(_box_blurred(largest_change) / STILL_CHANGE).square())
        edges = (first - _box_blurred(first)).square().mean(dim=1, keepdim=True)
        cell = math.ceil(first.shape[2] / CELLS[0]), math.ceil(first.shape[3] / CELLS[1])
        still_edges = F.avg_pool2d(edges * pixels, cell, ceil_mode=True)
        all_edges = F.avg_pool2d(edges, cell, ceil_mode=True)
        is_still = still_edges >= LEAST_STILL_EDGES * all_edges
        return cls(pixels, is_still.float().mean(dim=(2, 3), keepdim=True) >= 0.5)


def _box_blurred(images: Tensor) -> Tensor:
    return F.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)


def with_distractors(clips: Tensor, source: Tensor, stillness: Stillness, uniform: Tensor) -> Tensor:
    """Paste ellipses from anywhere in `source` [N,C,H,W] over the still parts of a fixed camera's clips [N,T,C,H,W].

    It is CutMix (Yun et al., 2019, arXiv 1905.04899) within one clip. `uniform` [N,ellipses,6] is in [0,1].
    An ellipse is cut away wherever something will move, which hints at the future as no rollout does. Held-out scores
    rise all the same.
    """
    height, width = source.shape[2:]
    rows = torch.arange(height, device=source.device)
    columns = torch.arange(width, device=source.device)
    radius = DISTRACTOR_RADIUS * math.sqrt(height * width)
    allowed = stillness.pixels * stillness.camera
    pasted = torch.zeros_like(source)
    covered = torch.zeros_like(allowed)
    for draws in uniform.unbind(1):
        down, right, centre_row, centre_column, tall, wide = draws[:, :, None, None, None].unbind(1)
        source_rows = (rows[:, None] + (down * height).long()) % height
        source_columns = (columns + (right * width).long()) % width
        rolled = source.gather(2, source_rows.expand_as(source)).gather(3, source_columns.expand_as(source))
        along_rows = (rows[:, None] - centre_row * height) / (radius * (0.5 + tall))
        along_columns = (columns - centre_column * width) / (radius * (0.5 + wide))
        depth = 1 - along_rows.square() - along_columns.square()
        opacity = allowed * (DISTRACTOR_EDGE_SLOPE * depth).clamp(0, 1)
        pasted = torch.lerp(pasted, rolled, opacity)
        covered = covered + (1 - covered) * opacity
    return torch.addcmul(pasted[:, None], clips, 1 - covered[:, None])


def zoomed(clips: Tensor, amount: float, stillness: Stillness, uniform: Tensor) -> Tensor:
    """Zoom and turn a fixed camera's clips [N,T,C,H,W], and shift them by a part of a pixel. `uniform` is [N,4].

    A moving camera is left alone, since turning its picture would change the motion that an action causes.
    """
    height, width = clips.shape[3:]
    changes = (2 * uniform - 1) * stillness.camera.view(-1, 1)
    zoom, turn, right, down = changes.unbind(1)
    scale = torch.exp(amount * zoom)
    cosine = scale * torch.cos(amount * turn)
    sine = scale * torch.sin(amount * turn)
    y = pixel_centres(height, clips)[:, None, None]
    x = pixel_centres(width, clips)[:, None]
    source_x = cosine * x - sine * y * height / width + right / width
    source_y = sine * x * width / height + cosine * y + down / height
    grid = torch.stack([source_x, source_y], dim=3).movedim(2, 0)
    return grid_sample(clips.flatten(1, 2), grid, "bicubic").view_as(clips)
