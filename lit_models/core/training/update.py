"""One update: average over ranks, unscale, normalise, check, clip and step, with one host synchronisation."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..distributed.ranks import several_ranks
from ..distributed.tensors import local_shard
from ..errors import DivergenceError, warn
from ..lightning.internals import foreach_copy_, foreach_div_, foreach_mul_, foreach_norm
from ..optimizer import OptimizerConfig

BUCKET_BYTES = 64 * 2**20


class Update(NamedTuple):
    """What an update did. It is the same on every rank."""

    metrics: dict[str, float]
    outcome: Literal["stepped", "nothing to learn", "fp16 overflow", "non-finite"]
    overflowed: tuple[str, ...] = ()
    """The prefixes of the optimisers that skipped their step after an fp16 overflow, while the others stepped."""


def mean_over_ranks(tensor: Tensor) -> Tensor:
    """Average in place over all ranks, if there are several."""
    if several_ranks():
        dist.all_reduce(tensor.div_(dist.get_world_size()))
    return tensor


def _average_gradients(gradients: Sequence[Tensor]) -> None:
    """All-reduce in buckets. Unlike DDP's reducer, this allows backward passes that miss some parameters."""
    bucket: list[Tensor] = []
    size = 0
    for position, gradient in enumerate(gradients, 1):
        bucket.append(gradient)
        size += gradient.nbytes
        if size >= BUCKET_BYTES or position == len(gradients):
            flat = mean_over_ranks(torch.cat([g.reshape(-1) for g in bucket]))
            parts = flat.split([g.numel() for g in bucket])
            foreach_copy_(bucket, [part.view(g.shape) for part, g in zip(parts, bucket, strict=True)])
            bucket = []
            size = 0


