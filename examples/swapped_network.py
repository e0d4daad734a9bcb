"""`VideoVAE`'s training around an autoencoder of your own, which here codes each frame alone."""

import torch
from lightning.pytorch import Trainer
from torch import nn

from litloom.datamodules import VideoDataModule
from litloom.lit_models import VideoVAE


class Encoder(nn.Conv3d):
    def forward(self, video: torch.Tensor, stream: object) -> torch.Tensor:
        """The latents' mean and log-variance. Only a layer that looks back in time needs `stream`."""
        mean = super().forward(video)
        return torch.cat([mean, torch.full_like(mean, -8)], dim=1)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.last_layer = nn.ConvTranspose3d(8, 3, kernel_size=(1, 4, 4), stride=(1, 4, 4))

    def forward(self, latents: torch.Tensor, stream: object) -> torch.Tensor:
        return self.last_layer(latents)


class Patches(nn.Module):
    time_stride = 1
    space_stride = 4

    def __init__(self) -> None:
        super().__init__()
        self.encoder = Encoder(3, 8, kernel_size=(1, 4, 4), stride=(1, 4, 4))
        self.decoder = Decoder()


model = VideoVAE(Patches(), disc_weight=0, lr=0.02, warmup_steps=1)
data = VideoDataModule(clip_frames=2, height=32, room_episodes=8)
trainer = Trainer(max_steps=60, logger=False, enable_checkpointing=False, limit_val_batches=0)
trainer.fit(model, datamodule=data)
trainer.save_checkpoint("patches.ckpt")
model = VideoVAE.load_from_checkpoint("patches.ckpt", network=Patches())
(scores,) = Trainer(logger=False).validate(model, datamodule=data)
