"""A small U-Net that predicts the next frame by moving and copying what it has seen.

Predicting motion and masks in place of pixels is from Finn et al. (2016, arXiv 1605.07157), and the skip from the first
frame, which restores what an arm had covered, from Ebert et al. (2017, arXiv 1710.05268).
Inside, tensors are [B,h,w,C].
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.errors import UserError, require_at_least
from ...core.networks import init_arguments
from ...core.precision import at_least_float32, no_autocast
from ..batch import Controls, InputSpec, KVCache
from ..geometry.cameras import ACTION_LABELS
from ..geometry.resampling import grid_sample
from .transformer.layers import zero_init

LEVELS = 3
POSITIONS = (12, 16)
"""The learned position embedding's grid, which is stretched over the frame."""
STEP_GAIN = 3.0
ROW_GAIN = 5.0
"""Gains on an action's change between steps and within a step. Joint targets change little in both cases."""
GATE_BIAS = (2.0, -1.0, 0.0)
"""The initial logits of the mix of warped frame, first frame and new content. They favour the warped frame."""


class FrameContext(NamedTuple):
    """What the U-Net stores in a `KVCache` instead of keys and values. Only the latest entry is read.

    Attributes:
        latest: The latest frame, [B,C,H,W].
        before: The frame before it.
        first: The clip's first frame.
        timestep: The latest frame's timestep, [B,1].
        acted: [B,1], 1 where the action that led to the latest frame is known.
    """

    latest: Tensor
    before: Tensor
    first: Tensor
    timestep: Tensor
    acted: Tensor


