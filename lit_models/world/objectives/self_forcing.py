"""Training on the network's own outputs, so that it learns to correct the errors that a rollout feeds back to it.

A chunk's context is the clean latents that the network predicted for the chunks before it, as in DIAMOND (Alonso et
al., 2024, arXiv 2405.12399). Gradients are truncated at a random chunk, as in Self Forcing (Huang et al., 2025, arXiv
2506.08009).
"""

import torch
from torch import Tensor, nn

from ..batch import KVCache
from ..context.chunks import Context
from .flow import per_frame
from .noising import NoisedClip


def scored_frames(clip: NoisedClip, chunks: int | None, draw: int) -> slice:
    """Return the frames of `chunks` consecutive predicted chunks, at a position set by `draw`. None takes all."""
    chunking = clip.denoise.flow.chunking
    predicted = [chunk for chunk in chunking.cut(clip.generate.shape[1]) if chunking.predicts(chunk, clip.context)]
    count = min(chunks or len(predicted), len(predicted))
    first = draw % (len(predicted) - count + 1)
    return slice(predicted[first].start, predicted[first + count - 1].stop)


def self_forced_errors(network: nn.Module, clip: NoisedClip, scored: slice) -> Tensor:
    """Each sample's summed errors [B] over the `scored` frames. Those before them are predicted without gradients."""
    flow = clip.denoise.flow
    truth = clip.context
    # A predicted frame keeps the noise that `memory_noise` gave the true context frame.
    if flow.memory_noise:
        signal = 1 - truth.timestep / 1000
    else:
        signal = torch.ones_like(truth.timestep)
    kv_cache: list[KVCache] = []
    context: Context | None = None
    errors = []
    for frames in flow.chunking.cut(scored.stop):
        chunk = Context(truth.latents[:, frames], truth.timestep[:, frames], truth.controls.frames(frames))
        with torch.set_grad_enabled(frames.start >= scored.start):
            kv_cache = flow.chunking.next_kv_cache(
                network, kv_cache, context, chunk.controls, frames.stop - frames.start
            )
            if flow.chunking.predicts(frames, truth):
                error, deviation = clip.denoise.with_deviation(frames, kv_cache)
                chunk = chunk._replace(latents=torch.addcmul(chunk.latents, per_frame(signal[:, frames]), deviation))
                errors += [error] if frames.start >= scored.start else []
        context = flow.chunking.extended(context, chunk)
    return torch.stack(errors).sum(dim=0)
