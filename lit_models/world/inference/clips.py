"""Whole clips whose controls are known in advance, as `rollout`, `test` and the demo generate them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ...core.precision import autocast
from ..batch import given_frames
from ..data.prompts import with_text
from .decoding import Decoding
from .pictures import finite_uint8
from .sampling import Observation, Sampler

if TYPE_CHECKING:
    from ..module import WorldModel


@dataclass(frozen=True)
class ClipGenerator:
    """A simulator's model and settings, without an episode."""

    model: "WorldModel"
    sampler: Sampler
    decoding: Decoding
    low_precision: torch.dtype | None

    def generate(self, batch: Mapping[str, Any], seed: int = 0, retrieval: bool = True) -> Observation:
        """Generate a `WorldBatch`'s latents and features. Without `retrieval`, only the latest frames are read."""
        sampler = self.sampler if retrieval else self.sampler.without_retrieval()
        with autocast(self.model.device, self.low_precision):
            return sampler.clip(with_text(self.model, batch), given_frames(batch), seed)

    @torch.no_grad()
    def video(
        self, batch: Mapping[str, Tensor], latents: int, picture: Tensor | None = None, seed: int = 0
    ) -> Iterator[np.ndarray]:
        """Yield one clip's frames as uint8 [h,w,3] as they are generated, starting with the given ones.

        Args:
            batch: A `WorldBatch` of one clip. Its `video` is the given latents, and its controls go on beyond them.
            latents: The length of the clip, in latent frames.
            picture: The last given frame as the VAE's input, [1,3,H,W], whose detail is kept.
            seed: The seed of the noise.
        """
        device = self.model.device
        on_device = {key: values.to(device) for key, values in batch.items()}
        for key in on_device.keys() - {"video", "text", "text_mask"}:
            on_device[key] = on_device[key][:, :latents]
        if picture is not None:
            picture = picture.to(device)
        given = on_device["video"].shape[1]
        frames, decoder = self.decoding.start(on_device["video"], picture)
        yield from finite_uint8(frames[0])

        chunks = self.sampler.run(with_text(self.model, on_device), given, latents, seed)
        for frame_range in self.model.chunking.cut(latents):
            with autocast(device, self.low_precision):  # The VAE stays in float32.
                chunk = next(chunks)["video"]
            if frame_range.stop > given:
                already_shown = max(0, given - frame_range.start)
                yield from finite_uint8(decoder(chunk[:, already_shown:])[0])
