"""Reading the splits of a world model's checkpoint and of its VAE, as they apply to the episodes of one store."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...lit_models.core.errors import UserError
from ...lit_models.core.io.episode_history import Record
from ...lit_models.encoding.loading import recorded_vae_split
from ...lit_models.world.data.origin import DataMetadata
from ..encoding.cache import Cache
from ..encoding.records import EpisodeRecords
from ..episode_lists import chosen_episodes
from ..fingerprints import built_in_fingerprints, short_hash
from ..stored_split import Fingerprints, StoredSplit, derived_split, distinctive, is_numbered, is_same_data
from .opening import open_store
from .store import CachedLatents, LatentStore

SHORTEST_SPAN = 2
"""A clip needs a given latent and one to predict."""


def model_split(record: Record, store: LatentStore, own_run: bool, dataset: str | None = None) -> StoredSplit:
    """Return the split of a world model's run. `dataset` is the store's name in a run on several data sets."""
    if not is_numbered(record):
        return StoredSplit.from_record(record)
    origins = record["origin"].get("datasets")
    if not origins:
        origins = {None: record["origin"]}
    if dataset in origins:
        origins = {dataset: origins[dataset]}
    stored = derived_split(record["arguments"], {}, {}, SHORTEST_SPAN, 1)
    for origin in map(DataMetadata.from_dict, origins.values()):
        trained_on = origin.trained_on or []
        held_out = origin.held_out or []
        episodes = sorted({*trained_on, *held_out})
        fingerprints = _numbering_of(origin, store, episodes, own_run)
        if fingerprints is None:
            continue
        # Lengths matter only where an episode was divided, which happens when there are at most two.
        lengths = dict.fromkeys(episodes, SHORTEST_SPAN)
        if len(episodes) <= 2 and set(episodes) <= set(store.episodes):
            lengths = store.lengths(episodes)
        stride = store.origin.rows_per_latent
        stored |= derived_split(record["arguments"], lengths, fingerprints, SHORTEST_SPAN, stride)
    return stored


def by_fingerprints(record: Record | None, origin: DataMetadata, moved_to: str | None) -> Record | None:
    """Convert a record of version 0.1 or 0.2, which numbers its episodes, if the run's caches are in reach."""
    if record is None or not is_numbered(record):
        return record
    stored = derived_split(record["arguments"], {}, {}, SHORTEST_SPAN, 1)
    names: list[str | None] = [None]
    if origin.datasets:
        names = list(origin.datasets)
    try:
        for name in names:
            store = open_store(origin.of_dataset(name), moved_to)
            stored |= model_split(record, store, own_run=True, dataset=name)
    except UserError:
        return record
    return stored.to_record()


def vae_split(store: LatentStore, moved_to: str | Path | None) -> StoredSplit:
    """Return what the store's VAE has seen: when it made the cache, and since then if it is in reach."""
    stored = StoredSplit()
    if not isinstance(store, CachedLatents):
        return stored
    records = [store.cache.vae_split()]
    name = moved_to or _vae_entry(store.origin, "name")
    if name:
        current = recorded_vae_split(name)
        if current not in records:
            records.append(current)
    for record in records:
        if record is None:
            continue
        if is_numbered(record):
            stored |= _derived_vae_split(record["arguments"], store)
        else:
            stored |= StoredSplit.from_record(record)
    return stored


def renumbered(origin: DataMetadata, record: Record | None, store: LatentStore) -> DataMetadata:
    """Return a model's origin with its training and held-out episodes under this store's numbers."""
    if record is None:
        return origin
    stored = model_split(record, store, own_run=True, dataset=origin.dataset_name)
    found: dict[str | None, list[int]] = defaultdict(list)
    for episode, fingerprints in distinctive(store.fingerprints(store.episodes)).items():
        part = stored.part_of(fingerprints)
        if part == "train" and stored.cut_of(fingerprints) is not None:
            found["divided"].append(episode)
        else:
            found[part].append(episode)
    held_out = found["test"] + found["val"] + found["divided"]
    return replace(origin, held_out=held_out, trained_on=found["train"])


def _vae_entry(origin: DataMetadata, key: str) -> Any:
    if origin.vae is None:
        return None
    return origin.vae.get(key)


def _numbering_of(
    then: DataMetadata, store: LatentStore, episodes: Sequence[int], own_run: bool
) -> Fingerprints | None:
    """Return the fingerprints of the episodes that a run of version 0.1 or 0.2 knew by number, or None if unknown."""
    if then.views and then.dataset_root is None:
        return {episode: built_in_fingerprints(then.built_in == "rooms", episode) for episode in episodes}
    if then.cache and Path(then.cache).is_dir():
        cache = Cache(then.cache)
        cached_vae = cache.settings().get("vae", {})
        if cached_vae.get("fingerprint") == _vae_entry(then, "fingerprint"):
            return _completed(EpisodeRecords(cache).first_numbering(), episodes)
    if isinstance(store, CachedLatents) and is_same_data(then.dataset_root, store.origin.dataset_root, own_run):
        return _completed(store.records.first_numbering(), episodes)
    return None


def _derived_vae_split(arguments: Mapping[str, Any], store: CachedLatents) -> StoredSplit:
    """Return the split that a VAE of version 0.1 or 0.2 made of this cache's source, if it trained on that."""
    path = arguments["path"]
    root = store.origin.dataset_root
    if path is None and (arguments.get("image_path") or not store.origin.views):
        return StoredSplit()
    if not is_same_data(path, root, own_run=False):
        return StoredSplit()
    if path is None:
        lengths = dict.fromkeys(range(arguments["room_episodes"]), store.frames(store.episodes[0]))
    elif store.source is not None:
        lengths = store.source.lengths
    else:
        latents = store.lengths(store.episodes)
        lengths = {episode: count * store.origin.rows_per_latent for episode, count in latents.items()}
    chosen = chosen_episodes(arguments.get("episodes"))
    if chosen is not None:
        lengths = {episode: lengths.get(episode, 1) for episode in chosen}
    if path is None:
        rooms = bool(arguments.get("rooms"))
        fingerprints: Fingerprints = {episode: built_in_fingerprints(rooms, episode) for episode in lengths}
    else:
        fingerprints = _completed(store.records.first_numbering(), lengths)
    return derived_split(arguments, lengths, fingerprints, shortest=1, stride=1)


def _completed(numbering: Fingerprints, episodes: Iterable[int]) -> Fingerprints:
    """Give each episode that the cache lacks a fingerprint that matches nothing."""
    completed = {}
    for episode in episodes:
        fingerprints = numbering.get(episode)
        if not fingerprints:
            fingerprints = [short_hash(f"absent {episode}".encode())]
        completed[episode] = fingerprints
    return completed
