"""Latents of the built-in room, which are rendered on demand and need neither a VAE nor a cache."""

from collections.abc import Sequence

import numpy as np
import torch

from ...lit_models.encoding.codec import PoolingCodec
from ...lit_models.encoding.layouts import compose, read_resized
from ...lit_models.world.data.origin import DataMetadata
from ..encoding.cache import denormalize_intrinsics
from ..sources import built_in
from ..sources.hashing import episode_fingerprints
from .store import LatentStore


class RoomLatents(LatentStore):
    """The room, or with `rooms` a new one for each episode, at 32×32 and pooled to latents of 3×8×8."""

    def __init__(self, episodes: int, rooms: bool = False) -> None:
        super().__init__()
        self.room = built_in(rooms, episodes)
        self.episodes = list(range(episodes))
        vae = {"name": "pooling", "fingerprint": "pooling", "time_stride": 4, "space_stride": 4}
        mode = "frames" if rooms else "clip"
        self.origin = DataMetadata.from_dict(
            {
                "mode": mode,
                "vae": vae,
                "height": self.room.height,
                "width": self.room.width,
                "views": self.room.cameras,
                **self.room.settings(),
            }
        )

    def fingerprints(self, episodes: Sequence[int]) -> dict[int, list[str]]:
        return {episode: episode_fingerprints(self.room, episode, views=[]) for episode in episodes}

    def read(self, episode: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        room = self.room
        length = room.lengths[episode]
        frames = room.frames(episode, "camera", 0, length)
        video = compose([read_resized(frames, length, room.height, room.width)])
        if self.origin.causal:
            channels_first = video.transpose(0, 1)
            encoded = PoolingCodec().encode_piece(channels_first[None], {})
            latents = encoded[0].transpose(0, 1)
        else:
            latents = PoolingCodec().encode_frames(video)
        controls = denormalize_intrinsics(room.controls(episode), room.height, room.width)
        return latents.to(torch.float16).numpy(), controls