def trained_parameters(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Return the optimiser's parameters without the frozen ones, which a zero gradient would expose to weight decay."""
    parameters = []
    for group in optimizer.param_groups:
        parameters += [parameter for parameter in group["params"] if parameter.requires_grad]
    return parameters


def _gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Every parameter's gradient. A missing one becomes zero, since another rank may have reached it."""
    parameters = trained_parameters(optimizer)
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    return [parameter.grad for parameter in parameters]


def _norm(gradients: Sequence[Tensor]) -> Tensor:
    """Return the total norm. torch's `get_total_norm` rounds differently, so earlier runs would not resume exactly."""
    if len(gradients) == 1 and not isinstance(gradients[0], DTensor):
        return torch.linalg.vector_norm(gradients[0]).float()
    shards = [local_shard(gradient) for gradient in gradients]
    squares = torch.stack(foreach_norm(shards)).float().square().sum()
    if isinstance(gradients[0], DTensor):
        mesh = gradients[0].device_mesh
        dist.all_reduce(squares, group=mesh.get_group(mesh.ndim - 1))  # Sum over the shards, but not over replicas.
    return squares.sqrt()


def _overridden_hooks(trainer: Any) -> list[Callable[..., None]]:
    """Return the callbacks' own `on_before_optimizer_step`. Empty ones would be a noticeable part of PPO's steps."""
    hooks = []
    for callback in trainer.callbacks:
        hook = callback.on_before_optimizer_step
        if getattr(hook, "__func__", None) is not Callback.on_before_optimizer_step:
            hooks.append(hook)
    return hooks


class OptimizerStep:
    """Takes one optimiser from raw gradients to a step. `apply_update` and `MultiStepUpdate` both use it.

    Args:
        module: The module being trained.
        config: The optimiser's settings.
        optimizer: The optimiser.
        scaler: The optimiser's fp16 `GradScaler`, or None.
        gradients: Tensors that together hold all of the optimiser's gradients. By default each parameter's `grad`.
    """

    def __init__(
        self,
        module: LightningModule,
        config: OptimizerConfig,
        optimizer: torch.optim.Optimizer,
        scaler: Any,
        gradients: list[Tensor] | None = None,
    ) -> None:
        self.module = module
        self.trainer = module.trainer
        self.config = config
        self.optimizer = optimizer
        self.scaler = scaler
        if gradients is None:
            gradients = _gradients(optimizer)
        self.gradients = gradients
        self._shards = [local_shard(gradient) for gradient in self.gradients]
        self._needs_averaging = self.trainer.world_size > 1 and not isinstance(self.gradients[0], DTensor)
        self._hooks = _overridden_hooks(self.trainer)
        self.loss_scale = 1.0
        """The fp16 loss scale of the latest gradients, as recorded by `update_scales`."""

    def prepare(self, divisor: Tensor | None = None) -> Tensor:
        """Average the gradients over the ranks, unscale and divide them, call the hooks, and return their norm."""
        if self._needs_averaging:
            _average_gradients(self.gradients)
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
        if divisor is not None:
            foreach_div_(self._shards, divisor)
        for hook in self._hooks:
            hook(self.trainer, self.module, self.optimizer)
        self.module.on_before_optimizer_step(self.optimizer)
        return _norm(self.gradients)

    def overflowed(self, norm: float) -> bool:
        """Return whether a non-finite norm counts as an fp16 overflow. It does not once the loss scale is down to 1."""
        return self.loss_scale > 1 and not math.isfinite(norm)

    def apply(self, norm: Tensor | float) -> None:
        """Clip and step. If `norm` is a tensor, clipping stays on the device, to avoid a host synchronisation."""
        limit = self.config.gradient_clip_val
        if limit and isinstance(norm, Tensor):
            foreach_mul_(self._shards, (limit / (norm + 1e-6)).clamp(max=1))
        elif limit and norm > limit:
            foreach_mul_(self._shards, limit / norm)
        for group in self.optimizer.param_groups:
            tensor_clip = group.get("tensor_clip")
            if not tensor_clip:
                continue
            for parameter in group["params"]:
                factor = (tensor_clip / _norm([parameter.grad])).clamp(max=1)
                local_shard(parameter.grad).mul_(factor)
        self.optimizer.step()


def update_scales(steps: Sequence[OptimizerStep]) -> None:
    """Record each step's fp16 loss scale, and then update each scaler once, even if optimisers share it."""
    scales = {step.scaler: step.scaler.get_scale() for step in steps if step.scaler is not None}
    for step in steps:
        step.loss_scale = scales.get(step.scaler, 1.0)
    for scaler in scales:
        scaler.update()


@torch.no_grad()
def apply_update(steps: Sequence[OptimizerStep], sums: Mapping[str, Tensor], weight: Tensor) -> Update:
    """Step the optimisers on the accumulated gradients, unless a loss or a gradient is not finite on some rank.

    Args:
        steps: One for each optimiser that takes part.
        sums: Each metric times its batch's weight, summed over this rank's batches. Keys ending in "loss" are checked.
        weight: The sum of those weights. Gradients and metrics are divided by its mean over the ranks.
    """
    totals = mean_over_ranks(torch.stack([weight, *sums.values()]))
    mean_weight = totals[0]
    divisor = torch.where(mean_weight > 0, mean_weight, 1.0)
    metric_means = totals[1:] / divisor
    gradient_norms = mean_over_ranks(torch.stack([step.prepare(divisor) for step in steps]))
    # Everything goes to the host in one transfer.
    total_weight, *values = torch.cat([mean_weight[None], metric_means, gradient_norms]).tolist()
    update_scales(steps)

    metrics = dict(zip(sums, values[: len(sums)], strict=True))
    norms = dict(zip(steps, values[len(sums) :], strict=True))
    metrics.update(_optimizer_metrics(norms))

    losses_are_finite = all(math.isfinite(value) for key, value in metrics.items() if key.endswith("loss"))
    norms_are_usable = all(math.isfinite(norm) or step.overflowed(norm) for step, norm in norms.items())
    if not losses_are_finite or not norms_are_usable:
        return Update(metrics, "non-finite")
    overflowed_scalers = {step.scaler for step, norm in norms.items() if step.overflowed(norm)}
    skipped = [step for step in steps if step.scaler in overflowed_scalers]
    if len(skipped) == len(steps):
        return Update(metrics, "fp16 overflow")
    if total_weight == 0:
        return Update(metrics, "nothing to learn")
    for step, norm in norms.items():
        if step not in skipped:
            step.apply(norm)
    return Update(metrics, "stepped", tuple(step.config.prefix for step in skipped))


def _optimizer_metrics(norms: Mapping[OptimizerStep, float]) -> dict[str, float]:
    """Return each optimiser's gradient norm, learning rates and loss scale, and the first one's weight decay."""
    steps = list(norms)
    metrics = {f"{step.config.prefix}grad_norm": norm for step, norm in norms.items()}
    for step in steps:
        rates = [float(group["lr"]) for group in step.optimizer.param_groups]
        metrics[f"{step.config.prefix}lr"] = max(rates)
        metrics[f"{step.config.prefix}min_lr"] = min(rates)
    metrics["weight_decay"] = steps[0].config.weight_decay
    metrics["loss_scale"] = 1.0
    for step in steps:
        if step.scaler is not None:
            metrics[f"{step.config.prefix}loss_scale"] = step.loss_scale
    return metrics


def report_non_finite(trainer: Trainer, update: Update, in_a_row: int, limit: int) -> None:
    """Warn of a skipped update, or stop the run once `limit` of them have come in a row."""
    culprits = ", ".join(key for key, value in update.metrics.items() if not math.isfinite(value))
    if in_a_row >= limit:
        raise DivergenceError(
            f"Training stopped at update {trainer.global_step}: {in_a_row} updates in a row were "
            f"non-finite ({culprits}). Check the data, or lower the learning rate and resume."
        )
    if trainer.is_global_zero:
        warn(f"Skipped update {trainer.global_step}: non-finite {culprits}.")
