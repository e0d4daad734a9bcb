"""Where episodes come from: a LeRobot set, video files, a manifest, posed scenes, or the built-in room."""

from pathlib import Path

from ...lit_models.core.errors import UserError
from ..formats.cameras.files import camera_files
from ..formats.video_files import VIDEO_SUFFIXES
from .base import Source
from .files import VideoFiles, files_in, source_path, with_suffix
from .lerobot.layout import is_lerobot
from .lerobot.source import LeRobotSet
from .manifest import Manifest
from .media import is_manifest
from .room import Room
from .rooms import built_in
from .scenes.source import PosedScenes

__all__ = [
    "LeRobotSet",
    "Room",
    "Source",
    "VideoFiles",
    "built_in",
    "is_lerobot",
    "open_scenes",
    "open_source",
    "source_path",
]


def open_source(path: Path, action_keys: list[str] | None = None) -> Source:
    """Open the data at `path` with the `Source` class that fits its format."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a video file, a folder of videos or a LeRobot data set.")
    if is_lerobot(path):
        return LeRobotSet(path, action_keys)
    if action_keys:
        raise UserError(f"{path} has no meta/info.json, so it is no LeRobot set and has no action columns to choose.")
    files = [path] if path.is_file() else files_in(path)
    if path.is_dir():
        _refuse_videos_of_lerobot(path, files)
    if scenes := open_scenes(path, files):
        return scenes
    if is_manifest(path):
        source: VideoFiles = Manifest(path)
    elif path.is_file():
        source = VideoFiles(path, one_rate=True)
    else:
        source = VideoFiles(path, with_suffix(files, VIDEO_SUFFIXES), one_rate=True)
    if not source.has_readable_file():
        source.require_readable()
    return source


def open_scenes(path: Path, files: list[Path]) -> PosedScenes | None:
    """Return the posed scenes at a path that has these files, or None if it has no camera file."""
    found = camera_files(files)
    if not found:
        return None
    return PosedScenes(path, found, files)


def _refuse_videos_of_lerobot(root: Path, files: list[Path]) -> None:
    """Refuse a LeRobot set that would be read as a plain video folder, without actions and with its cameras mixed."""
    for file in files:
        if file.name == "info.json" and file.parent.name == "meta":
            raise UserError(f"{root} is no LeRobot set, but holds one. Give that one's folder, {file.parent.parent}.")
    if any(root.glob("data/*/*.parquet")):
        raise UserError(
            f"{root} looks like a LeRobot set, but has no meta/info.json. Download its meta folder, or give one "
            "camera's folder to train without actions."
        )
