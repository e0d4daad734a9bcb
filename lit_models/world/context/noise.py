"""Noise on the frames that a chunk is predicted from, which makes a network tolerant of its own errors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..batch import per_frame

TIMESTEPS = 1000
"""The timestep of pure noise."""


@dataclass(frozen=True)
class ContextNoise:
    """The fields are `WorldModel`'s `clean_timestep` and `memory_noise`."""

    clean_timestep: float = 0.0
    levels: tuple[float, float] | None = None

    def timestep(self, sigma: Tensor, generate: Tensor) -> Tensor:
        """Return the timesteps [B,T] of frames at these noise levels. Those that are not generated are clean."""
        return torch.where(generate, TIMESTEPS * sigma, self.clean_timestep)

    def in_training(
        self, clean: Tensor, generate: Tensor, chunks: Sequence[slice], normal: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return a clip's latents and timesteps. Each chunk's level comes from its first frame's `normal` [B,T]."""
        if self.levels is None or noise is None:
            return clean, torch.full_like(normal, self.clean_timestep)
        low, high = self.levels
        uniform = torch.special.ndtr(first_of_each_chunk(normal, chunks))
        sigma = (low + (high - low) * uniform) * generate
        return torch.lerp(clean, noise, per_frame(sigma)), self.timestep(sigma, generate)

    def in_sampling(self, latents: Tensor, generate: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return a sampled chunk's latents and timesteps, at the lowest level that training had."""
        timestep = latents.new_full(generate.shape, self.clean_timestep)
        if self.levels is None:
            return latents, timestep
        lowest = self.levels[0]
        noised = torch.where(per_frame(generate), torch.lerp(latents, noise, lowest), latents)
        return noised, timestep.masked_fill(generate, TIMESTEPS * lowest)


def first_of_each_chunk(values: Tensor, chunks: Sequence[slice]) -> Tensor:
    """Give every frame of [B,T] the value of its chunk's first frame."""
    parts = [values[:, chunk.start, None].expand_as(values[:, chunk]) for chunk in chunks]
    return torch.cat(parts, dim=1)
