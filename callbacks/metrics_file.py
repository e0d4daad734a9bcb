"""The logger for metrics.csv, which has one row per step and is continued by a resumed run."""

import csv
import io
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from ..lit_models.core.errors import warn
from ..lit_models.core.io.atomic import atomic_write


class MetricsFile(Logger):
    """Writes `metrics.csv` in `folder` at every logged step. Lightning's CSVLogger erases it on resuming."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__()
        self.path = Path(folder) / "metrics.csv"
        self.rows: dict[int, dict[str, str]] = {}
        self._columns = ["step"]
        self._last_line = 0
        """The byte offset of the last row in the file."""
        self._is_behind = False

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since config.yaml holds the hyperparameters."""

    @rank_zero_only
    def continue_from(self, history: Path, step: int) -> None:
        """Load the rows of `history` up to `step`. Later rows belong to lost updates, which will be repeated."""
        self.rows = {}
        if step and history.exists():
            # A kill can cut the last line short.
            whole_lines, _, _ = history.read_text(encoding="utf-8-sig").rpartition("\n")
            for row in csv.DictReader(io.StringIO(whole_lines)):
                if row.get("step", "").isdigit() and int(row["step"]) <= step:
                    self.rows[int(row["step"])] = {key: value for key, value in row.items() if key and value}
        with self._unless_busy():
            self._rewrite()

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        step = int(step or 0)
        row = {"step": str(step)}
        for key, value in metrics.items():
            if key != "step":
                row[key] = f"{float(value):.7g}"
        last = next(reversed(self.rows), None)
        self.rows.setdefault(step, {}).update(row)
        fits_at_the_end = last is not None and step >= last and row.keys() <= set(self._columns)
        with self._unless_busy():
            if fits_at_the_end and self.path.exists() and not self._is_behind:
                self._write_last_row(step, is_new=step != last)
            else:
                self._rewrite()

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self._is_behind:
            with self._unless_busy():
                self._rewrite()

    @contextmanager
    def _unless_busy(self) -> Iterator[None]:
        """On Windows a spreadsheet that has the file open keeps others from writing it. That must not end the run."""
        try:
            yield
        except PermissionError:
            if sys.platform != "win32":
                raise
            if not self._is_behind:
                warn(f"{self.path} is open in another program. It gets the new rows once that closes it.")
            self._is_behind = True

    def _write_last_row(self, step: int, is_new: bool) -> None:
        with self.path.open("r+b") as file:
            # Validation adds to its update's row, which is the last.
            if is_new:
                self._last_line = file.seek(0, io.SEEK_END)
            else:
                self._last_line = file.seek(self._last_line)
            file.write(self._lines([self.rows[step]]))
            file.truncate()

    def _lines(self, rows: Iterable[Mapping[str, str]]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue().encode()

    def _rewrite(self) -> None:
        if sys.platform == "win32" and self.path.exists():
            self.path.open("r+b").close()  # This fails at once if the file is busy, where replacing it would wait.
        self.rows = dict(sorted(self.rows.items()))
        header = {"step": "step"}
        for row in self.rows.values():
            for column in row:
                header[column] = column
        self._columns = list(header)
        *earlier, last = [header, *self.rows.values()]
        with atomic_write(self.path) as file:
            self._last_line = file.write(self._lines(earlier))
            file.write(self._lines([last]))
        self._is_behind = False
