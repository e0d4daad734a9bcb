"""Finding a bank's near-duplicates in time that grows with the bank, not with its square."""

import torch
from torch import Tensor

from .entries import EMPTY, Entries

NEIGHBOURS = 8
"""How many entries before it each one is compared with, once those that could merge are sorted along a line."""
BLOCK = 512


def merge_targets(entries: Entries, similarity: float) -> tuple[Tensor, Tensor]:
    """The slots that can be merged away, and for each the slot that takes it in.

    Two entries merge only if they are of one document and predict one token, since distinct facts would otherwise
    fuse. Each is at least `similarity` from its target itself, so a chain of neighbours cannot drift.
    """
    keys, width = entries.keys, entries.keys.shape[1]
    # Near-identical keys stay near each other along any direction. This one is arbitrary, and the same everywhere.
    order = (keys @ torch.arange(1.0, width + 1, device=keys.device).square().sin()).argsort(stable=True)
    for field in (entries.tokens, entries.documents):
        order = order[field[order].argsort(stable=True)]
    order = order[entries.tokens[order] != EMPTY]
    tokens, documents, places = entries.tokens[order], entries.documents[order], torch.arange(len(order)).to(order)

    def alike(these: Tensor, those: Tensor) -> Tensor:
        pairs = zip(order[these].split(BLOCK), order[those].split(BLOCK), strict=True)
        return torch.cat([torch.linalg.vecdot(keys[a], keys[b]) for a, b in pairs]) >= similarity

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
