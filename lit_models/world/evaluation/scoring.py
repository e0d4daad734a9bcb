"""PSNR and SSIM of decoded rollouts, and PSNR of the baselines that they are compared with."""

from collections.abc import Mapping

from torch import Tensor

from ...core.precision import no_autocast
from ...video_vae import SSIM_WINDOW, camera_pixels, psnr_from_mse, shortest_side, ssim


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
        scores = {key: psnr_from_mse((error * share).sum()) for key, error in errors.items()}
        if shortest_side(truth, views) >= SSIM_WINDOW:
            scores["ssim"] = (ssim(videos["psnr"], truth, views) * share).sum()
        return scores, errors
