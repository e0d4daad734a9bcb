"""Planning a cache job: checking its settings against the cache, and finding what still needs encoding."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...lit_models.core.errors import UserError, fault_list, warn
from ...lit_models.core.io.pretrained import file_stamp
from ...lit_models.encoding.composite import composed_pieces
from ..episode_lists import format_episodes
from .cache import SINGLE_FRAME_FOLDER, Cache, denormalize_intrinsics
from .module import EpisodeDataModule
from .records import EpisodeRecords
from .renumbering import new_numbers, renumber
from .staleness import compare
from .text_cache import TextCache

ENCODERS = ("vae", "text_encoder", "tokenizer")
COMPARED_EPISODES = 8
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
    saved = header.get(section, {})
    settings = dict(given)
    for key, value in given.items():
        old = saved.get(key, value)
        if key in ENCODERS:
            settings[key] = value | {"stamp": file_stamp(value["name"]) if value["name"] else None}
            if unverified or old["fingerprint"] is None:
                settings[key] |= {"fingerprint": None, "status": "unverified"}
            if old["fingerprint"] in (None, value["fingerprint"]):
                continue
            old, value = (f"{encoder['name']} (fingerprint {encoder['fingerprint']})" for encoder in (old, value))
        # These follow the source: its frame rate, and action columns where none were found before.
        follows_source = key == "fps" or (key == "action_keys" and not old)
        if old != value and not follows_source:
            raise UserError(
                f"{cache.root} was made with {key} {old}, and this run has {key} {value}. "
                "Use the cache's setting, or another --out."
            )
    header[section] = settings


def _drop_unused_settings(cache: Cache, header: dict[str, Any]) -> None:
    """Forget the settings of a job that failed or was killed before it wrote anything."""
    if cache.join():
        no_latents = not cache.episodes()
        no_text = not TextCache(cache).path.exists()
        if no_latents:
            for key in ("latents", "episodes", "all_episodes"):
                header.pop(key, None)
            cache.remove_vae_split()
        if no_text:
            header.pop("text", None)
        if no_latents and no_text:
            header.pop("dataset_root", None)


def _record_data_set(records: EpisodeRecords, header: dict[str, Any], data: EpisodeDataModule) -> None:
    """Record the data set's path. A new path is accepted if it holds some of what was cached."""
    root = None if data.path is None else str(data.path)
    if header.get("dataset_root", root) != root and not _is_same_data_set(records, header, data):
        raise UserError(
            f"{records.cache.root} was made from the data set {header['dataset_root'] or 'built in'}, and "
            f"{root or 'the built-in one'} is another. Use that data set, or another --out."
        )
    header["dataset_root"] = root


