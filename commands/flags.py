"""What every command line shares: exit statuses, one-line errors, and the spelling of flags, paths and precisions.

This file imports nothing heavy, so `--help` and misspelt flags are answered at once.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Literal, NoReturn

EXIT_FAILURE = 1
EXIT_USER_ERROR = 2
EXIT_INTERRUPTED = 130

VAEPrecision = Literal["32", "fp32", "32-true", "bf16", "bf16-mixed", "bf16-true"]
Precision = Literal[VAEPrecision, "16", "fp16", "16-mixed"]
PRECISIONS: dict[str, Literal["32", "bf16", "16"]] = {
    "32": "32",
    "fp32": "32",
    "32-true": "32",
    "bf16": "bf16",
    "bf16-mixed": "bf16",
    "bf16-true": "bf16",
    "16": "16",
    "fp16": "16",
    "16-mixed": "16",
}
"""Maps each accepted spelling of a precision to its canonical name."""


def fail(message: object, status: int = EXIT_USER_ERROR) -> NoReturn:
    print(f"litloom: error: {message}", file=sys.stderr, flush=True)
    raise SystemExit(status) from None


def expand_home(text: str) -> str:
    """Expand a leading `~` or `~user`, which a shell leaves alone in `--out=~/o`.

    Every path that a command is given passes here. A file whose own name starts with `~` is made absolute, so that
    nothing expands it later.
    """
    parts = Path(text).parts
    if not parts or not parts[0].startswith("~"):
        return text
    # `Path.expanduser` raises for a file such as ~a.mp4, and Windows would take that for another user's folder.
    home = Path(os.path.expanduser(parts[0]))  # noqa: PTH111
    names_a_home = parts[0] == "~" or (home.is_absolute() and home.is_dir())
    if text.startswith("~") and names_a_home:
        return str(home.joinpath(*parts[1:]))
    return str(Path(text).absolute())


def flag_of(parameter: str) -> str:
    """Return the flag for a parameter of a command's function, such as `--dataset-root` for `dataset_root`."""
    return "--" + parameter.replace("_", "-")


class Parser(argparse.ArgumentParser):
    """A command's argument parser. It reports a bad flag in one line, like any other user error."""

    def __init__(self, command: str, description: str | None, add_help: bool = True) -> None:
        super().__init__(f"litloom {command}", description=description, allow_abbrev=False, add_help=add_help)

    def error(self, message: str) -> NoReturn:
        fail(f"{message}. See `{self.prog} --help`.")
