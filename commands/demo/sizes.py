"""The size of the pictures that the demo's model predicts: the user's choice, or the default for the device."""

import math
from dataclasses import dataclass

from ...lit_models.core.errors import UserError

PIXELS = {"demo": 48 * 64, "tiny": 24 * 32}
GPU_PIXELS = 96 * 128
SIDE_MULTIPLE = 8
SHORTEST_SIDE = 16
LONGEST_SIDE = 512
WIDEST = 4


def picture_size(height: int, width: int, pixels: int) -> tuple[int, int]:
    """Return a size with about `pixels` pixels and about the camera's aspect ratio."""
    aspect = min(max(width / height, 1 / WIDEST), WIDEST)
    rows = math.sqrt(pixels * (1 / aspect))
    columns = math.sqrt(pixels * aspect)
    return _nearest_side(rows), _nearest_side(columns)


def _nearest_side(length: float) -> int:
    return SIDE_MULTIPLE * round(length / SIDE_MULTIPLE)


def _allowed_side(length: float) -> int:
    return min(max(_nearest_side(length), SHORTEST_SIDE), LONGEST_SIDE)


@dataclass(frozen=True)
class SizeChoice:
    """What decides the size.

    Attributes:
        preset: The demo's preset.
        height: The value of --height.
        width: The value of --width.
        on_gpu: Whether the demo runs on CUDA.
        earlier: The size of the run that is in the folder already, if there is one.
    """

    preset: str
    height: int | None = None
    width: int | None = None
    on_gpu: bool = False
    earlier: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        for flag, side in (("--height", self.height), ("--width", self.width)):
            if side is not None and (side % 2 or not SHORTEST_SIDE <= side <= LONGEST_SIDE):
                raise UserError(f"{flag} is {side}; it must be an even number from {SHORTEST_SIDE} to {LONGEST_SIDE}.")

    def for_camera(self, height: int, width: int) -> tuple[int, int]:
        """Return the size for a camera of this size. A side that is not given follows its aspect ratio."""
        if self.height is not None and self.width is not None:
            return self.height, self.width
        if self.height is not None:
            return self.height, _allowed_side(self.height * width / height)
        if self.width is not None:
            return _allowed_side(self.width * height / width), self.width

        on_cpu = picture_size(height, width, PIXELS[self.preset])
        if self.preset == "tiny":
            return on_cpu
        gpu_pixels = max(PIXELS[self.preset], min(GPU_PIXELS, height * width))
        on_gpu = picture_size(height, width, gpu_pixels)
        if self.earlier in (on_cpu, on_gpu):  # A run that has moved to another device goes on.
            return self.earlier
        return on_gpu if self.on_gpu else on_cpu
