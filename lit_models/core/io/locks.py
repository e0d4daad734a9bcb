"""Folder locks that are released when their process ends, even if it crashes.

They are POSIX record locks, which network file systems honour and forked dataloader workers do not inherit, or on
Windows its byte-range locks. filelock does not serve here: it locks a whole file, whereas each rank needs a byte of
its own, and its `flock` lives on in a forked worker after the job itself is killed.
"""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import UserError, warn
from .atomic import close_on_windows

REQUEUE_SECONDS = 150
"""How long a requeued SLURM job waits. NFS keeps a crashed node's lock until its 90-second lease expires."""
_RANK_VARIABLES = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "JSM_NAMESPACE_RANK", "SLURM_PROCID", "LOCAL_RANK"


def try_lock(file: BinaryIO, byte: int = 0, shared: bool = False) -> bool | None:
    """Try to lock one byte of the file. Return whether that worked, or None if the file system has no locks."""
    try:
        if sys.platform == "win32":
            import msvcrt

            if shared:
                return None
            file.seek(byte)
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            fcntl.lockf(file, kind | fcntl.LOCK_NB, 1, byte)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        return None
    return True


def join_jobs(path: Path) -> tuple[BinaryIO, bool]:
    """Count this process as one of the jobs that share `path`, until it closes the file that is returned.

    Also return whether it is the only one. The caller must keep other jobs from joining at the same moment.
    """
    if sys.platform == "win32":  # Python has no shared locks there, but a file that a job has open cannot be deleted.
        with suppress(PermissionError):
            path.unlink(missing_ok=True)
        alone = not path.exists()
        return path.open("a+b"), alone
    file = path.open("a+b")
    alone = bool(try_lock(file))
    try_lock(file, shared=True)
    return file, alone


def _launched_rank() -> int | None:
    """Return a number unique to this rank (0 for the first), or None if the first rank launched this process."""
    launcher = os.environ.get("LITLOOM_LAUNCHER")
    if launcher is not None and launcher != str(os.getpid()):
        return None
    rank = 0
    for variable in _RANK_VARIABLES:
        if variable in os.environ:
            rank = int(os.environ[variable])
            break
    # When launched manually, each node numbers its ranks from 0.
    return rank + 2**16 * int(os.environ.get("NODE_RANK", 0))


@contextmanager
def run_lock(folder: Path, rank: int | None = None) -> Iterator[None]:
    """Keep a second `fit` out of the folder. Each rank locks its own byte, so every rank of a second job is refused."""
    if rank is None:
        rank = _launched_rank()
    if rank is None:
        yield
        return
    made = [part for part in (folder, *folder.parents) if not part.exists()]
    path = folder / ".lock"
    folder.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        held = _lock_or_wait_if_requeued(file, rank)
        if held is False or not _is_at(file, path):
            raise UserError(
                f"Another `fit` is running in {folder}. Wait for it, or choose another --trainer.default_root_dir."
            )
        if held is None and rank == 0:
            warn(f"The file system of {folder} has no locks, so a second `fit` into it would not be noticed.")
        try:
            yield
        finally:
            with suppress(OSError):  # A run that was refused before it wrote anything leaves no folder.
                if made and list(folder.iterdir()) == [path]:
                    close_on_windows(file)
                    path.unlink()
                    for part in made:
                        part.rmdir()


def _lock_or_wait_if_requeued(file: BinaryIO, byte: int) -> bool | None:
    """Like `try_lock`, but a requeued SLURM job waits for the lock of its earlier attempt to expire."""
    deadline = time.monotonic()
    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        deadline += REQUEUE_SECONDS
    held = try_lock(file, byte)
    while held is False and time.monotonic() < deadline:
        time.sleep(1)
        held = try_lock(file, byte)
    return held


def _is_at(file: BinaryIO, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())
