"""Sampling with a rolling KV cache, against three other ways; and the memory of a long `litloom rollout`.

The peers are our own rewritings, and run the same network:
- `rebuilt` encodes the whole window anew for each chunk, as WorldPlay does, and each step attends to that KV cache.
- `rebuilt_static` also encodes the window's positions only once a chunk, as we do.
- `uncached` runs the window through the network at every step.
"""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import world_setup
from measure import DEVICE, peak_bytes, real_or_tiny, seconds

from litloom.cli import main as litloom
from litloom.lit_models import Frames
from litloom.lit_models.world.networks.kv_cached import ReusedKVCache

FRAMES = real_or_tiny(64, 36)
REPEATS = real_or_tiny(5, 1)
ROLLOUT_FRAMES = real_or_tiny((300, 3000), (3, 30))


def rebuilt(world, video, controls, chunk, container=list):
    size = world.chunking.size
    first = max(0, chunk.start - size * world.chunking.window)
    clip = Frames(video, video.new_zeros(video.shape[:2]), controls)
    sizes = [size] * ((chunk.start - first) // size)
    cache = container()
    if sizes:
        window = clip.select(slice(first, chunk.start))._replace(chunks=sizes)
        cache = container(world.network.update(None, window))
    own = controls.frames(chunk)
    return lambda x, timestep: world.network(x, timestep, own, cache)


def uncached(world, video, controls, chunk):
    return lambda x, timestep: world_setup.uncached(world, video, x, timestep, controls, chunk)


@torch.no_grad()
def sample(world, batch, steps: int, denoiser_for) -> Iterator[torch.Tensor]:
    video = batch["video"].clone()
    controls = world.normalizer.controls(batch)
    generate = batch["i2v_mask"]
    sigmas = world.sampler(steps).sigmas
    for chunk in world.chunking.cut(FRAMES):
        new = generate[:, chunk, None, None, None]
        denoise = denoiser_for(world, video, controls, chunk)
        x = torch.where(new, torch.randn_like(video[:, chunk]), video[:, chunk])
        for sigma, lower in pairwise(sigmas):
            x = x + (lower - sigma) * denoise(x, 1000 * sigma * generate[:, chunk]) * new
        video[:, chunk] = x
        yield x


def chunk_seconds(world, batch, steps: int, peers: list, repeats: int) -> torch.Tensor:
    """Each chunk's median time, ours and then each peer's. They take turns, so a busy machine slows all alike."""
    times = []
    for _ in range(repeats):
        ways = [world.rollout(batch["video"][:, :1], FRAMES, batch, steps)]
        ways += [sample(world, batch, steps, peer) for peer in peers]
        times.append([[seconds(way.__next__) for way in ways] for _ in world.chunking.cut(FRAMES)])
    return torch.tensor(times).median(dim=0).values


def main(work: Path) -> None:
    world = world_setup.model()
    batch = world_setup.clip(FRAMES)
    figures = {}

    times = chunk_seconds(world, batch, 4, [rebuilt, partial(rebuilt, container=ReusedKVCache)], REPEATS)
    ours, plain, static = times.sum(0).tolist()
    figures["seconds"] = ours
    figures["speedup_rebuilt"] = plain / ours
    figures["speedup_rebuilt_static"] = static / ours
    ours, plain, _ = times[world.chunking.window :].sum(0).tolist()
    figures["speedup_rebuilt_full_window"] = plain / ours

    ours, plain, slow = chunk_seconds(world, batch, 8, [rebuilt, uncached], 1).sum(0).tolist()
    figures["speedup_rebuilt_8_steps"] = plain / ours
    figures["speedup"] = slow / ours

    litloom(["demo", "--preset", "tiny", "--out", work])
    command = "rollout", "--ckpt", work / "world/checkpoints/last.ckpt", "--out", work / "long.mp4", "--pose"
    peaks = [peak_bytes(litloom, (*command, f"right-{frames - 1}")) for frames in ROLLOUT_FRAMES]
    figures["peak_mib"] = peaks[1] / 2**20
    figures["memory_growth"] = peaks[1] / peaks[0]
    print(json.dumps({"device": DEVICE.type} | {key: float(f"{value:.4g}") for key, value in figures.items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
