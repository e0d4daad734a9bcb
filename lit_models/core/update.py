"""One update: average over ranks, unscale, normalise, check, clip and step, with one host synchronisation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.distributed.tensor import DTensor

from .internals import foreach_copy_, foreach_div_, foreach_mul_, foreach_norm
from .optimizer import Recipe
from .ranks import several_ranks
from .sharding import local

BUCKET_BYTES = 64 * 2**20


class Update(NamedTuple):
    """What an update did. It is the same on every rank."""

    metrics: dict[str, float]
    outcome: Literal["stepped", "nothing to learn", "fp16 overflow", "non-finite"]
    overflowed: tuple[str, ...] = ()
    """The prefixes of the recipes that an fp16 overflow kept from stepping, while others stepped."""


def mean_over_ranks(tensor: Tensor) -> Tensor:
    """Average in place over all ranks, if there are several."""
    if several_ranks():
        dist.all_reduce(tensor.div_(dist.get_world_size()))
    return tensor


def _average_gradients(gradients: Sequence[Tensor]) -> None:
    """All-reduce in buckets. DDP's own reducer needs every backward pass to reach every parameter; this does not."""
    bucket: list[Tensor] = []
    size = 0
    for position, gradient in enumerate(gradients, 1):
        bucket.append(gradient)
        size += gradient.nbytes
        if size >= BUCKET_BYTES or position == len(gradients):
            flat = mean_over_ranks(torch.cat([g.reshape(-1) for g in bucket]))
            parts = flat.split([g.numel() for g in bucket])
            foreach_copy_(bucket, [part.view(g.shape) for part, g in zip(parts, bucket, strict=True)])
            bucket, size = [], 0


def _gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Every parameter's gradient. A missing one becomes zero, since another rank may have reached it."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    return [parameter.grad for parameter in parameters]


def _norm(gradients: Sequence[Tensor]) -> Tensor:
    squares = torch.stack(foreach_norm([local(g) for g in gradients])).float().square().sum()
    if isinstance(gradients[0], DTensor):
        mesh = gradients[0].device_mesh
        dist.all_reduce(squares, group=mesh.get_group(mesh.ndim - 1))  # Over the shards, and not their replicas.
    return squares.sqrt()


def set_rates(recipe: Recipe, optimizer: torch.optim.Optimizer, step: int) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * group["lr_scale"] * recipe.schedule(step)


@torch.no_grad()
def apply_update(
    module: LightningModule,
    stepping: Sequence[tuple[Recipe, torch.optim.Optimizer, Any]],
    sums: Mapping[str, Tensor],
    weight: Tensor,
) -> Update:
    """Step the optimisers on the gathered gradients, unless a loss or a gradient is not finite on some rank.

    Args:
        module: The module in training.
        stepping: The optimisers that take part, each between its recipe and its fp16 scaler or None.
        sums: Each metric times its batch's weight, summed over this rank's batches. Keys ending in "loss" are checked.
        weight: The sum of those weights. Gradients and metrics are divided by its mean over the ranks.
    """
    trainer = module.trainer
    totals = mean_over_ranks(torch.stack([weight, *sums.values()]))
    divisor = torch.where(totals[0] > 0, totals[0], 1.0)

    gradients = [_gradients(optimizer) for _, optimizer, _ in stepping]
    for (recipe, optimizer, scaler), own in zip(stepping, gradients, strict=True):
        if trainer.world_size > 1 and not isinstance(own[0], DTensor):
            _average_gradients(own)
        if scaler is not None:
            scaler.unscale_(optimizer)
        foreach_div_([local(g) for g in own], divisor)
        set_rates(recipe, optimizer, trainer.global_step)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            callback.on_before_optimizer_step(trainer, module, optimizer)
        module.on_before_optimizer_step(optimizer)

    norms = mean_over_ranks(torch.stack([_norm(own) for own in gradients]))
    total_weight, *values = torch.cat([totals[:1], totals[1:] / divisor, norms]).tolist()
    metrics = dict(zip([*sums, *(f"{recipe.prefix}grad_norm" for recipe, *_ in stepping)], values, strict=True))
    for recipe, optimizer, _ in stepping:
        rates = [group["lr"] for group in optimizer.param_groups]
        metrics |= {f"{recipe.prefix}lr": max(rates), f"{recipe.prefix}min_lr": min(rates)}
    metrics |= {"weight_decay": stepping[0][0].weight_decay, "loss_scale": 1.0}
    scales = {scaler: scaler.get_scale() for *_, scaler in stepping if scaler is not None}
    metrics |= {f"{recipe.prefix}loss_scale": scales[scaler] for recipe, _, scaler in stepping if scaler is not None}
    for scaler in scales:
        scaler.update()

    failed = {scaler for recipe, _, scaler in stepping if not math.isfinite(metrics[f"{recipe.prefix}grad_norm"])}
    # Once a scale is down to 1, scaling is no longer the cause.
    finite = all(math.isfinite(value) for key, value in metrics.items() if key.endswith("loss"))
    if not finite or any(scales.get(scaler, 1) <= 1 for scaler in failed):
        return Update(metrics, "non-finite")
    overflowed = tuple(recipe.prefix for recipe, _, scaler in stepping if scaler in failed)
    if len(overflowed) == len(stepping):
        return Update(metrics, "fp16 overflow")
    if total_weight == 0:
        return Update(metrics, "nothing to learn")
    for (recipe, optimizer, scaler), own in zip(stepping, gradients, strict=True):
        if scaler in failed:
            continue
        norm = metrics[f"{recipe.prefix}grad_norm"]
        if recipe.gradient_clip_val and norm > recipe.gradient_clip_val:
            foreach_mul_([local(g) for g in own], recipe.gradient_clip_val / norm)
        for group in optimizer.param_groups:
            for parameter in group["params"] if group["tensor_clip"] else ():
                local(parameter.grad).mul_((group["tensor_clip"] / _norm([parameter.grad])).clamp(max=1))
        optimizer.step()
    return Update(metrics, "stepped", overflowed)
