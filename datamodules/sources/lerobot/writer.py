"""Writing episodes in LeRobot's v3.0 layout.

Each episode gets its own video and data file, so the data set is valid after each episode.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from ....lit_models.core.errors import UserError
from ....lit_models.core.io.atomic import atomic_write
from ....lit_models.core.io.checkpoint import write_json
from ...formats.video_files import writing_video
from .statistics import PixelHistogram, Statistics, column_statistics, merged

CAMERA = "observation.images.screen"
GAME = "gymnasium"
"""The `robot_type` that tells `litloom demo` that a data set is a recorded game."""
CHUNK = 1000
"""The files in a folder, and the episodes in a file of the episode table."""
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
INFO_PATH = "meta/info.json"
TASKS_PATH = "meta/tasks.parquet"
LOCK_PATH = ".record.lock"
_TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")
_NO_PICTURE = np.zeros((0, 0, 3), np.uint8)
_SCALARS = {
    "next.reward": "float32",
    "next.done": "bool",
    "next.terminated": "bool",
    "next.truncated": "bool",
    "next.success": "bool",
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}


class Row(NamedTuple):
    """A frame [H,W,3] with even sides, the action taken after it, and what came of that action."""

    picture: np.ndarray
    action: np.ndarray
    reward: float
    terminated: bool = False
    truncated: bool = False
    success: bool = False


@contextmanager
def claiming(root: Path) -> Iterator[None]:
    """Keep other recordings out of a new folder. What one left there before its first episode ended is removed."""
    _leftovers(root)  # Refuse a folder with other files before the lock's file is put into it.
    root.mkdir(parents=True, exist_ok=True)
    lock = FileLock(root / LOCK_PATH)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another `litloom record` is writing to {root}. Give another --out.") from None
    try:
        # info.json marks the others as leftovers, so it goes last.
        for path in sorted(_leftovers(root), key=lambda path: path == root / INFO_PATH):
            path.unlink()
        yield
    finally:
        lock.release()


def _leftovers(root: Path) -> list[Path]:
    """Return the files of a recording that finished no episode. Refuse a folder that holds any other."""
    if root.is_file():
        raise UserError(f"--out {root} is a file. Give a new folder.")
    unfinished = []
    if _has_no_episodes(root):
        names = (INFO_PATH, TASKS_PATH, _numbered(DATA_PATH, 0), _numbered(VIDEO_PATH, 0))
        unfinished = [root / name for name in names]
    leftovers = []
    for path in root.rglob("*"):
        is_folder = path.is_dir() and not path.is_symlink()
        if is_folder or path == root / LOCK_PATH or path.name == ".DS_Store":
            continue
        if path not in unfinished and not _TEMPORARY_NAME.fullmatch(path.name):
            raise UserError(f"--out {root} is not empty: it holds {path.relative_to(root)}. Give a new folder.")
        leftovers.append(path)
    return leftovers


def _has_no_episodes(root: Path) -> bool:
    try:
        info = json.loads((root / INFO_PATH).read_bytes())
        return info["robot_type"] == GAME and info["total_episodes"] == 0
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return False


def _numbered(template: str, number: int) -> str:
    return template.format(video_key=CAMERA, chunk_index=number // CHUNK, file_index=number % CHUNK)


def _place(prefix: str, number: int) -> dict[str, int]:
    return {f"{prefix}/chunk_index": number // CHUNK, f"{prefix}/file_index": number % CHUNK}


class LeRobotWriter:
    """Adds episodes to a folder that `claiming` holds."""

    def __init__(self, root: Path, fps: float, action_names: Sequence[str], task: str) -> None:
        self.root = root
        # LeRobot finds a frame by its time, so the rows must have exactly the rate that the video can store.
        rate = Fraction(fps).limit_denominator(1001)
        self.fps = float(rate)
        if rate.denominator == 1:  # info.json then holds an integer, as LeRobot's does.
            self.fps = rate.numerator
        self.action_names = list(action_names)
        self.task = task
        self.episodes = 0
        self.frames = 0
        self._shape: tuple[int, ...] = ()
        self._statistics: dict[str, Statistics] = {}
        self._listed: list[pa.Table] = []
        """The rows of the episode table's latest file."""

    def add(self, rows: Iterable[Row]) -> None:
        """Write an episode. Readers see it once its files are whole, when the episode table and info.json list it."""
        histogram = PixelHistogram()
        steps = []
        with writing_video(self.root / _numbered(VIDEO_PATH, self.episodes), self.fps) as add_frame:
            for row in rows:
                add_frame(row.picture)
                histogram.add(row.picture)
                steps.append(row._replace(picture=_NO_PICTURE))  # An episode's pictures may not fit in memory.
            if self.episodes == 0:
                self._shape = row.picture.shape
                write_json(self.root / INFO_PATH, self._info())
                self._write_table(TASKS_PATH, _task_table(self.task))
        columns = self._columns(steps)
        self._write_table(_numbered(DATA_PATH, self.episodes), _data_table(columns))

        statistics = {CAMERA: histogram.statistics()}
        for name, values in columns.items():
            statistics[name] = column_statistics(values)
        self._list_episode(len(steps), statistics)
        for name, own in statistics.items():
            if name in self._statistics:
                self._statistics[name] = merged(self._statistics[name], own)
            else:
                self._statistics[name] = own
        self.episodes += 1
        self.frames += len(steps)
        write_json(self.root / "meta/stats.json", self._statistics)
        write_json(self.root / INFO_PATH, self._info())

    def _columns(self, steps: list[Row]) -> dict[str, np.ndarray]:
        terminated = [step.terminated for step in steps]
        truncated = [step.truncated for step in steps]
        numbers = np.arange(len(steps))
        scalars: dict[str, Any] = {
            "next.reward": [step.reward for step in steps],
            "next.done": np.logical_or(terminated, truncated),
            "next.terminated": terminated,
            "next.truncated": truncated,
            "next.success": [step.success for step in steps],
            "timestamp": numbers / self.fps,
            "frame_index": numbers,
            "episode_index": np.full_like(numbers, self.episodes),
            "index": self.frames + numbers,
            "task_index": np.zeros_like(numbers),
        }
        columns = {"action": np.asarray([step.action for step in steps], np.float32)}
        for name, dtype in _SCALARS.items():
            columns[name] = np.asarray(scalars[name], dtype)
        return columns

    def _list_episode(self, length: int, statistics: dict[str, Statistics]) -> None:
        table_number = self.episodes // CHUNK
        record = {
            "episode_index": self.episodes,
            "tasks": [self.task],
            "length": length,
            "dataset_from_index": self.frames,
            "dataset_to_index": self.frames + length,
            **_place("data", self.episodes),
            **_place(f"videos/{CAMERA}", self.episodes),
            f"videos/{CAMERA}/from_timestamp": 0.0,
            f"videos/{CAMERA}/to_timestamp": length / self.fps,
            **_place("meta/episodes", table_number),
        }
        for column, own in statistics.items():
            for name, values in own.items():
                record[f"stats/{column}/{name}"] = values.tolist()
        if self.episodes % CHUNK == 0:
            self._listed = []
        table = pa.concat_tables([*self._listed, pa.Table.from_pylist([record])]).combine_chunks()
        self._write_table(_numbered(EPISODES_PATH, table_number), table)
        self._listed = [table]

    def _write_table(self, name: str, table: pa.Table) -> None:
        with atomic_write(self.root / name) as file:
            pq.write_table(table, file)

    def _info(self) -> dict[str, Any]:
        height, width, channels = self._shape
        video = {
            "video.height": height,
            "video.width": width,
            "video.channels": channels,
            "video.codec": "h264",
            "video.pix_fmt": "yuv420p",
            "video.fps": self.fps,
            "is_depth_map": False,
            "has_audio": False,
        }
        features = {
            CAMERA: {"dtype": "video", "shape": self._shape, "names": ["height", "width", "channels"], "info": video},
            "action": {"dtype": "float32", "shape": [len(self.action_names)], "names": self.action_names},
        }
        for name, dtype in _SCALARS.items():
            features[name] = {"dtype": dtype, "shape": [1], "names": None}
        return {
            "codebase_version": "v3.0",
            "robot_type": GAME,
            "fps": self.fps,
            "total_episodes": self.episodes,
            "total_frames": self.frames,
            "total_tasks": 1,
            "splits": {"train": f"0:{self.episodes}"},
            "chunks_size": CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH,
            "features": features,
        }


def _data_table(columns: dict[str, np.ndarray]) -> pa.Table:
    """LeRobot reads a column of width 1 as scalars, and a wider one as lists of a fixed size."""
    arrays = {name: pa.array(values.ravel()) for name, values in columns.items()}
    width = columns["action"].shape[1]
    if width > 1:
        arrays["action"] = pa.FixedSizeListArray.from_arrays(arrays["action"], width)
    return pa.table(arrays)


def _task_table(task: str) -> pa.Table:
    """LeRobot reads this table with pandas, and takes a task's text from the index, which the metadata declares."""
    columns: list[dict[str, Any]] = [
        {"name": "task_index", "field_name": "task_index", "pandas_type": "int64", "numpy_type": "int64"},
        {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object"},
    ]
    columns = [dict(column, metadata=None) for column in columns]
    described = {"index_columns": ["task"], "columns": columns}
    return pa.table({"task_index": [0], "task": [task]}, metadata={"pandas": json.dumps(described)})
