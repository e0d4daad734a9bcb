"""Checkpoints that survive kills, and a clean stop on SIGTERM."""

import math
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from ..lit_models.core.atomic import remove_leftovers
from ..lit_models.core.checkpoint import AtomicCheckpointIO
from ..lit_models.core.errors import DivergenceError, UserError, require_at_least, require_choice
from .termination import SIGTERM_STATUS, exit_on_sigterm, on_sigterm, release_children


class Checkpointer(Checkpoint):
    """Keeps `checkpoints/last.ckpt` and `best.ckpt` in the trainer's `default_root_dir`.

    It saves only between updates, and after any validation that is due, so every file resumes exactly. A file is
    written beside its target and then renamed. SIGTERM to any rank makes all ranks save and exit with status 143.

    Args:
        every_n_steps: Updates between saves of `last.ckpt`, which is also saved when training ends.
        monitor: The validation metric that picks `best.ckpt`. None keeps no best.
        mode: Whether the lowest or the highest value is best.
        every_n_timesteps: For a module that counts environment steps, also save after each this many.
    """

    def __init__(
        self,
        every_n_steps: int = 500,
        monitor: str | None = "val/loss",
        mode: Literal["min", "max"] = "min",
        every_n_timesteps: int = 10_000,
    ) -> None:
        require_at_least(1, every_n_steps=every_n_steps, every_n_timesteps=every_n_timesteps)
        self.every_n_timesteps = every_n_timesteps
        require_choice("mode", mode, ("min", "max"))
        self.every_n_steps, self.monitor, self.mode = every_n_steps, monitor, mode
        self.best_model_score: float | None = None
        self.best_model_path = self.last_model_path = ""
        self._signalled = self._best_waits = False
        self._saved_step = self._seen_step = 0

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "mode": self.mode, "best_model_score": self.best_model_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (state_dict["monitor"], state_dict["mode"]) == (self.monitor, self.mode):
            self.best_model_score = state_dict["best_model_score"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        if getattr(strategy, "_save_distributed_checkpoint", False):
            raise UserError(
                "Checkpointer writes single files. Use FSDP2Strategy, or save_distributed_checkpoint=False."
            )
        if type(strategy.checkpoint_io) is TorchCheckpointIO:
            strategy.checkpoint_io = AtomicCheckpointIO()
        self.folder = Path(strategy.broadcast(trainer.default_root_dir)) / "checkpoints"
        if stage == "fit" and trainer.is_global_zero:
            remove_leftovers(self.folder)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._listen()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._listen()
        self._saved_step = self._seen_step = trainer.global_step
        self._seen_lap = self._lap(pl_module)
        if trainer.strategy.broadcast((self.folder / "best.ckpt").exists()):
            self.best_model_path = str(self.folder / "best.ckpt")
        else:
            self.best_model_score = None

    def _lap(self, module: LightningModule) -> int:
        steps = getattr(module, "timesteps", 0)
        return steps // self.every_n_timesteps if isinstance(steps, int) else 0

    def _listen(self) -> None:
        on_sigterm(lambda: setattr(self, "_signalled", True))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            exit_on_sigterm(trainer)

    on_test_start = on_predict_start = on_validation_start

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # This makes Lightning validate the final weights.
        loop = trainer.fit_loop
        if not loop.epoch_loop._should_check_val_fx(loop._data_fetcher):  # type: ignore[arg-type]
            self._between_updates(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if self.monitor is not None and self.monitor in trainer.callback_metrics:
            score, best = (
                trainer.strategy.broadcast(float(trainer.callback_metrics[self.monitor])),
                self.best_model_score,
            )
            eligible = math.isfinite(score) and getattr(pl_module, "may_be_best", True)
            if eligible and (best is None or (score < best if self.mode == "min" else score > best)):
                self.best_model_score = score
                self.best_model_path = self._save(trainer, "best.ckpt")
                # Otherwise a resumed run would not know of this best, and might overwrite it with a worse one.
                self._best_waits = True
        elif self.monitor not in (None, "val/loss"):
            logged = ", ".join(sorted(trainer.callback_metrics))
            raise UserError(f"checkpoint.monitor is {self.monitor}, which is not logged. Choose from: {logged}.")
        self._between_updates(trainer, pl_module)

    def _between_updates(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step = trainer.global_step
        if step == self._seen_step or getattr(pl_module, "pending_batches", 0) > 0:
            return
        due = step // self.every_n_steps > self._seen_step // self.every_n_steps
        due |= self._lap(pl_module) > self._seen_lap
        self._seen_step, self._seen_lap = step, self._lap(pl_module)
        stop = trainer.strategy.reduce_boolean_decision(self._signalled or trainer.received_sigterm, all=False)
        healthy = getattr(pl_module, "bad_updates", 0) == 0
        if stop or (healthy and (due or self._best_waits or trainer.should_stop)):
            self._save_last(trainer)
        if stop:
            self._signalled = False
            pl_module.print(f"SIGTERM: saved update {step} in {self.last_model_path}. Resume with --ckpt_path last.")
            raise SystemExit(SIGTERM_STATUS)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self._saved_step:
            self._save_last(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SystemExit | UserError | DivergenceError):
            release_children(trainer)

    def _save_last(self, trainer: Trainer) -> None:
        self.last_model_path = self._save(trainer, "last.ckpt")
        self._saved_step, self._best_waits = trainer.global_step, False

    def _save(self, trainer: Trainer, name: str) -> str:
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(self.folder / name)
        return str(self.folder / name)
