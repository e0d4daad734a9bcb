"""Drawing a scene in layers: the background, then the objects' sprites, and then the robot, from its state."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.resampling import grid_sample
from .layers import mlp
from .scene import Scene
from .sprites import perspective_scale, pixel_grid, rotated

SUPERSAMPLING = 2
PARTS = 2
"""The robot has this many neural textures (Thies et al., 2019). Its state shifts and scales each on its own."""
CHANNELS = 4
TEXTURE_GAIN = 8
"""The textures learn this much faster than the layers that read them."""
NEARNESS = (200.0, 40.0, 8.0)
LEAST_OPACITY = 0.02
COARSE_STEP = 3


class RobotCode(NamedTuple):
    """What a state says about the robot's picture: its place [B,2], its parts' warps [PARTS,B,3], and a bias [B,W]."""

    place: Tensor
    warps: Tensor
    bias: Tensor

    def of(self, picture: int) -> "RobotCode":
        own = slice(picture, picture + 1)
        return RobotCode(self.place[own], self.warps[:, own], self.bias[own])


class RobotLayer(nn.Module):
    """Gives any pixel the robot's colour, the logit of its opacity, and how much of it is behind an object."""

    nearness: Tensor

    def __init__(self, size: tuple[int, int], state_dim: int, width: int) -> None:
        super().__init__()
        self.half_side = max(size) / 2
        self.embedding = mlp(state_dim, 64, 3 * PARTS + width, hidden_layers=2)
        with torch.no_grad():
            for parameter in self.embedding[-1].parameters():
                parameter.mul_(0.1)
        self.textures = nn.Parameter(0.01 * torch.randn(PARTS, CHANNELS, max(size), max(size)))
        self.inputs = nn.Linear(PARTS * CHANNELS + len(NEARNESS) + 4, width)
        self.hidden = nn.Linear(width, width)
        self.outputs = nn.Linear(width, 5)
        self.register_buffer("nearness", torch.tensor(NEARNESS), persistent=False)

    def code(self, standardized_state: Tensor, place: Tensor) -> RobotCode:
        embedded = self.embedding(standardized_state).float()
        warps = 0.2 * embedded[:, : 3 * PARTS].unflatten(1, (PARTS, 3)).transpose(0, 1)
        return RobotCode(place, warps, embedded[:, 3 * PARTS :])

    def forward(self, code: RobotCode, pixels: Tensor) -> Tensor:
        """Return [B,5,P] for pixels [B,2,P]."""
        offsets = (pixels - code.place[:, :, None]) / self.half_side
        warps = code.warps[..., None]
        texels = (offsets - warps[:, :, :2]) * warps[:, :, 2:].exp()
        texels = 1.3 * texels / (texels.abs() + 0.6)  # Texels are dense near the hand, and sparse far up the arm.
        features = grid_sample(self.textures, texels.transpose(2, 3), "bilinear")
        features = TEXTURE_GAIN * features.flatten(0, 1).transpose(0, 1)
        squared = offsets * offsets
        near = (1 + (squared[:, :1] + squared[:, 1:]) * self.nearness[:, None]).reciprocal()

        x = torch.cat([features, 2 * texels[0], 2 * near, pixels / self.half_side - 1], dim=1)
        x = _linear(self.inputs, x, code.bias).relu_()
        x = _linear(self.hidden, x).relu_()
        colour, opacity, behind = _linear(self.outputs, x).float().split([3, 1, 1], dim=1)

        # It starts opaque at its place, or a small robot would fade away before it had learnt its colour.
        logits = 3 * (opacity + near[:, :1]) - 2
        return torch.cat([0.5 + colour / 2, logits, behind.sigmoid()], dim=1)


def opacity_of(logits: Tensor) -> Tensor:
    """It reaches exactly 0 and 1, and has the sigmoid's gradient."""
    soft = logits.sigmoid()
    clipped = ((soft - LEAST_OPACITY) / (1 - 2 * LEAST_OPACITY)).clamp(0, 1)
    return clipped.detach() + (soft - soft.detach())


def _linear(layer: nn.Linear, x: Tensor, shift: Tensor | float = 0.0) -> Tensor:
    """Apply a layer to [B,C,P], with a shift [B,C] of its bias. With the pixels last, a CPU vectorises every step."""
    bias = (layer.bias + shift)[..., None]
    return torch.baddbmm(bias, layer.weight.expand(len(x), -1, -1), x)


