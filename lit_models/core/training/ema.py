"""Weight averaging: litloom's own EMA, and support for Lightning's `WeightAveraging` callback."""

import copy

import torch
from lightning.pytorch import LightningModule
from torch import nn

from ..distributed.tensors import local_shard
from ..lightning.internals import foreach_lerp_, weight_averages


@torch.no_grad()
def update_ema(average: nn.Module, network: nn.Module, decay: float, updates: int) -> None:
    """Update an exponential moving average of a network's weights. It also works on networks that FSDP2 has sharded.

    Args:
        average: A frozen copy of the network, which is changed in place. Buffers are copied into it.
        network: The network in training.
        decay: The share of the average that is kept.
        updates: The updates so far. The decay starts lower, so that the initial weights are soon forgotten.
    """
    averaged = []
    current = []
    for old, new in zip(average.parameters(), network.parameters(), strict=True):
        if new.requires_grad:
            averaged.append(local_shard(old))
            current.append(local_shard(new))
    decay = min(decay, (1 + updates) / (10 + updates))
    foreach_lerp_(averaged, current, 1 - decay)
    _copy_buffers(average, network)


def renew_weight_averages(module: LightningModule) -> None:
    """Copy the module into each `WeightAveraging` callback again, now that its data-dependent layers exist.

    Buffers are copied and not averaged, because the mean of two memory banks or of two token ids means nothing.
    """
    for average in weight_averages(module.trainer):
        average.module = copy.deepcopy(module).to(average.n_averaged.device)
        average.use_buffers = False


def copy_buffers_to_weight_averages(module: LightningModule) -> None:
    for average in weight_averages(module.trainer):
        _copy_buffers(average.module, module)


def _copy_buffers(target: nn.Module, source: nn.Module) -> None:
    for old, new in zip(target.buffers(), source.buffers(), strict=True):
        old.copy_(new)
