"""Planning a cache job: checking its settings against the cache, and finding what still needs encoding."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from ...lit_models.core.errors import UserError, warn
from ...lit_models.core.io.pretrained import file_stamp
from ..episode_lists import format_episodes
from ..sources.hashing import episode_digest, episode_fingerprints
from .cache import Cache
from .finished import is_current, lacks_lone_latents
from .module import EpisodeDataModule
from .records import EpisodeRecords
from .renumbering import new_numbers, renumber
from .staleness import compare
from .text_cache import TextCache
from .third_party import adopt_latents
from .versions import has_latent_settings, has_text_settings, is_adopted, is_text_of_another_tool

ENCODERS = ("vae", "text_encoder", "tokenizer")
COMPARED_EPISODES = 8


def _check_and_record_settings(
    cache: Cache, header: dict[str, Any], section: str, given: Mapping[str, Any], unverified: bool
) -> None:
    """Record the settings in the header, and refuse any that differ from the cache's.

    Encoders are compared by fingerprint.
    """
    saved = header.get(section, {})
    settings = dict(given)
    for key, new in given.items():
        old = saved.get(key, new)
        if key in ENCODERS:
            if old["fingerprint"] not in (None, new["fingerprint"]):
                raise _other_setting(cache, key, _encoder_name(old), _encoder_name(new))
            settings[key] = _encoder_record(new, unverified=unverified or old["fingerprint"] is None)
            continue
        # These follow the source: its frame rate, and action columns where none were found before.
        follows_source = key == "fps" or (key == "action_keys" and not old)
        if old != new and not follows_source:
            raise _other_setting(cache, key, old, new)
    if "camera_sizes" in saved:  # They describe the source, and are no setting.
        settings["camera_sizes"] = saved["camera_sizes"]
    header[section] = settings


def _require_same_layout(cache: Cache, header: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """A cache that records no layout has the composite, and so has another tool's."""
    new = settings.get("layout", "composite")
    if not has_latent_settings(header) and new != "composite":
        raise UserError(
            f"{cache.root} holds another tool's latents, which --layout {new} cannot add to. Use another --out."
        )
    saved = header.get("latents", {})
    old = saved.get("layout", "composite")
    if saved.get("views") == settings["views"] and old != new:
        raise _other_setting(cache, "layout", old, new)


def _record_camera_sizes(cache: Cache, data: EpisodeDataModule, pending: list[int]) -> None:
    """Read the sizes again only if the source has changed, or if an earlier version did not record them."""
    if not pending and "camera_sizes" in cache.settings():
        return
    sizes = data.camera_sizes(data.requested)
    if sizes is not None:
        with cache.editing_header() as header:
            header["latents"]["camera_sizes"] = sizes


def _other_setting(cache: Cache, key: str, old: Any, new: Any) -> UserError:
    return UserError(
        f"{cache.root} was made with {key} {old}, and this run has {key} {new}. "
        "Use the cache's setting, or another --out."
    )


def _encoder_name(encoder: Mapping[str, Any]) -> str:
    return f"{encoder['name']} (fingerprint {encoder['fingerprint']})"


def _encoder_record(encoder: Mapping[str, Any], unverified: bool) -> dict[str, Any]:
    record = dict(encoder, stamp=None)
    if encoder["name"]:
        record["stamp"] = file_stamp(encoder["name"])
    if unverified:
        record["fingerprint"] = None
        record["status"] = "unverified"
    return record


def _drop_unused_settings(cache: Cache, header: dict[str, Any]) -> None:
    """Forget the settings of a job that failed or was killed before it wrote anything."""
    is_only_job = cache.join()
    if not is_only_job:
        return
    has_latents = bool(cache.episodes())
    has_text = TextCache(cache).path.exists()
    if not has_latents:
        for key in ("latents", "episodes", "all_episodes"):
            header.pop(key, None)
        cache.remove_vae_split()
    if not has_text:
        header.pop("text", None)
    if not has_latents and not has_text:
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
    views = []
    if not is_adopted(records[finished[0]]):
        views = header["latents"]["views"]
    if not set(views) <= set(source.cameras):
        return False
    digests = {records[episode]["digest"] for episode in finished}
    footage = {fingerprints[0] for fingerprints in records.fingerprints(finished).values()}
    same_numbers = [episode for episode in finished if episode in source.lengths][:COMPARED_EPISODES]
    for episode in same_numbers:
        with suppress(UserError):
            if records.matches(source, episode, views) or episode_digest(source, episode, views) in digests:
                return True
            if not views:
                continue
            all_cameras, *_ = episode_fingerprints(source, episode, views, controls={})
            if all_cameras in footage:  # Only its actions differ.
                return True
    return False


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
        is_of_another_tool = not has_latent_settings(header)
        _require_same_built_in(cache, header, settings)
        _require_same_layout(cache, header, settings)
        _check_and_record_settings(cache, header, "latents", settings, unverified=is_of_another_tool)
        _record_data_set(records, header, data)
        if header["latents"]["vae"]["fingerprint"] is None:
            adopt_latents(records, data, stride, encode)
        outdated, removed = _follow_source(records, data)
        kept = set(_still_wanted(cache, data)) - removed
        header["episodes"] = format_episodes(kept | set(data.requested))
        header["all_episodes"] = data.takes_all and data.path is not None
    cache.remove_leftovers()
    pending = []
    for episode in episodes:
        if not is_current(records, data, episode, data.views):
            pending.append(episode)
            continue
        records.cut_as_cached(data.source, episode, data.views)
        if lacks_lone_latents(records, data, episode):
            pending.append(episode)
    records.save()
    _record_camera_sizes(cache, data, pending)
    outdated_in_shard = [episode for episode in outdated if episode % data.num_shards == data.shard]
    return pending + outdated_in_shard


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
    removed = set(found.deleted) | (found.unreadable.keys() - requested)
    if unasked:
        numbers = new_numbers(records, data.source, data.views, found.misplaced, wanted)
        if any(old != new for old, new in numbers.items()):  # These numbers are now of episodes that nobody chose.
            removed |= unasked - set(numbers.values())
    moved = renumber(records, data.source, data.views, found.misplaced, wanted)
    for episode in removed:
        cache.remove(episode)
        records.forget(episode)
    remaining = (set(cached) | requested) - removed
    gone = len(cached) - len(remaining)
    if gone > 0:
        warn(f"{cache.root} has {gone} episode(s) fewer, which the data set no longer has or which cannot be read.")
    return sorted(unasked - moved - removed), removed


def _still_wanted(cache: Cache, data: EpisodeDataModule) -> list[int]:
    """Return the episodes that earlier jobs requested, except uncached ones that cannot be read."""
    earlier = cache.requested_episodes()
    cached = set(cache.episodes())
    others = set(earlier) - cached - set(data.requested)
    readable = [episode for episode in others if _is_readable(data, episode)]
    return [*cached.intersection(earlier), *readable]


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
        is_of_another_tool = False
        if text.path.exists() and not has_text_settings(header):
            is_of_another_tool = is_text_of_another_tool(text.describe())
        limit = encoder["max_text_tokens"]
        if limit is None:  # An earlier limit is lifted, and whatever it cut is embedded again.
            header.get("text", {}).pop("max_text_tokens", None)
        elif is_of_another_tool:
            length = text.describe()["length"]
            if length != limit:
                raise UserError(f"{text.path} was made with max_text_tokens {length}. Use that, or another --out.")
        _check_and_record_settings(cache, header, "text", encoder, unverified=is_of_another_tool)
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
    if not current:
        return True
    return limit is None and text.may_be_cut()
