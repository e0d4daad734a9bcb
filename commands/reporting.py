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
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from ..lit_models.core.errors import DivergenceError, LitloomWarning, UserError
from .flags import EXIT_INTERRUPTED, EXIT_USER_ERROR, fail

FAILURE = 1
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
    ".*LeafSpec.*",  # Lightning itself uses this deprecated torch class.
)


def _raised_in(place: str, error: BaseException) -> bool:
    return place in Path(traceback.extract_tb(error.__traceback__)[-1].filename).parts[-6:]


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Report a command's expected errors as single lines. Anything else is a bug, and keeps its traceback."""
    levels = dict.fromkeys(("lightning.pytorch", "lightning.fabric"), logging.WARNING)
    levels |= {f"lightning.pytorch.{part}": logging.INFO for part in _REPORTS}
    loggers = {logger: logger.level for logger in map(logging.getLogger, levels)}
    with warnings.catch_warnings():
        show = warnings.showwarning

        def show_ours_plainly(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
            if issubclass(category, LitloomWarning):
                print(f"litloom: warning: {message}", file=sys.stderr)
            else:
                show(message, category, *rest, **named)

        warnings.showwarning = show_ours_plainly
        warnings.simplefilter("always", LitloomWarning)
        for pattern in _NOISE:
            warnings.filterwarnings("ignore", pattern)
        for logger in loggers:
            logger.setLevel(levels[logger.name])
        try:
            yield
        except (UserError, MisconfigurationException) as error:
            fail(error, EXIT_USER_ERROR)
        except ValueError as error:
            # Lightning checks some of the trainer's settings only once it has the data, and then raises these.
            if not _raised_in("lightning", error):
                raise
            fail(str(error).strip(), EXIT_USER_ERROR)
        except (KeyboardInterrupt, SystemExit) as stop:
            if isinstance(stop, KeyboardInterrupt) or isinstance(stop.__context__, KeyboardInterrupt):
                fail("Interrupted. What was saved before is whole.", EXIT_INTERRUPTED)
            raise
        except DivergenceError as error:
            fail(error, FAILURE)
        except MemoryError as error:
            fail(f"{_NO_MEMORY} ({error})" if str(error) else _NO_MEMORY, FAILURE)
        except torch.multiprocessing.ProcessRaisedException as error:
            # A spawned rank's exception comes back as the text of its traceback.
            for kind, status in (
                (UserError, EXIT_USER_ERROR),
                (MisconfigurationException, EXIT_USER_ERROR),
                (DivergenceError, FAILURE),
            ):
                parts = str(error).split(f"\n{kind.__module__}.{kind.__name__}: ")
                if len(parts) > 1:
                    fail(parts[-1].strip(), status)
            raise
        except RuntimeError as error:
            if _raised_in("lightning", error) and _raised_in("early_stopping.py", error):
                fail(error, EXIT_USER_ERROR)
            cause = next((text for pattern, text in _CAUSES.items() if re.search(pattern, str(error))), None)
            if cause is None or (cause == _CAUSES[_LOST_RANK] and not _raised_in("torch", error)):
                raise
            fail(f"{cause} ({str(error).strip().splitlines()[0][:200]})", FAILURE)
        except OSError as error:
            if error.errno in _NO_ROOM:
                fail(f"{error.filename}: {error.strerror}. Earlier files are whole; make room and resume.", FAILURE)
            if error.errno == errno.EACCES and error.filename and sys.platform == "win32":
                remedy = "Close any program that has it open, and check its permissions."
                fail(f"{error.filename}: {error.strerror}. {remedy}", EXIT_USER_ERROR)
            if error.errno in _BAD_NAME and error.filename:
                fail(f"{error.filename}: {error.strerror}. Use a name that this disk allows.", EXIT_USER_ERROR)
            if error.errno in _BAD_PATH and error.filename:
                fail(f"{error.filename}: {error.strerror}. Check the path and its permissions.", EXIT_USER_ERROR)
            raise
        finally:
            for logger, level in loggers.items():
                logger.setLevel(level)
