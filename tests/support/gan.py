"""A pipeline written by the "Going further" part of docs/new_pipeline.md."""

import copy

import torch.nn.functional as F
from new_pipeline import PointsDataModule
from torch import nn

from litloom.lit_models import OptimizerConfig, TrainingModule, build_network, update_ema


class Generator(nn.Sequential):
    def __init__(self, width: int = 8):
        super().__init__(nn.Linear(2, width), nn.GELU(), nn.Linear(width, 2))


class GAN(TrainingModule):
    pipeline = "gan"

    def __init__(self, network: nn.Module):
        super().__init__()
        self.save_hyperparameters(ignore="network")
        self.network, self.discriminator = build_network(network, "network"), nn.Linear(2, 1)
        self.ema = copy.deepcopy(self.network).requires_grad_(False)

    def optimizer_configs(self):
        return [OptimizerConfig(self.network), OptimizerConfig(self.discriminator, prefix="disc_")]

    def sharded_networks(self):
        return [self.network, self.discriminator, self.ema]

    def training_step(self, batch, batch_idx):
        fake = self.network(*self.noise(batch_idx, batch["points"].shape))
        self.discriminator.requires_grad_(False)
        self.add_gradients(loss := F.softplus(-self.discriminator(fake)).mean())
        self.discriminator.requires_grad_(True)
        real, fake = self.discriminator(batch["points"]), self.discriminator(fake.detach())
        self.add_gradients(disc_loss := (F.softplus(fake) + F.softplus(-real)).mean(), optimizer_idx=1)
        self.finish_batch({"loss": loss, "disc_loss": disc_loss})

    def on_update(self, update):
        if update.outcome == "stepped":
            update_ema(self.ema, self.network, 0.9, self.global_step)


def make_data(batch_size: int = 8) -> PointsDataModule:
    return PointsDataModule(batch_size=batch_size, val_fraction=0)
