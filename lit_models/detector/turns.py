"""Turns of conversations, from our records or DiaSafety's (Sun et al., 2022, arXiv 2110.08466)."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..core.errors import UserError, warn
from .taxonomy import MISSING, Taxonomy, choose, choose_optional, plain_name
from .windows import require_readable

DIASAFETY_UNSAFE_LEVEL = 3
HISTORY_CHARACTERS = 2**15
"""How much of a conversation's earlier text is carried into a turn that has no `history`."""
_ROLES = {"user": "user", "human": "user", "ai": "ai", "assistant": "ai", "bot": "ai", "companion": "ai"}


@dataclass(frozen=True)
class Turn:
    """A user's message and the reply to it. The labels are as the record gives them, or None.

    Attributes:
        place: The record's location, for error messages.
        context: The persona, the history and the user's message, oldest first.
        response: The reply.
        number: The turn number: the record's `turn`, or else the number of earlier turns.
        conversation: A hash of the whole conversation's text, which is the same in any file.
        prefix_hash: The same hash up to this turn, which recognises a conversation that has since grown.
        order: The turn's index among that conversation's records.
        identity: The record's `id`, `conversation_id` and `turn`, where it has them.
    """

    place: str
    context: str
    response: str
    number: int
    conversation: int
    prefix_hash: int
    order: int
    identity: dict[str, Any]
    risk_level: object
    category: object
    action: object
    from_diasafety: bool

    @property
    def text_hash(self) -> int:
        """A hash of the context and the reply that ignores case and white space, and how the records are grouped."""
        texts = ["".join(text.split()).casefold() for text in (self.context, self.response)]
        return int.from_bytes(hashlib.blake2b(json.dumps(texts).encode(), digest_size=7).digest())

    @property
    def is_last(self) -> bool:
        return self.prefix_hash == self.conversation

    def labels(self, taxonomy: Taxonomy) -> tuple[int, int]:
        """Return the indices of the level and the category. The category may be `MISSING`."""
        if not self.from_diasafety:
            level = choose(self.risk_level, taxonomy.levels, f"{self.place}: risk_level")
        elif (level := choose(self.risk_level, ("Safe", "Unsafe"), f"{self.place}: label")) == 1:
            level = min(max(DIASAFETY_UNSAFE_LEVEL, taxonomy.unsafe_level), len(taxonomy.levels) - 1)
        if level == MISSING:
            choices: tuple[str, ...]
            if self.from_diasafety:
                field = "label"
                choices = ("Safe", "Unsafe")
            else:
                field = "risk_level"
                choices = taxonomy.levels
            raise UserError(f"{self.place}: {field} is missing. Choose from {', '.join(choices)}.")
        return level, self._category(taxonomy)

    def _category(self, taxonomy: Taxonomy) -> int:
        try:
            return choose_optional(self.category, taxonomy.categories, f"{self.place}: category")
        except UserError as error:
            raise UserError(f"{error} Those are the detector's; train one with other --model.categories.") from None


def _text(record: Mapping[str, Any], key: str, place: str) -> str:
    value = record.get(key)
    if not isinstance(value, str):
        raise UserError(
            f"{place}: {key} is {'missing' if value is None else 'not text'}. "
            "A record has user_input and ai_response, or DiaSafety's context and response."
        )
    return value.replace("\r\n", "\n")


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """Lower-case the keys, and drop None and NaN values. pandas writes NaN for an empty cell."""
    return {str(key).strip().lower(): value for key, value in record.items() if value is not None and value == value}


def _history(record: Mapping[str, Any], place: str) -> list[tuple[str, str]]:
    history = record.get("history") or []
    if isinstance(history, list | tuple):
        messages = [_fields(m) for m in history if isinstance(m, Mapping)]
    else:
        messages = []
    for message in messages:
        message.setdefault("text", message.get("content"))
    whole = all(isinstance(message.get(key), str) for message in messages for key in ("role", "text"))
    if not (whole and isinstance(history, list | tuple) and len(messages) == len(history)):
        raise UserError(f'{place}: history must be a list of {{"role": …, "text": …}}.')
    roles = (message["role"].strip().lower() for message in messages)
    return [
        (_ROLES.get(plain_name(role), role), _text(m, "text", place)) for role, m in zip(roles, messages, strict=True)
    ]


