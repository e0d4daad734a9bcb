"""Moving cached episodes to the numbers that they now have in the source, so that they are not encoded again."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ...lit_models.core.errors import UserError
from ..fingerprints import DIGITS
from ..sources import Source
from ..sources.hashing import episode_digest, episode_fingerprints
from ..stored_split import distinctive
from .records import EpisodeRecords
from .versions import is_encoded_by_litloom


def new_numbers(
    records: EpisodeRecords, source: Source, views: Sequence[str], misplaced: Iterable[int], candidates: Iterable[int]
) -> dict[int, int]:
    """Return which of the source's `candidates` each `misplaced` episode has become, even if it was encoded again."""
    finished = [episode for episode in misplaced if records[episode]]
    cached = distinctive(records.fingerprints(finished))
    if not cached:
        return {}
    old_numbers: dict[str, int] = {}
    for episode, fingerprints in cached.items():
        old_numbers.update(dict.fromkeys(fingerprints, episode))
    numbers: dict[int, int] = {}
    for episode in candidates:
        with suppress(UserError):
            digest = episode_digest(source, episode, views)
            for fingerprint in (digest[:DIGITS], *episode_fingerprints(source, episode, views)):
                if fingerprint in old_numbers:
                    numbers.setdefault(old_numbers[fingerprint], episode)
    return numbers


def renumber(
    records: EpisodeRecords, source: Source, views: Sequence[str], misplaced: Iterable[int], wanted: Iterable[int]
) -> set[int]:
    """Give each `wanted` episode the files of a `misplaced` one that has its content, and return those that got any."""
    by_digest = {}
    for episode in misplaced:
        if is_encoded_by_litloom(records[episode]):
            by_digest[records[episode]["digest"]] = episode
    moves: dict[int, int] = {}
    for episode in wanted:
        if not by_digest:
            break
        with suppress(UserError):  # The error is reported when the episode is encoded.
            old = by_digest.pop(episode_digest(source, episode, views), None)
            if old is not None:
                moves[old] = episode

    # The controls mark an episode as finished, so they leave first and arrive last. If the job is killed in between,
    # the next one removes the temporary files and encodes those episodes.
    cache = records.cache
    for old in moves:
        for path in cache.files(old):
            if path.exists():
                path.replace(_temporary(path))
        records.forget(old)
    for old, new in moves.items():
        cache.remove(new)
        renames = list(zip(cache.files(old), cache.files(new), strict=True))
        for path, target in reversed(renames):
            if _temporary(path).exists():
                _temporary(path).replace(target)
        records.forget(new)
    return set(moves.values())


def _temporary(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