class SceneRenderer(nn.Module):
    """Draws single pixels, so that training needs only a few of each picture. It starts as the scene's own pictures.

    Args:
        scene: The scene to draw.
        width: The width of the robot layer's MLP.
    """

    perspective: Tensor

    def __init__(self, scene: Scene, width: int) -> None:
        super().__init__()
        self.size = scene.size
        self.background = nn.Parameter(scene.background.cpu().flatten(1).T.contiguous().clone())
        enlarged = []
        for sprite in scene.sprites:
            enlarged.append(F.interpolate(sprite.texture[None], scale_factor=SUPERSAMPLING, mode="bilinear")[0])
        self.textures = nn.ParameterList(enlarged)
        self.robot = RobotLayer(scene.size, scene.state_dim, width)
        self.register_buffer("perspective", scene.perspective.cpu().clone())

    def forward(self, state: Tensor, place: Tensor, poses: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the colours [B,P,3] of pixels [B,P,2], and the logits [B,P] of the robot's opacity in them.

        Args:
            state: The robot's standardised state, [B,S].
            place: Its x and y, [B,2].
            poses: The objects' poses, [B,K,3].
            pixels: Whole-numbered x and y.
        """
        columns, rows = pixels.long().unbind(dim=2)
        background = F.embedding(rows * self.size[1] + columns, self.background).transpose(1, 2)
        pixels = pixels.transpose(1, 2).contiguous()
        robot = self.robot(self.robot.code(state, place), pixels)
        colours, cover = self._with_objects(background, poses, pixels)
        return _with_robot(colours, cover, robot).transpose(1, 2), robot[:, 3]

    def _with_objects(self, colours: Tensor, poses: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Draw the sprites over colours [B,3,P], the largest first. Also return how much they cover each pixel."""
        cover = torch.zeros_like(colours[:, :1])
        for number, texture in enumerate(self.textures):
            position = poses[:, number, :2]
            offsets = (pixels - position[:, :, None]) / self._half_side(number, position)[:, :, None]
            texels = rotated(offsets.transpose(1, 2), -poses[:, number, 2:])
            layer = grid_sample(texture[None], texels[None], "bilinear")[0].transpose(0, 1)
            x, y = texels.abs().unbind(dim=2)
            opacity = layer[:, 3:].clamp(0, 1) * (x.maximum(y) < 1)[:, None]
            colours = colours.lerp(layer[:, :3], opacity)
            cover = cover + opacity * (1 - cover)
        return colours, cover

    def _half_side(self, number: int, position: Tensor) -> Tensor:
        """Return half the side [B,1] of a sprite at these positions [B,2], in pixels."""
        scale = perspective_scale(position, self.perspective[number])
        return scale[:, None] * self.textures[number].shape[1] / (2 * SUPERSAMPLING)

    def pictures(self, state: Tensor, place: Tensor, poses: Tensor) -> Tensor:
        """Return whole pictures [B,3,H,W]. Each layer is drawn only where it can show."""
        grid = pixel_grid(*self.size, state.device).permute(2, 0, 1).contiguous()
        pixels = grid.flatten(1)
        pictures = self.background.T.repeat(len(state), 1, 1)
        near = self._near_objects(poses, grid)
        index = near[:, None]
        own_pixels = pixels.expand(len(state), -1, -1).gather(2, index.expand(-1, 2, -1))
        drawn, covered = self._with_objects(pictures.gather(2, index.expand(-1, 3, -1)), poses, own_pixels)
        pictures.scatter_(2, index.expand(-1, 3, -1), drawn)
        covers = torch.zeros_like(pictures[:, :1]).scatter_(2, index, covered)

        code = self.robot.code(state, place)
        for number, is_near in enumerate(self._near_robot(code, grid)):  # One picture's pixels fit in a CPU's cache.
            index = is_near.nonzero().T
            robot = self.robot(code.of(number), pixels.gather(1, index.expand(2, -1))[None])
            colours = pictures[number].gather(1, index.expand(3, -1))
            colours = _with_robot(colours[None], covers[number].gather(1, index)[None], robot)
            pictures[number].scatter_(1, index.expand(3, -1), colours[0])
        return pictures.unflatten(2, self.size)

    def _near_objects(self, poses: Tensor, grid: Tensor) -> Tensor:
        """Return the indices [B,N] of the pixels in a square around each sprite, for poses [B,K,3]. Some repeat."""
        height, width = self.size
        squares = []
        for number, pose in enumerate(poses.unbind(dim=1)):
            widening = pose[:, 2:].cos().abs() + pose[:, 2:].sin().abs()
            reach = math.ceil((self._half_side(number, pose[:, :2]) * widening).max())
            steps = torch.arange(-reach, reach + 1, device=grid.device)
            x, y = pose[:, :2].round().long().split(1, dim=1)
            columns = (x + steps).clamp(0, width - 1)
            rows = (y + steps).clamp(0, height - 1)
            squares.append((rows[:, :, None] * width + columns[:, None]).flatten(1))
        return torch.cat(squares, dim=1)

    def _near_robot(self, code: RobotCode, grid: Tensor) -> Tensor:
        """Return a mask [B,H·W] of the pixels in each cell of a coarse grid that has the robot at any corner.

        A speck of the robot that touches no corner is left out.
        """
        corners = grid[:, ::COARSE_STEP, ::COARSE_STEP]
        opacity = opacity_of(self.robot(code, corners.flatten(1).expand(len(code.place), -1, -1))[:, 3])
        shows = F.pad(opacity.unflatten(1, corners.shape[1:]) > 0, (0, 1, 0, 1))
        cells = shows[:, :-1, :-1] | shows[:, 1:, :-1] | shows[:, :-1, 1:] | shows[:, 1:, 1:]
        is_near = cells.repeat_interleave(COARSE_STEP, dim=2).repeat_interleave(COARSE_STEP, dim=1)
        return is_near[:, : self.size[0], : self.size[1]].flatten(1)


def _with_robot(colours: Tensor, cover: Tensor, robot: Tensor) -> Tensor:
    own_colours, logits, behind = robot.split([3, 1, 1], dim=1)
    return colours.lerp(own_colours, opacity_of(logits) * (1 - cover * behind))
