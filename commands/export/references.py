"""Choosing the training frames that an export draws its pictures from."""

import math
from collections.abc import Iterator, Mapping
from itertools import chain

import numpy as np

from ...datamodules.encoding.source_video import SourceVideo
from ...datamodules.formats.video_files import thread_map
from ...datamodules.stored_split import distinctive
from ...datamodules.world.earlier_splits import model_split
from ...datamodules.world.store import LatentStore
from ...lit_models.core.errors import UserError, warn
from ...lit_models.core.io.episode_history import Record
from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.rendering.references import CompressedFrame, ReferenceFrames, compress
from ...lit_models.world.rendering.renderer import gains_from_references

MOST_FRAMES = 8192
MOST_BYTES = 128 * 2**20
"""The limits on each camera's reference frames."""
MOST_EPISODES = 256
SAMPLED_EPISODES = 8
"""The first frames of this many episodes show how many bytes a frame takes."""


def reference_frames(store: LatentStore, trained: DataMetadata, record: Record | None) -> dict[str, ReferenceFrames]:
    """Return evenly spaced training frames of each camera that gains from them. `trained` has the store's numbers."""
    origin = store.origin
    if origin.dataset_root is None or origin.views is None:
        return {}
    lengths = _trained_latents(store, trained, record)
    if not lengths:
        warn("The export holds no reference frames, since the cache has none of the episodes that trained the model.")
        return {}
    references = {}
    try:
        video = SourceVideo(origin, lengths)
        for view in origin.views:
            if gains_from_references(origin, video.source.frame_size(min(lengths), view)):
                references[view] = _of_camera(video, view, lengths)
    except UserError as error:
        warn(f"The export holds no reference frames, so what moves is drawn blurred. They need the source: {error}")
        return {}
    return references


def _trained_latents(store: LatentStore, trained: DataMetadata, record: Record | None) -> dict[int, int]:
    """Return how many latents trained, from the start of each of some evenly spaced episodes."""
    whole = sorted(set(trained.trained_on or ()).intersection(store.episodes))
    if whole:
        return store.lengths(whole[:: math.ceil(len(whole) / MOST_EPISODES)])
    if record is None:
        return {}
    # A model of one or two episodes trained on the beginning of one.
    stored = model_split(record, store, own_run=True, dataset=trained.dataset_name)
    lengths = {}
    for episode, fingerprints in distinctive(store.fingerprints(store.episodes)).items():
        cut = stored.cut_of(fingerprints)
        if cut is not None and cut.trained:
            latents = 1 + (cut.trained - 1) // store.origin.rows_per_latent
            lengths[episode] = min(latents, store.lengths([episode])[episode])
    return lengths


def _of_camera(video: SourceVideo, view: str, lengths: Mapping[int, int]) -> ReferenceFrames:
    sampled = list(lengths)[:: math.ceil(len(lengths) / SAMPLED_EPISODES)]
    first_frames = [next(video.camera_frames(view, episode, 0, 1)) for episode in sampled]
    frame_bytes = max(len(compress(pixels).jpeg) for pixels in first_frames)
    available = sum(video.origin.pictures(latents) for latents in lengths.values())
    share = min(MOST_FRAMES, MOST_BYTES // frame_bytes) / available

    def of_episode(episode: int) -> list[CompressedFrame]:
        frames = video.camera_frames(view, episode, 0, lengths[episode])
        return [compress(pixels) for pixels in _evenly_spaced(frames, share)]

    frames = list(chain.from_iterable(thread_map(of_episode, list(lengths))))
    while len(frames) > MOST_FRAMES or sum(len(frame.jpeg) for frame in frames) > MOST_BYTES:
        del frames[::16]  # Each episode rounds its share up, and later frames may be larger than the first.
    return ReferenceFrames.of(frames)


def _evenly_spaced(frames: Iterator[np.ndarray], share: float) -> Iterator[np.ndarray]:
    """Yield this share of the frames, beginning with the first."""
    kept = 0
    for number, pixels in enumerate(frames):
        if kept <= number * share:
            kept += 1
            yield pixels
