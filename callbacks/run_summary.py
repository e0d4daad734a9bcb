"""The summary that `fit` prints first: device, parameter count, batch size and data split."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule

from ..datamodules.base import BaseDataModule, ResumableDataModule
from ..lit_models.core.module import TrainingModule


class RunSummary(Callback):
    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        lines = {
            "Device": _describe_device(trainer),
            "Parameters": _describe_parameters(pl_module),
            "Batch": _describe_batch(trainer, pl_module),
        }
        if isinstance(trainer.datamodule, BaseDataModule):
            lines["Split"] = trainer.datamodule.describe_split()
            lines["Actions"] = trainer.datamodule.describe_actions()
        print("\n".join(f"{name}: {text}" for name, text in lines.items() if text), flush=True)


def _describe_device(trainer: Any) -> str:
    device = trainer.strategy.root_device
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        name = f"cpu, {torch.get_num_threads()} thread(s)"
    else:
        name = device.type
    if trainer.world_size > 1:
        name = f"{trainer.world_size} × {name}"
    return f"{name}, precision {trainer.precision}"


def _describe_parameters(module: LightningModule) -> str:
    trained = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    frozen = sum(parameter.numel() for parameter in module.parameters() if not parameter.requires_grad)
    if frozen:
        return f"{trained:,} trained, {frozen:,} frozen"
    return f"{trained:,} trained"


def _describe_batch(trainer: Any, module: LightningModule) -> str | None:
    data = trainer.datamodule
    if isinstance(data, ResumableDataModule):
        accumulated = trainer.accumulate_grad_batches
        if isinstance(module, TrainingModule):
            accumulated = module.accumulate_grad_batches
        total = data.batch_size * trainer.world_size * accumulated
        return f"{data.batch_size} on each device, {total} an update"
    if "batch_size" in module.hparams:
        return f"{module.hparams['batch_size']} on each device"
    return None
