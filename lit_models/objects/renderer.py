"""Drawing a scene in layers: the background, then the objects' sprites, and then the robot, from its state."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.resampling import grid_sample
from .layers import mlp
from .scene import Scene
from .sprites import pixel_grid, rotated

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
    """Gives any pixel the robot's colour, its opacity, and the share of it that lies behind an object there."""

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
        """Return [B,P,5] for pixels [B,P,2]. All but the colour lie in [0,1]."""
        offsets = (pixels - code.place[:, None]) / self.half_side
        warps = code.warps[:, :, None]
        texels = (offsets - warps[..., :2]) * warps[..., 2:].exp()
        texels = 1.3 * texels / (texels.abs() + 0.6)  # Texels are dense near the hand, and sparse far up the arm.
        features = grid_sample(self.textures, texels, "bilinear")
        features = TEXTURE_GAIN * features.flatten(0, 1).permute(1, 2, 0)
        near = 1 / (1 + offsets.square().sum(dim=2, keepdim=True) * self.nearness)

        x = torch.cat([features, 2 * texels[0], 2 * near, pixels / self.half_side - 1], dim=2)
        x = (self.inputs(x) + code.bias[:, None]).relu()
        x = self.hidden(x).relu()
        colour, opacity, behind = self.outputs(x).float().split([3, 1, 1], dim=2)

        # It starts opaque at its place, or a small robot would fade away before it had learnt its colour.
        soft = (3 * (opacity + near[..., :1]) - 2).sigmoid()
        clipped = ((soft - LEAST_OPACITY) / (1 - 2 * LEAST_OPACITY)).clamp(0, 1)
        opacity = clipped.detach() + (soft - soft.detach())
        return torch.cat([0.5 + colour / 2, opacity, behind.sigmoid()], dim=2)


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
        """Return the colours [B,P,3] of pixels [B,P,2], and the robot's opacity [B,P] in them.

        Args:
            state: The robot's standardised state, [B,S].
            place: Its x and y, [B,2].
            poses: The objects' poses, [B,K,3].
            pixels: Whole-numbered x and y.
        """
        robot = self.robot(self.robot.code(state, place), pixels)
        columns, rows = pixels.long().unbind(dim=2)
        background = F.embedding(rows * self.size[1] + columns, self.background)
        colours, cover = self._with_objects(background, poses, pixels)
        return _with_robot(colours, cover, robot), robot[..., 3]

    def _with_objects(self, colours: Tensor, poses: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Draw the sprites over the colours, the largest first. Also return how much they cover each pixel."""
        cover = torch.zeros_like(colours[..., :1])
        for number, texture in enumerate(self.textures):
            position = poses[:, number, None, :2]
            texels = rotated(pixels - position, -poses[:, number, None, 2]) / self._half_side(number, position)
            layer = grid_sample(texture[None], texels[None], "bilinear")[0].permute(1, 2, 0)
            x, y = texels.abs().split(1, dim=2)
            opacity = layer[..., 3:].clamp(0, 1) * (x.maximum(y) < 1)
            colours = colours.lerp(layer[..., :3], opacity)
            cover = cover + opacity * (1 - cover)
        return colours, cover

    def _half_side(self, number: int, position: Tensor) -> Tensor:
        """Return half the side [...,1] of a sprite at this position [...,2], in pixels."""
        perspective = self.perspective[number]
        log_scale = (position * perspective[:2]).sum(dim=-1, keepdim=True) + perspective[2]
        return log_scale.clamp(-1, 1).exp() * self.textures[number].shape[1] / (2 * SUPERSAMPLING)

    def pictures(self, state: Tensor, place: Tensor, poses: Tensor) -> Tensor:
        """Return whole pictures [B,H,W,3]. Each layer is drawn only where it can show."""
        grid = pixel_grid(*self.size, state.device)
        pixels = grid.flatten(0, 1)
        code = self.robot.code(state, place)
        pictures = self.background.repeat(len(state), 1, 1)
        for number, colours in enumerate(pictures):
            cover = torch.zeros_like(colours[:, :1])
            near = self._near_objects(poses[number], grid)
            drawn, covered = self._with_objects(colours[None, near], poses[number, None], pixels[None, near])
            colours.index_copy_(0, near, drawn[0])
            cover.index_copy_(0, near, covered[0])

            own = code.of(number)
            near = self._near_robot(own, grid)
            robot = self.robot(own, pixels[None, near])
            colours.index_copy_(0, near, _with_robot(colours[None, near], cover[None, near], robot)[0])
        return pictures.unflatten(1, self.size)

    def _near_objects(self, poses: Tensor, grid: Tensor) -> Tensor:
        """Return the indices of the pixels in the box around any sprite, for poses [K,3]."""
        is_near = torch.zeros(self.size, dtype=torch.bool, device=grid.device)
        for number, (x, y, angle) in enumerate(poses):
            reach = self._half_side(number, poses[number, :2]) * (angle.cos().abs() + angle.sin().abs())
            is_near |= ((grid[:, :1, 1] - y).abs() <= reach) & ((grid[:1, :, 0] - x).abs() <= reach)
        return is_near.flatten().nonzero()[:, 0]

    def _near_robot(self, code: RobotCode, grid: Tensor) -> Tensor:
        """Return the indices of the pixels in each cell of a coarse grid that has the robot at any corner."""
        corners = grid[::COARSE_STEP, ::COARSE_STEP]
        opacity = self.robot(code, corners.flatten(0, 1)[None])[0, :, 3]
        shows = F.pad(opacity.view(corners.shape[:2]) > 0, (0, 1, 0, 1))
        cells = shows[:-1, :-1] | shows[1:, :-1] | shows[:-1, 1:] | shows[1:, 1:]
        is_near = cells.repeat_interleave(COARSE_STEP, dim=0).repeat_interleave(COARSE_STEP, dim=1)
        return is_near[: self.size[0], : self.size[1]].flatten().nonzero()[:, 0]


def _with_robot(colours: Tensor, cover: Tensor, robot: Tensor) -> Tensor:
    own_colours, opacity, behind = robot.split([3, 1, 1], dim=2)
    return colours.lerp(own_colours, opacity * (1 - cover * behind))
