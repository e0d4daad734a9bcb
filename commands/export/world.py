"""Exporting a world model with its VAE, further models and tasks, and on request with footage to start from."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...datamodules.formats.video_files import write_video
from ...datamodules.world.earlier_splits import by_fingerprints, renumbered
from ...datamodules.world.opening import open_store
from ...lit_models import WorldModel
from ...lit_models.core.errors import UserError, warn
from ...lit_models.core.io.checkpoint import KEY
from ...lit_models.core.io.episode_history import recorded_split
from ...lit_models.core.io.export_paths import is_hidden
from ...lit_models.core.io.hub_names import is_hub_name
from ...lit_models.core.quoting import quote
from ...lit_models.encoding import Codec, load_recorded_codec
from ...lit_models.world.batch import InputSpec
from ...lit_models.world.data.datasets import ActionLayout
from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.rendering.references import ReferenceFrames
from ...lit_models.world.weights import bundle
from ...lit_models.world.weights.evaluation_starts import EvaluationStart, read_evaluation_starts
from ...lit_models.world.weights.student import student_of
from .evaluation import held_out_starts, write_for_policies
from .objects import ObjectExport
from .provenance import PROVENANCE_KEY, provenance_of
from .references import reference_frames
from .reward import RewardExport
from .starts import action_names, starts_and_tasks, training_tasks, true_pictures
from .state import StateExport, warn_if_trained_on_held_out

VIDEO_PICTURES = 512
"""The maximum number of frames in the ground-truth video stored for each start."""


def export_world(
    checkpoint: Mapping[str, Any],
    folder: Path,
    cache: str | None,
    vae: str | None,
    state_model: str | None,
    object_model: str | None,
    reward_model: str | None,
    footage: bool,
    device: torch.device,
) -> Codec | None:
    """Write the export, and return the VAE that it holds or names.

    A part that is out of reach is left out with a warning, unless a flag named its place.
    """
    export = _WorldExport(student_of(checkpoint), folder, cache)
    if cache is not None and export.origin.datasets:
        raise UserError("--cache names one cache, and the model has several. Export where they are, or without it.")
    export.load_state_model(state_model)
    export.load_object_model(object_model, footage)
    export.load_reward_model(reward_model)
    export.load_codec(vae, device)
    datasets: Mapping[Any, InputSpec] = ActionLayout.of(export.origin).sets
    if not datasets:
        datasets = {None: export.inputs}
    for name, inputs in datasets.items():
        export.add_dataset(name, replace(inputs, text_dim=export.inputs.text_dim), footage)
    export.finish()
    return export.codec


class _WorldExport:
    """Gathers the parts of an export, from the model's cache or from the export that the checkpoint itself is."""

    def __init__(self, checkpoint: Mapping[str, Any], folder: Path, cache: str | None) -> None:
        self.checkpoint = checkpoint
        self.folder = folder
        self.cache = cache
        self.origin = bundle.stored_origin(checkpoint)
        self.inputs = InputSpec.from_dict(checkpoint[KEY]["inputs"])
        self.settings = dict(checkpoint["hyper_parameters"])
        self.earlier = bundle.export_folder(checkpoint)
        self.tasks: dict[str, Tensor] = bundle.read_tasks(self.earlier)
        self.starts: dict[str | None, list[bundle.Start]] = {}
        self.codec: Codec | None = None
        self.state: StateExport | None = None
        self.has_new_state_model = False
        self.objects: ObjectExport | None = None
        self.reward: RewardExport | None = None
        self.evaluation_starts: list[EvaluationStart] = []

    def load_state_model(self, given: str | None) -> None:
        path = bundle.bundled_state_model(self.earlier)
        if given is not None:
            path = Path(given)
            self.has_new_state_model = True
        if path is not None:
            self.state = StateExport(path, self.origin, self.inputs)
            warn_if_trained_on_held_out("state model", self.state.checkpoint, self.checkpoint)

    def load_object_model(self, given: str | None, footage: bool) -> None:
        """An object model holds a picture of the scene, so a copy without footage gets one only if it is named."""
        path = bundle.bundled_object_model(self.earlier)
        if given is not None:
            path = Path(given)
        elif path is not None and not footage:
            warn(
                "The object model is left out, since it holds a picture of the background and of each object. "
                f"Without it the copy cannot rank policies. To keep it, add --object-model {quote(str(path))}"
            )
            return
        if path is not None:
            self.objects = ObjectExport(path, self.state, self.origin)
            warn_if_trained_on_held_out("object model", self.objects.checkpoint, self.checkpoint)

    def load_reward_model(self, given: str | None) -> None:
        path = bundle.bundled_reward_model(self.earlier)
        if given is not None:
            path = Path(given)
        if path is not None:
            self.reward = RewardExport(path, self.origin)

    def load_codec(self, vae: str | None, device: torch.device) -> None:
        moved_to = vae or self.settings["vae"]
        try:
            self.codec = load_recorded_codec(self.origin.vae or {}, self.inputs.channels, moved_to, "--vae").to(device)
        except UserError as error:
            if vae is not None or bundle.bundled_vae(self.checkpoint) is not None:
                raise
            warn(f"The export holds no VAE, so it makes no pictures without one. {error}")

    def add_dataset(self, name: str | None, inputs: InputSpec, footage: bool) -> None:
        if self.cache is None and self.earlier is not None:
            starts = bundle.read_starts(self.earlier, name)
            if not footage:
                return
            # Another state model may have other columns, so its starts come from the cache if that is in reach.
            remakes_starts = self.has_new_state_model and not is_hidden(self.origin.cache)
            if starts and not remakes_starts:
                if self.has_new_state_model:
                    warn("The export's starts have no state, since the data is out of reach. --cache names its cache.")
                    starts = [start.with_state(None) for start in starts]
                else:
                    self.evaluation_starts = read_evaluation_starts(self.earlier)
                self.starts[name] = starts
                self._write_references(bundle.read_references(self.earlier, name), name)
                if starts[0].cameras is None and self.origin.of_dataset(name).dataset_root is not None:
                    warn("That export has only small pictures. For sharp ones, export its checkpoint, or give --cache.")
                videos = self.earlier / bundle.VIDEO_FOLDER
                if videos.is_dir():
                    shutil.copytree(videos, self.folder / bundle.VIDEO_FOLDER, dirs_exist_ok=True)
                return
        try:
            self._add_from_cache(name, inputs, footage)
        except UserError as error:
            if footage or self.cache is not None:
                raise
            if inputs.text_dim:
                whose = f" of {name}" if name else ""
                warn(f"The export holds no tasks{whose}. {error}")

    def _add_from_cache(self, name: str | None, inputs: InputSpec, footage: bool) -> None:
        trained = self.origin.of_dataset(name)
        store = open_store(trained, self.cache)
        trained.require_compatible(store.origin)
        trained = renumbered(trained, recorded_split(self.checkpoint), store)
        tasks: dict[str, Tensor] = {}
        if footage:
            self.starts[name], tasks = starts_and_tasks(store, trained, inputs, self.codec)
            if self.state is not None:
                self.starts[name] = self.state.with_states(self.starts[name], store.origin)
            if name is None and all(start.cameras is not None for start in self.starts[name]):
                state_keys = None if self.state is None else self.state.model.columns.state_keys
                self.evaluation_starts = held_out_starts(store.origin, trained, state_keys)
            _write_videos(self.folder, name, store.origin, self.starts[name])
            self._write_references(reference_frames(store, trained, recorded_split(self.checkpoint)), name)
        elif inputs.text_dim:
            _, tasks = training_tasks(store, trained)
        self.tasks.update(tasks)
        names = action_names(store.origin) or trained.action_names
        self.origin = self.origin.with_dataset(
            name,
            action_names=names,
            held_out=trained.held_out,
            trained_on=trained.trained_on,
            camera_sizes=trained.camera_sizes or _camera_sizes(store.origin, self.starts.get(name, ())),
        )

    def _write_references(self, references: Mapping[str, ReferenceFrames], dataset: str | None) -> None:
        if references:
            bundle.write_references(self.folder, references, dataset)

    def finish(self) -> None:
        """Write the remaining files. The config comes last, and marks the export as complete."""
        encoder = self.settings["text_encoder"]
        if not encoder and self.origin.text:
            encoder = self.origin.text.get("text_encoder", {}).get("name")
        if self.inputs.text_dim and encoder and not is_hub_name(encoder):
            warn(
                "The text encoder is not copied. Without it (--text-encoder), only the training tasks work as prompts."
            )
        for name, starts in self.starts.items():
            bundle.write_starts(self.folder, starts, name)
        if self.tasks:
            bundle.write_tasks(self.folder, self.tasks)
        for part in (self.state, self.objects, self.reward):
            if part is not None:
                part.write(self.folder)
        write_for_policies(self.folder, self.evaluation_starts)
        if self.codec is not None:
            is_copied = self.codec.export(self.folder / bundle.VAE_FOLDER)
            vae_name = bundle.VAE_FOLDER if is_copied else self.codec.name
            self.origin = self.origin.with_vae_at(vae_name)
            self.settings["vae"] = None
        header = dict(self.checkpoint[KEY])
        header[PROVENANCE_KEY] = provenance_of(self.checkpoint)
        header["origin"] = self.origin.to_dict()
        header["episode_split"] = by_fingerprints(recorded_split(self.checkpoint), self.origin, self.cache)
        WorldModel.export({**self.checkpoint, KEY: header, "hyper_parameters": self.settings}, self.folder)


