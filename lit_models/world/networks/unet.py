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
from ...core.resampling import grid_sample, pixel_centres
from ..batch import Controls, Frames, InputSpec
from ..context.noise import TIMESTEPS
from ..geometry.cameras import ACTION_LABELS
from .activity import ActionActivity, Activity
from .convolution import ConvBlock, fold, resized, unfold
from .embeddings import zero_init
from .interface import WorldNetwork

LEVELS = 3
POSITIONS = (12, 16)
"""The learned position embedding's grid, which is stretched over the frame."""
STEP_GAIN = 3.0
ROW_GAIN = 5.0
"""Gains on an action's change between steps and within a step. Joint targets change little in both cases."""
GATE_BIAS = (2.0, -1.0, 0.0)
"""The initial logits of the mix of warped frame, first frame and new content. They favour the warped frame."""


class UNetState(NamedTuple):
    """What the U-Net remembers.

    Attributes:
        latest: The latest frame, [B,C,H,W].
        before: The frame before it.
        first: The clip's first frame.
        timestep: The latest frame's timestep, [B,1].
        acted: [B,1], 1 where the action that led to the latest frame is known.
        controls: The latest frame's controls.
        activity: With `holds_still`, how far each action dimension has lately been from rest.
    """

    latest: Tensor
    before: Tensor
    first: Tensor
    timestep: Tensor
    acted: Tensor
    controls: Controls
    activity: Activity | None = None


def _by_camera(values: Tensor, views: int) -> Tensor:
    """Move the cameras from the channels into the batch: [B,views·C,...] to [B·views,C,...]."""
    return values.unflatten(1, (views, -1)).flatten(0, 1)


def warp(frame: Tensor, flow: Tensor, affine: Tensor) -> Tensor:
    """Sample a frame [B,C,H,W] at each position plus an offset, in units of half the frame's side.

    The offset is `flow` [B,H,W,2], as x and y, plus `affine` [B,3,2] applied to (x, y, 1).
    """
    with no_autocast(frame.device):
        frame = at_least_float32(frame)
        y = pixel_centres(frame.shape[2], frame)
        x = pixel_centres(frame.shape[3], frame)
        places = torch.stack(torch.broadcast_tensors(x, y[:, None], x.new_ones(())), dim=-1)
        whole = (places.flatten(0, 1) @ affine.to(frame.dtype)).view(flow.shape)
        # Bilinear sampling would blur the frame a little more at every step.
        return grid_sample(frame, places[..., :2] + flow + whole, "bicubic")


