"""A manifest of videos with captions, poses and actions, as episodes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...lit_models.core.errors import UserError, warn
from ...lit_models.world.geometry.cameras import ACTION_LABELS
from ..formats.arrays import as_array, as_rigid, read_array
from ..formats.cameras.lenses import PINHOLE
from ..formats.pose_files import WORLDPLAY_STRIDE, Poses, as_intrinsic, read_poses
from ..formats.text_files import read_records
from ..formats.video_index import VideoIndex
from .files import VideoFiles, listed_path, manifest_folder
from .frame_rates import is_same_rate, rate_of

KEYS = ("video_path", "caption", "w2c", "intrinsic", "action", "pose_path")
_ACTION_SPELLINGS = ("actions", "action_path", "actions_path", "action_file", "actions_file")


def as_actions(rows: np.ndarray, place: object) -> np.ndarray:
    """Integer labels [N], or float vectors [N,A]."""
    if rows.ndim == 1:
        if (rows % 1).any():
            raise UserError(
                f"{place}: a flat list is labels, which are whole numbers. Give one number a frame as [N,1]."
            )
        if not 0 <= rows.min() <= rows.max() < ACTION_LABELS:
            raise UserError(f"{place}: a label is 9·move + turn, from 0 to 80. For other numbers give rows [N,A].")
        return rows.astype(np.int64)
    if rows.ndim != 2:
        raise UserError(f"{place} has shape {list(rows.shape)}; actions are labels [N] or vectors [N,A].")
    return rows.astype(np.float64)


def _normalize_line(line: dict[str, Any], place: str) -> None:
    """Give a line's keys their usual spellings, and check its paths and its caption."""
    line.setdefault("video_path", line.get("video"))
    for key in _ACTION_SPELLINGS:
        if key in line and "action" not in line:
            line["action"] = line.pop(key)
    for key in ("video_path", "caption", "pose_path"):
        if key in line and not isinstance(line[key], str):
            fault = "missing" if line[key] is None else "not text"
            raise UserError(f"{place}: {key} is {fault}. A line has {', '.join(KEYS)}.")
    has_matrices = "w2c" in line
    has_intrinsic = "intrinsic" in line
    if has_matrices != has_intrinsic or (has_matrices and "pose_path" in line):
        raise UserError(f"{place}: give poses as pose_path, or as both w2c and intrinsic.")


def _is_scene(path: Path) -> bool:
    return path.is_dir() and not (path / "poses.npy").exists()


def _has_poses(line: Mapping[str, Any]) -> bool:
    return "w2c" in line or "pose_path" in line


def _check_unknown_keys(path: Path, lines: Sequence[Mapping[str, Any]]) -> None:
    """Warn of the keys that are not read. Refuse one that seems to hold the only poses."""
    keys: set[str] = set()
    for line in lines:
        keys.update(line)
    unknown = sorted(keys - {*KEYS, "video"})
    like_poses = [key for key in unknown if re.search("pose|c2w|trinsic", key)]
    if like_poses and not any(map(_has_poses, lines)):
        raise UserError(f"{path}: {like_poses[0]} is not read. Give poses as pose_path, or as w2c and intrinsic.")
    if unknown:
        warn(f"{path}: ignoring {', '.join(unknown[:8])}. A line has {', '.join(KEYS)}.")


def _require_all_or_none(name: str, is_given: list[bool], places: Sequence[str]) -> None:
    if any(is_given) and not all(is_given):
        place = places[is_given.index(False)]
        raise UserError(f"{place} has no {name}, and other lines do. Add it, or remove the line.")


