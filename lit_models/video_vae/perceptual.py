"""Distances between frames in a frozen image network's features."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.errors import UserError, warn
from ..core.io.pretrained import locate, read_weights
from ..core.randomness import seeded

METRICS = {"lpips": "lpips", "resnet": "resnet_distance"}
"""The key that each kind is reported under. The two are on different scales."""
RESNET = "timm/resnet18.a1_in1k"
LPIPS_SIDE = 16
"""VGG16 halves a frame four times, so a frame with a shorter side is enlarged."""


class ResNetDistance(nn.Module):
    """The squared distance between a ResNet-18's unit-length features at five depths: LPIPS without learned heads."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        from torchvision.models import resnet18

        net = resnet18()
        net.load_state_dict(read_weights(locate(RESNET, "")))
        stem = nn.Sequential(net.conv1, net.bn1, net.relu)
        first = nn.Sequential(net.maxpool, net.layer1)
        self.stages = nn.ModuleList([stem, first, net.layer2, net.layer3, net.layer4])
        # ImageNet's statistics, for pixels in [-1,1].
        self.register_buffer("mean", torch.tensor([-0.030, -0.088, -0.188]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.458, 0.448, 0.450]).view(3, 1, 1))

    def forward(self, frames: Tensor, truth: Tensor) -> Tensor:
        ours = self._standardized(frames)
        theirs = self._standardized(truth)
        distance = torch.zeros(len(frames), device=frames.device)
        for stage in self.stages:
            ours = stage(ours)
            theirs = stage(theirs)
            difference = _unit_length(ours) - _unit_length(theirs)
            distance = distance + difference.square().sum(1).mean(dim=(1, 2))
        return distance

    def feature_maps(self, frames: Tensor) -> list[Tensor]:
        """Return the unit-length features of the three middle stages."""
        maps = [self._standardized(frames)]
        for stage in self.stages[:-1]:
            maps.append(stage(maps[-1]))
        return [_unit_length(features) for features in maps[2:]]

    def _standardized(self, frames: Tensor) -> Tensor:
        return ((frames - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


def _unit_length(features: Tensor) -> Tensor:
    return features.float() * (features.float().square().sum(1, keepdim=True) + 1e-10).rsqrt()


def _lpips() -> nn.Module:
    """Load LPIPS on VGG16 (Zhang et al., 2018, arXiv 1801.03924), without the range check that syncs with the host."""
    from torchmetrics.image import LearnedPerceptualImagePatchSimilarity

    try:
        return LearnedPerceptualImagePatchSimilarity("vgg").net
    except OSError as error:
        raise UserError(f"VGG16, which LPIPS needs, did not download from torchvision's host ({error}).") from error


class Perceptual:
    """A frozen perceptual distance. It is not an `nn.Module`, so checkpoints omit it and `train()` cannot affect it."""

    def __init__(self, kind: str) -> None:
        self.metric = METRICS[kind]
        with seeded(0, torch.device("cpu")), torch.inference_mode(False):
            network = _lpips() if kind == "lpips" else ResNetDistance()
        self.network: Any = network.requires_grad_(False).eval()

    def __call__(self, video: Tensor, truth: Tensor) -> Tensor:
        """The mean distance over each clip's frames, [B], for videos [B,3,T,H,W] in [-1,1]."""
        self._move_to(video.device)
        distance = self.network(self._frames(video), self._frames(truth))
        return distance.float().view(len(video), -1).mean(dim=1)

    def feature_maps(self, frames: Tensor) -> list[Tensor]:
        """Return a ResNet's feature maps of frames [N,3,H,W] in [-1,1]."""
        self._move_to(frames.device)
        return self.network.feature_maps(frames)

    def _move_to(self, device: torch.device) -> None:
        if next(self.network.parameters()).device != device:
            with torch.inference_mode(False):
                self.network.to(device)

    def _frames(self, video: Tensor) -> Tensor:
        frames = video.transpose(1, 2).flatten(0, 1).float()
        side = min(frames.shape[2:])
        if self.metric == "lpips" and side < LPIPS_SIDE:
            return F.interpolate(frames, scale_factor=math.ceil(LPIPS_SIDE / side))
        return frames


def perceptual_for(stage: str | None, kind: str, weight: float) -> Perceptual | None:
    """Load the distance if this stage uses it. Where it is only a metric, a failed download is only a warning."""
    in_loss = weight > 0 and stage != "predict"
    if kind == "none" or not (in_loss or stage == "test"):
        return None
    try:
        return Perceptual(kind)
    except UserError as error:
        if in_loss:
            raise UserError(f"{error} Choose another --model.perceptual: lpips, resnet or none.") from error
        warn(f"{error} The perceptual distance is not scored.")
        return None
