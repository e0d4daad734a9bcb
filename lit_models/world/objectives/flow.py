"""Flow matching (Lipman et al., 2023, arXiv 2210.02747) on x_σ = (1−σ)·x + σ·ε."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from ..batch import Controls, KVCache
from ..context.chunks import Chunking, Context
from ..networks.transformer.layerwise import ClipLayout
from .patch_loss import patch_errors

Prediction = Literal["velocity", "clean"]
"""The network's output: ε − x, or x."""


def per_frame(values: Tensor) -> Tensor:
    """Reshape [B,T] so that it broadcasts over latents [B,T,C,H,W]."""
    return values[..., None, None, None]


def shifted(u: Tensor, shift: float) -> Tensor:
    """Move noise levels in [0,1] towards 1 (Esser et al., 2024, arXiv 2403.03206)."""
    return shift * u / (1 + (shift - 1) * u)


def sampling_sigmas(steps: int, shift: float) -> list[float]:
    """The steps + 1 noise levels of Euler's method, from 1 to 0."""
    return shifted(torch.linspace(1, 0, steps + 1, dtype=torch.float64), shift).tolist()


@dataclass(frozen=True)
class Flow:
    """How frames are noised and denoised. The attributes are `WorldModel`'s arguments of the same names."""

    chunking: Chunking
    prediction: Prediction = "velocity"
    clean_timestep: float = 0.0
    sigma_distribution: str = "uniform"
    sigma_shift: float = 3.0
    sigma_per_chunk: bool = False
    memory_noise: tuple[float, float] | None = None

    def timestep(self, sigma: Tensor, generate: Tensor) -> Tensor:
        return torch.where(generate, 1000 * sigma, self.clean_timestep)

    def context(
        self, clean: Tensor, controls: Controls, generate: Tensor, normal: Tensor, noise: Tensor | None
    ) -> Context:
        """Return the clip as context. With `memory_noise`, a chunk's level comes from its first frame's `normal`."""
        if self.memory_noise is None or noise is None:
            return Context(clean, torch.full_like(normal, self.clean_timestep), controls)
        low, high = self.memory_noise
        chunks = self.chunking.cut(clean.shape[1])
        draws = torch.cat([normal[:, chunk.start, None].expand_as(normal[:, chunk]) for chunk in chunks], dim=1)
        sigma = (low + (high - low) * torch.special.ndtr(draws)) * generate
        return Context(torch.lerp(clean, noise, per_frame(sigma)), self.timestep(sigma, generate), controls)

    def errors(
        self, network: nn.Module, clean: Tensor, controls: Controls, generate: Tensor, normal: Tensor, noise: Tensor
    ) -> "Denoising":
        """Compute the noise levels from `normal`, and return the `Denoising` that gives each chunk's errors."""
        levels = shifted(normal.sigmoid(), self.sigma_shift)
        if self.sigma_distribution != "logit_normal":
            if self.sigma_distribution == "uniform":
                levels = torch.special.ndtr(normal)
            else:
                levels = torch.ones_like(normal)
        return Denoising(self, network, clean, controls, generate, levels, noise)


@dataclass(frozen=True)
class Denoising:
    """A training clip with its noise. Calling it runs one chunk, and sums its generated frames' squared errors, [B]."""

    flow: Flow
    network: nn.Module
    clean: Tensor
    controls: Controls
    generate: Tensor
    levels: Tensor
    noise: Tensor
    patch_loss_share: float = 0.0
    huber_delta: float | None = None

    def __call__(self, frames: slice, kv_cache: Sequence[KVCache]) -> Tensor:
        return self._run(frames, kv_cache)[0]

    def with_deviation(self, frames: slice, kv_cache: Sequence[KVCache]) -> tuple[Tensor, Tensor]:
        """Return the errors, and the predicted minus the true clean latents, which is 0 for conditioning frames."""
        errors, residual, sigma = self._run(frames, kv_cache)
        if self.flow.prediction == "velocity":
            scale = -sigma
        else:
            scale = self.generate[:, frames].to(residual.dtype)
        return errors, per_frame(scale) * residual

    def layerwise(self, context: Context) -> Tensor:
        """Return the errors summed over all chunks, from one pass of the network."""
        chunking = self.flow.chunking
        chunks = chunking.cut(self.clean.shape[1])
        first = next(number for number, chunk in enumerate(chunks) if chunking.predicts(chunk, context))
        layout = ClipLayout(chunks, first, chunking.window)
        sigma = torch.cat([self._sigma(chunk) for chunk in chunks[first:]], dim=1)
        pairs = zip(context[:2], self._noisy(layout.noisy, sigma), strict=True)
        latents, timestep = (torch.cat([clean[:, layout.clean], noisy], dim=1) for clean, noisy in pairs)
        return self._errors(layout.noisy, self.network(latents, timestep, self.controls, layout=layout))[0]

    def _run(self, frames: slice, kv_cache: Sequence[KVCache]) -> tuple[Tensor, Tensor, Tensor]:
        sigma = self._sigma(frames)
        output = self.network(*self._noisy(frames, sigma), self.controls.frames(frames), kv_cache)
        return *self._errors(frames, output), sigma

    def _sigma(self, chunk: slice) -> Tensor:
        return self.levels[:, chunk.start if self.flow.sigma_per_chunk else 0, None] * self.generate[:, chunk]

    def _noisy(self, frames: slice, sigma: Tensor) -> tuple[Tensor, Tensor]:
        """The noisy latents, and their timesteps."""
        noisy = torch.lerp(self.clean[:, frames], self.noise[:, frames], per_frame(sigma))
        return noisy, self.flow.timestep(sigma, self.generate[:, frames])

    def _errors(self, frames: slice, output: Tensor) -> tuple[Tensor, Tensor]:
        x = self.clean[:, frames]
        output = output.to(self.clean.dtype)
        residual = output - (self.noise[:, frames] - x if self.flow.prediction == "velocity" else x)
        delta = self.huber_delta
        if delta is None:
            errors = residual.square().mean(dim=(2, 3, 4))
        else:
            errors = 2 * delta * ((residual.square().mean(dim=2) + delta**2).sqrt() - delta).mean(dim=(2, 3))
        # Frames that run without gradients are only context for the scored frames.
        if self.patch_loss_share and torch.is_grad_enabled():
            patches = patch_errors(output.flatten(0, 1), x.flatten(0, 1)).view_as(errors)
            errors = torch.lerp(errors, patches, self.patch_loss_share)
        return (errors * self.generate[:, frames]).sum(dim=1), residual
