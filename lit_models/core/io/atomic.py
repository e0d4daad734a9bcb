"""Atomic file writes: a file appears complete or not at all."""

import errno
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ..errors import warn

BUSY_SECONDS = 30
"""On Windows, how long a file is retried while another program, such as a virus scanner, has it open."""


def _lock(file: BinaryIO, wait: bool) -> None:
    """Lock the file until it is closed or the process dies. Raise `OSError` if it cannot be locked.

    filelock opens and owns a file that serves only as a lock. Here the lock is on the open file that is being written.
    """
    if sys.platform != "win32":  # On Windows an open file cannot be removed anyway.
        import fcntl

        if wait:
            fcntl.flock(file, fcntl.LOCK_EX)
        else:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def scratch_file(folder: Path) -> Iterator[BinaryIO]:
    """Open a hidden temporary file with a unique name and the suffix `.partial`, and remove it afterwards."""
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        path = folder / f".{uuid.uuid4().hex}.partial"
        try:
            with path.open("w+b") as file:
                with suppress(OSError):  # Some cluster file systems have no locks.
                    _lock(file, wait=True)
                if path.exists():  # Before it was locked, another job could have removed it as a leftover.
                    yield file
                    return
        finally:
            path.unlink(missing_ok=True)


def close_on_windows(file: BinaryIO) -> None:
    """Prepare to rename or delete the file. Windows does neither to an open one, and elsewhere it stays locked."""
    if sys.platform == "win32":
        file.close()


def replace(new: Path, path: Path) -> None:
    """Rename a file over `path`. Windows refuses while any program has either open, so there this waits for it."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            new.replace(path)
            return
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
            time.sleep(0.1)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write to a temporary file beside `path`, and rename it to `path` once it is complete and synced to disk."""
    try:
        with scratch_file(path.parent) as file:
            yield file
            if not file.closed:
                file.flush()
                os.fsync(file.fileno())
            close_on_windows(file)
            replace(Path(file.name), path)
    except OSError as error:
        names_another_file = error.filename and not str(error.filename).endswith(".partial")
        if error.errno and not names_another_file:
            error.filename = str(path)
        raise


@contextmanager
def warn_if_read_only(path: Path) -> Iterator[None]:
    """Turn a permission error into a warning, so that evaluating a read-only run still prints its metrics."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        warn(f"{path} is not written: {error.strerror}. To keep it, give another --trainer.default_root_dir.")


def save_torch_file(content: Any, path: Path) -> None:
    with atomic_write(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # torch hides a full disk behind its own failure to close the archive.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def remove_leftovers(folder: Path) -> None:
    """Remove the temporary files of writers that were killed. A running writer's file is locked, and is kept."""
    for path in folder.glob(".*.partial"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError), path.open("r+b") as file:
            # On Windows a writer has to close its file before it renames it, so a recent file may still be needed.
            if sys.platform == "win32" and time.time() - path.stat().st_mtime < 10 * BUSY_SECONDS:
                continue
            _lock(file, wait=False)
            close_on_windows(file)
            path.unlink()
