"""Flow matching (Lipman et al., 2023, arXiv 2210.02747) on x_σ = (1−σ)·x + σ·ε, for training and for sampling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from ..core.randomness import derive_seed, normal_rows
from .batch import Controls, Memory
from .chunks import Chunking, ChunkLoss, Past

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
    ) -> ChunkLoss:
        """A function that noises a chunk, runs it, and sums its generated frames' mean squared errors, [B]."""
        uniform = self.sigma_distribution == "uniform"
        levels = torch.special.ndtr(normal) if uniform else shifted(normal.sigmoid(), self.sigma_shift)

        def errors_of(frames: slice, memory: Sequence[Memory]) -> Tensor:
            x, epsilon, scored = clean[:, frames], noise[:, frames], generate[:, frames]
            sigma = levels[:, frames.start if self.sigma_per_chunk else 0, None] * scored
            noisy = torch.lerp(x, epsilon, per_frame(sigma))
            output = network(noisy, self.timestep(sigma, scored), controls.frames(frames), memory).to(x.dtype)
            target = epsilon - x if self.prediction == "velocity" else x
            return ((output - target).square().mean(dim=(2, 3, 4)) * scored).sum(dim=1)

        return errors_of

    def sample(
        self,
        network: nn.Module,
        given: Tensor,
        frames: int,
        controls: Controls,
        sigmas: Sequence[float],
        guidance: float,
        seed: int,
    ) -> Iterator[Tensor]:
        """Continue standardised latents [B,G,C,H,W] by Euler's method, and yield each chunk.

        With `guidance` other than 1, `controls` has 2B rows: the wanted ones, then those to move away from.
        """
        copies = 1 if guidance == 1 else 2

        def twice(x: Tensor) -> Tensor:
            return torch.cat([x] * copies)

        timestep = given.new_full((copies * len(given), frames), self.clean_timestep)
        if self.memory_noise is not None:
            timestep[:, given.shape[1] :] = 1000 * self.memory_noise[0]
        # Retrieval may want any earlier frame. A rolling cache reads only the latest chunk, so a ring of one is enough.
        ring = self.chunking.retrieval is None
        room = self.chunking.size if ring else frames
        past = Past(given.new_zeros(len(timestep), room, *given.shape[2:]), timestep, controls, ring)
        for chunk, memory in self.chunking.with_memory(network, past):
            known, own = given[:, chunk], controls.frames(chunk)
            shape = torch.Size([len(given), chunk.stop - chunk.start, *given.shape[2:]])
            seeds = [derive_seed(seed + row, "rollout", chunk.start) for row in range(len(given))]
            x, grain = (
                normal_rows(seeds, 2 * shape[1:].numel(), given.device).to(given).view(-1, 2, *shape[1:]).unbind(1)
            )
            x[:, : known.shape[1]] = known
            generate = (torch.arange(shape[1], device=x.device) >= known.shape[1]).expand(shape[:2])
            for sigma, next_sigma in pairwise(sigmas if known.shape[1] < shape[1] else ()):
                now = self.timestep(x.new_full(shape[:2], sigma), generate)
                output = network(twice(x), twice(now), own, memory).to(x.dtype)
                if copies == 2:
                    output = torch.lerp(output[len(x) :], output[: len(x)], guidance)
                velocity = output if self.prediction == "velocity" else (x - output) / sigma
                x = torch.where(per_frame(generate), x + (next_sigma - sigma) * velocity, x)
            yield x
            if self.memory_noise is not None:  # Memory gets the least noise that training gave it.
                x = torch.where(per_frame(generate), torch.lerp(x, grain, self.memory_noise[0]), x)
            past.latents[:, slice(shape[1]) if ring else chunk] = twice(x)
