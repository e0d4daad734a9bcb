"""Controlling when FSDP2 all-gathers a sharded network's weights and reduce-scatters its gradients."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from ..lightning.internals import reduce_held_gradients
from ..training.blocks import repeated_blocks

UNSHARDED_BYTES = WeakKeyDictionary[nn.Module, int]()
"""The bytes that each sharded network takes on one rank when it is fully unsharded."""
_kept_unsharded = WeakSet[nn.Module]()


def fsdp_units(network: nn.Module) -> list[Any]:
    """Return the network's FSDP2 units: each block, and then the root. The list is empty if it is not sharded."""
    return [unit for unit in (*repeated_blocks(network), network) if isinstance(unit, FSDPModule)]


@contextmanager
def keep_unsharded(some: Iterable[Any]) -> Iterator[None]:
    """Keep these units unsharded after their first all-gather. No optimiser may step inside this context."""
    held = [unit for unit in some if unit not in _kept_unsharded]
    for unit in held:
        _hold(unit, True)
    try:
        yield
    finally:
        for unit in held:
            _hold(unit, False)
            unit.reshard()


def _hold(unit: Any, hold: bool) -> None:
    if hold:
        _kept_unsharded.add(unit)
    else:
        _kept_unsharded.discard(unit)
    unit.set_reshard_after_forward(not hold, recurse=False)
    unit.set_reshard_after_backward(not hold, recurse=False)


def units_to_keep_unsharded(network: nn.Module) -> list[Any]:
    """Return all FSDP2 units if, unsharded, they take at most half of every rank's free memory, and else none."""
    found = fsdp_units(network)
    if not found:
        return found
    device = next(network.parameters()).device
    if device.type != "cuda":
        return found
    unreserved, _ = torch.cuda.mem_get_info(device)
    free = unreserved + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    least = torch.tensor(free, device=device)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    if 2 * UNSHARDED_BYTES.get(network, 0) <= least.item():
        return found
    return []


@contextmanager
def no_gradient_sync(network: nn.Module) -> Iterator[None]:
    """Turn off gradient synchronisation. Each rank accumulates unsharded gradients until `reduce_gradients`."""
    for unit in fsdp_units(network):
        unit.set_requires_gradient_sync(False, recurse=False)
    try:
        yield
    finally:
        for unit in fsdp_units(network):
            unit.set_requires_gradient_sync(True, recurse=False)


def hold_for_batch(networks: Iterable[nn.Module], weights: bool, gradients: bool) -> ExitStack | None:
    """Keep weights, gradients or both unsharded until the returned stack is closed. Return None if nothing is kept."""
    sharded = [network for network in networks if fsdp_units(network)]
    if not sharded or not (weights or gradients):
        return None
    scope = ExitStack()
    for network in sharded:
        if weights:
            scope.enter_context(keep_unsharded(fsdp_units(network)))
        if gradients:
            scope.enter_context(no_gradient_sync(network))
    return scope


def reduce_gradients(network: nn.Module) -> None:
    if isinstance(network, FSDPModule):
        reduce_held_gradients(network)
