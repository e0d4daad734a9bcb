"""Choosing how many candidates `Simulator.imagine` rolls out at once."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from ..module import WorldModel

BATCH_BYTES = 8 * 2**30
"""The estimated memory that a batch of candidates may take, in addition to the weights."""
MAX_BATCH_SIZE = 64
BYTES_PER_PIXEL = 1024
"""An allowance for each pixel of a chunk's frames, which covers the VAE's state and both networks' activations."""


def default_batch_size(
    model: "WorldModel", latent: Tensor, space_stride: int, frames: int, guidance: float, dtype: torch.dtype | None
) -> int:
    """Return the number of rollouts that fit in `BATCH_BYTES`, and at least 1.

    Args:
        model: The world model.
        latent: A tensor that ends in a latent's height and width.
        space_stride: The VAE's spatial compression.
        frames: The length that the rollouts will reach, in latent frames.
        guidance: The scale of classifier-free guidance. Unless it is 1, the network's state is twice as large.
        dtype: The type that the network runs in, or None for float32.
    """
    chunking = model.chunking
    height, width = latent.shape[-2:]
    pixels = chunking.size * model.origin.time_stride * height * width * space_stride**2
    size = model.origin.cameras.separate_views * pixels * BYTES_PER_PIXEL

    if chunking.retrieval is not None:
        frames = min(frames, (chunking.retrieval.recent + 3) * chunking.size)
    elif chunking.window is not None:
        frames = min(frames, (chunking.window + 1) * chunking.size)
    copies = 1 if guidance == 1 else 2
    itemsize = (dtype or torch.float32).itemsize
    size += copies * model.world_network.state_numel(frames, height, width) * itemsize
    return max(1, min(MAX_BATCH_SIZE, BATCH_BYTES // size))
