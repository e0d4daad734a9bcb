"""Parsing and formatting lists: episode ranges such as `0,3,10-19`, and comma-separated names."""

import re
from collections.abc import Iterable
from itertools import groupby

from ..lit_models.core.errors import UserError

MAX_EPISODES = 10**7


def parse_episodes(text: str) -> list[int]:
    spans = []
    for part in [part.strip() for part in text.split(",") if part.strip()] or [text]:
        match = re.fullmatch(r"([0-9]{1,7})(?:\s*-\s*([0-9]{1,7}))?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise UserError(f"{part!r} is neither an episode below {MAX_EPISODES:,} nor a range such as 10-19")
        spans.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    if sum(map(len, spans)) > MAX_EPISODES:
        raise UserError(f"that is more than the limit of {MAX_EPISODES:,} episodes")
    return sorted({episode for span in spans for episode in span})


def chosen_episodes(episodes: list[int] | int | str | None) -> list[int] | None:
    """Normalise a data module's `episodes` argument. It may be an int, since YAML parses `3` as one."""
    if not isinstance(episodes, int | str):
        return episodes
    return parse_episodes(str(episodes))


def format_episodes(episodes: Iterable[int]) -> str:
    runs = ([episode for _, episode in run] for _, run in groupby(enumerate(sorted(episodes)), lambda p: p[1] - p[0]))
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def as_names(names: str | Iterable[str] | None) -> list[str]:
    """Normalise camera or column names, given as a list or as a comma-separated string."""
    return [name.strip() for name in (names.split(",") if isinstance(names, str) else names or ()) if name.strip()]
