"""A world model under your own `Trainer`, on your own `DataLoader`: a bright bar that each action moves."""

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from litloom.lit_models import WorldBatch, WorldModel


def clip(frames: int = 4, side: int = 4) -> WorldBatch:
    """Latents [T,C,H,W], and the action [T,A] that led to each."""
    moves = torch.randint(-1, 2, (frames,))
    video = torch.zeros(frames, 1, side, side)
    video[torch.arange(frames), 0, :, moves.cumsum(0) % side] = 2
    return {"video": video, "action": moves[:, None].float(), "i2v_mask": torch.arange(frames) > 0}


model = WorldModel(chunk_latent_num=2, prediction="clean", lr=3e-3, warmup_steps=5, sampling_steps=4)
loader = DataLoader([clip() for _ in range(512)], batch_size=16)
held_out = DataLoader([clip() for _ in range(32)], batch_size=16)
trainer = Trainer(max_steps=40, logger=False, enable_checkpointing=False)
(before,) = trainer.validate(model, held_out, verbose=False)
trainer.fit(model, loader)
(after,) = trainer.validate(model, held_out, verbose=False)
print(f"held-out loss {before['val/loss']:.3f} -> {after['val/loss']:.3f}")
