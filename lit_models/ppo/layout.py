"""What the flat observations and the actions of an environment consist of."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

SMALLEST_SIDE = 8
WIDEST_RANGE = 2**16
"""Wider bounds than those of a 16-bit camera say nothing about the values, so they cannot scale them."""


class Picture(NamedTuple):
    """A picture within a flat observation.

    Attributes:
        start: Its first number's place.
        shape: As [T,H,W,C]. A picture with its channels first has them as T.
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
    """`choices` holds the sizes of a `MultiDiscrete` action's parts, and is otherwise empty."""

    pictures: tuple[Picture, ...] = ()
    choices: tuple[int, ...] = ()

    @classmethod
    def of(cls, observations: Any, actions: Any) -> "Layout":
        """From gymnasium's spaces."""
        from gymnasium import spaces

        start, pictures = 0, []
        for space in _leaves(observations):
            if isinstance(space, spaces.Box) and (shape := _picture_shape(space)):
                pictures.append(Picture(start, shape, float(space.low.min()), float(space.high.max())))
            start += int(spaces.flatdim(space))
        choices = actions.nvec.ravel().tolist() if isinstance(actions, spaces.MultiDiscrete) else ()
        return cls(tuple(pictures), tuple(choices))

    @classmethod
    def stored(cls, header: Mapping[str, Any]) -> "Layout":
        """From a checkpoint. One without a layout takes every observation as plain numbers."""
        pictures, choices = header.get("layout", ((), ()))
        return cls(tuple(Picture(start, tuple(shape), *rest) for start, shape, *rest in pictures), tuple(choices))

    def other_places(self, size: int) -> np.ndarray:
        """Those of an observation of this size that belong to no picture."""
        other = np.ones(size, bool)
        for picture in self.pictures:
            other[picture.start : picture.stop] = False
        return np.flatnonzero(other)


def _leaves(space: Any) -> Iterator[Any]:
    """In the order in which gymnasium flattens them."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces:
            yield from _leaves(part)
    else:
        yield space


def _picture_shape(space: Any) -> tuple[int, ...] | None:
    """A bounded array of three or four axes is a picture. One of two axes may be a table, unless it goes up to 255."""
    shape = tuple(map(int, space.shape))
    if (
        len(shape) not in (2, 3, 4)
        or not -WIDEST_RANGE <= float(space.low.min()) < float(space.high.max()) <= WIDEST_RANGE
    ):
        return None
    if len(shape) == 2:
        shape = (1, *shape, 1) if space.high.max() == 255 else (0,) * 4
    elif len(shape) == 3:
        shape = (*shape, 1) if shape[0] < min(shape[1:]) else (1, *shape)
    elif shape[1] < min(shape[2:]):
        shape = (shape[0] * shape[1], *shape[2:], 1)
    return shape if min(shape[1:3]) >= SMALLEST_SIDE else None
