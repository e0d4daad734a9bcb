"""Tiling the frames of one to four cameras into the single image that the VAE encodes."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize

DEFAULT_VIEWS = ("observation.images.head_left", "observation.images.left_wrist", "observation.images.right_wrist")
QUADRANTS = ((0, 0), (1, 0), (0, 1), (1, 1))
"""Each view's row and column: top left, bottom left, top right, bottom right."""


def read_resized(frames: Iterator[np.ndarray], count: int, height: int, width: int) -> Tensor:
    """The next `count` frames as uint8 [count,3,height,width]. Only one is held at its full size."""
    resized = []
    for frame in islice(frames, count):
        picture = torch.from_numpy(frame).permute(2, 0, 1)
        resized.append(resize(picture, [height, width], InterpolationMode.BILINEAR, antialias=True))
    return torch.stack(resized)


def compose(views: Sequence[Tensor]) -> Tensor:
    """Tile resized views, each uint8 [T,3,H,W], into one video of the same size in [-1,1].

    The layout is DreamZero's: the views tile a black canvas of twice the size, which is then halved. Models trained on
    it depend on the exact pixels, and resizing each view straight to its quadrant gives different ones.
    """
    if len(views) == 1:
        return views[0] / 127.5 - 1
    frames, _, height, width = views[0].shape
    canvas = views[0].new_zeros(frames, 3, 2 * height, 2 * width)
    for view, (row, column) in zip(views, QUADRANTS, strict=False):
        canvas[..., row * height : (row + 1) * height, column * width : (column + 1) * width] = view
    return F.avg_pool2d(canvas / 127.5 - 1, 2)


def composed_pieces(
    views: Sequence[Iterator[np.ndarray]], counts: Iterable[int], height: int, width: int
) -> Iterator[Tensor]:
    """Yield consecutive pieces [count,3,height,width] of an episode. The cameras are decoded in parallel threads."""
    with ThreadPoolExecutor(len(views)) as cameras:
        for count in counts:
            read = partial(read_resized, count=count, height=height, width=width)
            yield compose(list(cameras.map(read, views)))
