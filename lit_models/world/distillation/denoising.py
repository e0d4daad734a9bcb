"""A network's estimate of a clip's clean frames, which is what both stages of distillation compare."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..batch import Frames, per_frame
from ..data.features import with_uniform_vectors
from ..data.normalizer import Normalizer
from ..inference.sampling import Guidance
from ..networks.interface import WorldNetwork
from ..objectives.loss import NoisedClip, WorldLoss, check_prediction
from ..objectives.teacher_forcing import Predict, TeacherForcing

FrameLosses = Callable[[slice, Tensor], Tensor]
"""Returns the loss [B,T] of each of these frames, given their clean estimate."""


class Noisy(NamedTuple):
    """Latents [B,T,C,H,W] and each frame's noise level [B,T], which is 0 unless the frame is generated."""

    latents: Tensor
    sigma: Tensor

    @classmethod
    def of(cls, clip: NoisedClip) -> "Noisy":
        return cls(torch.lerp(clip.clean, clip.noise, per_frame(clip.sigma)), clip.sigma)

    def select(self, frames: slice) -> "Noisy":
        return Noisy(self.latents[:, frames], self.sigma[:, frames])


@dataclass(frozen=True)
class ClipDenoiser:
    """Denoises each chunk of a clip, given the clip's context before it.

    Which frames of the context a chunk sees depends only on the clip, so all networks get the same memory.
    """

    loss: WorldLoss
    clip: NoisedClip
    layerwise: bool

    def estimate(self, frames: slice, noisy: Noisy, predict: Predict) -> Tensor:
        """Return the clean estimate of these frames of the clip, of which `noisy` is a noised copy."""
        generate = self.clip.generate[:, frames]
        timestep = self.loss.context_noise.timestep(noisy.sigma, generate)
        output = predict(Frames(noisy.latents, timestep, self.clip.context.controls.frames(frames)))
        check_prediction(output, noisy.latents)
        output = with_uniform_vectors(output.to(noisy.latents.dtype), self.clip.features)
        clean = self.loss.objective.clean(output, noisy.latents, noisy.sigma)
        return torch.where(per_frame(noisy.sigma > 0), clean, noisy.latents)

    @torch.no_grad()
    def clean(self, network: WorldNetwork, noisy: Noisy) -> Tensor:
        """Return the estimate of the whole clip."""

        def estimate(frames: slice, predict: Predict) -> Tensor:
            return self.estimate(frames, noisy.select(frames), predict)

        teacher_forcing = self._teacher_forcing(network)
        first_predicted = teacher_forcing.predicted_chunks()[0].start
        return torch.cat([noisy.latents[:, :first_predicted], *teacher_forcing.map(estimate)], dim=1)

    def guided(self, network: WorldNetwork, noisy: Noisy, guidance: Guidance, normalizer: Normalizer) -> Tensor:
        """Return that estimate with classifier-free guidance."""
        conditional = self.clean(network, noisy)
        if guidance.scale == 1:
            return conditional
        context = self.clip.context
        everyone = torch.ones_like(self.clip.generate[:, 0])
        without_text = everyone & guidance.drops_text
        without_actions = everyone & guidance.drops_actions
        controls = normalizer.without(context.controls, without_text, without_actions)
        clip = self.clip._replace(context=context._replace(controls=controls))
        unconditional = ClipDenoiser(self.loss, clip, self.layerwise).clean(network, noisy)
        return torch.lerp(unconditional, conditional, guidance.scale)

    def errors_in_parts(self, network: WorldNetwork, noisy: Noisy, losses: FrameLosses) -> Iterator[Tensor]:
        """Yield the summed losses [B] of parts of the clip. The caller backpropagates each before the next."""

        def errors(frames: slice, predict: Predict) -> Tensor:
            clean = self.estimate(frames, noisy.select(frames), predict)
            return (losses(frames, clean) * self.clip.generate[:, frames]).sum(dim=1)

        return self._teacher_forcing(network).map_in_parts(errors)

    def _teacher_forcing(self, network: WorldNetwork) -> TeacherForcing:
        return TeacherForcing(network, self.loss.chunking, self.clip.context, self.clip.given, self.layerwise)
