"""The exact nearest keys in a bank, without the cost of sorting or of differentiating every score."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 8
MASKED_SIMILARITY = -4.0
"""Added to the cosine of a key that may not be read, which puts it below every other."""


def largest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A faster `topk` along the last dimension. It searches only the groups of scores with the largest maxima."""
    groups = scores.shape[-1] // GROUP
    if scores.shape[-1] % GROUP or groups < 4 * count:
        values, places = scores.topk(min(count, scores.shape[-1]))
        return values, places
    grid = scores.unflatten(-1, (GROUP, groups))
    chosen = grid.amax(dim=-2).topk(count, sorted=False).indices
    chosen_in_grid = chosen[..., None, :].expand(*grid.shape[:-1], -1)
    candidates = grid.gather(-1, chosen_in_grid).flatten(-2)
    values, best = candidates.topk(count)
    member = best // count
    group = chosen.gather(-1, best % count)
    return values, member * groups + group


def masked_cosines(queries: Tensor, keys: Tensor, hidden: Tensor) -> Tensor:
    """Return the cosines [B,T,S] of queries [B,T,D] with keys [S,D] or [B,S,D]. `hidden` [B,S] keys rank last."""
    cosines = queries @ keys.mT
    penalty = torch.where(hidden, MASKED_SIMILARITY, 0.0)
    return cosines.add_(penalty[:, None])


class _Nearest(torch.autograd.Function):
    """Top-k search with a sparse backward pass. Autograd would multiply a mostly zero matrix by the whole bank."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
        cosines, slots = largest(masked_cosines(queries, keys, hidden), count)
        ctx.save_for_backward(keys, slots)
        return cosines, slots

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        keys, slots = ctx.saved_tensors
        if not slots.numel():
            return None, None, None, None
        sums = F.embedding_bag(slots.flatten(0, 1), keys, mode="sum", per_sample_weights=gradient.flatten(0, 1))
        return sums.unflatten(0, slots.shape[:2]), None, None, None


def nearest(queries: Tensor, keys: Tensor, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return cosines and slots [B,T,K] of the keys [S,D] nearest to queries [B,T,D]. `hidden` [B,S] keys rank last."""
    return _Nearest.apply(queries, keys, hidden, count)
