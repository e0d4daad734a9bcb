"""The network and the clips that the world model's benchmarks share."""

import torch
from measure import DEVICE

from litloom.lit_models import WorldModel, WorldTransformer
from litloom.lit_models.world.batch import Inputs
from litloom.lit_models.world.cameras import Steps, parse_pose_string, poses_from_labels
from litloom.lit_models.world.summary import DataSummary


def clip(frames: int) -> dict[str, torch.Tensor]:
    """Wan2.2's latents at the cache's default size, 48×10×20 or 50 tokens a frame, with labels and cameras."""
    labels = parse_pose_string(f"w+right-{frames - 1}")
    batch = {
        "video": torch.randn(frames, 48, 10, 20),
        "action": torch.from_numpy(labels),
        "w2c": torch.from_numpy(poses_from_labels(labels, Steps())).float(),
        "intrinsic": torch.tensor([[0.6, 0, 0.5], [0, 0.6, 0.5], [0, 0, 1]]).expand(frames, 3, 3),
        "i2v_mask": torch.arange(frames) > 0,
    }
    return {key: value[None].to(DEVICE) for key, value in batch.items()}


def model() -> WorldModel:
    """Width 192 and four layers, with the published chunks of 4 and window of 8."""
    torch.manual_seed(0)
    world = WorldModel(WorldTransformer(num_layers=4, num_attention_heads=4, attention_head_dim=48, ffn_dim=768))
    world.adapt(DataSummary(Inputs.of(clip(2))))
    for parameter in world.parameters():
        parameter.data.add_(0.02 * torch.randn_like(parameter))
    return world.to(DEVICE)


def uncached(world: WorldModel, clean, noisy, timestep, controls, chunk: slice) -> torch.Tensor:
    """The published way to run a noisy chunk: one pass over it and its whole window of clean frames."""
    size, window = world.chunking.size, world.chunking.window
    first = max(0, chunk.start - size * window)
    latents = torch.cat([clean[:, first : chunk.start], noisy], dim=1)
    timesteps = torch.nn.functional.pad(timestep, (chunk.start - first, 0))
    chunks = [size] * (latents.shape[1] // size)
    return world.network(latents, timesteps, controls.frames(slice(first, chunk.stop)), chunks=chunks)[:, -size:]
