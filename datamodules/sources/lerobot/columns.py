"""Telling which of a LeRobot data set's features are cameras, which are actions, and which are the state."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ...formats.image_files import CHANNEL_COUNTS

Features = Mapping[str, Mapping[str, Any]]

_ACTION = frozenset({"action", "actions", "act", "acts"})
_LIKE_ACTION = _ACTION | {"cmd", "command", "commands", "control", "controls", "ctrl"}
_ABOUT_ACTIONS = frozenset(
    {"observation", "obs", "annotation", "prev", "previous", "last", "next", "mask", "pad", "padding", "valid"}
    | {"time", "timestamp", "timestamps", "source", "config", "text", "description"}
)
"""Words that mark a column as something other than the action taken at its row."""
_STATE = ("observation.state", "state")
_PICTURE = frozenset({"image", "images", "img", "rgb", "pixels", "camera", "cam", "video", "frame"})
_NOT_COLOUR = frozenset({"depth", "mask", "masks", "seg", "segmentation", "flow", "normal", "normals", "xyz", "points"})
_COLOUR = frozenset({"rgb", "color", "colour"})
_SMALLEST_SIDE = 8


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def holds_numbers(feature: Mapping[str, Any]) -> bool:
    return feature["dtype"].startswith(("float", "int", "uint", "bool", "double", "list", "array", "sequence"))


def camera_names(features: Features) -> list[str]:
    """Return the colour cameras: the `video` and `image` features, and arrays of numbers that are pictures."""
    declared = {name for name, feature in features.items() if feature["dtype"] in ("video", "image")}
    cameras = []
    for name, feature in features.items():
        if _is_depth_map(feature):
            continue
        if name in declared or _is_pixel_array(name, feature, has_cameras=bool(declared)):
            cameras.append(name)
    return cameras


def seems_colour(name: str, feature: Mapping[str, Any]) -> bool:
    """Depth maps and masks are often stored as plain videos, which only their name or their one channel gives away."""
    words = _words(name)
    if _NOT_COLOUR.intersection(words) and _COLOUR.isdisjoint(words):
        return False
    shape = declared_shape(feature)
    has_one_channel = len(shape) == 2 or (len(shape) == 3 and 1 in shape)
    return not has_one_channel


def _is_depth_map(feature: Mapping[str, Any]) -> bool:
    for details in (feature, feature.get("info"), feature.get("video_info")):
        if isinstance(details, dict) and (details.get("is_depth_map") or details.get("video.is_depth_map")):
            return True
    return False


def _is_pixel_array(name: str, feature: Mapping[str, Any], has_cameras: bool) -> bool:
    """An array of a picture's shape is a camera if its name says so, or if it is uint8 and there is no other."""
    shape = declared_shape(feature)
    sides = [side for side in shape if side not in CHANNEL_COUNTS]
    if not holds_numbers(feature) or len(shape) > 3 or len(sides) != 2 or min(sides) < _SMALLEST_SIDE:
        return False
    if _NOT_COLOUR.intersection(_words(name)):
        return False
    if _PICTURE.intersection(_words(name)):
        return feature["dtype"] == "uint8" or 3 in shape
    return feature["dtype"] == "uint8" and len(shape) == 3 and not has_cameras


def declared_shape(feature: Mapping[str, Any]) -> list[int]:
    shape = feature.get("shape")
    is_valid = isinstance(shape, list) and all(isinstance(side, int) and side > 0 for side in shape)
    if not is_valid:
        return []
    return list(feature["shape"])


def default_action_keys(numeric: list[str]) -> list[str]:
    """Return the first of these groups that has a column: one named action, all `action.*`, or other spellings."""
    for name in ("action", "actions"):
        if name in numeric:
            return [name]
    dotted = [name for name in numeric if name.startswith("action.")]
    if dotted:
        return sorted(dotted)
    named = sorted(_with_word(numeric, _ACTION))
    whole = [name for name in named if name.lower() in _ACTION]
    if whole:
        return whole[:1]
    leading = [name for name in named if _words(name)[0] in _ACTION]
    if leading:
        return leading
    return named


def default_state_keys(numeric: list[str]) -> list[str]:
    """Return the column `observation.state` or `state`, or else all the columns under one of those names, sorted."""
    for name in _STATE:
        if name in numeric:
            return [name]
    for name in _STATE:
        dotted = [column for column in numeric if column.startswith(f"{name}.")]
        if dotted:
            return sorted(dotted)
    return []


def possible_actions(names: Iterable[str]) -> list[str]:
    """Return the columns whose names suggest actions."""
    return sorted(_with_word(names, _LIKE_ACTION))


def _with_word(names: Iterable[str], words: frozenset[str]) -> set[str]:
    found = set()
    for name in names:
        own_words = _words(name)
        if words.intersection(own_words) and _ABOUT_ACTIONS.isdisjoint(own_words):
            found.add(name)
    return found


def dimension_names(names: Any) -> list[str]:
    """Flatten `names`, which may be a list, nested lists, lists by group (such as `motors`) or a name-to-index map."""
    if isinstance(names, dict):
        positions = all(isinstance(value, int) for value in names.values())
        if positions:
            return sorted(names, key=names.__getitem__)
        return dimension_names(list(names.values()))
    if isinstance(names, list):
        flat = []
        for part in names:
            flat += dimension_names(part)
        return flat
    if names is None:
        return []
    return [str(names)]
