"""A chunk's self-attention over the KV cache and over itself."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .positions import Projections, apply_blocks, attend, block_diagonal, rotate

Cached = Sequence[Sequence[Tensor]]
"""One layer's keys and values [B,tokens,heads,d] for each cached chunk, oldest first."""


class CameraBlocks(NamedTuple):
    """PRoPE's block-diagonal matrices, which all layers share: for every frame's keys, and for the chunk's frames."""

    keys: Tensor
    queries: Tensor
    outputs: Tensor

    @classmethod
    def of(cls, cameras: Projections, frames: int, width: int) -> Self:
        own = cameras.matrix[:, -frames:]
        return cls(block_diagonal(cameras.inverse, width), block_diagonal(own.mT, width), block_diagonal(own, width))


class ChunkAttention(NamedTuple):
    """Self-attention for one chunk. The keys are the KV cache's tokens followed by the chunk's own.

    Attributes:
        rotations: RoPE, [keys,1,d/2].
        cameras: PRoPE, or None.
        mask: The attention mask [B,1,queries,keys], or None for full attention.
    """

    rotations: Tensor
    cameras: CameraBlocks | None
    mask: Tensor | None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, cached: Cached) -> tuple[Tensor, Tensor | None]:
        """The outputs [B,tokens,D] of the attention with RoPE and of the one with PRoPE."""
        return self.attend(q, self.encode_window(k, v, cached))

    def encode_window(self, k: Tensor, v: Tensor, cached: Cached) -> list[Tensor]:
        keys = [chunk_keys for chunk_keys, _ in cached]
        values = [chunk_values for _, chunk_values in cached]
        return self.encode(torch.cat([*keys, k], dim=1), torch.cat([*values, v], dim=1))

    def encode(self, k: Tensor, v: Tensor) -> list[Tensor]:
        """Apply position encodings to the window's last keys and values: RoPE, and with cameras also PRoPE."""
        rope = [rotate(k, self.rotations[-k.shape[1] :]), v]
        if self.cameras is None:
            return rope
        tokens_per_frame = len(self.rotations) // self.cameras.keys.shape[1]
        frames = k.shape[1] // tokens_per_frame
        blocks = self.cameras.keys[:, -frames:]
        return [*rope, apply_blocks(k, blocks), apply_blocks(v, blocks)]

    def attend(self, q: Tensor, window: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        rope = attend(rotate(q, self.rotations[-q.shape[1] :]), window[0], window[1], self.mask).flatten(2)
        if self.cameras is None:
            return rope, None
        prope = attend(apply_blocks(q, self.cameras.queries), window[2], window[3], self.mask)
        return rope, apply_blocks(prope, self.cameras.outputs).flatten(2)


class StaticAttention:
    """One layer's `ChunkAttention` for repeated passes over the same chunk, without gradients.

    The first pass concatenates the window and encodes its positions. Later ones overwrite only the chunk's own tokens.
    """

    def __init__(self, attention: ChunkAttention) -> None:
        self.attention = attention
        self.window: list[Tensor] = []
        self.text: tuple[Tensor, Tensor] | None = None
        """The cached keys and values of the layer's cross-attention to the text."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, cached: Cached) -> tuple[Tensor, Tensor | None]:
        if self.window:
            for buffer, own in zip(self.window, self.attention.encode(k, v), strict=True):
                buffer[:, -own.shape[1] :] = own
        else:
            self.window = self.attention.encode_window(k, v, cached)
        return self.attention.attend(q, self.window)
