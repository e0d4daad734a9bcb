"""The student's own rollout of a training clip, as in Self Forcing (Huang et al., 2025, arXiv 2506.08009)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..batch import Frames, per_frame
from ..context.chunks import Chunking
from ..networks.interface import WorldNetwork
from ..objectives.loss import NoisedClip, WorldLoss
from .denoising import ClipDenoiser, Noisy


class TrainingRollout(NamedTuple):
    """What the student made of a clip.

    Attributes:
        clip: The clip, with the rollout in place of its `clean` frames and of its `context`.
        last_input: What each chunk's last step was given. That step is run again for its gradient.
    """

    clip: NoisedClip
    last_input: Noisy


def with_true_prefix(clip: NoisedClip, frames: slice) -> NoisedClip:
    """Return the clip up to the end of these frames, with all earlier ones given."""
    kept = slice(0, frames.stop)
    generate = clip.generate[:, kept].clone()
    generate[:, : frames.start] = False
    return clip._replace(
        clean=clip.clean[:, kept],
        context=clip.context.select(kept),
        generate=generate,
        given=max(clip.given, frames.start),
        sigma=clip.sigma[:, kept] * generate,
        noise=clip.noise[:, kept],
    )


@torch.no_grad()
def roll_out(
    network: WorldNetwork,
    loss: WorldLoss,
    clip: NoisedClip,
    sigmas: Sequence[float],
    noise: Sequence[Tensor],
    context_noise: Tensor,
) -> TrainingRollout:
    """Generate the clip's frames as a `Sampler` does by the consistency method.

    Args:
        network: The student.
        loss: The student's objective, chunks and context noise.
        clip: The given frames and the controls.
        sigmas: The noise level of each step. The result is the last step's clean estimate.
        noise: The noise of each step, shaped like the clip.
        context_noise: The noise that a finished chunk gets as context.
    """
    chunking = _without_eviction(loss.chunking)
    denoiser = ClipDenoiser(loss, clip, layerwise=False)
    rollout = clip.clean.clone()
    last_latents = clip.clean.clone()
    context = Frames(clip.context.latents.clone(), clip.context.timestep.clone(), clip.context.controls)
    state = None
    history = None
    for chunk in chunking.cut(context.length):
        controls = context.controls.frames(chunk)
        # A retrieved state does not build on the one before, so given chunks need none.
        if clip.predicts(chunk) or chunking.retrieval is None:
            state = chunking.next_state(network, state, history, controls, chunk.stop - chunk.start)
        if clip.predicts(chunk):
            state = network.prepare_for_sampling(state)
            generate = clip.generate[:, chunk]
            clean = clip.clean[:, chunk]
            for level, fresh in zip(sigmas, noise, strict=True):
                sigma = level * generate.to(clean.dtype)
                noisy = Noisy(torch.lerp(clean, fresh[:, chunk], per_frame(sigma)), sigma)
                clean = denoiser.estimate(chunk, noisy, partial(network.predict, state))
            rollout[:, chunk] = clean
            last_latents[:, chunk] = noisy.latents
            latents, timestep = loss.context_noise.in_sampling(clean, generate, context_noise[:, chunk])
            context.latents[:, chunk] = latents
            context.timestep[:, chunk] = timestep
        history = chunking.extended(history, context.select(chunk))
    last_sigma = sigmas[-1] * clip.generate.to(rollout.dtype)
    return TrainingRollout(clip._replace(clean=rollout, context=context), Noisy(last_latents, last_sigma))


def _without_eviction(chunking: Chunking) -> Chunking:
    """The teacher and the critic retrieve from the whole clip, so the student must not forget any of it."""
    if chunking.retrieval is None:
        return chunking
    return replace(chunking, retrieval=chunking.retrieval._replace(capacity=None))
