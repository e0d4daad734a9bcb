"""Exporting a world model with all that it needs on another machine: the VAE, start frames and task embeddings."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..datamodules.formats.video_files import write_video
from ..datamodules.world.store import open_store
from ..lit_models import WorldModel
from ..lit_models.core.checkpoint import KEY
from ..lit_models.core.errors import UserError, warn
from ..lit_models.core.pretrained import is_hub_name
from ..lit_models.encoding import Codec, load_recorded_codec
from ..lit_models.world import bundle
from ..lit_models.world.batch import InputSpec
from ..lit_models.world.datasets import ActionLayout
from ..lit_models.world.origin import DataMetadata
from .world_starts import action_names, starts_and_tasks, true_pictures

VIDEO_PICTURES = 512
"""The maximum number of frames in the ground-truth video stored for each start."""


def export_world(checkpoint: Mapping[str, Any], folder: Path, cache: str | None, vae: str | None) -> None:
    """Write the export, with the config last. An unavailable part is skipped with a warning, unless a flag named it."""
    origin, inputs = bundle.stored_origin(checkpoint), InputSpec(**checkpoint[KEY]["inputs"])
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
                starts[name], own_tasks = starts_and_tasks(
                    store, trained, replace(own, text_dim=inputs.text_dim), codec
                )
                tasks, origin = tasks | own_tasks, origin.with_action_names(name, action_names(store.origin))
                _write_videos(folder, name, store.origin, starts[name])
            elif earlier is not None and (earlier / bundle.VIDEO_FOLDER).is_dir():
                shutil.copytree(earlier / bundle.VIDEO_FOLDER, folder / bundle.VIDEO_FOLDER, dirs_exist_ok=True)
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


def _write_videos(folder: Path, dataset: str | None, origin: DataMetadata, starts: Sequence[bundle.Start]) -> None:
    """Write the ground-truth videos that `litloom play` shows beside a replay. Built-in data is rendered on demand."""
    for start in starts if origin.dataset_root is not None else ():
        if start.actions is not None:
            latents = 1 + min(len(start.actions) // origin.rows_per_latent, (VIDEO_PICTURES - 1) // origin.time_stride)
            with suppress(UserError):  # `starts_and_tasks` has already warned if the source is unavailable.
                pictures = true_pictures(origin, start.episode, latents)
                write_video(bundle.start_video(folder, start.episode, dataset), pictures, origin.picture_fps)
