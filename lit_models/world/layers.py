"""The transformer's layers. Parameters are named as in diffusers' `WanTransformer3DModel`."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.precision import at_least_float32, autocast
from .layerwise import ClipAttention
from .positions import Projections, attend, rotate, transform


class ChunkAttention(NamedTuple):
    """A chunk's attention to its keys: the memory's tokens, then its own.

    Attributes:
        rotations: RoPE, [keys,1,d/2].
        cameras: PRoPE's matrices for every frame, or None.
        mask: Who attends to whom, [B,1,queries,keys], or None for all.
    """

    rotations: Tensor
    cameras: Projections | None
    mask: Tensor | None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor | None]:
        """What the attentions with RoPE and with PRoPE read, [B,tokens,D]."""
        read = attend(rotate(q, self.rotations[-q.shape[1] :]), rotate(k, self.rotations), v, self.mask).flatten(2)
        if self.cameras is None:
            return read, None
        inverse = self.cameras.inverse
        own = self.cameras.matrix[:, -(q.shape[1] * inverse.shape[1] // k.shape[1]) :]
        seen = attend(transform(q, own.mT), transform(k, inverse), transform(v, inverse), self.mask)
        return read, transform(seen, own).flatten(2)


class Window(NamedTuple):
    """What all layers share about one pass.

    Attributes:
        attention: How the tokens attend to one another.
        steered: [B,1,1], 0 where the cameras are dropped, or None.
        text: The embedded text [B,L,D], or None.
        text_bias: What is added to the logits of its tokens, [B,1,1,L].
    """

    attention: ChunkAttention | ClipAttention
    steered: Tensor | None
    text: Tensor | None
    text_bias: Tensor | None


def sinusoid(values: Tensor, width: int) -> Tensor:
    """[...] to [...,width]: cosines, then sines."""
    half = width // 2
    steps = torch.arange(half, device=values.device, dtype=values.dtype)
    angles = values[..., None] * torch.exp(steps * (-math.log(10_000) / half))
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def zeroed(layer: nn.Linear) -> nn.Linear:
    """An output layer that adds nothing at first, so that a new branch leaves a pretrained network as it was."""
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def embedder(inputs: int, width: int, activation: nn.Module, silent: bool = False) -> nn.Sequential:
    last = nn.Linear(width, width)
    layers = {"linear_1": nn.Linear(inputs, width), "act": activation, "linear_2": zeroed(last) if silent else last}
    return nn.Sequential(OrderedDict(layers))


def modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=eps), 1 + scale)


class RMSNorm(nn.RMSNorm):
    """In float32 at least, also where FSDP2 has gathered its weight in bf16."""

    def forward(self, x: Tensor) -> Tensor:
        weight = at_least_float32(self.weight)
        return F.rms_norm(x.to(weight.dtype), self.normalized_shape, weight, self.eps).to(x.dtype)


class LayerNorm(nn.LayerNorm):
    """In its input's type, likewise."""

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


