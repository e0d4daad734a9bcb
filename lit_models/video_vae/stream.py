"""The state that lets a causal network process a long clip in pieces."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from ..core.training.blocks import BlockState

State = TypeVar("State")


class Stream(BlockState):
    """Caches the frames that each causal layer needs from the previous piece of a clip. Make one for each clip.

    Args:
        whole: Whether the clip comes in one piece. Nothing is then cached, so activation checkpointing is safe.
    """

    def __init__(self, whole: bool = False) -> None:
        self.whole = whole
        self.is_mutated = not whole
        self._tails: dict[nn.Module, Tensor] = {}
        self._started: set[nn.Module] = set()
        self._states: dict[Hashable, Any] = {}

    def repeated(self, count: int) -> "Stream":
        """Return an independent copy in which each clip of the batch is repeated `count` times."""

        def repeat(x: Tensor) -> Tensor:
            return x.repeat_interleave(count, dim=0)

        other = Stream(self.whole)
        other._started = set(self._started)
        other._tails = {layer: repeat(x) for layer, x in self._tails.items()}
        other._states = apply_to_collection(self._states, Tensor, repeat)
        return other

    def begins(self, layer: nn.Module) -> bool:
        """Return True the first time that `layer` calls this for the clip, that is, on the first piece."""
        if self.whole:
            return True
        first = layer not in self._started
        self._started.add(layer)
        return first

    def state(self, owner: Hashable, new: Callable[[], State]) -> State:
        """Return any other state that `owner` keeps for this clip, creating it with `new` on first use."""
        if owner not in self._states:
            self._states[owner] = new()
        return self._states[owner]

    def start_with(self, layer: nn.Module, frame: Tensor) -> bool:
        """Return whether `layer` has no cached frames yet. If so, cache `frame` for the next `with_past` call."""
        first = self.whole or layer not in self._tails
        if first and not self.whole:
            self._tails[layer] = frame
        return first

    def with_past(self, layer: nn.Module, x: Tensor, dim: int, kernel: int, stride: int = 1) -> Tensor:
        """Prepend the causal padding to `x`: zeros at the clip's start, and later the previous piece's last frames."""
        past = None
        if not self.whole:  # A look-up would tie a compiled graph to this layer.
            past = self._tails.get(layer)
        if past is None:
            past = x.new_zeros(*x.shape[:dim], kernel - 1, *x.shape[dim + 1 :])
        x = torch.cat([past, x], dim)
        if not self.whole:
            kept = kernel - stride
            self._tails[layer] = x.narrow(dim, x.shape[dim] - kept, kept).clone()
        return x
