"""Flow matching on points in the plane. From this folder, run `litloom fit --config new_pipeline.yaml`."""

import numpy as np
import torch
from torch import nn

from litloom.datamodules import ResumableDataModule
from litloom.lit_models import OptimizerConfig, Schedule, TrainingModule


class PointFlow(TrainingModule):
    pipeline = "points"
    network_arguments = ()
    fixed_arguments = ("width",)

    def __init__(
        self,
        width: int = 64,
        lr: float = 3e-3,
        weight_decay: float = 0.0,
        gradient_clip_val: float | None = 1.0,
        accumulate_grad_batches: int = 1,
        max_bad_updates: int = 10,
        init_from: str | None = None,
    ):
        super().__init__(accumulate_grad_batches, max_bad_updates, init_from)
        self.save_hyperparameters()
        self.network = nn.Sequential(
            nn.Linear(3, width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, 2),
        )

    def optimizer_configs(self):
        config = OptimizerConfig(
            self.network,
            Schedule("cosine", warmup_steps=1, total_steps=3_000, floor=0.1),
            lr=self.hparams.lr,
            weight_decay=self.hparams.weight_decay,
            gradient_clip_val=self.hparams.gradient_clip_val,
        )
        return [config]

    def forward(self, x, time):
        """Return the velocity at points x [B,2] and times [B,1]. Time runs from noise at 0 to data at 1."""
        return self.network(torch.cat([x, time], dim=1))

    def flow_losses(self, points, noise, time_logit):
        """Return each point's loss, [B]."""
        time = time_logit.sigmoid()
        noisy = torch.lerp(noise, points, time)
        velocity = self(noisy, time).float()
        target = points - noise
        return (velocity - target).square().mean(dim=1)

    def loss(self, batch):
        """Return the loss for a training loop that is not litloom's."""
        points = batch["points"]
        noise = torch.randn_like(points)
        time_logit = torch.randn(len(points), 1, device=points.device)
        return self.flow_losses(points, noise, time_logit).mean()

    def seeded_losses(self, batch, batch_idx):
        points = batch["points"]
        noise, time_logit = self.noise(batch_idx, points.shape, (len(points), 1))
        return self.flow_losses(points, noise, time_logit)

    def training_step(self, batch, batch_idx):
        loss = self.seeded_losses(batch, batch_idx).mean()
        self.add_gradients(loss)
        self.finish_batch({"loss": loss})

    def validation_step(self, batch, batch_idx):
        self.score(batch, {"loss": self.seeded_losses(batch, batch_idx)})

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        (x,) = self.noise(batch_idx, batch["points"].shape)
        steps = 20
        for step in range(steps):
            time = torch.full_like(x[:, :1], step / steps)
            x = x + self(x, time) / steps
        return {"records": [{"point": point} for point in x.tolist()]}


class Points:
    def __init__(self, points):
        self.points = points.float()

    def __len__(self):
        return len(self.points)

    def __getitem__(self, keys):
        return {"points": self.points[[key.item for key in keys]]}


class PointsDataModule(ResumableDataModule):
    def __init__(self, path: str | None = None, batch_size: int = 256, val_fraction: float = 0.1, num_workers: int = 0):
        super().__init__(path, batch_size, val_fraction, num_workers)
        self.save_hyperparameters()

    def load(self):
        if self.path is None:
            angles = torch.arange(2_000.0)
            points = 3 * torch.stack([angles.cos(), angles.sin()], dim=1)  # A circle of radius 3.
        else:
            points = torch.tensor(np.load(self.path))  # A .npy file of shape [N,2].
        held_out = round(self.val_fraction * len(points))
        return Points(points[held_out:]), Points(points[:held_out])
