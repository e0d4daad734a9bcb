"""Finding the stored passages that contributed most to a generated text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .datastore import Datastore
from .tokens import Tokenizer

MOST_SOURCES, LEAST_VOTES, LEAD_TOKENS = 5, 0.5, 12
SMALLEST_SHARE = 0.05
"""An entry counts as a source of a token if it contributes at least this fraction of the token's probability."""


class Source(NamedTuple):
    """A stored passage that contributed to a generated text.

    Attributes:
        name: The name of the passage's document.
        line: The line of the passage's first contributing token, from 1. None if the name already locates it.
        text: The passage, from a few words before that token.
        votes: The passage's share of each generated token's probability, summed. 3 means about three tokens' worth.
    """

    name: str
    line: int | None
    text: str
    votes: float


def find_sources(store: Datastore, tokenizer: Tokenizer, votes: Sequence[dict[int, float]]) -> list[Source]:
    """Group consecutive entries into passages. `votes` maps entries to probability shares for each generated token."""
    passages: dict[tuple[int, int], dict[int, float]] = defaultdict(dict)
    for step, shares in enumerate(votes):
        for entry, share in shares.items():
            passages[store.document_of(entry)[0].start, entry - step][entry] = share
    sources: dict[tuple[str, int], Source] = {}
    most = max((sum(shares.values()) for shares in passages.values()), default=0)
    for shares in sorted(passages.values(), key=lambda shares: -sum(shares.values())):
        if len(sources) == MOST_SOURCES or (total := sum(shares.values())) < max(LEAST_VOTES, most / 5):
            break
        first, last = min(shares), max(shares)
        document = store.document_of(first)[0]
        before, voted = (store.tokens[a:b].tolist() for a, b in ((document.start, first), (first, last + 1)))
        text, lines = tokenizer.decode(before[-LEAD_TOKENS:] + voted), tokenizer.decode(before).count("\n")
        lines += (words := tokenizer.decode(voted)).removesuffix(words.lstrip()).count("\n") * bool(words.strip())
        source = Source(document.name, 1 + lines if document.has_lines else None, " ".join(text.split()), total)
        sources.setdefault((document.name, lines), source)
    return list(sources.values())
