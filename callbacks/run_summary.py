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
        device = trainer.strategy.root_device
        ranks = trainer.world_size
        data = trainer.datamodule
        if device.type == "cuda":
            kind = torch.cuda.get_device_name(device)
        else:
            kind = device.type
        kind += f", {torch.get_num_threads()} thread(s)" if device.type == "cpu" else ""
        sizes = [(parameter.numel(), parameter.requires_grad) for parameter in pl_module.parameters()]
        trained, frozen = (sum(size for size, trains in sizes if trains == wanted) for wanted in (True, False))
        lines = {
            "Device": f"{f'{ranks} × ' if ranks > 1 else ''}{kind}, precision {trainer.precision}",
            "Parameters": f"{trained:,} trained{f', {frozen:,} frozen' if frozen else ''}",
        }
        if isinstance(data, ResumableDataModule):
            owner = pl_module if isinstance(pl_module, TrainingModule) else trainer
            total = data.batch_size * ranks * owner.accumulate_grad_batches
            lines["Batch"] = f"{data.batch_size} on each device, {total} an update"
        elif "batch_size" in pl_module.hparams:
            lines["Batch"] = f"{pl_module.hparams['batch_size']} on each device"
        if isinstance(data, BaseDataModule) and (split := data.describe_split()):
            lines["Split"] = split
        print("\n".join(f"{name}: {text}" for name, text in lines.items()), flush=True)
