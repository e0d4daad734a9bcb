"""Where a LeRobot data set (v2.0, v2.1, v3.0) keeps each episode, according to its metadata."""

import math
import ntpath
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ....lit_models.core.errors import UserError
from ...formats.text_files import read_object, read_records, whole_number
from .rows import DataFile, data_file, open_parquet, read_parquet

DEFAULT_CHUNKS_SIZE = 1000
_FIELD = re.compile(r"\{(\w+)(?::(0?\d{0,2}d))?\}")


def is_lerobot(path: Path) -> bool:
    return (path / "meta" / "info.json").exists()


def _parquet_records(path: Path, columns: list[str] | None = None) -> list[tuple[str, dict[str, Any]]]:
    """Return each row with its place for error messages, as `read_records` does."""
    rows = read_parquet(path, columns).to_pylist()
    return [(f"{path}, row {number}", row) for number, row in enumerate(rows)]


class LeRobotLayout:
    """The metadata of one data set. Its totals, splits and codecs are often stale, and are not used."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.info_path = root / "meta" / "info.json"
        info = read_object(self.info_path)
        self.info = info
        version = str(info.get("codebase_version")).lower().removeprefix("v")
        if version not in ("2.0", "2.1", "3.0"):
            raise UserError(
                f"{self.info_path}: codebase_version is {info.get('codebase_version')!r}. "
                "litloom reads v2.0, v2.1 and v3.0; convert the data set with LeRobot."
            )
        self.shared_files = version == "3.0"
        fps = info.get("fps")
        features = info.get("features")
        if isinstance(fps, bool) or not isinstance(fps, int | float) or not 0 < fps < math.inf:
            raise UserError(f"{self.info_path}: fps is {fps!r}; it must be a positive number.")
        if not isinstance(features, dict) or not all(isinstance(feature, dict) for feature in features.values()):
            raise UserError(f"{self.info_path}: features must map each column's name to its description.")
        for name, feature in features.items():
            dtype = feature.get("dtype")
            if not isinstance(dtype, str) or not dtype.strip():
                raise UserError(
                    f"{self.info_path}: the feature {name} has no dtype. Give one such as video or float32."
                )
            feature["dtype"] = dtype.strip().lower()
        self.fps = float(fps)
        self.features = features
        chunks_size = 0
        if "chunks_size" in info:
            chunks_size = whole_number(info, "chunks_size", str(self.info_path))
        self.chunks_size = chunks_size or DEFAULT_CHUNKS_SIZE
        self.rows: dict[int, dict[str, Any]] = {}
        for place, row in self._episode_records():
            episode = whole_number(row, "episode_index", place)
            if episode in self.rows:
                raise UserError(f"{place}: episode {episode} is listed twice. Remove one.")
            self.rows[episode] = row | {"length": whole_number(row, "length", place)}
        if not self.rows:
            raise UserError(f"{root / 'meta'} lists no episodes.")
        self.rows = dict(sorted(self.rows.items()))
        self._held: dict[Path, frozenset[int]] = {}
        self._shared_paths: dict[tuple[str, int, int, str], Path] = {}

    def _episode_records(self) -> list[tuple[str, dict[str, Any]]]:
        if not self.shared_files:
            return read_records(self.root / "meta" / "episodes.jsonl")
        records = []
        for path in sorted(self.root.glob("meta/episodes/*/[!.]*.parquet")):
            columns = [name for name in open_parquet(path).schema_arrow.names if not name.startswith("stats")]
            records += _parquet_records(path, columns)
        return records

    @cached_property
    def tasks(self) -> dict[int, str]:
        """Each task's text by its index, ascending."""
        if self.shared_files:
            records = _parquet_records(self.root / "meta" / "tasks.parquet")
        else:
            records = read_records(self.root / "meta" / "tasks.jsonl")
        tasks: dict[int, str] = {}
        for place, row in records:
            index = whole_number(row, "task_index", place)
            text = row.get("task", row.get("__index_level_0__"))
            if not isinstance(text, str):
                shown = "missing" if text is None else repr(text)
                raise UserError(f"{place}: task is {shown}; it must be text.")
            if index in tasks and tasks[index] != text:
                raise UserError(f"{place}: task {index} is listed twice, with different texts. Remove one.")
            tasks[index] = text
        return dict(sorted(tasks.items()))

    @cached_property
    def _task_numbers(self) -> dict[str, int]:
        return {text: index for index, text in reversed(self.tasks.items())}

    def listed_task(self, episode: int) -> int:
        """The first task that the episode's entry names, or -1 if it names none."""
        listed = self.rows[episode].get("tasks")
        if not listed:
            return -1
        if isinstance(listed, list):
            listed = listed[0]
        text = str(listed)
        if text not in self._task_numbers:
            raise UserError(
                f"{self.root / 'meta'}: episode {episode} names the task {text[:80]!r}, which the list of tasks lacks. "
                "Spell it alike in both."
            )
        return self._task_numbers[text]

    def _path(self, template: str, episode: int = 0, chunk: int = 0, file: int = 0, view: str = "") -> Path:
        """Return a path from a template. Those that many episodes share are built once."""
        if not self.shared_files or "episode_index" in str(self.info.get(template)):
            return self._filled_in(template, episode, chunk, file, view)
        key = (template, chunk, file, view)
        if key not in self._shared_paths:
            self._shared_paths[key] = self._filled_in(template, episode, chunk, file, view)
        return self._shared_paths[key]

    def _filled_in(self, template: str, episode: int, chunk: int, file: int, view: str) -> Path:
        """Fill in a path template from info.json. Unknown fields and paths outside the data set are refused."""
        text = self.info.get(template)
        if not isinstance(text, str):
            raise UserError(f"{self.info_path}: {template} is {text!r}; it must be a path template.")
        fields = {
            "episode_index": episode,
            "video_key": view,
            "episode_chunk": chunk,
            "chunk_index": chunk,
            "episode_file": file,
            "file_index": file,
        }

        def fill_in(match: re.Match[str]) -> str:
            name, format_spec = match.groups(default="")
            return format(fields[name], format_spec)

        try:
            relative = _FIELD.sub(fill_in, text)
        except (KeyError, ValueError):
            relative = None
        if relative is None or "{" in relative:
            raise UserError(f"{self.info_path}: {template} has an unknown field. It may use {', '.join(fields)}.")
        relative = os.path.normpath(relative.replace("\\", "/"))
        drive, _ = ntpath.splitdrive(relative)
        first_part, _, _ = relative.partition(os.sep)
        if drive or first_part in ("", ".."):
            raise UserError(f"{self.info_path}: {template} leads outside the data set, to {relative}. Correct it.")
        return self.root / relative

    def numbered_files(self, template: str, view: str = "") -> list[Path]:
        """A v3.0 template's files in order, up to the first gap."""
        paths: list[Path] = []
        while True:
            chunk, file = divmod(len(paths), self.chunks_size)
            path = self._path(template, 0, chunk, file, view)
            is_repeated = bool(paths) and path == paths[-1]  # The template may have no number in it.
            if not path.exists() or is_repeated:
                return paths
            paths.append(path)

    def _episodes_in(self, path: Path) -> frozenset[int]:
        """Return the episodes that a data file really contains. A damaged file is reported later, when it is read."""
        if path not in self._held:
            self._held[path] = frozenset()
            with suppress(UserError):
                self._held[path] = data_file(path).episodes()
        return self._held[path]

    @cached_property
    def _data_files(self) -> dict[int, Path]:
        files: dict[int, Path] = {}
        for path in self.numbered_files("data_path"):
            files.update(dict.fromkeys(self._episodes_in(path), path))
        return files

    def _listed_file(self, episode: int, prefix: str) -> tuple[int, int]:
        """Return the numbers of the chunk and the file that the episode table lists. A missing one is 0."""
        chunk = self.place(episode, f"{prefix}/chunk_index") or 0
        file = self.place(episode, f"{prefix}/file_index") or 0
        return int(chunk), int(file)

    def data_path(self, episode: int) -> Path:
        """Return the episode's data file.

        In v3.0 its contents are checked, since some converters list the previous file.
        """
        if not self.shared_files:
            return self._path("data_path", episode, episode // self.chunks_size)
        chunk, file = self._listed_file(episode, "data")
        listed = self._path("data_path", episode, chunk, file)
        if episode in self._episodes_in(listed):
            return listed
        return self._data_files.get(episode, listed)

    def episode_rows(self, episode: int) -> tuple[DataFile, np.ndarray]:
        """Return the episode's data file, and the numbers of its rows there in frame order."""
        file = data_file(self.data_path(episode))
        if self.shared_files:
            rows = file.rows(episode)
        else:
            rows = file.rows(None)
        length = self.rows[episode]["length"]
        if len(rows) != length or not len(rows):
            raise UserError(
                f"{file.path} has {len(rows)} rows for episode {episode}, whose listed length is {length}. "
                "Download the file again, or correct the length."
            )
        return file, file.in_frame_order(rows, episode)

    def place(self, episode: int, column: str) -> float | None:
        """Return a file index or a timestamp from the episode table, or None if it is missing."""
        value = self.rows[episode].get(column)
        if isinstance(value, float) and math.isnan(value):  # As pandas writes a missing value.
            return None
        if value is None:
            return None
        if not isinstance(value, int | float) or not -1 < value < math.inf:
            raise UserError(f"{self.root / 'meta/episodes'}: {column} is {value!r} for episode {episode}. Correct it.")
        return value

    def video_path(self, episode: int, view: str) -> Path:
        """Return the episode's video file, or the camera's first file if the table names none."""
        if not self.shared_files:
            return self._path("video_path", episode, episode // self.chunks_size, view=view)
        chunk, file = self._listed_file(episode, f"videos/{view}")
        return self._path("video_path", episode, chunk, file, view)
