"""Leaving with SIGTERM's own status."""

import signal
import threading
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

SIGTERM_STATUS = 128 + signal.SIGTERM


def on_sigterm(action: Callable[[], None]) -> None:
    """Replace the handler until the trainer restores it, and act at once if an earlier one has noted the signal."""
    if threading.current_thread() is threading.main_thread():
        earlier = signal.signal(signal.SIGTERM, lambda *_: action())
        if any(getattr(handler, "received", False) for handler in getattr(earlier, "signal_handlers", [earlier])):
            action()


def instead_of_lightning(trainer: Any, action: Callable[[], None]) -> None:
    """The handler that Lightning installs after set-up runs a collective on the signalled rank alone, which hangs."""
    trainer._signal_connector._sigterm_notifier_fn = lambda *_: action()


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
