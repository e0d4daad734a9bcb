"""The structure of an environment's flattened observations and of its actions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

SMALLEST_SIDE = 8
WIDEST_RANGE = 2**16
"""Bounds wider than those of a 16-bit camera say nothing about the values, so they cannot be used to scale pixels."""


class Picture(NamedTuple):
    """An image within a flattened observation.

    Attributes:
        start: The index of the image's first value.
        shape: The shape as [T,H,W,C]. A channels-first image has its channels on the T axis.
        low: The value of black.
        high: The value of white.
    """

    start: int
    shape: tuple[int, ...]
    low: float
    high: float

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


class Layout(NamedTuple):
    """The images in an observation, and in `choices` the sizes of a `MultiDiscrete` action's parts, if it is one."""

    pictures: tuple[Picture, ...] = ()
    choices: tuple[int, ...] = ()

    @classmethod
    def of(cls, observations: Any, actions: Any) -> "Layout":
        """Build the layout from gymnasium's observation and action spaces."""
        from gymnasium import spaces

        from .conformance import named_leaves

        start = 0
        pictures = []
        for _, space in named_leaves(observations):
            if isinstance(space, spaces.Box):
                shape = _picture_shape(space)
                if shape is not None:
                    pictures.append(Picture(start, shape, float(space.low.min()), float(space.high.max())))
            start += int(spaces.flatdim(space))
        choices = []
        if isinstance(actions, spaces.MultiDiscrete):
            choices = actions.nvec.ravel().tolist()
        return cls(tuple(pictures), tuple(choices))

    @classmethod
    def stored(cls, header: Mapping[str, Any]) -> "Layout":
        """Read the layout from a checkpoint."""
        stored_pictures, choices = header["layout"]
        pictures = [Picture(start, tuple(shape), low, high) for start, shape, low, high in stored_pictures]
        return cls(tuple(pictures), tuple(choices))

    def non_image_indices(self, size: int) -> np.ndarray:
        """Return the indices, in an observation of this size, that belong to no image."""
        other = np.ones(size, bool)
        for picture in self.pictures:
            other[picture.start : picture.stop] = False
        return np.flatnonzero(other)


def _picture_shape(space: Any) -> tuple[int, ...] | None:
    """Return [T,H,W,C] if the Box is an image, or else None. It must be bounded, and 3D, 4D, or 2D with maximum 255."""
    shape = tuple(map(int, space.shape))
    if len(shape) not in (2, 3, 4):
        return None
    if not -WIDEST_RANGE <= float(space.low.min()) < float(space.high.max()) <= WIDEST_RANGE:
        return None
    if len(shape) == 2 and space.high.max() != 255:
        return None
    frames, height, width, channels = _with_four_axes(shape)
    if min(height, width) < SMALLEST_SIDE:
        return None
    return frames, height, width, channels


def _with_four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Read an image's shape as [T,H,W,C]. Channels come first if that axis is shorter than the two after it."""
    if len(shape) == 2:
        return (1, *shape, 1)
    if len(shape) == 3:
        shape = (1, *shape)
    frames, channels, height, width = shape
    if channels < min(height, width):
        return frames * channels, height, width, 1
    return shape
