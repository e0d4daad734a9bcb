"""A manifest of videos with captions, poses and actions, as episodes."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...lit_models.core.errors import UserError, warn
from ...lit_models.world.geometry.cameras import ACTION_LABELS
from ..formats.pose_files import WORLDPLAY_STRIDE, Poses, as_array, as_intrinsic, as_rigid, read_array, read_poses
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
        for place, line in zip(self.places, self.lines, strict=True):
            line.setdefault("video_path", line.get("video"))
            for key in _ACTION_SPELLINGS:
                if key in line and "action" not in line:
                    line["action"] = line.pop(key)
            for key in ("video_path", *(key for key in ("caption", "pose_path") if key in line)):
                if not isinstance(line[key], str):
                    fault = "missing" if line[key] is None else "not text"
                    raise UserError(f"{place}: {key} is {fault}. A line has {', '.join(KEYS)}.")
            if ("w2c" in line) != ("intrinsic" in line) or ("w2c" in line and "pose_path" in line):
                raise UserError(f"{place}: give poses as pose_path, or as both w2c and intrinsic.")
        unknown = {key for line in self.lines for key in line} - {*KEYS, "video"}
        posed = any(line.keys() & {"w2c", "pose_path"} for line in self.lines)
        if not posed and (near := sorted(key for key in unknown if re.search("pose|c2w|trinsic", key))):
            raise UserError(f"{path}: {near[0]} is not read. Give poses as pose_path, or as w2c and intrinsic.")
        if unknown:
            warn(f"{path}: ignoring {', '.join(sorted(unknown)[:8])}. A line has {', '.join(KEYS)}.")
        for name, keys in (("poses", {"w2c", "pose_path"}), ("action", {"action"}), ("caption", {"caption"})):
            has = [bool(keys & line.keys()) for line in self.lines]
            if any(has) and not all(has):
                raise UserError(
                    f"{self.places[has.index(False)]} has no {name}, and other lines do. Add it, or remove the line."
                )
        captions = dict.fromkeys(line["caption"] for line in self.lines if "caption" in line)
        self.task_of = {caption: task for task, caption in enumerate(captions)}
        self.folder = manifest_folder(path, self.lines[0]["video_path"], f"{self.places[0]}: video_path")
        super().__init__(path, [self._path(episode, "video_path") for episode in range(len(records))], one_rate=True)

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
        named = [self._path(episode, key) for key in KEYS[2:] if isinstance(line.get(key), str)]
        beside = [
            file
            for path in named
            for file in (path / "poses.npy", path / "intrinsics.npy", path.with_name("intrinsics.npy"))
        ]
        assert self.root is not None
        return [self.root, self.paths[episode], *named, *beside]

    def controls(self, episode: int) -> dict[str, np.ndarray]:
        self.check(episode, "video")
        line = self.lines[episode]
        place = self.places[episode]
        frames = self.indexes[episode].frames
        controls = {"task_index": np.full(frames, self.task_of.get(line.get("caption"), 0), np.int64)}
        if "action" in line:
            controls["action"] = as_actions(self._array(episode, "action"), f"{place}: action")
        if "w2c" in line or "pose_path" in line:
            poses = self._poses(episode)
            if poses.per_latent and WORLDPLAY_STRIDE * (len(poses.w2c) - 1) + 1 != frames:
                raise UserError(
                    f"{place} has {len(poses.w2c)} poses, one for each latent, which takes "
                    f"{WORLDPLAY_STRIDE * (len(poses.w2c) - 1) + 1} frames; its video has {frames}."
                )
            controls["w2c"], controls["intrinsic"], _ = poses.per_frame()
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
            return read_poses(self._path(episode, "pose_path"), (height, width))
        w2c = as_rigid(self._array(episode, "w2c"), f"{place}: w2c")
        return Poses(w2c, as_intrinsic(self._array(episode, "intrinsic"), len(w2c), (height, width), place))
