"""What all tabs share: the simulator, its controls, and the episodes to start from."""

import base64
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...datamodules.formats.image_files import open_image, read_image
from ...datamodules.formats.video_files import read_frames
from ...datamodules.formats.video_index import index_video
from ...datamodules.world.store import open_store
from ...lit_models import Simulator
from ...lit_models.core.errors import UserError, warn
from ...lit_models.encoding import clean_text
from ...lit_models.world.bundle import Start, start_video
from ..world_starts import action_names, starts_and_tasks, true_pictures
from .controls import Controls

UPLOAD_BYTES, UPLOAD_PIXELS = 16 * 2**20, 50_000_000
PROMPT_CHARACTERS, LISTED_TASKS = 2000, 100


def to_jpeg(picture: np.ndarray) -> bytes:
    Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return file.getvalue()


def data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def read_upload(content: bytes) -> np.ndarray:
    with open_image(content, "The upload") as image:
        if image.width * image.height > UPLOAD_PIXELS:
            raise UserError(f"The picture has {image.width}×{image.height} pixels, and the limit is {UPLOAD_PIXELS:,}.")
    return read_image(content, "The upload")


class ServedModel:
    """The model that the server plays. Start frames come from an export, a checkpoint's cache, or `cache` if given."""

    def __init__(self, simulator: Simulator, path: Path, cache: str | None = None) -> None:
        self.simulator, self.path, self.origin = simulator, path, simulator.model.origin
        model, inputs = simulator.model, simulator.model.normalizer.inputs
        self.starts, self._source, self._exported = simulator.starts, self.origin, cache is None
        if cache is not None or not self.starts:
            try:
                store = open_store(self.origin, cache)
                self.starts, tasks = starts_and_tasks(store, self.origin, inputs, model.codec())
                model.encoders.tasks = {**model.encoders.tasks, **{clean_text(t): rows for t, rows in tasks.items()}}
                self._source = store.origin
            except UserError as error:
                if cache is not None:
                    raise
                warn(f"There are no starting pictures, so upload one. {error}")
        names = self.origin.action_names or action_names(self._source)
        self.controls, self.reads_text = Controls(simulator.action_reader, names, self.starts), bool(inputs.text_dim)

    def can_replay(self, start: Start | None) -> bool:
        """Return whether the start has enough actions to replay.

        A start holds only one kind of action, so a model that takes both vectors and camera commands cannot replay.
        """
        both = self.controls.width and self.controls.camera
        rows = 0 if start is None or start.actions is None or both else len(start.actions)
        return rows >= self.simulator.rows_per_chunk

    def truth(self, start: Start) -> Iterator[np.ndarray]:
        """Yield the episode's true frames from the source video, or else from the export.

        Yield nothing without either.
        """
        assert start.actions is not None
        try:
            yield from true_pictures(self._source, start.episode, 1 + len(start.actions) // self.origin.rows_per_latent)
        except UserError:
            if self._exported and (path := start_video(self.path, start.episode, self.origin.dataset_name)).exists():
                yield from read_frames(path, 0, index_video(path).frames)

    def describe(self) -> dict[str, Any]:
        """Return the description that the web page builds its interface from."""
        starts = [{"image": data_url(to_jpeg(start.picture)), "episode": start.episode} for start in self.starts]
        return {
            "name": "/".join(self.path.resolve().parts[-2:]),
            "keys": [key._asdict() for key in self.controls.keys],
            "sliders": self.controls.sliders,
            "starts": starts,
            "tasks": [task for task in self.simulator.model.encoders.tasks if task][:LISTED_TASKS],
            "prompt_characters": PROMPT_CHARACTERS if self.reads_text else 0,
            "upload_bytes": UPLOAD_BYTES,
        }
