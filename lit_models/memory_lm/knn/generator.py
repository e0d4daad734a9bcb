"""Continuing a prompt with a frozen model and its datastore."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.documents import Document
from ..common.generation import Sampling
from ..common.healing import heal, read_prompt
from ..common.huggingface import logits_processors
from ..common.tokens import Tokenizer
from .citations import SMALLEST_SHARE, Citation, find_sources
from .datastore import Datastore
from .frozen_lm import FrozenLM
from .interpolation import Interpolation, Neighbors
from .reading import next_distributions, read_document


class _Step(NamedTuple):
    """One position's neighbours, the probability [K] that each adds to its token, and the mixed log-probs [V]."""

    neighbors: Neighbors
    shares: Tensor
    log_probs: Tensor


class TextGenerator:
    """Runs one `generate` of a `KNNLM`, whose arguments are `options`. The datastore is left as it was."""

    def __init__(
        self, network: FrozenLM, interpolation: Interpolation, tokenizer: Tokenizer, store: Datastore, options: Any
    ) -> None:
        self.network = network
        self.interpolation = interpolation
        self.tokenizer = tokenizer
        self.store = store
        self.options = options
        self.device = interpolation.neighbor_weights.device
        self._latest: _Step | None = None

    @torch.no_grad()
    def generate(self, prompt: str, sampling: Sampling, cite: bool) -> tuple[str, list[Citation]]:
        """Return the text that follows the prompt, and with `cite` its sources."""
        network = self.network
        has_memory = len(self.store) > 0
        given, endings = read_prompt(prompt, self.tokenizer, network.vocab_size, has_memory, self._is_quotation(prompt))
        processors = logits_processors(network.backbone, len(given), self.device)
        votes = []
        with self._remembering_long_prompt(given):
            tokens, first = heal(given, endings, self._logits_after, processors, sampling)
            for token in sampling.extend(tokens, self._next_logits(tokens), processors, network.end_tokens, first):
                if cite and self._latest is not None:
                    votes.append(_votes_for(token, self._latest))
            return self.tokenizer.decode_after(tokens, given), find_sources(self.store, self.tokenizer, votes)

    def _is_quotation(self, prompt: str) -> bool:
        """Return whether the prompt spells a special token that a remembered document spells too."""
        if not isinstance(prompt, str):
            return False
        for token in self.tokenizer.special_tokens_in(prompt):
            if any(token in document.text for document in self.store.documents if document.text):
                return True
        return False

    @contextmanager
    def _remembering_long_prompt(self, prompt: list[int]) -> Iterator[None]:
        """Temporarily store the start of a prompt that does not fit the context, even if the datastore is full."""
        store = self.store
        size = len(store)
        limit = store.max_tokens
        try:
            if len(prompt) > self.network.context:
                store.max_tokens = max(limit, size + min(len(prompt), limit))
                beginning = prompt[: -self.network.context // 2]
                store.require_room(len(beginning))
                read_document(self.network, store, Document(beginning, None, "the prompt"), self.device)
            yield
        finally:
            store.truncate(size)
            store.max_tokens = limit

    def _next_logits(self, tokens: list[int]) -> Iterator[Tensor]:
        """Yield the next token's mixed log-probabilities [V], each time that the caller extends `tokens`."""
        distributions = next_distributions(self.network, self.store, tokens, self.options.top_k, self.device)
        for log_probs, neighbors in distributions:
            if neighbors is not None:
                log_probs, shares = self.interpolation.mix(log_probs, neighbors, self.options.mixture)
                self._latest = _Step(neighbors, shares[0], log_probs[0])
            yield log_probs[0, : self.tokenizer.vocab_size]

    def _logits_after(self, tokens: list[int]) -> Tensor:
        return next(self._next_logits(tokens))


def _votes_for(token: int, step: _Step) -> dict[int, float]:
    """Map each entry that contributed to a token to its share of the token's probability."""
    shares = step.shares * (step.neighbors.tokens[0] == token) / step.log_probs[token].exp()
    contributed = shares >= SMALLEST_SHARE
    entries = step.neighbors.entries[0, contributed]
    return dict(zip(entries.tolist(), shares[contributed].tolist(), strict=True))
