"""Turning a model's frame, which holds all its cameras at a small size, into a picture of each camera."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ...core.errors import UserError
from ...encoding import CameraLayout
from ..data.origin import DataMetadata
from .camera import LARGEST_PREDICTION, CameraRenderer, FirstPicture
from .images import Size, resized_pixels, scaled_to_area, size_of
from .references import ReferenceFrames

LARGEST_SIDE = 8192
VIDEO_AREA = 480 * 640
"""In a video, a larger camera is shrunk to about this many pixels."""
LEAST_ENLARGEMENT = 2
"""Reference frames are of use only if the camera has this many times the prediction's pixels."""


class Rendering(NamedTuple):
    """Each camera's picture, uint8 [H,W,3], and the share of it that is only the enlarged prediction."""

    pictures: dict[str, np.ndarray]
    enlarged_shares: dict[str, float]


def split_cameras(pixels: np.ndarray, layout: CameraLayout) -> list[np.ndarray]:
    """Return each camera's part of uint8 [H,W,3] that is laid out like a model's frame."""
    parts = layout.split(torch.from_numpy(pixels.copy()).movedim(2, 0))
    return [part.movedim(0, 2).contiguous().numpy() for part in parts]


def tiled(pictures: Sequence[np.ndarray]) -> np.ndarray:
    """Join the cameras' pictures for a video: in a row, or four in two columns. Black fills any gaps."""
    if len(pictures) == 4:
        columns = [_joined(pictures[:2], axis=0), _joined(pictures[2:], axis=0)]
        return _joined(columns, axis=1)
    return _joined(pictures, axis=1)


def tiled_for_video(pictures: Iterable[np.ndarray]) -> np.ndarray:
    """Tile true pictures as `Renderer.video_frame` tiles drawn ones."""
    return tiled([resized_pixels(pixels, scaled_to_area(size_of(pixels), VIDEO_AREA)) for pixels in pictures])


def _joined(pictures: Sequence[np.ndarray], axis: int) -> np.ndarray:
    across = 1 - axis
    longest = max(pixels.shape[across] for pixels in pictures)
    padded = []
    for pixels in pictures:
        padding = [(0, 0)] * 3
        padding[across] = (0, longest - pixels.shape[across])
        padded.append(np.pad(pixels, padding))
    return np.concatenate(padded, axis=axis)


def gains_from_references(origin: DataMetadata, camera_size: Sequence[int]) -> bool:
    """Return whether reference frames would improve the pictures of a camera of this size."""
    if origin.dataset_root is None or origin.height is None or origin.width is None:
        return False
    area = origin.height * origin.width
    if origin.cameras.tiled_views > 1:
        area //= 4
    return area <= LARGEST_PREDICTION and camera_size[0] * camera_size[1] >= LEAST_ENLARGEMENT * area


@dataclass(frozen=True)
class Renderer:
    """Draws any frame that a `Simulator` returned. It runs on the CPU, and keeps nothing from one frame to the next.

    Attributes:
        origin: The model's record of its cameras.
        cameras: Each camera's renderer, by the data set's name for it.
    """

    origin: DataMetadata
    cameras: Mapping[str, CameraRenderer]

    @classmethod
    def of(cls, origin: DataMetadata, references: Mapping[str, ReferenceFrames]) -> Self:
        return cls(origin, {name: CameraRenderer(references.get(name)) for name in origin.camera_names})

    def starting_from(self, pictures: Sequence[np.ndarray], frame: np.ndarray) -> Self:
        """Return the renderer for an episode that begins with these pictures, which the model shows as `frame`."""
        cameras = {}
        shown = split_cameras(frame, self.origin.cameras)
        for (name, camera), pixels, small in zip(self.cameras.items(), pictures, shown, strict=True):
            first = None
            if pixels.size > small.size:
                first = FirstPicture(pixels, small)
            cameras[name] = replace(camera, first=first)
        return replace(self, cameras=cameras)

    def render(self, frame: np.ndarray, size: Size | None = None) -> Rendering:
        """Draw a frame, uint8 [h,w,3], with each camera at this height and width, or by default at its own."""
        self._require_frame(frame)
        return self._render(frame, self._sizes(frame, size))

    def video_frame(self, frame: np.ndarray, area: int = VIDEO_AREA) -> tuple[np.ndarray, float]:
        """Draw the cameras as one picture, each with at most `area` pixels. Also return the mean enlarged share."""
        sizes = [scaled_to_area(size, area) for size in self._own_sizes(frame)]
        pictures, shares = self._render(frame, sizes)
        return tiled(list(pictures.values())), sum(shares.values()) / len(shares)

    def lacks_references(self, frame: np.ndarray, size: Size | None = None) -> bool:
        """Return whether a camera has no reference frames, and would be drawn better with them."""
        for camera, drawn_size in zip(self.cameras.values(), self._sizes(frame, size), strict=True):
            if camera.references is None and gains_from_references(self.origin, drawn_size):
                return True
        return False

    def _render(self, frame: np.ndarray, sizes: Sequence[Size]) -> Rendering:
        rendering = Rendering({}, {})
        predictions = split_cameras(frame, self.origin.cameras)
        # A caller's mixed precision would round the least-squares fit.
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for (name, camera), pixels, size in zip(self.cameras.items(), predictions, sizes, strict=True):
                rendering.pictures[name], rendering.enlarged_shares[name] = camera.draw(pixels, size)
        return rendering

    def _require_frame(self, frame: Any) -> None:
        origin = self.origin
        if not isinstance(frame, np.ndarray) or frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3:
            raise UserError("render takes one frame, a uint8 array [h,w,3], such as sim.step(actions)[-1].")
        if origin.height is None or origin.width is None:
            return
        height, width = origin.cameras.picture_size(origin.height, origin.width)
        if size_of(frame) != (height, width):
            raise UserError(f"The frame is {frame.shape[0]}×{frame.shape[1]}. Give the model's own, {height}×{width}.")

    def _sizes(self, frame: np.ndarray, size: Size | None) -> list[Size]:
        if size is None:
            return self._own_sizes(frame)
        return [checked_size(size)] * len(self.cameras)

    def _own_sizes(self, frame: np.ndarray) -> list[Size]:
        """Return the cameras' sizes in the data set. If those were not recorded, the first pictures show them."""
        if self.origin.camera_sizes is not None:
            return [(height, width) for height, width in self.origin.camera_sizes]
        height, width = size_of(frame)
        sizes = []
        for camera in self.cameras.values():
            if camera.first is None:
                sizes.append((height, width // self.origin.cameras.separate_views))
            else:
                sizes.append(size_of(camera.first.pixels))
        return sizes


def checked_size(size: Any) -> Size:
    is_pair = isinstance(size, Sequence | np.ndarray) and len(size) == 2
    if not is_pair or not all(isinstance(side, int | np.integer) and 0 < side <= LARGEST_SIDE for side in size):
        raise UserError(f"size is {size!r}. Give (height, width), as whole numbers from 1 to {LARGEST_SIDE}.")
    return int(size[0]), int(size[1])