def _require_same_built_in(cache: Cache, header: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """The room and the rooms have no path that tells them apart."""
    saved = header.get("latents", {})
    is_built_in = "views" in saved and header.get("dataset_root") is None
    if is_built_in and saved.get("built_in") != settings.get("built_in"):
        how = "with" if saved.get("built_in") else "without"
        raise UserError(f"{cache.root} was made from the built-in data {how} --rooms. Use that, or another --out.")


def _is_same_data_set(records: EpisodeRecords, header: Mapping[str, Any], data: EpisodeDataModule) -> bool:
    """Return whether one of the first episodes of the data is in the cache, under any number."""
    cache = records.cache
    source = data.source
    finished = [episode for episode in cache.episodes() if records[episode]]
    if not finished:
        return not TextCache(cache).path.exists() or text_is_current(cache, data)
    views = [] if records[finished[0]].get("adopted") else header["latents"]["views"]
    if not set(views) <= set(source.cameras):
        return False
    digests = {records[episode]["digest"] for episode in finished}
    footage = {one for own in records.fingerprints(finished).values() for one in own[:1]}
    same_numbers = [episode for episode in finished if episode in source.lengths][:COMPARED_EPISODES]
    for episode in same_numbers:
        with suppress(UserError):
            if records.matches(source, episode, views) or source.digest(episode, views) in digests:
                return True
            if views and source.fingerprints(episode, views, controls={})[0] in footage:  # Only its actions differ.
                return True
    return False


def is_current(records: EpisodeRecords, data: EpisodeDataModule, episode: int, views: list[str]) -> bool:
    """Return whether the episode is completely cached and its source has not changed since."""
    record = records[episode]
    try:
        whole = bool(record) and list(records.cache.shape(episode)) == record["shape"]
        return whole and records.matches(data.source, episode, views)
    except UserError:
        return False


def lacks_lone_latents(records: EpisodeRecords, data: EpisodeDataModule, episode: int) -> bool:
    if data.time_stride == 1:
        return False
    try:
        record = records[episode]
        if "lone_crc32" not in record:
            return True
        return list(records.cache.latents(episode, SINGLE_FRAME_FOLDER).shape) != record["shape"]
    except UserError:
        return True


def plan_latents(
    cache: Cache, data: EpisodeDataModule, encoder: Mapping[str, Any], encode: Callable[[Tensor], Tensor] | None
) -> list[int]:
    """Claim the folder for these settings, and return the episodes that are new, unfinished or changed.

    Episodes that were deleted from the source leave the cache, and those that were renumbered move.

    Args:
        cache: The cache to add to.
        data: The data module with this job's episodes.
        encoder: The result of `LatentEncoder.settings()`.
        encode: Encodes single frames, to check that the VAE reproduces an unverified cache's latents.
    """
    settings = data.settings() | dict(encoder)
    episodes = data.episodes
    stride = encoder["vae"]["space_stride"]
    if data.height % stride or data.width % stride:
        raise UserError(
            f"This VAE takes a --height and --width that are multiples of {stride}, not {data.height}×{data.width}."
        )
    with cache.editing_header() as header:
        records = EpisodeRecords(cache)
        _drop_unused_settings(cache, header)
        if not cache.episodes():
            header.setdefault("latents", {})
        existing = "latents" not in header
        _require_same_built_in(cache, header, settings)
        _check_and_record_settings(cache, header, "latents", settings, unverified=existing)
        _record_data_set(records, header, data)
        if header["latents"]["vae"]["fingerprint"] is None:
            _import_third_party_latents(records, data, stride, encode)
        outdated, removed = _follow_source(records, data)
        header["episodes"] = format_episodes(set(_still_wanted(cache, data)) - removed | set(data.requested))
        header["all_episodes"] = data.takes_all and data.path is not None
    cache.remove_leftovers()
    pending = [
        n for n in episodes if not is_current(records, data, n, data.views) or lacks_lone_latents(records, data, n)
    ]
    records.save()
    return pending + [episode for episode in outdated if episode % data.num_shards == data.shard]


def _follow_source(records: EpisodeRecords, data: EpisodeDataModule) -> tuple[list[int], set[int]]:
    """Remove and move cached episodes as the source has.

    Return the changed ones that this job did not ask for, and those that were removed.
    """
    cache = records.cache
    requested = set(data.requested)
    if data.path is None:  # The built-in data has every episode, and never changes.
        return [], set()
    cached = cache.episodes()
    found = compare(records, data.source, cached, data.views)
    if not found.misplaced:
        return [], set()
    records.keep_first_numbering()
    wanted = [*found.changed, *(requested - set(cached))]
    unasked = set(found.changed) - requested
    # An episode that was asked for and cannot be read stays, since its source may yet be restored.
    removed = {*found.deleted, *(found.unreadable.keys() - requested)}
    if unasked:
        numbers = new_numbers(records, data.source, data.views, found.misplaced, wanted)
        if any(old != new for old, new in numbers.items()):  # These numbers are now of episodes that nobody chose.
            removed |= unasked - set(numbers.values())
    moved = renumber(records, data.source, data.views, found.misplaced, wanted)
    for episode in removed:
        cache.remove(episode)
        records.forget(episode)
    gone = len(cached) - len({*cached, *requested} - removed)
    if gone > 0:
        warn(f"{cache.root} has {gone} episode(s) fewer, which the data set no longer has or which cannot be read.")
    return sorted(unasked - moved - removed), removed


def _still_wanted(cache: Cache, data: EpisodeDataModule) -> list[int]:
    """Return the episodes that earlier jobs requested, except uncached ones that cannot be read."""
    earlier = cache.requested_episodes()
    cached = set(cache.episodes())
    others = set(earlier) - cached - set(data.requested)
    return [*cached.intersection(earlier), *(episode for episode in others if _is_readable(data, episode))]


def _is_readable(data: EpisodeDataModule, episode: int) -> bool:
    if data.path is None:
        return True
    if episode not in data.source.lengths:
        return False
    try:
        data.controls(episode)
        for view in data.views:
            data.source.check(episode, view)
    except UserError:
        return False
    return True


def _import_third_party_latents(
    records: EpisodeRecords, data: EpisodeDataModule, stride: int, encode: Callable[[Tensor], Tensor] | None
) -> None:
    """Add controls to the latents of a third-party cache, without changing the latents."""
    cache = records.cache
    source = data.source
    foreign = {episode for episode in cache.episodes() if records[episode].get("adopted", not records[episode])}
    present = [episode for episode in cache.episodes() if episode in source.lengths]
    faults = [f"episode {episode}: the data set does not list it" for episode in sorted(foreign - set(present))]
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
    settled = (episode in foreign or is_current(records, data, episode, data.views) for episode in data.episodes)
    lacking = (lacks_lone_latents(records, data, episode) for episode in data.episodes)
    if encode is not None and present and (not all(settled) or any(lacking)):
        _try_vae(cache, data, min(foreign or present), encode)
    chosen = set(data.episodes)
    adopted = [n for n in sorted(foreign) if (n in chosen or records[n]) and not is_current(records, data, n, [])]
    for episode in adopted:
        if records[episode] and encode is not None:  # Its rows have changed, so its frames may be another episode's.
            _try_vae(cache, data, episode, encode)
        latents = cache.latents(episode)
        controls = data.controls(episode)
        record = source.record(episode, [], controls) | {"adopted": True}
        record |= {"shape": latents.shape, "crc32": zlib.crc32(np.ascontiguousarray(latents).data)}
        cache.write_controls(episode, denormalize_intrinsics(controls, data.height, data.width), record)
        records.forget(episode)
    if adopted:
        warn(f"Added controls to {len(adopted)} episode(s) of an existing cache. Its VAE is recorded as unverified.")


def _try_vae(cache: Cache, data: EpisodeDataModule, episode: int, encode: Callable[[Tensor], Tensor]) -> None:
    readers = [data.source.frames(episode, view, 0, 1) for view in data.views]
    with torch.no_grad():
        ours = encode(next(composed_pieces(readers, [1], data.height, data.width)))[0].float().cpu().numpy()
    theirs = cache.latents(episode)[0].astype(np.float32)
    if ours.shape != theirs.shape or np.linalg.norm(ours - theirs) > SAME_VAE_TOLERANCE * np.linalg.norm(theirs):
        raise UserError(
            f"This vae and these views do not reproduce the first frame of episode {episode} in {cache.root}, so the "
            "cache is not this data set's, encoded this way. Use the ones that made it, or another --out."
        )


def text_is_current(cache: Cache, data: EpisodeDataModule) -> bool:
    text = TextCache(cache)
    tasks = data.source.tasks()
    try:
        return text.path.exists() and text.staleness(tasks) is None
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
        limit = encoder["max_text_tokens"]
        if limit is None:  # An earlier limit is lifted, and whatever it cut is embedded again.
            header.get("text", {}).pop("max_text_tokens", None)
        elif found is not None and existing and found["length"] != limit:
            raise UserError(f"{text.path} was made with max_text_tokens {found['length']}. Use that, or another --out.")
        _check_and_record_settings(cache, header, "text", encoder, unverified=existing)
        _record_data_set(EpisodeRecords(cache), header, data)
        current = text_is_current(cache, data)
        if not current and header["text"]["text_encoder"]["fingerprint"] is None:
            if text.path.exists():
                raise UserError(
                    f"{text.path} came from another tool and lists other tasks. Delete it to embed them anew."
                )
            del header["text"]
            _check_and_record_settings(cache, header, "text", encoder, unverified=False)
    cache.remove_leftovers()
    return not current or (limit is None and text.may_be_cut())
