"""Atomic checkpoints, and a clean stop on SIGTERM or Ctrl-C."""

import math
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from ..lit_models.core.distributed.sharding import FSDP2Strategy
from ..lit_models.core.errors import UserError, require_at_least, require_choice, warn
from ..lit_models.core.io.atomic import remove_leftovers
from ..lit_models.core.io.checkpoint import AtomicCheckpointIO, read_checkpoint
from ..lit_models.core.io.locks import run_lock
from ..lit_models.core.io.shard_files import INDEX, remove_stale_shards
from ..lit_models.core.lightning.internals import epoch_ends, saves_shards_in_place, validation_follows
from ..lit_models.core.module import TrainingModule
from .retention import back_up_newer_checkpoints, keep_numbered
from .termination import Termination, exit_status, on_any_rank, on_first_interrupt


@runtime_checkable
class CountsTimesteps(Protocol):
    """A module that counts its environment steps."""

    timesteps: int


class _BestScore(NamedTuple):
    """The metric that selected `best.ckpt`, whether its lowest or highest value is best, and that value."""

    monitor: str
    mode: str
    score: float


class Checkpointer(Termination, Checkpoint):
    """Keeps `checkpoints/last.ckpt` and `best.ckpt` in the trainer's `default_root_dir`.

    It saves only between optimiser updates, and after any validation that is due, so every checkpoint resumes exactly.
    Files are written atomically. A second `fit` into the same folder is refused while this one runs. SIGTERM to any
    rank makes all ranks save and exit with status 143. Ctrl-C does the same with status 130, and a second Ctrl-C stops
    them at once.

    Args:
        every_n_steps: Updates between saves of `last.ckpt`, which is also saved when training ends.
        monitor: The validation metric that selects `best.ckpt`. `auto` lets the module choose: `val/psnr` for a world
            model whose VAE is available, and otherwise `val/loss`. None saves no `best.ckpt`.
        mode: Whether the lowest or the highest value is best. The default is the module's choice with `monitor="auto"`,
            and otherwise `min`.
        every_n_timesteps: Also save every this many environment steps, if the module counts them in `timesteps`.
        every_n_minutes: Also save when this many minutes have passed since the last save. None disables this.
        keep_last: Also keep this many of the latest saves, as `step_<update>.ckpt`. -1 keeps them all.
        sharded: Under FSDP2, save each checkpoint as a folder in which every rank writes its own shard.
    """

    def __init__(
        self,
        every_n_steps: int = 500,
        monitor: str | None = "auto",
        mode: Literal["min", "max"] | None = None,
        every_n_timesteps: int = 10_000,
        every_n_minutes: float | None = 30.0,
        keep_last: int = 0,
        sharded: bool = False,
    ) -> None:
        require_at_least(1, every_n_steps=every_n_steps, every_n_timesteps=every_n_timesteps)
        require_at_least(0, every_n_minutes=every_n_minutes)
        require_at_least(-1, keep_last=keep_last)
        require_choice("mode", mode, ("min", "max", None))
        self.every_n_steps = every_n_steps
        self.every_n_timesteps = every_n_timesteps
        self.every_n_minutes = every_n_minutes
        self.keep_last = keep_last
        self.sharded = sharded
        self._module_chooses = monitor == "auto" and mode is None
        self.monitor = "val/loss" if monitor == "auto" else monitor
        self.mode = mode or "min"
        self.best_model_score: float | None = None
        self.best_model_path = ""
        self.last_model_path = ""
        self.locks = True
        """Whether `fit` locks the folder and backs up an earlier run's files. The CLI does both itself."""
        self._lock: ExitStack | None = None
        self._save_is_due = False
        self._saved_step = 0
        self._seen_step = 0

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "mode": self.mode, "best_model_score": self.best_model_score}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        if saves_shards_in_place(strategy):
            raise UserError(
                "Lightning writes sharded checkpoints in place, where a kill would ruin them. "
                "Use FSDP2Strategy, or save_distributed_checkpoint=False."
            )
        if self.sharded and isinstance(strategy, FSDP2Strategy):
            strategy.sharded = True
        elif self.sharded and stage == "fit" and trainer.is_global_zero:
            warn("checkpoint.sharded needs the fsdp strategy, so this run's checkpoints are single files.")
        if type(strategy.checkpoint_io) is TorchCheckpointIO:
            strategy.checkpoint_io = AtomicCheckpointIO()
        super().setup(trainer, pl_module, stage)
        self.folder = Path(strategy.broadcast(trainer.default_root_dir)) / "checkpoints"
        if stage == "fit" and self.locks:
            self._take_lock(trainer)
        self._redirect_model_checkpoint(trainer)
        if stage == "fit" and trainer.is_global_zero:
            remove_leftovers(self.folder)
            for index in self.folder.glob(f"*.ckpt/{INDEX}"):
                with suppress(Exception):  # A damaged checkpoint is reported when it is loaded.
                    remove_stale_shards(index.parent)

    def _redirect_model_checkpoint(self, trainer: Trainer) -> None:
        """Move a `ModelCheckpoint` to a subfolder if it would overwrite our `best.ckpt` or `last.ckpt`."""
        for other in trainer.checkpoint_callbacks:
            if not isinstance(other, ModelCheckpoint):
                continue
            shared = other.dirpath is None or Path(other.dirpath).resolve() == self.folder.resolve()
            if shared and (other.save_last or other.filename in ("best", "last")):
                other.dirpath = str(self.folder.resolve() / "lightning")
                if trainer.is_global_zero and trainer.state.fn == "fit":
                    warn(f"ModelCheckpoint writes to {other.dirpath}, since best.ckpt and last.ckpt are taken.")

    def _take_lock(self, trainer: Trainer) -> None:
        self._lock = ExitStack()
        refusal = None
        try:
            if trainer.is_global_zero:
                self._lock.enter_context(run_lock(self.folder.parent, rank=0))
        except UserError as error:
            refusal = error
        refusal = trainer.strategy.broadcast(refusal)
        if refusal is not None:
            raise refusal

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._lock is not None:
            self._lock.close()
        self._lock = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown()
        super().on_exception(trainer, pl_module, exception)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        on_first_interrupt(lambda: self._note_interrupt(trainer))
        self._saved_step = trainer.global_step
        self._seen_step = trainer.global_step
        self._seen_period = self._timestep_period(pl_module)
        self._saved_at = time.monotonic()
        if self.locks and trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            back_up_newer_checkpoints(self.folder.parent, trainer.global_step)
        self._continue_best(trainer, pl_module)

    def _continue_best(self, trainer: Trainer, module: LightningModule) -> None:
        """Choose the metric, and take over the score of a resumed run's `best.ckpt` if that metric selected it."""
        best = None
        if trainer.is_global_zero and trainer.ckpt_path:
            best = self._best_on_disk()
        best = trainer.strategy.broadcast(best)
        if self._module_chooses and isinstance(module, TrainingModule):
            # A resumed run whose best.ckpt was selected by the loss keeps that metric, even if the module has another.
            if best is not None and best.monitor == "val/loss" and best.mode == "min":
                self.monitor = "val/loss"
                self.mode = "min"
            else:
                self.monitor, self.mode = module.best_metric()
        self.best_model_score = None
        self.best_model_path = ""
        if best is not None and best.monitor == self.monitor and best.mode == self.mode:
            self.best_model_score = best.score
        if self.best_model_score is not None:
            self.best_model_path = str(self.folder / "best.ckpt")

    def _note_interrupt(self, trainer: Trainer) -> None:
        self._interrupted = True
        if trainer.is_global_zero:  # The signal may have interrupted `print`, which is not reentrant.
            os.write(2, b"\nSaving after this update and its validation. Press Ctrl-C again to stop without saving.\n")

    def _best_on_disk(self) -> _BestScore | None:
        """Read the metric and score of `best.ckpt`.

        A run resumed from an earlier checkpoint would not know that score.
        """
        try:
            state = read_checkpoint(self.folder / "best.ckpt", checksum=False)["callbacks"][self.state_key]
        except (UserError, KeyError):
            return None
        return _BestScore(state["monitor"], state["mode"], state["best_model_score"])

    def _timestep_period(self, module: LightningModule) -> int:
        if not isinstance(module, CountsTimesteps) or not isinstance(module.timesteps, int):
            return 0
        return module.timesteps // self.every_n_timesteps

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step == trainer.max_steps or (last_epoch and epoch_ends(trainer)):
            trainer.should_stop = True  # This makes Lightning validate the final weights.
        if not validation_follows(trainer):
            self._between_updates(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if self.monitor is not None and self.monitor in trainer.callback_metrics:
            score = trainer.strategy.broadcast(float(trainer.callback_metrics[self.monitor]))
            is_eligible = not isinstance(pl_module, TrainingModule) or pl_module.may_be_best
            if is_eligible and self._is_improvement(score):
                self.best_model_score = score
                self.best_model_path = self._save(trainer, "best.ckpt")
                self._save_is_due = True  # `last.ckpt` is never older than the best.
        elif self.monitor not in (None, "val/loss"):
            logged = ", ".join(sorted(trainer.callback_metrics))
            raise UserError(f"checkpoint.monitor is {self.monitor}, which is not logged. Choose from: {logged}.")
        self._between_updates(trainer, pl_module)

    def _is_improvement(self, score: float) -> bool:
        if not math.isfinite(score):
            return False
        if self.best_model_score is None:
            return True
        if self.mode == "min":
            return score < self.best_model_score
        return score > self.best_model_score

    def _between_updates(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step = trainer.global_step
        is_accumulating = isinstance(pl_module, TrainingModule) and pl_module.pending_batches > 0
        if step == self._seen_step or is_accumulating:
            return
        minutes = (time.monotonic() - self._saved_at) / 60
        due_by_time = self.every_n_minutes is not None and minutes >= self.every_n_minutes
        terminated, interrupted, due_by_time = on_any_rank(trainer, self._signalled, self._interrupted, due_by_time)
        status = exit_status(terminated, interrupted)

        period = self._timestep_period(pl_module)
        due_by_updates = step // self.every_n_steps > self._seen_step // self.every_n_steps
        due_by_timesteps = period > self._seen_period
        if due_by_time or due_by_updates or due_by_timesteps:
            self._save_is_due = True
        self._seen_step = step
        self._seen_period = period

        has_bad_updates = isinstance(pl_module, TrainingModule) and pl_module.bad_updates > 0
        if status:
            self._save_last(trainer)
            message = f"saved update {step} in {self.last_model_path}. Resume with --ckpt_path last."
            self._leave(trainer, status, message)
        elif not has_bad_updates and (self._save_is_due or trainer.should_stop):
            self._save_last(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self._saved_step:
            self._save_last(trainer)
        self._leave_if_signalled(trainer)  # A signal during the last save must still stop whatever would run next.

    def _save_last(self, trainer: Trainer) -> None:
        self.last_model_path = self._save(trainer, "last.ckpt")
        self._saved_step = trainer.global_step
        self._saved_at = time.monotonic()
        self._save_is_due = False
        if self.keep_last and trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            keep_numbered(Path(self.last_model_path), trainer.global_step, self.keep_last)

    def _save(self, trainer: Trainer, name: str) -> str:
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(self.folder / name, weights_only=False)
        return str(self.folder / name)
