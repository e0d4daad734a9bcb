"""An exponential moving average of a network's weights."""

import torch
from torch import nn

from .sharding import local


@torch.no_grad()
def follow(average: nn.Module, network: nn.Module, decay: float, updates: int) -> None:
    """Move a copy of the network towards it. The decay starts low, so that the first weights are soon forgotten."""
    pairs = [pair for pair in zip(average.parameters(), network.parameters(), strict=True) if pair[1].requires_grad]
    share = 1 - min(decay, (1 + updates) / (10 + updates))
    torch._foreach_lerp_([local(old) for old, _ in pairs], [local(new) for _, new in pairs], share)
    for old, new in zip(average.buffers(), network.buffers(), strict=True):
        old.copy_(new)
