"""Progress reports with a rate and an ETA: a bar in a terminal, or a periodic line in a log file."""

import math
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, Self, TypeVar

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ..lit_models.core.module import TrainingModule

LOG_SECONDS = 20
BAR_SECONDS = 0.2
Item = TypeVar("Item")


class ProgressMeter:
    """Reports progress towards `total` on standard error. `total` is None if it is unknown.

    rich draws the bar. The rate and the ETA are worded here, so that a log file can get them as plain lines too: there
    rich prints nothing until the end, and tqdm writes carriage returns.
    """

    def __init__(self, label: str, unit: str, total: int | None, done: int = 0) -> None:
        self.label = label
        self.unit = unit
        self.total = total
        self.done = done
        self.note = ""
        self._first = done
        self._started = time.monotonic()
        self._shown = self._started
        self._console = Console(stderr=True)
        self._bar: Progress | None = None
        if self._console.is_terminal:
            self._bar = Progress(
                TextColumn(label),
                BarColumn(bar_width=20),
                TextColumn("{task.description}", markup=False),
                console=self._console,
                auto_refresh=False,
            )
            self._task = self._bar.add_task("", total=total, completed=done)
            self._bar.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self.close()
        elif self._bar is not None:
            self._bar.stop()

    def over(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the items, advancing the meter by one after each."""
        for item in items:
            yield item
            self.advance(1)

    def due(self) -> bool:
        """Whether the next `advance` will show anything."""
        interval = LOG_SECONDS if self._bar is None else BAR_SECONDS
        return time.monotonic() - self._shown > interval

    def advance(self, count: int) -> None:
        self.done += count
        if self.due():
            self._show(finished=False)

    def close(self) -> None:
        self._show(finished=True)
        if self._bar is not None:
            self._bar.stop()

    def _show(self, finished: bool) -> None:
        self._shown = time.monotonic()
        text = self._describe(self._shown - self._started, finished)
        if self._bar is None:
            self._console.out(f"{self.label} {text}", highlight=False)
        else:
            self._bar.update(self._task, completed=self.done, description=text, refresh=True)

    def _describe(self, elapsed: float, finished: bool) -> str:
        rate = (self.done - self._first) / max(elapsed, 1e-9)
        parts = []
        if self.total:
            parts.append(f"{self.done}/{self.total}")
        else:
            parts.append(str(self.done))
        if 0 < rate < 1:
            parts.append(f"{1 / rate:.1f} s each")
        else:
            parts.append(f"{rate:.1f} {self.unit}/s")
        if finished:
            parts.append(f"{timedelta(seconds=round(elapsed))} taken")
        elif self.total and rate:
            remaining = (self.total - self.done) / rate
            parts.append(f"{timedelta(seconds=round(remaining))} left")
        parts.append(self.note)
        return "  ".join(parts).rstrip()


def _total_updates(trainer: Trainer, module: LightningModule) -> int | None:
    """Return the number of updates in the whole run, or None if it has no end or that is unknown."""
    if trainer.max_steps > 0:
        return trainer.max_steps
    epochs = trainer.max_epochs
    batches = trainer.num_training_batches
    if epochs is None or epochs <= 0 or not math.isfinite(batches):
        return None
    accumulated = trainer.accumulate_grad_batches
    if isinstance(module, TrainingModule):
        accumulated = module.accumulate_grad_batches
    return math.ceil(batches / accumulated) * epochs


class UpdateProgress(ProgressBar):
    """One bar over all of a run's updates, where Lightning's would start again at each epoch."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._meter: ProgressMeter | None = None

    @property
    def is_enabled(self) -> bool:
        return self._enabled

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, **kwargs: Any) -> None:
        print(*args, **kwargs)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._enabled:
            self._meter = ProgressMeter("fit", "updates", _total_updates(trainer, pl_module), trainer.global_step)
        else:
            self._meter = None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._meter is not None:
            if self._meter.due():
                self._annotate(self._meter)
            self._meter.advance(trainer.global_step - self._meter.done)

    def _start_evaluation(self, trainer: Trainer, batches: Any) -> None:
        stage = trainer.state.fn
        if not self._enabled or stage is None or stage == "fit":
            return
        total = batches
        if isinstance(batches, list):  # It has the length of each loader.
            total = sum(batches)
        if total == math.inf:
            total = None
        self._meter = ProgressMeter(stage.value, "batches", total)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation(trainer, trainer.num_val_batches)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation(trainer, trainer.num_test_batches)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation(trainer, trainer.num_predict_batches)

    def _count_batch(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._meter is not None and trainer.state.fn != "fit":
            self._meter.advance(1)

    on_validation_batch_end = _count_batch
    on_test_batch_end = _count_batch
    on_predict_batch_end = _count_batch

    def _close(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._meter is not None:
            self._annotate(self._meter)
            self._meter.close()
        self._meter = None

    on_train_end = _close
    on_test_end = _close
    on_predict_end = _close

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._meter is not None:
            self._meter.close()
        self._meter = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._close(trainer, pl_module)

    def _annotate(self, meter: ProgressMeter) -> None:
        meter.note = "  ".join(f"{key} {value:.4g}" for key, value in self.trainer.progress_bar_metrics.items())
