"""Small parts that all the networks use."""

import math

import torch
from torch import Tensor, nn


def sinusoid(values: Tensor, width: int) -> Tensor:
    """Embed values [...] sinusoidally as [...,width], with the cosines before the sines."""
    half = width // 2
    steps = torch.arange(half, device=values.device, dtype=values.dtype)
    angles = values[..., None] * torch.exp(steps * (-math.log(10_000) / half))
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def zero_init(layer: nn.Linear) -> nn.Linear:
    """Zero an output layer, so that a new branch does not change a pretrained network at first."""
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
