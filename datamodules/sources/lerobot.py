"""A LeRobot data set as a source of episodes, matching each data row to a frame of each camera."""

import hashlib
import io
import math
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, compress, islice, product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from ...lit_models.core.errors import UserError
from ..formats.image_files import read_image
from ..formats.video_files import thread_map
from ..formats.video_index import index_video
from .base import Source
from .lerobot_frames import Segments, frames_of_rows
from .lerobot_layout import Layout
from .lerobot_rows import DataFile, data_file, numbers_of


class LeRobotSet(Source):
    """Reads v2.0, v2.1 and v3.0, with cameras stored as video files or as images inside the parquet files.

    Args:
        root: The folder that holds meta/info.json.
        action_keys: The columns to concatenate into the action. The default is `action` or `actions`, or else every
            `action.*` column, sorted by name.
    """

    def __init__(self, root: Path, action_keys: Sequence[str] | None = None) -> None:
        self.root, self.layout = root, Layout(root)
        self.fps = self.layout.fps
        self.lengths = {episode: row["length"] for episode, row in self.layout.rows.items()}
        features = self.layout.features
        self.cameras = [name for name, feature in features.items() if _is_colour_camera(feature)]
        numeric = [name for name, f in features.items() if f["dtype"].startswith(("float", "int", "uint", "bool"))]
        for key in action_keys or ():
            if key not in numeric:
                raise UserError(f"{key} is not a numeric column of {root}. Choose from: {', '.join(numeric)}.")
        whole = [name for name in ("action", "actions") if name in numeric]
        self._segments: dict[str, Segments] = {}
        self._picked: dict[tuple[int, str], np.ndarray] = {}
        self.action_keys = list(action_keys or whole[:1] or sorted(n for n in numeric if n.startswith("action.")))

    def settings(self) -> dict[str, Any]:
        return {"fps": self.fps, "action_keys": self.action_keys}

    def action_names(self) -> list[str] | None:
        """Use a feature's `names` if it has one per dimension, and otherwise the column's name with an index."""
        if (episode := next((n for n in self.lengths if self.layout.data_path(n).exists()), None)) is None:
            return None
        file, rows = self._rows(episode)
        names: list[str] = []
        for key in (key for key in self.action_keys if key in file.names):
            width = numbers_of(file.table([key]).take(rows[:1]), key, file.path).shape[1]
            listed, column = _flattened(self.layout.features[key].get("names")), key.removeprefix("action.")
            if len(listed) != width:
                names += [column] if width == 1 else [f"{column} {number}" for number in range(width)]
            else:
                names += [f"{column} {name}" if self.action_keys[1:] else name for name in listed]
        return names

    def tasks(self) -> dict[int, str]:
        return self.layout.tasks

    def _in_parquet(self, view: str) -> bool:
        return self.layout.features[view]["dtype"] == "image"

    def _frames_path(self, episode: int, view: str) -> Path:
        return self.layout.data_path(episode) if self._in_parquet(view) else self.layout.video_path(episode, view)

    def has(self, episode: int, view: str) -> bool:
        return self._frames_path(episode, view).exists()

    def is_downloaded(self, episode: int, views: Sequence[str]) -> bool:
        return super().is_downloaded(episode, views) and self.layout.data_path(episode).exists()

    def files(self, episode: int, views: Sequence[str]) -> list[Path]:
        videos = [self._video_path(episode, view) for view in views if not self._in_parquet(view)]
        return [self.layout.data_path(episode), *videos]

    def _video_path(self, episode: int, view: str) -> Path:
        """Return the episode's video path. Videos are opened only if the episode table has no timestamps."""
        counted = self.layout.shared_files and not self._camera(view).listing(episode)
        return self._camera(view)[episode].path if counted else self.layout.video_path(episode, view)

    def _camera(self, view: str) -> Segments:
        if view not in self._segments:
            self._segments[view] = Segments(self.layout, view)
        return self._segments[view]

    def expected_file(self, view: str) -> Path | None:
        return self._frames_path(next(iter(self.lengths)), view)

    def stamp(self, episode: int, views: Sequence[str]) -> list[int]:
        """Also include the episode table's timestamps, since they determine which frames are read."""
        listings = [None if self._in_parquet(view) else self._camera(view).listing(episode) for view in views]
        return [*super().stamp(episode, views), *(zlib.crc32(repr(listing).encode()) for listing in listings)]

    def check(self, episode: int, view: str) -> int:
        if self._in_parquet(view):
            self._rows(episode)
            return 0
        self._frame_numbers(episode, view)
        return self._camera(view)[episode].frames - self.lengths[episode]

    def _frame_numbers(self, episode: int, view: str) -> tuple[Path, np.ndarray]:
        """Return the video file, and the index in it of each row's frame."""
        (path, first, found), length = self._camera(view)[episode], self.lengths[episode]
        if found < length:
            raise UserError(
                f"{path} has {found} frames for episode {episode}, which has {length}. Download or record the video "
                "again. If it only ends early, `litloom cache --cut-to-shortest` drops the last rows."
            )
        # Equally many frames and rows are matched in order. Without a data file, as for a VAE, use the first frames.
        if (
            found == self.layout.rows[episode]["length"]
            or found == length
            or not self.layout.data_path(episode).exists()
        ):
            return path, first + np.arange(length)
        if (episode, view) not in self._picked:
            file, rows = self._rows(episode)
            columns = (file.column(key, rows) for key in ("frame_index", "timestamp"))
            picked = frames_of_rows(index_video(path).seconds()[first : first + found], len(rows), *columns)
            if picked is None:
                raise UserError(
                    f"{path} has {found} frames for the {length} rows of episode {episode}, and frame_index and "
                    f"timestamp in {file.path} do not agree on which are meant. Trim the video as the rows were."
                )
            self._picked[episode, view] = first + picked
        return path, self._picked[episode, view][:length]

    def cut_to_shortest(self, episode: int, views: Sequence[str]) -> None:
        """Truncate to the shortest video.

        A video with a timestamp gap lost frames in the middle, and is still refused.
        """
        for view in (view for view in views if not self._in_parquet(view)):
            path, first, found = self._camera(view)[episode]
            steps = np.diff(index_video(path).seconds()[first : first + found])
            if 1 < found < self.lengths[episode] and steps.max() < 1.5 * np.median(steps):
                self.lengths[episode] = found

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

        self.unreadable = dict(sorted(chain.from_iterable(thread_map(faults, filter(Path.exists, by_file)))))

    def frames(self, episode: int, view: str, start: int, stop: int) -> Iterator[np.ndarray]:
        return self.every(1, episode, view, start, stop)

    def every(self, step: int, episode: int, view: str, start: int, stop: int) -> Iterator[np.ndarray]:
        if self._in_parquet(view):
            for number, picture in islice(enumerate(self._pictures(episode, view, start, stop), start), 0, None, step):
                yield read_image(picture, f"{self.layout.data_path(episode)}: frame {number} of {view}")
            return
        path, numbers = self._frame_numbers(episode, view)
        first, *later = wanted = numbers[start:stop:step].tolist()
        stride = math.gcd(*(number - first for number in later)) or 1
        frames = self.read_video(path, first, wanted[-1] + 1, stride)
        yield from compress(frames, np.isin(range(first, wanted[-1] + 1, stride), wanted))

    def frame_checksums(self, episode: int, view: str) -> bytes:
        if not self._in_parquet(view):
            path, numbers = self._frame_numbers(episode, view)
            return index_video(path).fingerprint(numbers)
        pictures = self._pictures(episode, view, 0, self.lengths[episode])
        first = next(pictures)
        checksums = b"".join(hashlib.sha256(picture).digest() for picture in chain([first], pictures))
        # Version 0.1.0 clipped 16-bit images and ignored orientation and transparency, so invalidate those caches.
        shown = read_image(first, f"{self.layout.data_path(episode)}: frame 0 of {view}")
        stored = np.asarray(Image.open(io.BytesIO(first)).convert("RGB"))
        return checksums + b"as shown" * (not np.array_equal(shown, stored))

    def controls(self, episode: int) -> dict[str, np.ndarray]:
        file, rows = self._rows(episode)
        path, names = file.path, file.names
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

    def _rows(self, episode: int) -> tuple[DataFile, np.ndarray]:
        """The episode's data file, and the numbers of its rows there in frame order."""
        path = self.layout.data_path(episode)
        file = data_file(path)
        rows = file.rows(episode if self.layout.shared_files else None)
        length = self.layout.rows[episode]["length"]
        if len(rows) != length or not len(rows):
            raise UserError(
                f"{path} has {len(rows)} rows for episode {episode}, whose listed length is {length}. "
                "Download the file again, or correct the length."
            )
        return file, rows

    def _pictures(self, episode: int, view: str, start: int, stop: int) -> Iterator[bytes]:
        """Stream the encoded images, without holding the column in memory."""
        file, every = self._rows(episode)
        path, rows, edges = file.path, every[start:stop].tolist(), file.group_edges
        if view not in file.names:
            raise UserError(f"{path} has no column {view}, which info.json declares. Choose another with --views.")
        low, high = edges.searchsorted([min(rows), max(rows)], side="right") - 1
        wanted, waiting, done, row = set(rows), {}, 0, int(edges[low])
        try:
            for batch in pq.ParquetFile(path, metadata=file.metadata).iter_batches(
                16, list(range(low, high + 1)), [view]
            ):
                for cell in batch.column(0):
                    if row in wanted:
                        value = cell.as_py()
                        waiting[row] = (value.get("bytes") if isinstance(value, dict) else value) or b""
                    row += 1
                while rows[done] in waiting:
                    yield waiting.pop(rows[done])
                    done += 1
                    if done == len(rows):
                        return
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{path} is damaged ({error}). Download it again.") from error


def _is_colour_camera(feature: dict[str, Any]) -> bool:
    details = [part for part in (feature, feature.get("info"), feature.get("video_info")) if isinstance(part, dict)]
    depth = any(part.get("is_depth_map") or part.get("video.is_depth_map") for part in details)
    return feature["dtype"] in ("video", "image") and not depth


def _flattened(names: Any) -> list[str]:
    """Flatten `names`, which may be a list, nested lists, lists by group (such as `motors`) or a name-to-index map."""
    if isinstance(names, dict):
        positions = all(isinstance(value, int) for value in names.values())
        return sorted(names, key=names.__getitem__) if positions else _flattened(list(names.values()))
    if isinstance(names, list):
        return [name for part in names for name in _flattened(part)]
    return [] if names is None else [str(names)]