def fold(x: Tensor, side: int) -> Tensor:
    b, h, w, _ = x.shape
    return x.reshape(b, h // side, side, w // side, side, -1).transpose(2, 3).reshape(b, h // side, w // side, -1)


def unfold(x: Tensor, side: int) -> Tensor:
    b, h, w, _ = x.shape
    return x.reshape(b, h, w, side, side, -1).transpose(2, 3).reshape(b, h * side, w * side, -1)


def resized(x: Tensor, size: Sequence[int]) -> Tensor:
    if x.shape[1:3] == tuple(size):
        return x
    return F.interpolate(x.movedim(3, 1), tuple(size), mode="bilinear").movedim(1, 3)


def warp(frame: Tensor, flow: Tensor, affine: Tensor) -> Tensor:
    """Sample a frame [B,C,H,W] at each position plus an offset, in units of half the frame's side.

    The offset is `flow` [B,H,W,2], as x and y, plus `affine` [B,3,2] applied to (x, y, 1).
    """
    with no_autocast(frame.device):
        frame = at_least_float32(frame)
        y, x = ((2 * torch.arange(n, device=frame.device, dtype=frame.dtype) + 1) / n - 1 for n in frame.shape[2:])
        places = torch.stack(torch.broadcast_tensors(x, y[:, None], x.new_ones(())), dim=-1)
        whole = (places.flatten(0, 1) @ affine.to(frame.dtype)).view(flow.shape)
        # Bilinear sampling would blur the frame a little more at every step.
        return grid_sample(frame, places[..., :2] + flow + whole, "bicubic")


class ConvBlock(nn.Module):
    """A residual 3×3 convolution whose input is scaled and shifted by the condition."""

    def __init__(self, width: int, condition_dim: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(condition_dim, 2 * width)
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.modulation(condition)[:, None, None].chunk(2, dim=-1)
        hidden = torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale)
        return x + self.out(F.silu(self.conv(hidden.movedim(3, 1)).movedim(1, 3)))


class WorldUNet(nn.Module):
    """A small U-Net that predicts the next latent frame. The `world/robot` config uses it.

    Each latent pixel is a weighted mix of the previous frame warped by a predicted optical flow, the clip's first
    frame, and new content.

    It ignores the noisy frame, so it samples in one step and predicts the same future for every seed. It needs
    `chunk_latent_num: 1`, `lone_first_frame` and `prediction: clean`. It takes actions and text, but not camera poses.
    The arguments that default to None are taken from the data when training starts.

    Args:
        width: Channels at the finest of its three levels. The others have two and three times as many.
        blocks: Blocks at each level, on the way down and again on the way up.
        patch_size: The patch size at the finest level, in latent pixels.
        condition_dim: Width of the embedding of actions and text.
        in_channels: Channels of a latent.
        action_dim: Width of a step's action vector, or 0 for none.
        action_rows: The number of the data set's action rows that are concatenated into that vector.
        action_labels: Whether actions are discrete labels instead of vectors.
        text_dim: Width of a text embedding, or 0 for no text.
        flow_scale: The displacement that a flow output of 1 stands for, in units of half the frame's side. Raise it if
            the whole image moves far in one step.
    """

    def __init__(
        self,
        width: int = 48,
        blocks: int = 1,
        patch_size: int = 2,
        condition_dim: int = 128,
        in_channels: int | None = None,
        action_dim: int | None = None,
        action_rows: int | None = None,
        action_labels: bool | None = None,
        text_dim: int | None = None,
        flow_scale: float = 0.03,
    ) -> None:
        super().__init__()
        self.init_args = init_arguments(locals())
        require_at_least(1, width=width, blocks=blocks, patch_size=patch_size, condition_dim=condition_dim)
        require_at_least(1, in_channels=in_channels, action_rows=action_rows)
        widths = [width * (level + 1) for level in range(LEVELS)]

        def levels() -> Any:
            return nn.ModuleList(nn.ModuleList(ConvBlock(w, condition_dim) for _ in range(blocks)) for w in widths)

        self.positions = nn.Parameter(0.1 * torch.randn(1, *POSITIONS, width))
        self.down_blocks = levels()
        self.up_blocks = levels()
        self.downsample = nn.ModuleList(nn.Linear(4 * fine, coarse) for fine, coarse in pairwise(widths))
        self.upsample = nn.ModuleList(nn.Linear(coarse, 4 * fine) for fine, coarse in pairwise(widths))
        self.condition_out, self.scene_out = (nn.Linear(condition_dim, condition_dim) for _ in range(2))
        self.scene_in = nn.Linear(widths[-1], condition_dim)
        self.flow_out = zero_init(nn.Linear(width, 2))
        self.affine_out = zero_init(nn.Linear(condition_dim, 6))
        self.is_built = False
        if None not in self.init_args.values():
            self._build()

    def adapt(self, data: InputSpec) -> InputSpec:
        """Take the arguments that are still None from the data. Return the inputs that the network uses."""
        args = self.init_args
        found = vars(data) | {"in_channels": data.channels}
        if not self.is_built:
            args.update({name: found[name] for name, value in args.items() if value is None})
            self._build()
        own = {name: args[name] for name in ("action_dim", "action_labels", "text_dim")}
        return replace(data, channels=args["in_channels"], cameras=False, **own)

    def _build(self) -> None:
        args = self.init_args
        if args["action_dim"] % args["action_rows"]:
            raise UserError(
                f"action_rows is {args['action_rows']}, which does not divide {args['action_dim']} numbers."
            )
        cell = args["patch_size"] ** 2
        channels = args["in_channels"]
        actions = 2 * (ACTION_LABELS if args["action_labels"] else args["action_dim"])
        self.condition_in = nn.Linear(actions + args["text_dim"] + 2, args["condition_dim"])
        self.frames_in = nn.Linear(3 * channels * cell, args["width"])
        self.frame_out = zero_init(nn.Linear(args["width"], (len(GATE_BIAS) + channels) * cell))
        with torch.no_grad():
            for gate, bias in enumerate(GATE_BIAS):
                self.frame_out.bias.view(cell, -1)[:, gate] = bias
        self.to(self.positions)
        self.is_built = True

    def forward(
        self,
        latents: Tensor,
        timestep: Tensor,
        controls: Controls,
        memory: Sequence[KVCache] = (),
        remember: bool = False,
        chunks: Sequence[int] = (),
    ) -> Tensor | list[Tensor]:
        """As `WorldTransformer.forward`, for chunks of one frame. With `remember` it returns a `FrameContext`."""
        context = FrameContext(*memory[-1].keys_values) if memory else None
        if remember:
            frame = latents[:, 0].to(self.positions.dtype).clone()
            # A simulator does not know the action that led to its first frame.
            acted = torch.full_like(timestep, context is not None)
            if controls.action_mask is not None:
                acted = acted * controls.action_mask
            if context is None:
                before = frame
                first = frame
            else:
                before = context.latest
                first = context.first
            return [frame, before.clone(), first.clone(), timestep.clone(), acted]
        assert context is not None
        height, width = context.latest.shape[2:]
        patch = self.init_args["patch_size"]
        condition = self._condition(controls, memory[-1].controls, context)
        frames = torch.cat([context.latest, context.first, context.latest - context.before], dim=1)
        multiple = patch * 2 ** (LEVELS - 1)
        frames = F.pad(frames, (0, -width % multiple, 0, -height % multiple)).movedim(1, 3)
        x = self.frames_in(fold(frames, patch))
        x, condition = self._levels(x + resized(self.positions, x.shape[1:3]), condition)

        out = unfold(self.frame_out(x), patch)[:, :height, :width].movedim(3, 1).to(context.latest.dtype).contiguous()
        flow = resized(self.flow_out(x), frames.shape[1:3])[:, :height, :width]
        scale = self.init_args["flow_scale"]
        moved = warp(context.latest, scale * flow, scale * self.affine_out(condition).view(-1, 3, 2))
        gates = out[:, : len(GATE_BIAS)].softmax(dim=1)
        new = out[:, len(GATE_BIAS) :]
        return (gates[:, :1] * moved + gates[:, 1:2] * context.first + gates[:, 2:] * new)[:, None].clone()

    def _condition(self, controls: Controls, earlier: Controls, context: FrameContext) -> Tensor:
        """The embedding [B,D] of the action, its change since the step before, the text, and the context's noise."""
        args = self.init_args
        dtype = self.positions.dtype
        parts = []
        if controls.action is not None and earlier.action is not None:
            now = controls.action[:, 0]
            before = earlier.action[:, 0]
            if args["action_labels"]:
                labels = torch.arange(ACTION_LABELS, device=now.device)
                now = now[:, None] == labels
                change = before[:, None] == labels
            else:
                rows = now.unflatten(1, (args["action_rows"], -1))
                change = torch.asinh(STEP_GAIN * (now - before))
                now = torch.cat([rows[:, -1:], ROW_GAIN * (rows[:, :-1] - rows[:, -1:])], dim=1).flatten(1)
                now = 2 * torch.asinh(now / 2)  # A joint that seldom moves gives standardised values of 30 and more.
            steering = torch.cat([now.to(dtype), change * context.acted], dim=1)
            parts.append(steering if controls.steered is None else steering * controls.steered[:, None])
        if controls.text is not None and controls.text_mask is not None:
            mask = controls.text_mask[..., None]
            parts.append(torch.where(mask, controls.text, 0).sum(dim=1) / mask.sum(dim=1).clamp_min(1))
        features = torch.cat([*parts, context.acted, context.timestep / 1000], dim=1).to(dtype)
        return self.condition_out(F.silu(self.condition_in(features)))

    def _levels(self, x: Tensor, embedding: Tensor) -> tuple[Tensor, Tensor]:
        """Run the U-Net's down and up paths. The up path's condition also includes a pooled embedding of the scene."""
        condition = F.silu(embedding)
        skips = []
        for level, blocks in enumerate(self.down_blocks):
            if level:
                skips.append(x)
                x = self.downsample[level - 1](fold(x, 2))
            for block in blocks:
                x = block(x, condition)
        scene = self.scene_in(F.layer_norm(x, x.shape[-1:]).mean(dim=(1, 2)))
        condition = F.silu(embedding + self.scene_out(F.silu(embedding + scene)))
        for level in reversed(range(LEVELS)):
            for block in self.up_blocks[level]:
                x = block(x, condition)
            if level:
                x = skips.pop() + unfold(self.upsample[level - 1](x), 2)
        return F.layer_norm(x, x.shape[-1:]), condition
