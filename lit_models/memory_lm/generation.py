"""Sampling tokens from a model's logits, for both `KNNLM` and `MemoryLM`."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.errors import require_at_least


@dataclass(frozen=True)
class Sampling:
    """The attributes are `generate`'s arguments."""

    max_new_tokens: int
    temperature: float
    top_k: int | None
    seed: int

    def __post_init__(self) -> None:
        require_at_least(1, max_new_tokens=self.max_new_tokens, top_k=self.top_k)
        require_at_least(0, temperature=self.temperature)

    def extend(
        self, tokens: list[int], next_logits: Iterable[Tensor], processors: Sequence[Any], end_tokens: Collection[int]
    ) -> Iterator[int]:
        """Append sampled tokens to `tokens`, and yield each. `next_logits` gives the logits [V] for each next token."""
        generator = None
        for _, logits in zip(range(self.max_new_tokens), next_logits, strict=False):
            for processor in processors:
                logits = processor(torch.tensor([tokens], device=logits.device), logits[None].float())[0]
            if self.temperature:
                generator = generator or torch.Generator(logits.device).manual_seed(self.seed % 2**63)
                values, ids = logits.topk(min(self.top_k or len(logits), len(logits)))
                # Subtract the maximum first, since a tiny temperature would make several logits infinite.
                chances = ((values - values[0]) / max(self.temperature, 1e-30)).softmax(0)
                token = int(ids[torch.multinomial(chances, 1, generator=generator)])
            else:
                token = int(logits.argmax())
            if token in end_tokens:
                return
            tokens.append(token)
            yield token
