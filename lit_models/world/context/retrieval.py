"""Choosing by camera pose which earlier frames go into a chunk's KV cache, and which to evict."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...core.precision import no_autocast
from ..batch import Controls
from ..geometry.cameras import rigid_inverse, view_overlap
from ..geometry.projection import covered

COVERING_FRAMES = 2
GRID = 8
MIN_COVERAGE_RATIO = 0.6
"""Pick the oldest frame with at least this fraction of the best coverage, since later frames accumulate errors."""


class Retrieval(NamedTuple):
    """Selects the earlier frames that a chunk attends to.

    The first four fields are `WorldModel`'s `recent_chunks`, `overlap_radius`, `memory_selection` and
    `max_memory_frames`. `latest_only` is a baseline that takes the same number of latest chunks instead.
    """

    recent: int
    radius: float
    selection: Literal["overlap", "coverage"] = "overlap"
    capacity: int | None = None
    latest_only: bool = False

    def choose(self, controls: Controls, chunks: list[slice], size: int) -> tuple[slice | Tensor, list[int]]:
        """Return the frames that the last of these chunks attends to, and the sizes of their chunks."""
        first = chunks[0]
        target = chunks[-1]
        index = len(chunks) - 1
        w2c = controls.w2c
        intrinsic = controls.intrinsic
        assert w2c is not None
        assert intrinsic is not None
        if self.selection == "coverage":
            return self._by_coverage(w2c[:, : target.stop], intrinsic), [1] * (COVERING_FRAMES + self.recent)
        sizes = [first.stop, *[size] * min(index - 1, self.recent + 1)]
        if index <= self.recent + 2:
            return slice(0, target.start), sizes
        if self.latest_only:
            return slice(target.start - sum(sizes), target.start), sizes
        recent = chunks[index - self.recent].start
        scores = w2c.new_zeros(())
        for offset in {0, size // 2}:
            older = slice(first.stop + offset, recent, size)
            overlap = view_overlap(
                w2c[:, target], intrinsic[:, target], w2c[:, older], intrinsic[:, older], self.radius
            )
            scores = scores + overlap.mean(dim=1)
        numbers = torch.arange(target.start, device=w2c.device).expand(len(w2c), -1)
        best = first.stop + size * scores.argmax(dim=1, keepdim=True) + numbers[:, :size]
        return torch.cat([numbers[:, first], best, numbers[:, recent:]], dim=1), sizes

    def _by_coverage(self, w2c: Tensor, intrinsic: Tensor) -> Tensor:
        """Greedily pick the frames that cover most of the last frame's view, then add the latest. Some may repeat."""
        count = w2c.shape[1] - 1
        latest = torch.arange(count - COVERING_FRAMES - self.recent, count, device=w2c.device).clamp_min(0)
        latest = latest.expand(len(w2c), -1)
        if self.latest_only:
            return latest
        seen = covered(w2c[:, :count], intrinsic[:, :count], w2c[:, count], intrinsic[:, count], self.radius, GRID)
        trust = torch.exp(-_distances(w2c)[:, :count] / self.radius)
        rows = torch.arange(len(w2c), device=w2c.device)
        chosen = list[Tensor]()
        fallback: Tensor | int = count - 1
        for _ in range(COVERING_FRAMES):
            gains = seen.sum(dim=2) * trust
            best = gains.amax(dim=1, keepdim=True)
            oldest = (gains >= MIN_COVERAGE_RATIO * best).byte().argmax(dim=1)
            chosen.append(torch.where(best[:, 0] > 0, oldest, fallback))
            fallback = chosen[-1]
            seen = seen & ~seen[rows, oldest, None]
        return torch.cat([torch.stack(chosen, dim=1), latest[:, COVERING_FRAMES:]], dim=1)

    def kept(self, w2c: Tensor, chunks: list[slice]) -> Tensor | None:
        """Return the frames [B,T] left after evicting the chunk most like an older one, or None if within capacity."""
        frames = w2c.shape[1]
        size = chunks[-1].stop - chunks[-1].start
        if self.capacity is None or frames <= self.capacity or len(chunks) < self.recent + COVERING_FRAMES + 2:
            return None
        with no_autocast(w2c.device):
            c2w = rigid_inverse(torch.cat([w2c[:, :1], w2c[:, chunks[1].start :: size]], dim=1))
            views = torch.cat([c2w[..., :3, 3], c2w[..., :3, 3] + self.radius * c2w[..., :3, 2]], dim=-1)
            apart = torch.cdist(views, views, compute_mode="donot_use_mm_for_euclid_dist")
        later = torch.ones_like(apart[0], dtype=torch.bool).triu()
        to_nearest_older = apart.masked_fill(later, torch.inf).amin(dim=2)
        evictable = to_nearest_older[:, 1 : -self.recent - COVERING_FRAMES]
        first_evicted = chunks[1].start + size * evictable.argmin(dim=1, keepdim=True)
        numbers = torch.arange(frames - size, device=w2c.device)
        return torch.where(numbers < first_evicted, numbers, numbers + size)


def _distances(w2c: Tensor) -> Tensor:
    """Return the distance from each camera [B,T] to the last one."""
    with no_autocast(w2c.device):
        centres = rigid_inverse(w2c)[..., :3, 3]
        return (centres - centres[:, -1:]).norm(dim=-1)
