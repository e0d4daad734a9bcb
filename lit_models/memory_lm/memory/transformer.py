"""A small transformer with memory in every layer, for training from scratch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.errors import UserError, require_at_least
from ...core.networks import init_arguments
from .layer import MemoryLayer, RetrievalState
from .network import MemoryNetwork


def _rotate(x: Tensor, first: int) -> Tensor:
    """Rotary positions (Su et al., 2021, arXiv 2104.09864) on [B,heads,T,d]. They never enter a memory's keys."""
    half = x.shape[-1] // 2
    places = torch.arange(first, first + x.shape[2], device=x.device)
    angles = places[:, None] * 10_000 ** (-torch.arange(half, device=x.device) / half)
    a, b = x.float().chunk(2, dim=-1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], dim=-1).to(x.dtype)


class MemoryBlock(nn.Module):
    """A pre-norm transformer block: attention, and then an MLP with its memory."""

    compiled_methods = ("transform",)

    def __init__(self, heads: int, dropout: float, memory: MemoryLayer, width: int) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = nn.Dropout(dropout)
        self.memory = memory
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.to_qkv = nn.Linear(width, 3 * width, bias=False)
        self.to_out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(
        self, x: Tensor, state: RetrievalState | None, cache: dict[Any, Any] | None
    ) -> tuple[Tensor, Tensor | None]:
        x, inputs, outputs = self.transform(x, cache)
        weights = None
        if state is not None:
            outputs, weights = self.memory(inputs, outputs, state)
        return x + self.dropout(outputs), weights

    def transform(self, x: Tensor, cache: dict[Any, Any] | None) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens after attention, and the MLP's inputs and outputs."""
        x = x + self.dropout(self._attend(self.attention_norm(x), cache))
        inputs = self.mlp_norm(x)
        return x, inputs, self.mlp(inputs)

    def _attend(self, x: Tensor, cache: dict[Any, Any] | None) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        past = None
        if cache is not None:
            past = cache.get(self)
        if past is None:
            q = _rotate(q, 0)
            k = _rotate(k, 0)
            mask = None
        else:
            past_k, past_v = past
            first = past_k.shape[2]
            q = _rotate(q, first)
            k = torch.cat([past_k, _rotate(k, first)], dim=2)
            v = torch.cat([past_v, v], dim=2)
            mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=x.device).tril(first)
        if cache is not None:
            cache[self] = k, v
        attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return self.to_out(attended.transpose(1, 2).flatten(2))


class MemoryTransformer(MemoryNetwork):
    """A decoder-only transformer with memory in every layer and tied embeddings. The default vocabulary is bytes.

    Args:
        vocab_size: The number of token ids.
        hidden_size: The width of the hidden states.
        num_layers: Layers, each with its own memories.
        num_heads: Attention heads.
        short_term_memory_size: Recent entries that each layer keeps for each row.
        long_term_memory_slots: Entries in each layer's bank.
        window: The length of the attention window, in tokens.
        dropout: The dropout rate on the outputs of attention and of the MLP.
    """

    def __init__(
        self,
        vocab_size: int = 256,
        hidden_size: int = 64,
        num_layers: int = 2,
        num_heads: int = 4,
        short_term_memory_size: int = 64,
        long_term_memory_slots: int = 1024,
        window: int = 64,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.init_args = init_arguments(locals())
        require_at_least(1, **{name: value for name, value in self.init_args.items() if name != "dropout"})
        require_at_least(4, window=window)
        if hidden_size % (2 * num_heads):
            raise UserError(f"hidden_size is {hidden_size}; it must be a multiple of twice num_heads ({num_heads}).")
        self.vocab_size = vocab_size
        self.window = window
        self.embedding = nn.Embedding(vocab_size, hidden_size)
        self.norm = nn.LayerNorm(hidden_size)
        self.blocks = nn.ModuleList()
        for depth in range(num_layers):
            memory = MemoryLayer(depth, hidden_size, short_term_memory_size, long_term_memory_slots, projections=True)
            self.blocks.append(MemoryBlock(num_heads, dropout, memory, hidden_size))
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                std = 0.02
                if name.endswith(("to_out", "mlp.2")):  # GPT-2's scaling of the layers that add to the residual.
                    std /= (2 * num_layers) ** 0.5
                nn.init.normal_(layer.weight, std=std)
                if isinstance(layer, nn.Linear) and layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    @property
    def layers(self) -> list[Any]:  # type: ignore[override]
        return [block.memory for block in self.blocks]

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens)

    def run(self, input_ids: Tensor, state: RetrievalState | None, cache: dict[Any, Any] | None) -> Tensor:
        x = self.embedding(input_ids)
        for block in self.blocks:
            x, _ = block(x, state, cache)
        return F.linear(self.norm(x), self.embedding.weight)
