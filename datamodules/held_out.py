"""The default share of test data, and the rules for holding out texts and conversations."""

from collections.abc import Callable, Mapping
from typing import Any

from ..lit_models.core.errors import UserError, warn


def share_for_test(val_fraction: float, test_fraction: float | None) -> float:
    """Return the fraction to hold out for `test`: by default `val_fraction`, but at most a third of the rest."""
    if test_fraction is None:
        return min(val_fraction, (1 - val_fraction) / 3)
    if not 0 <= test_fraction < 1 - val_fraction:
        raise UserError(f"test_fraction is {test_fraction}; it must be at least 0, and below 1 - val_fraction.")
    return test_fraction


def file_to_test(
    options: Mapping[str, Any], saved: Mapping[str, Any] | None, has_validated: Callable[[str], bool]
) -> str | None:
    """Return `test_path`, or else a `val_path` that the user has put in place of the checkpoint's, to be scored.

    `has_validated` says whether a file holds the checkpoint's own validation data, which has then only moved.
    """
    if options["test_path"] is not None or saved is None:
        return options["test_path"]
    val_path = options["val_path"]
    if options["path"] != saved.get("path") or val_path in (None, saved.get("val_path")):
        return None
    if has_validated(val_path):
        return None
    return val_path


def warn_of_resumed_split(options: Mapping[str, Any], saved: Mapping[str, Any] | None, new: int, noun: str) -> None:
    """Say how the data differs from a checkpoint's, whose data arguments are `saved`. `new` counts `noun`s."""
    if saved is None:
        return
    if new and options["path"] == saved.get("path"):
        warn(
            f"{options['path'] or 'The built-in data'} has {new:,} {noun}(s) that the checkpoint's data did not have. "
            "The others keep their places in its split."
        )
    for name in ("val_fraction", "test_fraction"):
        if options[name] and options[name] != saved.get(name) and not new:
            warn(f"{name} {options[name]} applies only to new data, and there is none. The checkpoint's split stays.")


def allow_test_on_validation(test_fraction: float | None, is_released: bool, has_validation: bool) -> None:
    """Call this when nothing is held out for `test`. Raise `UserError` unless it may score the validation data."""
    is_allowed = test_fraction == 0 or is_released
    if not has_validation or not is_allowed:
        raise UserError(
            "Nothing is held out to test on: all the data has served for training or validation. Give unseen data as "
            "--data.test_path, or score the validation data with `validate`."
        )
    warn(
        "No test data was held out, so `test` scores the validation data. That chose best.ckpt, and calibrates a "
        "detector, so the scores are optimistic. Give unseen data as --data.test_path."
    )
