"""Deciding what a job may add to a cache, and what is left for it to do."""

from collections.abc import Mapping
from typing import Any

from ..lit_models.core.errors import UserError
from .cache import Cache
from .episodes import EpisodeDataModule


def refuse_other_settings(cache: Cache, saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Refuse settings that would mix two kinds of values in one folder. An encoder counts by its fingerprint."""
    for key, value in given.items():
        old = saved.get(key, value)
        if isinstance(value, dict) and "fingerprint" in value:
            if old["fingerprint"] in (None, value["fingerprint"]):
                continue
            old, value = (f"{encoder['name']} (fingerprint {encoder['fingerprint']})" for encoder in (old, value))
        if old != value:
            raise UserError(
                f"{cache.root} was made with {key} {old}, and this run has {key} {value}. "
                "Use the cache's setting, or another --out."
            )


def is_current(cache: Cache, data: EpisodeDataModule, episode: int) -> bool:
    """Whether the cache holds this episode whole, made from what the source holds now."""
    record = cache.record(episode)
    try:
        return (
            bool(record)
            and list(cache.latents(episode).shape) == record["shape"]
            and (
                record["stamp"] == data.source.stamp(episode, data.views)
                or record["digest"] == data.source.digest(episode, data.views)
            )
        )
    except UserError:
        return False


def refuse_other_data_set(cache: Cache, header: Mapping[str, Any], data: EpisodeDataModule) -> None:
    """A data set may move. It counts as the same if one of the first cached episodes has the same content there."""
    root = None if data.path is None else str(data.path)
    finished = [episode for episode in cache.episodes()[:8] if cache.record(episode)]
    if header.get("dataset_root", root) == root or not finished:
        return
    if not any(episode in data.source.lengths and is_current(cache, data, episode) for episode in finished):
        raise UserError(
            f"{cache.root} was made from the data set {header['dataset_root'] or 'built in'}, and the episodes of "
            f"{root or 'the built-in one'} are others. Use that data set, or another --out."
        )


def plan_latents(cache: Cache, data: EpisodeDataModule, encoder: Mapping[str, Any]) -> list[int]:
    """Claim the folder for these settings, and return the episodes that are new, unfinished or changed."""
    settings, episodes = data.settings() | dict(encoder), data.episodes
    stride = encoder["vae"]["space_stride"]
    if data.height % stride or data.width % stride:
        raise UserError(
            f"This VAE takes a --height and --width that are multiples of {stride}, not {data.height}×{data.width}."
        )
    with cache.editing_header() as header:
        refuse_other_settings(cache, header.get("latents", {}), settings)
        refuse_other_data_set(cache, header, data)
        header |= {"dataset_root": None if data.path is None else str(data.path), "latents": settings}
    return [episode for episode in episodes if not is_current(cache, data, episode)]
