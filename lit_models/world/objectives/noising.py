"""Preparing a batch for a training step: the clip as context, and its chunks with their noise."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.errors import UserError
from ..context.chunks import Context
from ..data.normalizer import Normalizer
from .augmentation import jittered, shifted
from .flow import Denoising, Flow


class NoisedClip(NamedTuple):
    """`context` is the clean clip, `denoise` runs a noisy chunk, and `generate` [B,T] marks the scored frames."""

    context: Context
    denoise: Denoising
    generate: Tensor


@dataclass(frozen=True)
class Noising:
    """Normalises, augments and noises a batch. Fields after `flow` are `WorldModel`'s, and apply only in training."""

    flow: Flow
    caption_dropout: float = 0.0
    action_dropout: float = 0.0
    patch_loss_share: float = 0.0
    latent_jitter: float = 0.0
    latent_shift: int = 0
    huber_delta: float | None = None

    def __call__(
        self, network: nn.Module, normalizer: Normalizer, batch: Mapping[str, Any], draw: Callable[..., list[Tensor]]
    ) -> NoisedClip:
        """`draw(*shapes)` gives standard normal noise of each shape."""
        flow = self.flow
        controls = normalizer.controls(batch)
        clean = normalizer.standardize(batch["video"])
        given = int(batch.get("given_frames", 0))
        size, frames, channels = clean.shape[:3]
        if flow.chunking.lone_first_frame and frames == 1:
            raise UserError("With lone_first_frame a clip needs at least 2 frames. Raise --data.clip_frames.")
        if given >= frames:
            raise UserError(f"The batch's given_frames is {given}, which leaves none of its {frames} to predict.")
        generate = torch.ones(size, frames, dtype=torch.bool, device=clean.device)
        generate[:, : max(given, flow.chunking.lone_first_frame)] = False
        for mask in (batch.get("i2v_mask"), batch.get("frame_mask")):
            if mask is not None:
                generate &= mask.bool()

        # The order of the draws is fixed and unneeded ones are skipped, so runs of earlier releases resume exactly.
        shapes: dict[str, Any] = {"level": (size, frames), "noise": clean.shape, "memory_level": (size, frames)}
        shapes |= {"dropout": (size, 2)} | ({"memory_noise": clean.shape} if flow.memory_noise else {})
        shapes |= {"jitter": (size, 2, channels)} if self.latent_jitter else {}
        shapes |= {"shift": (size, 2)} if self.latent_shift else {}
        draws = {name: values.to(clean.dtype) for name, values in zip(shapes, draw(*shapes.values()), strict=True)}

        if self.latent_jitter:
            clean = jittered(clean, self.latent_jitter, torch.special.ndtr(draws["jitter"]))
        if self.latent_shift:
            clean = shifted(clean, self.latent_shift, torch.special.ndtr(draws["shift"]))
        if self.caption_dropout or self.action_dropout:
            caption, action = torch.special.ndtr(draws["dropout"]).unbind(1)
            controls = normalizer.without(controls, caption < self.caption_dropout, action < self.action_dropout)
        context = flow.context(clean, controls, generate, draws["memory_level"], draws.get("memory_noise"))
        denoise = flow.errors(network, clean, controls, generate, draws["level"], draws["noise"])
        denoise = replace(denoise, patch_loss_share=self.patch_loss_share, huber_delta=self.huber_delta)
        return NoisedClip(context._replace(given=given), denoise, generate)
