"""Measuring how long an update takes on this machine, in a short run of `fit` that leaves nothing behind."""

import io
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ...lit_models.core.errors import LitloomWarning
from ..train.command import fit
from .recipes import FitArguments

WARMUP_UPDATES = 3
METRIC = "seconds_per_update"


class UpdateTimer(Callback):
    """Stops training after about `seconds`, and reports the mean time of an update after the first few."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._began = 0.0

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if pl_module.device.type != "cpu":
            torch.accelerator.synchronize(pl_module.device)
        now = time.perf_counter()
        timed_updates = trainer.global_step - WARMUP_UPDATES
        if timed_updates <= 0:
            self._began = now
        elif now - self._began >= self.seconds:
            trainer.callback_metrics[METRIC] = torch.tensor((now - self._began) / timed_updates)
            trainer.should_stop = True


def time_update(arguments: FitArguments, cache: Path, device: str | torch.device | None, seconds: float) -> float:
    """Train for about this many seconds, and return the seconds of one update."""
    timer = {"class_path": f"{__name__}.{UpdateTimer.__name__}", "init_args": {"seconds": seconds}}
    trainer = {"max_steps": 10**6, "limit_val_batches": 0, "enable_progress_bar": False, "callbacks": [timer]}
    ignored = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(ignored), warnings.catch_warnings():
        warnings.simplefilter("ignore", LitloomWarning)  # The real run gives them.
        result = fit(
            config=arguments.config,
            data={**arguments.data, "path": cache},
            model=arguments.model,
            trainer={**trainer, "default_root_dir": folder},
            device=device,
        )
    return result.metrics[METRIC]
