"""metrics.csv: one row a step, which a resumed run continues."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from ..lit_models.core.atomic import atomic_write


class MetricsFile(Logger):
    """Writes `metrics.csv` in `folder` at every logged step. Lightning's CSVLogger erases it on resuming."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__()
        self.path = Path(folder) / "metrics.csv"
        self.rows: dict[int, dict[str, str]] = {}
        self._columns = ["step"]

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
        """config.yaml holds them."""

    @rank_zero_only
    def continue_from(self, history: Path, step: int) -> None:
        """Take over the rows up to `step`. Later ones belong to updates that were lost and will be made again."""
        self.rows = {}
        if step and history.exists():
            # A kill can cut the last line short.
            whole_lines = history.read_text(encoding="utf-8-sig").rpartition("\n")[0]
            for row in csv.DictReader(io.StringIO(whole_lines)):
                if row.get("step", "").isdigit() and int(row["step"]) <= step:
                    self.rows[int(row["step"])] = {key: value for key, value in row.items() if key and value}
        self._rewrite()

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        step = int(step or 0)
        row = {"step": str(step)} | {key: f"{float(value):.7g}" for key, value in metrics.items() if key != "step"}
        appendable = bool(self.rows) and step > next(reversed(self.rows)) and row.keys() <= set(self._columns)
        self.rows[step] = self.rows.get(step, {}) | row
        if appendable:
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns, lineterminator="\n").writerow(row)
        else:
            self._rewrite()

    def _rewrite(self) -> None:
        self.rows = dict(sorted(self.rows.items()))
        self._columns = list(dict.fromkeys(["step", *(key for row in self.rows.values() for key in row)]))
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows.values())
        with atomic_write(self.path) as file:
            file.write(text.getvalue().encode())
