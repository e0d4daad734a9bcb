"""Leaving with SIGTERM's own status."""

import signal
import threading
from collections.abc import Callable

from lightning.pytorch import Trainer

SIGTERM_STATUS = 128 + signal.SIGTERM


def on_sigterm(action: Callable[[], None]) -> None:
    """Replace Lightning's handler, which runs a collective on the signalled rank alone. Lightning restores it."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda *_: action())


def release_children(trainer: Trainer) -> None:
    """Lightning's launcher would take its children's status for a crash, and SIGKILL this process."""
    getattr(trainer.strategy.launcher, "procs", []).clear()


def exit_on_sigterm(trainer: Trainer) -> None:
    """For work with nothing to save. Outside `fit`, Lightning notes the signal and carries on."""

    def leave() -> None:
        if trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(signal.SIGTERM)
        release_children(trainer)
        raise SystemExit(SIGTERM_STATUS)

    on_sigterm(leave)
