"""Reading a LeRobot data set's parquet files, and finding an episode's rows in them."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ....lit_models.core.errors import UserError
from ....lit_models.core.io.checkpoint import require_real_file
from ...formats.video_index import size_and_mtime

_ORDER_COLUMNS = ("episode_index", "frame_index", "timestamp")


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


class DataFile:
    """One parquet file of rows. In v3.0 it holds thousands of episodes, and is read once for all of them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_parquet(path) as file:
            self.names = file.schema_arrow.names
            self.metadata = file.metadata
        self._tables: dict[tuple[str, ...], pa.Table] = {}

    @cached_property
    def group_edges(self) -> np.ndarray:
        sizes = [self.metadata.row_group(group).num_rows for group in range(self.metadata.num_row_groups)]
        return np.cumsum([0, *sizes])

    def table(self, keys: Sequence[str]) -> pa.Table:
        """Read those of the columns that exist, as one chunk, since `take` would otherwise join chunks on each call."""
        present = tuple(key for key in dict.fromkeys(keys) if key in self.names)
        if present not in self._tables:
            self._tables[present] = read_parquet(self.path, list(present)).combine_chunks()
        return self._tables[present]

    @cached_property
    def _order_columns(self) -> dict[str, np.ndarray]:
        """The columns that order the rows, with NaN for a missing value. One that holds no numbers is left out."""
        table = self.table(_ORDER_COLUMNS)
        columns = {}
        for key in table.column_names:
            column = table[key].combine_chunks()
            if is_list(column.type) and not column.null_count:
                column = column.flatten()
            values = column.to_numpy(zero_copy_only=False)
            if values.dtype.kind in "fiu" and len(values) == len(table):
                columns[key] = values.astype(np.float64)
        return columns

    def column(self, key: str, rows: np.ndarray) -> np.ndarray | None:
        """Return these rows' `frame_index` or `timestamp`, or None if it is absent, incomplete or the same in all."""
        if key not in self._order_columns:
            return None
        values = self._order_columns[key][rows]
        is_constant = len(values) > 1 and (values == values[0]).all()
        if np.isfinite(values).all() and not is_constant:
            return values
        return None

    @cached_property
    def _by_episode(self) -> tuple[np.ndarray, np.ndarray]:
        episodes = numbers_of(self.table(_ORDER_COLUMNS), "episode_index", self.path)[:, 0]
        order = episodes.argsort(kind="stable")
        return episodes[order], order

    def episodes(self) -> frozenset[int]:
        if "episode_index" not in self.names or not self.metadata.num_rows:
            return frozenset()
        episodes, _ = self._by_episode
        return frozenset(np.unique(episodes).astype(np.int64).tolist())

    def rows(self, episode: int | None) -> np.ndarray:
        """The numbers of an episode's rows, or of all, in the file's order."""
        if episode is None or "episode_index" not in self.names or not self.metadata.num_rows:
            return np.arange(self.metadata.num_rows)
        episodes, rows = self._by_episode
        start = episodes.searchsorted(episode, side="left")
        stop = episodes.searchsorted(episode, side="right")
        return rows[start:stop]

    def in_frame_order(self, rows: np.ndarray, episode: int) -> np.ndarray:
        """Sort an episode's rows by `frame_index`. If that repeats, the timestamps must confirm the file's order."""
        numbers = self.column("frame_index", rows)
        seconds = self.column("timestamp", rows)
        if numbers is not None and (np.diff(numbers) > 0).all():
            return rows
        if numbers is None:
            if seconds is None or (np.diff(seconds) >= 0).all():
                return rows
            fault = "the timestamps go back, and no frame_index orders the rows"
        elif len(np.unique(numbers)) < len(rows):
            if seconds is not None and (np.diff(seconds) > 0).all():
                return rows
            position = np.flatnonzero(np.diff(numbers) <= 0)[0] + 1
            fault = f"frame_index goes from {numbers[position - 1]:.0f} to {numbers[position]:.0f} at row {position}"
        else:
            order = numbers.argsort()
            if seconds is None or (np.diff(seconds[order]) >= 0).all():
                return rows[order]
            fault = "frame_index and timestamp put the rows in different orders"
        raise UserError(
            f"{self.path}: in episode {episode}, {fault}. Keep one row for each frame, give each the number of its "
            "frame as frame_index, and set timestamp to frame_index / fps."
        )

    def cells(self, key: str, rows: np.ndarray) -> Iterator[pa.Array]:
        """Stream a large column's cells in these rows, each as an array of length 1."""
        wanted = rows.tolist()
        if not wanted:
            return
        first_group = self.group_edges.searchsorted(min(wanted), side="right") - 1
        last_group = self.group_edges.searchsorted(max(wanted), side="right") - 1
        groups = list(range(first_group, last_group + 1))
        members = set(wanted)
        waiting: dict[int, pa.Array] = {}
        done = 0
        row = int(self.group_edges[first_group])
        try:
            file = pq.ParquetFile(self.path, metadata=self.metadata)
            for batch in file.iter_batches(batch_size=16, row_groups=groups, columns=[key]):
                column = batch.column(key)
                for position in range(len(column)):
                    if row in members:
                        waiting[row] = column.slice(position, 1)
                    row += 1
                while wanted[done] in waiting:
                    yield waiting.pop(wanted[done])
                    done += 1
                    if done == len(wanted):
                        return
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{self.path} is damaged ({error}). Download it again.") from error


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def data_file(path: Path) -> DataFile:
    """Open a data file. The two most recently used are cached until they change on disk."""
    size, modified = size_and_mtime(path)
    return _data_file(path, size, modified)


@lru_cache(maxsize=2)
def _data_file(path: Path, size: int, modified: int) -> DataFile:
    return DataFile(path)


def numbers_of(table: pa.Table, key: str, path: Path) -> np.ndarray:
    """A column of scalars or of (nested) lists as [rows, width]: float32 where the file has that, else float64."""
    column = table[key].combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    while not column.null_count and pa.types.is_nested(column.type) and not pa.types.is_struct(column.type):
        if len(pc.list_value_length(column).unique()) > 1:
            raise UserError(f"{path}: the rows of {key} differ in length. Repair the file, or choose another column.")
        column = column.flatten()
    values = column.to_numpy(zero_copy_only=False)
    if values.dtype.kind not in "fiub" or column.null_count or not np.isfinite(values).all():
        raise UserError(f"{path}: {key} has values that are missing, not finite or not numbers. Repair the file.")
    dtype = np.float32 if values.dtype == np.float32 else np.float64
    return values.astype(dtype).reshape(len(table), -1)
