"""Sampling tokens from a model's logits, for both `KNNLM` and `MemoryLM`."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...core.errors import require_at_least


@dataclass
class Sampling:
    """Samples one continuation. The attributes are `generate`'s arguments."""

    max_new_tokens: int
    temperature: float
    top_k: int | None
    seed: int
    _generator: torch.Generator | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        require_at_least(1, max_new_tokens=self.max_new_tokens, top_k=self.top_k)
        require_at_least(0, temperature=self.temperature)

    def choose(self, logits: Tensor) -> int:
        """Sample an index of `logits` [V]."""
        if not self.temperature:
            return int(logits.argmax())
        if self._generator is None:
            self._generator = torch.Generator(logits.device).manual_seed(self.seed % 2**63)
        count = len(logits)
        if self.top_k is not None:
            count = min(self.top_k, count)
        values, ids = logits.topk(count)
        # Subtract the maximum first, since a tiny temperature would make several logits infinite.
        chances = ((values - values[0]) / max(self.temperature, 1e-30)).softmax(0)
        return int(ids[torch.multinomial(chances, 1, generator=self._generator)])

    def extend(
        self,
        tokens: list[int],
        next_logits: Iterable[Tensor],
        processors: Sequence[Any],
        end_tokens: Collection[int],
        first: int | None = None,
    ) -> Iterator[int]:
        """Append sampled tokens to `tokens`, and yield each.

        `next_logits` gives the logits [V] for each next token. `first` is the first token, if it is already chosen.
        """
        for step, logits in zip(range(self.max_new_tokens), next_logits, strict=False):
            for processor in processors:
                logits = processor(torch.tensor([tokens], device=logits.device), logits[None].float())[0]
            if step == 0 and first is not None:
                token = first
            else:
                token = self.choose(logits)
            if token in end_tokens:
                return
            tokens.append(token)
            yield token
