"""A network's errors on a training clip, given the true earlier frames or its own outputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..batch import Frames, per_frame
from ..context.noise import TIMESTEPS
from ..data.features import with_uniform_vectors
from ..networks.interface import WorldNetwork
from .loss import NoisedClip, WorldLoss
from .teacher_forcing import Predict, TeacherForcing


@dataclass(frozen=True)
class ClipPass:
    """One pass of a network through one clip. Errors are each sample's sum over its scored frames, [B].

    Attributes:
        loss: The loss's settings.
        network: The network.
        clip: The clip and its noise.
        layerwise: Whether to run the whole clip at once, if the network can.
        self_forced: With self forcing, the frames that are scored. None conditions on the true frames.
    """

    loss: WorldLoss
    network: WorldNetwork
    clip: NoisedClip
    layerwise: bool = False
    self_forced: slice | None = None

    def scored_frames(self) -> Tensor:
        """Return how many frames of each sample are scored, [B]."""
        if self.self_forced is None:
            return self.clip.generate.sum(dim=1)
        return self.clip.generate[:, self.self_forced].sum(dim=1)

    def errors(self) -> Tensor:
        """Return the whole clip's errors, with one autograd graph."""
        if self.self_forced is not None:
            return self._self_forced_errors(self.self_forced)
        total = self.clip.clean.new_zeros(len(self.clip.clean))
        for errors in self._teacher_forcing().map(self._errors_of):
            total = total + errors
        return total

    def errors_in_parts(self) -> Iterator[Tensor]:
        """Yield errors that add up to `errors`, so that a long clip fits in memory.

        The caller must backpropagate each part before it takes the next.
        """
        if self.self_forced is not None:
            yield self.errors()
        else:
            yield from self._teacher_forcing().map_in_parts(self._errors_of)

    def _teacher_forcing(self) -> TeacherForcing:
        return TeacherForcing(self.network, self.loss.chunking, self.clip.context, self.clip.given, self.layerwise)

    def _errors_of(self, frames: slice, predict: Predict) -> Tensor:
        errors, _ = self.loss.errors(self.clip, frames, predict)
        return errors

    def consecutive_chunks(self, count: int | None, draw: int) -> slice:
        """Return the frames of `count` consecutive predicted chunks, at a position set by `draw`. None takes all."""
        predicted = self._teacher_forcing().predicted_chunks()
        if count is None or count > len(predicted):
            count = len(predicted)
        first = draw % (len(predicted) - count + 1)
        last = first + count - 1
        return slice(predicted[first].start, predicted[last].stop)

    def _self_forced_errors(self, scored: slice) -> Tensor:
        """Condition each chunk on the predictions of the earlier ones, as in DIAMOND (arXiv 2405.12399).

        The chunks before the `scored` frames run without gradients, as in Self Forcing (arXiv 2506.08009).
        """
        chunking = self.loss.chunking
        state = None
        history = None
        errors = []
        for chunk in chunking.cut(scored.stop):
            frames = self.clip.context.select(chunk)
            is_scored = chunk.start >= scored.start
            with torch.set_grad_enabled(is_scored and torch.is_grad_enabled()):
                state = chunking.next_state(self.network, state, history, frames.controls, frames.length)
                if self.clip.predicts(chunk):
                    chunk_errors, residual = self.loss.errors(self.clip, chunk, partial(self.network.predict, state))
                    frames = self._as_predicted(frames, chunk, residual)
                    if is_scored:
                        errors.append(chunk_errors)
            history = chunking.extended(history, frames)
        return torch.stack(errors).sum(dim=0)

    def _as_predicted(self, frames: Frames, chunk: slice, residual: Tensor) -> Frames:
        """Replace true context frames by their prediction. They keep the noise that `memory_noise` gave them."""
        clip = self.clip
        deviation = self.loss.objective.clean_residual(residual, clip.sigma[:, chunk])
        deviation = with_uniform_vectors(deviation, clip.features)
        signal = clip.generate[:, chunk].to(deviation.dtype)
        if self.loss.context_noise.levels:
            signal = signal * (1 - frames.timestep / TIMESTEPS)
        return frames._replace(latents=torch.addcmul(frames.latents, per_frame(signal), deviation))
