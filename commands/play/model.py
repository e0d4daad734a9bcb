"""What all tabs share: the simulator, its controls, and the episodes to start from."""

import base64
import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...datamodules.formats.video_index import index_video
from ...datamodules.world.earlier_splits import renumbered
from ...datamodules.world.opening import open_store
from ...lit_models import Simulator
from ...lit_models.core.errors import UserError, warn
from ...lit_models.encoding import clean_text
from ...lit_models.world.data.prompts import default_prompt
from ...lit_models.world.rendering.renderer import tiled
from ...lit_models.world.weights.bundle import Start, start_video
from ..export.starts import action_names, starts_and_tasks, stored_pictures, true_pictures
from .controls import PlayerControls
from .uploads import TOO_MANY_BYTES, UPLOAD_BYTES
from .walk import built_in_room, usual_distance

PROMPT_CHARACTERS = 2000
LISTED_TASKS = 100
THUMBNAIL_SIDE = 192


def to_jpeg(picture: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue()


def data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def _thumbnail(start: Start, names: list[str]) -> str:
    picture = start.picture
    if start.cameras is not None:
        picture = tiled([start.cameras[name] for name in names])
    image = Image.fromarray(picture)
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return data_url(to_jpeg(np.asarray(image)))


class ServedModel:
    """The model that the server plays. Start frames come from an export, a checkpoint's cache, or `cache` if given.

    Attributes:
        tasks: The training tasks, which need no text encoder. The most frequent is first.
        views: The names of the cameras, if there are several.
        room: The built-in data, if the model was trained on it.
        usual_distance: How far a recorded episode's camera gets from its start.
    """

    def __init__(self, simulator: Simulator, path: Path, cache: str | None = None) -> None:
        self.simulator = simulator
        self.path = path
        self.origin = simulator.model.origin
        self.starts = simulator.starts
        self._source = self.origin
        self._exported = cache is None
        if cache is not None:
            self._read_cache(cache)
        elif not self.starts:
            try:
                self._read_cache(None)
            except UserError as error:
                warn(f"There are no starting pictures, so upload one. {error}")
        if self.starts:
            self._say_what_pictures_lack(self.starts[0])
        names = self.origin.action_names or action_names(self._source)
        self.controls = PlayerControls(simulator, names, self.starts)
        self.reads_text = bool(simulator.model.normalizer.inputs.text_dim)
        self.tasks = [task for task in simulator.model.encoders.tasks if task]
        self.views: list[str] = []
        if self.origin.views and len(self.origin.views) > 1:
            self.views = self.origin.views
        self.room = None
        if self.origin.pose_steps:
            self.room = built_in_room(self._source)
        self.usual_distance = usual_distance(self.origin, self.starts)

    def _read_cache(self, cache: str | None) -> None:
        model = self.simulator.model
        store = open_store(self.origin, cache)
        self.origin = renumbered(self.origin, model.episode_history.own, store)
        self.starts, tasks = starts_and_tasks(store, self.origin, model.normalizer.inputs, model.codec())
        embeddings = {clean_text(text): rows for text, rows in tasks.items()}
        model.encoders.tasks = {**model.encoders.tasks, **embeddings}
        self._source = store.origin

    def _say_what_pictures_lack(self, start: Start) -> None:
        renderer = self.simulator.renderer
        if start.cameras is not None:
            pictures = [start.cameras[name] for name in self.origin.camera_names]
            renderer = renderer.starting_from(pictures, start.picture)
        self.simulator.warn_if_without_references(renderer, start.picture)

    def default_prompt(self) -> str:
        """Return what an empty prompt box stands for. Raise `UserError` if the model needs a task's text."""
        return default_prompt(self.simulator.model, "a prompt in the box")

    def is_held_out(self, start: Start) -> bool:
        """A data set of one episode trains on its beginning, although the episode is listed as held out."""
        return start.episode in (self.origin.held_out or ()) and bool(self.origin.trained_on)

    def can_replay(self, start: Start | None) -> bool:
        """Return whether the start has enough actions to replay.

        A start holds only one kind of action, so a model that takes both vectors and camera commands cannot replay.
        """
        if start is None or start.actions is None:
            return False
        if self.controls.width and self.controls.camera:
            return False
        return len(start.actions) >= self.simulator.rows_per_chunk

    def truth(self, start: Start) -> Iterator[np.ndarray]:
        """Yield the episode's true frames from the export, or else from the source video, or else nothing."""
        assert start.actions is not None
        path = start_video(self.path, start.episode, self.origin.dataset_name)
        latents = 1 + len(start.actions) // self.origin.rows_per_latent
        with suppress(UserError):
            if self._exported and path.exists():
                yield from stored_pictures(path, self.origin, index_video(path).frames)
            else:
                yield from true_pictures(self._source, start.episode, latents)

    def describe(self) -> dict[str, Any]:
        """Return the description that the web page builds its interface from."""
        starts = []
        for start in self.starts:
            image = _thumbnail(start, self.origin.camera_names)
            starts.append({"image": image, "episode": start.episode, "held_out": self.is_held_out(start)})
        prompt_characters = PROMPT_CHARACTERS if self.reads_text else 0
        return {
            "name": "/".join(self.path.resolve().parts[-2:]),
            "size": self.simulator.size,
            "keys": [key._asdict() for key in self.controls.keys],
            "sliders": [slider._asdict() for slider in self.controls.sliders],
            "starts": starts,
            "can_replay": any(map(self.can_replay, self.starts)),
            "views": self.views,
            "tasks": self.tasks[:LISTED_TASKS],
            "prompt_characters": prompt_characters,
            "upload_bytes": UPLOAD_BYTES,
            "too_many_bytes": TOO_MANY_BYTES,
        }
