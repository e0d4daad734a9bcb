"""A small convolutional network from the cameras' pictures to reward and success, and its augmentation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.resampling import grid_sample, pixel_centres

POINTS = 16
AUGMENTATIONS = 4
SHIFT = 0.03
BRIGHTNESS = 0.1
"""The standard deviations of a picture's shift, in half pictures, and of the logarithm of its brightness."""


def augmented(pictures: Tensor, noise: Tensor) -> Tensor:
    """Shift, blur and brighten pictures [N,3,H,W] by standard normal noise [N,4]. A world model's are a little off."""
    shift, blur, brightness = noise.split([2, 1, 1], dim=1)
    height, width = pictures.shape[2:]
    grid = torch.meshgrid(pixel_centres(width, pictures), pixel_centres(height, pictures), indexing="xy")
    shifted = grid_sample(pictures, torch.stack(grid, dim=2) + SHIFT * shift[:, None, None], "bilinear")
    blurred = F.avg_pool2d(shifted, 3, stride=1, padding=1, count_include_pad=False)
    mixed = shifted.lerp(blurred, blur.clamp(0, 1)[..., None, None])
    return mixed * (BRIGHTNESS * brightness).exp()[..., None, None]


class CameraEncoder(nn.Module):
    """Says what a picture holds, by max pooling, and where, by a spatial softmax (Levine et al., 2016)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(3, width, 4, stride=2, padding=1),
            nn.GroupNorm(1, width),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(2 * width, 2 * width, 3, padding=2, dilation=2),
            nn.ReLU(),
        )
        self.points = nn.Conv2d(2 * width, POINTS, 1, bias=False)
        self.features = 2 * width + 2 * POINTS

    def forward(self, pictures: Tensor) -> Tensor:
        maps = self.convolutions(4 * pictures - 2)
        weights = (4 * self.points(maps).float()).flatten(2).softmax(dim=2).unflatten(2, maps.shape[2:])
        x = (weights.sum(dim=2) * pixel_centres(maps.shape[3], weights)).sum(dim=2)
        y = (weights.sum(dim=3) * pixel_centres(maps.shape[2], weights)).sum(dim=2)
        return torch.cat([maps.amax(dim=(2, 3)).float(), 2 * x, 2 * y], dim=1)


class RewardNetwork(nn.Module):
    """An encoder for each camera, and an MLP over them all.

    Args:
        cameras: The number of cameras.
        width: The channels of an encoder's first convolution.
    """

    reward_range: Tensor

    def __init__(self, cameras: int, width: int) -> None:
        super().__init__()
        encoders = [CameraEncoder(width) for _ in range(cameras)]
        self.encoders = nn.ModuleList(encoders)
        self.head = nn.Sequential(
            nn.Linear(cameras * encoders[0].features, 8 * width),
            nn.SiLU(),
            nn.Linear(8 * width, 8 * width),
            nn.SiLU(),
            nn.Linear(8 * width, 2),
        )
        self.register_buffer("reward_range", torch.tensor([0.0, 1.0]))

    @property
    def reward_scale(self) -> Tensor:
        return (self.reward_range[1] - self.reward_range[0]) / 4

    def forward(self, pictures: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the reward [N] and the logit of success [N] of uint8 pictures [N,V,H,W,3].

        In training, `noise` [N,V,4] augments them.
        """
        features = []
        for camera, encoder in enumerate(self.encoders):
            own = pictures[:, camera].permute(0, 3, 1, 2) / 255
            if noise is not None:
                own = augmented(own, noise[:, camera])
            features.append(encoder(own))
        reward, logits = self.head(torch.cat(features, dim=1)).float().unbind(dim=1)
        return self.reward_range[0] + self.reward_scale * reward, logits
