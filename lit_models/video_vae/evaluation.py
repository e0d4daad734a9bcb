"""Reconstructing and scoring held-out clips."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..core.precision import no_autocast
from .batch import VideoBatch, clips
from .chunked import ChunkedAutoencoder
from .losses import pixel_distance
from .scoring import SSIM_WINDOW, pooled, psnr, video_ssim
from .stream import Stream
from .views import mean_over_cameras, shortest_side

if TYPE_CHECKING:
    from .module import VideoVAE


def evaluate_batch(vae: "VideoVAE", batch: VideoBatch) -> dict[str, Tensor]:
    """Score a batch with `vae.score`. Return its clips as "truth", and their reconstruction as "video"."""
    video = clips(batch)
    views = batch.get("views", 1)
    reconstruction, by_clip = _score_clips(vae, vae.autoencoder, video, views)
    if vae.ema is not None:
        _, raw = _score_clips(vae, vae.network, video, views)
        by_clip["loss_raw"] = raw["loss"]
        by_clip["psnr_raw"] = raw["psnr"]
    samples, _, frames, _, _ = batch["video"].shape
    by_sample = {key: values.view(samples, -1).mean(dim=1) for key, values in by_clip.items()}
    # Weight by frames, so that each counts once, whether it is an image or part of a clip.
    vae.score(batch, by_sample, torch.full_like(by_sample["loss"], frames))
    return {"truth": video, "video": reconstruction}


def _score_clips(vae: "VideoVAE", network: nn.Module, video: Tensor, views: int) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the network's reconstruction, and each clip's scores [B]."""
    hp = vae.options
    reconstruction, latents = _reconstruct(ChunkedAutoencoder(network, hp.tile_size), video)
    with no_autocast(vae.device):
        shown = reconstruction.float().clamp(-1, 1)
        error = mean_over_cameras(partial(pixel_distance, hp.pixel_loss), shown, video, views)
        scores = {"loss": hp.pixel_weight * error, "psnr": psnr(shown, video, views)}
        if vae.perceptual is not None:
            distance = mean_over_cameras(vae.perceptual, shown, video, views)
            scores[vae.perceptual.metric] = distance
            scores["loss"] = scores["loss"] + hp.perceptual_weight * distance
        if vae.trainer.testing:
            scores["psnr_pooling"] = psnr(pooled(video, latents.shape[1:]), video, views)
            if shortest_side(video, views) >= SSIM_WINDOW:
                scores["ssim"] = video_ssim(shown, video, views)
    return reconstruction, scores


def _reconstruct(chunked: ChunkedAutoencoder, video: Tensor) -> tuple[Tensor, Tensor]:
    """Return the whole clip's reconstruction and latents."""
    stream = Stream()
    frames = []
    latents = []
    for piece in chunked.split(video):
        piece_frames, piece_latents = chunked.reconstruct(piece, stream)
        frames.append(piece_frames)
        latents.append(piece_latents)
    return torch.cat(frames, dim=2), torch.cat(latents, dim=2)
