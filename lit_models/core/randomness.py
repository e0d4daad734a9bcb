"""Randomness as a function of position, so that resuming and adding ranks need no generator state."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from lightning.pytorch import Trainer
from torch import Tensor


def derive_seed(*parts: int | str) -> int:
    """Mix the parts into a 63-bit seed that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def run_seed(trainer: Trainer | None) -> int:
    """The seed that rank 0 gave `seed_everything`, or 0."""
    seed = int(os.environ.get("PL_GLOBAL_SEED", "0"))
    return seed if trainer is None else trainer.strategy.broadcast(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators that dropout and initialisers use, and put them back afterwards."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def normal_rows(seeds: Sequence[int], size: int, device: torch.device) -> Tensor:
    """Standard normal noise [len(seeds), size], each row a function of its seed alone."""
    generator = torch.Generator(device)
    noise = torch.empty(len(seeds), size, device=device, dtype=torch.float32)
    for row, seed in zip(noise, seeds, strict=True):
        row.normal_(generator=generator.manual_seed(seed))
    return noise
