"""The `litloom cache` commands that bring a cache up to date, or replace it."""

from collections.abc import Mapping
from typing import Any

from ...lit_models.core.quoting import command_line
from ..episode_lists import format_episodes
from ..sources import Source
from .cache import Cache
from .records import EpisodeRecords


def _encoding_flags(settings: Mapping[str, Any]) -> list[Any]:
    words = []
    for key in ("mode", "height", "width", "precision"):
        words += [f"--{key}", settings[key]]
    if "layout" in settings:
        words += ["--layout", settings["layout"]]
    return words


def latents_command(records: EpisodeRecords, source: Source | None, episodes: set[int]) -> str:
    """Return the command that encodes these episodes with the cache's own settings. None is the built-in data."""
    cache = records.cache
    settings = cache.settings()
    words = ["litloom", "cache", "--what", "latents", "--out", cache.root]
    if source is not None:
        words += ["--dataset-root", settings["dataset_root"], "--views", ",".join(settings["views"])]
    if settings.get("action_keys"):
        words += ["--action-key", ",".join(settings["action_keys"])]
    if settings.get("built_in") == "rooms":
        words.append("--rooms")
    words += _encoding_flags(settings)
    is_whole_source = source is not None and episodes == source.lengths.keys()
    if episodes and not is_whole_source:
        words += ["--episodes", format_episodes(episodes)]
    if any(records[episode].get("cut") for episode in cache.episodes()):
        words.append("--cut-to-shortest")
    return command_line(*words)


def text_command(cache: Cache) -> str:
    """Return the command that embeds the data set's tasks with the cache's own settings."""
    header = cache.header()
    words = ["litloom", "cache", "--what", "text", "--out", cache.root, "--dataset-root", header["dataset_root"]]
    limit = header.get("text", {}).get("max_text_tokens")
    if limit:
        words += ["--max-text-tokens", limit]
    return command_line(*words)


def new_cache_command(cache: Cache, source: Source) -> str:
    """Return the command that makes a new cache beside this one, of those of its cameras that the source still has."""
    settings = cache.settings()
    words = ["litloom", "cache", "--what", "latents", "--dataset-root", settings["dataset_root"]]
    words += ["--out", f"{cache.root}-new"]
    views = [view for view in settings["views"] if view in source.cameras]
    if views:
        words += ["--views", ",".join(views)]
    words += ["--vae", settings["vae"]["name"]]
    words += _encoding_flags(settings)
    return command_line(*words)
