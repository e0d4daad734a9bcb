"""Checkpoints that survive kills, and a clean stop on SIGTERM."""

import math
import time
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from ..lit_models.core.atomic import remove_leftovers
from ..lit_models.core.checkpoint import AtomicCheckpointIO
from ..lit_models.core.errors import UserError, require_at_least, require_choice
from ..lit_models.core.sharding import FSDP2Strategy
from .retention import keep_numbered
from .termination import SIGTERM_STATUS, exit_on_sigterm, instead_of_lightning, on_sigterm, release_children


class Checkpointer(Checkpoint):
    """Keeps `checkpoints/last.ckpt` and `best.ckpt` in the trainer's `default_root_dir`.

    It saves only between updates, and after any validation that is due, so every file resumes exactly. A file is
    written beside its target and then renamed. SIGTERM to any rank makes all ranks save and exit with status 143.

    Args:
        every_n_steps: Updates between saves of `last.ckpt`, which is also saved when training ends.
        monitor: The validation metric that picks `best.ckpt`. None keeps no best.
        mode: Whether the lowest or the highest value is best.
        every_n_timesteps: For a module that counts environment steps, also save after each this many.
        every_n_minutes: Also save once the last save is this old. None goes by updates alone.
        keep_last: Also keep this many of the latest saves, as `step_<update>.ckpt`. -1 keeps them all.
        sharded: Under FSDP2, each rank writes its own part, and a checkpoint is a folder.
    """

    def __init__(
        self,
        every_n_steps: int = 500,
        monitor: str | None = "val/loss",
        mode: Literal["min", "max"] = "min",
        every_n_timesteps: int = 10_000,
        every_n_minutes: float | None = 30.0,
        keep_last: int = 0,
        sharded: bool = False,
    ) -> None:
        require_at_least(1, every_n_steps=every_n_steps, every_n_timesteps=every_n_timesteps)
        require_at_least(0, every_n_minutes=every_n_minutes)
        require_at_least(-1, keep_last=keep_last)
        require_choice("mode", mode, ("min", "max"))
        self.every_n_steps, self.every_n_timesteps = every_n_steps, every_n_timesteps
        self.every_n_minutes, self.keep_last, self.sharded = every_n_minutes, keep_last, sharded
        self.monitor, self.mode = monitor, mode
        self.best_model_score: float | None = None
        self.best_model_path = self.last_model_path = ""
        self._signalled = self._save_waits = False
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
                "Lightning writes sharded checkpoints in place, where a kill would ruin them. "
                "Use FSDP2Strategy, or save_distributed_checkpoint=False."
            )
        if self.sharded and isinstance(strategy, FSDP2Strategy):
            strategy.sharded_checkpoints = True
        if type(strategy.checkpoint_io) is TorchCheckpointIO:
            strategy.checkpoint_io = AtomicCheckpointIO()
        instead_of_lightning(trainer, self._note_sigterm)
        self.folder = Path(strategy.broadcast(trainer.default_root_dir)) / "checkpoints"
        if stage == "fit" and trainer.is_global_zero:
            remove_leftovers(self.folder)

    def _note_sigterm(self) -> None:
        self._signalled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        on_sigterm(self._note_sigterm)
        self._saved_step = self._seen_step = trainer.global_step
        self._seen_lap, self._saved_at = self._lap(pl_module), time.monotonic()
        if trainer.strategy.broadcast((self.folder / "best.ckpt").exists()):
            self.best_model_path = str(self.folder / "best.ckpt")
        else:
            self.best_model_score = None
        if _on_any_rank(trainer, self._signalled)[0]:
            self._leave(trainer, "SIGTERM: stopped before the first update.")

    def _lap(self, module: LightningModule) -> int:
        steps = getattr(module, "timesteps", 0)
        return steps // self.every_n_timesteps if isinstance(steps, int) else 0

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
                self._save_waits = True
        elif self.monitor not in (None, "val/loss"):
            logged = ", ".join(sorted(trainer.callback_metrics))
            raise UserError(f"checkpoint.monitor is {self.monitor}, which is not logged. Choose from: {logged}.")
        self._between_updates(trainer, pl_module)

    def _between_updates(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step = trainer.global_step
        if step == self._seen_step or getattr(pl_module, "pending_batches", 0) > 0:
            return
        minutes = (time.monotonic() - self._saved_at) / 60
        late = self.every_n_minutes is not None and minutes >= self.every_n_minutes
        stop, late = _on_any_rank(trainer, self._signalled, late)
        self._save_waits |= late or step // self.every_n_steps > self._seen_step // self.every_n_steps
        self._save_waits |= self._lap(pl_module) > self._seen_lap
        self._seen_step, self._seen_lap = step, self._lap(pl_module)
        healthy = getattr(pl_module, "bad_updates", 0) == 0
        if stop or (healthy and (self._save_waits or trainer.should_stop)):
            self._save_last(trainer)
        if stop:
            self._leave(
                trainer, f"SIGTERM: saved update {step} in {self.last_model_path}. Resume with --ckpt_path last."
            )

    def _leave(self, trainer: Trainer, message: str) -> None:
        self._signalled = False
        release_children(trainer)
        trainer.strategy.barrier()
        trainer.lightning_module.print(message)
        raise SystemExit(SIGTERM_STATUS)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self._saved_step:
            self._save_last(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        release_children(trainer)

    def _save_last(self, trainer: Trainer) -> None:
        self.last_model_path = self._save(trainer, "last.ckpt")
        self._saved_step, self._saved_at, self._save_waits = trainer.global_step, time.monotonic(), False
        if self.keep_last and trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            keep_numbered(Path(self.last_model_path), trainer.global_step, self.keep_last)

    def _save(self, trainer: Trainer, name: str) -> str:
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(self.folder / name)
        return str(self.folder / name)


def _on_any_rank(trainer: Trainer, *flags: bool) -> list[bool]:
    if trainer.world_size == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.float32, device=trainer.strategy.root_device)
    return [count > 0 for count in trainer.strategy.reduce(votes, reduce_op="sum").tolist()]
