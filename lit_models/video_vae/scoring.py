"""PSNR and SSIM, and a baseline for reconstructions.

`views` is the number of cameras that are tiled into each frame. Only their pixels are scored.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.image import structural_similarity_index_measure

from .views import camera_pixels, mean_over_cameras

MAX_PSNR = 80
SSIM_WINDOW = 11
"""The side of SSIM's window, and so the shortest side that `ssim` can score."""


def psnr_from_mse(mse: Tensor) -> Tensor:
    """Convert mean squared errors of pixels in [0,1] to dB. The cap keeps a perfect match finite."""
    return (-10 * torch.log10(mse)).clamp(max=MAX_PSNR)


def ssim(frames: Tensor, truth: Tensor, views: int = 1) -> Tensor:
    """Return the RGB SSIM [N] of frames [N,3,H,W] in [0,1], with a Gaussian window of σ 1.5 (Wang et al., 2004)."""
    return mean_over_cameras(_unpadded_ssim, frames, truth, views)


def _unpadded_ssim(frames: Tensor, truth: Tensor) -> Tensor:
    # torchmetrics' own mean includes windows that reach into its reflected padding, which the paper's does not.
    _, scores = structural_similarity_index_measure(frames, truth, data_range=1.0, return_full_image=True)
    margin = SSIM_WINDOW // 2
    return scores[..., margin:-margin, margin:-margin].flatten(1).mean(dim=1)


def _frames(video: Tensor) -> Tensor:
    """Convert video [B,3,T,H,W] in [-1,1] to clamped frames [B·T,3,H,W] in [0,1]."""
    frames = video.float().clamp(-1, 1).transpose(1, 2).flatten(0, 1)
    return (frames + 1) / 2


def psnr(video: Tensor, truth: Tensor, views: int = 1) -> Tensor:
    """Return the mean PSNR of each clip's frames, [B], for videos [B,3,T,H,W] in [-1,1]."""
    error = camera_pixels(_frames(video) - _frames(truth), views)
    by_frame = psnr_from_mse(error.square().mean(dim=(1, 2)))
    return by_frame.view(len(video), -1).mean(dim=1)


def video_ssim(video: Tensor, truth: Tensor, views: int = 1) -> Tensor:
    """Return the mean SSIM of each clip's frames, [B], for videos [B,3,T,H,W] in [-1,1]."""
    by_frame = ssim(_frames(video), _frames(truth), views)
    return by_frame.view(len(video), -1).mean(dim=1)


def _area_weights(length: int, cells: int, device: torch.device) -> Tensor:
    """Return area-averaging weights [cells,length]. Adaptive pooling's windows would overlap, and so blur."""
    edges = torch.linspace(0, length, cells + 1, device=device)[:, None]
    covered = (edges - torch.arange(length, device=device)).clamp(0, 1)
    return covered.diff(dim=0) * cells / length


def pooled(video: Tensor, latent_shape: Sequence[int]) -> Tensor:
    """A baseline: downsample the video to about as many values as latents [C,t,h,w] have, and upsample it again."""
    channels, frames, height, width = latent_shape
    factor = math.sqrt(channels / 3)
    rows = min(video.shape[3], max(1, round(height * factor)))
    columns = min(video.shape[4], max(1, round(width * factor)))
    small = video.float()
    for dim, cells in ((2, frames), (3, rows), (4, columns)):
        weights = _area_weights(small.shape[dim], cells, video.device)
        small = (small.movedim(dim, -1) @ weights.T).movedim(-1, dim)
    return F.interpolate(small, video.shape[2:], mode="trilinear")
