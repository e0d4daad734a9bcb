"""Handling SIGTERM, so that all ranks stop together and exit with status 143."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ..lit_models.core.internals import replace_sigterm_handler, starts_workers

SIGTERM_STATUS = 128 + signal.SIGTERM


def on_sigterm(action: Callable[[], None]) -> None:
    """Call `action` on SIGTERM until the trainer restores its handler, or at once if the signal already arrived."""
    if threading.current_thread() is threading.main_thread():
        earlier = signal.signal(signal.SIGTERM, lambda *_: action())
        if any(getattr(handler, "received", False) for handler in getattr(earlier, "signal_handlers", [earlier])):
            action()


def release_children(trainer: Trainer) -> None:
    """Stop Lightning from watching the child ranks. It would treat their exit as a crash, and SIGKILL this process."""
    getattr(trainer.strategy.launcher, "procs", []).clear()


def exit_on_sigterm(trainer: Trainer) -> None:
    """Exit at once on SIGTERM, for stages with nothing to save. Outside `fit`, Lightning would carry on."""

    def leave() -> None:
        if trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(signal.SIGTERM)
        release_children(trainer)
        os.write(2, b"SIGTERM: stopped.\n")  # The signal may have interrupted `print`, which is not reentrant.
        raise SystemExit(SIGTERM_STATUS)

    on_sigterm(leave)


@contextmanager
def passing_on_sigterm(trainer: Any) -> Iterator[None]:
    """Forward SIGTERM to the ranks so that they can save. Under `ddp_spawn` a scheduler signals only their parent."""
    if not starts_workers(trainer) or threading.current_thread() is not threading.main_thread():
        yield
        return
    parent, earlier = os.getpid(), signal.getsignal(signal.SIGTERM)

    def pass_on(*_: object) -> None:
        if os.getpid() != parent or not trainer.strategy.launcher.procs:  # A forked rank inherits this handler.
            raise SystemExit(SIGTERM_STATUS)
        trainer.strategy.launcher.kill(signal.SIGTERM)

    signal.signal(signal.SIGTERM, pass_on)
    try:
        yield
    except torch.multiprocessing.ProcessExitedException as error:
        if error.exit_code not in (SIGTERM_STATUS, -signal.SIGTERM):
            raise
        raise SystemExit(SIGTERM_STATUS) from None
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _leave_with_parent(parent: int) -> None:
    """Exit when the parent dies. It holds the run's lock, so a spawned rank must not keep saving without it."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def on_any_rank(trainer: Trainer, *flags: bool) -> list[bool]:
    if trainer.world_size == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.float32, device=trainer.strategy.root_device)
    return [count > 0 for count in trainer.strategy.reduce(votes, reduce_op="sum").tolist()]


class Termination(Callback):
    """Makes all ranks of a `fit` exit together, after the current batch, when any rank receives SIGTERM."""

    _signalled = False

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        # The handler that Lightning installs after set-up runs a collective on the signalled rank alone, which hangs.
        replace_sigterm_handler(trainer, self._note_sigterm)
        if starts_workers(trainer):
            threading.Thread(target=_leave_with_parent, args=(os.getppid(),), daemon=True).start()

    def _note_sigterm(self, *_: object) -> None:
        self._signalled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        on_sigterm(self._note_sigterm)
        self._leave_if_signalled(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._leave_if_signalled(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            exit_on_sigterm(trainer)

    on_test_start = on_predict_start = on_validation_start

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        release_children(trainer)
        if self._signalled and "DataLoader worker" in str(exception):  # A plain DataLoader's workers die on SIGTERM.
            print("SIGTERM: the loader's workers stopped first, so nothing more was saved.", flush=True)
            raise SystemExit(SIGTERM_STATUS)

    def _leave_if_signalled(self, trainer: Trainer) -> None:
        if on_any_rank(trainer, self._signalled)[0]:
            self._leave(trainer, f"SIGTERM: stopped at update {trainer.global_step}.")

    def _leave(self, trainer: Trainer, message: str) -> None:
        self._signalled = False
        release_children(trainer)
        trainer.strategy.barrier()
        trainer.lightning_module.print(message)
        raise SystemExit(SIGTERM_STATUS)
