"""The extra files that make a world model's export self-contained: the VAE, further models, footage and tasks."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...core.io.checkpoint import FOLDER_KEY, KEY, read_safetensors, write_safetensors
from ...core.io.export_paths import is_hidden
from ...encoding import clean_text
from ..data.origin import DataMetadata
from ..rendering.references import ReferenceFrames

Value = TypeVar("Value")

VAE_FOLDER = "vae"
STATE_FOLDER = "state"
OBJECTS_FOLDER = "objects"
REWARD_FOLDER = "reward"
VIDEO_FOLDER = "videos"
STARTS_FILE = "starts.safetensors"
REFERENCES_FILE = "reference_frames.safetensors"
TASKS_FILE = "tasks.safetensors"
CACHE_FOLDER = "cache"


class _StartFields(NamedTuple):
    picture: np.ndarray
    actions: np.ndarray | None
    prompt: str | None
    episode: int


class Start(_StartFields):
    """The beginning of a recorded episode.

    Attributes:
        picture: The first frame at the model's size, uint8 [h,w,3].
        actions: The raw actions from that frame on, as vectors [N,A] or labels [N]. None if the data has no actions.
        prompt: The episode's task, for a model that takes text.
        episode: The episode's index in the data set.
        cameras: Each camera's first picture at its own size, by name, or None if the export has only `picture`. It is
            no part of the tuple, so a copy with another `picture` does not keep it.
        state: The robot's state at that picture, float32 [S], or None if the export has none. It is no part of the
            tuple either.
    """

    cameras: dict[str, np.ndarray] | None = None
    state: np.ndarray | None = None

    def with_cameras(self, cameras: dict[str, np.ndarray] | None) -> "Start":
        start = copy.copy(self)
        start.cameras = cameras
        return start

    def with_state(self, state: np.ndarray | None) -> "Start":
        start = copy.copy(self)
        start.state = state
        return start

    def _replace(self, /, **fields: Any) -> "Start":  # type: ignore[misc]
        start = super()._replace(**fields)
        if "picture" in fields:
            return start
        return start.with_cameras(self.cameras).with_state(self.state)


def export_folder(checkpoint: Mapping[str, Any]) -> Path | None:
    """Return the folder that the checkpoint was read from if it is an export, and otherwise None."""
    if FOLDER_KEY not in checkpoint:
        return None
    return Path(checkpoint[FOLDER_KEY])


def bundled_vae(checkpoint: Mapping[str, Any]) -> Path | None:
    """Return the export's own VAE folder, or None. Only a bundled VAE is recorded by a bare folder name."""
    folder = export_folder(checkpoint)
    record = checkpoint[KEY]["origin"].get("vae", {})
    if folder is not None and record.get("name") == VAE_FOLDER:
        return folder / VAE_FOLDER
    return None


def bundled_state_model(export: Path | None) -> Path | None:
    return _part(export, STATE_FOLDER)


def bundled_object_model(export: Path | None) -> Path | None:
    return _part(export, OBJECTS_FOLDER)


def bundled_reward_model(export: Path | None) -> Path | None:
    return _part(export, REWARD_FOLDER)


def _part(export: Path | None, name: str) -> Path | None:
    """Return the export's folder of that name, if it has one."""
    if export is None or not (export / name).is_dir():
        return None
    return export / name


def stored_origin(checkpoint: Mapping[str, Any]) -> DataMetadata:
    """Return the checkpoint's record of its data, with the places of what lies in or beside an export."""
    origin = DataMetadata.from_dict(checkpoint[KEY]["origin"])
    folder = export_folder(checkpoint)
    if folder is not None and is_hidden(origin.cache) and _is_cache_of(folder.parent / CACHE_FOLDER, origin):
        origin = replace(origin, cache=str(folder.parent / CACHE_FOLDER))
    vae = bundled_vae(checkpoint)
    if vae is None:
        return origin
    return origin.with_vae_at(str(vae))


