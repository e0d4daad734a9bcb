"""Random augmentations of a training clip's latents.

All frames of a clip change in the same way, so the network has to copy a scene from its context and cannot memorise it.
"""

import torch
from torch import Tensor

GAIN_PER_OFFSET = 0.6


def jittered(latents: Tensor, amount: float, uniform: Tensor) -> Tensor:
    """Apply a random gain and offset to each channel of clips [B,T,C,H,W]. `uniform` [B,2,C] is in [0,1]."""
    changes = amount * (2 * uniform - 1)
    gain, offset = changes[:, :, None, :, None, None].unbind(1)
    return torch.addcmul(offset, latents, 1 + GAIN_PER_OFFSET * gain)


def shifted(latents: Tensor, most: int, uniform: Tensor) -> Tensor:
    """Shift each clip by up to `most` latent pixels each way, repeating the edge. `uniform` [B,2] is in [0,1]."""
    steps = ((2 * most + 1) * uniform).long().clamp(max=2 * most) - most
    down, right = steps.unbind(1)
    height, width = latents.shape[3:]
    rows = _shifted_indices(height, down).view(-1, 1, 1, height, 1)
    columns = _shifted_indices(width, right).view(-1, 1, 1, 1, width)
    latents = latents.gather(3, rows.expand_as(latents))
    return latents.gather(4, columns.expand_as(latents))


def _shifted_indices(side: int, steps: Tensor) -> Tensor:
    return (torch.arange(side, device=steps.device) + steps[:, None]).clamp(0, side - 1)
