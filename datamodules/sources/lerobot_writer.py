"""Writing episodes in LeRobot's v2.1 layout. The data set is valid after each episode."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...lit_models.core.atomic import atomic_write
from ...lit_models.core.checkpoint import write_json
from ..formats.video_files import writing_video

CAMERA, CHUNK = "observation.images.screen", 1000
GAME = "gymnasium"
"""The `robot_type` that tells `litloom demo` that a data set is a recorded game."""
DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
_SCALARS = {"next.reward": "float32", "timestamp": "float32"}
_SCALARS |= dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64")

Row = tuple[np.ndarray, np.ndarray, float]
"""A frame, the action taken after it, and that action's reward."""


class LeRobotWriter:
    def __init__(self, root: Path, fps: float, action_names: Sequence[str], task: str) -> None:
        self.root, self.fps, self.action_names, self.task = root, fps, list(action_names), task
        self.episodes = self.frames = 0

    def add(self, rows: Iterable[Row]) -> None:
        place = {"episode_chunk": self.episodes // CHUNK, "episode_index": self.episodes, "video_key": CAMERA}
        actions, rewards = [], []
        with writing_video(self.root / VIDEO_PATH.format(**place), self.fps) as add_frame:
            for picture, action, reward in rows:
                add_frame(picture)
                actions.append(action)
                rewards.append(reward)
        numbers = np.arange(len(actions))
        columns = rewards, numbers / self.fps, numbers, 0 * numbers + self.episodes, numbers + self.frames, 0 * numbers
        table = {name: np.asarray(values, _SCALARS[name]) for name, values in zip(_SCALARS, columns, strict=True)}
        with atomic_write(self.root / DATA_PATH.format(**place)) as file:
            pq.write_table(pa.table({"action": list(np.asarray(actions, np.float32)), **table}), file)
        self.episodes, self.frames = self.episodes + 1, self.frames + len(actions)
        write_json(self.root / "meta/info.json", self._info(picture.shape))
        if self.episodes == 1:
            self._append("tasks", {"task_index": 0, "task": self.task})
        self._append("episodes", {"episode_index": self.episodes - 1, "tasks": [self.task], "length": len(actions)})

    def _append(self, name: str, record: dict[str, Any]) -> None:
        with (self.root / f"meta/{name}.jsonl").open("a") as file:
            file.write(json.dumps(record) + "\n")

    def _info(self, shape: Sequence[int]) -> dict[str, Any]:
        features = {
            CAMERA: {"dtype": "video", "shape": list(shape), "names": ["height", "width", "channels"]},
            "action": {"dtype": "float32", "shape": [len(self.action_names)], "names": self.action_names},
            **{name: {"dtype": dtype, "shape": [1], "names": None} for name, dtype in _SCALARS.items()},
        }
        totals = {"total_episodes": self.episodes, "total_frames": self.frames, "total_tasks": 1}
        layout = {"chunks_size": CHUNK, "data_path": DATA_PATH, "video_path": VIDEO_PATH}
        kind = {"codebase_version": "v2.1", "robot_type": GAME, "fps": self.fps}
        return {**kind, **totals, **layout, "features": features}
