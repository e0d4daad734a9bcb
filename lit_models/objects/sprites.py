"""A rigid object as a sprite (Jojic and Frey, 2001), and finding its pose in pictures.

Pictures are [B,3,H,W] in [0,1]. A pose is x and y in pixels from the first pixel's centre, and an angle in radians.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

COLOUR_STD = 0.06
OUTLIER_LOG_DENSITY = -4.0
"""A pixel that is this unlikely under both the sprite and the background shows something else, such as the robot."""
RIM_WEIGHT = 1.5
ANGLES = 36
PALETTE = 6
REFINING_STEPS = (2.0, 1.0, 0.5, 0.5)


def pixel_grid(height: int, width: int, device: torch.device | None = None) -> Tensor:
    """Return each pixel's x and y, [H,W,2]."""
    columns = torch.arange(width, device=device)
    rows = torch.arange(height, device=device)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1).float()


def perspective_scale(positions: Tensor, perspective: Tensor) -> Tensor:
    """Return how much larger [...] a sprite looks at these positions [...,2]. Its logarithm is linear in them."""
    log_scale = (positions * perspective[:2]).sum(dim=-1) + perspective[2]
    return log_scale.clamp(-1, 1).exp()


def rotated(vectors: Tensor, angles: Tensor) -> Tensor:
    """Turn vectors [...,2] by angles [...], from the x axis towards the y axis."""
    x, y = vectors.unbind(dim=-1)
    cos = angles.cos()
    sin = angles.sin()
    return torch.stack([cos * x - sin * y, sin * x + cos * y], dim=-1)


def sample(images: Tensor, places: Tensor) -> Tensor:
    """Interpolate images [B,C,H,W] at places [B,M,N,2] in pixels, giving [B,C,M,N]. Outside an image all is 0."""
    height, width = images.shape[2:]
    x, y = places.unbind(dim=-1)
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], dim=-1)
    return F.grid_sample(images, grid, align_corners=False)


def log_density(differences: Tensor) -> Tensor:
    """Return the log-density of colour differences [B,3,...], up to a constant and with a floor for outliers."""
    squared = differences.square().sum(dim=1)
    return ((-squared / (2 * COLOUR_STD**2)).exp() + math.exp(OUTLIER_LOG_DENSITY)).log()


@dataclass(frozen=True)
class Sprite:
    """An object's picture about its centre.

    Attributes:
        texture: Its colours and opacity, [4,n,n] with an odd n.
        turns: Whether it has an angle. An object that looks the same from all sides has none.
        perspective: [3], the weights of x, y and 1 in the logarithm of its scale.
    """

    texture: Tensor
    turns: bool
    perspective: Tensor

    @cached_property
    def offsets(self) -> Tensor:
        """Each texel's place relative to the centre, [n,n,2]."""
        side = self.texture.shape[1]
        return pixel_grid(side, side) - side // 2

    @cached_property
    def area(self) -> float:
        return float(self.texture[3].sum())

    @cached_property
    def radius(self) -> float:
        """The root mean square distance of its texels from the centre."""
        return math.sqrt(float((self.texture[3] * self.offsets.square().sum(dim=-1)).sum()) / self.area)

    @cached_property
    def rim(self) -> Tensor:
        """Which texels [n,n] lie just outside the object."""
        is_drawn = (self.texture[3:] > 0.1).float()
        grown = F.max_pool2d(is_drawn, 5, stride=1, padding=2)
        return (grown > is_drawn)[0]

    def scale(self, positions: Tensor) -> Tensor:
        return perspective_scale(positions, self.perspective)

    def places(self, poses: Tensor, offsets: Tensor) -> Tensor:
        """Return where the texels at `offsets` [N,2] lie under poses [B,M,3], as [B,M,N,2]."""
        positions = poses[..., None, :2]
        return positions + rotated(offsets, poses[..., None, 2]) * self.scale(positions)[..., None]


