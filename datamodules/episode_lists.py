"""Parsing and formatting lists: episode ranges such as `0,3,10-19`, and comma-separated names."""

import re
from collections.abc import Iterable

from ..lit_models.core.errors import UserError

MAX_EPISODES = 10**7


def parse_episodes(text: str) -> list[int]:
    parts = as_names(text)
    if not parts:
        parts = [text]  # It is refused below.
    ranges = [_parse_range(part) for part in parts]
    if sum(map(len, ranges)) > MAX_EPISODES:
        raise UserError(f"that is more than the limit of {MAX_EPISODES:,} episodes")
    episodes: set[int] = set()
    for episode_range in ranges:
        episodes.update(episode_range)
    return sorted(episodes)


def _parse_range(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,7})(?:\s*-\s*([0-9]{1,7}))?", text)
    if match:
        first = int(match[1])
        last = int(match[2]) if match[2] else first
        if first <= last:
            return range(first, last + 1)
    raise UserError(f"{text!r} is neither an episode below {MAX_EPISODES:,} nor a range such as 10-19")


def chosen_episodes(episodes: list[int] | int | str | None) -> list[int] | None:
    """Normalise a data module's `episodes` argument. It may be an int, since YAML parses `3` as one."""
    if not isinstance(episodes, int | str):
        return episodes
    return parse_episodes(str(episodes))


def format_episodes(episodes: Iterable[int]) -> str:
    runs: list[range] = []
    for episode in sorted(episodes):
        if runs and episode == runs[-1].stop:
            runs[-1] = range(runs[-1].start, episode + 1)
        else:
            runs.append(range(episode, episode + 1))
    return ",".join(map(_format_range, runs))


def _format_range(episodes: range) -> str:
    if len(episodes) == 1:
        return str(episodes[0])
    return f"{episodes[0]}-{episodes[-1]}"


def as_names(names: str | Iterable[str] | None) -> list[str]:
    """Normalise camera or column names, given as a list or as a comma-separated string."""
    if names is None:
        return []
    if isinstance(names, str):
        names = names.split(",")
    return [name.strip() for name in names if name.strip()]
