"""A small U-Net that draws a camera's next frame from remembered ones, warped into the new view.

Learning depth from how well it warps one frame onto another is from Zhou et al. (2017, arXiv 1704.07813).
Inside the U-Nets, tensors are [B,h,w,C].
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.errors import UserError, require_at_least
from ..core.networks import arguments
from .batch import Controls, Inputs, Memory
from .cameras import ACTION_LABELS
from .layers import sinusoid, zeroed
from .unet import ConvBlock, fold, resized, unfold
from .warping import project, resample

LEVELS, TIME_FEATURES = 3, 32


class UNet(nn.Module):
    """Three levels, each at half the size of the one before."""

    def __init__(self, inputs: int, outputs: int, width: int, blocks: int, condition_dim: int) -> None:
        super().__init__()
        widths = [width * (level + 1) for level in range(LEVELS)]

        def levels() -> Any:
            return nn.ModuleList(nn.ModuleList(ConvBlock(w, condition_dim) for _ in range(blocks)) for w in widths)

        self.first, self.last = nn.Linear(inputs, width), zeroed(nn.Linear(width, outputs))
        self.down_blocks, self.up_blocks = levels(), levels()
        self.downsample = nn.ModuleList(nn.Linear(4 * fine, coarse) for fine, coarse in pairwise(widths))
        self.upsample = nn.ModuleList(nn.Linear(coarse, 4 * fine) for fine, coarse in pairwise(widths))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        x, skips = self.first(x), []
        for level, blocks in enumerate(self.down_blocks):
            if level:
                skips.append(x)
                x = self.downsample[level - 1](fold(x, 2))
            for block in blocks:
                x = block(x, condition)
        for level in reversed(range(LEVELS)):
            for block in self.up_blocks[level]:
                x = block(x, condition)
            if level:
                x = skips.pop() + unfold(self.upsample[level - 1](x), 2)
        return self.last(F.layer_norm(x, x.shape[-1:]))


class WarpingUNet(nn.Module):
    """The network of `world/rooms`. One U-Net predicts the new view's depth, by which each remembered frame is warped
    into that view. A second mixes the warped frames with new content, which it draws from the noisy frame.

    It needs camera poses, `chunk_latent_num: 1`, `lone_first_frame`, `prediction: clean` and
    `memory_selection: coverage`. It reads actions, but not text. The arguments that default to None are taken from the
    data when training starts.

    Args:
        width: Channels at the finest of the second U-Net's three levels. The others have two and three times as many.
        depth_width: The same for the U-Net of the depth.
        blocks: Blocks at each level, on the way down and again on the way up.
        patch_size: The side of the finest level's cells, in latent pixels.
        condition_dim: Width of the embedding of the noise level and the action.
        frames: How many frames it is given: two more than the model's `recent_chunks`.
        typical_depth: The first guess at the depth, in units in which a typical step is 0.08.
        in_channels: Channels of a latent.
        action_dim: Width of a step's action vector, or 0 for none.
        action_labels: Whether actions are labels.
    """

    def __init__(
        self,
        width: int = 64,
        depth_width: int = 24,
        blocks: int = 1,
        patch_size: int = 2,
        condition_dim: int = 64,
        frames: int = 3,
        typical_depth: float = 1.3,
        in_channels: int | None = None,
        action_dim: int | None = None,
        action_labels: bool | None = None,
    ) -> None:
        super().__init__()
        self.init_args = arguments(locals())
        require_at_least(1, width=width, depth_width=depth_width, blocks=blocks, patch_size=patch_size, frames=frames)
        require_at_least(1, condition_dim=condition_dim, in_channels=in_channels)
        require_at_least(0.01, typical_depth=typical_depth)
        self.condition_out = nn.Linear(condition_dim, condition_dim)
        self.is_built = False
        if None not in self.init_args.values():
            self._build()

    def adapt(self, data: Inputs) -> Inputs:
        """Take the arguments that are still None from the data. Return the inputs that the network uses."""
        if not data.cameras:
            raise UserError("WarpingUNet needs camera poses, and the data has none. For a robot, use world/robot.")
        args, found = self.init_args, vars(data) | {"in_channels": data.channels}
        if not self.is_built:
            args.update({name: found[name] for name, value in args.items() if value is None})
            self._build()
        actions = {name: args[name] for name in ("action_dim", "action_labels")}
        return replace(data, channels=args["in_channels"], text_dim=0, **actions)

    def _build(self) -> None:
        args = self.init_args
        cell, channels, frames = args["patch_size"] ** 2, args["in_channels"], args["frames"]
        warped, sizes = frames * (channels + 3) + 2, (args["blocks"], args["condition_dim"])
        actions = ACTION_LABELS if args["action_labels"] else args["action_dim"]
        self.condition_in = nn.Linear(TIME_FEATURES + frames + actions, args["condition_dim"])
        self.depth = UNet(warped * cell, 1, args["depth_width"], *sizes)
        self.mix = UNet((warped + 1 + channels) * cell, (frames + 2 + channels) * cell, args["width"], *sizes)
        self.to(self.condition_out.weight)
        self.is_built = True

    def forward(
        self,
        latents: Tensor,
        timestep: Tensor,
        controls: Controls,
        memory: Sequence[Memory] = (),
        remember: bool = False,
        chunks: Sequence[int] = (),
    ) -> Tensor | list[Tensor]:
        """As `WorldTransformer.forward`, for chunks of one frame. It remembers the frames and their timesteps."""
        dtype = self.condition_out.weight.dtype
        if remember:
            return [latents.to(dtype).clone(), timestep.clone()]
        (frames, their_timesteps), earlier, noisy = memory[-1].keys_values, memory[-1].controls, latents[:, 0].to(dtype)
        condition = self._condition(timestep, their_timesteps, controls)
        cameras: Any = earlier.w2c, earlier.intrinsic, *(values[:, 0] for values in controls[1:3] if values is not None)
        guess = torch.full_like(noisy[:, 0], 1 / self.init_args["typical_depth"])
        (height, width), patch = noisy.shape[2:], self.init_args["patch_size"]

        def run(network: nn.Module, *parts: Tensor) -> Tensor:
            multiple = patch * 2 ** (LEVELS - 1)
            padded = F.pad(torch.cat(parts, dim=1), (0, -width % multiple, 0, -height % multiple))
            return network(fold(padded.movedim(1, 3), patch), condition)

        coarse = run(self.depth, _warped(frames, cameras, guess, "bilinear")[1])
        log_ratio = resized(coarse, [patch * side for side in coarse.shape[1:3]])[:, :height, :width, 0].to(dtype)
        log_ratio = 3 * torch.tanh(log_ratio / 3)
        # Bilinear reading would blur a frame a little more each time that it is copied.
        warped, features = _warped(frames, cameras, guess * log_ratio.exp(), "bicubic")
        out = unfold(run(self.mix, features, log_ratio[:, None], noisy), patch)[:, :height, :width].movedim(3, 1)
        gates, new = out.to(dtype).split([frames.shape[1] + 2, noisy.shape[1]], dim=1)
        sources = torch.cat([warped, noisy[:, None], torch.zeros_like(noisy[:, None])], dim=1)
        return ((gates.softmax(dim=1)[:, :, None] * sources).sum(dim=1) + new)[:, None].clone()

    def _condition(self, timestep: Tensor, their_timesteps: Tensor, controls: Controls) -> Tensor:
        parts, action = [sinusoid(timestep[:, 0] / 10, TIME_FEATURES), their_timesteps / 250], controls.action
        if action is not None:
            is_label = self.init_args["action_labels"]
            parts.append(action == torch.arange(ACTION_LABELS, device=action.device) if is_label else action[:, 0])
        features = torch.cat([part.to(self.condition_out.weight.dtype) for part in parts], dim=1)
        return F.silu(self.condition_out(F.silu(self.condition_in(features))))


def _warped(frames: Tensor, cameras: Any, inverse_depth: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """The frames in the new view [B,N,C,H,W], and those as channels, with what each covers and from how far it came."""
    places, inside = project(*cameras, inverse_depth)
    warped = resample(frames, places, mode).to(frames.dtype)
    y, x = ((torch.arange(n, device=frames.device, dtype=places.dtype) + 0.5) / n for n in frames.shape[3:])
    own = torch.stack(torch.broadcast_tensors(x, y[:, None]))
    moved = torch.tanh(2 * (places.detach().movedim(4, 2) - own))
    each = torch.cat([warped, inside[:, :, None], moved], dim=2).flatten(1, 2)
    return warped, torch.cat([each, (4 * own - 2).expand(len(frames), -1, -1, -1)], dim=1).to(frames.dtype)