class Matcher:
    """Scores and improves a sprite's poses in a batch of pictures of one background [3,H,W]."""

    def __init__(self, sprite: Sprite, pictures: Tensor, background: Tensor) -> None:
        self.sprite = sprite
        self.pictures = pictures
        self.background = background
        is_drawn = sprite.texture[3] > 0.1
        self._offsets = torch.cat([sprite.offsets[is_drawn], sprite.offsets[sprite.rim]])
        self._opacity = sprite.texture[3, is_drawn]
        self._colours = sprite.texture[:3, is_drawn]
        self._mean_colour = self._colours @ self._opacity / self._opacity.sum()

    def evidence(self, poses: Tensor) -> Tensor:
        """Return how much better the sprite explains its pixels than the background, for poses [B,M,3], as [B,M].

        It is about 1 for an object in full view, 0 for a hidden one, and -1 where the background shows instead. The
        object's colour on its rim counts against it, or it would be found anywhere on an arm of the same colour.
        """
        places = self.sprite.places(poses, self._offsets)
        seen = sample(self.pictures, places)
        behind = sample(self.background.expand_as(self.pictures), places)
        as_background = log_density(seen - behind)
        count = len(self._opacity)
        drawn = behind[..., :count].lerp(self._colours[:, None], self._opacity)
        inside = log_density(seen[..., :count] - drawn) - as_background[..., :count]
        on_rim = log_density(seen[..., count:] - self._mean_colour[:, None, None]) - as_background[..., count:]
        gain = inside.sum(dim=2) / self.sprite.area - RIM_WEIGHT * on_rim.clamp_min(0).mean(dim=2)
        return gain / -OUTLIER_LOG_DENSITY

    def best(self, poses: Tensor) -> Tensor:
        """Return each picture's best of its poses [B,M,3], as [B,3]."""
        return poses[torch.arange(len(poses)), self.evidence(poses).argmax(dim=1)]

    def refine(self, poses: Tensor) -> Tensor:
        """Move poses [B,3] towards the top of a parabola through their neighbours' evidence, in ever finer steps."""
        axes = torch.diag(torch.tensor([1, 1, 1 / self.sprite.radius]))
        if not self.sprite.turns:
            axes = axes[:2]
        neighbours = torch.cat([torch.zeros(1, 3), axes, -axes])
        for step in REFINING_STEPS:
            evidence = self.evidence(poses[:, None] + step * neighbours)
            centre, ahead, behind = evidence.split([1, len(axes), len(axes)], dim=1)
            curvature = (2 * centre - ahead - behind).clamp_min(0.02 * step)
            moves = ((ahead - behind) / (2 * curvature)).clamp(-1, 1)
            poses = poses + step * moves @ axes
        return poses

    def search(self) -> Tensor:
        """Return the best pose [B,3] in each whole picture.

        At each angle, the silhouette is correlated with a map of the sprite's colours, which proposes one position.
        """
        height, width = self.pictures.shape[2:]
        side = self.sprite.texture.shape[1]
        angles = torch.zeros(1)
        if self.sprite.turns:
            angles = torch.arange(ANGLES) * math.tau / ANGLES
        texels = rotated(self.sprite.offsets, -angles[:, None, None]) + side // 2
        rim = self.sprite.rim / self.sprite.rim.sum()
        silhouette = self.sprite.texture[3] / self.sprite.area - rim
        silhouettes = sample(silhouette.expand(len(angles), 1, -1, -1), texels)[:, 0]
        padded = 32 * math.ceil((height + side // 2) / 32), 32 * math.ceil((width + side // 2) / 32)
        kernels = torch.fft.rfft2(silhouettes.flip(1, 2), padded)

        candidates = []
        for colour_map in self._colour_maps():
            full = torch.fft.irfft2(torch.fft.rfft2(colour_map, padded) * kernels, padded)
            peaks = full[:, side // 2 :, side // 2 :][:, :height, :width].flatten(1).argmax(dim=1)
            candidates.append(torch.stack([peaks % width, peaks // width, angles], dim=1))
        return self.refine(self.best(torch.stack(candidates)))

    def _colour_maps(self) -> Tensor:
        """Return how much better some colour of the sprite explains each pixel than the background, [B,H,W]."""
        opaque = self._colours[:, self._opacity >= self._opacity.median()].T
        by_brightness = opaque[opaque.sum(dim=1).argsort()]
        ranks = (torch.arange(PALETTE) + 0.5) * len(opaque) / PALETTE
        each = [log_density(self.pictures - colour[:, None, None]) for colour in by_brightness[ranks.long()]]
        return (torch.stack(each).amax(dim=0) - log_density(self.pictures - self.background)).clamp_min(0)
