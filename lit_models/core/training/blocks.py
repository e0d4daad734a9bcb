"""Activation checkpointing and `torch.compile` for a network's repeated blocks, without changing state dict keys."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..lightning.internals import with_recompile_limit
from ..protocols import HasCompiledBlocks, HasCompiledMethods

MOST_GRAPHS = 64
"""The recompile limit of one method. Blocks of a class share graphs, but each width and grad mode needs its own."""


def repeated_blocks(network: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of the network's outermost `nn.ModuleList`s, which FSDP2 shards and Muon trains."""
    for child in network.children():
        if isinstance(network, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from repeated_blocks(child)


def checkpoint_activations(network: nn.Module) -> None:
    """Turn on activation checkpointing: each block keeps only its inputs, and is recomputed in the backward pass."""
    for block in repeated_blocks(network):
        _Method.of(block, "forward").recomputed = True


def compile_blocks(network: nn.Module) -> None:
    """Compile each block for training mode only. In evaluation the shapes vary too much for compiling to pay off.

    `HasCompiledBlocks` and `HasCompiledMethods` let a network choose other parts to compile.
    """
    if isinstance(network, HasCompiledBlocks):
        blocks = list(network.compiled_blocks)
    else:
        blocks = list(repeated_blocks(network))
    for block in blocks:
        methods = block.compiled_methods if isinstance(block, HasCompiledMethods) else ["forward"]
        for name in methods:
            _Method.of(block, name).compiled_in = network


class BlockState:
    """Marks an argument that a block mutates. A call with such an argument is neither compiled nor checkpointed."""

    is_mutated = True


class _Method:
    """Wraps a block's method: `torch.compile` innermost, then activation checkpointing, and FSDP2's hooks outside."""

    def __init__(self, block: nn.Module, name: str) -> None:
        self.block = block
        self.recomputed = False
        self.compiled_in: nn.Module | None = None
        self.function = getattr(block, name).__func__

    @classmethod
    def of(cls, block: nn.Module, name: str) -> "_Method":
        if not isinstance(getattr(block, name), cls):
            setattr(block, name, cls(block, name))
        return getattr(block, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self.function
        # A block that mutates its state cannot be recomputed, because the second run would see the changed state.
        arguments = (*args, *kwargs.values())
        mutates_state = any(isinstance(value, BlockState) and value.is_mutated for value in arguments)
        if not mutates_state:
            if self.compiled_in is not None and self.compiled_in.training:
                function = _compiled(function)
            if self.recomputed and torch.is_grad_enabled():
                return checkpoint(function, self.block, *args, use_reentrant=False, **kwargs)
        return function(self.block, *args, **kwargs)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return with_recompile_limit(torch.compile(function), MOST_GRAPHS)
