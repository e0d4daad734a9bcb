"""A scene's frames: its photographs, or some frames of a video."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....lit_models.core.errors import UserError
from ...fingerprints import file_sample
from ...formats.cameras.frames import PosedFrame, normalized_path
from ...formats.image_files import read_stored_image, stored_layout
from ...formats.video_files import read_frames
from ...formats.video_index import index_video
from ..frame_rates import read_numbered

LONGEST_SIDE = 1920
"""A larger photograph is shrunk as it is read."""
SAMPLE_BYTES = 2**12
QUARTER_TURN = np.array([[0.0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
"""What `np.rot90` does to a camera's axes."""
Reader = Callable[..., Iterator[np.ndarray]]


@dataclass(frozen=True)
class Photographs:
    """A file for each frame."""

    files: Sequence[Path]

    def layouts(self) -> list[tuple[int, int, int]]:
        """Return each frame's stored height and width, and the quarter turns that set it upright."""
        return [stored_layout(path) for path in self.files]

    def read(self, frames: slice, read_video: Reader) -> Iterator[np.ndarray]:
        return (read_stored_image(path, LONGEST_SIDE) for path in self.files[frames])

    def checksums(self) -> bytes:
        return b"".join(file_sample(path, SAMPLE_BYTES) for path in self.files)


@dataclass(frozen=True)
class VideoFrames:
    """The same interface over the frames of a video that have these `numbers`."""

    path: Path
    numbers: np.ndarray

    @property
    def files(self) -> list[Path]:
        return [self.path]

    def layouts(self) -> list[tuple[int, int, int]]:
        height, width, _ = next(read_frames(self.path, 0, 1)).shape
        return [(height, width, 0)] * len(self.numbers)

    def read(self, frames: slice, read_video: Reader) -> Iterator[np.ndarray]:
        return read_numbered(read_video, self.path, self.numbers[frames], index_video(self.path))

    def checksums(self) -> bytes:
        return index_video(self.path).fingerprint(self.numbers)


@dataclass(frozen=True)
class PosedFootage:
    """One camera's way through a scene.

    Attributes:
        path: The camera file.
        frames: What it says about each frame.
        pictures: Where those frames are.
        fps: Their rate, if it is known.
    """

    path: Path
    frames: Sequence[PosedFrame]
    pictures: Photographs | VideoFrames
    fps: float | None = None

    @cached_property
    def turns(self) -> list[int]:
        """The quarter turns of each frame. It is refused unless it has its camera's shape."""
        layouts = self.pictures.layouts()
        for frame, (height, width, _) in zip(self.frames, layouts, strict=True):
            if not frame.lens.fits(height, width):
                raise UserError(
                    f"The picture {frame.name} is {width} wide and {height} high, and {self.path} is of pictures that "
                    f"are {frame.lens.aspect:.3g} times as wide as high. Give them uncropped, unstretched and unturned."
                )
        return [turns for _, _, turns in layouts]

    def read(self, chosen: slice, read_video: Reader) -> Iterator[np.ndarray]:
        """Yield these frames undistorted and upright."""
        pictures = self.pictures.read(chosen, read_video)
        for frame, turns, picture in zip(self.frames[chosen], self.turns[chosen], pictures, strict=True):
            yield np.ascontiguousarray(np.rot90(frame.lens.undistorted(picture), turns))

    def cameras(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the normalised `w2c` [N,4,4] and `intrinsic` [N,3,3] of the frames that `read` yields."""
        matrices = []
        intrinsics = []
        for frame, turns in zip(self.frames, self.turns, strict=True):
            w2c = frame.w2c
            intrinsic = frame.lens.intrinsic()
            for _ in range(turns):
                (fx, _, cx), (_, fy, cy), _ = intrinsic
                intrinsic = np.array([[fy, 0, cy], [0, fx, 1 - cx], [0, 0, 1]])
                w2c = QUARTER_TURN @ w2c
            matrices.append(w2c)
            intrinsics.append(intrinsic)
        return normalized_path(np.stack(matrices)), np.stack(intrinsics)


class Matched(NamedTuple):
    """The footage of a camera file, and how many of its poses lack a picture."""

    footage: list[PosedFootage]
    missing: int = 0