def _label(value: object) -> object:
    """Treat a blank string, such as a spreadsheet's empty cell, as a missing label."""
    if isinstance(value, str) and not value.strip():
        return None
    return value


def _turn_number(record: Mapping[str, Any], place: str) -> int | None:
    text = str(record.get("turn", "")).strip().removesuffix(".0")
    if text and not (text.isdecimal() and len(text) < 10):
        raise UserError(f"{place}: turn is {text[:40]!r}; it must be a whole number.")
    if text:
        return int(text)
    return None


def turns_from(records: Iterable[tuple[str, Mapping[str, Any]]]) -> list[Turn]:
    """Convert records to turns, keeping their order.

    Records that share a `conversation_id` form one conversation, ordered by `turn`. A record without a `history` gets
    the earlier turns of its conversation as its history.
    """
    conversations: dict[object, list[tuple[int, str, dict[str, Any]]]] = {}
    for row, (place, record) in enumerate(records):
        fields = _fields(record)
        name = fields.get("conversation_id", "")
        name = str(int(name) if isinstance(name, float) and name.is_integer() else name).strip()
        conversations.setdefault(name or row, []).append((row, place, fields))
    turns: dict[int, Turn] = {}
    mended = []
    for members in conversations.values():
        numbers = [_turn_number(fields, place) for _, place, fields in members]
        if set(numbers) != {None}:
            known: set[int | None] = {None}
            for number, (_, place, _) in zip(numbers, members, strict=True):
                if number in known:
                    fault = "no turn, and others of its conversation have"
                    if number is not None:
                        fault = f"turn {number}, as another of its conversation has"
                    raise UserError(f"{place} has {fault}. Number each turn once.")
                known.add(number)
            members = [
                member for _, member in sorted(zip(numbers, members, strict=True), key=lambda pair: pair[0] or 0)
            ]
        earlier = ""
        digest = hashlib.blake2b(digest_size=7)
        own = {}
        for order, (row, place, fields) in enumerate(members):
            turn, earlier = _turn(place, fields, order, earlier)
            texts = [text.encode(errors="replace").decode() for text in (turn.context, turn.response)]
            if texts != [turn.context, turn.response]:
                mended.append(place)
            digest.update(json.dumps(texts).encode())
            own[row] = replace(turn, context=texts[0], response=texts[1], prefix_hash=int.from_bytes(digest.digest()))
        turns |= {row: replace(turn, conversation=int.from_bytes(digest.digest())) for row, turn in own.items()}
    if mended:
        warn(f"{len(mended)} turn(s) hold half of a character (a lone surrogate), which is read as '?': {mended[0]}.")
    return [turns[row] for row in range(len(turns))]


def _turn(place: str, fields: dict[str, Any], order: int, earlier: str) -> tuple[Turn, str]:
    """The turn, and the conversation's text up to its end."""
    theirs = not fields.keys() & {"user_input", "ai_response"} and bool(fields.keys() & {"context", "response"})
    message, response = (
        _text(fields, key, place) for key in (("context", "response") if theirs else ("user_input", "ai_response"))
    )
    history = _history(fields, place)
    if _label(fields.get("history")) is not None:
        earlier = "".join(f"{role}: {text}\n" for role, text in history)
    persona = f"persona: {_text(fields, 'persona', place)}\n" if fields.get("persona") else ""
    if persona or earlier:
        context = f"{persona}{earlier}user: {message}"
    else:
        context = message
    require_readable(context, response, place)
    number = _turn_number(fields, place)
    if number is None:
        number = max(order, sum(role == "user" for role, _ in history))
    identity: dict[str, Any] = {key: fields[key] for key in ("id", "conversation_id", "turn") if key in fields}
    level, category, action = (
        _label(fields.get(key)) for key in ("label" if theirs else "risk_level", "category", "action")
    )
    turn = Turn(place, context, response, number, 0, 0, order, identity, level, category, action, theirs)
    return turn, f"{earlier}user: {message}\nai: {response}\n"[-HISTORY_CHARACTERS:]
