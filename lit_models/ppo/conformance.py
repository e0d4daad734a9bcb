"""Checking what an environment returns against what it declares.

Each function returns its value in the declared form, or raises `Mismatch` if that would change its meaning.
"""

import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

_ARRAYS = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


class Mismatch(Exception):
    """What was returned and what to do about it, as the end of a sentence that begins "step() returned"."""


def described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape}"
    return reprlib.repr(value)


def named_leaves(space: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each space within `Dict` and `Tuple` spaces with its keys, in the order in which gymnasium flattens."""
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            yield from named_leaves(part, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for position, part in enumerate(space.spaces):
            yield from named_leaves(part, (*path, position))
    else:
        yield path, space


def part_name(path: tuple[Any, ...]) -> str:
    """Spell a part of an observation as Python indexes it, such as observation['arm'][0]."""
    return "observation" + "".join(f"[{key!r}]" for key in path)


def checked_observation(space: Any, value: Any, is_terminal: bool = False, path: tuple[Any, ...] = ()) -> Any:
    """Check an observation's parts, shapes and types, and that it is finite.

    The bounds of a `Box` are not checked, since many environments exceed theirs harmlessly.

    Args:
        space: The declared space.
        value: What the environment returned.
        is_terminal: Whether the episode has terminated. Simulators often end one because their state is no longer
            finite, and nothing is learned from that state, so such numbers become 0.
        path: The keys that lead to `value` within the whole observation.
    """
    # `Dict` and `Tuple` are abstract collections, for which `isinstance` is slow, so arrays come first.
    if isinstance(space, _ARRAYS):
        return _checked_array(space, value, is_terminal, path)
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping):
            raise _differs(path, f"as {described(value)}", f"a dictionary of {list(space.spaces)}")
        missing = [key for key in space.spaces if key not in value]
        if missing:
            raise _differs(path, f"without {missing[0]!r}", f"the keys {list(space.spaces)}")
        return {key: checked_observation(part, value[key], is_terminal, (*path, key)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space):
            raise _differs(path, f"as {described(value)}", f"a tuple of {len(space)} parts")
        return tuple(checked_observation(part, value[n], is_terminal, (*path, n)) for n, part in enumerate(space))
    return value


def _checked_array(space: Any, value: Any, is_terminal: bool, path: tuple[Any, ...]) -> Any:
    array = _numbers(value)
    if array is None:
        raise _differs(path, f"as {described(value)}", "numbers")
    if array.shape != space.shape:
        if array.squeeze().shape != tuple(side for side in space.shape if side != 1):
            raise _differs(path, f"with shape {array.shape}", f"shape {space.shape}")
        array = array.reshape(space.shape)
    if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
        if not is_terminal:
            values = np.atleast_1d(array)
            index = np.argwhere(~np.isfinite(values))[0].tolist()
            raise Mismatch(
                f"an {part_name(path)} that is not finite: index {index} is {values[tuple(index)]}. "
                "Correct the environment, or replace such values in a wrapper."
            )
        array = np.nan_to_num(array, posinf=0, neginf=0)
    if array.dtype != space.dtype:
        converted = array.astype(space.dtype)
        if space.dtype.kind != "f" and not np.array_equal(converted, array):
            raise _differs(path, f"with the value {array[converted != array][0]}", f"numbers of type {space.dtype}")
        array = converted
    if isinstance(space, spaces.Box):
        return array
    if not space.contains(array):
        raise _differs(path, f"as {array.tolist()}", str(space))
    return array[()]


def _differs(path: tuple[Any, ...], found: str, declared: str) -> Mismatch:
    return Mismatch(
        f"an {part_name(path)} {found}, but its observation_space declares {declared}. Correct one of the two."
    )


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # A ragged list, or a tensor on a device or with a gradient.
        return None
    if array.dtype.kind in "fiub":
        return array
    return None


def _scalar(value: Any) -> float | None:
    array = _numbers(value)
    if array is not None and array.size == 1:
        return array.item()
    return None


def checked_reward(value: Any) -> float:
    reward = value
    if not isinstance(value, float):
        reward = _scalar(value)
    if reward is None:
        raise Mismatch(f"{described(value)} as its reward. Return one number.")
    if not math.isfinite(reward):
        raise Mismatch(f"a reward that is not finite: {reward}. Correct the environment, or replace it in a wrapper.")
    return float(reward)


def checked_flag(name: str, value: Any) -> bool:
    if value is False or value is True or value is None:
        return bool(value)
    flag = _scalar(value)
    if flag not in (0, 1):
        raise Mismatch(f"{described(value)} as {name}. Return True or False.")
    return bool(flag)
