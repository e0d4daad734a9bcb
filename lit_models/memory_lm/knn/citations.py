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


class _Quotation(NamedTuple):
    """A document's text, and where in it the quotation begins, its contributing tokens begin, and both end."""

    text: str
    start: int
    votes_start: int
    stop: int


def find_sources(store: Datastore, tokenizer: Tokenizer, votes: Sequence[dict[int, float]]) -> list[Citation]:
    """Group consecutive entries into passages. `votes` maps entries to probability shares for each generated token."""
    passages: dict[tuple[int, int], dict[int, float]] = defaultdict(dict)
    for step, shares in enumerate(votes):
        for entry, share in shares.items():
            document, _ = store.document_of(entry)
            passages[document.start, entry - step][entry] = share
    most_votes = max((sum(shares.values()) for shares in passages.values()), default=0)
    least_votes = max(LEAST_VOTES, most_votes / 5)

    sources: dict[tuple[int, int], Citation] = {}
    for shares in sorted(passages.values(), key=lambda shares: -sum(shares.values())):
        total = sum(shares.values())
        if len(sources) == MOST_SOURCES or total < least_votes:
            break
        document, end = store.document_of(min(shares))
        voted = range(min(shares) - document.start, max(shares) + 1 - document.start)
        if document.text is None:
            quotation = _decoded(tokenizer, store.tokens[document.start : end].tolist(), voted)
        else:
            quotation = _located(tokenizer, document.text, voted)
        line = _line_of(quotation)
        shown_line = line if document.has_lines else None
        text = quotation.text[quotation.start : quotation.stop].strip()
        sources.setdefault((document.start, line), Citation(document.name, shown_line, text, total))
    return list(sources.values())


def _line_of(quotation: _Quotation) -> int:
    """Return the line of the first contributing character that is not white space."""
    position = quotation.votes_start
    words = quotation.text[position : quotation.stop].lstrip()
    if words:
        position = quotation.stop - len(words)
    return 1 + quotation.text.count("\n", 0, position)


def _located(tokenizer: Tokenizer, text: str, voted: range) -> _Quotation:
    """Find the `voted` tokens in a document's text."""
    offsets = tokenizer.offsets(text, max(0, voted.start - LEAD_TOKENS), voted.stop)
    start, _ = offsets[0]
    votes_start, _ = offsets[-len(voted)]
    _, stop = offsets[-1]
    return _Quotation(text, start, votes_start, stop)


def _decoded(tokenizer: Tokenizer, tokens: list[int], voted: range) -> _Quotation:
    """Like `_located`, for a document of which only the tokens are known. A token may hold part of a character."""
    first = 0
    if tokens[: len(tokenizer.prefix)] == tokenizer.prefix:
        first = len(tokenizer.prefix)

    def text_before(token: int) -> str:
        return tokenizer.decode(tokens[first : max(first, token)], skip_special_tokens=False)

    start = len(text_before(voted.start - LEAD_TOKENS).rstrip("\ufffd"))
    votes_start = len(text_before(voted.start).rstrip("\ufffd"))
    stop = len(text_before(voted.stop))
    return _Quotation(text_before(len(tokens)), start, votes_start, stop)
