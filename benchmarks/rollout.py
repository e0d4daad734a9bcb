"""Sampling against cached keys and values, against sampling without; and the memory of a long `litloom rollout`."""

import json
import tempfile
from itertools import pairwise
from pathlib import Path

import torch
import world_setup
from measure import DEVICE, peak_bytes, seconds

from litloom.cli import main as litloom
from litloom.lit_models.world.flow import sampling_sigmas

FRAMES, STEPS = 64, 8


@torch.no_grad()
def without_cache(world, batch) -> torch.Tensor:
    video, controls, generate = batch["video"].clone(), world.normalizer.controls(batch), batch["i2v_mask"]
    for chunk in world.chunking.cut(FRAMES):
        new = generate[:, chunk, None, None, None]
        x = torch.where(new, torch.randn_like(video[:, chunk]), video[:, chunk])
        for sigma, lower in pairwise(sampling_sigmas(STEPS, 5.0)):
            velocity = world_setup.uncached(world, video, x, 1000 * sigma * generate[:, chunk], controls, chunk)
            x = x + (lower - sigma) * velocity * new
        video[:, chunk] = x
    return video


def main(work: Path) -> None:
    world, batch = world_setup.model(), world_setup.clip(FRAMES)
    both = lambda: list(world.rollout(batch["video"][:, :1], FRAMES, batch, STEPS)), lambda: without_cache(world, batch)
    fast, slow = (min(times) for times in zip(*([seconds(way) for way in both] for _ in range(2)), strict=True))
    litloom(["demo", "--preset", "tiny", "--out", work])
    command = "rollout", "--ckpt", work / "world/checkpoints/last.ckpt", "--out", work / "long.mp4", "--pose"
    short, long = (peak_bytes(litloom, (*command, f"right-{frames - 1}")) for frames in (300, 3000))
    figures = {"seconds": fast, "uncached_seconds": slow, "speedup": slow / fast}
    figures |= {"peak_mib": long / 2**20, "memory_growth": long / short}
    print(json.dumps({"device": DEVICE.type} | {key: float(f"{value:.4g}") for key, value in figures.items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
