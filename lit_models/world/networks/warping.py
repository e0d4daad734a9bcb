"""A small network that predicts a camera's next frame from earlier frames that are warped into the new view.

Learning depth from how well it warps one frame onto another is from Zhou et al. (2017, arXiv 1704.07813).
Inside its blocks, tensors are [B,h,w,C].
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.errors import UserError, require_at_least
from ...core.networks import init_arguments
from ...core.resampling import Interpolation
from ..batch import Controls, Frames, InputSpec
from ..context.retrieval import COVERING_FRAMES
from ..geometry.cameras import ACTION_LABELS
from ..geometry.projection import pixel_centres, project, resample
from .convolution import ConvBlock, fold, resized, unfold
from .embeddings import sinusoid, zero_init
from .interface import WorldNetwork

TIME_FEATURES = 32
HEAD_DIM = 32


class WarpingBlock(nn.Module):
    """A convolution, and then attention over the whole frame, which lets a wall keep one colour."""

    def __init__(self, width: int, condition_dim: int) -> None:
        super().__init__()
        self.local = ConvBlock(width, condition_dim)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.heads = 1 if width % HEAD_DIM else width // HEAD_DIM

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        x = self.local(x, condition)
        qkv = self.qkv(F.layer_norm(x, x.shape[-1:])).flatten(1, 2).unflatten(2, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        return x + self.out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(x.shape))


class Stack(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int, blocks: int, condition_dim: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, width)
        self.last = zero_init(nn.Linear(width, outputs))
        self.blocks = nn.ModuleList(WarpingBlock(width, condition_dim) for _ in range(blocks))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = block(x, condition)
        return self.last(F.layer_norm(x, x.shape[-1:]))


class WarpingNetwork(WorldNetwork):
    """A small network that warps earlier frames into the new camera view. The `world/rooms` config uses it.

    One stack of blocks predicts the new view's depth, which is used to warp each context frame. A second stack mixes
    the warped frames with new content that it generates from the noisy frame.

    It needs camera poses, by which those frames are retrieved. It reads actions, but not text. The arguments that
    default to None are taken from the data when training starts.

    Args:
        width: Channels of the mixing blocks.
        blocks: The number of mixing blocks.
        depth_width: Channels of the blocks that predict the depth.
        depth_blocks: The number of blocks that predict the depth.
        patch_size: The side of a token, in latent pixels.
        condition_dim: Width of the embedding of the noise level and the action.
        frames: The number of context frames, of which two are retrieved and the rest are the latest.
        typical_depth: The initial depth estimate, in units in which a typical camera step is 0.08.
        in_channels: Channels of a latent.
        action_dim: Width of a step's action vector, or 0 for none.
        action_labels: Whether actions are discrete labels instead of vectors.
    """

    def __init__(
        self,
        width: int = 64,
        blocks: int = 4,
        depth_width: int = 32,
        depth_blocks: int = 2,
        patch_size: int = 2,
        condition_dim: int = 64,
        frames: int = 3,
        typical_depth: float = 1.3,
        in_channels: int | None = None,
        action_dim: int | None = None,
        action_labels: bool | None = None,
    ) -> None:
        super().__init__()
        self.init_args = init_arguments(locals())
        require_at_least(1, width=width, depth_width=depth_width, blocks=blocks, patch_size=patch_size, frames=frames)
        require_at_least(1, depth_blocks=depth_blocks, condition_dim=condition_dim, in_channels=in_channels)
        require_at_least(0.01, typical_depth=typical_depth)
        self.condition_out = nn.Linear(condition_dim, condition_dim)
        self.is_built = False
        if None not in self.init_args.values():
            self._build()

    def required_settings(self) -> dict[str, Any]:
        recent = self.init_args["frames"] - COVERING_FRAMES
        own = {"memory_selection": "coverage", "recent_chunks": recent, "action_dropout": 0}
        return {**super().required_settings(), **own}

    def adapt(self, data: InputSpec) -> InputSpec:
        """Take the arguments that are still None from the data. Return the inputs that the network uses."""
        if not data.cameras:
            raise UserError(
                "WarpingNetwork needs camera poses, and the data has none. For a robot, use world/simulator."
            )
        args = self.init_args
        found = vars(data) | {"in_channels": data.channels}
        if not self.is_built:
            args.update({name: found[name] for name, value in args.items() if value is None})
            self._build()
        actions = {name: args[name] for name in ("action_dim", "action_labels")}
        return replace(data, channels=args["in_channels"], text_dim=0, **actions)

    def _build(self) -> None:
        args = self.init_args
        cell = args["patch_size"] ** 2
        channels = args["in_channels"]
        frames = args["frames"]
        warped = frames * (channels + 3) + 2
        condition = args["condition_dim"]
        actions = ACTION_LABELS if args["action_labels"] else args["action_dim"]
        self.condition_in = nn.Linear(TIME_FEATURES + frames + actions, condition)
        self.depth = Stack(warped * cell, 1, args["depth_width"], args["depth_blocks"], condition)
        inputs = (warped + 1 + channels) * cell
        outputs = (frames + 2 + channels) * cell
        self.mix = Stack(inputs, outputs, args["width"], args["blocks"], condition)
        self.to(self.condition_out.weight)
        self.is_built = True

    def update(self, state: None, frames: Frames) -> Frames:
        """The state is the retrieved frames themselves. They are cloned, because FSDP2's hooks cannot take views."""
        latents = frames.latents.to(self.condition_out.weight.dtype).clone()
        return Frames(latents, frames.timestep.clone(), frames.controls)

    def predict(self, state: Frames, frames: Frames) -> Tensor:
        dtype = self.condition_out.weight.dtype
        noisy = frames.latents[:, 0].to(dtype)
        channels, height, width = noisy.shape[1:]
        patch = self.init_args["patch_size"]
        condition = self._condition(frames.timestep, state.timestep, frames.controls)

        def run(stack: Stack, *parts: Tensor) -> Tensor:
            padded = F.pad(torch.cat(parts, dim=1), (0, -width % patch, 0, -height % patch))
            return stack(fold(padded.movedim(1, 3), patch), condition)

        guess = torch.full_like(noisy[:, 0], 1 / self.init_args["typical_depth"])
        _, features = _warped(state, frames.controls, guess, "bilinear")
        coarse = run(self.depth, features)
        fine = resized(coarse, [patch * side for side in coarse.shape[1:3]])
        log_ratio = fine[:, :height, :width, 0].to(dtype)
        log_ratio = 3 * torch.tanh(log_ratio / 3)

        # Bilinear sampling would blur a frame a little more each time that it is copied.
        warped, features = _warped(state, frames.controls, guess * log_ratio.exp(), "bicubic")
        out = run(self.mix, features, log_ratio[:, None], noisy)
        out = unfold(out, patch)[:, :height, :width].movedim(3, 1)
        gates, new = out.to(dtype).split([state.length + 2, channels], dim=1)
        sources = torch.cat([warped, noisy[:, None], torch.zeros_like(noisy[:, None])], dim=1)
        mixed = (gates.softmax(dim=1)[:, :, None] * sources).sum(dim=1)
        return (mixed + new)[:, None].clone()

    def _condition(self, timestep: Tensor, their_timesteps: Tensor, controls: Controls) -> Tensor:
        parts = [sinusoid(timestep[:, 0] / 10, TIME_FEATURES), their_timesteps / 250]
        action = controls.action
        if action is not None and self.init_args["action_labels"]:
            parts.append(action == torch.arange(ACTION_LABELS, device=action.device))
        elif action is not None:
            parts.append(action[:, 0])
        features = torch.cat([part.to(self.condition_out.weight.dtype) for part in parts], dim=1)
        return F.silu(self.condition_out(F.silu(self.condition_in(features))))


def _warped(earlier: Frames, new: Controls, inverse_depth: Tensor, mode: Interpolation) -> tuple[Tensor, Tensor]:
    """Return the warped frames [B,N,C,H,W], and features that stack them with their visibility and displacement."""
    frames = earlier.latents
    old = earlier.controls
    assert old.w2c is not None
    assert old.intrinsic is not None
    assert new.w2c is not None
    assert new.intrinsic is not None
    places, inside = project(old.w2c, old.intrinsic, new.w2c[:, 0], new.intrinsic[:, 0], inverse_depth)
    warped = resample(frames, places, mode).to(frames.dtype)
    own = pixel_centres(frames.shape[3], frames.shape[4], places)
    moved = torch.tanh(2 * (places.detach().movedim(4, 2) - own))
    each = torch.cat([warped, inside[:, :, None], moved], dim=2).flatten(1, 2)
    positions = (4 * own - 2).expand(len(frames), -1, -1, -1)
    return warped, torch.cat([each, positions], dim=1).to(frames.dtype)
