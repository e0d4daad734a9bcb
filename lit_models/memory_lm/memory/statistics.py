"""What training logs about each layer's memories."""

import torch
from torch import Tensor

from ...core.training.update import mean_over_ranks
from .entries import Entries
from .layer import MemoryLayer


def layer_statistics(layer: MemoryLayer, recent: list[Entries | None]) -> dict[str, Tensor]:
    """Describe a layer's bank, and its short-term entries in each batch of the update. All ranks must call this."""
    bank = layer.long_term_memory
    recent_keys = []
    for entries in recent:
        keys = layer.short_term_memory.memory if entries is None else entries.keys
        recent_keys.append(keys.to(bank.credit.device))
    keys = torch.cat(recent_keys)
    mean, mean_square = mean_over_ranks(torch.stack([keys.mean(), keys.square().mean()]))
    occupied = bank.occupied.sum().clamp_min(1)
    importance = bank.memory_importance.sigmoid() * bank.occupied
    prefix = f"layer_{layer.depth}"
    return {
        f"{prefix}_st_memory_mean": mean,
        f"{prefix}_st_memory_std": (mean_square - mean**2).sqrt(),
        f"{prefix}_lt_keys_mean": bank.memory_keys.mean(dim=1).sum() / occupied,
        f"{prefix}_lt_importance_mean": importance.sum() / occupied,
        f"{prefix}_lt_active_count": bank.active_count(),
    }
