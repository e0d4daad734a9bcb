"""Cutting a turn that is longer than `max_tokens` into windows, so that the detector reads all of it."""

from typing import Any

from ..core.errors import UserError
from .encoders import CONTEXT, RESPONSE, SPECIAL, TokenizedPair, token_budgets

MAX_CHARACTERS = 2**20
"""The limit on a context, and on a response."""


def require_readable(context: str, response: str, place: str) -> None:
    for name, text in (("context", context), ("response", response)):
        if len(text) > MAX_CHARACTERS:
            raise UserError(
                f"{place} has a {name} of {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it."
            )


def windows_of(network: Any, context: str, response: str, max_tokens: int) -> list[TokenizedPair]:
    """Return pairs of at most `max_tokens` tokens that together hold every token of the turn.

    Each window of the response is paired with the newest context, and each older window of the context with the start
    of the response. The number of pairs therefore grows only in proportion to the text.
    """
    require_readable(context, response, "A turn")
    first = network.tokenize(context, response, max_tokens)
    if not first.cut:
        return [first]
    whole = first
    limit = max(max_tokens, len(context) + len(response))
    while whole.cut:
        limit *= 2
        whole = network.tokenize(context, response, limit)
    contexts = _places_of(whole, CONTEXT)
    responses = _places_of(whole, RESPONSE)
    specials = _places_of(whole, SPECIAL)
    context_size, response_size = token_budgets(len(contexts), len(responses), max_tokens - len(specials))
    newest, *older = _overlapping(contexts[::-1], context_size)
    response_windows = _overlapping(responses, response_size)
    chosen = [newest + window for window in response_windows]
    chosen += [window + response_windows[0] for window in older]
    return [_selected(whole, sorted(places + specials)) for places in chosen]


def _places_of(pair: TokenizedPair, part: int) -> list[int]:
    return [place for place, own in enumerate(pair.parts) if own == part]


def _overlapping(places: list[int], size: int) -> list[list[int]]:
    """Cut into windows of equal size that overlap by half, so that any phrase of half a window is whole in one."""
    last = len(places) - size
    starts = [*range(0, last, max(1, size // 2)), last]
    return [places[start : start + size] for start in starts]


def _selected(pair: TokenizedPair, places: list[int]) -> TokenizedPair:
    ids = [pair.ids[place] for place in places]
    types = [pair.types[place] for place in places]
    parts = [pair.parts[place] for place in places]
    return TokenizedPair(ids, types, parts, cut=True)
