"""The transformer's layers. Parameters are named as in diffusers' `WanTransformer3DModel`."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....core.precision import at_least_float32, autocast
from ..embeddings import zero_init
from .attention import Cached, ChunkAttention, StaticAttention
from .layerwise import ClipAttention
from .positions import attend


class BlockInputs(NamedTuple):
    """What a block takes beside its tokens.

    Attributes:
        attention: How the tokens attend to one another.
        steered: [B,1,1], 0 for samples whose camera conditioning is dropped, or None.
        text: The embedded text [B,L,D], or None.
        text_bias: The attention bias of the text tokens, [B,1,1,L].
    """

    attention: ChunkAttention | StaticAttention | ClipAttention
    steered: Tensor | None
    text: Any
    text_bias: Tensor | None


def embedder(inputs: int, width: int, activation: nn.Module, zero_output: bool = False) -> nn.Sequential:
    last = nn.Linear(width, width)
    first = nn.Linear(inputs, width)
    if zero_output:
        zero_init(last)
    return nn.Sequential(OrderedDict(linear_1=first, act=activation, linear_2=last))


def modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=eps), 1 + scale)


class RMSNorm(nn.RMSNorm):
    """An RMSNorm that computes in at least float32, even when FSDP2 has all-gathered its weight in bf16."""

    def forward(self, x: Tensor) -> Tensor:
        weight = at_least_float32(self.weight)
        return F.rms_norm(x.to(weight.dtype), self.normalized_shape, weight, self.eps).to(x.dtype)


class LayerNorm(nn.LayerNorm):
    """A LayerNorm that computes in its input's dtype, even when FSDP2 has all-gathered its weight in bf16."""

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


class Attention(nn.Module):
    """The projections of Wan's attention. Queries and keys are normalised over all heads together."""

    def __init__(self, width: int, heads: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.to_q = nn.Linear(width, width)
        self.to_k = nn.Linear(width, width)
        self.to_v = nn.Linear(width, width)
        self.norm_q = RMSNorm(width, eps)
        self.norm_k = RMSNorm(width, eps)
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def queries(self, x: Tensor) -> Tensor:
        return self.norm_q(self.to_q(x)).unflatten(-1, (self.heads, -1))

    def keys_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Project [B,tokens,D] to keys and values, each [B,tokens,heads,d]."""
        k = self.to_k(x)
        v = self.to_v(x)
        k = self.norm_k(k)
        heads = self.heads, -1
        # Clone, because FSDP2's hooks need outputs that are not views.
        return k.unflatten(-1, heads).clone(), v.unflatten(-1, heads).clone()


class SelfAttention(Attention):
    """With cameras there are two attentions, one with RoPE and one with PRoPE, and each has its output layer."""

    def __init__(self, width: int, heads: int, eps: float) -> None:
        super().__init__(width, heads, eps)
        self.to_out_prope: nn.Sequential | None = None

    def output(self, rope: Tensor, prope: Tensor | None, steered: Tensor | None) -> Tensor:
        if prope is None or self.to_out_prope is None:
            return self.to_out(rope)
        prope = self.to_out_prope(prope)
        if steered is not None:
            prope = prope * steered
        return self.to_out(rope) + prope


class TextAttention(Attention):
    def forward(self, x: Tensor, text: Tensor | tuple[Tensor, Tensor], bias: Tensor) -> Tensor:
        """`text` is the embedded text, or its keys and values."""
        q = self.queries(x.flatten(1, 2))
        if isinstance(text, Tensor):
            text = self.keys_values(text)
        k, v = text
        return self.to_out(attend(q, k, v, bias.to(q.dtype)).reshape(x.shape))


class Block(nn.Module):
    """Self-attention, cross-attention to the text and a feed-forward layer, modulated by each frame's condition."""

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
        self, x: Tensor, condition: Tensor, cached: Cached, inputs: BlockInputs | None
    ) -> tuple[Tensor | None, tuple[Tensor, ...]]:
        """Return the new tokens and a chunk's keys and values; without `inputs`, only the latter.

        `x` is [B,T,n,D], and `condition` [B,T,1,6,D].
        """
        weights = self.attn1.to_q.weight.dtype  # The weights may be in 16 bits after an all-gather or loading.
        if weights == x.dtype:
            return self._run(x, condition, cached, inputs)
        with autocast(x.device, weights):
            return self._run(x, condition, cached, inputs)

    def _run(
        self, x: Tensor, condition: Tensor, cached: Cached, inputs: BlockInputs | None
    ) -> tuple[Tensor | None, tuple[Tensor, ...]]:
        shift, scale, *later = (at_least_float32(self.scale_shift_table) + condition).unbind(3)
        q, keys_values = self.before_attention(x, shift, scale, inputs is not None)
        if inputs is None:
            return None, keys_values
        attention = inputs.attention
        text = inputs.text
        if isinstance(attention, ClipAttention):
            x = x[:, attention.queries]
            later = [values[:, attention.queries] for values in later]
            attended = attention(q, *keys_values)
            return self.after_attention(x, later, attended, inputs.steered, text, inputs.text_bias), ()
        if isinstance(attention, StaticAttention) and self.attn2 is not None:
            if attention.text is None:
                attention.text = self.attn2.keys_values(text)
            text = attention.text
        attended = attention(q, *keys_values, cached)
        return self.after_attention(x, later, attended, inputs.steered, text, inputs.text_bias), keys_values

    def before_attention(
        self, x: Tensor, shift: Tensor, scale: Tensor, queries: bool
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        hidden = modulate(x, shift, scale, self.eps).to(x.dtype).flatten(1, 2)
        q = None
        if queries:
            q = self.attn1.queries(hidden)
        return q, self.attn1.keys_values(hidden)

    def after_attention(
        self,
        x: Tensor,
        modulation: Sequence[Tensor],
        attended: tuple[Tensor, Tensor | None],
        steered: Tensor | None,
        text: Tensor | tuple[Tensor, Tensor] | None,
        text_bias: Tensor | None,
    ) -> Tensor:
        gate, shift, scale, ffn_gate = modulation
        x = torch.addcmul(x, self.attn1.output(*attended, steered).view_as(x), gate).to(x.dtype)
        if self.attn2 is not None and self.norm2 is not None:
            x = x + self.attn2(self.norm2(x), text, text_bias)
        hidden = modulate(x, shift, scale, self.eps).to(x.dtype)
        return torch.addcmul(x, self.ffn(hidden), ffn_gate).to(x.dtype)
