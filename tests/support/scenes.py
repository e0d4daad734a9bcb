"""Programs that tests run as ranks, which a new process must be able to import."""

import os

import torch
from torch.utils.data import DataLoader

from litloom.lit_models import FSDP2Strategy, PatchDiscriminator, VideoVAE
from support.running import plain_trainer
from support.wan import small_wan


def videos_on_one_rank_and_images_on_the_other(args):
    torch.manual_seed(0)
    rank, (strategy,) = int(os.environ["LOCAL_RANK"]), args
    phases = {"disc_start": 0, "disc_warmup": 1, "disc_warmup_alone": True}
    extras = {"learn_logvar": True, "lecam_weight": 0.1, "ema_decay": 0.5, "activation_checkpointing": True}
    model = VideoVAE(small_wan(), PatchDiscriminator(4, 2, dims=3), **phases, **extras)
    batch = {"video": torch.rand(1, 3, (9, 2)[rank], 16, 16), "identifier": ("video", "image")[rank]}
    settings = {"devices": 2, "use_distributed_sampler": False, "max_steps": 3}
    trainer = plain_trainer(strategy=FSDP2Strategy() if strategy == "fsdp" else strategy, **settings)
    trainer.fit(model, DataLoader([batch], batch_size=None))
    trainer.save_checkpoint(f"{strategy}/checkpoints/last.ckpt")
