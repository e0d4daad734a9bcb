"""Many small optimiser steps that count as one update, as in PPO. If one is not finite, all of them are undone."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from ..lightning.internals import foreach_copy_, foreach_norm
from ..optimizer import OptimizerConfig
from ..precision import no_autocast
from .update import OptimizerStep, Update, mean_over_ranks, trained_parameters, update_scales


class MultiStepUpdate:
    """One update of many optimiser steps. Gradients share a flat buffer, to be averaged and clipped in one call each.

    Only fp16 causes a host synchronisation before `finish`.
    """

    def __init__(
        self, module: LightningModule, config: OptimizerConfig, optimizer: torch.optim.Optimizer, scaler: Any
    ) -> None:
        self.parameters = trained_parameters(optimizer)
        sizes = [parameter.numel() for parameter in self.parameters]
        self.flat = torch.zeros(sum(sizes), device=module.device)
        for parameter, part in zip(self.parameters, self.flat.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
        self.optimizer_step = OptimizerStep(module, config, optimizer, scaler, [self.flat])
        self.state = list(self.parameters)
        for parameter in self.parameters:
            self.state += [value for value in optimizer.state[parameter].values() if isinstance(value, Tensor)]
        self.state_before = [tensor.detach().clone() for tensor in self.state]
        # torch's own optimisers create their state in the first step.
        self.without_state = [parameter for parameter in self.parameters if not optimizer.state[parameter]]
        self.history: list[Tensor] = []
        """For each step, its logged values and then its gradient norm."""
        # Entering a context manager is a noticeable cost in a step this small, so it is skipped in float32.
        self.no_autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
        if module.trainer.precision != "32-true":
            self.no_autocast = partial(no_autocast, module.device)

    def step(self, parts: Iterable[Mapping[str, Tensor]]) -> None:
        """Take one step. Each part's first value is its loss. All values are summed over the parts and logged."""
        totals = []
        step = self.optimizer_step
        for number, values in enumerate(parts):
            loss = next(iter(values.values()))
            self.names = list(values)
            with self.no_autocast():
                # Unlike `backward`, `autograd.grad` does not trigger DDP's reducer.
                if step.scaler is not None:
                    loss = step.scaler.scale(loss)
                gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
                pieces = [gradient.reshape(-1) for gradient in gradients]
                if number == 0:
                    torch.cat(pieces, out=self.flat)
                else:
                    self.flat.add_(torch.cat(pieces))
            totals.append(torch.stack(list(values.values())).detach())
        with torch.no_grad(), self.no_autocast():
            norm = step.prepare()
            update_scales([step])
            if step.scaler is not None and step.overflowed(float(norm)):
                norm = torch.zeros_like(norm)
            else:
                step.apply(norm)
            summed = reduce(torch.add, totals)
            self.history.append(torch.cat([summed, norm[None]]))

    def last(self, name: str) -> float:
        """Return a metric of the latest step, averaged over the ranks so that all make the same decision."""
        latest = self.history[-1]
        value = latest[self.names.index(name)]
        return float(mean_over_ranks(value.clone()))

    @torch.no_grad()
    def finish(self, extra: Mapping[str, float]) -> Update:
        """Average the metrics over steps and ranks. If any is not finite, restore the weights and the optimiser."""
        step = self.optimizer_step
        prefix = step.config.prefix
        means = mean_over_ranks(torch.stack(self.history).mean(dim=0))
        zero_if_finite = mean_over_ranks(torch.stack(foreach_norm(self.parameters)).sum() * 0)
        *values, weight_check = torch.cat([means, zero_if_finite[None]]).tolist()
        metrics = dict(zip([*self.names, f"{prefix}grad_norm"], values, strict=True))
        finite = all(map(math.isfinite, [*values, weight_check]))
        if not finite:
            foreach_copy_(self.state, self.state_before)
            for parameter in self.without_state:
                step.optimizer.state[parameter].clear()
        step.optimizer.zero_grad()
        metrics[f"{prefix}lr"] = step.optimizer.param_groups[0]["lr"]
        if step.scaler is not None:
            metrics["loss_scale"] = step.scaler.get_scale()
        metrics.update(extra)
        if finite:
            return Update(metrics, "stepped")
        return Update(metrics, "non-finite")
