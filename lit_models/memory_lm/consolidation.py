"""Finding a bank's near-duplicates in time that grows with the bank, not with its square."""

import torch
from torch import Tensor

from .entries import EMPTY, Entries

NEIGHBOURS = 8
"""How many entries before it each one is compared with, once those that could merge are sorted along a line."""
SKETCH, SLACK = 16, 3
"""Only pairs whose squared distance along this many directions is within 3 times the limit are compared in full."""
BLOCK = 128


def merge_targets(entries: Entries, similarity: float) -> tuple[Tensor, Tensor]:
    """The slots that can be merged away, and for each the slot that takes it in.

    Two entries merge only if they are of one document and predict one token, since distinct facts would otherwise
    fuse. Each is at least `similarity` from its target itself, so a chain of neighbours cannot drift.
    """
    keys, width = entries.keys, entries.keys.shape[1]
    # Near-identical keys stay near along any direction. These are arbitrary, and the same everywhere.
    directions = torch.randn(width, SKETCH, generator=torch.Generator().manual_seed(0)) / SKETCH**0.5
    sketches = keys @ directions.to(keys)
    order = sketches[:, 0].argsort(stable=True)
    for field in (entries.tokens, entries.documents):
        order = order[field[order].argsort(stable=True)]
    order = order[entries.tokens[order] != EMPTY]
    tokens, documents, places = entries.tokens[order], entries.documents[order], torch.arange(len(order)).to(order)

    def alike(these: Tensor, those: Tensor) -> Tensor:
        a, b = order[these], order[those]
        distances = (sketches.index_select(0, a) - sketches.index_select(0, b)).square().sum(dim=1)
        near = distances <= SLACK * 2 * (1 - similarity) + 1e-8
        pairs = zip(a[near].split(BLOCK), b[near].split(BLOCK), strict=True)
        cosines = torch.cat([torch.linalg.vecdot(keys.index_select(0, x), keys.index_select(0, y)) for x, y in pairs])
        return near.masked_scatter(near, cosines >= similarity)

    parent = places.clone()
    for distance in range(1, NEIGHBOURS + 1):
        alone = places[distance:][parent[distance:] == places[distance:]]
        alone = alone[(tokens[alone] == tokens[alone - distance]) & (documents[alone] == documents[alone - distance])]
        found = alone[alike(alone, alone - distance)]
        parent[found] = found - distance
    for _ in range(len(order).bit_length()):
        parent = parent[parent]
    members = places[parent != places]
    members = members[alike(members, parent[members])]
    return order[members], order[parent[members]]
