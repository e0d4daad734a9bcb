"""Handling SIGTERM and Ctrl-C, so that all ranks stop together and exit with status 143 or 130."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ..lit_models.core.lightning.internals import replace_sigterm_handler, starts_workers

SIGTERM_STATUS = 128 + signal.SIGTERM
SIGINT_STATUS = 128 + signal.SIGINT
_CAUSES = {SIGTERM_STATUS: "SIGTERM", SIGINT_STATUS: "Ctrl-C"}


def on_sigterm(action: Callable[[], None]) -> None:
    """Call `action` on SIGTERM until the trainer restores its handler, or at once if the signal already arrived."""
    if threading.current_thread() is threading.main_thread():
        earlier = signal.signal(signal.SIGTERM, lambda *_: action())
        handlers = getattr(earlier, "signal_handlers", [earlier])  # Lightning joins several into one.
        if any(getattr(handler, "received", False) for handler in handlers):
            action()


class _FirstInterrupt:
    """A SIGINT handler that calls `action` the first time, and raises `KeyboardInterrupt` from then on."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action
        self.received = False

    def __call__(self, *_: object) -> None:
        if self.received:
            raise KeyboardInterrupt
        self.received = True
        self.action()


def on_first_interrupt(action: Callable[[], None]) -> None:
    """Call `action` at the first Ctrl-C, unless the program ignores SIGINT or has a handler of its own."""
    earlier = signal.getsignal(signal.SIGINT)
    is_free = earlier is signal.default_int_handler or isinstance(earlier, _FirstInterrupt)
    if is_free and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, _FirstInterrupt(action))


def kill_children(trainer: Trainer) -> None:
    """End the ranks that this process launched, even if they are waiting in a collective."""
    for child in getattr(trainer.strategy.launcher, "procs", []):
        child.kill()


def release_children(trainer: Trainer) -> None:
    """Stop Lightning from watching the child ranks. It would treat their exit as a crash, and SIGKILL this process."""
    children = getattr(trainer.strategy.launcher, "procs", [])
    children.clear()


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
    """Let the ranks of `ddp_spawn` save on SIGTERM or Ctrl-C, which may reach only their parent."""
    if not starts_workers(trainer) or threading.current_thread() is not threading.main_thread():
        yield
        return
    parent = os.getpid()
    earlier = signal.getsignal(signal.SIGTERM)
    status = SIGTERM_STATUS

    def pass_on(*_: object) -> None:
        if os.getpid() != parent or not trainer.strategy.launcher.procs:  # A forked rank inherits this handler.
            raise SystemExit(SIGTERM_STATUS)
        trainer.strategy.launcher.kill(signal.SIGTERM)

    def pass_on_interrupt() -> None:
        nonlocal status
        if os.getpid() != parent or not trainer.strategy.launcher.procs:
            raise KeyboardInterrupt
        status = SIGINT_STATUS
        # A terminal has signalled the ranks already, and a second SIGINT would keep them from saving.
        if sys.platform != "win32":  # There every Ctrl-C reaches them, and SIGTERM would kill them.
            trainer.strategy.launcher.kill(signal.SIGTERM)

    earlier_interrupt = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGTERM, pass_on)
    on_first_interrupt(pass_on_interrupt)
    try:
        yield
    except torch.multiprocessing.ProcessExitedException as error:
        if error.exit_code not in (SIGTERM_STATUS, SIGINT_STATUS, -signal.SIGTERM):
            raise
        if error.exit_code == SIGINT_STATUS:
            status = SIGINT_STATUS
        raise SystemExit(status) from None
    finally:
        signal.signal(signal.SIGTERM, earlier)
        signal.signal(signal.SIGINT, earlier_interrupt)


def _leave_with_parent(parent: int) -> None:
    """Exit when the parent dies. It holds the run's lock, so a spawned rank must not keep saving without it."""
    if sys.platform == "win32":  # There the parent's pid never changes.
        multiprocessing.parent_process().join()
    else:
        while os.getppid() == parent:
            time.sleep(0.2)
    os._exit(1)


def on_any_rank(trainer: Trainer, *flags: bool) -> list[bool]:
    """Return, for each flag, whether some rank has set it."""
    if trainer.world_size == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.float32, device=trainer.strategy.root_device)
    counts = trainer.strategy.reduce(votes, reduce_op="sum")
    return [count > 0 for count in counts.tolist()]


def exit_status(terminated: bool, interrupted: bool) -> int:
    """Return the status for a run that has received SIGTERM or Ctrl-C, or 0 for neither."""
    if interrupted:
        return SIGINT_STATUS
    if terminated:
        return SIGTERM_STATUS
    return 0


class Termination(Callback):
    """Makes all ranks of a `fit` exit together, after the current batch, when any rank receives SIGTERM."""

    _signalled = False
    _interrupted = False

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

    on_test_start = on_validation_start
    on_predict_start = on_validation_start

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt):
            kill_children(trainer)
        release_children(trainer)
        status = exit_status(self._signalled, self._interrupted)
        self._signalled = False
        self._interrupted = False
        if status and "DataLoader worker" in str(exception):  # A plain DataLoader's workers die on either signal.
            print(f"{_CAUSES[status]}: the loader's workers stopped first, so nothing more was saved.", flush=True)
            raise SystemExit(status)

    def _leave_if_signalled(self, trainer: Trainer) -> None:
        terminated, interrupted = on_any_rank(trainer, self._signalled, self._interrupted)
        status = exit_status(terminated, interrupted)
        if status:
            self._leave(trainer, status, f"stopped at update {trainer.global_step}.")

    def _leave(self, trainer: Trainer, status: int, message: str) -> None:
        release_children(trainer)
        trainer.strategy.barrier()
        trainer.lightning_module.print(f"{_CAUSES[status]}: {message}")
        raise SystemExit(status)
