"""Planning a cache job: checking its settings against the cache, and finding what still needs encoding."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...lit_models.core.errors import UserError, fault_list, warn
from ...lit_models.core.pretrained import file_stamp
from ...lit_models.encoding.composite import composed_pieces
from ..episode_lists import format_episodes
from .cache import SINGLE_FRAME_FOLDER, Cache, denormalize_intrinsics
from .module import EpisodeDataModule
from .text_cache import TextCache

ENCODERS = ("vae", "text_encoder", "tokenizer")
SAME_VAE_TOLERANCE = 0.1
"""The largest relative error at which an unverified cache is accepted as this VAE's.

bf16 and resizing cause a few %.
"""


def _check_and_record_settings(
    cache: Cache, header: dict[str, Any], section: str, given: Mapping[str, Any], unverified: bool
) -> None:
    """Record the settings in the header, and refuse any that differ from the cache's.

    Encoders are compared by fingerprint.
    """
    saved, settings = header.get(section, {}), dict(given)
    for key, value in given.items():
        old = saved.get(key, value)
        if key in ENCODERS:
            settings[key] = value | {"stamp": file_stamp(value["name"]) if value["name"] else None}
            if unverified or old["fingerprint"] is None:
                settings[key] |= {"fingerprint": None, "status": "unverified"}
            if old["fingerprint"] in (None, value["fingerprint"]):
                continue
            old, value = (f"{encoder['name']} (fingerprint {encoder['fingerprint']})" for encoder in (old, value))
        if old != value:
            raise UserError(
                f"{cache.root} was made with {key} {old}, and this run has {key} {value}. "
                "Use the cache's setting, or another --out."
            )
    header[section] = settings


def _drop_unused_settings(cache: Cache, header: dict[str, Any]) -> None:
    """Forget the settings of a job that failed or was killed before it wrote anything."""
    if cache.join():
        no_latents, no_text = not cache.episodes(), not TextCache(cache).path.exists()
        for key in (
            ["latents", "episodes"] * no_latents + ["text"] * no_text + ["dataset_root"] * (no_latents and no_text)
        ):
            header.pop(key, None)


def _record_data_set(cache: Cache, header: dict[str, Any], data: EpisodeDataModule) -> None:
    """Record the data set's path. A new path is accepted if one of the first cached episodes is unchanged there."""
    root, text = None if data.path is None else str(data.path), TextCache(cache)
    if header.get("dataset_root", root) != root:
        finished = [episode for episode in cache.episodes()[:8] if cache.record(episode)]
        if finished:
            views = header["latents"]["views"]
            known = set(views) <= set(data.source.cameras)
            same = known and any(e in data.source.lengths and is_current(cache, data, e, views) for e in finished)
        else:
            same = not text.path.exists() or text_is_current(cache, data)
        if not same:
            raise UserError(
                f"{cache.root} was made from the data set {header['dataset_root'] or 'built in'}, and "
                f"{root or 'the built-in one'} is another. Use that data set, or another --out."
            )
    header["dataset_root"] = root


def is_current(cache: Cache, data: EpisodeDataModule, episode: int, views: list[str]) -> bool:
    """Return whether the episode is completely cached and its source has not changed since."""
    record = cache.record(episode)
    try:
        whole = bool(record) and list(cache.latents(episode).shape) == record["shape"]
        return whole and data.source.matches(record, episode, views)
    except UserError:
        return False


def lacks_lone_latents(cache: Cache, data: EpisodeDataModule, episode: int) -> bool:
    if data.time_stride == 1:
        return False
    try:
        record = cache.record(episode)
        return "lone_crc32" not in record or list(cache.latents(episode, SINGLE_FRAME_FOLDER).shape) != record["shape"]
    except UserError:
        return True


def plan_latents(
    cache: Cache, data: EpisodeDataModule, encoder: Mapping[str, Any], encode: Callable[[Tensor], Tensor] | None
) -> list[int]:
    """Claim the folder for these settings, and return the episodes that are new, unfinished or changed.

    Args:
        cache: The cache to add to.
        data: The data module with this job's episodes.
        encoder: The result of `LatentEncoder.settings()`.
        encode: Encodes single frames. It is used to check that the VAE reproduces an unverified cache's latents.
    """
    settings, episodes, stride = data.settings() | dict(encoder), data.episodes, encoder["vae"]["space_stride"]
    if data.height % stride or data.width % stride:
        raise UserError(
            f"This VAE takes a --height and --width that are multiples of {stride}, not {data.height}×{data.width}."
        )
    with cache.editing_header() as header:
        _drop_unused_settings(cache, header)
        if not cache.episodes():
            header.setdefault("latents", {})
        existing = "latents" not in header
        _check_and_record_settings(cache, header, "latents", settings, unverified=existing)
        _record_data_set(cache, header, data)
        header["episodes"] = format_episodes({*_still_wanted(cache, data), *data.requested})
        if header["latents"]["vae"]["fingerprint"] is None:
            _import_third_party_latents(cache, data, stride, encode)
    cache.remove_leftovers()
    return [e for e in episodes if not is_current(cache, data, e, data.views) or lacks_lone_latents(cache, data, e)]


