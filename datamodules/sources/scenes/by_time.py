"""Finding the video or the photographs of a RealEstate10K file, and the picture at each pose's time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from ....lit_models.core.errors import UserError
from ...formats.cameras.frames import PosedFrame, natural_key
from ...formats.cameras.realestate import read_realestate, video_id
from ...formats.image_files import IMAGE_SUFFIXES
from ...formats.video_files import VIDEO_SUFFIXES
from ...formats.video_index import index_video
from ..frame_rates import nearest, typical_step
from .footage import Matched, Photographs, PosedFootage, VideoFrames


class NoPictures(UserError):
    """A RealEstate10K file's video is not there. Many of that data set's videos can no longer be downloaded."""


class Downloads:
    """The videos and the folders of photographs among some files, by their names."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.videos: dict[str, list[Path]] = defaultdict(list)
        self.photographs: dict[str, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for file in files:
            if file.suffix.lower() in VIDEO_SUFFIXES:
                self.videos[file.stem].append(file)
            elif file.suffix.lower() in IMAGE_SUFFIXES:
                self.photographs[file.parent.name][file.parent].append(file)


def match_by_time(path: Path, downloads: Downloads) -> Matched:
    folders = downloads.photographs.get(path.stem, {})
    videos = downloads.videos.get(path.stem) or downloads.videos.get(video_id(path) or "", [])
    found = list(folders) or videos
    if not found:
        raise NoPictures(
            f"{path} has no pictures. Give a folder that also holds {path.stem}.mp4, the whole video under its YouTube "
            f"id, or a folder {path.stem} of photographs that are named by their times."
        )
    if len(found) > 1:
        raise UserError(f"{path} may be of {found[0]} or of {found[1]}. Keep one.")
    frames = read_realestate(path)
    seconds = np.array([frame.seconds for frame in frames])
    fps = 1 / typical_step(seconds, default=1)
    if folders:
        files = _photographs_at(path, frames, folders[found[0]])
        present = [frame for frame in frames if frame.name in files]
        photographs = Photographs([files[frame.name] for frame in present])
        return Matched([PosedFootage(path, present, photographs, fps)], len(frames) - len(present))
    is_whole_video = videos[0].stem != path.stem
    return Matched([PosedFootage(path, frames, _frames_at(path, seconds, videos[0], is_whole_video), fps)])


def _photographs_at(path: Path, frames: Sequence[PosedFrame], files: Sequence[Path]) -> dict[str, Path]:
    """Return the photographs by the names of their frames."""
    by_time = {str(int(file.stem)): file for file in files if file.stem.isdecimal()}
    absent = [frame.name for frame in frames if frame.name not in by_time]
    if 2 * len(absent) < len(frames):
        return by_time
    is_numbered = len(absent) >= len(frames) - 1  # A time of 0 may be among the numbers.
    if is_numbered and len(files) == len(frames):
        in_order = sorted(files, key=lambda file: natural_key(file.name))
        return {frame.name: file for frame, file in zip(frames, in_order, strict=True)}
    raise UserError(
        f"{files[0].parent} has {len(files)} pictures for the {len(frames)} poses of {path}, and none for the time "
        f"{absent[0]}. Name each by its time in microseconds."
    )


def _frames_at(path: Path, seconds: np.ndarray, video: Path, is_whole_video: bool) -> VideoFrames:
    """Return the frames at these times, in the whole video or in one that was cut to them."""
    times = index_video(video, checksums=False).seconds()
    times = times - times[0]
    step = typical_step(times, default=1)
    is_cut = not is_whole_video and abs(times[-1] - np.ptp(seconds)) < 1.5 * step
    if not is_whole_video and len(times) == len(seconds):
        return VideoFrames(video, np.arange(len(times)))
    wanted = seconds - seconds[0] if is_cut else seconds
    numbers = nearest(times, wanted)
    if np.abs(times[numbers] - wanted).max() > 0.51 * step or (np.diff(numbers) == 0).any():
        raise UserError(
            f"{path} has poses from {seconds[0]:.2f} s to {seconds[-1]:.2f} s, and {video}, which lasts "
            f"{times[-1] + step:.2f} s, lacks a frame for some. Give the whole video at its own rate, or "
            "exactly that part."
        )
    return VideoFrames(video, numbers)
