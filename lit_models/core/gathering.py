"""When FSDP2 moves a sharded network's weights and gradients between the ranks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from .blocks import repeated_blocks
from .internals import reduce_held_gradients


def units(network: nn.Module) -> list[Any]:
    """What FSDP2 gathers in one piece: each block, and last the rest of the network. None, if it is not sharded."""
    return [unit for unit in (*repeated_blocks(network), network) if isinstance(unit, FSDPModule)]


@contextmanager
def gathered(some: Iterable[Any]) -> Iterator[None]:
    """Meanwhile each of these units is gathered once, at its first use. No optimiser may step inside."""
    held = [unit for unit in some if not getattr(unit, "stays_gathered", False)]
    for unit in held:
        _hold(unit, True)
    try:
        yield
    finally:
        for unit in held:
            _hold(unit, False)
            unit.reshard()


def _hold(unit: Any, hold: bool) -> None:
    unit.stays_gathered = hold
    unit.set_reshard_after_forward(not hold, recurse=False)
    unit.set_reshard_after_backward(not hold, recurse=False)


def units_that_fit(network: nn.Module) -> list[Any]:
    """All of them, if together they take at most half of every rank's free memory, and otherwise none."""
    found = units(network)
    if not found or (device := next(network.parameters()).device).type != "cuda":
        return found
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    least = torch.tensor(free, device=device)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    return found if 2 * getattr(network, "gathered_bytes", 0) <= least.item() else []


@contextmanager
def gradients_held(network: nn.Module) -> Iterator[None]:
    """Meanwhile each rank adds up whole gradients of its own, until `reduce_gradients`."""
    for unit in units(network):
        unit.set_requires_gradient_sync(False, recurse=False)
    try:
        yield
    finally:
        for unit in units(network):
            unit.set_requires_gradient_sync(True, recurse=False)


def reduce_gradients(network: nn.Module) -> None:
    if isinstance(network, FSDPModule):
        reduce_held_gradients(network)
