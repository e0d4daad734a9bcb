"""Flow matching (Lipman et al., 2023, arXiv 2210.02747) on x_σ = (1−σ)·x + σ·ε."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from .batch import Controls, Memory
from .chunks import Chunking, Past
from .patch_loss import patch_errors

Prediction = Literal["velocity", "clean"]
"""The network's output: ε − x, or x."""


def per_frame(values: Tensor) -> Tensor:
    """[B,T] to a shape that broadcasts over latents [B,T,C,H,W]."""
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

    def past(self, clean: Tensor, controls: Controls, generate: Tensor, normal: Tensor, noise: Tensor | None) -> Past:
        """The clip as memory. With `memory_noise` each chunk gets its own level, from its first frame's `normal`."""
        if self.memory_noise is None or noise is None:
            return Past(clean, torch.full_like(normal, self.clean_timestep), controls)
        low, high = self.memory_noise
        chunks = self.chunking.cut(clean.shape[1])
        draws = torch.cat([normal[:, chunk.start, None].expand_as(normal[:, chunk]) for chunk in chunks], dim=1)
        sigma = (low + (high - low) * torch.special.ndtr(draws)) * generate
        return Past(torch.lerp(clean, noise, per_frame(sigma)), self.timestep(sigma, generate), controls)

    def errors(
        self, network: nn.Module, clean: Tensor, controls: Controls, generate: Tensor, normal: Tensor, noise: Tensor
    ) -> "Denoising":
        """The clip's chunks, ready to be noised and run."""
        levels = shifted(normal.sigmoid(), self.sigma_shift)
        if self.sigma_distribution != "logit_normal":
            levels = torch.special.ndtr(normal) if self.sigma_distribution == "uniform" else torch.ones_like(normal)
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

    def __call__(self, frames: slice, memory: Sequence[Memory]) -> Tensor:
        return self._run(frames, memory)[0]

    def with_deviation(self, frames: slice, memory: Sequence[Memory]) -> tuple[Tensor, Tensor]:
        """Also the predicted clean latents less the true ones, which is 0 for given frames."""
        errors, miss, sigma = self._run(frames, memory)
        scale = -sigma if self.flow.prediction == "velocity" else self.generate[:, frames].to(miss.dtype)
        return errors, per_frame(scale) * miss

    def _run(self, frames: slice, memory: Sequence[Memory]) -> tuple[Tensor, Tensor, Tensor]:
        flow, x, epsilon, scored = self.flow, self.clean[:, frames], self.noise[:, frames], self.generate[:, frames]
        sigma = self.levels[:, frames.start if flow.sigma_per_chunk else 0, None] * scored
        noisy = torch.lerp(x, epsilon, per_frame(sigma))
        output = self.network(noisy, flow.timestep(sigma, scored), self.controls.frames(frames), memory).to(x.dtype)
        miss = output - (epsilon - x if flow.prediction == "velocity" else x)
        errors = miss.square().mean(dim=(2, 3, 4))
        if self.patch_loss_share and torch.is_grad_enabled():  # Frames without gradients only lead up to the scored.
            patches = patch_errors(output.flatten(0, 1), x.flatten(0, 1)).view_as(errors)
            errors = torch.lerp(errors, patches, self.patch_loss_share)
        return (errors * scored).sum(dim=1), miss, sigma
