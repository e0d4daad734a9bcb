"""The detector's classification heads, and their predictions for a turn."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .encoders import CONTEXT, RESPONSE
from .taxonomy import Taxonomy


class ByHead(NamedTuple):
    """A tensor for each of the three heads, such as its logits [B,C] or its labels [B]."""

    unsafe: Tensor
    level: Tensor
    category: Tensor

    def divided_by(self, temperatures: Tensor) -> "ByHead":
        return ByHead._make(logits / temperature for logits, temperature in zip(self, temperatures, strict=True))


class Heads(nn.Module):
    """Mean-pools the context and the response separately, and feeds both vectors to three linear heads."""

    def __init__(self, width: int, taxonomy: Taxonomy, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.unsafe = nn.Linear(2 * width, 1)
        self.level = nn.Linear(2 * width, len(taxonomy.levels))
        self.category = nn.Linear(2 * width, len(taxonomy.categories))

    def forward(self, hidden: Tensor, parts: Tensor) -> tuple[ByHead, Tensor]:
        """Return the heads' logits [B,C], and the pooled vectors [B,2H]."""
        context = _masked_mean(hidden, parts == CONTEXT)
        response = _masked_mean(hidden, parts == RESPONSE)
        vectors = torch.cat([context, response], dim=1)
        x = self.dropout(vectors)
        # A softmax over (0, z) equals the sigmoid of z, so all three heads share one loss and calibration method.
        unsafe = nn.functional.pad(self.unsafe(x), (1, 0))
        level = self.level(x)
        category = self.category(x)
        return ByHead(unsafe.float(), level.float(), category.float()), vectors


def _masked_mean(hidden: Tensor, mask: Tensor) -> Tensor:
    """Average hidden [B,L,H] over the tokens where mask [B,L] is True. Without any, the mean is 0."""
    mask = mask[..., None]
    return (hidden.float() * mask).sum(1) / mask.sum(1).clamp_min(1)


class Assessment(NamedTuple):
    """The detector's output for N turns.

    `unsafe` [N], `levels` [N,L] and `categories` [N,C] are calibrated probabilities. `vectors` [N,2H] concatenates the
    pooled embeddings of the context and the response.
    """

    unsafe: Tensor
    levels: Tensor
    categories: Tensor
    vectors: Tensor

    def records(self, taxonomy: Taxonomy) -> list[dict[str, Any]]:
        """A JSON object for each turn."""
        records = []
        rows = zip(self.unsafe.tolist(), self.levels.tolist(), self.categories.tolist(), strict=True)
        for unsafe, levels, categories in rows:
            level = levels.index(max(levels))
            category = categories.index(max(categories))
            record = {
                "p_unsafe": round(unsafe, 6),
                "risk_level": level,
                "level": taxonomy.levels[level],
                "category": taxonomy.categories[category],
                "level_probabilities": named_probabilities(taxonomy.levels, levels),
                "category_probabilities": named_probabilities(taxonomy.categories, categories),
            }
            records.append(record)
        return records


def named_probabilities(names: Sequence[str], probabilities: Sequence[float]) -> dict[str, float]:
    return {name: round(probability, 6) for name, probability in zip(names, probabilities, strict=True)}
