"""Approximate search on a CPU, through faiss (Douze et al., 2024, arXiv 2401.08281)."""

import math
import sys
from typing import Any, Self

import torch
from torch import Tensor

from ..common.search import MASKED_SIMILARITY

HAS_INDEX = sys.platform != "darwin"
"""On macOS faiss brings a second OpenMP runtime, which is reported to crash beside torch's, so it is never imported."""
PROBES = 32
CANDIDATES = 1.5
DIMENSIONS_A_CODE = 4
"""faiss's `nprobe`, the candidates fetched for each requested neighbour, and the dimensions in each 4-bit PQ code."""
TRAINING_KEYS_A_CLUSTER = 24
RETRAINING_GROWTH = 3
FEWEST_ADDED = 2048


class KeyIndex:
    """An IVF-PQ index that proposes candidate entries. Their cosines are then computed from the exact keys."""

    def __init__(self, keys: Tensor) -> None:
        import faiss

        self.trained_size, width = keys.shape
        self.size = 0
        clusters = max(1, int(2 * math.sqrt(len(keys))))
        codes = width // math.gcd(width, DIMENSIONS_A_CODE)
        self.faiss: Any = faiss.index_factory(width, f"IVF{clusters},PQ{codes}x4fsr")
        self.faiss.nprobe = PROBES
        self.faiss.cp.niter = 5
        self.faiss.cp.min_points_per_centroid = 1
        stride = max(1, len(keys) // (TRAINING_KEYS_A_CLUSTER * clusters))
        self.faiss.train(keys[::stride].float().numpy())

    def __len__(self) -> int:
        return self.size

    @classmethod
    def covering(cls, keys: Tensor, index: Self | None) -> Self:
        """Extend or rebuild `index`, which covers a prefix of `keys`, to cover all except possibly the last few."""
        if index is None or len(keys) >= RETRAINING_GROWTH * index.trained_size:
            index = cls(keys)
        if len(keys) - len(index) >= min(FEWEST_ADDED, len(keys)):
            for block in keys[len(index) :].split(2**15):
                # A document's first entry has a key of zeros, which would seem fairly near to every query.
                (places,) = block.any(dim=1).nonzero(as_tuple=True)
                index.faiss.add_with_ids(block[places].float().numpy(), (places + index.size).numpy())
                index.size += len(block)
        return index

    def search(self, queries: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The cosines and entries [n,K] of the candidates, in no order."""
        _, labels = self.faiss.search(queries.numpy(), int(CANDIDATES * count))
        entries = torch.from_numpy(labels)
        is_missing = entries < 0
        entries = entries.clamp_min(0)
        cosines = []
        # Take a few queries at a time, so that their candidates' keys stay in the CPU cache.
        for some_queries, candidates in zip(queries.split(4), entries.split(4), strict=True):
            candidate_keys = keys.index_select(0, candidates.flatten()).unflatten(0, candidates.shape)
            # With the query as a row, the product is twice as fast as with it as a column.
            cosines.append(some_queries[:, None] @ candidate_keys.float().mT)
        return torch.cat(cosines)[:, 0] + MASKED_SIMILARITY * is_missing, entries