def _still_wanted(cache: Cache, data: EpisodeDataModule) -> list[int]:
    """Return the episodes that earlier jobs requested, except uncached ones whose source files are missing."""
    source, cached = data.source, set(cache.episodes())
    if gone := cached - source.lengths.keys():
        warn(f"{cache.root} holds episodes that the data set no longer lists ({format_episodes(gone)[:80]}).")
    earlier = [episode for episode in cache.requested_episodes() if episode in source.lengths]
    return [episode for episode in earlier if episode in cached or all(source.has(episode, v) for v in data.views)]


def _import_third_party_latents(
    cache: Cache, data: EpisodeDataModule, stride: int, encode: Callable[[Tensor], Tensor] | None
) -> None:
    """Add controls to the latents of a third-party cache, without changing the latents."""
    source, present = data.source, [episode for episode in cache.episodes() if episode in data.source.lengths]
    foreign = {episode for episode in present if (record := cache.record(episode)).get("adopted", not record)}
    faults = []
    for episode in present:
        count, _, rows, columns = cache.latents(episode).shape
        for name, given, found in (("height", data.height, rows * stride), ("width", data.width, columns * stride)):
            if given != found:
                raise UserError(f"{cache.root} holds latents of {name} {found}, and this run has {name} {given}.")
        if episode in foreign and count != data.latent_count(episode):
            faults.append(
                f"episode {episode}: {count} latents, where mode {data.mode} gives {data.latent_count(episode)}"
            )
    if faults:
        raise UserError(
            fault_list(f"{cache.root} does not fit the data set. Delete these to encode them again", faults)
        )
    settled = (episode in foreign or is_current(cache, data, episode, data.views) for episode in data.episodes)
    lacking = (lacks_lone_latents(cache, data, episode) for episode in data.episodes)
    if encode is not None and present and (not all(settled) or any(lacking)):
        _try_vae(cache, data, min(foreign or present), encode)
    adopted = [e for e in sorted(foreign & set(data.episodes)) if not is_current(cache, data, e, [])]
    for episode in adopted:
        latents, controls = cache.latents(episode), data.controls(episode)
        record = {"stamp": source.stamp(episode, []), "digest": source.digest(episode, [], controls), "adopted": True}
        record |= {"shape": latents.shape, "crc32": zlib.crc32(np.ascontiguousarray(latents).data)}
        cache.write_controls(episode, denormalize_intrinsics(controls, data.height, data.width), record)
    if adopted:
        warn(f"Added controls to {len(adopted)} episode(s) of an existing cache. Its VAE is recorded as unverified.")


def _try_vae(cache: Cache, data: EpisodeDataModule, episode: int, encode: Callable[[Tensor], Tensor]) -> None:
    readers = [data.source.frames(episode, view, 0, 1) for view in data.views]
    with torch.no_grad():
        ours = encode(next(composed_pieces(readers, [1], data.height, data.width)))[0].float().cpu().numpy()
    theirs = cache.latents(episode)[0].astype(np.float32)
    if ours.shape != theirs.shape or np.linalg.norm(ours - theirs) > SAME_VAE_TOLERANCE * np.linalg.norm(theirs):
        raise UserError(
            f"This vae and these views do not reproduce the first frame of episode {episode} in {cache.root}, so new "
            "episodes would not match the old. Use the ones that made it, or another --out."
        )


def text_is_current(cache: Cache, data: EpisodeDataModule) -> bool:
    text, tasks = TextCache(cache), data.source.tasks()
    try:
        return text.path.exists() and text.matches_tasks(tasks)
    except UserError:
        return False


def plan_text(cache: Cache, data: EpisodeDataModule, encoder: Mapping[str, Any]) -> bool:
    """Claim the folder for these settings, and return whether the tasks need embedding."""
    text = TextCache(cache)
    if not data.source.tasks():
        raise UserError(f"{data.path or 'The built-in room'} lists no tasks, so there is no text to cache.")
    with cache.editing_header() as header:
        _drop_unused_settings(cache, header)
        found = text.describe() if text.path.exists() and "text" not in header else None
        existing = found is not None and "digest" not in found
        if found is not None and existing and found["length"] != encoder["max_text_tokens"]:
            raise UserError(f"{text.path} was made with max_text_tokens {found['length']}. Use that, or another --out.")
        _check_and_record_settings(cache, header, "text", encoder, unverified=existing)
        _record_data_set(cache, header, data)
        current = text_is_current(cache, data)
        if not current and header["text"]["text_encoder"]["fingerprint"] is None:
            if text.path.exists():
                raise UserError(
                    f"{text.path} came from another tool and lists other tasks. Delete it to embed them anew."
                )
            del header["text"]
            _check_and_record_settings(cache, header, "text", encoder, unverified=False)
    cache.remove_leftovers()
    return not current
