"""Reading a LeRobot data set's parquet files, and finding an episode's rows in them."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...lit_models.core.checkpoint import require_real_file
from ...lit_models.core.errors import UserError
from ..formats.video_index import size_and_mtime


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
            self.names, self.metadata = file.schema_arrow.names, file.metadata
        self._tables: dict[tuple[str, ...], pa.Table] = {}

    @cached_property
    def group_edges(self) -> np.ndarray:
        return np.cumsum([0, *(self.metadata.row_group(n).num_rows for n in range(self.metadata.num_row_groups))])

    def table(self, keys: Sequence[str]) -> pa.Table:
        """Read those of the columns that exist, as one chunk, since `take` would otherwise join chunks on each call."""
        present = tuple(key for key in dict.fromkeys(keys) if key in self.names)
        if present not in self._tables:
            self._tables[present] = read_parquet(self.path, list(present)).combine_chunks()
        return self._tables[present]

    def _column(self, key: str) -> np.ndarray:
        return numbers_of(self.table(["episode_index", "frame_index"]), key, self.path)[:, 0]

    def column(self, key: str, rows: np.ndarray) -> np.ndarray | None:
        """These rows of a column of scalars, if the file has it."""
        return numbers_of(self.table([key]).take(rows), key, self.path)[:, 0] if key in self.names else None

    @cached_property
    def _in_frame_order(self) -> np.ndarray:
        if "frame_index" in self.names and self.metadata.num_rows:
            return self._column("frame_index").argsort(kind="stable")
        return np.arange(self.metadata.num_rows)

    @cached_property
    def _by_episode(self) -> tuple[np.ndarray, np.ndarray]:
        episodes = self._column("episode_index")[self._in_frame_order]
        order = episodes.argsort(kind="stable")
        return episodes[order], self._in_frame_order[order]

    def episodes(self) -> frozenset[int]:
        if "episode_index" not in self.names or not self.metadata.num_rows:
            return frozenset()
        return frozenset(np.unique(self._column("episode_index")).astype(np.int64).tolist())

    def rows(self, episode: int | None) -> np.ndarray:
        """The numbers of an episode's rows, or of all, in frame order."""
        if episode is None or "episode_index" not in self.names or not self.metadata.num_rows:
            return self._in_frame_order
        episodes, rows = self._by_episode
        return rows[episodes.searchsorted(episode) : episodes.searchsorted(episode, side="right")]


def data_file(path: Path) -> DataFile:
    """Open a data file. The two most recently used are cached until they change on disk."""
    return _data_file(path, *size_and_mtime(path))


@lru_cache(maxsize=2)
def _data_file(path: Path, size: int, modified: int) -> DataFile:
    return DataFile(path)


def numbers_of(table: pa.Table, key: str, path: Path) -> np.ndarray:
    """A column of scalars or of (nested) lists as [rows, width]: float32 where the file has that, else float64."""
    column = table[key].combine_chunks()
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    while not column.null_count and pa.types.is_nested(column.type) and not pa.types.is_struct(column.type):
        if len(pc.list_value_length(column).unique()) > 1:
            raise UserError(f"{path}: the rows of {key} differ in length. Repair the file, or choose another column.")
        column = column.flatten()
    values = column.to_numpy(zero_copy_only=False)
    if values.dtype.kind not in "fiub" or column.null_count or not np.isfinite(values).all():
        raise UserError(f"{path}: {key} has values that are missing, not finite or not numbers. Repair the file.")
    return values.astype(np.float32 if values.dtype == np.float32 else np.float64).reshape(len(table), -1)
