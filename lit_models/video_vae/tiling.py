"""Running a network on overlapping tiles, so that its memory use does not grow with the frame size."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .stream import Stream


def tile_starts(length: int, tile: int) -> list[int]:
    """Tiles that overlap by a quarter. The last one is moved back to end at the edge, so all have one size."""
    if length <= tile:
        return [0]
    return [*range(0, length - tile, tile - tile // 4), length - tile]


def _fades(starts: list[int], tile: int, device: torch.device) -> list[Tensor]:
    """Each tile's weights [tile]: linear across its overlaps, and adding up to 1 at every position."""
    centres = torch.arange(tile, device=device) + 0.5
    fades = []
    total = torch.zeros(starts[-1] + tile, device=device)
    for index, start in enumerate(starts):
        overlap_before = 0
        if index > 0:
            overlap_before = starts[index - 1] + tile - start
        overlap_after = 0
        if index + 1 < len(starts):
            overlap_after = start + tile - starts[index + 1]
        rising = (centres / max(overlap_before, 0.5)).clamp(max=1)
        falling = (centres.flip(0) / max(overlap_after, 0.5)).clamp(max=1)
        fade = rising * falling
        fades.append(fade)
        total[start : start + tile] += fade
    return [fade / total[start : start + tile] for fade, start in zip(fades, starts, strict=True)]


def tiled(
    network: Callable[[Tensor, Stream], Tensor],
    x: Tensor,
    stream: Stream,
    tile: tuple[int, int],
    strides: tuple[int, int],
) -> Tensor:
    """Cross-fade the network's outputs for the tiles of x [B,C,T,H,W]. Each tile streams through time on its own.

    Args:
        network: An encoder or a decoder.
        x: The next piece of a clip.
        stream: The clip's streaming state.
        tile: A tile's height and width, in latent positions.
        strides: How many positions of x, and of the output, one latent position spans.
    """
    in_stride, out_stride = strides
    height = x.shape[-2] // in_stride
    width = x.shape[-1] // in_stride
    tile_height = min(tile[0], height)
    tile_width = min(tile[1], width)
    tops = tile_starts(height, tile_height)
    lefts = tile_starts(width, tile_width)
    if len(tops) == 1 and len(lefts) == 1:
        return network(x, stream)

    def window(tensor: Tensor, top: int, left: int, stride: int) -> Tensor:
        rows = tensor.narrow(3, top * stride, tile_height * stride)
        return rows.narrow(4, left * stride, tile_width * stride)

    row_fades = _fades([top * out_stride for top in tops], tile_height * out_stride, x.device)
    column_fades = _fades([left * out_stride for left in lefts], tile_width * out_stride, x.device)
    whole: Tensor | None = None
    for top, row_fade in zip(tops, row_fades, strict=True):
        for left, column_fade in zip(lefts, column_fades, strict=True):
            tile_stream = stream.state((network, top, left), partial(Stream, stream.whole))
            part = network(window(x, top, left, in_stride), tile_stream)
            if whole is None:
                whole = torch.zeros(*part.shape[:3], height * out_stride, width * out_stride, device=x.device)
            window(whole, top, left, out_stride).add_(part * row_fade[:, None] * column_fade)
    assert whole is not None
    return whole.to(part.dtype)
