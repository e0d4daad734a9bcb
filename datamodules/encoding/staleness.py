"""Finding out whether a cache still holds what its source does, and the command that brings it up to date."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from ...lit_models.core.errors import UserError, fault_list
from ...lit_models.core.io.pretrained import is_hub_name
from ...lit_models.core.quoting import command_line
from ...lit_models.encoding.codec import PoolingCodec
from ..episode_lists import format_episodes
from ..sources import Source, open_source
from .cache import SINGLE_FRAME_FOLDER, Cache, time_stride
from .records import EpisodeRecords
from .renumbering import new_numbers
from .text_cache import TextCache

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
        source.require_views(settings.get("views", []))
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
    words = ["litloom", "cache", "--what", "latents", "--dataset-root", root, "--out", f"{cache.root}-new"]
    if views := [view for view in settings["views"] if view in source.cameras]:
        words += ["--views", ",".join(views)]
    words += ["--vae", settings["vae"]["name"]]
    for key in ("mode", "height", "width", "precision"):
        words += [f"--{key}", settings[key]]
    heading = f"The cache {cache.root} is out of date with {root}"
    raise UserError(fault_list(heading, faults) + "\n" + fault_list("Make a new one with", [command_line(*words)]))


def lacking_lone_latents(cache: Cache, episodes: Collection[int]) -> list[int]:
    """Return the episodes of a `clip` cache that have no single-frame latents, if the cache's VAE can add them."""
    settings = cache.settings()
    if time_stride(settings) == 1:
        return []
    vae = settings["vae"].get("name") or ""
    if not (vae == PoolingCodec.name or is_hub_name(vae) or (vae and Path(vae).exists())):
        return []
    return sorted(set(episodes) - set(cache.episodes(SINGLE_FRAME_FOLDER)))


def require_current(records: EpisodeRecords, source: Source | None, chosen: Collection[int] | None) -> None:
    """Refuse a cache that differs from its `reachable_source`. `chosen` limits the comparison to some episodes."""
    cache = records.cache
    settings = cache.settings()
    if "latents" not in cache.header():
        return
    if source is None and settings["dataset_root"] is not None:
        require_same_columns(cache)
        return
    wanted = None if chosen is None else set(chosen)
    cached = [episode for episode in cache.episodes() if wanted is None or episode in wanted]
    requested = {episode for episode in cache.requested_episodes() if wanted is None or episode in wanted}
    faults = _latent_faults(records, source, cached, requested - set(cached), wanted is None)
    commands = [latents_command(cache, records, source)] if faults else []
    text = TextCache(cache)
    if source is not None and text.path.exists() and (fault := text.staleness(source.tasks())):
        faults.append(fault)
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
        unfinished = {n for n in unfinished if n in source.lengths and source.is_downloaded(n, views)}
        if takes_all and cache.header().get("all_episodes"):
            unknown = source.lengths.keys() - set(cached) - unfinished
            kinds["are new"] = [episode for episode in unknown if source.is_downloaded(episode, views)]
        for episode, reason in islice(found.unreadable.items(), 1):
            faults.append(f"Episode {episode}: {reason}")
        if found.fps is not None:
            faults.append(f"It has {settings['fps']:.4g} frames a second, and the data set has {found.fps:.4g}.")
    kinds["were asked for, but are not cached"] = unfinished
    for kind, episodes in kinds.items():
        if episodes:
            faults.append(f"{len(episodes)} episode(s) {kind} ({format_episodes(episodes)[:LISTED_CHARACTERS]}).")
    return faults


def latents_command(cache: Cache, records: EpisodeRecords, source: Source | None) -> str:
    """Return the command that encodes the cache's episodes with its own settings."""
    settings = cache.settings()
    episodes = set(cache.requested_episodes())
    words = ["litloom", "cache", "--what", "latents", "--out", cache.root]
    if source is not None:
        words += ["--dataset-root", settings["dataset_root"], "--views", ",".join(settings["views"])]
        episodes = _episodes_now(records, source)
    if settings.get("action_keys"):
        words += ["--action-key", ",".join(settings["action_keys"])]
    if settings.get("built_in") == "rooms":
        words.append("--rooms")
    for key in ("mode", "height", "width", "precision"):
        words += [f"--{key}", settings[key]]
    if episodes and (source is None or episodes != source.lengths.keys()):
        words += ["--episodes", format_episodes(episodes)]
    if any(records[episode].get("cut") for episode in cache.episodes()):
        words.append("--cut-to-shortest")
    return command_line(*words)


def _episodes_now(records: EpisodeRecords, source: Source) -> set[int]:
    """Return the readable episodes that the cache is meant to hold, under the numbers that they have now."""
    cache = records.cache
    views = cache.settings()["views"]
    found = compare(records, source, cache.episodes(), views)
    episodes = set(source.lengths)
    if not cache.header().get("all_episodes"):
        unmoved = set(cache.episodes()) - set(found.misplaced)
        numbers = new_numbers(records, source, views, found.misplaced, episodes - unmoved)
        is_renumbered = any(old != new for old, new in numbers.items())
        episodes &= unmoved | set(numbers.values()) if is_renumbered else set(cache.requested_episodes())
    return {n for n in episodes - found.unreadable.keys() if source.is_downloaded(n, views)}


def text_command(cache: Cache) -> str:
    """Return the command that embeds the data set's tasks with the cache's own settings."""
    header = cache.header()
    words = ["litloom", "cache", "--what", "text", "--out", cache.root, "--dataset-root", header["dataset_root"]]
    if limit := header.get("text", {}).get("max_text_tokens"):
        words += ["--max-text-tokens", limit]
    return command_line(*words)
