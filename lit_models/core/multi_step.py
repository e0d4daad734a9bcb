"""Many small optimiser steps that count as one update: all of them stand, or none does."""

import math
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor

from .internals import foreach_copy_, foreach_norm
from .optimizer import Recipe
from .precision import no_autocast
from .update import Update, mean_over_ranks


class Descent:
    """One update's steps. The gradients share one flat buffer, so averaging and clipping are an operation each, and
    only fp16 waits for the device before `finish`.
    """

    def __init__(self, module: Any, recipe: Recipe, optimizer: torch.optim.Optimizer) -> None:
        self.module, self.recipe, self.optimizer = module, recipe, optimizer
        self.scaler: Any = getattr(module.trainer.precision_plugin, "scaler", None)
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.flat = torch.zeros(sum(p.numel() for p in self.parameters), device=module.device)
        for parameter, part in zip(self.parameters, self.flat.split([p.numel() for p in self.parameters]), strict=True):
            parameter.grad = part.view_as(parameter)
        self.tensors = [*self.parameters, *(t for p in self.parameters for t in optimizer.state[p].values())]
        self.before = [tensor.detach().clone() for tensor in self.tensors]
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * recipe.schedule(module.global_step)
        self.rows: list[Tensor] = []
        # Entering a context, or calling a hook that does nothing, is a noticeable part of so small a step.
        mixed = module.trainer.precision != "32-true"
        self.no_autocast = partial(no_autocast, module.device) if mixed else nullcontext
        hooks = (callback.on_before_optimizer_step for callback in module.trainer.callbacks)
        self.hooks = [
            hook for hook in hooks if getattr(hook, "__func__", None) is not Callback.on_before_optimizer_step
        ]

    def step(self, parts: Iterable[Mapping[str, Tensor]]) -> None:
        """One step on the sum of the parts' first values. All their values are summed likewise, and logged."""
        totals = []
        for number, values in enumerate(parts):
            loss, self.names = next(iter(values.values())), list(values)
            with self.no_autocast():
                # Unlike `backward`, this does not wake DDP's reducer.
                loss = loss if self.scaler is None else self.scaler.scale(loss)
                gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
                pieces = [gradient.reshape(-1) for gradient in gradients]
                self.flat.add_(torch.cat(pieces)) if number else torch.cat(pieces, out=self.flat)
            totals.append(torch.stack(list(values.values())).detach())
        with torch.no_grad(), self.no_autocast():
            mean_over_ranks(self.flat)
            if self.scaler is not None:
                self.scaler.unscale_(self.optimizer)
            for hook in self.hooks:
                hook(self.module.trainer, self.module, self.optimizer)
            norm = torch.linalg.vector_norm(self.flat)
            if self.recipe.gradient_clip_val:
                self.flat.mul_((self.recipe.gradient_clip_val / (norm + 1e-6)).clamp(max=1))
            overflow = self.scaler is not None and self._overflow(norm)
            if not overflow:
                self.optimizer.step()
            self.rows.append(
                torch.cat([sum(totals[1:], totals[0]), norm.nan_to_num(0, 0)[None] if overflow else norm[None]])
            )

    def _overflow(self, norm: Tensor) -> bool:
        """Once the scale is down to 1, scaling is no longer the cause."""
        overflow = self.scaler.get_scale() > 1 and not math.isfinite(norm)
        self.scaler.update()
        return overflow

    def last(self, name: str) -> float:
        """A value of the latest step, averaged over the ranks so that all decide alike."""
        return float(mean_over_ranks(self.rows[-1][self.names.index(name)].clone()))

    @torch.no_grad()
    def finish(self, extra: Mapping[str, float]) -> Update:
        """The means over the steps and the ranks. If any is not finite, everything goes back to how it was."""
        means = mean_over_ranks(torch.stack(self.rows).mean(dim=0))
        sound = mean_over_ranks(torch.stack(foreach_norm(self.parameters)).sum() * 0)
        *values, check = torch.cat([means, sound[None]]).tolist()
        metrics = dict(zip([*self.names, f"{self.recipe.prefix}grad_norm"], values, strict=True))
        finite = all(map(math.isfinite, [*values, check]))
        if not finite:
            foreach_copy_(self.tensors, self.before)
        self.optimizer.zero_grad()
        metrics[f"{self.recipe.prefix}lr"] = self.optimizer.param_groups[0]["lr"]
        if self.scaler is not None:
            metrics["loss_scale"] = self.scaler.get_scale()
        return Update({**metrics, **extra}, "stepped" if finite else "non-finite")
