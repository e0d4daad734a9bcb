"""Where a LeRobot data set (v2.0, v2.1, v3.0) keeps each episode, according to its metadata."""

import math
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ...lit_models.core.checkpoint import require_real_file
from ...lit_models.core.errors import UserError
from ..text_files import read_object, read_records, whole_number
from ..video_files import index_video

_FIELD = re.compile(r"\{(\w+)(?::(0?\d{0,2}d))?\}")


class Segment(NamedTuple):
    """The `frames` frames of a video file, from `first` on, that belong to an episode. None means all the rest."""

    path: Path
    first: int = 0
    frames: int | None = None


def is_lerobot(path: Path) -> bool:
    return (path / "meta" / "info.json").exists()


def open_parquet(path: Path) -> pq.ParquetFile:
    require_real_file(path)
    try:
        return pq.ParquetFile(path)
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"{path} has no parquet footer: it is cut short, or its writer never closed it. Get a whole copy."
        ) from error


def read_parquet(path: Path, columns: list[str] | None = None) -> pa.Table:
    open_parquet(path).close()
    try:
        return pq.read_table(path, columns=columns, partitioning=None)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged ({error}). Download it again.") from error


class Layout:
    """The metadata of one data set. Its totals, splits and codecs are often stale, and are not used."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.info_path = root / "meta" / "info.json"
        self.info = info = read_object(self.info_path)
        version = str(info.get("codebase_version")).lower().removeprefix("v")
        if version not in ("2.0", "2.1", "3.0"):
            raise UserError(
                f"{self.info_path}: codebase_version is {info.get('codebase_version')!r}. "
                "litloom reads v2.0, v2.1 and v3.0; convert the data set with LeRobot."
            )
        self.shared_files = version == "3.0"
        fps, features = info.get("fps"), info.get("features")
        if isinstance(fps, bool) or not isinstance(fps, int | float) or not 0 < fps < math.inf:
            raise UserError(f"{self.info_path}: fps is {fps!r}; it must be a positive number.")
        if not isinstance(features, dict) or not all(isinstance(feature, dict) for feature in features.values()):
            raise UserError(f"{self.info_path}: features must map each column's name to its description.")
        for name, feature in features.items():
            if not isinstance(dtype := feature.get("dtype"), str) or not dtype.strip():
                raise UserError(
                    f"{self.info_path}: the feature {name} has no dtype. Give one such as video or float32."
                )
            feature["dtype"] = dtype.strip().lower()
        self.fps, self.features = float(fps), features
        self.chunks_size = whole_number({"chunks_size": 1000} | info, "chunks_size", str(self.info_path)) or 1000
        self.rows: dict[int, dict[str, Any]] = {}
        for place, row in self._episode_records():
            episode = whole_number(row, "episode_index", place)
            if episode in self.rows:
                raise UserError(f"{place}: episode {episode} is listed twice. Remove one.")
            self.rows[episode] = row | {"length": whole_number(row, "length", place)}
        if not self.rows:
            raise UserError(f"{root / 'meta'} lists no episodes.")
        self.rows = dict(sorted(self.rows.items()))
        self._counted: dict[str, dict[int, Segment]] = {}
        self._starts: dict[str, set[tuple[Path, int]]] = {}

    def _episode_records(self) -> list[tuple[str, dict[str, Any]]]:
        if not self.shared_files:
            return read_records(self.root / "meta" / "episodes.jsonl")
        records = []
        for path in sorted(self.root.glob("meta/episodes/*/[!.]*.parquet")):
            columns = [name for name in open_parquet(path).schema_arrow.names if not name.startswith("stats")]
            records += [(f"{path}, row {n}", row) for n, row in enumerate(read_parquet(path, columns).to_pylist())]
        return records

    @cached_property
    def tasks(self) -> dict[int, str]:
        """Each task's text by its index, ascending."""
        if self.shared_files:
            path = self.root / "meta" / "tasks.parquet"
            records = [(f"{path}, row {n}", row) for n, row in enumerate(read_parquet(path).to_pylist())]
        else:
            records = read_records(self.root / "meta" / "tasks.jsonl")
        tasks: dict[int, str] = {}
        for place, row in records:
            index, text = whole_number(row, "task_index", place), row.get("task", row.get("__index_level_0__"))
            if not isinstance(text, str):
                raise UserError(f"{place}: task is {'missing' if text is None else repr(text)}; it must be text.")
            if tasks.setdefault(index, text) != text:
                raise UserError(f"{place}: task {index} is listed twice, with different texts. Remove one.")
        return dict(sorted(tasks.items()))

    @cached_property
    def _task_numbers(self) -> dict[str, int]:
        return {text: index for index, text in reversed(self.tasks.items())}

    def listed_task(self, episode: int) -> int:
        """The first task that the episode's entry names, or -1 if it names none."""
        listed = self.rows[episode].get("tasks")
        if not listed:
            return -1
        text = str(listed[0] if isinstance(listed, list) else listed)
        if text not in self._task_numbers:
            raise UserError(
                f"{self.root / 'meta'}: episode {episode} names the task {text[:80]!r}, which the list of tasks lacks. "
                "Spell it alike in both."
            )
        return self._task_numbers[text]

    def _path(self, template: str, episode: int = 0, chunk: int = 0, file: int = 0, view: str = "") -> Path:
        """Fill in one of info.json's templates. Only known fields count, and the result stays inside the data set."""
        text = self.info.get(template)
        if not isinstance(text, str):
            raise UserError(f"{self.info_path}: {template} is {text!r}; it must be a path template.")
        fields: dict[str, Any] = {"episode_index": episode, "video_key": view}
        fields |= {"episode_chunk": chunk, "chunk_index": chunk, "episode_file": file, "file_index": file}
        try:
            relative = _FIELD.sub(lambda match: format(fields[match[1]], match[2] or ""), text)
        except (KeyError, ValueError):
            relative = "{"
        if "{" in relative:
            raise UserError(f"{self.info_path}: {template} has an unknown field. It may use {', '.join(fields)}.")
        relative = os.path.normpath(relative.replace("\\", "/"))
        if Path(relative).is_absolute() or ".." in Path(relative).parts:
            raise UserError(f"{self.info_path}: {template} leads outside the data set, to {relative}. Correct it.")
        return self.root / relative

    def _numbered_files(self, template: str, view: str = "") -> list[Path]:
        """A v3.0 template's files in order, up to the first gap."""
        paths: list[Path] = []
        while True:
            path = self._path(template, 0, *divmod(len(paths), self.chunks_size), view)
            if not path.exists() or path in paths[-1:]:
                return paths
            paths.append(path)

    @cached_property
    def _data_files(self) -> dict[int, Path]:
        """Which file really holds each episode's rows."""
        return {
            episode: path
            for path in self._numbered_files("data_path")
            if "episode_index" in open_parquet(path).schema_arrow.names
            for episode in read_parquet(path, ["episode_index"])["episode_index"].unique().to_pylist()
        }

    def data_path(self, episode: int) -> Path:
        if not self.shared_files:
            return self._path("data_path", episode, episode // self.chunks_size)
        row = self.rows[episode]
        if row.get("data/file_index") is None:
            return self._data_files.get(episode) or self._path("data_path", episode)
        return self._path("data_path", episode, int(row.get("data/chunk_index") or 0), int(row["data/file_index"]))

    def video_path(self, episode: int, view: str) -> Path:
        """The episode's file, or where the table does not say, the camera's first."""
        if not self.shared_files:
            return self._path("video_path", episode, episode // self.chunks_size, view=view)
        chunk, file = (int(self.rows[episode].get(f"videos/{view}/{key}_index") or 0) for key in ("chunk", "file"))
        return self._path("video_path", episode, chunk, file, view)

    def segment(self, episode: int, view: str) -> Segment:
        """Each camera has file numbers and offsets of its own, independent of the data file's."""
        path = self.video_path(episode, view)
        if not self.shared_files:
            return Segment(path)
        begin, end = (self.rows[episode].get(f"videos/{view}/{key}_timestamp") for key in ("from", "to"))
        if begin is None:
            require_real_file(path)
            return self._count_out(view)[episode]
        # The offsets are sums of floats. Rounding each to a frame number keeps late episodes from drifting.
        first, length = round(begin * self.fps), self.rows[episode]["length"]
        frames = length if end is None else round(end * self.fps) - first
        # Some writers give the last frame's time as the end. That frame is this episode's unless another starts there.
        if frames == length - 1 and (path, first + frames) not in self._first_frames(view):
            frames = length
        return Segment(path, first, frames)

    def _first_frames(self, view: str) -> set[tuple[Path, int]]:
        """Where each episode starts in the camera's files."""
        if view not in self._starts:
            times = {episode: row.get(f"videos/{view}/from_timestamp") for episode, row in self.rows.items()}
            self._starts[view] = {
                (self.video_path(episode, view), round(time * self.fps))
                for episode, time in times.items()
                if time is not None
            }
        return self._starts[view]

    def _count_out(self, view: str) -> dict[int, Segment]:
        """Without timestamps, episodes lie back to back in the camera's files."""
        if view not in self._counted:
            paths, segments, first = self._numbered_files("video_path", view), {}, 0
            for episode, row in self.rows.items():
                if first >= index_video(paths[0]).frames and len(paths) > 1:
                    if first > index_video(paths[0]).frames:
                        break
                    paths, first = paths[1:], 0
                segments[episode] = Segment(paths[0], first, row["length"])
                first += row["length"]
            if len(paths) > 1 or first < index_video(paths[0]).frames:
                raise UserError(
                    f"{paths[0]} has {index_video(paths[0]).frames} frames and its episodes have {first}, and the "
                    f"episode table has no videos/{view}/from_timestamp to place them by. Repair the table."
                )
            self._counted[view] = segments
        return self._counted[view]