class Attention(nn.Module):
    """The projections of Wan's attention. Queries and keys are normalised over all heads together."""

    def __init__(self, width: int, heads: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.norm_q, self.norm_k = RMSNorm(width, eps), RMSNorm(width, eps)
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def queries(self, x: Tensor) -> Tensor:
        return self.norm_q(self.to_q(x)).unflatten(-1, (self.heads, -1))

    def keys_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[B,tokens,D] to two of [B,tokens,heads,d]."""
        k, v = self.to_k(x), self.to_v(x)
        k = self.norm_k(k)
        heads = self.heads, -1
        return k.unflatten(-1, heads).clone(), v.unflatten(-1, heads).clone()  # FSDP2 wants no views.


class SelfAttention(Attention):
    """With cameras there are two attentions, one with RoPE and one with PRoPE, and each has its output layer."""

    def __init__(self, width: int, heads: int, eps: float) -> None:
        super().__init__(width, heads, eps)
        self.to_out_prope: nn.Sequential | None = None

    def output(self, read: Tensor, seen: Tensor | None, steered: Tensor | None) -> Tensor:
        if seen is None or self.to_out_prope is None:
            return self.to_out(read)
        seen = self.to_out_prope(seen)
        return self.to_out(read) + (seen if steered is None else seen * steered)


class TextAttention(Attention):
    def forward(self, x: Tensor, text: Tensor, bias: Tensor) -> Tensor:
        q = self.queries(x.flatten(1, 2))
        k, v = self.keys_values(text)
        return self.to_out(attend(q, k, v, bias.to(q.dtype)).reshape(x.shape))


class Block(nn.Module):
    """Self-attention and a feed-forward layer, modulated by each frame's condition, with attention to text between."""

    compiled_methods = ("before_attention", "after_attention")

    def __init__(self, width: int, heads: int, ffn_dim: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.scale_shift_table = nn.Parameter(torch.randn(1, 6, width) / width**0.5)
        self.attn1 = SelfAttention(width, heads, eps)
        self.norm2: LayerNorm | None = None
        self.attn2: TextAttention | None = None
        expand = nn.Sequential(OrderedDict(proj=nn.Linear(width, ffn_dim)))
        self.ffn = nn.Sequential(OrderedDict(net=nn.Sequential(expand, nn.GELU("tanh"), nn.Linear(ffn_dim, width))))

    def forward(
        self, x: Tensor, condition: Tensor, memory: Sequence[Sequence[Tensor]], window: Window | None
    ) -> tuple[Tensor | None, tuple[Tensor, ...]]:
        """Return the new tokens and a chunk's keys and values; without a `window`, only the latter.

        `x` is [B,T,n,D], and `condition` [B,T,1,6,D].
        """
        weights = self.attn1.to_q.weight.dtype  # They may have been gathered or loaded in 16 bits.
        with autocast(x.device, None if weights == x.dtype else weights):
            return self._run(x, condition, memory, window)

    def _run(
        self, x: Tensor, condition: Tensor, memory: Sequence[Sequence[Tensor]], window: Window | None
    ) -> tuple[Tensor | None, tuple[Tensor, ...]]:
        shift, scale, *later = (at_least_float32(self.scale_shift_table) + condition).unbind(3)
        q, keys_values = self.before_attention(x, shift, scale, window is not None)
        if window is None:
            return None, keys_values
        attention, rest = window.attention, (window.steered, window.text, window.text_bias)
        if isinstance(attention, ClipAttention):
            x, *later = (values[:, attention.queries] for values in (x, *later))
            return self.after_attention(x, later, attention(q, *keys_values), *rest), ()
        k, v = (torch.cat(chunks, dim=1) for chunks in zip(*memory, keys_values, strict=True))
        return self.after_attention(x, later, attention(q, k, v), *rest), keys_values

    def before_attention(
        self, x: Tensor, shift: Tensor, scale: Tensor, queries: bool
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        hidden = modulate(x, shift, scale, self.eps).to(x.dtype).flatten(1, 2)
        return self.attn1.queries(hidden) if queries else None, self.attn1.keys_values(hidden)

    def after_attention(
        self,
        x: Tensor,
        modulation: Sequence[Tensor],
        read: tuple[Tensor, Tensor | None],
        steered: Tensor | None,
        text: Tensor | None,
        text_bias: Tensor | None,
    ) -> Tensor:
        gate, shift, scale, ffn_gate = modulation
        x = torch.addcmul(x, self.attn1.output(*read, steered).view_as(x), gate).to(x.dtype)
        if self.attn2 is not None and self.norm2 is not None:
            x = x + self.attn2(self.norm2(x), text, text_bias)
        return torch.addcmul(x, self.ffn(modulate(x, shift, scale, self.eps).to(x.dtype)), ffn_gate).to(x.dtype)
