"""The callback that writes a run's config.yaml, metrics.csv, curves.png and test_metrics.json."""

import json
import math
import time
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from ..lit_models import ObjectModel, RewardModel, WorldModel
from ..lit_models.core.io.atomic import atomic_write, warn_if_read_only
from ..lit_models.core.lightning.internals import set_root_dir
from ..lit_models.core.module import TrainingModule
from .curves import draw_curves
from .metrics_file import MetricsFile
from .retention import back_up_newer_checkpoints

CONFIG_KEY = "litloom_config"
"""The checkpoint key that holds the full command-line configuration."""
WANDB_KEY = "wandb_id"
VERDICT_FILE = "test_verdict.txt"
CURVES_SECONDS = 60


def verdict_of(module: LightningModule) -> str:
    """Return the last test in words, for the modules that have them."""
    if isinstance(module, WorldModel):
        return module.evaluation.verdict
    if isinstance(module, ObjectModel | RewardModel):
        return module.verdict
    return ""


def write_result(path: Path, text: str) -> None:
    with warn_if_read_only(path), atomic_write(path) as file:
        file.write(text.encode())


def scores_of_test(trainer: Trainer, module: LightningModule) -> dict[str, Any]:
    """Return the logged metrics and the module's report, as test_metrics.json holds them."""
    scores: dict[str, Any] = {key: float(value) for key, value in trainer.callback_metrics.items()}
    if isinstance(module, TrainingModule):
        for key, value in module.report.items():
            scores[f"test/{key}"] = value
    for key, value in scores.items():
        if isinstance(value, float) and not math.isfinite(value):
            scores[key] = None  # JSON has no NaN or infinity.
    return scores


def _metrics_history(trainer: Trainer, metrics: MetricsFile) -> Path:
    """Return the metrics.csv of the run that the checkpoint is from, which may be in another folder."""
    if trainer.ckpt_path:
        earlier = Path(trainer.ckpt_path).parent.parent / "metrics.csv"
        if earlier.exists():
            return earlier
    return metrics.path


class RunFolder(Callback):
    """Writes the run's files on rank 0. All ranks use rank 0's folder."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self._verdict = ""
        self._drawn = time.monotonic()

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        set_root_dir(trainer, trainer.strategy.broadcast(trainer.default_root_dir))
        self.folder = Path(trainer.default_root_dir)
        self.metrics: MetricsFile | None = None
        for logger in trainer.loggers:
            if isinstance(logger, MetricsFile):
                self.metrics = logger
                break

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            back_up_newer_checkpoints(self.folder, trainer.global_step)
            with atomic_write(self.folder / "config.yaml") as file:
                file.write(yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True).encode())
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):  # Lightning sends only the modules' own arguments.
                sections = {key: self.config.get(key) for key in ("seed_everything", "trainer", "model", "data")}
                logger.log_hyperparams(sections)
        if self.metrics is not None:
            self.metrics.continue_from(_metrics_history(trainer, self.metrics), trainer.global_step)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[CONFIG_KEY] = self.config
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                checkpoint[WANDB_KEY] = logger.version

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if time.monotonic() - self._drawn > CURVES_SECONDS:
            self._draw(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw(trainer)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scores = scores_of_test(trainer, pl_module)
        if not trainer.is_global_zero:
            return
        write_result(self.folder / "test_metrics.json", json.dumps(scores, indent=2) + "\n")
        self._verdict = verdict_of(pl_module)
        if self._verdict:
            write_result(self.folder / VERDICT_FILE, f"{self._verdict}\n")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Print the verdict here, so that it follows the table of scores."""
        if self._verdict:
            print(f"Verdict: {self._verdict}", flush=True)

    def _draw(self, trainer: Trainer) -> None:
        if trainer.is_global_zero and self.metrics is not None:
            draw_curves(self.metrics.rows, self.folder / "curves.png")
        self._drawn = time.monotonic()
