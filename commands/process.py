"""Process handling that starts before torch is imported: signals, the output's encoding, and a launcher that dies."""

import gc
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .flags import EXIT_INTERRUPTED

SIGTERM_STATUS = 128 + signal.SIGTERM
LAUNCHER = "LITLOOM_LAUNCHER"
"""The environment variable that holds the pid of the process from which Lightning launched the other ranks."""
GRACE_SECONDS = 10


def _is_one_of_several_ranks() -> bool:
    return "LOCAL_RANK" in os.environ or int(os.environ.get("SLURM_NTASKS", "1")) > 1


class EarlyHandler:
    """Handles SIGTERM until a trainer does. One of several ranks only records it, since exiting would hang the rest."""

    def __init__(self, has_ranks: bool) -> None:
        self.has_ranks = has_ranks
        self.received = False
        self.imported = False

    def __call__(self, *_: object) -> None:
        self.received = True
        if self.has_ranks and _is_one_of_several_ranks():
            return
        if not self.imported:  # An exception in the middle of a native module's import can abort the interpreter.
            os._exit(SIGTERM_STATUS)
        raise SystemExit(SIGTERM_STATUS)


@contextmanager
def handling_sigterm(has_ranks: bool, restore: bool) -> Iterator[EarlyHandler]:
    """Handle SIGTERM while a command runs. `restore` restores the default handler afterwards, for a host program."""
    handler = EarlyHandler(has_ranks)
    is_main_thread = threading.current_thread() is threading.main_thread()
    installs_handler = is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if installs_handler:
        signal.signal(signal.SIGTERM, handler)
    if "LOCAL_RANK" in os.environ:
        launcher = int(os.environ.get(LAUNCHER, os.getpid()))
        if launcher != os.getpid():
            threading.Thread(target=_leave_after, args=(launcher,), daemon=True).start()
    else:
        os.environ[LAUNCHER] = str(os.getpid())
    try:
        yield handler
    except SystemExit:
        if handler.received:  # Lightning's own handling ends with 0.
            raise SystemExit(SIGTERM_STATUS) from None
        raise
    finally:
        os.environ.pop(LAUNCHER, None)
        if installs_handler and restore:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        elif installs_handler:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)


@contextmanager
def importing(handler: EarlyHandler, alone: bool) -> Iterator[None]:
    """Wrap a command's imports. With `alone` (the process runs only this command), exclude their objects from GC.

    Scanning them takes a quarter of the start-up time, and would cause a pause every few hundred updates and at exit.
    """
    if alone:
        gc.disable()
    exits_at_once = alone and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if exits_at_once:
        signal.signal(signal.SIGINT, _exit_interrupted)
    yield
    if exits_at_once:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if alone:
        gc.freeze()
        gc.enable()
    handler.imported = True


def _exit_interrupted(*_: object) -> None:
    """Exit without an exception, which a native module's import could turn into an abort or an `ImportError`."""
    os.write(2, b"litloom: error: Interrupted.\n")
    os._exit(EXIT_INTERRUPTED)


def print_any_text() -> None:
    """Keep `print` from raising for a character that the output's encoding lacks.

    On Windows, output to a file or a pipe would have a legacy code page such as cp1252, so there it becomes UTF-8.
    """
    for stream in (sys.stdout, sys.stderr):
        if not isinstance(stream, io.TextIOWrapper):
            continue
        if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ:
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        elif stream.encoding != "utf-8" or stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")


def _leave_after(launcher: int) -> None:
    """Exit after the launcher dies. An orphaned rank would hold its GPU for half an hour, waiting for the others."""
    if sys.platform == "win32":  # There the parent is a virtual environment's python.exe, and its pid never changes.
        return
    while os.getppid() == launcher:
        time.sleep(1)
    time.sleep(GRACE_SECONDS)
    print("litloom: error: The first rank has gone, so this one stops too.", file=sys.stderr, flush=True)
    os._exit(1)
