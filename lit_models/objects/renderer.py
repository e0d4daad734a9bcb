"""Drawing a scene in layers: the background, then the objects' sprites, and then the robot, from its state."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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
        features = F.grid_sample(self.textures, texels, padding_mode="border", align_corners=False)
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
            perspective = self.perspective[number]
            log_scale = (position * perspective[:2]).sum(dim=2, keepdim=True) + perspective[2]
            half_side = log_scale.clamp(-1, 1).exp() * texture.shape[1] / (2 * SUPERSAMPLING)
            texels = rotated(pixels - position, -poses[:, number, None, 2]) / half_side
            layer = F.grid_sample(texture[None], texels[None], align_corners=False)[0].permute(1, 2, 0)
            opacity = layer[..., 3:].clamp(0, 1)
            colours = colours.lerp(layer[..., :3], opacity)
            cover = cover + opacity * (1 - cover)
        return colours, cover

    def pictures(self, state: Tensor, place: Tensor, poses: Tensor) -> Tensor:
        """Return whole pictures [B,H,W,3]. The robot is drawn only near where a coarse grid of pixels shows it."""
        grid = pixel_grid(*self.size, state.device)
        pixels = grid.flatten(0, 1)[None]
        code = self.robot.code(state, place)
        coarse = grid[::COARSE_STEP, ::COARSE_STEP]
        pictures = []
        for number in range(len(state)):
            own = code.of(number)
            opacity = self.robot(own, coarse.flatten(0, 1)[None])[..., 3].view(1, 1, *coarse.shape[:2])
            opacity = F.pad(opacity, (0, 1, 0, 1), mode="replicate")
            of_cells = F.max_pool2d(opacity, 2, stride=1)
            of_pixels = F.interpolate(of_cells, scale_factor=COARSE_STEP)[0, 0, : self.size[0], : self.size[1]]
            shown = of_pixels.flatten().nonzero()[:, 0]

            colours, cover = self._with_objects(self.background[None], poses[number, None], pixels)
            robot = self.robot(own, pixels[:, shown])
            colours[:, shown] = _with_robot(colours[:, shown], cover[:, shown], robot)
            pictures.append(colours.view(*self.size, 3))
        return torch.stack(pictures)


def _with_robot(colours: Tensor, cover: Tensor, robot: Tensor) -> Tensor:
    own_colours, opacity, behind = robot.split([3, 1, 1], dim=2)
    return colours.lerp(own_colours, opacity * (1 - cover * behind))
