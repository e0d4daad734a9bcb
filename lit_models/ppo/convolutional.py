"""The actor and the critic for image observations, after Mnih et al. (2013, arXiv 1312.5602)."""

import math

import torch
from torch import Tensor, nn

from .layout import Layout, Picture

FEATURES = 256
LARGEST_GRID = 8
LARGE_SIDE = 32


class PictureEncoder(nn.Module):
    """Scales a picture to [0,1], and shrinks it by strided convolutions until its sides are at most 8."""

    def __init__(self, picture: Picture) -> None:
        super().__init__()
        self.picture = picture
        layers = list[nn.Module]()
        frames, height, width, channels = picture.shape
        channels *= frames
        stride = 4 if min(height, width) >= LARGE_SIDE else 2
        outputs = 16
        while not layers or max(height, width) > LARGEST_GRID:
            layers.append(nn.Conv2d(channels, outputs, 2 * stride - 1, stride, padding=stride - 1))
            layers.append(nn.ReLU())
            channels = outputs
            height = math.ceil(height / stride)
            width = math.ceil(width / stride)
            stride = 2
            outputs = 32
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * height * width, FEATURES), nn.ReLU())

    def forward(self, observations: Tensor) -> Tensor:
        picture = self.picture
        frames = observations[:, picture.start : picture.stop].unflatten(1, picture.shape)
        pixels = frames.movedim(1, 3).flatten(3)  # [B,H,W,T·C]
        scaled = (pixels.float() - picture.low) / (picture.high - picture.low)
        return self.layers(scaled.movedim(3, 1))


class ConvActorCritic(nn.Module):
    """Two linear heads on shared features, from a CNN for each image and a tanh layer for the other values."""

    non_image_indices: Tensor

    def __init__(self, observation_size: int, action_size: int, continuous: bool, hidden: int, layout: Layout) -> None:
        super().__init__()
        others = torch.from_numpy(layout.non_image_indices(observation_size))
        self.register_buffer("non_image_indices", others, persistent=False)
        self.encoders = nn.ModuleList(map(PictureEncoder, layout.pictures))
        width = FEATURES * len(self.encoders)
        self.other: nn.Linear | None = None
        if len(others):
            self.other = nn.Linear(len(others), hidden)
            width += hidden
        self.actor_head = nn.Linear(width, action_size)
        self.critic_head = nn.Linear(width, 1)
        self.log_std: nn.Parameter | None = None
        if continuous:
            self.log_std = nn.Parameter(torch.zeros(action_size))
        head_gains: dict[nn.Module, float] = {self.actor_head: 0.01, self.critic_head: 1.0}
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, head_gains.get(layer, 2**0.5))
                nn.init.zeros_(layer.bias)

    def features(self, observations: Tensor) -> Tensor:
        parts = [encoder(observations) for encoder in self.encoders]
        if self.other is not None:
            parts.append(self.other(observations[:, self.non_image_indices].float()).tanh())
        return torch.cat(parts, dim=1)

    def actor(self, observations: Tensor) -> Tensor:
        return self.actor_head(self.features(observations))

    def critic(self, observations: Tensor) -> Tensor:
        return self.critic_head(self.features(observations))

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Both heads' outputs, from one pass."""
        features = self.features(observations)
        return self.actor_head(features), self.critic_head(features)
