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
    for before, start, after in zip([-tile, *starts], starts, [*starts[1:], starts[-1] + tile], strict=False):
        rising = (centres / max(before + tile - start, 0.5)).clamp(max=1)
        falling = (centres.flip(0) / max(start + tile - after, 0.5)).clamp(max=1)
        fades.append(rising * falling)
        total[start : start + tile] += fades[-1]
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
    given, made = strides
    size = [side // given for side in x.shape[-2:]]
    height = min(tile[0], size[0])
    width = min(tile[1], size[1])
    tops = tile_starts(size[0], height)
    lefts = tile_starts(size[1], width)
    if len(tops) == len(lefts) == 1:
        return network(x, stream)
    down, across = (
        _fades([start * made for start in starts], side * made, x.device)
        for starts, side in ((tops, height), (lefts, width))
    )
    whole: Tensor | None = None
    for top, rows in zip(tops, down, strict=True):
        for left, columns in zip(lefts, across, strict=True):
            part = x.narrow(3, top * given, height * given).narrow(4, left * given, width * given)
            part = network(part, stream.state((network, top, left), partial(Stream, stream.whole)))
            if whole is None:
                whole = torch.zeros(*part.shape[:3], size[0] * made, size[1] * made, device=x.device)
            window = whole.narrow(3, top * made, height * made).narrow(4, left * made, width * made)
            window.add_(part * rows[:, None] * columns)
    assert whole is not None
    return whole.to(part.dtype)
