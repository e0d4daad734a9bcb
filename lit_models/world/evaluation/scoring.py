"""Scores of decoded rollouts and of the baselines that they are compared with, for all cameras and for each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...core.precision import no_autocast
from ...encoding import CameraLayout
from ...video_vae import SSIM_WINDOW, Perceptual, camera_pixels, mean_over_cameras, psnr_from_mse, shortest_side, ssim

PERCEPTUAL_FRAMES = 16
"""A perceptual distance is the mean over at most this many frames of a clip, evenly spaced up to its last."""

Scores = dict[str, Tensor]


def camera_key(view: str, metric: str) -> str:
    return f"{view}/{metric}"


def is_camera_key(key: str) -> bool:
    return "/" in key


@dataclass(frozen=True)
class DecodedClip:
    """One clip's frames [T,3,H,W] in [-1,1].

    Attributes:
        videos: The rollout under "psnr", and each baseline under its own key.
        truth: The ground-truth frames.
        scored: [T], False for given frames and padding.
        cameras: Where the cameras lie in a frame. Only their pixels are scored.
    """

    videos: Mapping[str, Tensor]
    truth: Tensor
    scored: Tensor
    cameras: CameraLayout

    def errors(self) -> Scores:
        """Return each video's squared error by frame, [T]."""
        truth = _unit_range(self.truth)
        errors = {}
        for key, video in self.videos.items():
            difference = camera_pixels(_unit_range(video) - truth, self.cameras.tiled_views)
            errors[key] = difference.square().mean(dim=(1, 2))
        return errors

    def scores(self, distances: Sequence[Perceptual], views: Sequence[str] = ()) -> Scores:
        """Return the scores of all cameras together. If several `views` name them, add each one's own."""
        with no_autocast(self.truth.device):
            scores = self._psnr()
            is_separate = self.cameras.separate_views > 1
            if not is_separate:
                scores.update(self._similarity(distances))
            if not is_separate and len(views) < 2:
                return scores

            cameras = self._split()
            similarities = [camera._similarity(distances) for camera in cameras]
            if is_separate:  # No window or receptive field may span two cameras.
                for key in similarities[0]:
                    scores[key] = torch.stack([own[key] for own in similarities]).mean()
            for view, camera, similarity in zip(views, cameras, similarities, strict=False):
                own = camera._psnr() | similarity
                scores.update({camera_key(view, key): value for key, value in own.items()})
            return scores

    def _split(self) -> list["DecodedClip"]:
        parts = {key: self.cameras.split(video) for key, video in self.videos.items()}
        clips = []
        for number, truth in enumerate(self.cameras.split(self.truth)):
            videos = {key: own[number] for key, own in parts.items()}
            clips.append(replace(self, videos=videos, truth=truth, cameras=CameraLayout()))
        return clips

    def _mean(self, by_frame: Tensor) -> Tensor:
        share = self.scored / self.scored.sum().clamp_min(1)
        return (by_frame * share).sum()

    def _psnr(self) -> Scores:
        """The squared error is averaged over the clip before it is converted to dB.

        With per-frame PSNR, a moment without motion would give the repeated-first-frame baseline 80 dB.
        """
        return {key: psnr_from_mse(self._mean(error)) for key, error in self.errors().items()}

    def _similarity(self, distances: Sequence[Perceptual]) -> Scores:
        """Return the scores that compare neighbourhoods of pixels: SSIM and the perceptual distances."""
        views = self.cameras.tiled_views
        scores = {}
        if shortest_side(self.truth, views) >= SSIM_WINDOW:
            by_frame = ssim(_unit_range(self.videos["psnr"]), _unit_range(self.truth), views)
            scores["ssim"] = self._mean(by_frame)
        for distance in distances:
            scores.update(self._distance(distance))
        return scores

    def _distance(self, distance: Perceptual) -> Scores:
        """Return the distance of the rollout and of the repeated first frame: the mean, and the last frame's."""
        if self.scored.any():
            frames = self.scored.nonzero()[:, 0]
        else:
            frames = torch.zeros(1, dtype=torch.long, device=self.scored.device)
        stride = math.ceil(len(frames) / PERCEPTUAL_FRAMES)
        last_to_first = frames.flip(0)[::stride]
        true_frames = self.truth[last_to_first, :, None].clamp(-1, 1)
        scores = {}
        for suffix in ("", "_repeat_first_frame"):
            own_frames = self.videos[f"psnr{suffix}"][last_to_first, :, None].clamp(-1, 1)
            each = mean_over_cameras(distance, own_frames, true_frames, self.cameras.tiled_views)
            scores[f"{distance.metric}{suffix}"] = each.mean()
            scores[f"{distance.metric}_last_frame{suffix}"] = each[0]
        return scores


def _unit_range(frames: Tensor) -> Tensor:
    return (frames.float().clamp(-1, 1) + 1) / 2
