"""A world model's export, with all that it needs on another machine: the VAE, starting pictures and tasks."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..datamodules.latent_store import CachedLatents, LatentStore, open_store
from ..datamodules.sources import open_source
from ..datamodules.truth import Truth
from ..lit_models import WorldModel
from ..lit_models.core.checkpoint import KEY
from ..lit_models.core.errors import UserError, warn
from ..lit_models.core.pretrained import is_hub_name
from ..lit_models.encoding import Codec, load_recorded_codec
from ..lit_models.world import bundle
from ..lit_models.world.batch import Inputs
from ..lit_models.world.datasets import ActionLayout
from ..lit_models.world.decoding import FrameDecoder
from ..lit_models.world.origin import DataOrigin
from ..lit_models.world.pictures import to_uint8

STARTS, START_LATENTS = 8, 1024
"""How many episodes' first pictures an export holds, and for how many latents it holds the actions after each."""
TASK_BYTES = 2**28


def export_world(checkpoint: Mapping[str, Any], folder: Path, cache: str | None, vae: str | None) -> None:
    """What is out of reach is left out with a warning, unless a flag named it. The config is written last."""
    origin, inputs = bundle.stored_origin(checkpoint), Inputs(**checkpoint[KEY]["inputs"])
    settings, earlier = dict(checkpoint["hyper_parameters"]), bundle.export_folder(checkpoint)
    codec: Codec | None = None
    try:
        codec = load_recorded_codec(origin.vae or {}, inputs.channels, vae or settings["vae"], "--vae")
    except UserError as error:
        if vae is not None:
            raise
        warn(f"The export holds no VAE, so it makes no pictures without one. {error}")

    if cache is not None and origin.datasets:
        raise UserError("--cache names one cache, and the model has several. Export where they are, or without it.")
    starts, tasks = {}, bundle.read_tasks(earlier)
    for name, own in (ActionLayout.of(origin).sets or {None: inputs}).items():  # type: ignore[dict-item]
        starts[name], trained = bundle.read_starts(earlier, name), origin.of_dataset(name)
        try:
            if cache is not None or not starts[name]:
                store = open_store(trained, cache)
                trained.require_same_meaning(store.origin)
                texts, own_tasks = _tasks(store, trained) if inputs.text_dim else ({}, {})
                starts[name], tasks = _starts(store, trained, own, codec, texts), tasks | own_tasks
        except UserError as error:
            if cache is not None:
                raise
            lacking = f"starting pictures{' or tasks' * bool(inputs.text_dim)}{f' of {name}' if name else ''}"
            warn(f"The export holds no {lacking}. {error}")

    encoder = settings["text_encoder"] or (origin.text or {}).get("text_encoder", {}).get("name")
    if inputs.text_dim and encoder and not is_hub_name(encoder):
        warn(f"The text encoder {encoder} is not copied. Without it, only the training tasks work as prompts.")
    for name in filter(starts.get, starts):
        bundle.write_starts(folder, starts[name], name)
    if tasks:
        bundle.write_tasks(folder, tasks)
    if codec is not None:
        origin = origin.with_vae_at(bundle.VAE_FOLDER if codec.export(folder / bundle.VAE_FOLDER) else codec.name)
        settings["vae"] = None
    header = checkpoint[KEY] | {"origin": origin.to_dict()}
    WorldModel.export({**checkpoint, KEY: header, "hyper_parameters": settings}, folder)


def _starts(
    store: LatentStore, trained: DataOrigin, inputs: Inputs, codec: Codec | None, texts: Mapping[int, str]
) -> list[bundle.Start]:
    """Held-out episodes come first. A picture is the source video's, or else the decoded first latent."""
    present, starts, unreachable = set(store.episodes), [], None
    for episode in [n for n in dict.fromkeys([*(trained.held_out or ()), *store.episodes]) if n in present][:STARTS]:
        rows = store[episode]
        try:
            picture = next(Truth(store.origin, {episode: 1}).frames(episode, 0, 1))[0]
        except UserError as error:
            if codec is None:
                raise
            unreachable = error
            picture = FrameDecoder(codec, store.origin.causal)(torch.tensor(rows["video"][None, :1]))[0, 0]
        actions: np.ndarray | None = None
        stride = store.origin.rows_per_latent
        if inputs.action_dim:
            actions = rows["action"][1:START_LATENTS].reshape(-1, inputs.action_dim // stride)
        elif inputs.action_labels:
            actions = rows["action"][1:START_LATENTS].repeat(stride)
        prompt = texts.get(int(rows["task_index"][0])) if "task_index" in rows else None
        starts.append(bundle.Start(to_uint8(picture), actions, prompt, episode))
    if unreachable:
        warn(f"The starting pictures are decoded latents, since the source video is out of reach: {unreachable}")
    return starts


def _tasks(store: LatentStore, trained: DataOrigin) -> tuple[dict[int, str], dict[str, Tensor]]:
    """The tasks' texts by their index, and their embeddings by their text. The most frequent come first."""
    if not isinstance(store, CachedLatents) or not store.text_cache.path.exists():
        return {}, {}
    used = {*(trained.held_out or ()), *(trained.trained_on or ())} & set(store.episodes) or set(store.episodes)
    store.load_text(used)
    trained.require_same_meaning(store.origin)
    texts = store.text_cache.texts()
    if not texts and store.origin.dataset_root is not None:  # Older caches hold the embeddings alone.
        with suppress(UserError):
            listed = open_source(Path(store.origin.dataset_root)).tasks()
            texts = listed if store.text_cache.is_of(listed) else {}
    if not texts:
        warn("The export holds no tasks, since their texts are only in the data set, which is gone or has changed.")
    if not texts or not store.text:
        return {}, {}
    indices, counts = np.unique(np.concatenate([np.unique(store[n]["task_index"]) for n in used]), return_counts=True)
    order = indices[np.argsort(-counts, kind="stable")]
    kept = order[np.cumsum([store.text[task].nbytes for task in order]) <= TASK_BYTES].tolist()
    if len(kept) < len(order):
        warn(f"Left out the {len(order) - len(kept)} rarest of {len(order)} tasks, at {TASK_BYTES // 2**20} MiB.")
    return {task: texts[task] for task in kept}, {texts[task]: torch.tensor(store.text[task]) for task in kept}
