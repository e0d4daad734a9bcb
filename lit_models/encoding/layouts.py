"""The two layouts of one to four cameras in a model's picture: joining their frames, and splitting them again."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize

LayoutName = Literal["composite", "separate"]
LAYOUTS = ("composite", "separate")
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


@dataclass(frozen=True)
class CameraLayout:
    """Where each camera lies in a model's picture, in the order of the views.

    Attributes:
        count: The number of cameras. With one, the two kinds are the same.
        kind: `composite` gives each camera a quadrant of one picture, which the VAE encodes whole. `separate` puts the
            cameras side by side at their full size, and the VAE encodes each alone.
    """

    count: int = 1
    kind: LayoutName = "composite"

    @property
    def separate_views(self) -> int:
        """The number of pictures, side by side, that the VAE encodes alone."""
        if self.kind == "separate":
            return self.count
        return 1

    @property
    def tiled_views(self) -> int:
        """The number of cameras that share each of those pictures."""
        return self.count // self.separate_views

    def picture_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the size of the model's picture, given a cache's `height` and `width`."""
        return height, self.separate_views * width

    def join(self, views: Sequence[Tensor]) -> Tensor:
        """Make the model's pictures in [-1,1] from each camera's resized frames, uint8 [T,3,H,W]."""
        if self.kind == "separate":
            return torch.cat(list(views), dim=-1) / 127.5 - 1
        return compose(views)

    def split(self, frames: Tensor) -> list[Tensor]:
        """Return each camera's part of the model's pictures [...,H,W], as views of equal size.

        In a composite of an odd size, the middle row or column mixes two quadrants, and is left out.
        """
        if self.tiled_views == 1:
            return list(frames.chunk(self.count, dim=-1))
        height, width = frames.shape[-2:]
        rows = (slice(0, height // 2), slice(height - height // 2, height))
        columns = (slice(0, width // 2), slice(width - width // 2, width))
        return [frames[..., rows[row], columns[column]] for row, column in QUADRANTS[: self.count]]

    def read_pieces(
        self, views: Sequence[Iterator[np.ndarray]], counts: Iterable[int], height: int, width: int
    ) -> Iterator[Tensor]:
        """Yield an episode's pictures in consecutive pieces [count,3,H,W]. The cameras are decoded in threads."""
        with ThreadPoolExecutor(len(views)) as cameras:
            for count in counts:
                read = partial(read_resized, count=count, height=height, width=width)
                yield self.join(list(cameras.map(read, views)))
