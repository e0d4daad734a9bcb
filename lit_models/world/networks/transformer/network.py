"""Wan's diffusion transformer (arXiv 2503.20314), run one chunk at a time as in WorldPlay (arXiv 2512.14614)."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....core.errors import UserError, require_at_least, require_choice
from ....core.networks import init_arguments
from ....core.precision import at_least_float32, no_autocast
from ...batch import Controls, InputSpec, KVCache
from ...geometry.cameras import ACTION_LABELS
from ..embeddings import sinusoid, zero_init
from ..interface import ClipLayout
from ..kv_cached import KVCachedNetwork, ReusedKVCache
from .attention import CameraBlocks, ChunkAttention, StaticAttention
from .layers import Block, BlockInputs, LayerNorm, TextAttention, embedder, modulate
from .layerwise import ClipAttention
from .positions import Projections, rope_angles, token_mask, without_padding

EPS = 1e-6
MAX_STATIC_BYTES = 4 * 2**30
"""The size limit of a position-encoded copy of the KV cache. A larger cache is encoded again in each layer and step."""


class _Scratch(NamedTuple):
    """The blocks' inputs for one chunk's denoising steps, and the controls and the setting that they are valid for."""

    controls: Controls
    setting: tuple[Any, ...]
    inputs: list[BlockInputs]


class WorldTransformer(KVCachedNetwork):
    """A diffusion transformer that denoises one chunk of latent frames, given the KV cache of earlier clean chunks.

    The arguments that default to None are taken from the data when training starts.

    Args:
        num_layers: Transformer blocks.
        num_attention_heads: Heads in a block.
        attention_head_dim: The width of each head, a multiple of 4.
        ffn_dim: Width of the feed-forward layers.
        patch_size: A token's height and width in latent pixels. Latents are padded to a multiple of this.
        freq_dim: Width of the timestep's sinusoidal embedding.
        label_embedding: Whether action labels are embedded with a lookup table, or sinusoidally as in WorldPlay.
        text_tokens: If given, text is padded with zeros to this many tokens, and the padding is attended to. Wan's
            weights need 512. Otherwise padding is masked.
        in_channels: Channels of a latent.
        action_dim: Width of an action vector, or 0 for none.
        action_labels: Whether actions are discrete labels instead of vectors.
        prope: Whether attention is conditioned on camera poses, through PRoPE.
        text_dim: Width of a text embedding, or 0 for no text.
    """

    builds_on_meta = True
    gathers_in_bf16 = True
    """Under FSDP2 and bf16-mixed, the blocks are all-gathered in bf16. The residual stream stays in float32."""

    def __init__(
        self,
        num_layers: int = 2,
        num_attention_heads: int = 4,
        attention_head_dim: int = 16,
        ffn_dim: int = 128,
        patch_size: int = 2,
        freq_dim: int = 64,
        label_embedding: Literal["table", "sinusoid"] = "table",
        text_tokens: int | None = None,
        in_channels: int | None = None,
        action_dim: int | None = None,
        action_labels: bool | None = None,
        prope: bool | None = None,
        text_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.init_args = init_arguments(locals())
        sizes = ("num_layers", "num_attention_heads", "attention_head_dim", "ffn_dim", "patch_size", "in_channels")
        require_at_least(1, **{name: self.init_args[name] for name in sizes})
        require_choice("label_embedding", label_embedding, ("table", "sinusoid"))
        if attention_head_dim % 4 or freq_dim % 2 or freq_dim < 2:
            raise UserError("attention_head_dim must be a multiple of 4, and freq_dim a positive multiple of 2.")
        width = num_attention_heads * attention_head_dim
        self.width = width
        self.head_dim = attention_head_dim
        self.patch_size = patch_size
        self.freq_dim = freq_dim
        self.condition_embedder = nn.ModuleDict(
            {"time_embedder": embedder(freq_dim, width, nn.SiLU()), "time_proj": nn.Linear(width, 6 * width)}
        )
        self.blocks: Any = nn.ModuleList(Block(width, num_attention_heads, ffn_dim, EPS) for _ in range(num_layers))
        self.scale_shift_table = nn.Parameter(torch.randn(1, 2, width) / width**0.5)
        self.text_tokens = text_tokens
        self._built: set[str] = set()
        self._build()

    def adapt(self, data: InputSpec) -> InputSpec:
        """Take the arguments that are still None from the data. Return the inputs that the network uses."""
        found = {
            "in_channels": data.channels,
            "action_dim": data.action_dim,
            "action_labels": data.action_labels,
            "prope": data.cameras,
            "text_dim": data.text_dim,
        }
        self.init_args.update({name: value for name, value in found.items() if self.init_args[name] is None})
        self._build()
        table = self.scale_shift_table
        if table.is_meta:
            self.to(dtype=table.dtype)
        else:
            self.to(table)
        args = self.init_args
        return InputSpec(
            args["in_channels"], args["action_dim"], args["action_labels"], args["prope"], args["text_dim"]
        )

    def state_numel(self, frames: int, height: int, width: int) -> int:
        tokens = frames * math.ceil(height / self.patch_size) * math.ceil(width / self.patch_size)
        return 2 * len(self.blocks) * tokens * self.width

    @property
    def knows_empty_prompt(self) -> bool:
        """Only Wan's weights need `text_tokens`, and they do."""
        return bool(self.text_tokens)

    def _build(self) -> None:
        """Build each data-dependent layer as soon as its size is known."""
        args = self.init_args
        width = self.width
        patch = self.patch_size
        new = {name for name, value in args.items() if value and name not in self._built}
        self._built |= new
        if "in_channels" in new:
            self.patch_embedding = nn.Conv3d(args["in_channels"], width, (1, patch, patch), (1, patch, patch))
            self.proj_out = zero_init(nn.Linear(width, args["in_channels"] * patch**2))
        if "action_labels" in new and args["label_embedding"] == "table":
            table = nn.Embedding(ACTION_LABELS, width)
            nn.init.zeros_(table.weight)
            self.condition_embedder["action_embedder"] = table
        elif new & {"action_labels", "action_dim"}:
            features = args["action_dim"] or self.freq_dim
            self.condition_embedder["action_embedder"] = embedder(features, width, nn.SiLU(), zero_output=True)
        if "text_dim" in new:
            self.condition_embedder["text_embedder"] = embedder(args["text_dim"], width, nn.GELU("tanh"))
        if "text_embedder" in self.condition_embedder:  # Keep the parameter order independent of the build order.
            self.condition_embedder["text_embedder"] = self.condition_embedder.pop("text_embedder")
        for block in self.blocks:
            if "prope" in new:
                block.attn1.to_out_prope = nn.Sequential(zero_init(nn.Linear(width, width)))
            if "text_dim" in new:
                block.norm2 = LayerNorm(width, EPS)
                block.attn2 = TextAttention(width, block.attn1.heads, EPS)

    def forward(
        self,
        latents: Tensor,
        timestep: Tensor,
        controls: Controls,
        memory: Sequence[KVCache] = (),
        remember: bool = False,
        chunks: Sequence[int] = (),
        layout: ClipLayout | None = None,
    ) -> Tensor | list[Tensor]:
        """Run one chunk, or with a `layout` a whole clip.

        Args:
            latents: [B,T,C,H,W].
            timestep: Each frame's timestep 1000·σ, [B,T].
            controls: The chunk's controls.
            memory: The KV cache of each earlier chunk, oldest first.
            remember: Instead of a prediction, return each layer's keys and values for the KV cache.
            chunks: If the frames are several chunks, their sizes. Each then sees only itself and those before.
            layout: If given, the frames are a clip's clean and noisy copies in this layout, and `controls` cover the
                whole clip. Only the noisy frames are returned.

        Returns:
            The prediction [B,T,C,H,W], or the `keys_values` of a `KVCache`.
        """
        height, width = latents.shape[3:]
        grid = math.ceil(height / self.patch_size), math.ceil(width / self.patch_size)
        x = self._to_tokens(latents, grid)

        action = controls.action
        if layout is not None and action is not None:
            action = layout.both(action)
        with no_autocast(x.device):  # As in Wan: bf16 cannot tell neighbouring timesteps apart.
            embedding = self._embed(timestep, action, controls.steered)[:, :, None]
            condition = self.condition_embedder["time_proj"](F.silu(embedding)).unflatten(-1, (6, -1))

        if layout is not None:
            x = self._run_clip(x, condition, grid, controls, layout)
            embedding = embedding[:, layout.clean.stop :]
        else:
            inputs: list[BlockInputs | None] = [*self._block_inputs(x, grid, controls, memory, chunks)]
            if remember:  # Of the last block, only the keys and values are needed.
                inputs[-1] = None
            x, keys_values = self._run_chunk(x, condition, memory, inputs)
            if remember:
                return keys_values
        return self._to_latents(x, embedding, grid)[..., :height, :width].clone()

    def _to_tokens(self, latents: Tensor, grid: tuple[int, int]) -> Tensor:
        """Embed each patch, giving [B,T,n,D]."""
        b, t, c, height, width = latents.shape
        rows, columns = grid
        p = self.patch_size
        dtype = self.scale_shift_table.dtype
        latents = F.pad(latents.to(dtype), (0, columns * p - width, 0, rows * p - height))
        patches = latents.reshape(b, t, c, rows, p, columns, p).permute(0, 1, 3, 5, 2, 4, 6)
        patches = patches.reshape(b, t, rows * columns, -1)
        return F.linear(patches, self.patch_embedding.weight.flatten(1), self.patch_embedding.bias).to(dtype)

    def _to_latents(self, x: Tensor, embedding: Tensor, grid: tuple[int, int]) -> Tensor:
        b, t = x.shape[:2]
        rows, columns = grid
        p = self.patch_size
        shift, scale = (at_least_float32(self.scale_shift_table) + embedding[..., None, :]).unbind(3)
        x = modulate(x, shift, scale, EPS).to(self.scale_shift_table.dtype)
        patches = self.proj_out(x).view(b, t, rows, columns, p, p, -1)
        return patches.permute(0, 1, 6, 2, 4, 3, 5).reshape(b, t, -1, rows * p, columns * p)

    def _run_chunk(
        self, x: Tensor, condition: Tensor, memory: Sequence[KVCache], inputs: Sequence[BlockInputs | None]
    ) -> tuple[Tensor, list[Tensor]]:
        keys_values: list[Tensor] = []
        for layer, block in enumerate(self.blocks):
            cached = [chunk.keys_values[2 * layer : 2 * layer + 2] for chunk in memory]
            x, own = block(x, condition, cached, inputs[layer])
            keys_values += own
        return x, keys_values

    def _run_clip(
        self, x: Tensor, condition: Tensor, grid: tuple[int, int], controls: Controls, layout: ClipLayout
    ) -> Tensor:
        frames = layout.chunks[-1].stop
        rotations = self._rotations(x, frames, grid).unflatten(0, (frames, -1))
        attention = ClipAttention.of(layout, rotations, controls, bool(self.init_args["prope"]))
        shared = self._shared_inputs(controls)
        for block in self.blocks:
            is_last = block is self.blocks[-1]
            x, _ = block(x, condition, (), BlockInputs(attention._replace(noisy_only=is_last), *shared))
        return x

    def _embed(self, timestep: Tensor, action: Tensor | None, steered: Tensor | None) -> Tensor:
        """Embed each frame's timestep and action, [B,T,D]."""
        dtype = self.scale_shift_table.dtype
        timestep = timestep.to(torch.promote_types(dtype, torch.float32))
        embedding = self.condition_embedder["time_embedder"](sinusoid(timestep, self.freq_dim).to(dtype))
        if action is None or "action_embedder" not in self.condition_embedder:
            return embedding
        layer = self.condition_embedder["action_embedder"]
        if not isinstance(layer, nn.Embedding):
            if action.ndim == 2:
                action = sinusoid(action.to(timestep.dtype), self.freq_dim)
            action = action.to(dtype)
        steering = layer(action)
        if steered is not None:
            steering = steering * steered[:, None, None]
        return embedding + steering

    def _rotations(self, x: Tensor, frames: int, grid: tuple[int, int]) -> Tensor:
        angles = rope_angles((frames, *grid), self.head_dim, at_least_float32(x.new_empty(0)))
        return torch.complex(angles.cos(), angles.sin())

    def _shared_inputs(self, controls: Controls) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        text, text_bias = self._text(controls)
        if controls.steered is None:
            return None, text, text_bias
        return controls.steered[:, None, None], text, text_bias

    def _block_inputs(
        self, x: Tensor, grid: tuple[int, int], controls: Controls, memory: Sequence[KVCache], chunks: Sequence[int]
    ) -> list[BlockInputs]:
        """Return each block's inputs. In sampling they are built once per chunk, and keep the encoded KV cache."""
        if not isinstance(memory, ReusedKVCache) or torch.is_grad_enabled() or chunks:
            attention = self._attention(x, grid, controls, memory, chunks)
            return [BlockInputs(attention, *self._shared_inputs(controls))] * len(self.blocks)

        autocasts = x.is_meta or torch.is_autocast_enabled(x.device.type)
        setting = id(self), x.shape, torch.is_inference_mode_enabled(), autocasts
        scratch = memory.scratch
        if scratch is not None and scratch.controls is controls and scratch.setting == setting:
            return scratch.inputs
        attention = self._attention(x, grid, controls, memory, chunks)
        shared = self._shared_inputs(controls)
        copies = 2 if attention.cameras else 1
        cache_bytes = sum(tensor.nbytes for chunk in memory for tensor in chunk.keys_values)
        if copies * cache_bytes > MAX_STATIC_BYTES:
            return [BlockInputs(attention, *shared)] * len(self.blocks)
        inputs = [BlockInputs(StaticAttention(attention), *shared) for _ in self.blocks]
        memory.scratch = _Scratch(controls, setting, inputs)
        return inputs

    def _attention(
        self, x: Tensor, grid: tuple[int, int], controls: Controls, memory: Sequence[KVCache], chunks: Sequence[int]
    ) -> ChunkAttention:
        frames, per_frame = x.shape[1:3]
        cached = sum(chunk.keys_values[0].shape[1] for chunk in memory) // per_frame
        cameras = None
        mask = without_padding(controls.frame_mask)
        if self.init_args["prope"] and controls.w2c is not None:
            every: list[Any] = [*(chunk.controls for chunk in memory), controls]
            w2c = torch.cat([c.w2c for c in every], 1)
            intrinsic = torch.cat([c.intrinsic for c in every], 1)
            cameras = CameraBlocks.of(Projections.of(w2c, intrinsic, centre=cached), frames, self.width)
        if len(chunks) > 1:
            numbers = torch.cat([torch.full((size,), n, device=x.device) for n, size in enumerate(chunks)])
            block_causal = (numbers[:, None] >= numbers)[None]
            mask = block_causal if mask is None else block_causal & mask
        return ChunkAttention(self._rotations(x, cached + frames, grid), cameras, token_mask(mask, cached, per_frame))

    def _text(self, controls: Controls) -> tuple[Tensor | None, Tensor | None]:
        """The embedded text with one token of zeros after it, and the bias on each token's logit.

        Wan attends to hundreds of identical padding tokens. One such token, with the logarithm of their number added to
        its logit, gives the same result.
        """
        if "text_embedder" not in self.condition_embedder:
            return None, None
        if controls.text is None or controls.text_mask is None:
            raise UserError("This network reads text. Give `text` and `text_mask` in its controls.")
        real = controls.text_mask
        text = F.pad(torch.where(real[..., None], controls.text, 0), (0, 0, 0, 1)).to(self.scale_shift_table.dtype)
        counts = at_least_float32(real.to(text.dtype))
        if self.text_tokens:
            padding = self.text_tokens - counts.sum(1, keepdim=True)
        else:
            padding = torch.ones_like(counts[:, :1])
        bias = torch.cat([counts, padding.clamp_min(0)], dim=1).log()[:, None, None]
        return self.condition_embedder["text_embedder"](text), bias
