"""The layerwise and the chunked training step against the published loop: forward and backward passes.

"The published loop" is our own rewriting of the one that WorldPlay describes, on our network. It is not their code.
"""

import json
from collections.abc import Callable
from itertools import accumulate

import torch
import world_setup
from measure import DEVICE, real_or_tiny, rounded, seconds_in_turns

from litloom.lit_models import WorldModel
from litloom.lit_models.core.training.blocks import checkpoint_activations

COMPARED_FRAMES = real_or_tiny(36, 8)
"""Up to a window and a chunk, the three compute the same thing."""
TIMED_FRAMES = real_or_tiny(64, 8)
LONG_FRAMES = real_or_tiny(128, 8)
REPEATS = real_or_tiny(4, 1)
MIB = 2**20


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
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: (event.start_ns(), event.nbytes()))
    return max(accumulate(event.nbytes() for event in events))


def gradient(world: torch.nn.Module, step: Callable[[], None]) -> torch.Tensor:
    world.zero_grad()
    step()
    return torch.cat([parameter.grad.flatten() for parameter in world.parameters()])


def gradient_error(world: WorldModel) -> float:
    steps = world_setup.steps(world, world_setup.clip(COMPARED_FRAMES))
    gradients = {name: gradient(world, step) for name, step in steps.items()}
    published = gradients.pop("published")
    errors = [(ours - published).norm() / published.norm() for ours in gradients.values()]
    return max(errors).item()


def speed_figures(world: WorldModel) -> dict[str, float]:
    steps = world_setup.steps(world, world_setup.clip(TIMED_FRAMES))
    times = seconds_in_turns(list(steps.values()), REPEATS)
    best = {name: min(own_times) for name, own_times in zip(steps, times, strict=True)}
    return {
        "seconds": best["layerwise"],
        "published_seconds": best["published"],
        "speedup": best["published"] / best["layerwise"],
        "chunked_speedup": best["published"] / best["chunked"],
    }


def memory_figures(world: WorldModel) -> dict[str, float]:
    """This leaves activation checkpointing on."""
    steps = world_setup.steps(world, world_setup.clip(LONG_FRAMES))
    mib = {name: extra_bytes(step) / MIB for name, step in steps.items()}
    checkpoint_activations(world.network)
    return {
        "mib": mib["chunked"],
        "published_mib": mib["published"],
        "memory_ratio": mib["chunked"] / mib["published"],
        "layerwise_mib": mib["layerwise"],
        "layerwise_memory_ratio": mib["layerwise"] / mib["published"],
        "checkpointed_layerwise_mib": extra_bytes(steps["layerwise"]) / MIB,
        "checkpointed_published_mib": extra_bytes(steps["published"]) / MIB,
    }


def main() -> None:
    world = world_setup.model()
    figures = {
        "device": DEVICE.type,
        "gradient_error": gradient_error(world),
        **speed_figures(world),
        **memory_figures(world),
    }
    print(json.dumps(rounded(figures)))


if __name__ == "__main__":
    main()
