"""Where episodes come from: a LeRobot set, video files, a manifest of posed videos, or the built-in room."""

from pathlib import Path

from ...lit_models.core.errors import UserError
from .base import Source
from .files import VideoFiles
from .lerobot import LeRobotSet
from .lerobot_layout import is_lerobot
from .manifest import Manifest
from .media import is_manifest
from .room import Room
from .rooms import built_in

__all__ = ["LeRobotSet", "Room", "Source", "VideoFiles", "built_in", "is_lerobot", "open_source"]


def open_source(path: Path, action_keys: list[str] | None = None) -> Source:
    """Open the data at `path` with the `Source` class that fits its format."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a video file, a folder of videos or a LeRobot data set.")
    if is_lerobot(path):
        return LeRobotSet(path, action_keys)
    if action_keys:
        raise UserError(f"{path} has no meta/info.json, so it is no LeRobot set and has no action columns to choose.")
    source = Manifest(path) if is_manifest(path) else VideoFiles(path)
    if not source.indexes:
        source.require_readable()
    return source
