"""Collective operations on data whose size differs by rank. They also work in a single process."""

import torch
import torch.distributed as dist
from torch import Tensor


def several_ranks() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def gather_rows(*fields: Tensor) -> list[Tensor]:
    """All-gather each field's rows, in rank order. On one rank all fields have the same number of rows, possibly 0."""
    if not several_ranks():
        return list(fields)
    own = torch.tensor([len(fields[0])], device=fields[0].device)
    every = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(every, own)
    counts = torch.cat(every).tolist()
    gathered = []
    for field in fields:
        sent = field.new_zeros(max(1, *counts), *field.shape[1:])
        sent[: len(field)] = field
        parts = [torch.empty_like(sent) for _ in counts]
        dist.all_gather(parts, sent)
        gathered.append(torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)]))
    return gathered
