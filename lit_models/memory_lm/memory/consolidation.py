"""Finding near-duplicate entries in a memory bank without comparing all pairs."""

import torch
from torch import Tensor

from .entries import EMPTY, Entries

NEIGHBOURS = 8
"""After sorting by document, token and a random projection, each entry is compared with this many before it."""
SKETCH = 16
SLACK = 3
"""A pair is compared in full only if its squared distance in `SKETCH` projections is within `SLACK` times the limit."""
BLOCK = 128


def merge_targets(entries: Entries, similarity: float) -> tuple[Tensor, Tensor]:
    """Return the slots that can be merged away, and for each the slot that it merges into.

    Two entries merge only if they come from the same document and predict the same token, so distinct facts stay apart.
    Each needs a cosine of at least `similarity` with its final target, so a chain of neighbours cannot drift.
    """
    keys = entries.keys
    width = entries.keys.shape[1]
    # Near-identical keys stay close under any projection. These directions are random, with a fixed seed.
    directions = torch.randn(width, SKETCH, generator=torch.Generator().manual_seed(0)) / SKETCH**0.5
    sketches = keys @ directions.to(keys)
    order = sketches[:, 0].argsort(stable=True)
    for field in (entries.tokens, entries.documents):
        order = order[field[order].argsort(stable=True)]
    order = order[entries.tokens[order] != EMPTY]
    tokens = entries.tokens[order]
    documents = entries.documents[order]
    places = torch.arange(len(order)).to(order)

    def alike(these: Tensor, those: Tensor) -> Tensor:
        """Return whether each pair of places in `order` holds keys that are similar enough to merge."""
        left = order[these]
        right = order[those]
        differences = sketches.index_select(0, left) - sketches.index_select(0, right)
        near = differences.square().sum(dim=1) <= SLACK * 2 * (1 - similarity) + 1e-8
        cosines = []
        for left_block, right_block in zip(left[near].split(BLOCK), right[near].split(BLOCK), strict=True):
            cosines.append(torch.linalg.vecdot(keys.index_select(0, left_block), keys.index_select(0, right_block)))
        return near.masked_scatter(near, torch.cat(cosines) >= similarity)

    parent = places.clone()
    for distance in range(1, NEIGHBOURS + 1):
        unmerged = places[distance:][parent[distance:] == places[distance:]]
        same_token = tokens[unmerged] == tokens[unmerged - distance]
        same_document = documents[unmerged] == documents[unmerged - distance]
        candidates = unmerged[same_token & same_document]
        found = candidates[alike(candidates, candidates - distance)]
        parent[found] = found - distance
    # Follow each chain to its end. Every round doubles the distance that is covered.
    for _ in range(len(order).bit_length()):
        parent = parent[parent]
    members = places[parent != places]
    members = members[alike(members, parent[members])]
    return order[members], order[parent[members]]
