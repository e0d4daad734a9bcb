"""What an export and the player need from a world model's data: start frames, tasks and action names."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...datamodules.encoding.source_video import SourceVideo
from ...datamodules.formats.video_files import read_frames
from ...datamodules.sources import open_source
from ...datamodules.world.store import CachedLatents, LatentStore
from ...lit_models.core.errors import UserError, warn
from ...lit_models.encoding import Codec
from ...lit_models.world.batch import InputSpec
from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.inference.decoding import FrameDecoder
from ...lit_models.world.inference.pictures import to_uint8
from ...lit_models.world.rendering.images import size_of
from ...lit_models.world.rendering.renderer import split_cameras, tiled, tiled_for_video
from ...lit_models.world.weights import bundle

STARTS = 8
START_LATENTS = 1024
"""The number of start frames in an export, and the maximum number of latents whose actions are stored with each."""
TASK_BYTES = 2**28


def starts_and_tasks(
    store: LatentStore, trained: DataMetadata, inputs: InputSpec, codec: Codec | None
) -> tuple[list[bundle.Start], dict[str, Tensor]]:
    """Return the starts, held-out episodes first, and the tasks' embeddings. `trained` has the store's numbers."""
    trained.require_compatible(store.origin)
    texts: dict[int, str] = {}
    tasks: dict[str, Tensor] = {}
    if inputs.text_dim:
        texts, tasks = training_tasks(store, trained)
    return _starts(store, trained, inputs, codec, texts), tasks


def true_pictures(origin: DataMetadata, episode: int, latents: int, start: int = 0) -> Iterator[np.ndarray]:
    """Return the source's pictures of `latents` latents from the video frame `start`, with the cameras tiled.

    Raise `UserError` if they are unavailable.
    """
    return map(tiled_for_video, SourceVideo(origin, {episode: latents}).cameras(episode, 0, latents, start))


def stored_pictures(path: Path, origin: DataMetadata, count: int) -> Iterator[np.ndarray]:
    """Like `true_pictures`, but from an export's video. Those of versions 0.1 and 0.2 hold the model's own frames."""
    for pixels in read_frames(path, 0, count):
        if origin.cameras.tiled_views > 1 and size_of(pixels) == (origin.height, origin.width):
            yield tiled(split_cameras(pixels, origin.cameras))
        else:
            yield pixels


def action_names(origin: DataMetadata) -> list[str] | None:
    """Return the action names from the source data set, or None if it is unavailable."""
    with suppress(UserError):
        if origin.dataset_root is not None and origin.action_keys:
            return open_source(Path(origin.dataset_root), origin.action_keys).action_names()
    return None


def _starts(
    store: LatentStore, trained: DataMetadata, inputs: InputSpec, codec: Codec | None, texts: Mapping[int, str]
) -> list[bundle.Start]:
    """Choose the starts, held-out episodes first. Each frame comes from the source video, or else is decoded."""
    present = set(store.episodes)
    held_out_first = dict.fromkeys([*(trained.held_out or ()), *store.episodes])
    chosen = [episode for episode in held_out_first if episode in present]
    starts = []
    unreachable = None
    for episode in chosen[:STARTS]:
        rows = store[episode]
        cameras = None
        try:
            picture, cameras = _first_source_frame(store.origin, episode)
        except UserError as error:
            if codec is None:
                raise
            unreachable = error
            picture = _first_decoded_frame(codec, rows["video"], store.origin)
        actions: np.ndarray | None = None
        stride = store.origin.rows_per_latent
        if inputs.action_dim:
            actions = rows["action"][1:START_LATENTS].reshape(-1, inputs.action_dim // stride)
        elif inputs.action_labels:
            actions = rows["action"][1:START_LATENTS].repeat(stride)
        prompt = None
        if "task_index" in rows:
            prompt = texts.get(int(rows["task_index"][0]))
        starts.append(bundle.Start(to_uint8(picture), actions, prompt, episode).with_cameras(cameras))
    if unreachable:
        warn(f"The starting pictures are decoded latents, since the source video is out of reach: {unreachable}")
    return starts


def _first_source_frame(origin: DataMetadata, episode: int) -> tuple[Tensor, dict[str, np.ndarray]]:
    """Return the model's picture, and each camera's own."""
    video = SourceVideo(origin, {episode: 1})
    frames = next(video.frames(episode, 0, 1))
    cameras = next(video.cameras(episode, 0, 1))
    return frames[0], dict(zip(video.views, cameras, strict=True))


def _first_decoded_frame(codec: Codec, latents: np.ndarray, origin: DataMetadata) -> Tensor:
    parameters = list(codec.parameters())
    device = torch.device("cpu")
    if parameters:
        device = parameters[0].device
    first_latent = torch.tensor(latents[None, :1], device=device)
    decoder = FrameDecoder(codec.for_views(origin.cameras.separate_views), origin.causal)
    frames = decoder(first_latent)
    return frames[0, 0]


def training_tasks(store: LatentStore, trained: DataMetadata) -> tuple[dict[int, str], dict[str, Tensor]]:
    """The tasks' texts by their index, and their embeddings by their text. The most frequent come first."""
    if not isinstance(store, CachedLatents) or not store.text_cache.path.exists():
        return {}, {}
    recorded = {*(trained.held_out or ()), *(trained.trained_on or ())}
    used = recorded.intersection(store.episodes)
    if not used:
        used = set(store.episodes)
    store.load_text(used)
    trained.require_compatible(store.origin)
    texts = store.text_cache.texts()
    if not texts and store.origin.dataset_root is not None:  # Older caches hold the embeddings alone.
        with suppress(UserError):
            listed = open_source(Path(store.origin.dataset_root)).tasks()
            if store.text_cache.matches_tasks(listed):
                texts = listed
    if not texts:
        warn("The export holds no tasks, since their texts are only in the data set, which is gone or has changed.")
    if not texts or not store.text:
        return {}, {}
    kept = _most_frequent_tasks(store, used)
    kept_texts = {task: texts[task] for task in kept}
    embeddings = {texts[task]: torch.tensor(store.text[task]) for task in kept}
    return kept_texts, embeddings


def _most_frequent_tasks(store: LatentStore, episodes: Iterable[int]) -> list[int]:
    """Order the tasks by how many episodes have them, and keep as many as fit in `TASK_BYTES`."""
    tasks_by_episode = [np.unique(store[episode]["task_index"]) for episode in episodes]
    tasks, counts = np.unique(np.concatenate(tasks_by_episode), return_counts=True)
    order = tasks[np.argsort(-counts, kind="stable")]
    bytes_so_far = np.cumsum([store.text[task].nbytes for task in order])
    kept = order[bytes_so_far <= TASK_BYTES].tolist()
    if len(kept) < len(order):
        warn(f"Left out the {len(order) - len(kept)} rarest of {len(order)} tasks, at {TASK_BYTES // 2**20} MiB.")
    return kept
