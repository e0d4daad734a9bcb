"""Metrics of reconstructions [B,3,T,H,W] in [-1,1]. Frames are clamped and scored singly, then averaged per clip.

`views` is the number of cameras that are tiled into each frame. Only their pixels are scored.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

from .views import camera_pixels, mean_over_cameras

SSIM_WINDOW = 11


def _frames(video: Tensor) -> Tensor:
    return (video.float().clamp(-1, 1).transpose(1, 2).flatten(0, 1) + 1) / 2


def psnr(video: Tensor, truth: Tensor, views: int = 1) -> Tensor:
    """Return each clip's PSNR in dB, [B]. Each frame's PSNR is capped at 80."""
    ours = camera_pixels(_frames(video), views)
    theirs = camera_pixels(_frames(truth), views)
    frames = peak_signal_noise_ratio(ours, theirs, 1.0, reduction="none", dim=(1, 2))
    return frames.clamp(max=80).view(len(video), -1).mean(dim=1)


def ssim(video: Tensor, truth: Tensor, views: int = 1) -> Tensor:
    """Return each clip's RGB SSIM [B], with a Gaussian window of σ 1.5. torchmetrics' padded margin is cropped."""
    return mean_over_cameras(_ssim, video, truth, views)


def _ssim(video: Tensor, truth: Tensor) -> Tensor:
    _, scores = structural_similarity_index_measure(
        _frames(video), _frames(truth), data_range=1.0, return_full_image=True
    )
    margin = SSIM_WINDOW // 2
    return scores[..., margin:-margin, margin:-margin].reshape(len(video), -1).mean(dim=1)


def _area_weights(length: int, cells: int, device: torch.device) -> Tensor:
    """Return area-averaging weights [cells,length]. Adaptive pooling's windows would overlap, and so blur."""
    edges = torch.linspace(0, length, cells + 1, device=device)[:, None]
    return (edges - torch.arange(length, device=device)).clamp(0, 1).diff(dim=0) * cells / length


def pooled(video: Tensor, latent_shape: Sequence[int]) -> Tensor:
    """A baseline: downsample the video to about as many values as latents [C,t,h,w] have, and upsample it again."""
    channels, frames, height, width = latent_shape
    factor = math.sqrt(channels / 3)
    size = video.shape[2:]
    cells = frames, min(size[1], max(1, round(height * factor))), min(size[2], max(1, round(width * factor)))
    small = video.float()
    for dim, count in enumerate(cells, 2):
        small = (small.movedim(dim, -1) @ _area_weights(small.shape[dim], count, video.device).T).movedim(-1, dim)
    return F.interpolate(small, size, mode="trilinear")
