"""A run's optimisers, whether `optimizer_configs` described them or a subclass's `configure_optimizers` built them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..errors import UserError
from ..lightning.internals import epoch_ends
from ..optimizer import MuonAdamW, OptimizerConfig
from .loss_scales import LossScales
from .multi_step import MultiStepUpdate
from .update import OptimizerStep


class OptimizersContainer:
    """Pairs each of the trainer's optimisers with its settings, and keeps their learning rates on schedule.

    A `MuonAdamW` follows the schedule in its config. Any optimiser that has a Lightning scheduler follows that instead,
    and one with neither keeps its rate.

    Args:
        module: The module being trained.
        declared_configs: Returns the module's own configs. An optimiser that a subclass built takes its clipping and
            its prefix for logging from the config in the same position.
        scales: The module's fp16 loss scales.
    """

    def __init__(
        self, module: LightningModule, declared_configs: Callable[[], list[OptimizerConfig]], scales: LossScales
    ) -> None:
        self.module = module
        self.scales = scales
        self.trainer = module.trainer
        self.optimizers = list(module.trainer.optimizers)
        self.schedulers = list(module.trainer.lr_scheduler_configs)
        self.configs = _configs_of(module, self.optimizers, declared_configs)
        if any(isinstance(config.scheduler, ReduceLROnPlateau) for config in self.schedulers):
            raise UserError("Lightning gives ReduceLROnPlateau no metric under manual optimisation. Use another.")

    def steps(self, stepping: Iterable[bool] | None) -> list[OptimizerStep]:
        """Return a step for each optimiser that `stepping` marks, or for all."""
        if stepping is None:
            stepping = [True for _ in self.optimizers]
        steps = []
        for index, takes_part in enumerate(stepping):
            if takes_part:
                scaler = self.scales.scaler(self.trainer, index)
                steps.append(OptimizerStep(self.module, self.configs[index], self.optimizers[index], scaler))
        return steps

    def multi_step_update(self, index: int) -> MultiStepUpdate:
        scaler = self.scales.scaler(self.trainer, index)
        return MultiStepUpdate(self.module, self.configs[index], self.optimizers[index], scaler)

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def set_rates(self) -> None:
        """Set the learning rates for the next update."""
        scheduled = {config.scheduler.optimizer: config.scheduler for config in self.schedulers}
        for optimizer in self.optimizers:
            if not isinstance(optimizer, MuonAdamW):
                continue
            if optimizer not in scheduled:
                optimizer.follow_schedule(self.trainer.global_step)
                continue
            # `MuonAdamW` does not load its rates from a checkpoint, and most schedulers go on from the current ones.
            for group, rate in zip(optimizer.param_groups, scheduled[optimizer].get_last_lr(), strict=True):
                group["lr"] = rate

    def step_schedulers(self) -> None:
        """Step the schedulers that are due after an update. Under manual optimisation, Lightning steps none."""
        for config in self.schedulers:
            if config.interval == "step":
                is_due = self.trainer.global_step % config.frequency == 0
            else:
                is_due = epoch_ends(self.trainer) and (self.trainer.current_epoch + 1) % config.frequency == 0
            if is_due:
                self.trainer.lightning_module.lr_scheduler_step(config.scheduler, None)


def _configs_of(
    module: LightningModule, optimizers: list[Any], declared_configs: Callable[[], list[OptimizerConfig]]
) -> list[OptimizerConfig]:
    if all(isinstance(optimizer, MuonAdamW) for optimizer in optimizers):
        return [optimizer.config for optimizer in optimizers]
    declared = declared_configs()
    if not declared:
        declared = [OptimizerConfig(module, prefix=f"optimizer_{index}_") for index in range(len(optimizers))]
        declared[0] = replace(declared[0], prefix="")
    if len(declared) != len(optimizers):
        raise UserError(
            f"{type(module).__name__} trains with {len(declared)} optimiser(s), and configure_optimizers returned "
            f"{len(optimizers)}. Return one for each of its optimizer_configs, in their order."
        )
    return [_with_decay_of(optimizer, config) for optimizer, config in zip(optimizers, declared, strict=True)]


def _with_decay_of(optimizer: torch.optim.Optimizer, config: OptimizerConfig) -> OptimizerConfig:
    """The weight decay is logged from the config, so it has to be the optimiser's real one."""
    weight_decay = max(group.get("weight_decay", 0.0) for group in optimizer.param_groups)
    return replace(config, weight_decay=weight_decay)
