"""Calling a command from Python: its arguments are checked, and it leaves the caller's process as it found it."""

import functools
import inspect
import os
import random
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from pathlib import Path
from types import UnionType
from typing import Any, Literal, ParamSpec, TypeVar, get_args, get_origin

import numpy as np
import torch

from ..lit_models.core.errors import UserError
from .flags import EXIT_INTERRUPTED, EXIT_USER_ERROR, expand_home
from .reporting import expected_failure, quiet_lightning

P = ParamSpec("P")
R = TypeVar("R")

_TRAINER_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "CUBLAS_WORKSPACE_CONFIG")
"""The environment variables that `seed_everything` and `Trainer(deterministic=True)` set."""


def command(function: Callable[P, R]) -> Callable[P, R]:
    """Make a command's function fit to be called from Python.

    Each argument is checked against its annotation. Paths reach the function as the parser gives them: as strings,
    with `~` expanded. They are not made `Path`s, because `./a/b` names a folder where `a/b` may name a Hub model.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        arguments = {}
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            arguments[name] = _checked(name, value, signature.parameters[name].annotation)
        with (
            _restoring_signals(),
            _restoring_settings(),
            _restoring_generators(),
            _restoring_import_path(),
            quiet_lightning(),
            _python_errors(),
        ):
            return function(**arguments)  # type: ignore[call-arg]

    return call


def _checked(name: str, value: Any, annotation: Any) -> Any:
    if _has_type(value, annotation):
        return _as_parsed(value, annotation)
    expected = re.sub(r"(typing|pathlib|collections\.abc)[\w.]*\.", "", inspect.formatannotation(annotation))
    raise UserError(f"{name} is {value!r:.80}; its type must be {expected}.")


def _has_type(value: Any, annotation: Any) -> bool:
    origin = get_origin(annotation)
    members = get_args(annotation)
    if origin is UnionType:
        return any(_has_type(value, member) for member in members)
    if origin is Literal:
        return isinstance(value, str) and value in members
    if origin is Sequence:
        if isinstance(value, str | bytes) or not isinstance(value, Sequence):
            return False
        (item_type,) = members
        return all(_has_type(item, item_type) for item in value)
    if annotation is int:
        return isinstance(value, Integral) and not isinstance(value, bool)
    if annotation is float:
        return isinstance(value, Real) and not isinstance(value, bool)
    if annotation is Path:
        return isinstance(value, os.PathLike)
    return isinstance(value, origin or annotation)


def _as_parsed(value: Any, annotation: Any) -> Any:
    """Expand `~` in paths, and turn NumPy's numbers into Python's, which JSON can store."""
    members = get_args(annotation)
    if get_origin(annotation) is UnionType:
        if Path in members and isinstance(value, str | os.PathLike):
            return expand_home(os.fspath(value))
        matching = [member for member in members if _has_type(value, member)]
        return _as_parsed(value, matching[0])
    if get_origin(annotation) is Sequence:
        (item_type,) = members
        return [_as_parsed(item, item_type) for item in value]
    if annotation in (int, float):
        return annotation(value)
    return value


@contextmanager
def _python_errors() -> Iterator[None]:
    """Raise `UserError` where the command line exits with status 2, and `KeyboardInterrupt` where with 130."""
    try:
        yield
    except UserError:
        raise
    except SystemExit as stop:
        if stop.code == EXIT_INTERRUPTED or isinstance(stop.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    except Exception as error:
        failure = expected_failure(error)
        if failure is not None and failure.status == EXIT_USER_ERROR:
            raise UserError(failure.message) from error
        raise


@contextmanager
def _restoring_signals() -> Iterator[None]:
    """Lightning ignores SIGINT from the first Ctrl-C on, since it expects the process to end."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if handler is not None:  # None is a handler that was not installed from Python.
                    signal.signal(number, handler)


@contextmanager
def _restoring_settings() -> Iterator[None]:
    """Undo what `seed_everything` and a `Trainer` set for the whole process."""
    variables = {name: os.environ.get(name) for name in _TRAINER_VARIABLES}
    benchmark = torch.backends.cudnn.benchmark
    deterministic_mode = torch.get_deterministic_debug_mode()
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
        torch.set_deterministic_debug_mode(deterministic_mode)
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _restoring_generators() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = []
    if torch.cuda.is_initialized():  # Reading their generators would initialise CUDA, and then ranks cannot be forked.
        gpus = list(range(torch.cuda.device_count()))
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _restoring_import_path() -> Iterator[None]:
    """`find_in_working_folder` adds the working folder. Entries that an imported library has added must stay."""
    folder = str(Path.cwd())
    was_listed = folder in sys.path
    try:
        yield
    finally:
        if not was_listed and folder in sys.path:
            sys.path.remove(folder)
