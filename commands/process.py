"""A command's process from its first moment, before torch is imported: SIGTERM, and the loss of its launcher."""

import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

SIGTERM_STATUS = 128 + signal.SIGTERM
LAUNCHER = "LITLOOM_LAUNCHER"
"""The id of the process that Lightning started the other ranks from."""
GRACE_SECONDS = 10


class EarlyHandler:
    """Handles SIGTERM until a trainer does. One of several ranks only notes it: the others would wait for it."""

    def __init__(self, has_ranks: bool) -> None:
        self.has_ranks, self.received, self.imported = has_ranks, False, False

    def __call__(self, *_: object) -> None:
        self.received = True
        if self.has_ranks and ("LOCAL_RANK" in os.environ or int(os.environ.get("SLURM_NTASKS", "1")) > 1):
            return
        if not self.imported:  # An exception in the middle of a native module's import can abort the interpreter.
            os._exit(SIGTERM_STATUS)
        raise SystemExit(SIGTERM_STATUS)


@contextmanager
def handling_sigterm(has_ranks: bool, restore: bool) -> Iterator[EarlyHandler]:
    """Run a command. With `restore`, the caller is a longer program, which gets its own handling of SIGTERM back."""
    handler = EarlyHandler(has_ranks)
    ours = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, handler)
    if "LOCAL_RANK" not in os.environ:
        os.environ[LAUNCHER] = str(os.getpid())
    elif (launcher := int(os.environ.get(LAUNCHER, os.getpid()))) != os.getpid():
        threading.Thread(target=_leave_after, args=(launcher,), daemon=True).start()
    try:
        yield handler
    except SystemExit:
        if handler.received:  # Lightning's own handling ends with 0.
            raise SystemExit(SIGTERM_STATUS) from None
        raise
    finally:
        os.environ.pop(LAUNCHER, None)
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if restore else signal.SIG_IGN)


@contextmanager
def importing(handler: EarlyHandler, alone: bool) -> Iterator[None]:
    """Load a command. Where the process is the command's `alone`, the collector never scans what the imports made.

    Scanning it is a quarter of the start, and would come back as a pause every few hundred updates and at the exit.
    """
    if alone:
        gc.disable()
    yield
    if alone:
        gc.freeze()
        gc.enable()
    handler.imported = True


def _leave_after(launcher: int) -> None:
    """An orphan would wait half an hour at the rendezvous or in a collective, and hold its GPU."""
    while os.getppid() == launcher:
        time.sleep(1)
    time.sleep(GRACE_SECONDS)
    print("litloom: error: The first rank has gone, so this one stops too.", file=sys.stderr, flush=True)
    os._exit(1)
