"""The records that tie a cache's episodes to their source: stamps, digests and fingerprints."""

import copy
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ...lit_models.core.errors import UserError
from ...lit_models.core.io.checkpoint import write_json
from ..fingerprints import DIGITS, built_in_fingerprints, control_fingerprints, file_sample, short_hash
from ..formats.text_files import read_object
from ..formats.video_files import thread_map
from ..sources import Source
from ..sources.hashing import episode_digest, episode_fingerprints
from .cache import Cache
from .versions import READER_VERSION, has_fingerprints, is_adopted, is_encoded_by_litloom, is_of_this_reader

CHECKED_FILE = ".checked.json"
"""The new stamps of episodes whose files were touched or copied, and whose content was then found to be the same."""
NUMBERING_FILE = "first_numbering.json"
"""The fingerprints of a cache of version 0.1 or 0.2 before it changed. Its checkpoints know episodes only by number."""
LATENT_SAMPLE_BYTES = 8192
GROUP = 256


def episode_record(
    source: Source, episode: int, views: Sequence[str], controls: dict[str, np.ndarray]
) -> dict[str, Any]:
    """Return the record that a cache stores for an episode. With no `views`, it covers only the controls."""
    record = {
        "reader": READER_VERSION,
        "fps": source.fps,
        "stamp": source.stamp(episode, views),
        "digest": episode_digest(source, episode, views, controls),
        "fingerprints": episode_fingerprints(source, episode, views, controls),
    }
    rows_cut = source.rows_cut(episode)
    if rows_cut:
        record["cut"] = rows_cut
    scene = source.scene(episode)
    if scene:
        record["scene"] = scene
    return record


def _cut_copy(source: Source, episode: int, views: Sequence[str]) -> Source:
    """Return a source of this one episode, cut to its shortest camera. `source` keeps its own length."""
    cut_source = copy.copy(source)
    cut_source.lengths = {episode: source.lengths[episode]}
    cut_source.cut_to_shortest(episode, views)
    return cut_source


class EpisodeRecords:
    """Reads each episode's record once, and compares it with the source.

    Comparing by content reads the episode's files. Its result is saved with the files' new stamp, so that it is done
    once after a data set was copied, and not at every start.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._records: dict[int, dict[str, Any]] = {}
        self._checked: dict[str, dict[str, Any]] = {}
        self._has_news = False
        with suppress(OSError, ValueError):  # Without the file, the episodes are only compared again.
            self._checked = json.loads((cache.root / CHECKED_FILE).read_bytes())

    def __getitem__(self, episode: int) -> dict[str, Any]:
        """Return the episode's record, or {} if it is unfinished or came from another tool."""
        if episode not in self._records:
            record = self.cache.record(episode)
            checked = self._checked.get(str(episode), {})
            if record and checked.get("digest") == record["digest"]:
                record |= checked
            self._records[episode] = record
        return self._records[episode]

    def read(self, episodes: Sequence[int]) -> None:
        """Read many records in threads, since on a network disk the time is mostly latency."""
        groups = [episodes[start : start + GROUP] for start in range(0, len(episodes), GROUP)]
        list(thread_map(self._read_group, groups))

    def _read_group(self, episodes: Sequence[int]) -> list[dict[str, Any]]:
        return [self[episode] for episode in episodes]

    def forget(self, episode: int) -> None:
        """Read the record anew at its next use, since its file has changed."""
        self._records.pop(episode, None)

    def matches(self, source: Source, episode: int, views: Sequence[str]) -> bool:
        """Return whether the source's episode is the one that was cached. Raise `UserError` if it cannot be read."""
        record = self[episode]
        if is_adopted(record):
            views = []
        if record.get("cut"):
            source = _cut_copy(source, episode, views)
        if is_of_this_reader(record) and record["stamp"] == source.stamp(episode, views):
            return True
        if record["digest"] != episode_digest(source, episode, views):
            return False
        renewed = episode_record(source, episode, views, source.controls(episode))
        record.update(renewed)
        self._checked[str(episode)] = renewed
        self._has_news = True
        return True

    def cut_as_cached(self, source: Source, episode: int, views: Sequence[str]) -> None:
        """Cut the source's episode to its shortest camera if it was cached so, to read the frames that were encoded."""
        record = self[episode]
        if record.get("cut") and not is_adopted(record):
            source.cut_to_shortest(episode, views)

    def save(self) -> None:
        """Save what `matches` has found out, unless the cache is read-only."""
        if self._has_news:
            with suppress(OSError):
                write_json(self.cache.root / CHECKED_FILE, self._checked)
        self._has_news = False

    def fingerprints(self, episodes: Sequence[int]) -> dict[int, list[str]]:
        """Return each episode's fingerprints. Where those of its frames are unknown, its latents stand in."""
        settings = self.cache.settings()
        if "views" in settings and settings["dataset_root"] is None:
            rooms = settings.get("built_in") == "rooms"
            return {episode: built_in_fingerprints(rooms, episode) for episode in episodes}
        self.read(episodes)
        return {episode: self._fingerprints_of(episode) for episode in episodes}

    def _fingerprints_of(self, episode: int) -> list[str]:
        record = self[episode]
        of_source = record.get("fingerprints", [])
        if is_encoded_by_litloom(record):
            return [*of_source, record["digest"][:DIGITS]]
        sample = file_sample(self.cache.latents_path(episode), LATENT_SAMPLE_BYTES)
        return [short_hash(sample), *of_source]

    def keep_first_numbering(self) -> None:
        """Save which episode has which number, before the first change to a cache of version 0.1 or 0.2."""
        path = self.cache.root / NUMBERING_FILE
        episodes = self.cache.episodes()
        if path.exists():
            return
        stored = (self.cache.record(episode) for episode in episodes)
        if all(has_fingerprints(record) for record in stored if record):
            return
        fingerprints = self.fingerprints(episodes)
        for episode in episodes:
            with suppress(UserError):
                fingerprints[episode] += control_fingerprints(self.cache.controls(episode))
        write_json(path, fingerprints)

    def first_numbering(self) -> Mapping[int, Sequence[str]]:
        """Return the episodes' fingerprints under the numbers that they had for version 0.1 or 0.2."""
        path = self.cache.root / NUMBERING_FILE
        if not path.exists():
            return self.fingerprints(self.cache.episodes())
        return {int(episode): own for episode, own in read_object(path).items()}
