"""Keeping worker processes alive through Ctrl-C and SIGTERM, until the run that needs them has saved."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def signals_held_back() -> Iterator[None]:
    """Block SIGTERM and SIGINT. New workers inherit the mask, which protects them until `ignore_external_signals`."""
    if sys.platform == "win32":
        yield
        return
    # On macOS a worker cannot tell who sent SIGTERM, so it has to obey every one.
    if hasattr(signal, "sigwaitinfo"):
        held = {signal.SIGTERM, signal.SIGINT}
    else:
        held = {signal.SIGINT}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_external_signals(*_: object) -> None:
    """Make a worker ignore SIGINT, and SIGTERM unless its parent sent it.

    A scheduler or Ctrl-C signals every process of a job, but the trainer needs its workers until it has stopped.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    if parent is None or not hasattr(signal, "sigwaitinfo"):
        return

    def obey_only_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # A fork server does not pass on the signal mask.
    threading.Thread(target=obey_only_parent, daemon=True).start()
