"""What lets a causal network take a long clip in pieces."""

import torch
from torch import Tensor, nn


class Stream:
    """The frames that each layer remembers from the previous piece of one clip. Make a new one for each clip."""

    def __init__(self) -> None:
        self._tails: dict[nn.Module, Tensor] = {}
        self._started: set[nn.Module] = set()

    def begins(self, layer: nn.Module) -> bool:
        """Whether this is the first piece that `layer` asks about."""
        first = layer not in self._started
        self._started.add(layer)
        return first

    def with_past(self, layer: nn.Module, x: Tensor, dim: int, kernel: int, stride: int = 1) -> Tensor:
        """Put before `x` what a causal window needs: zeros at the clip's start, later the frames not yet used up."""
        past = self._tails.get(layer)
        if past is None:
            past = x.new_zeros(*x.shape[:dim], kernel - 1, *x.shape[dim + 1 :])
        x = torch.cat([past, x], dim)
        self._tails[layer] = x.detach().narrow(dim, x.shape[dim] - (kernel - stride), kernel - stride).clone()
        return x