class Manifest(VideoFiles):
    """Each line is an episode: `video_path`, and optionally `caption`, `action`, and `pose_path` or `w2c` with
    `intrinsic`. Arrays are lists or .npy files, with a row for each video frame. Paths are relative to the manifest.
    """

    def __init__(self, path: Path) -> None:
        records = read_records(path)
        if not records:
            raise UserError(f"{path} lists no videos.")
        self.places = [place for place, _ in records]
        self.lines = [line for _, line in records]
        for place, line in records:
            _normalize_line(line, place)
        _check_unknown_keys(path, self.lines)
        _require_all_or_none("poses", [_has_poses(line) for line in self.lines], self.places)
        _require_all_or_none("action", ["action" in line for line in self.lines], self.places)
        _require_all_or_none("caption", ["caption" in line for line in self.lines], self.places)

        captions = dict.fromkeys(line["caption"] for line in self.lines if "caption" in line)
        self.task_of = {caption: task for task, caption in enumerate(captions)}
        self.folder = manifest_folder(path, self.lines[0]["video_path"], f"{self.places[0]}: video_path")
        videos = [self._path(episode, "video_path") for episode in range(len(records))]
        super().__init__(path, videos, one_rate=True)

    def _resampled(self, episode: int, index: VideoIndex, fps: float) -> np.ndarray | None:
        """A pose goes with its frame. An action leads to the next frame, so no frame may be skipped or repeated."""
        if "action" not in self.lines[episode]:
            return super()._resampled(episode, index, fps)
        if index.frames > 1 and not is_same_rate(rate_of(index), fps):
            raise UserError(
                f"{self.places[episode]} has an action for each of {rate_of(index):.4g} frames a second, and the "
                f"data set has {fps:.4g}. Leave it out, or give the videos of each rate their own manifest and cache."
            )
        return None

    def _path(self, episode: int, key: str) -> Path:
        return listed_path(self.folder, self.lines[episode][key], f"{self.places[episode]}: {key}")

    def _array(self, episode: int, key: str) -> np.ndarray:
        value = self.lines[episode][key]
        if isinstance(value, str):
            return read_array(self._path(episode, key))
        return as_array(value, f"{self.places[episode]}: {key}")

    def tasks(self) -> dict[int, str]:
        return {task: caption for caption, task in self.task_of.items()}

    def files(self, episode: int, views: Sequence[str]) -> list[Path]:
        line = self.lines[episode]
        named = []
        for key in ("w2c", "intrinsic", "action", "pose_path"):
            if isinstance(line.get(key), str):
                named.append(self._path(episode, key))
        beside = []
        for path in named:
            beside += [path / "poses.npy", path / "intrinsics.npy", path.with_name("intrinsics.npy")]
            if _is_scene(path):
                beside += sorted([*path.glob("*.*"), *path.glob("sparse/**/*.*")])
        assert self.root is not None
        return [self.root, self.paths[episode], *named, *beside]

    def controls(self, episode: int) -> dict[str, np.ndarray]:
        self.check(episode, "video")
        line = self.lines[episode]
        place = self.places[episode]
        frames = self.indexes[episode].frames
        task = self.task_of.get(line.get("caption"), 0)
        controls = {"task_index": np.full(frames, task, np.int64)}
        if "action" in line:
            controls["action"] = as_actions(self._array(episode, "action"), f"{place}: action")
        if _has_poses(line):
            poses = self._poses(episode)
            covered_frames = WORLDPLAY_STRIDE * (len(poses.w2c) - 1) + 1
            if poses.per_latent and covered_frames != frames:
                raise UserError(
                    f"{place} has {len(poses.w2c)} poses, one for each latent, which takes "
                    f"{covered_frames} frames; its video has {frames}."
                )
            poses = poses.per_frame()
            controls["w2c"] = poses.w2c
            controls["intrinsic"] = poses.intrinsic
        for key, rows in controls.items():
            if len(rows) != frames:
                kind = "actions" if key == "action" else "poses"
                raise UserError(f"{place} has {len(rows)} {kind}, and its video has {frames} frames. Give one a frame.")
        picked = self.contents.picked.get(episode, slice(None))
        return {key: rows[picked] for key, rows in controls.items()}

    def _poses(self, episode: int) -> Poses:
        line = self.lines[episode]
        place = self.places[episode]
        height, width, _ = next(self.frames(episode, "video", 0, 1)).shape
        if "pose_path" in line:
            poses = read_poses(self._path(episode, "pose_path"), (height, width))
            if poses.model != PINHOLE:
                raise UserError(
                    f"{place}: its camera has the distortion {poses.model}, which a manifest's video keeps. Give the "
                    "scene's folder in place of the manifest, or undistort the video."
                )
            return poses
        w2c = as_rigid(self._array(episode, "w2c"), f"{place}: w2c")
        intrinsic = as_intrinsic(self._array(episode, "intrinsic"), len(w2c), (height, width), place)
        return Poses(w2c, intrinsic)
