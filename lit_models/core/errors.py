"""Errors that the command line reports as one message without a traceback, and checks of arguments."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

IMPORT_HINT = "A module of your own must be installed or on PYTHONPATH, as in `PYTHONPATH=. litloom ...`."


class UserError(ValueError):
    """A mistake in the user's input or settings. The message says where it is, what is wrong and how to fix it."""


class DivergenceError(RuntimeError):
    """Too many updates in a row had a non-finite loss or gradient."""


class LitloomWarning(UserWarning):
    """Something was skipped, cut or changed, and the run goes on."""


def warn(message: str) -> None:
    warnings.warn(message, LitloomWarning, stacklevel=2)


def require_at_least(minimum: float, /, **settings: float | None) -> None:
    """Raise a `UserError` that names any setting below `minimum`. Settings that are None are skipped."""
    for name, value in settings.items():
        if value is not None and not value >= minimum:
            raise UserError(f"{name} is {value}; it must be at least {minimum}.")


def check_numbers(hparams: Mapping[str, Any], shares: Sequence[str] = (), signed: Sequence[str] = ()) -> None:
    """Refuse negative numbers (except those in `signed`), fractions (`shares`) above 1, and invalid AdamW betas."""
    for name in shares:
        share = hparams[name]
        if share is not None and share > 1:
            raise UserError(f"{name} is {share}; it must be at most 1.")
    numbers = {key: value for key, value in hparams.items() if isinstance(value, int | float)}
    require_at_least(0, **{key: value for key, value in numbers.items() if key not in signed})
    if not all(0 <= beta < 1 for beta in hparams.get("betas", ())):
        raise UserError(f"betas is {list(hparams['betas'])}; each must be at least 0 and below 1.")


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise UserError(f"{name} is {value!r}; choose from {', '.join(map(str, choices))}.")


def fault_list(heading: str, faults: list[str]) -> str:
    """Format several problems as one message, with one line for each."""
    return "\n  ".join([f"{heading}:", *faults])
