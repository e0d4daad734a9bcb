"""PSNR and SSIM of decoded rollouts, and PSNR of the baselines that they are compared with."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torchmetrics.functional.image import structural_similarity_index_measure

from ...core.precision import no_autocast
from ...video_vae import camera_pixels, mean_over_cameras, shortest_side

SSIM_PADDING = 5


def to_psnr(squared_error: Tensor) -> Tensor:
    return -10 * torch.log10(squared_error + 1e-8)


def score_clip(
    videos: Mapping[str, Tensor], truth: Tensor, scored: Tensor, views: int = 1
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Score one clip's frames [T,3,H,W] in [-1,1], where `scored` [T] is True.

    The squared error is averaged over the clip before it is converted to dB. With per-frame PSNR, a moment without
    motion would give the repeated-first-frame baseline 80 dB.

    Args:
        videos: The rollout under "psnr", and each baseline under its own key.
        truth: The ground-truth frames.
        scored: False for given frames and padding.
        views: The number of cameras that are tiled into each frame. Only their pixels are scored.

    Returns:
        The clip's scores, and each video's squared error by frame, [T].
    """
    with no_autocast(truth.device):
        truth = (truth.float().clamp(-1, 1) + 1) / 2
        videos = {key: (video.float().clamp(-1, 1) + 1) / 2 for key, video in videos.items()}
        errors = {key: camera_pixels(video - truth, views).square().mean(dim=(1, 2)) for key, video in videos.items()}
        share = scored / scored.sum().clamp_min(1)
        scores = {key: to_psnr((error * share).sum()) for key, error in errors.items()}
        if shortest_side(truth, views) <= SSIM_PADDING:
            return scores, errors
        ssim = mean_over_cameras(_ssim, videos["psnr"], truth, views)
        return scores | {"ssim": (ssim * share).sum()}, errors


def _ssim(frames: Tensor, truth: Tensor) -> Tensor:
    scores = structural_similarity_index_measure(frames, truth, data_range=1.0, reduction="none")
    assert isinstance(scores, Tensor)
    return scores
