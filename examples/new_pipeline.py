"""Flow matching on points in the plane. From this folder, run `litloom fit --config new_pipeline.yaml`."""

import numpy as np
import torch
from torch import nn

from litloom.datamodules import ResumableDataModule
from litloom.lit_models import OptimizerConfig, Schedule, TrainingModule


class PointFlow(TrainingModule):
    pipeline, network_arguments, fixed_arguments = "points", (), ("width",)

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
        layers = nn.Linear(3, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 2)
        self.network = nn.Sequential(*layers)

    def optimizer_configs(self):
        hp, schedule = self.hparams, Schedule("cosine", warmup_steps=1, total_steps=3_000, floor=0.1)
        rest = {"weight_decay": hp.weight_decay, "gradient_clip_val": hp.gradient_clip_val}
        return [OptimizerConfig(self.network, schedule, hp.lr, **rest)]

    def losses(self, batch, batch_idx):
        points = batch["points"]
        noise, logit = self.noise(batch_idx, points.shape, (len(points), 1))
        velocity = self.network(torch.cat([torch.lerp(noise, points, logit.sigmoid()), logit.sigmoid()], dim=1))
        return (velocity.float() - (points - noise)).square().mean(dim=1)

    def training_step(self, batch, batch_idx):
        loss = self.losses(batch, batch_idx).mean()
        self.add_gradients(loss)
        self.finish_batch({"loss": loss})

    def validation_step(self, batch, batch_idx):
        self.score(batch, {"loss": self.losses(batch, batch_idx)})

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        (x,) = self.noise(batch_idx, batch["points"].shape)
        for step in range(20):
            x = x + self.network(torch.cat([x, torch.full_like(x[:, :1], step / 20)], dim=1)) / 20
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
        angles = torch.arange(2_000.0)  # Without a .npy file of shape [N,2], the points lie on a circle of radius 3.
        points = torch.tensor(np.load(self.path)) if self.path else 3 * torch.stack([angles.cos(), angles.sin()], 1)
        held_out = round(self.val_fraction * len(points))
        return Points(points[held_out:]), Points(points[:held_out])
