"""Finding the stored passages that contributed most to a generated text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..common.tokens import Tokenizer
from .datastore import Datastore

MOST_SOURCES = 5
LEAST_VOTES = 0.5
LEAD_TOKENS = 12
SMALLEST_SHARE = 0.05
"""An entry counts as a source of a token if it contributes at least this fraction of the token's probability."""


class Citation(NamedTuple):
    """A stored passage that contributed to a generated text.

    Attributes:
        name: The name of the passage's document.
        line: The line of the passage's first contributing token, from 1. None if the name already locates it.
        text: The passage as the document has it, from a few words before that token.
        votes: The passage's share of each generated token's probability, summed. 3 means about three tokens' worth.
    """

    name: str
    line: int | None
    text: str
    votes: float


def find_sources(store: Datastore, tokenizer: Tokenizer, votes: Sequence[dict[int, float]]) -> list[Citation]:
    """Group consecutive entries into passages. `votes` maps entries to probability shares for each generated token."""
    passages: dict[tuple[int, int], dict[int, float]] = defaultdict(dict)
    for step, shares in enumerate(votes):
        for entry, share in shares.items():
            passages[store.document_of(entry)[0].start, entry - step][entry] = share
    sources: dict[tuple[int, int], Citation] = {}
    most = max((sum(shares.values()) for shares in passages.values()), default=0)
    for shares in sorted(passages.values(), key=lambda shares: -sum(shares.values())):
        if len(sources) == MOST_SOURCES or (total := sum(shares.values())) < max(LEAST_VOTES, most / 5):
            break
        document, end = store.document_of(min(shares))
        voted = range(min(shares) - document.start, max(shares) + 1 - document.start)
        if document.text is None:
            text, begins, votes_from, ends = _decoded(tokenizer, store.tokens[document.start : end].tolist(), voted)
        else:
            text, begins, votes_from, ends = _located(tokenizer, document.text, voted)
        if words := text[votes_from:ends].lstrip():
            votes_from = ends - len(words)
        line = 1 + text.count("\n", 0, votes_from)
        source = Citation(document.name, line if document.has_lines else None, text[begins:ends].strip(), total)
        sources.setdefault((document.start, line), source)
    return list(sources.values())


def _located(tokenizer: Tokenizer, text: str, voted: range) -> tuple[str, int, int, int]:
    """Return the text, and where in it the quotation begins, the `voted` tokens begin, and both end."""
    offsets = tokenizer.offsets(text, max(0, voted.start - LEAD_TOKENS), voted.stop)
    return text, offsets[0][0], offsets[-len(voted)][0], offsets[-1][1]


def _decoded(tokenizer: Tokenizer, tokens: list[int], voted: range) -> tuple[str, int, int, int]:
    """Like `_located`, for a document of which only the tokens are known. A token may hold part of a character."""
    first = len(tokenizer.prefix) if tokens[: len(tokenizer.prefix)] == tokenizer.prefix else 0

    def text_before(token: int) -> str:
        return tokenizer.decode(tokens[first : max(first, token)], skip_special_tokens=False)

    begins = len(text_before(voted.start - LEAD_TOKENS).rstrip("\ufffd"))
    votes_from = len(text_before(voted.start).rstrip("\ufffd"))
    return text_before(len(tokens)), begins, votes_from, len(text_before(voted.stop))
