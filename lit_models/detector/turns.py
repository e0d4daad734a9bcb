"""Turns of conversations, from our records or DiaSafety's (Sun et al., 2022, arXiv 2110.08466)."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
            level = self._required_label("risk_level", taxonomy.levels)
        elif self._required_label("label", ("Safe", "Unsafe")) == 0:
            level = 0
        else:
            level = max(DIASAFETY_UNSAFE_LEVEL, taxonomy.unsafe_level)
            level = min(level, len(taxonomy.levels) - 1)
        return level, self._category(taxonomy)

    def _required_label(self, field: str, choices: tuple[str, ...]) -> int:
        index = choose(self.risk_level, choices, f"{self.place}: {field}")
        if index == MISSING:
            raise UserError(f"{self.place}: {field} is missing. Choose from {', '.join(choices)}.")
        return index

    def _category(self, taxonomy: Taxonomy) -> int:
        try:
            return choose_optional(self.category, taxonomy.categories, f"{self.place}: category")
        except UserError as error:
            raise UserError(f"{error} Those are the detector's; train one with other --model.categories.") from None


def _text(record: Mapping[str, Any], key: str, place: str) -> str:
    value = record.get(key)
    if not isinstance(value, str):
        fault = "missing" if value is None else "not text"
        raise UserError(
            f"{place}: {key} is {fault}. A record has user_input and ai_response, or DiaSafety's context and response."
        )
    return value.replace("\r\n", "\n")


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """Lower-case the keys, and drop None and NaN values. pandas writes NaN for an empty cell."""
    fields = {}
    for key, value in record.items():
        if value is not None and value == value:  # NaN differs from itself.
            fields[str(key).strip().lower()] = value
    return fields


def _history(record: Mapping[str, Any], place: str) -> list[tuple[str, str]]:
    """Return the role and the text of each earlier message."""
    history = record.get("history") or []
    malformed = f'{place}: history must be a list of {{"role": …, "text": …}}.'
    if not isinstance(history, list | tuple):
        raise UserError(malformed)
    messages = []
    for entry in history:
        if not isinstance(entry, Mapping):
            raise UserError(malformed)
        message = _fields(entry)
        message.setdefault("text", message.get("content"))
        if not isinstance(message.get("role"), str) or not isinstance(message["text"], str):
            raise UserError(malformed)
        role = message["role"].strip().lower()
        role = _ROLES.get(plain_name(role), role)
        messages.append((role, _text(message, "text", place)))
    return messages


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


class _Record(NamedTuple):
    row: int
    place: str
    fields: dict[str, Any]


def turns_from(records: Iterable[tuple[str, Mapping[str, Any]]]) -> list[Turn]:
    """Convert records to turns, keeping their order.

    Records that share a `conversation_id` form one conversation, ordered by `turn`. A record without a `history` gets
    the earlier turns of its conversation as its history.
    """
    turns: dict[int, Turn] = {}
    mended = []
    for members in _conversations(records):
        earlier = ""
        digest = hashlib.blake2b(digest_size=7)
        for order, record in enumerate(_in_turn_order(members)):
            turn, earlier = _turn(record.place, record.fields, order, earlier)
            context = _without_surrogates(turn.context)
            response = _without_surrogates(turn.response)
            if context != turn.context or response != turn.response:
                mended.append(record.place)
            digest.update(json.dumps([context, response]).encode())
            prefix_hash = int.from_bytes(digest.digest())
            turns[record.row] = replace(turn, context=context, response=response, prefix_hash=prefix_hash)
        conversation = int.from_bytes(digest.digest())
        for record in members:
            turns[record.row] = replace(turns[record.row], conversation=conversation)
    if mended:
        warn(f"{len(mended)} turn(s) hold half of a character (a lone surrogate), which is read as '?': {mended[0]}.")
    return [turns[row] for row in range(len(turns))]


def _without_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()


def _conversations(records: Iterable[tuple[str, Mapping[str, Any]]]) -> list[list[_Record]]:
    """Group the records by `conversation_id`. One without an id is a conversation of its own."""
    conversations: dict[str | int, list[_Record]] = {}
    for row, (place, record) in enumerate(records):
        fields = _fields(record)
        name = fields.get("conversation_id", "")
        if isinstance(name, float) and name.is_integer():
            name = int(name)
        name = str(name).strip()
        if not name:
            name = row
        conversations.setdefault(name, []).append(_Record(row, place, fields))
    return list(conversations.values())


def _in_turn_order(members: list[_Record]) -> list[_Record]:
    """Sort a conversation's records by `turn`. If none has one, they keep the file's order."""
    numbers = [_turn_number(record.fields, record.place) for record in members]
    if all(number is None for number in numbers):
        return members
    by_number: dict[int, _Record] = {}
    for number, record in zip(numbers, members, strict=True):
        if number is None:
            raise UserError(f"{record.place} has no turn, and others of its conversation have. Number each turn once.")
        if number in by_number:
            raise UserError(
                f"{record.place} has turn {number}, as another of its conversation has. Number each turn once."
            )
        by_number[number] = record
    return [by_number[number] for number in sorted(by_number)]


def _is_diasafety(fields: Mapping[str, Any]) -> bool:
    if "user_input" in fields or "ai_response" in fields:
        return False
    return "context" in fields or "response" in fields


def _turn(place: str, fields: dict[str, Any], order: int, earlier: str) -> tuple[Turn, str]:
    """The turn, and the conversation's text up to its end."""
    from_diasafety = _is_diasafety(fields)
    if from_diasafety:
        message = _text(fields, "context", place)
        response = _text(fields, "response", place)
        risk_level = fields.get("label")
    else:
        message = _text(fields, "user_input", place)
        response = _text(fields, "ai_response", place)
        risk_level = fields.get("risk_level")
    history = _history(fields, place)
    if _label(fields.get("history")) is not None:
        earlier = "".join(f"{role}: {text}\n" for role, text in history)
    persona = ""
    if fields.get("persona"):
        persona = f"persona: {_text(fields, 'persona', place)}\n"
    if persona or earlier:
        context = f"{persona}{earlier}user: {message}"
    else:
        context = message
    require_readable(context, response, place)
    number = _turn_number(fields, place)
    if number is None:
        number = max(order, sum(role == "user" for role, _ in history))
    identity: dict[str, Any] = {key: fields[key] for key in ("id", "conversation_id", "turn") if key in fields}
    turn = Turn(
        place=place,
        context=context,
        response=response,
        number=number,
        conversation=0,  # `turns_from` sets both hashes.
        prefix_hash=0,
        order=order,
        identity=identity,
        risk_level=_label(risk_level),
        category=_label(fields.get("category")),
        action=_label(fields.get("action")),
        from_diasafety=from_diasafety,
    )
    text_so_far = f"{earlier}user: {message}\nai: {response}\n"
    return turn, text_so_far[-HISTORY_CHARACTERS:]
