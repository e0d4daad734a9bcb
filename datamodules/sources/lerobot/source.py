"""A LeRobot data set as a source of episodes, matching each data row to a frame of each camera."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np

from ....lit_models.core.errors import UserError, warn
from ...formats.video_files import thread_map
from ...formats.video_index import index_video
from ..base import Source
from ..frame_rates import read_numbered
from .columns import (
    camera_names,
    default_action_keys,
    default_state_keys,
    dimension_names,
    holds_numbers,
    possible_actions,
    seems_colour,
)
from .frames import Segment, Segments
from .layout import LeRobotLayout
from .matching import FrameMismatch, Rows, frames_of_rows, is_plainly_in_order
from .pictures import ParquetCamera
from .rows import data_file, numbers_of


class LeRobotSet(Source):
    """Reads v2.0, v2.1 and v3.0, with cameras stored as video files or as columns of the parquet files.

    Args:
        root: The folder that holds meta/info.json.
        action_keys: The columns to concatenate into the action. The default is `action` or `actions`, or else every
            `action.*` column, or else the columns that spell the word otherwise, sorted by name.
    """

    def __init__(self, root: Path, action_keys: Sequence[str] | None = None) -> None:
        self.root = root
        self.layout = LeRobotLayout(root)
        self.fps = self.layout.fps
        self.lengths = {episode: row["length"] for episode, row in self.layout.rows.items()}
        features = self.layout.features
        self.cameras = camera_names(features)
        self.numeric_columns = [
            name for name, feature in features.items() if holds_numbers(feature) and name not in self.cameras
        ]
        if action_keys:
            self._require_numeric(action_keys)
            self.action_keys = list(action_keys)
        else:
            self.action_keys = default_action_keys(self.numeric_columns)
        self._segments: dict[str, Segments] = {}
        self._parquet_cameras = {view: ParquetCamera(self.layout, view) for view in self.cameras}
        self._picked: dict[tuple[int, str], np.ndarray] = {}
        self._warned: set[str] = set()

    def _require_numeric(self, keys: Sequence[str]) -> None:
        """A column that info.json does not declare is accepted if the data files have it."""
        numeric = self.numeric_columns
        for key in keys:
            if key in numeric:
                continue
            if key in self.layout.features or key not in self._columns():
                raise UserError(f"{key} is not a numeric column of {self.root}. Choose from: {', '.join(numeric)}.")

    def state_keys(self, named: Sequence[str] = ()) -> list[str]:
        """Return the columns that make the robot's state: the named ones, or else those named like a state, if any."""
        if not named:
            return default_state_keys(self.numeric_columns)
        self._require_numeric(named)
        return list(named)

    def _first_downloaded(self) -> int | None:
        for episode in self.lengths:
            if self.layout.data_path(episode).exists():
                return episode
        return None

    def _columns(self) -> list[str]:
        """Return the columns that the data files really have."""
        episode = self._first_downloaded()
        if episode is None:
            return []
        return data_file(self.layout.data_path(episode)).names

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def settings(self) -> dict[str, Any]:
        return {"fps": self.fps, "action_keys": self.action_keys}

    def action_names(self) -> list[str] | None:
        """Use a feature's `names` if it has one per dimension, and otherwise the column's name with an index."""
        episode = self._first_downloaded()
        if episode is None:
            return None
        file, rows = self.layout.episode_rows(episode)
        names: list[str] = []
        for key in self.action_keys:
            if key not in file.names:
                continue
            first_row = file.table([key]).take(rows[:1])
            width = numbers_of(first_row, key, file.path).shape[1]
            names += self._dimension_names(key, width)
        return names

    def _dimension_names(self, key: str, width: int) -> list[str]:
        feature = self.layout.features.get(key, {})
        listed = dimension_names(feature.get("names"))
        column = key.removeprefix("action.").removeprefix("actions.")
        if len(listed) == width:
            if len(self.action_keys) == 1:
                return listed
            return [f"{column} {name}" for name in listed]
        if width == 1:
            return [column]
        return [f"{column} {number}" for number in range(width)]

    def tasks(self) -> dict[int, str]:
        return self.layout.tasks

    def seems_colour(self, view: str) -> bool:
        return seems_colour(view, self.layout.features[view])

    def _in_parquet(self, view: str) -> bool:
        return self.layout.features[view]["dtype"] != "video"

    def _frames_path(self, episode: int, view: str) -> Path:
        if self._in_parquet(view):
            return self.layout.data_path(episode)
        return self.layout.video_path(episode, view)

    def has(self, episode: int, view: str) -> bool:
        return self._frames_path(episode, view).exists()

    def is_downloaded(self, episode: int, views: Sequence[str]) -> bool:
        return super().is_downloaded(episode, views) and self.layout.data_path(episode).exists()

    def files(self, episode: int, views: Sequence[str]) -> list[Path]:
        videos = [self._camera(view).path(episode) for view in views if not self._in_parquet(view)]
        return [self.layout.data_path(episode), *videos]

    def _camera(self, view: str) -> Segments:
        if view not in self._segments:
            self._segments[view] = Segments(self.layout, view)
        return self._segments[view]

    def expected_file(self, view: str) -> Path | None:
        return self._frames_path(next(iter(self.lengths)), view)

    def stamp(self, episode: int, views: Sequence[str]) -> list[int]:
        """Also include what the metadata says about which frames and rows are read."""
        task = None
        with suppress(UserError):  # It is reported if the rows have no task_index.
            task = self.layout.listed_task(episode)
        stamp = super().stamp(episode, views)
        metadata = (self.fps, self.action_keys, task)
        stamp.append(zlib.crc32(repr(metadata).encode()))
        for view in views:
            if self._in_parquet(view):
                stamp.append(self._parquet_cameras[view].checksum_of_files(episode))
            else:
                stamp.append(self._camera(view).checksum(episode))
        return stamp

    def check(self, episode: int, view: str) -> int:
        if self._in_parquet(view):
            self.layout.episode_rows(episode)
            return 0
        _, numbers = self._frame_numbers(episode, view)
        return self._camera(view)[episode].frames - len(np.unique(numbers))

    def _frame_numbers(self, episode: int, view: str) -> tuple[Path, np.ndarray]:
        """Return the video file, and the index in it of each row's frame."""
        segment = self._camera(view)[episode]
        picked = self._match(episode, view)
        if len(picked) < self.lengths[episode]:
            raise UserError(
                f"{segment.path} has {segment.frames} frames for episode {episode}, which has {self.lengths[episode]}. "
                "Download or record the video again. Nothing shows which frames are missing. If you know that they "
                "are its last ones, `litloom cache --cut-to-shortest` drops their rows."
            )
        return segment.path, segment.first + picked[: self.lengths[episode]]

    def _match(self, episode: int, view: str) -> np.ndarray:
        """Return the position in its segment of each row's frame. A video that seems to end early gives fewer."""
        segment = self._camera(view)[episode]
        length = self.layout.rows[episode]["length"]
        if (episode, view) in self._picked:
            return self._picked[episode, view]
        if is_plainly_in_order(segment.times(), Rows(length, self.fps)):
            return np.arange(length)
        try:
            picked = self._match_by_columns(episode, view, segment)
        except FrameMismatch as error:
            raise UserError(
                f"{segment.path} has {segment.frames} frames for the {length} rows of episode {episode}. {error}"
            ) from None
        if (np.diff(picked) == 0).any():
            self._warn_once(f"{view} is slower than the rows of {self.root}, so some rows share the nearest frame.")
        self._picked[episode, view] = picked
        return picked

    def _match_by_columns(self, episode: int, view: str, segment: Segment) -> np.ndarray:
        length = self.layout.rows[episode]["length"]
        if segment.frames >= length and not self.layout.data_path(episode).exists():
            return np.arange(length)  # A VAE needs no data file.
        file, rows = self.layout.episode_rows(episode)
        timing = Rows(length, self.fps, file.column("frame_index", rows), file.column("timestamp", rows))
        picked = frames_of_rows(segment.times(), timing)
        is_in_order = segment.frames != length and np.array_equal(picked, np.arange(len(picked)))
        if not is_in_order:
            return picked
        rate = self._camera(view).true_rate(episode)
        if rate:
            raise FrameMismatch(
                f"The other episodes have the same proportion, so {view} seems to have taken {rate:.3g} frames a "
                "second, and not the rate that its videos state. Choose another camera with --views, or make videos "
                "with one frame for each row."
            )
        return picked

    def cut_to_shortest(self, episode: int, views: Sequence[str]) -> None:
        """Drop the rows after the end of a video that seems to end early. Any other short video is still refused."""
        for view in views:
            if not self._in_parquet(view):
                self.lengths[episode] = min(self.lengths[episode], len(self._match(episode, view)))

    def rows_cut(self, episode: int) -> int:
        return self.layout.rows[episode]["length"] - self.lengths[episode]

    def note_unreadable(self, views: Sequence[str]) -> None:
        """Fill `unreadable` with the episodes whose frames are damaged or too few, without decoding any."""
        # Episodes that share a file go to one thread, so that it is indexed once.
        by_file: dict[Path, list[tuple[int, str]]] = {}
        for episode, view in product(self.lengths, views):
            by_file.setdefault(self._frames_path(episode, view), []).append((episode, view))

        def faults(path: Path) -> list[tuple[int, str]]:
            found = []
            for episode, view in by_file[path]:
                try:
                    self.check(episode, view)
                except UserError as error:
                    found.append((episode, str(error)))
            return found

        present = [path for path in by_file if path.exists()]
        all_faults = chain.from_iterable(thread_map(faults, present))
        self.unreadable = dict(sorted(all_faults))

    def frames(self, episode: int, view: str, start: int, stop: int) -> Iterator[np.ndarray]:
        return self.every(1, episode, view, start, stop)

    def every(self, step: int, episode: int, view: str, start: int, stop: int) -> Iterator[np.ndarray]:
        if self._in_parquet(view):
            wanted = range(self.lengths[episode])[start:stop:step]
            yield from self._parquet_cameras[view].frames(episode, wanted)
        else:
            path, numbers = self._frame_numbers(episode, view)
            yield from read_numbered(self.read_video, path, numbers[start:stop:step])

    def frame_checksums(self, episode: int, view: str) -> bytes:
        if self._in_parquet(view):
            return self._parquet_cameras[view].checksums(episode, self.lengths[episode])
        path, numbers = self._frame_numbers(episode, view)
        return index_video(path).fingerprint(numbers)

    def numbers(self, episode: int, keys: Sequence[str]) -> np.ndarray:
        """Return the episode's rows of these columns side by side, [N,D]."""
        file, rows = self.layout.episode_rows(episode)
        for key in keys:
            if key not in file.names:
                raise UserError(f"{file.path} has no column {key}. Choose among those that it has.")
        table = file.table(keys).take(rows[: self.lengths[episode]])
        return np.concatenate([numbers_of(table, key, file.path) for key in keys], axis=1)

    def controls(self, episode: int) -> dict[str, np.ndarray]:
        file, rows = self.layout.episode_rows(episode)
        path = file.path
        names = file.names
        for key in self.action_keys:
            if key not in names:
                raise UserError(f"{path} has no column {key}, which info.json declares. Choose with --action-key.")
        rows = rows[: self.lengths[episode]]
        table = file.table([*self.action_keys, "task_index"]).take(rows)
        if "task_index" in names:
            controls = {"task_index": numbers_of(table, "task_index", path)[:, 0].astype(np.int64)}
        else:
            controls = {"task_index": np.full(len(rows), self.layout.listed_task(episode), np.int64)}
        if self.action_keys:
            controls["action"] = np.concatenate([numbers_of(table, key, path) for key in self.action_keys], axis=1)
            return controls
        unused = possible_actions(names)
        if unused:
            self._warn_once(
                f"{self.root} is read without actions, but has the column(s) {', '.join(unused)}. "
                "If they are its actions, and are numbers, name them with --action-key."
            )
        return controls
