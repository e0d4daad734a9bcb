"""The chunked training step against the published loop, on the same network: forward and backward passes."""

import json
from collections.abc import Callable
from itertools import accumulate

import torch
import world_setup
from measure import DEVICE, seconds

from litloom.lit_models.world.chunks import backpropagate_chunks


def steps(frames: int) -> tuple[torch.nn.Module, Callable[[], None], Callable[[], None]]:
    world, batch = world_setup.model(), world_setup.clip(frames)
    clean, controls, generate = batch["video"], world.normalizer.controls(batch), batch["i2v_mask"]
    noise, level = torch.randn_like(clean), torch.zeros(1, frames, device=DEVICE)  # The level stands for σ = 0.5.

    def ours() -> None:
        errors_of = world.flow.errors(world.network, clean, controls, generate, level, noise)
        past = world.flow.past(clean, controls, generate, level, None)
        backpropagate_chunks(world.network, world.chunking, past, lambda *a: errors_of(*a).sum(), torch.Tensor.backward)

    def published() -> None:
        for chunk in world.chunking.cut(frames):
            x, epsilon, sigma = clean[:, chunk], noise[:, chunk], 0.5 * generate[:, chunk]
            noisy = torch.lerp(x, epsilon, sigma[..., None, None, None])
            output = world_setup.uncached(world, clean, noisy, 1000 * sigma, controls, chunk)
            ((output - (epsilon - x)).square().mean(dim=(2, 3, 4)) * generate[:, chunk]).sum().backward()

    return world, ours, published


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
    world, *both = steps(36)  # Up to a window and a chunk, the two compute the same thing.
    fast, slow = (gradient(world, step) for step in both)
    figures = {"gradient_error": ((fast - slow).norm() / slow.norm()).item()}
    _, *both = steps(64)
    fast, slow = (min(times) for times in zip(*([seconds(step) for step in both] for _ in range(3)), strict=True))
    figures |= {"seconds": fast, "published_seconds": slow, "speedup": slow / fast}
    _, *both = steps(128)
    small, large = map(extra_bytes, both)
    figures |= {"mib": small / 2**20, "published_mib": large / 2**20, "memory_ratio": small / large}
    print(json.dumps({"device": DEVICE.type} | {key: float(f"{value:.4g}") for key, value in figures.items()}))
