"""The one place where failures become exit statuses, and warnings become single lines."""

import errno
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from ..lit_models.core.errors import DivergenceError, LitloomWarning, UserError
from .flags import EXIT_FAILURE, EXIT_INTERRUPTED, EXIT_USER_ERROR, fail

_BAD_PATH = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.EROFS)
_BAD_NAME = (errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_MEMORY = "There is not enough memory. Lower the batch size, the pictures' size or the clips' length."
_REPORTS = ("profilers", "callbacks", "tuner")
"""The Lightning components whose INFO messages stay visible, because the user asked for their reports."""
_LOST_RANK = r"Connection (closed|reset) by peer|Broken pipe|Failed to recv"
_CAUSES = {
    r"DataLoader worker \(pid": "A loader's worker has died, often for lack of memory: try fewer --data.num_workers.",
    _LOST_RANK: "Another rank has stopped; its output says why.",
    "out of memory|can't allocate memory|Cannot allocate memory": _NO_MEMORY,
    "InvalidCxxCompiler|working triton": "Compiling needs a C++ compiler, or Triton. Use --model.compile false.",
}
"""Patterns of failures that torch reports as plain `RuntimeError`s, and the message to show for each."""
_NOISE = (
    # Our loaders are endless, and resume in the middle of an epoch.
    "The number of training batches .* is smaller than the logging interval",
    "Total length of `list` across ranks is zero",  # That is how a data module says it has no validation.
    "Found .* in eval mode at the start of training",  # Frozen backbones are in eval mode on purpose.
    r"Be aware .* callbacks: \['Timer'\]",  # A resumed run does not inherit --trainer.max_time.
    ".*LeafSpec.*",  # Lightning itself uses this deprecated torch class.
)
_STATUSES = {UserError: EXIT_USER_ERROR, MisconfigurationException: EXIT_USER_ERROR, DivergenceError: EXIT_FAILURE}
"""The errors whose own message says all that the user needs."""


class Failure(NamedTuple):
    message: str
    status: int


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Report a command's expected errors as single lines. Anything else is a bug, and keeps its traceback."""
    with quiet_lightning(), _one_line_warnings():
        try:
            yield
        except (KeyboardInterrupt, SystemExit) as stop:
            if isinstance(stop, KeyboardInterrupt) or isinstance(stop.__context__, KeyboardInterrupt):
                fail("Interrupted. What was saved before is whole.", EXIT_INTERRUPTED)
            raise
        except Exception as error:
            failure = expected_failure(error)
            if failure is None:
                raise
            fail(failure.message, failure.status)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's INFO messages, and those of its warnings that do not apply to litloom."""
    levels = {"lightning.pytorch": logging.WARNING, "lightning.fabric": logging.WARNING}
    for part in _REPORTS:
        levels[f"lightning.pytorch.{part}"] = logging.INFO
    earlier_levels = {name: logging.getLogger(name).level for name in levels}
    with warnings.catch_warnings():
        for pattern in _NOISE:
            warnings.filterwarnings("ignore", pattern)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        try:
            yield
        finally:
            for name, level in earlier_levels.items():
                logging.getLogger(name).setLevel(level)


@contextmanager
def _one_line_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        show = warnings.showwarning
        shown: set[str] = set()  # A command may open its data more than once.

        def show_ours_plainly(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
            if not issubclass(category, LitloomWarning):
                show(message, category, *rest, **named)
            elif str(message) not in shown:
                shown.add(str(message))
                print(f"litloom: warning: {message}", file=sys.stderr)

        warnings.showwarning = show_ours_plainly
        warnings.simplefilter("always", LitloomWarning)
        yield


def expected_failure(error: Exception) -> Failure | None:
    """Return the message and the exit status for an error, or None if it is a bug."""
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return Failure(str(error), status)
    if isinstance(error, ValueError):
        # Lightning checks some of the trainer's settings only once it has the data, and then raises these.
        if _raised_in("lightning", error):
            return Failure(str(error).strip(), EXIT_USER_ERROR)
        return None
    if isinstance(error, MemoryError):
        if str(error):
            return Failure(f"{_NO_MEMORY} ({error})", EXIT_FAILURE)
        return Failure(_NO_MEMORY, EXIT_FAILURE)
    if isinstance(error, torch.multiprocessing.ProcessRaisedException):
        return _spawned_failure(str(error))
    if isinstance(error, RuntimeError):
        return _runtime_failure(error)
    if isinstance(error, OSError):
        return _file_failure(error)
    return None


def _raised_in(place: str, error: BaseException) -> bool:
    """Return whether the error was raised in a file of this name, or in a package of this name."""
    last_frame = traceback.extract_tb(error.__traceback__)[-1]
    return place in Path(last_frame.filename).parts[-6:]


def _spawned_failure(traceback_text: str) -> Failure | None:
    """A spawned rank's exception comes back as the text of its traceback."""
    for kind, status in _STATUSES.items():
        _, found, message = traceback_text.rpartition(f"\n{kind.__module__}.{kind.__name__}: ")
        if found:
            return Failure(message.strip(), status)
    return None


def _runtime_failure(error: RuntimeError) -> Failure | None:
    if _raised_in("lightning", error) and _raised_in("early_stopping.py", error):
        return Failure(str(error), EXIT_USER_ERROR)
    for pattern, cause in _CAUSES.items():
        if not re.search(pattern, str(error)):
            continue
        if pattern == _LOST_RANK and not _raised_in("torch", error):  # The user's own code lost a connection.
            return None
        first_line = str(error).strip().splitlines()[0]
        return Failure(f"{cause} ({first_line[:200]})", EXIT_FAILURE)
    return None


def _file_failure(error: OSError) -> Failure | None:
    fault = f"{error.filename}: {error.strerror}."
    if error.errno in _NO_ROOM:
        return Failure(f"{fault} Earlier files are whole; make room and resume.", EXIT_FAILURE)
    if not error.filename:
        return None
    if error.errno == errno.EACCES and sys.platform == "win32":
        return Failure(f"{fault} Close any program that has it open, and check its permissions.", EXIT_USER_ERROR)
    if error.errno in _BAD_NAME:
        return Failure(f"{fault} Use a name that this disk allows.", EXIT_USER_ERROR)
    if error.errno in _BAD_PATH:
        return Failure(f"{fault} Check the path and its permissions.", EXIT_USER_ERROR)
    return None
