"""A network's repeated blocks, and what can be done to each without changing a tensor's name."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .internals import with_recompile_limit
from .protocols import HasCompiledBlocks, HasCompiledMethods

MOST_GRAPHS = 64
"""For one method. Blocks of a class share graphs, and each width needs its own, with gradients and without."""


def repeated_blocks(network: nn.Module) -> Iterator[nn.Module]:
    """The members of the network's outermost `nn.ModuleList`s: FSDP2's units, and where Muon applies."""
    for child in network.children():
        if isinstance(network, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from repeated_blocks(child)


def checkpoint_activations(network: nn.Module) -> None:
    """Make each block keep only its inputs, and run again in the backward pass."""
    for block in repeated_blocks(network):
        _Method.of(block, "forward").recomputed = True


def compile_blocks(network: nn.Module) -> None:
    """Compile each block for as long as the network is in training mode. Evaluation's shapes vary too much to pay.

    `HasCompiledBlocks` and `HasCompiledMethods` let a network choose other parts to compile.
    """
    for block in network.compiled_blocks if isinstance(network, HasCompiledBlocks) else repeated_blocks(network):
        for name in block.compiled_methods if isinstance(block, HasCompiledMethods) else ("forward",):
            _Method.of(block, name).compiled_in = network


class BlockState:
    """An argument of a block that the block changes. Such a call is neither compiled nor recomputed."""

    is_mutated = True


class _Method:
    """Stands in for a block's method. Compiling is innermost, then recomputing, and FSDP2's hooks are around both."""

    def __init__(self, block: nn.Module, name: str) -> None:
        self.block, self.recomputed = block, False
        self.compiled_in: nn.Module | None = None
        self.function = getattr(block, name).__func__

    @classmethod
    def of(cls, block: nn.Module, name: str) -> "_Method":
        if not isinstance(getattr(block, name), cls):
            setattr(block, name, cls(block, name))
        return getattr(block, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self.function
        # A block that is handed state which it changes would find it changed the second time.
        if not any(isinstance(value, BlockState) and value.is_mutated for value in (*args, *kwargs.values())):
            if self.compiled_in is not None and self.compiled_in.training:
                function = _compiled(function)
            if self.recomputed and torch.is_grad_enabled():
                return checkpoint(function, self.block, *args, use_reentrant=False, **kwargs)
        return function(self.block, *args, **kwargs)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return with_recompile_limit(torch.compile(function), MOST_GRAPHS)
