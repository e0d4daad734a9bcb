"""Episodes of latents with their controls, a row for each latent: from a cache, or from the built-in room."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..lit_models.core.errors import UserError, warn
from ..lit_models.encoding.codec import PoolingCodec
from ..lit_models.world.cameras import labels_from_poses
from .cache import Cache, in_pixels, time_stride
from .composite import compose, take_resized
from .episode_lists import format_episodes
from .sources import Room
from .text_cache import TextCache

Episode = dict[str, np.ndarray]
"""A `WorldBatch` of one whole episode without the batch axis, and with poses in float64."""

OPEN_EPISODES = 16_384
"""How many episodes stay mapped. Linux allows a process about 65,000 maps."""


def align(controls: Mapping[str, np.ndarray], latents: int, stride: int) -> Episode:
    """Turn rows for each video frame into rows for each latent.

    The action in row t is taken after frame t, so a latent gets the `stride` actions that lead to it side by side (of
    labels, the last), and the first latent gets none. Everything else is that of the latent's last frame.
    """
    used = 1 + (latents - 1) * stride
    aligned = {key: rows[:used:stride] for key, rows in controls.items() if key != "action"}
    if "action" in controls:
        rows = controls["action"]
        leading = np.concatenate([np.zeros_like(rows, shape=(stride, *rows.shape[1:])), rows[: used - 1]])
        vectors = rows.ndim > 1 or rows.dtype.kind == "f"
        aligned["action"] = (
            leading.reshape(latents, -1).astype(np.float32) if vectors else leading[stride - 1 :: stride]
        )
        aligned["action_mask"] = np.arange(latents) > 0
    return aligned


class LatentStore:
    """Opens episodes on demand.

    Attributes:
        origin: Where the latents are and how they were made, as a checkpoint keeps it.
        episodes: Their numbers, ascending.
    """

    origin: dict[str, Any]
    episodes: list[int]

    def __init__(self, frame_stride: int = 1) -> None:
        self.frame_stride = frame_stride
        self._open: dict[int, Episode] = {}
        self.text: dict[int | None, np.ndarray] = {}
        """Each loaded task's real tokens [n,D], and under None the empty prompt's."""
        self.text_shape = (0, 0)

    def load_text(self, episodes: Iterable[int]) -> None:
        """Read the embeddings of these episodes' tasks, if there are any."""

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is not forked maps the files anew, instead of receiving copies."""
        return vars(self) | {"_open": {}}

    def read(self, episode: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The latents, and the controls for each video frame."""
        raise NotImplementedError

    def __getitem__(self, episode: int) -> Episode:
        if episode not in self._open:
            if len(self._open) >= OPEN_EPISODES:
                del self._open[next(iter(self._open))]
            latents, controls = self.read(episode)
            latents = latents[:: self.frame_stride]
            rows = align(controls, len(latents), time_stride(self.origin) * self.frame_stride)
            given = "action" in rows and (rows["action"].ndim > 1 or self.frame_stride == 1)
            if "w2c" in rows and not given:
                rows |= {"action": labels_from_poses(rows["w2c"]), "action_mask": np.arange(len(latents)) > 0}
            if "intrinsic" in rows:
                rows["intrinsic"] = rows["intrinsic"] / [[self.origin["width"]], [self.origin["height"]], [1]]
            self._open[episode] = {"video": latents, **rows}
        return self._open[episode]


class CachedLatents(LatentStore):
    def __init__(self, root: Path, frame_stride: int = 1) -> None:
        super().__init__(frame_stride)
        self.cache = Cache(root)
        if not root.exists():
            raise UserError(f"{root} does not exist. Give a cache folder, which `litloom cache` writes.")
        self.episodes = self.cache.episodes()
        if not self.episodes:
            raise UserError(
                f"{root} is not a latent cache: it has no latents/episode_XXXXXX.npy. "
                "Make one with `litloom cache --what latents`."
            )
        self.origin = {"cache": str(root.resolve()), "frame_stride": frame_stride, **self.cache.settings()}
        if frame_stride > 1 and self.origin["mode"] == "clip":
            raise UserError(f"frame_stride needs a cache in frames mode: the latents of {root} depend on one another.")
        if holes := set(self.cache.requested_episodes()) - set(self.episodes):
            warn(
                f"{root} lacks {len(holes)} episode(s) that it was asked for ({format_episodes(holes)[:80]}). "
                "Run `litloom cache` again, to add them or with --episodes that leave them out."
            )

    def load_text(self, episodes: Iterable[int]) -> None:
        text = TextCache(self.cache)
        if not text.path.exists():
            return
        rows = {episode: self[episode].get("task_index") for episode in episodes}
        if all(tasks is None for tasks in rows.values()):
            warn(f"{text.path} is not used, since no controls say which task a frame has. `litloom cache` adds them.")
            return
        used = {
            task: episode for episode, tasks in rows.items() if tasks is not None for task in np.unique(tasks).tolist()
        }
        self.text, found = text.read(used), text.describe()
        if unknown := sorted(used.keys() - self.text.keys()):
            raise UserError(
                f"Episode {used[unknown[0]]} has task {unknown[0]}, which {text.path} lacks. "
                "Run `litloom cache --what text` again."
            )
        self.text_shape = found["length"], found["width"]
        self.origin["text"] = self.cache.header().get("text", {}) | {"max_text_tokens": found["length"]}

    def read(self, episode: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        latents, controls = self.cache.latents(episode), self.cache.controls(episode)
        if not controls and self.origin.get("vae", {}).get("fingerprint"):
            raise UserError(f"{self.cache.controls_path(episode)} is missing. Run `litloom cache` again.")
        for key, rows in controls.items():
            if 1 + (len(rows) - 1) // time_stride(self.origin) != len(latents):
                raise UserError(
                    f"{self.cache.controls_path(episode)} has {len(rows)} rows of {key}, which do not fit the "
                    f"{len(latents)} latents of episode {episode}. Delete both files and run `litloom cache` again."
                )
        return latents, controls


class RoomLatents(LatentStore):
    """The room at 32×32, pooled to latents of 3×8×8."""

    def __init__(self, episodes: int) -> None:
        super().__init__()
        self.room, self.episodes = Room(episodes), list(range(episodes))
        vae = {"name": "pooling", "fingerprint": "pooling", "time_stride": 4, "space_stride": 4}
        self.origin = {"cache": None, "dataset_root": None, "mode": "clip", "vae": vae, **self.room.settings()}
        self.origin |= {"height": self.room.height, "width": self.room.width, "views": self.room.cameras}

    def read(self, episode: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        room, length = self.room, self.room.lengths[episode]
        video = compose([take_resized(room.frames(episode, "camera", 0, length), length, room.height, room.width)])
        latents = PoolingCodec().encode_piece(video.transpose(0, 1)[None], {})[0].transpose(0, 1)
        return latents.to(torch.float16).numpy(), in_pixels(room.controls(episode), room.height, room.width)
