"""A stand-in for Windows: litloom takes its Windows branches, and the file system refuses what Windows refuses.

It asks Linux's /proc which files this process has open or mapped, so it also sees those of native libraries.
"""

import builtins
import contextlib
import errno
import importlib
import io
import multiprocessing
import os
import re
import signal
import sys
import types
from pathlib import Path
from unittest.mock import patch

from litloom.cli import COMMANDS, main
from litloom.lit_models.core.io import checkpoint

SIGNAL_NAMES = {"SIGINT", "SIGTERM", "SIGABRT", "SIG_DFL", "SIG_IGN", "signal", "getsignal", "default_int_handler"}
FORBIDDEN = re.compile(r'[<>:"|?*\x00-\x1f]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)
REAL_OPEN = io.open


class Sys:
    platform = "win32"

    def __getattr__(self, name):
        return getattr(sys, name)


def in_use():
    """The paths that this process has open or mapped."""
    paths = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            paths.add(str(descriptor.readlink()))
    with REAL_OPEN("/proc/self/maps", encoding="utf-8", errors="surrogateescape") as maps:
        return paths | {line.split(maxsplit=5)[-1].rstrip("\n") for line in maps}


def require_unused(path, dir_fd=None):
    """Windows neither renames, replaces nor deletes a file that is in use, nor a folder that holds one."""
    named = Path(path) if dir_fd is None else Path(f"/proc/self/fd/{dir_fd}", path)
    whole = str(named.parent.resolve() / named.name)
    if any(used == whole or used.startswith(f"{whole}/") for used in in_use()):
        raise PermissionError(errno.EACCES, "The file is being used by another process", str(path))


def require_valid_name(path):
    name = Path(os.fsdecode(path)).name
    if name != ".." and FORBIDDEN.search(name):
        raise OSError(errno.EINVAL, "Invalid argument", str(path))


def is_called_by_litloom():
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].startswith("pathlib"):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("litloom.")


class Locks:
    """`msvcrt`, whose locks belong to one open file and end when it is closed."""

    LK_NBLCK = 2

    def locking(self, descriptor, mode, count):
        import fcntl
        import struct

        start = os.lseek(descriptor, 0, os.SEEK_CUR)
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi", fcntl.F_WRLCK, 0, start, count, 0))
        except BlockingIOError:
            raise PermissionError(errno.EACCES, "Permission denied") from None


@contextlib.contextmanager
def on_windows():
    """Yields a set. Add a path to it, and another program has that file open and lets nobody write it."""
    for module, _ in COMMANDS.values():
        importlib.import_module(f"litloom.commands.{module}")
    held = set()
    real = types.SimpleNamespace(**vars(os), save_file=checkpoint.save_file, import_module=builtins.__import__)

    def require_not_held(path):
        if Path(os.fsdecode(path)).absolute() in held:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))

    def replace(source, target):
        require_valid_name(target)
        require_not_held(target)
        require_unused(source)
        require_unused(target)
        real.replace(source, target)

    def rename(source, target):
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, "Cannot create a file when that file already exists", str(target))
        replace(source, target)

    def unlink(path, *, dir_fd=None):
        require_unused(path, dir_fd)
        real.unlink(path, dir_fd=dir_fd)

    def mkdir(path, *args, **kwargs):
        require_valid_name(path)
        real.mkdir(path, *args, **kwargs)

    def open_file(file, mode="r", buffering=-1, encoding=None, *args, **kwargs):
        if "b" not in mode and encoding in (None, "locale"):
            assert not is_called_by_litloom(), f"{file} is opened in the machine's own code page"
        if not isinstance(file, int) and set(mode) & set("wax+"):
            require_valid_name(file)
            require_not_held(file)
        return REAL_OPEN(file, mode, buffering, encoding, *args, **kwargs)

    def fsync(descriptor):
        assert not Path(f"/proc/self/fd/{descriptor}").is_dir(), "Windows cannot sync a folder"

    def save_file(tensors, path, metadata):
        require_unused(path)  # safetensors renames a file of its own over this one.
        real.save_file(tensors, path, metadata)

    def import_module(name, namespace=None, *args, **kwargs):
        if (namespace or {}).get("__name__", "").startswith("litloom."):
            if name in ("fcntl", "resource"):
                raise ModuleNotFoundError(name)
            if name == "msvcrt":
                return Locks()
        return real.import_module(name, namespace, *args, **kwargs)

    signals = types.SimpleNamespace(**{name: getattr(signal, name) for name in SIGNAL_NAMES})
    with contextlib.ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            for attribute, stand_in in (("sys", Sys()), ("signal", signals)):
                if name.startswith("litloom.") and attribute in vars(module):
                    patches.enter_context(patch.object(module, attribute, stand_in))
        calls = {"replace": replace, "rename": rename, "unlink": unlink, "remove": unlink, "mkdir": mkdir}
        patches.enter_context(patch.multiple(os, fsync=fsync, **calls))
        patches.enter_context(patch.multiple(builtins, open=open_file, __import__=import_module))
        patches.enter_context(patch.object(io, "open", open_file))
        patches.enter_context(patch.object(checkpoint, "save_file", save_file))
        patches.enter_context(patch("litloom.lit_models.core.io.atomic.BUSY_SECONDS", 0.3))
        yield held


def spawning_main(args):
    multiprocessing.set_start_method("spawn", force=True)
    with on_windows():
        main(args)