class WorldUNet(WorldNetwork):
    """A small U-Net that predicts the next latent frame. The presets for robots and games use it.

    Each latent pixel is a weighted mix of the previous frame warped by a predicted optical flow, the clip's first
    frame, and new content. Cameras that were encoded separately share the weights, and each has its own motion. They
    exchange a pooled embedding of what they see.

    It is trained by regression, so it takes one step for a frame and predicts the same future for every seed. It reads
    actions and text, but not camera poses.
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
        holds_still: Let a frame change only as far as the recent actions were not at rest, so that a robot that is told
            to hold still does so for any time. Of a position that is idle in the data, such as an unused arm's, the
            network then reads only the changes. Both apply if the data shows which actions are at rest.
        views: The number of cameras whose channels make up a latent. It is 1 if all the other sizes are given.
        reads_direction: Also read whether a clip is played backwards, as the data's `time_reversal` needs.
    """

    samples = False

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
        holds_still: bool = False,
        views: int | None = None,
        reads_direction: bool = False,
    ) -> None:
        super().__init__()
        self.init_args = init_arguments(locals())
        require_at_least(1, width=width, blocks=blocks, patch_size=patch_size, condition_dim=condition_dim)
        require_at_least(1, in_channels=in_channels, action_rows=action_rows, views=views)
        widths = [width * (level + 1) for level in range(LEVELS)]

        def level(channels: int) -> nn.ModuleList:
            return nn.ModuleList(ConvBlock(channels, condition_dim) for _ in range(blocks))

        self.positions = nn.Parameter(0.1 * torch.randn(1, *POSITIONS, width))
        self.down_blocks: Any = nn.ModuleList(map(level, widths))
        self.up_blocks: Any = nn.ModuleList(map(level, widths))
        self.downsample = nn.ModuleList(nn.Linear(4 * fine, coarse) for fine, coarse in pairwise(widths))
        self.upsample = nn.ModuleList(nn.Linear(coarse, 4 * fine) for fine, coarse in pairwise(widths))
        self.condition_out = nn.Linear(condition_dim, condition_dim)
        self.scene_out = nn.Linear(condition_dim, condition_dim)
        self.scene_in = nn.Linear(widths[-1], condition_dim)
        self.flow_out = zero_init(nn.Linear(width, 2))
        self.affine_out = zero_init(nn.Linear(condition_dim, 6))
        self.activity: ActionActivity | None = None
        self.reads_direction = reads_direction
        self.holds_still = holds_still
        self.is_built = False
        if None not in (in_channels, action_dim, action_rows, action_labels, text_dim):
            self.init_args["views"] = views or 1
            self._build()

    @property
    def hidden_layers(self) -> list[nn.Module]:
        return [self.frames_in, self.condition_in, self.condition_out, self.scene_in, self.scene_out]

    def required_settings(self) -> dict[str, Any]:
        return {**super().required_settings(), "memory_selection": "window"}

    def adapt(self, data: InputSpec) -> InputSpec:
        """Take the arguments that are still None from the data. Return the inputs that the network uses."""
        args = self.init_args
        found = vars(data) | {"in_channels": data.channels}
        if not self.is_built:
            args.update({name: found[name] for name, value in args.items() if value is None})
            self._build()
        if self.activity is not None:
            self.activity.set_rest(data.rest_action)
            self.activity.is_idle.copy_(self.activity.idle_mask(data.idle_actions))
        own = {name: args[name] for name in ("action_dim", "action_labels", "text_dim")}
        return replace(data, channels=args["in_channels"], cameras=False, **own)

    def set_rest_action(self, rest_action: Sequence[float | None] | None, idle_actions: Sequence[int]) -> None:
        if self.activity is not None:
            self.activity.set_rest(rest_action)
            # What trained weights have learnt to read stays in use, even if the new data leaves it idle.
            self.activity.is_idle.logical_and_(self.activity.idle_mask(idle_actions))

    def _build(self) -> None:
        args = self.init_args
        if args["action_dim"] % args["action_rows"]:
            raise UserError(
                f"action_rows is {args['action_rows']}, which does not divide {args['action_dim']} numbers."
            )
        views = args["views"]
        if args["in_channels"] % views:
            raise UserError(f"views is {views}, which does not divide {args['in_channels']} channels.")
        cell = args["patch_size"] ** 2
        channels = args["in_channels"] // views
        action_width = ACTION_LABELS if args["action_labels"] else args["action_dim"]
        scalars = 3 if args["reads_direction"] else 2
        self.condition_in = nn.Linear(2 * action_width + args["text_dim"] + scalars, args["condition_dim"])
        self.frames_in = nn.Linear(3 * channels * cell, args["width"])
        outputs = len(GATE_BIAS) + channels
        if args["holds_still"] and args["action_dim"]:
            self.activity = ActionActivity(args["action_dim"])
            outputs += 1
        self.frame_out = zero_init(nn.Linear(args["width"], outputs * cell))
        with torch.no_grad():
            for gate, bias in enumerate(GATE_BIAS):
                self.frame_out.bias.view(cell, -1)[:, gate] = bias
        if views > 1:
            self._build_for_views(views)
        self.to(self.condition_out.weight)
        self.is_built = True

    def _build_for_views(self, views: int) -> None:
        """Give each camera its own positions and its own reading of the action and of what all the cameras see."""
        width = self.init_args["width"]
        condition_dim = self.init_args["condition_dim"]
        like = self.positions
        self.positions = nn.Parameter(0.1 * torch.randn(views, *POSITIONS, width).to(like))
        self.condition_out = nn.Linear(condition_dim, views * condition_dim).to(like)
        self.scene_in = nn.Linear(views * LEVELS * width, views * condition_dim)

    def update(self, state: UNetState | None, frames: Frames) -> UNetState:
        # Everything is cloned, because FSDP2's hooks need outputs that are not views.
        latest = frames.latents[:, 0].to(self.positions.dtype).clone()
        timestep = frames.timestep.clone()
        controls = frames.controls
        activity = self._activity(state, controls)
        if state is None:  # A simulator does not know the action that led to its first frame.
            not_acted = torch.zeros_like(timestep)
            return UNetState(latest, latest.clone(), latest.clone(), timestep, not_acted, controls, activity)
        acted = torch.ones_like(timestep)
        if controls.action_mask is not None:
            acted = acted * controls.action_mask
        return UNetState(latest, state.latest.clone(), state.first.clone(), timestep, acted, controls, activity)

    def predict(self, state: UNetState, frames: Frames) -> Tensor:
        views = self.init_args["views"]
        patch = self.init_args["patch_size"]
        height, width = state.latest.shape[2:]
        latest = _by_camera(state.latest, views)
        first = _by_camera(state.first, views)
        before = _by_camera(state.before, views)
        condition = _by_camera(self._condition(state, frames.controls), views)

        inputs = torch.cat([latest, first, latest - before], dim=1)
        multiple = patch * 2 ** (LEVELS - 1)
        inputs = F.pad(inputs, (0, -width % multiple, 0, -height % multiple)).movedim(1, 3)
        x = self.frames_in(fold(inputs, patch))
        x = (x.unflatten(0, (-1, views)) + resized(self.positions, x.shape[1:3])).flatten(0, 1)
        x, condition = self._levels(x, condition)

        out = unfold(self.frame_out(x), patch)[:, :height, :width]
        out = out.movedim(3, 1).to(latest.dtype).contiguous()
        flow = resized(self.flow_out(x), inputs.shape[1:3])[:, :height, :width]
        scale = self.init_args["flow_scale"]
        moved = warp(latest, scale * flow, scale * self.affine_out(condition).view(-1, 3, 2))
        gates = out[:, : len(GATE_BIAS)].softmax(dim=1)
        new = out[:, len(GATE_BIAS) : len(GATE_BIAS) + latest.shape[1]]
        frame = gates[:, :1] * moved + gates[:, 1:2] * first + gates[:, 2:] * new

        by_dimension = self._activity(state, frames.controls)
        if self.activity is not None and by_dimension is not None:
            activity = self.activity.total(by_dimension)[:, None].expand(-1, views).reshape(-1, 1, 1, 1)
            response = F.softplus(out[:, -1:] + 1)
            kept = torch.exp(-activity * response)
            frame = torch.lerp(frame, latest.to(frame.dtype), kept.to(frame.dtype))
        return frame.reshape(state.latest.shape)[:, None].clone()

    def _activity(self, state: UNetState | None, controls: Controls) -> Activity | None:
        """Return the activity after the action in `controls`, if the network holds still."""
        if self.activity is None or controls.action is None:
            return None
        action = controls.action[:, 0]
        if state is None or state.activity is None:
            return self.activity.first(action)
        are_known = state.acted > 0
        if controls.action_mask is not None:
            are_known = are_known & controls.action_mask
        if controls.steered is not None:
            are_known = are_known & controls.steered[:, None]
        return self.activity.following(state.activity, action, are_known)

    def _condition(self, state: UNetState, controls: Controls) -> Tensor:
        """The embedding [B,views·D] of the action, its change since the last step, the text and the context's noise."""
        parts = []
        if controls.action is not None and state.controls.action is not None:
            steering = self._steering(controls.action[:, 0], state.controls.action[:, 0], state.acted)
            if controls.steered is not None:
                steering = steering * controls.steered[:, None]
            parts.append(steering)
        if controls.text is not None and controls.text_mask is not None:
            mask = controls.text_mask[..., None]
            mean_token = torch.where(mask, controls.text, 0).sum(dim=1) / mask.sum(dim=1).clamp_min(1)
            parts.append(mean_token)
        if self.reads_direction:
            direction = torch.zeros_like(state.acted)
            if controls.backwards is not None:
                direction = controls.backwards[:, None].to(direction.dtype)
            parts.append(direction)
        features = torch.cat([*parts, state.acted, state.timestep / TIMESTEPS], dim=1).to(self.positions.dtype)
        return self.condition_out(F.silu(self.condition_in(features)))

    def _steering(self, action: Tensor, previous: Tensor, acted: Tensor) -> Tensor:
        """Return the features of an action, and those of the action before it where that is known."""
        if self.init_args["action_labels"]:
            labels = torch.arange(ACTION_LABELS, device=action.device)
            now = action[:, None] == labels
            change = previous[:, None] == labels
        else:
            rows = action.unflatten(1, (self.init_args["action_rows"], -1))
            last_row = rows[:, -1:]
            within_step = ROW_GAIN * (rows[:, :-1] - last_row)
            if self.activity is not None:
                # An idle joint's value tells the episodes apart, which would let the network memorise their scenes.
                is_idle = self.activity.is_idle.view(rows.shape[1:])
                last_row = last_row.masked_fill(is_idle[-1], 0)
            now = torch.cat([last_row, within_step], dim=1).flatten(1)
            now = 2 * torch.asinh(now / 2)  # A joint that seldom moves gives standardised values of 30 and more.
            change = torch.asinh(STEP_GAIN * (action - previous))
        return torch.cat([now.to(self.positions.dtype), change * acted], dim=1)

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
        views = self.init_args["views"]
        pooled = F.layer_norm(x, x.shape[-1:]).mean(dim=(1, 2))
        scene = _by_camera(self.scene_in(pooled.reshape(-1, views * x.shape[-1])), views)
        condition = F.silu(embedding + self.scene_out(F.silu(embedding + scene)))
        for level in reversed(range(LEVELS)):
            for block in self.up_blocks[level]:
                x = block(x, condition)
            if level:
                x = skips.pop() + unfold(self.upsample[level - 1](x), 2)
        return F.layer_norm(x, x.shape[-1:]), condition
