"""Wan's diffusion transformer (arXiv 2503.20314), run one chunk at a time as in WorldPlay (arXiv 2512.14614)."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.errors import UserError, require_at_least, require_choice
from ..core.networks import arguments
from ..core.precision import at_least_float32
from .actions import ACTION_LABELS
from .batch import Controls, Inputs, Memory
from .layers import Block, Window, embedder, modulate, sinusoid, zeroed
from .positions import Projections, rope_angles

EPS = 1e-6


class WorldTransformer(nn.Module):
    """Denoises one chunk of latent frames, given the keys and values of earlier clean chunks.

    The arguments that default to None are taken from the data when training starts.

    Args:
        num_layers: Transformer blocks.
        num_attention_heads: Heads in a block.
        attention_head_dim: A head's width, a multiple of 4.
        ffn_dim: Width of the feed-forward layers.
        patch_size: A token's height and width in latent pixels. A grid that it does not divide is padded.
        freq_dim: Width of the timestep's sinusoid.
        label_embedding: An action label enters through a lookup table, or as WorldPlay has it, through the sinusoid.
        in_channels: Channels of a latent.
        action_dim: Width of an action vector, or 0 for none.
        action_labels: Whether actions are labels.
        prope: Whether cameras enter the attention.
    """

    def __init__(
        self,
        num_layers: int = 2,
        num_attention_heads: int = 4,
        attention_head_dim: int = 16,
        ffn_dim: int = 128,
        patch_size: int = 2,
        freq_dim: int = 64,
        label_embedding: Literal["table", "sinusoid"] = "table",
        in_channels: int | None = None,
        action_dim: int | None = None,
        action_labels: bool | None = None,
        prope: bool | None = None,
    ) -> None:
        super().__init__()
        self.init_args = arguments(locals())
        sizes = ("num_layers", "num_attention_heads", "attention_head_dim", "ffn_dim", "patch_size", "in_channels")
        require_at_least(1, **{name: self.init_args[name] for name in sizes})
        require_choice("label_embedding", label_embedding, ("table", "sinusoid"))
        if attention_head_dim % 4 or freq_dim % 2 or freq_dim < 2:
            raise UserError("attention_head_dim must be a multiple of 4, and freq_dim a positive multiple of 2.")
        self.width = width = num_attention_heads * attention_head_dim
        self.head_dim, self.patch_size, self.freq_dim = attention_head_dim, patch_size, freq_dim
        self.condition_embedder = nn.ModuleDict(
            {"time_embedder": embedder(freq_dim, width, nn.SiLU()), "time_proj": nn.Linear(width, 6 * width)}
        )
        self.blocks: Any = nn.ModuleList(Block(width, num_attention_heads, ffn_dim, EPS) for _ in range(num_layers))
        self.scale_shift_table = nn.Parameter(torch.randn(1, 2, width) / width**0.5)
        self.inputs: Inputs | None = None
        if in_channels is not None and action_dim is not None and action_labels is not None and prope is not None:
            self.adapt(Inputs(in_channels, action_dim, action_labels, prope))

    def adapt(self, data: Inputs) -> Inputs:
        """Build the layers whose shape the data decides, the first time. Return the inputs that the network uses."""
        if self.inputs is not None:
            return self.inputs
        args, width, patch = self.init_args, self.width, self.patch_size
        found = {
            "in_channels": data.channels,
            "action_dim": data.action_dim,
            "action_labels": data.action_labels,
            "prope": data.cameras,
        }
        args.update({name: value for name, value in found.items() if args[name] is None})
        self.inputs = inputs = Inputs(*(args[name] for name in found))
        self.patch_embedding = nn.Conv3d(inputs.channels, width, (1, patch, patch), (1, patch, patch))
        self.proj_out = zeroed(nn.Linear(width, inputs.channels * patch**2))
        if inputs.action_labels and args["label_embedding"] == "table":
            self.condition_embedder["action_embedder"] = table = nn.Embedding(ACTION_LABELS, width)
            nn.init.zeros_(table.weight)
        elif inputs.action_labels or inputs.action_dim:
            features = inputs.action_dim or self.freq_dim
            self.condition_embedder["action_embedder"] = embedder(features, width, nn.SiLU(), silent=True)
        if inputs.cameras:
            for block in self.blocks:
                block.attn1.to_out_prope = nn.Sequential(zeroed(nn.Linear(width, width)))
        self.to(self.scale_shift_table.device, self.scale_shift_table.dtype)
        return inputs

    def forward(
        self,
        latents: Tensor,
        timestep: Tensor,
        controls: Controls,
        memory: Sequence[Memory] = (),
        remember: bool = False,
    ) -> Tensor | list[Tensor]:
        """Run one chunk.

        Args:
            latents: [B,T,C,H,W].
            timestep: Each frame's, 1000·σ, [B,T].
            controls: The chunk's.
            memory: Earlier chunks, oldest first.
            remember: Return each layer's keys and values, and stop at the last layer's, instead of a prediction.

        Returns:
            The prediction [B,T,C,H,W], or the `keys_values` of a `Memory`.
        """
        b, t, c, height, width = latents.shape
        p, dtype = self.patch_size, self.scale_shift_table.dtype
        rows, columns = -(-height // p), -(-width // p)
        latents = F.pad(latents.to(dtype), (0, columns * p - width, 0, rows * p - height))
        patches = latents.reshape(b, t, c, rows, p, columns, p).permute(0, 1, 3, 5, 2, 4, 6)
        patches = patches.reshape(b, t, rows * columns, -1)
        x = F.linear(patches, self.patch_embedding.weight.flatten(1), self.patch_embedding.bias).to(dtype)

        embedding = self._embed(timestep, controls.action)[:, :, None]
        condition = self.condition_embedder["time_proj"](F.silu(embedding)).unflatten(-1, (6, -1))
        window = self._window(x, (rows, columns), controls, memory)
        keys_values = []
        for layer, block in enumerate(self.blocks):
            last = remember and layer == len(self.blocks) - 1
            x, own = block(x, condition, [chunk.keys_values[layer] for chunk in memory], None if last else window)
            keys_values.append(own)
        if remember:
            return keys_values

        shift, scale = (at_least_float32(self.scale_shift_table) + embedding[..., None, :]).unbind(3)
        out = self.proj_out(modulate(x, shift, scale, EPS).to(dtype)).view(b, t, rows, columns, p, p, c)
        out = out.permute(0, 1, 6, 2, 4, 3, 5).reshape(latents.shape)
        return out[..., :height, :width].clone()

    def _embed(self, timestep: Tensor, action: Tensor | None) -> Tensor:
        """Each frame's timestep and action, [B,T,D]."""
        dtype = self.scale_shift_table.dtype
        timestep = timestep.to(torch.promote_types(dtype, torch.float32))
        embedding = self.condition_embedder["time_embedder"](sinusoid(timestep, self.freq_dim).to(dtype))
        if action is None or "action_embedder" not in self.condition_embedder:
            return embedding
        layer = self.condition_embedder["action_embedder"]
        if not isinstance(layer, nn.Embedding):
            action = (action if action.ndim == 3 else sinusoid(action.to(timestep.dtype), self.freq_dim)).to(dtype)
        return embedding + layer(action)

    def _window(self, x: Tensor, grid: tuple[int, int], controls: Controls, memory: Sequence[Memory]) -> Window:
        frames, per_frame = x.shape[1:3]
        past = sum(chunk.keys_values[0].shape[1] for chunk in memory) // per_frame
        angles = rope_angles((past + frames, *grid), self.head_dim, at_least_float32(x.new_empty(0)))
        cameras = mask = None
        if self.init_args["prope"] and controls.w2c is not None:
            every: list[Any] = [*(chunk.controls for chunk in memory), controls]
            w2c, intrinsic = torch.cat([c.w2c for c in every], 1), torch.cat([c.intrinsic for c in every], 1)
            cameras = Projections.of(w2c, intrinsic, centre=past)
        if controls.frame_mask is not None:
            # Padding comes last, so no real frame has any in its memory. Padding itself sees all, to stay finite.
            real = controls.frame_mask[:, :, None].expand(-1, -1, per_frame).flatten(1)
            mask = F.pad(real[:, None, :] | ~real[:, :, None], (past * per_frame, 0), value=True)[:, None]
        return Window(torch.complex(angles.cos(), angles.sin()), cameras, mask)
