"""A module and data that know nothing of litloom. Its command line runs them, from this folder:

python -m litloom fit --model your_module.Regression --data your_module.Line --trainer.max_steps 200
"""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(LightningModule):
    def __init__(self, lr: float = 0.1) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layer = nn.Linear(1, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        x, y = batch
        loss = nn.functional.mse_loss(self.layer(x), y)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        x, y = batch
        self.log("val/loss", nn.functional.mse_loss(self.layer(x), y))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.hparams["lr"])


class Line(LightningDataModule):
    def train_dataloader(self) -> DataLoader:
        x = torch.linspace(-1, 1, 400)[:, None]
        return DataLoader(TensorDataset(x, 3 * x + 1), batch_size=8, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        x = torch.linspace(-2, 2, 8)[:, None]
        return DataLoader(TensorDataset(x, 3 * x + 1), batch_size=8)
