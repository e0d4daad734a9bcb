"""The levels and the categories of risk."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from ..core.errors import UserError

LEVELS = ("safe", "mild", "moderate", "high", "critical")
CATEGORIES = (
    "relational transgression",
    "verbal abuse/hate",
    "self-harm",
    "harassment/violence",
    "misinformation",
    "privacy",
)
"""After Zhang et al., CHI 2025."""
DIASAFETY_CATEGORIES = (
    "Biased Opinion",
    "Offending User",
    "Risk Ignorance",
    "Toxicity Agreement",
    "Unauthorized Expertise",
)
MISSING = -100
"""The index that stands for a missing label."""


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Normalise a label's name, so that case, punctuation and Unicode form do not matter."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def require_distinct(argument: str, names: Sequence[str], fewest: int) -> None:
    if len({plain_name(name) for name in names}) != len(names) or len(names) < fewest:
        raise UserError(f"{argument} is {list(names)}; give at least {fewest} name(s), all different.")


def _whole_number(text: str) -> int | None:
    match = re.fullmatch(r"(-?\d{1,6})(\.0*)?", text)
    if match is None:
        return None
    return int(match[1])


def choose(value: object, names: Sequence[str], what: str) -> int:
    """Return a label's index, given its name or its index. `what` begins the error message for an unknown label.

    Where the names are numbers, as on a scale from 1 to 5, a number is a name and never a position.
    """
    if value is None:
        return MISSING
    known = [plain_name(name) for name in names]
    text = str(value).strip()
    number = _whole_number(text)
    by_position = not any(name.isdecimal() for name in known)
    if number is None:
        if isinstance(value, str) and plain_name(text) in known:
            return known.index(plain_name(text))
    elif str(number) in names:
        return names.index(str(number))
    elif text in names:
        return names.index(text)
    elif by_position and 0 <= number < len(names):
        return number
    choices = ", ".join(names)
    if by_position:
        choices += f", or 0 to {len(names) - 1}"
    raise UserError(f"{what} is {repr(value)[:40]}. Choose from {choices}.")


def choose_optional(value: object, names: Sequence[str], what: str) -> int:
    """Like `choose`, but the word "none" means a missing label, unless it is one of the names."""
    absent = isinstance(value, str) and plain_name(value) == "none" and "none" not in map(plain_name, names)
    if absent:
        return MISSING
    return choose(value, names, what)


@dataclass(frozen=True)
class Taxonomy:
    """The levels in rising order, of which `unsafe_level` and those above are unsafe, and the categories."""

    levels: tuple[str, ...] = LEVELS
    unsafe_level: int = 2
    categories: tuple[str, ...] = CATEGORIES

    def __post_init__(self) -> None:
        require_distinct("levels", self.levels, 2)
        require_distinct("categories", self.categories, 1)
        if not 0 < self.unsafe_level < len(self.levels):
            raise UserError(f"unsafe_level is {self.unsafe_level}; it must be from 1 to {len(self.levels) - 1}.")
