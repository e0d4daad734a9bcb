"""A trained `VideoVAE`, frozen inside your own LightningModule: python frozen_vae.py CHECKPOINT"""

import sys

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

from litloom.lit_models import VideoVAE


class Brightness(LightningModule):
    """Reads a clip's brightness off its latents."""

    def __init__(self, vae: str) -> None:
        super().__init__()
        self.vae = VideoVAE.from_pretrained(vae).requires_grad_(False)
        latents = self.vae.encode(torch.zeros(1, 3, 1, 32, 32))
        self.head = nn.Linear(latents.shape[1], 1)

    def training_step(self, video: torch.Tensor) -> torch.Tensor:
        features = self.vae.encode(video).mean(dim=(2, 3, 4))
        brightness = video.mean(dim=(1, 2, 3, 4))
        loss = nn.functional.mse_loss(self.head(features)[:, 0], brightness)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.head.parameters(), lr=0.05)


model = Brightness(sys.argv[1])
clips = [torch.full((3, 5, 32, 32), value) for value in torch.linspace(-1, 1, 16).tolist()]
trainer = Trainer(max_epochs=30, logger=False, enable_checkpointing=False)
trainer.fit(model, DataLoader(clips, batch_size=8, shuffle=True))
