"""Metrics of spatial consistency: whether a model reproduces real and generated views after it has looked away."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...video_vae import psnr_from_mse
from ..geometry.cameras import command_label
from ..inference.decoding import Decoding

TURNS = 14
MOVES = 2
"""In a built-in room the camera turns by 14 × 6° = 84°, steps forward, turns back, and then turns away once more."""
_FAR = TURNS + MOVES
_BACK = 2 * TURNS + MOVES
RETURN = range(_BACK - 4, _BACK + 1)
FIRST_VISIT = range(_FAR, _FAR + 3)
SECOND_VISIT = range(_BACK + TURNS, _BACK + TURNS - 3, -1)
"""The indices of the latents that are scored. The two visits have the same three camera poses."""

Rollouts = Callable[[Mapping[str, Any]], dict[str, Tensor]]
"""Generates a batch's latents, keyed by metric suffix: "" for the model, and `_window` with retrieval off."""


def trip_labels(to_the_right: bool) -> list[int]:
    away = command_label("right")
    back = command_label("left")
    if not to_the_right:
        away, back = back, away
    return [away] * TURNS + [command_label("w")] * MOVES + [back] * TURNS + [away] * TURNS


def _psnr(video: Tensor, truth: Tensor, share: Tensor | None = None) -> Tensor:
    """Return the PSNR of clips [B,T,3,H,W] in [-1,1], with each frame weighted by its `share` [B,T]."""
    errors = ((video.float().clamp(-1, 1) - truth.float().clamp(-1, 1)) / 2).square().mean(dim=(2, 3, 4))
    if share is None:
        return psnr_from_mse(errors.mean(dim=1))
    return psnr_from_mse((errors * share).sum(dim=1))


def _steps(video: Tensor) -> Tensor:
    """Return the absolute differences between each clip's neighbouring pixels, in ascending order, [B,N]."""
    steps = (video.float().clamp(-1, 1).diff(dim=axis).abs().mean(dim=2).flatten(1) for axis in (3, 4))
    return torch.cat(list(steps), dim=1).sort(dim=1).values


def texture(video: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Return sharpness and noise, measured on the differences between neighbouring pixels.

    Sharpness is the mean of the top 5% relative to the truth's. Noise is the mean of the lower half, in 8-bit levels.
    """
    ours = _steps(video)
    theirs = _steps(truth)
    strongest = -max(1, ours.shape[1] // 20)
    half = ours.shape[1] // 2
    sharpness = ours[:, strongest:].mean(dim=1) / theirs[:, strongest:].mean(dim=1).clamp_min(1e-3)
    return sharpness, 127.5 * ours[:, :half].mean(dim=1)


def _decoded(latents: Tensor, batch: Mapping[str, Any], decoding: Decoding) -> Tensor:
    return torch.stack([decoding.clip(own, 1, pixels) for own, pixels in zip(latents, batch["pixels"], strict=True)])


def revisit_metrics(
    batch: Mapping[str, Any], rollouts: Rollouts, decoding: Decoding
) -> tuple[dict[str, Tensor], Tensor]:
    """Return each clip's metrics [B] and whether it counts [B], for a batch with `return_trip` or `return_mask`."""
    first = batch["pixels"][:, :1]
    if "return_trip" not in batch:
        mask = batch["return_mask"] & batch["pixel_mask"]
        videos = {suffix: _decoded(latents, batch, decoding) for suffix, latents in rollouts(batch).items()}
        share = mask / mask.sum(dim=1, keepdim=True).clamp_min(1)
        videos["_repeat"] = first
        return {f"psnr_return{key}": _psnr(video, batch["pixels"], share) for key, video in videos.items()}, mask.any(1)

    back, far = batch["return_trip"]["pixels"].split([len(RETURN), len(FIRST_VISIT)], dim=1)
    scores = {"psnr_return_repeat": _psnr(first, back)}
    for suffix, latents in rollouts(batch["return_trip"]).items():
        video = _decoded(latents, batch, decoding)[:, :: decoding.origin.time_stride]
        returned = video[:, list(RETURN)]
        first_visit = video[:, list(FIRST_VISIT)]
        second_visit = video[:, list(SECOND_VISIT)]
        scores[f"psnr_return{suffix}"] = _psnr(returned, back)
        scores[f"psnr_revisit{suffix}"] = _psnr(second_visit, first_visit)
        if not suffix:
            scores["psnr_revisit_between"] = _psnr(returned[:, -1:], first_visit)
            scores["revisit_sharpness"], scores["revisit_noise"] = texture(first_visit, far)
    return scores, batch["pixel_mask"].any(dim=1)
