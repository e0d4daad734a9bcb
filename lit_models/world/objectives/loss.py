"""The world model's loss: from a batch to a noised clip, and from a network's output to each sample's error."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.errors import UserError
from ..batch import Frames, per_frame
from ..context.chunks import Chunking
from ..context.noise import ContextNoise, first_of_each_chunk
from ..data.features import Feature, channels_of, pack, unpack, with_uniform_noise
from ..data.normalizer import Normalizer
from .augmentation import Stillness, jittered, shifted, with_distractors, zoomed
from .objective import Objective
from .patch_loss import patch_errors

Draw = Callable[..., list[Tensor]]
"""Returns standard normal noise of each shape that it is given."""


class NoisedClip(NamedTuple):
    """A training clip with all that was drawn for it.

    Attributes:
        clean: The standardised frames [B,T,C,H,W] that are to be predicted.
        context: The frames that later chunks are predicted from, with their controls.
        generate: [B,T], True for the frames that are scored.
        given: How many frames at the start of every sample are conditioning frames.
        sigma: Each frame's noise level [B,T], which is 0 unless it is generated.
        noise: Standard normal noise, shaped like `clean`.
        features: The signals in the last channels of the frames.
        views: The number of cameras among which the other channels are divided.
    """

    clean: Tensor
    context: Frames
    generate: Tensor
    given: int
    sigma: Tensor
    noise: Tensor
    features: Sequence[Feature]
    views: int = 1

    def predicts(self, chunk: slice) -> bool:
        return chunk.stop > self.given


@dataclass(frozen=True)
class WorldLoss:
    """The loss's settings. The fields after `context_noise` are `WorldModel`'s arguments of the same names."""

    objective: Objective
    chunking: Chunking
    context_noise: ContextNoise
    sigma_per_chunk: bool = False
    caption_dropout: float = 0.0
    action_dropout: float = 0.0
    latent_jitter: float = 0.0
    latent_shift: int = 0
    patch_loss_share: float = 0.0
    huber_delta: float | None = None
    cauchy_delta: float | None = None
    latent_zoom: float = 0.0
    latent_distractors: int = 0

    def for_evaluation(self) -> "WorldLoss":
        """Return the plain squared error, with no dropout and no augmentation."""
        return WorldLoss(self.objective, self.chunking, self.context_noise, self.sigma_per_chunk)

    def without_distortion(self) -> "WorldLoss":
        """Return the loss without the augmentations that change a picture's colours and scale."""
        return replace(self, latent_jitter=0.0, latent_zoom=0.0)

    def errors(self, clip: NoisedClip, frames: slice, predict: Callable[[Frames], Tensor]) -> tuple[Tensor, Tensor]:
        """Noise these frames of the clip, predict them, and compare the output with its target.

        Returns:
            Each sample's error summed over its generated frames, [B], and the output less its target.
        """
        clean = clip.clean[:, frames]
        noise = clip.noise[:, frames]
        sigma = clip.sigma[:, frames]
        generate = clip.generate[:, frames]

        noisy = torch.lerp(clean, noise, per_frame(sigma))
        timestep = self.context_noise.timestep(sigma, generate)
        output = predict(Frames(noisy, timestep, clip.context.controls.frames(frames)))
        check_prediction(output, clean)
        output = output.to(clean.dtype)
        residual = output - self.objective.target(clean, noise)

        residuals = unpack(residual, clip.features)
        errors = self._video_errors(residuals.pop("video"), output, clean, clip.views)
        for values in residuals.values():  # Each feature counts as much as the video, however many numbers it has.
            errors = errors + values.square().reshape(*errors.shape, -1).mean(dim=2)
        return (errors * generate).sum(dim=1), residual

    def _video_errors(self, residual: Tensor, output: Tensor, clean: Tensor, views: int) -> Tensor:
        """Return each frame's error [B,T] in the video's channels, which are the only ones that `residual` has."""
        size, frames, channels = residual.shape[:3]

        def by_camera(values: Tensor) -> Tensor:
            return values[:, :, :channels].reshape(size, frames * views, channels // views, *values.shape[3:])

        if self.huber_delta is None:
            errors = by_camera(residual).square().mean(dim=(2, 3, 4))
        else:
            errors = _pseudo_huber(by_camera(residual), self.huber_delta)
        # Frames that run without gradients are only context for the scored frames.
        if self.patch_loss_share and torch.is_grad_enabled():
            patches = patch_errors(by_camera(output).flatten(0, 1), by_camera(clean).flatten(0, 1))
            errors = torch.lerp(errors, patches.view_as(errors), self.patch_loss_share)
        if self.cauchy_delta is not None:
            errors = self.cauchy_delta**2 * torch.log1p(errors / self.cauchy_delta**2)
        return errors.view(size, frames, views).mean(dim=2)

    def noised(self, batch: Mapping[str, Any], normalizer: Normalizer, draw: Draw) -> NoisedClip:
        """Standardise and augment a batch, and draw its noise."""
        features = normalizer.inputs.features
        controls = normalizer.controls(batch)
        observation = normalizer.observation(batch)
        video = observation["video"]
        given = self._given_frames(batch)
        generate = _frames_to_generate(batch, given)
        draws = self._draws(video, features, normalizer.inputs.views, draw)

        if self.latent_distractors or self.latent_zoom:
            video = self._with_other_scenery(video, normalizer.inputs.views, given, draws)
        if self.latent_jitter:
            video = jittered(video, self.latent_jitter, torch.special.ndtr(draws["jitter"]))
        clean = pack({**observation, "video": video}, features)
        if self.latent_shift:
            clean = shifted(clean, self.latent_shift, torch.special.ndtr(draws["shift"]))
        if self.caption_dropout or self.action_dropout:
            for_caption, for_action = torch.special.ndtr(draws["dropout"]).unbind(1)
            controls = normalizer.without(
                controls, for_caption < self.caption_dropout, for_action < self.action_dropout
            )

        chunks = self.chunking.cut(clean.shape[1])
        latents, timestep = self.context_noise.in_training(
            clean, generate, chunks, draws["memory_level"], draws.get("memory_noise")
        )
        levels = self.objective.training_sigmas(draws["level"])
        if self.sigma_per_chunk:
            levels = first_of_each_chunk(levels, chunks)
        else:
            levels = levels[:, :1]
        context = Frames(latents, timestep, controls)
        sigma = levels * generate
        return NoisedClip(clean, context, generate, given, sigma, draws["noise"], features, normalizer.inputs.views)

    def _with_other_scenery(self, video: Tensor, views: int, given: int, draws: Mapping[str, Tensor]) -> Tensor:
        """Add distractors to each fixed camera's clip, and zoom it."""
        clips = video.unflatten(2, (views, -1)).movedim(2, 1).flatten(0, 1)
        latest_given = max(0, given - 1)
        stillness = Stillness.of(clips[:, latest_given:])
        if self.latent_distractors:
            uniform = torch.special.ndtr(draws["distractors"]).flatten(0, 1)
            clips = with_distractors(clips, clips[:, latest_given], stillness, uniform)
        if self.latent_zoom:
            uniform = torch.special.ndtr(draws["zoom"]).flatten(0, 1)
            clips = zoomed(clips, self.latent_zoom, stillness, uniform)
        return clips.unflatten(0, (-1, views)).movedim(1, 2).flatten(2, 3)

    def _given_frames(self, batch: Mapping[str, Any]) -> int:
        frames = batch["video"].shape[1]
        given = int(batch.get("given_frames", 0))
        if self.chunking.lone_first_frame and frames == 1:
            raise UserError("With lone_first_frame a clip needs at least 2 frames. Raise --data.clip_frames.")
        if given >= frames:
            raise UserError(f"The batch's given_frames is {given}, which leaves none of its {frames} to predict.")
        if self.chunking.lone_first_frame:
            return max(given, 1)
        return given

    def _draws(self, video: Tensor, features: Sequence[Feature], views: int, draw: Draw) -> dict[str, Tensor]:
        """The order of the draws is fixed and unneeded ones are skipped, so runs of earlier releases resume exactly."""
        size, frames, channels, height, width = video.shape
        packed = (size, frames, channels + channels_of(features), height, width)
        shapes: dict[str, tuple[int, ...]] = {}
        shapes["level"] = (size, frames)
        shapes["noise"] = packed
        shapes["memory_level"] = (size, frames)
        shapes["dropout"] = (size, 2)
        if self.context_noise.levels:
            shapes["memory_noise"] = packed
        if self.latent_jitter:
            shapes["jitter"] = (size, 2, channels)
        if self.latent_shift:
            shapes["shift"] = (size, 2)
        if self.latent_distractors:
            shapes["distractors"] = (size, views, self.latent_distractors, 6)
        if self.latent_zoom:
            shapes["zoom"] = (size, views, 4)
        draws = {}
        for name, values in zip(shapes, draw(*shapes.values()), strict=True):
            if name in ("noise", "memory_noise"):
                values = with_uniform_noise(values, features)
            draws[name] = values.to(video.dtype)
        return draws


def check_prediction(output: Any, frames: Tensor) -> None:
    """Refuse an output of another shape than the frames. Broadcasting would hide the mistake."""
    if not isinstance(output, Tensor):
        raise UserError(f"The network predicted a {type(output).__name__}. It must return a tensor [B,T,C,H,W].")
    if output.shape != frames.shape:
        raise UserError(f"The network predicted {list(output.shape)} for frames {list(frames.shape)} ([B,T,C,H,W]).")


def _frames_to_generate(batch: Mapping[str, Any], given: int) -> Tensor:
    video = batch["video"]
    generate = torch.ones(video.shape[:2], dtype=torch.bool, device=video.device)
    generate[:, :given] = False
    for key in ("i2v_mask", "frame_mask"):
        if batch.get(key) is not None:
            generate &= batch[key].bool()
    return generate


def _pseudo_huber(residual: Tensor, delta: float) -> Tensor:
    """Return each frame's mean error [B,T], which is the squared error for small residuals and linear beyond δ."""
    squared = residual.square().mean(dim=2)
    return 2 * delta * ((squared + delta**2).sqrt() - delta).mean(dim=(2, 3))
