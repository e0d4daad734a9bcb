"""Finding out whether a cache still holds what its source does."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...lit_models.core.errors import UserError, fault_list
from ...lit_models.core.io.hub_names import is_hub_name
from ...lit_models.encoding.codec import PoolingCodec
from ..episode_lists import format_episodes
from ..sources import Source, open_source
from ..sources.choosing import require_views
from .advice import latents_command, new_cache_command, text_command
from .cache import SINGLE_FRAME_FOLDER, Cache, time_stride
from .records import EpisodeRecords
from .renumbering import new_numbers
from .text_cache import TextCache
from .versions import has_latent_settings, takes_all_episodes

LISTED_CHARACTERS = 80


@dataclass
class Differences:
    """How a source differs from the episodes that were cached from it.

    Attributes:
        changed: Episodes that read differently now, because they were edited or renumbered, or were once read wrongly.
        unreadable: Episodes that are now refused, with the reason for each.
        deleted: Episodes that the source no longer lists.
        fps: The source's frame rate, if it is not the cache's.
    """

    changed: list[int] = field(default_factory=list)
    unreadable: dict[int, str] = field(default_factory=dict)
    deleted: list[int] = field(default_factory=list)
    fps: float | None = None

    @property
    def misplaced(self) -> list[int]:
        """The episodes whose content is no longer under their number."""
        return [*self.changed, *self.unreadable, *self.deleted]


def compare(records: EpisodeRecords, source: Source, episodes: Sequence[int], views: Sequence[str]) -> Differences:
    """Compare these cached episodes with the source. One whose files are absent cannot be compared, and is kept."""
    found = Differences()
    records.read(episodes)
    cached_fps = records.cache.settings().get("fps")
    for episode in episodes:
        if episode not in source.lengths:
            found.deleted.append(episode)
        elif records[episode]:
            try:
                if not records.matches(source, episode, views):
                    found.changed.append(episode)
                elif cached_fps and not math.isclose(records[episode]["fps"], cached_fps, rel_tol=0.01):
                    found.fps = records[episode]["fps"]  # Asking a folder for its rate would open every video.
            except UserError as error:
                if source.is_downloaded(episode, views):
                    found.unreadable[episode] = str(error)
    records.save()
    return found


def reachable_source(settings: dict[str, Any]) -> Source | None:
    """Open the data set that a cache was made from. Return None if it is gone, or no longer has the cached cameras."""
    if settings["dataset_root"] is None:
        return None
    try:
        source = open_source(Path(settings["dataset_root"]), settings.get("action_keys"))
        require_views(source, settings.get("views", []))
    except UserError:
        return None
    return source


def require_same_columns(cache: Cache) -> None:
    """Refuse a cache whose data set is in reach, and no longer has the cameras or the action columns that it read."""
    settings = cache.settings()
    root = settings["dataset_root"]
    try:
        source = open_source(Path(root))
    except UserError:
        return
    faults = [f"{view} is no longer a camera." for view in settings.get("views", []) if view not in source.cameras]
    try:
        open_source(Path(root), settings.get("action_keys"))
    except UserError as error:
        faults.append(str(error))
    if not faults:
        return
    raise UserError(
        fault_list(f"The cache {cache.root} is out of date with {root}", faults)
        + "\n"
        + fault_list("Make a new one with", [new_cache_command(cache, source)])
    )


def lacking_lone_latents(cache: Cache, episodes: Collection[int]) -> list[int]:
    """Return the episodes of a `clip` cache that have no single-frame latents, if the cache's VAE can add them."""
    settings = cache.settings()
    if time_stride(settings) == 1:
        return []
    vae = settings["vae"].get("name")
    if not vae:
        return []
    is_in_reach = vae == PoolingCodec.name or is_hub_name(vae) or Path(vae).exists()
    if not is_in_reach:
        return []
    return sorted(set(episodes) - set(cache.episodes(SINGLE_FRAME_FOLDER)))


def require_current(records: EpisodeRecords, source: Source | None, chosen: Collection[int] | None) -> None:
    """Refuse a cache that differs from its `reachable_source`. `chosen` limits the comparison to some episodes."""
    cache = records.cache
    settings = cache.settings()
    if not has_latent_settings(cache.header()):
        return
    if source is None and settings["dataset_root"] is not None:
        require_same_columns(cache)
        return
    cached = set(cache.episodes())
    requested = set(cache.requested_episodes())
    if chosen is not None:
        cached.intersection_update(chosen)
        requested.intersection_update(chosen)

    commands = []
    faults = _latent_faults(records, source, sorted(cached), unfinished=requested - cached, takes_all=chosen is None)
    if faults:
        commands.append(latents_command(records, source, _episodes_now(records, source)))
    text = TextCache(cache)
    if source is not None and text.path.exists():
        text_fault = text.staleness(source.tasks())
        if text_fault:
            faults.append(text_fault)
            commands.append(text_command(cache))
    if faults:
        heading = f"The cache {cache.root} is out of date with {settings['dataset_root'] or 'the built-in data'}"
        raise UserError(fault_list(heading, faults) + "\n" + fault_list("To bring it up to date, run", commands))


def _latent_faults(
    records: EpisodeRecords, source: Source | None, cached: list[int], unfinished: set[int], takes_all: bool
) -> list[str]:
    """Describe what `litloom cache --what latents` would mend. A `source` of None is the built-in data."""
    cache = records.cache
    settings = cache.settings()
    kinds: dict[str, Collection[int]] = {"have no single-frame latents": lacking_lone_latents(cache, cached)}
    faults = []
    if source is not None:
        views = settings["views"]
        found = compare(records, source, cached, views)
        kinds["have changed, or were read wrongly by an earlier version"] = found.changed
        kinds["can no longer be read, and are left out below"] = found.unreadable
        kinds["were deleted"] = found.deleted
        listed = [episode for episode in unfinished if episode in source.lengths]
        unfinished = {episode for episode in listed if source.is_downloaded(episode, views)}
        if takes_all and takes_all_episodes(cache.header()):
            unknown = source.lengths.keys() - set(cached) - unfinished
            kinds["are new"] = [episode for episode in unknown if source.is_downloaded(episode, views)]
        if found.unreadable:
            first = min(found.unreadable)
            faults.append(f"Episode {first}: {found.unreadable[first]}")
        if found.fps is not None:
            faults.append(f"It has {settings['fps']:.4g} frames a second, and the data set has {found.fps:.4g}.")
    kinds["were asked for, but are not cached"] = unfinished
    for kind, episodes in kinds.items():
        if episodes:
            faults.append(f"{len(episodes)} episode(s) {kind} ({format_episodes(episodes)[:LISTED_CHARACTERS]}).")
    return faults


def _episodes_now(records: EpisodeRecords, source: Source | None) -> set[int]:
    """Return the readable episodes that the cache is meant to hold, under the numbers that they have now."""
    cache = records.cache
    if source is None:
        return set(cache.requested_episodes())
    views = cache.settings()["views"]
    found = compare(records, source, cache.episodes(), views)
    episodes = set(source.lengths)
    if not takes_all_episodes(cache.header()):
        unmoved = set(cache.episodes()) - set(found.misplaced)
        numbers = new_numbers(records, source, views, found.misplaced, episodes - unmoved)
        is_renumbered = any(old != new for old, new in numbers.items())
        if is_renumbered:
            episodes &= unmoved | set(numbers.values())
        else:
            episodes &= set(cache.requested_episodes())
    readable = episodes - found.unreadable.keys()
    return {episode for episode in readable if source.is_downloaded(episode, views)}
