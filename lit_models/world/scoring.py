"""PSNR and SSIM of decoded rollouts, and PSNR of the baselines that they are compared with."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torchmetrics.functional.image import structural_similarity_index_measure

from ..core.precision import no_autocast

SSIM_PADDING = 5


def to_psnr(squared_error: Tensor) -> Tensor:
    return -10 * torch.log10(squared_error + 1e-8)


def score_clip(
    videos: Mapping[str, Tensor], truth: Tensor, scored: Tensor
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Score one clip's frames [T,3,H,W] in [-1,1], where `scored` [T] is True.

    The squared error is averaged over the clip before it is converted to dB. With per-frame PSNR, a moment without
    motion would give the repeated-first-frame baseline 80 dB.

    Args:
        videos: The rollout under "psnr", and each baseline under its own key.
        truth: The ground-truth frames.
        scored: False for given frames and padding.

    Returns:
        The clip's scores, and each video's squared error by frame, [T].
    """
    with no_autocast(truth.device):
        truth = (truth.float().clamp(-1, 1) + 1) / 2
        videos = {key: (video.float().clamp(-1, 1) + 1) / 2 for key, video in videos.items()}
        errors = {key: (video - truth).square().mean(dim=(1, 2, 3)) for key, video in videos.items()}
        share = scored / scored.sum().clamp_min(1)
        scores = {key: to_psnr((error * share).sum()) for key, error in errors.items()}
        if min(truth.shape[2:]) <= SSIM_PADDING:
            return scores, errors
        ssim = structural_similarity_index_measure(videos["psnr"], truth, data_range=1.0, reduction="none")
        assert isinstance(ssim, Tensor)
        return scores | {"ssim": (ssim * share).sum()}, errors
