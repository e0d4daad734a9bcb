"""Adding controls to the latents that another tool has cached, without changing those latents."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ...lit_models.core.errors import UserError, fault_list, warn
from .cache import Cache, denormalize_intrinsics
from .finished import is_current, lacks_lone_latents
from .module import EpisodeDataModule
from .records import EpisodeRecords, episode_record
from .versions import is_encoded_by_litloom

SAME_VAE_TOLERANCE = 0.1
"""The largest relative error at which an unverified cache is accepted as this VAE's.

bf16 and resizing cause a few %.
"""


def adopt_latents(
    records: EpisodeRecords, data: EpisodeDataModule, space_stride: int, encode: Callable[[Tensor], Tensor] | None
) -> None:
    """Give the other tool's episodes their controls and records, after checking that they fit the data and the VAE."""
    cache = records.cache
    cached = cache.episodes()
    foreign = {episode for episode in cached if not is_encoded_by_litloom(records[episode])}
    listed = [episode for episode in cached if episode in data.source.lengths]
    _require_fit(cache, data, space_stride, listed, foreign)
    if encode is not None and listed and _will_encode(records, data, foreign):
        sample = min(foreign, default=listed[0])
        if sample not in foreign and is_current(records, data, sample, data.views):
            records.cut_as_cached(data.source, sample, data.views)
        _require_same_vae(cache, data, sample, encode)

    chosen = set(data.episodes)
    adopted = []
    for episode in sorted(foreign):
        is_wanted = episode in chosen or records[episode]
        if is_wanted and not is_current(records, data, episode, views=[]):
            adopted.append(episode)
    for episode in adopted:
        if records[episode] and encode is not None:  # Its rows have changed, so its frames may be another episode's.
            _require_same_vae(cache, data, episode, encode)
        _write_controls(cache, data, episode)
        records.forget(episode)
    if adopted:
        warn(f"Added controls to {len(adopted)} episode(s) of an existing cache. Its VAE is recorded as unverified.")


def _require_fit(
    cache: Cache, data: EpisodeDataModule, space_stride: int, listed: Sequence[int], foreign: set[int]
) -> None:
    faults = [f"episode {episode}: the data set does not list it" for episode in sorted(foreign - set(listed))]
    for episode in listed:
        count, _, rows, columns = cache.latents(episode).shape
        height = rows * space_stride
        width = columns * space_stride
        if height != data.height:
            raise UserError(f"{cache.root} holds latents of height {height}, and this run has height {data.height}.")
        if width != data.width:
            raise UserError(f"{cache.root} holds latents of width {width}, and this run has width {data.width}.")
        if episode not in foreign:
            continue
        expected = data.latent_count(episode)
        if count != expected:
            faults.append(f"episode {episode}: {count} latents, where mode {data.mode} gives {expected}")
    if faults:
        heading = f"{cache.root} does not fit the data set. Delete these to encode them again"
        raise UserError(fault_list(heading, faults))


def _will_encode(records: EpisodeRecords, data: EpisodeDataModule, foreign: set[int]) -> bool:
    """Return whether this job will put latents of its own beside the other tool's."""
    for episode in data.episodes:
        if episode not in foreign and not is_current(records, data, episode, data.views):
            return True
        if lacks_lone_latents(records, data, episode):
            return True
    return False


def _require_same_vae(cache: Cache, data: EpisodeDataModule, episode: int, encode: Callable[[Tensor], Tensor]) -> None:
    readers = [data.source.frames(episode, view, 0, 1) for view in data.views]
    with torch.no_grad():
        first_frame = next(data.cameras.read_pieces(readers, [1], data.height, data.width))
        ours = encode(first_frame)[0].float().cpu().numpy()
    theirs = cache.latents(episode)[0].astype(np.float32)
    if ours.shape != theirs.shape or np.linalg.norm(ours - theirs) > SAME_VAE_TOLERANCE * np.linalg.norm(theirs):
        raise UserError(
            f"This vae and these views do not reproduce the first frame of episode {episode} in {cache.root}, so the "
            "cache is not this data set's, encoded this way. Use the ones that made it, or another --out."
        )


def _write_controls(cache: Cache, data: EpisodeDataModule, episode: int) -> None:
    latents = cache.latents(episode)
    controls = data.controls(episode)
    record = episode_record(data.source, episode, views=[], controls=controls)
    record["adopted"] = True
    record["shape"] = latents.shape
    record["crc32"] = zlib.crc32(np.ascontiguousarray(latents).data)
    cache.write_controls(episode, denormalize_intrinsics(controls, data.height, data.width), record)