def _is_cache_of(cache: Path, origin: DataMetadata) -> bool:
    """Return whether this is the model's cache. An export has no paths, and the demo keeps its cache beside it."""
    try:
        settings = json.loads((cache / "cache.json").read_bytes())["latents"]
        found = settings["vae"]["fingerprint"], settings["views"], settings.get("layout")
    except (OSError, ValueError, KeyError, TypeError):
        return False
    episodes = sum(1 for _ in cache.glob("latents/episode_*.npy"))
    expected = (origin.vae or {}).get("fingerprint"), origin.views, origin.layout
    return found == expected and episodes == origin.episodes


def json_tensor(value: Any) -> Tensor:
    """Encode a value as JSON in a byte tensor, because a safetensors header has a size limit."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def starts_file(folder: Path, dataset: str | None) -> Path:
    if dataset is None:
        return folder / STARTS_FILE
    return folder / f"{dataset}.{STARTS_FILE}"


def start_video(folder: Path, episode: int, dataset: str | None = None) -> Path:
    return folder / VIDEO_FOLDER / f"{dataset or 'episode'}_{episode:06d}.mp4"


def write_starts(folder: Path, starts: Sequence[Start], dataset: str | None = None) -> None:
    tensors = {"episodes_and_prompts": json_tensor([(start.episode, start.prompt) for start in starts])}
    for start in starts:
        tensors[f"{start.episode}.picture"] = torch.tensor(start.picture)
        if start.actions is not None:
            tensors[f"{start.episode}.actions"] = torch.tensor(start.actions)
        if start.state is not None:
            tensors[f"{start.episode}.state"] = torch.tensor(start.state)
        for name, pixels in (start.cameras or {}).items():
            tensors[f"{start.episode}.cameras.{name}"] = torch.tensor(pixels)
    write_safetensors(starts_file(folder, dataset), tensors)


def read_starts(folder: Path | None, dataset: str | None = None) -> list[Start]:
    if folder is None:
        return []
    path = starts_file(folder, dataset)
    if not path.exists():
        return []
    arrays = {key: tensor.numpy().copy() for key, tensor in read_safetensors(path).items()}
    starts = []
    for episode, prompt in json.loads(arrays["episodes_and_prompts"].tobytes()):
        cameras = _under(f"{episode}.cameras.", arrays)
        actions = arrays.get(f"{episode}.actions")
        start = Start(arrays[f"{episode}.picture"], actions, prompt, episode)
        starts.append(start.with_cameras(cameras or None).with_state(arrays.get(f"{episode}.state")))
    return starts


def _under(prefix: str, values: Mapping[str, Value]) -> dict[str, Value]:
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def references_file(folder: Path, dataset: str | None) -> Path:
    if dataset is None:
        return folder / REFERENCES_FILE
    return folder / f"{dataset}.{REFERENCES_FILE}"


def write_references(folder: Path, references: Mapping[str, ReferenceFrames], dataset: str | None = None) -> None:
    tensors = {"cameras": json_tensor(list(references))}
    for number, frames in enumerate(references.values()):
        tensors.update({f"{number}.{key}": tensor for key, tensor in frames.tensors().items()})
    write_safetensors(references_file(folder, dataset), tensors, copy=False)


def read_references(folder: Path | None, dataset: str | None = None) -> dict[str, ReferenceFrames]:
    """Return the reference frames of each camera that has any, by its name."""
    if folder is None or not references_file(folder, dataset).exists():
        return {}
    tensors = read_safetensors(references_file(folder, dataset))
    names = json.loads(tensors["cameras"].numpy().tobytes())
    return {name: ReferenceFrames(**_under(f"{number}.", tensors)) for number, name in enumerate(names)}


def write_tasks(folder: Path, tasks: Mapping[str, Tensor]) -> None:
    """Write each task's text embedding [n,D], without padding."""
    tensors = {str(number): tokens for number, tokens in enumerate(tasks.values())}
    write_safetensors(folder / TASKS_FILE, tensors | {"texts": json_tensor(list(map(clean_text, tasks)))})


def read_tasks(folder: Path | None) -> dict[str, Tensor]:
    if folder is None or not (folder / TASKS_FILE).exists():
        return {}
    tensors = read_safetensors(folder / TASKS_FILE)
    return {text: tensors[str(number)] for number, text in enumerate(json.loads(tensors["texts"].numpy().tobytes()))}
