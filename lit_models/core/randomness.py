"""Seeds derived from the position in training, so that resuming or adding ranks needs no saved generator state."""

import hashlib
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor


def derive_seed(*parts: int | str) -> int:
    """Mix the parts into a 63-bit seed that is the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def run_seed(trainer: Trainer | None) -> int:
    """The seed that rank 0 gave `seed_everything`, or 0."""
    seed = int(os.environ.get("PL_GLOBAL_SEED", "0"))
    if trainer is None:
        return seed
    return trainer.strategy.broadcast(seed)


class _MPSGenerator:
    """Wraps the default MPS generator, which torch exposes only through functions."""

    def __init__(self) -> None:
        mps = torch.mps
        self.get_state = mps.get_rng_state
        self.set_state = mps.set_rng_state
        self.manual_seed = mps.manual_seed


class seeded:
    """A context manager that seeds the global generators, used by dropout and initialisers, and then restores them.

    It is a class because an unfinished `@contextmanager` would also restore them whenever it is garbage collected.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed = seed
        self.generators: list[Any] = [torch.default_generator]
        if device.type == "cuda":
            self.generators.append(torch.cuda.default_generators[device.index or 0])
        elif device.type == "mps":
            self.generators.append(_MPSGenerator())

    def __enter__(self) -> None:
        self.states = [generator.get_state() for generator in self.generators]
        for generator in self.generators:
            generator.manual_seed(self.seed)

    def __exit__(self, *_: object) -> None:
        for generator, state in zip(self.generators, self.states, strict=True):
            generator.set_state(state)


def normal_rows(seeds: Sequence[int], size: int, device: torch.device) -> Tensor:
    """Standard normal noise [len(seeds), size], each row a function of its seed alone."""
    generator = torch.Generator(device)
    noise = torch.empty(len(seeds), size, device=device, dtype=torch.float32)
    for row, seed in zip(noise, seeds, strict=True):
        row.normal_(generator=generator.manual_seed(seed))
    return noise


def sample_noise(
    seed: int, update: int, batch: int, shapes: Sequence[Sequence[int]], device: torch.device
) -> list[Tensor]:
    """Standard normal noise of each shape [B,...] for an update's `batch`-th batch, with a seed for each sample."""
    size = shapes[0][0]
    sizes = [math.prod(shape[1:]) for shape in shapes]
    seeds = [derive_seed(seed, "noise", update, batch * size + row) for row in range(size)]
    parts = normal_rows(seeds, sum(sizes), device).split(sizes, dim=1)
    return [part.reshape(tuple(shape)) for part, shape in zip(parts, shapes, strict=True)]
