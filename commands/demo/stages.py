"""Calling the demo's stages, and printing the command line that does the same as each call."""

import gc
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ...lit_models.core.quoting import command_line
from ..flags import flag_of
from ..train.arguments import training_flags
from ..train.command import fit, test, validate
from .budget import Budget


class Stages:
    """Numbers the stages, says how much time is left, and gives each one the device that the user chose."""

    def __init__(self, total: int, device: str | torch.device | None, budget: Budget | None) -> None:
        self.budget = budget
        self.total = total
        self.device = device
        self.number = 0

    def run(self, function: Callable[..., object], **arguments: Any) -> Any:
        arguments["device"] = self.device
        arguments = _without_leading_hyphens(arguments)
        if function in (fit, validate, test):
            words = _training_words(arguments)
        else:
            words = _words(arguments)
        self.announce(command_line("litloom", function.__name__, *words))
        try:
            result = function(**arguments)
        except (SystemExit, KeyboardInterrupt):
            print("The demo has stopped. The same command continues it.", file=sys.stderr)
            raise
        gc.collect()  # The stage's trainer and its decoded frames are in a reference cycle.
        return result

    def run_again(self, function: Callable[..., object], **arguments: Any) -> None:
        """Run a further part of the latest stage."""
        self.number -= 1
        self.run(function, **arguments)

    def announce(self, text: str) -> None:
        self.number += 1
        print(f"\n[{self.number}/{self.total}] {text}", flush=True)
        if self.budget is not None:
            print(f"Time: {self.budget.describe()}", flush=True)


def _without_leading_hyphens(value: Any) -> Any:
    """Make the paths absolute that begin with a hyphen. In the printed command they would be taken for flags."""
    if isinstance(value, dict):
        return {key: _without_leading_hyphens(item) for key, item in value.items()}
    if isinstance(value, Path) and str(value).startswith("-"):
        return value.absolute()
    return value


def _words(arguments: Mapping[str, Any]) -> list[object]:
    words: list[object] = []
    for name, value in arguments.items():
        if value is True:
            words.append(flag_of(name))
        elif value is not None:
            words += [flag_of(name), value]
    return words


def _training_words(arguments: Mapping[str, Any]) -> list[object]:
    words: list[object] = []
    for flag, text in training_flags(arguments):
        words += [flag, text]
    return words
