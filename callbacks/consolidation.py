"""Consolidating a model's long-term memory on a schedule."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from ..lit_models.core.errors import require_at_least
from ..lit_models.core.module import TrainingModule


class MemoryConsolidation(Callback):
    """Calls the module's `consolidate()` between updates, and logs the counts that it returns as `consolidation/*`.

    The command line adds one for a `MemoryLM`.

    Args:
        memory_consolidation_interval: Updates between calls. The default is the module's hyperparameter of that name.
    """

    def __init__(self, memory_consolidation_interval: int | None = None) -> None:
        require_at_least(1, memory_consolidation_interval=memory_consolidation_interval)
        self.interval = memory_consolidation_interval

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._step_before = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        interval = self.interval
        if interval is None:
            interval = pl_module.hparams.get("memory_consolidation_interval", 1_000)
        is_due = trainer.global_step // interval > self._step_before // interval
        skipped = isinstance(pl_module, TrainingModule) and pl_module.bad_updates > 0
        if is_due and not skipped:
            counts = {f"consolidation/{key}": float(count) for key, count in pl_module.consolidate().items()}
            for logger in trainer.loggers:
                logger.log_metrics(counts, step=trainer.global_step)