def _camera_sizes(cached: DataMetadata, starts: Sequence[bundle.Start]) -> list[list[int]] | None:
    """Return the cameras' sizes for a checkpoint of version 0.1 or 0.2, which recorded none."""
    for start in starts:
        if start.cameras is not None:
            return [list(pixels.shape[:2]) for pixels in start.cameras.values()]
    return cached.camera_sizes


def describe_parts(folder: Path) -> str:
    """List what the export holds besides footage."""
    parts = ["the weights"]
    if (folder / bundle.VAE_FOLDER).is_dir():
        parts.append("the VAE")
    if bundle.bundled_state_model(folder) is not None:
        parts.append("the state model")
    if bundle.bundled_object_model(folder) is not None:
        parts.append("the object model")
    if bundle.bundled_reward_model(folder) is not None:
        parts.append("the reward model")
    tasks = bundle.read_tasks(folder)
    if tasks:
        parts.append(f"the texts of {len(tasks)} task(s)")
    *others, last = parts
    return f"{', '.join(others)} and {last}" if others else last


def _write_videos(folder: Path, dataset: str | None, origin: DataMetadata, starts: Sequence[bundle.Start]) -> None:
    """Write the ground-truth videos that `litloom play` shows beside a replay. Built-in data is rendered on demand."""
    if origin.dataset_root is None:
        return
    for start in starts:
        if start.actions is None:
            continue
        recorded_steps = len(start.actions) // origin.rows_per_latent
        most_steps = (VIDEO_PICTURES - 1) // origin.time_stride
        latents = 1 + min(recorded_steps, most_steps)
        with suppress(UserError):  # `starts_and_tasks` has already warned if the source is unavailable.
            pictures = true_pictures(origin, start.episode, latents)
            write_video(bundle.start_video(folder, start.episode, dataset), pictures, origin.picture_fps)
