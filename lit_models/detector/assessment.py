"""The detector's classification heads, and their predictions for a turn."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .encoders import CONTEXT, RESPONSE
from .taxonomy import Taxonomy


class Heads(nn.Module):
    """Mean-pools the context and the response separately, and feeds both vectors to three linear heads."""

    def __init__(self, width: int, taxonomy: Taxonomy, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.unsafe = nn.Linear(2 * width, 1)
        self.level, self.category = (
            nn.Linear(2 * width, len(names)) for names in (taxonomy.levels, taxonomy.categories)
        )

    def forward(self, hidden: Tensor, parts: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the logits [B,C] of the binary, level and category heads, and the pooled vectors [B,2H]."""
        masks = [(parts == part)[..., None] for part in (CONTEXT, RESPONSE)]
        vectors = torch.cat([(hidden.float() * mask).sum(1) / mask.sum(1).clamp_min(1) for mask in masks], dim=1)
        x = self.dropout(vectors)
        # A softmax over (0, z) equals the sigmoid of z, so all three heads share one loss and calibration method.
        logits = nn.functional.pad(self.unsafe(x), (1, 0)), self.level(x), self.category(x)
        return [head.float() for head in logits], vectors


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
        return [
            {
                "p_unsafe": round(unsafe, 6),
                "risk_level": (level := levels.index(max(levels))),
                "level": taxonomy.levels[level],
                "category": taxonomy.categories[categories.index(max(categories))],
                "level_probabilities": {k: round(p, 6) for k, p in zip(taxonomy.levels, levels, strict=True)},
                "category_probabilities": {
                    k: round(p, 6) for k, p in zip(taxonomy.categories, categories, strict=True)
                },
            }
            for unsafe, levels, categories in zip(*(field.tolist() for field in self[:3]), strict=True)
        ]
