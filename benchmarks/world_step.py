"""The layerwise and the chunked training step against the published loop: forward and backward passes.

"The published loop" is our own rewriting of the one that WorldPlay describes, on our network. It is not their code.
"""

import json
from collections.abc import Callable
from itertools import accumulate

import torch
import world_setup
from measure import DEVICE, seconds

from litloom.lit_models.core.training.blocks import checkpoint_activations


def extra_bytes(step: Callable[[], None]) -> int:
    """The most that tensors take during the step, beyond the weights and gradients that were there before."""
    step()
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(accumulate(size for _, size in events))


def gradient(world: torch.nn.Module, step: Callable[[], None]) -> torch.Tensor:
    world.zero_grad()
    step()
    return torch.cat([parameter.grad.flatten() for parameter in world.parameters()])


if __name__ == "__main__":
    world = world_setup.model()
    # Up to a window and a chunk, the three compute the same thing.
    *ours, slow = (gradient(world, step) for step in world_setup.steps(world, world_setup.clip(36)).values())
    figures = {"gradient_error": max(((fast - slow).norm() / slow.norm()).item() for fast in ours)}
    ways = world_setup.steps(world, world_setup.clip(64)).values()
    fast, chunked, slow = map(min, zip(*([seconds(step) for step in ways] for _ in range(4)), strict=True))
    figures |= {"seconds": fast, "published_seconds": slow, "speedup": slow / fast, "chunked_speedup": slow / chunked}
    long = world_setup.steps(world, world_setup.clip(128))
    whole, small, large = map(extra_bytes, long.values())
    figures |= {"mib": small / 2**20, "published_mib": large / 2**20, "memory_ratio": small / large}
    figures |= {"layerwise_mib": whole / 2**20, "layerwise_memory_ratio": whole / large}
    checkpoint_activations(world.network)
    whole, large = extra_bytes(long["layerwise"]), extra_bytes(long["published"])
    figures |= {"checkpointed_layerwise_mib": whole / 2**20, "checkpointed_published_mib": large / 2**20}
    print(json.dumps({"device": DEVICE.type} | {key: float(f"{value:.4g}") for key, value in figures.items()}))
