"""One camera's reference frames: compressed training frames, and the search for those that resemble a prediction."""

import io
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from .images import Size, resized_pixels, scaled_to_area, size_of, to_image

LARGEST_AREA = 480 * 640
"""A larger frame is shrunk to about this many pixels."""
JPEG_QUALITY = 90
THUMBNAIL = (12, 16)
"""Frames are searched by thumbnails of this size, whatever their shape."""
CELL = 4
"""Distances are summed within square cells of this many pixels of the thumbnail."""
WINDOW_CELLS = 2
"""Every square of this many cells a side is also searched alone, since no one frame may show both of a robot's arms as
they were predicted."""
NEAREST_IN_ALL = 4
CACHED_FRAMES = 24


class CompressedFrame(NamedTuple):
    jpeg: bytes
    thumbnail: Tensor


def compress(pixels: np.ndarray) -> CompressedFrame:
    """Compress a frame, uint8 [H,W,3], as it is stored."""
    stored = resized_pixels(pixels, scaled_to_area(size_of(pixels), LARGEST_AREA))
    file = io.BytesIO()
    Image.fromarray(stored).save(file, "JPEG", quality=JPEG_QUALITY)
    return CompressedFrame(file.getvalue(), _thumbnail(pixels))


def _thumbnail(pixels: np.ndarray) -> Tensor:
    return torch.tensor(resized_pixels(pixels, THUMBNAIL), device="cpu")


class ReferenceFrames:
    """Frames of one camera.

    Args:
        jpegs: The frames' JPEG files, one after another, as uint8 [bytes].
        ends: Where each of those ends, [N].
        thumbnails: uint8 [N,*THUMBNAIL,3].
    """

    def __init__(self, jpegs: Tensor, ends: Tensor, thumbnails: Tensor) -> None:
        self.jpegs = jpegs
        self.ends = ends
        self.thumbnails = thumbnails

    @classmethod
    def of(cls, frames: Sequence[CompressedFrame]) -> Self:
        jpegs = bytearray().join(frame.jpeg for frame in frames)
        ends = torch.tensor([len(frame.jpeg) for frame in frames]).cumsum(dim=0)
        thumbnails = torch.stack([frame.thumbnail for frame in frames])
        return cls(torch.frombuffer(jpegs, dtype=torch.uint8), ends, thumbnails)

    def tensors(self) -> Mapping[str, Tensor]:
        return {"jpegs": self.jpegs, "ends": self.ends, "thumbnails": self.thumbnails}

    def __getstate__(self) -> Mapping[str, Any]:
        return dict(self.tensors())

    def __len__(self) -> int:
        return len(self.ends)

    def pixels(self, index: int) -> np.ndarray:
        """Return a frame as uint8 [H,W,3]."""
        start = int(self.ends[index - 1]) if index else 0
        file = io.BytesIO(self.jpegs[start : int(self.ends[index])].numpy().tobytes())
        return np.asarray(Image.open(file, formats=["JPEG"]))

    @cached_property
    def image(self) -> Callable[[int, Size], Tensor]:
        """A function that returns a frame as an image of a given size, but no larger than frames are stored.

        It keeps the latest, since consecutive predictions share most of theirs.
        """

        pixels = lru_cache(CACHED_FRAMES)(self.pixels)

        @lru_cache(2 * CACHED_FRAMES)
        def image(index: int, size: Size) -> Tensor:
            return to_image(pixels(index), scaled_to_area(size, LARGEST_AREA))

        return image

    def nearest(self, pixels: np.ndarray) -> list[int]:
        """Return the frames that are most like uint8 [h,w,3], as a whole or in one of its parts."""
        keys, squared_lengths = self._index
        query = _search_keys(_thumbnail(pixels)[None])
        by_cell = torch.baddbmm(squared_lengths, query.mT, keys, alpha=-2)  # The query's own length changes no order.
        by_cell = by_cell.view(THUMBNAIL[0] // CELL, THUMBNAIL[1] // CELL, len(self))
        by_window = by_cell.unfold(0, WINDOW_CELLS, 1).sum(dim=-1).unfold(1, WINDOW_CELLS, 1).sum(dim=-1)
        in_all = by_cell.sum(dim=(0, 1)).topk(min(NEAREST_IN_ALL, len(self)), largest=False).indices
        return torch.cat([in_all, by_window.argmin(dim=2).flatten()]).unique().tolist()

    @cached_property
    def _index(self) -> tuple[Tensor, Tensor]:
        """The frames' keys [cells,D,N], and their squared lengths [cells,1,N]."""
        keys = _search_keys(self.thumbnails)
        return keys, keys.square().sum(dim=1, keepdim=True)


def _search_keys(thumbnails: Tensor) -> Tensor:
    """Cut N thumbnails into cells [cells,D,N], without their mean colours, which follow the camera's exposure."""
    images = thumbnails.movedim(3, 1).float() / 127.5
    images = images - images.mean(dim=(2, 3), keepdim=True)
    return F.unfold(images, CELL, stride=CELL).permute(2, 1, 0).contiguous()
