"""Scenes with COLMAP models, transforms.json or RealEstate10K files, as episodes."""

import os
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ....lit_models.core.errors import UserError, warn
from ...fingerprints import short_hash
from ...formats.cameras.files import files_of
from ...formats.cameras.realestate import video_id
from ...formats.image_files import IMAGE_SUFFIXES
from ...formats.video_files import VIDEO_SUFFIXES, thread_map
from ..base import Source, output_stem
from ..files import files_in, unreadable_message, with_suffix
from .by_name import match_by_name, scene_folder, shown
from .by_time import Downloads, NoPictures, match_by_time
from .footage import Matched, Photographs, PosedFootage

PHOTOGRAPHS_A_SECOND = 6.0
"""Photographs have no rate of their own."""


class PosedScenes(Source):
    """Each camera file is an episode, in the order of the paths. A rig or a long gap makes it several.

    Args:
        root: The path that the user gave.
        camera_files: The pose files and the COLMAP models under it.
        files: All the files under it.
    """

    def __init__(self, root: Path, camera_files: Sequence[Path], files: Sequence[Path]) -> None:
        self.root = root
        self.cameras = ["video"]
        is_lone_pose_file = root.is_file() and _is_realestate(root)
        downloads = Downloads(files_in(root.parent) if is_lone_pose_file else files)
        results = dict(zip(camera_files, thread_map(lambda path: _attempt(path, downloads), camera_files), strict=True))
        absent = [result for result in results.values() if isinstance(result, NoPictures)]
        if len(absent) == len(results):
            raise absent[0]
        if absent:
            warn(f"Left out {len(absent)} pose file(s) without pictures. {absent[0]}")

        self.footage: dict[int, PosedFootage] = {}
        self.lengths = {}
        unreadable = {}
        for result in _without_repeats(results):
            if isinstance(result, Matched):
                for footage in result.footage:
                    self.footage[len(self.lengths)] = footage
                    self.lengths[len(self.lengths)] = len(footage.frames)
            elif not isinstance(result, NoPictures):
                unreadable[len(self.lengths)] = str(result)
                self.lengths[len(self.lengths)] = 0
        self.unreadable = unreadable
        if not self.footage:
            self.require_readable()
        self.fps = statistics.median_low(footage.fps or PHOTOGRAPHS_A_SECOND for footage in self.footage.values())
        self._warn_of_unmatched(
            sum(result.missing for result in results.values() if isinstance(result, Matched)), files
        )

    def _warn_of_unmatched(self, missing: int, files: Sequence[Path]) -> None:
        if missing:
            warn(f"Left out {missing} pose(s) of {self.root} whose pictures are not there.")
        if self.unreadable:
            return
        used = {file for footage in self.footage.values() for file in footage.pictures.files}
        with_photographs = [footage for footage in self.footage.values() if isinstance(footage.pictures, Photographs)]
        folders = {file.parent for footage in with_photographs for file in footage.pictures.files}
        scenes = {scene_folder(footage.path) for footage in with_photographs}
        unposed = [file for file in with_suffix(files, IMAGE_SUFFIXES) if file.parent in folders]
        unposed += [file for file in with_suffix(files, VIDEO_SUFFIXES) if file.parent not in scenes]
        unposed = [file for file in unposed if file not in used]
        if unposed:
            warn(f"Left out {len(unposed)} picture(s) or video(s) that have no pose, such as {unposed[0]}.")

    def require_readable(self) -> None:
        if self.unreadable:
            raise UserError(unreadable_message(list(self.unreadable.values())))

    def check(self, episode: int, view: str) -> int:
        _ = self._footage(episode).turns
        return 0

    def _footage(self, episode: int) -> PosedFootage:
        if episode in self.unreadable:
            raise UserError(self.unreadable[episode])
        return self.footage[episode]

    def frames(self, episode: int, view: str, start: int, stop: int) -> Iterator[np.ndarray]:
        return self.every(1, episode, view, start, stop)

    def every(self, step: int, episode: int, view: str, start: int, stop: int) -> Iterator[np.ndarray]:
        return self._footage(episode).read(slice(start, stop, step), self.read_video)

    def controls(self, episode: int) -> dict[str, np.ndarray]:
        w2c, intrinsic = self._footage(episode).cameras()
        return {**super().controls(episode), "w2c": w2c, "intrinsic": intrinsic}

    def label(self, episode: int, view: str) -> str:
        path = self._footage(episode).path
        name = path.stem if _is_realestate(path) else scene_folder(path).name
        return output_stem(episode, name[:80])

    def files(self, episode: int, views: Sequence[str]) -> list[Path]:
        if episode in self.unreadable:
            return []
        footage = self.footage[episode]
        return [*files_of(footage.path), *footage.pictures.files]

    def frame_checksums(self, episode: int, view: str) -> bytes:
        distortions = [frame.lens.distortion for frame in self._footage(episode).frames]
        return self.recorded_checksums(episode, view) + repr(distortions).encode()

    def recorded_checksums(self, episode: int, view: str) -> bytes:
        return self._footage(episode).pictures.checksums()

    def scene(self, episode: int) -> str | None:
        """RealEstate10K cuts each video, which shows one house, into many clips."""
        path = self._footage(episode).path
        if _is_realestate(path):
            name = video_id(path) or path.stem
        else:
            name = Path(os.path.relpath(scene_folder(path), self.root)).as_posix()
        return short_hash(os.fsencode(name))


def _is_realestate(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def _attempt(path: Path, downloads: Downloads) -> Matched | UserError:
    try:
        if _is_realestate(path):
            return match_by_time(path, downloads)
        return match_by_name(path)
    except UserError as error:
        return error


def _without_repeats(results: dict[Path, Matched | UserError]) -> list[Matched | UserError]:
    """Tools keep several forms of one reconstruction. A repeat could be both trained on and held out.

    Of the files that share most of their pictures, the highest in the folders is kept, or else the larger.
    """
    identities: dict[Path, set[object]] = {}
    for path, result in results.items():
        if isinstance(result, Matched) and _is_realestate(path):
            identities[path] = {path.stem}
        elif isinstance(result, Matched):
            identities[path] = {frame for footage in result.footage for frame in shown(footage)}
    seen: set[object] = set()
    repeats = []
    for path in sorted(identities, key=lambda path: (len(path.parts) + path.is_dir(), -len(identities[path]))):
        if 2 * len(identities[path] & seen) > len(identities[path]):
            repeats.append(path)
        else:
            seen |= identities[path]
    if repeats:
        warn(f"Left out {len(repeats)} camera file(s) whose pictures another one has too, such as {repeats[0]}.")
    left_out = set(repeats)
    return [result for path, result in results.items() if path not in left_out]
