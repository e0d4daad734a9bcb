"""Moving cached episodes to the numbers that they now have in the source, so that they are not encoded again."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ...lit_models.core.errors import UserError
from ..sources import Source
from .records import EpisodeRecords


def renumber(
    records: EpisodeRecords, source: Source, views: Sequence[str], misplaced: Iterable[int], wanted: Iterable[int]
) -> set[int]:
    """Give each `wanted` episode the files of a `misplaced` one that has its content, and return those that got any."""
    by_digest = {records[n]["digest"]: n for n in misplaced if records[n] and not records[n].get("adopted")}
    moves: dict[int, int] = {}
    for episode in wanted:
        if not by_digest:
            break
        with suppress(UserError):  # The error is reported when the episode is encoded.
            if (old := by_digest.pop(source.digest(episode, views), None)) is not None:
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
        for path, target in reversed(list(zip(cache.files(old), cache.files(new), strict=True))):
            if _temporary(path).exists():
                _temporary(path).replace(target)
        records.forget(new)
    return set(moves.values())


def _temporary(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
