"""Which conversations a model and its ancestors have trained on, validated on, and kept for `test`."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from ..core.errors import warn
from .turns import Turn


class Role(IntEnum):
    """A conversation that has had several roles keeps the lowest."""

    TRAIN = 0
    VAL = 1
    TEST = 2


_KEYS = {Role.TRAIN: "trained_on", Role.VAL: "held_back", Role.TEST: "kept_for_test"}


@dataclass(frozen=True)
class DialogueSplit:
    """The record of a split, which checkpoints keep.

    Attributes:
        conversations: The role of each `Turn.conversation`.
        turns: The role of each `Turn.text_hash` that only one conversation has. It recognises a conversation that has
            been cut short, reformatted, or edited in its later turns.
        common_turns: The same for those that several have, such as a greeting. They recognise a conversation only
            by its last turn, since it then holds nothing new.
        is_released: Whether version 0.2 stored the record. That kept nothing for `test`, and did not list a policy's
            validation conversations.
    """

    conversations: Mapping[int, Role] = field(default_factory=dict)
    turns: Mapping[int, Role] = field(default_factory=dict)
    common_turns: Mapping[int, Role] = field(default_factory=dict)
    is_released: bool = False

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> "DialogueSplit":
        return cls(
            conversations=_from_lists(header),
            turns=_from_lists(header["turns"]),
            common_turns=_from_lists(header["common_turns"]),
            is_released=header[_KEYS[Role.TEST]] is None,
        )

    def header(self) -> dict[str, Any]:
        header: dict[str, Any] = _to_lists(self.conversations)
        header["turns"] = _to_lists(self.turns)
        header["common_turns"] = _to_lists(self.common_turns)
        if self.is_released:
            header[_KEYS[Role.TEST]] = None
        return header

    def roles(self, turns: Iterable[Turn]) -> dict[int, Role]:
        """Return the role of each of these conversations that is recorded, or that begins as a recorded one does."""
        exact = {}
        beginnings = []
        for turn in turns:
            if turn.conversation in self.conversations:
                exact[turn.conversation] = self.conversations[turn.conversation]
                continue
            text = turn.text_hash
            found = [self.conversations.get(turn.prefix_hash), self.turns.get(text)]
            if turn.is_last:
                found.append(self.common_turns.get(text))
            beginnings += [(turn.conversation, role) for role in found if role is not None]
        return _lowest(beginnings) | exact

    def has_validated_on(self, turns: Iterable[Turn]) -> bool:
        """Return whether most of these conversations served for validation."""
        turns = list(turns)
        validated = sum(role == Role.VAL for role in self.roles(turns).values())
        return 2 * validated > len({turn.conversation for turn in turns})

    def with_turns(self, train: Sequence[Turn], val: Sequence[Turn], test: Sequence[Turn]) -> "DialogueSplit":
        """Return the record with a run's split added."""
        used = [*train, *val, *test]
        conversations = list(self.conversations.items())
        for role, part in ((Role.TRAIN, train), (Role.VAL, val), (Role.TEST, test)):
            conversations += [(turn.conversation, role) for turn in part]
        conversations += self.roles(used).items()
        roles = _lowest(conversations)

        pairs = {(turn.text_hash, turn.conversation) for turn in used}
        counts = Counter(text for text, _ in pairs)
        turns = list(self.turns.items())
        common_turns = list(self.common_turns.items())
        for text, conversation in pairs:
            if counts[text] == 1:
                turns.append((text, roles[conversation]))
            else:
                common_turns.append((text, roles[conversation]))
        return DialogueSplit(roles, _lowest(turns), _lowest(common_turns))


def split_conversations(
    turns: Sequence[Turn],
    val_fraction: float,
    test_fraction: float,
    known: Mapping[int, Role],
    not_for_test: Container[int] = (),
) -> tuple[list[Turn], list[Turn], list[Turn]]:
    """Return the turns for training, validation and test.

    The `known` conversations keep their roles, unless a fraction of 0 gives them to training. A held-out part stays as
    it is, so that scores stay comparable, unless it has less than half of its share. Then it gets the new conversations
    with the lowest hashes, so that neither order nor seed matters.
    """
    names = sorted({turn.conversation for turn in turns})
    fractions = {Role.VAL: val_fraction, Role.TEST: test_fraction}
    roles = {name: known[name] for name in names if name in known}
    for name, role in roles.items():
        if not fractions.get(role):
            roles[name] = Role.TRAIN
    for role, fraction in fractions.items():
        counts = Counter(roles.values())
        if role == Role.TEST:
            total = len(names)
        else:
            total = len(names) - counts[Role.TEST]
        wanted = max(1, round(fraction * total))
        if fraction and 2 * counts[role] < wanted:
            new = [name for name in names if name not in roles]
            # Conversations that were added are meant to be trained on, so at most half of them are taken.
            if counts[Role.TRAIN]:
                spare = (len(new) + 1) // 2
            else:
                spare = max(0, len(new) - 1)
            eligible = [name for name in new if role == Role.VAL or name not in not_for_test]
            taken = min(wanted - counts[role], spare)
            for name in eligible[:taken]:
                roles[name] = role
    parts: dict[Role, list[Turn]] = {role: [] for role in Role}
    for turn in turns:
        parts[roles.get(turn.conversation, Role.TRAIN)].append(turn)
    return parts[Role.TRAIN], parts[Role.VAL], parts[Role.TEST]


def without_held_out(turns: Sequence[Turn], held_out: Iterable[Turn], known: Mapping[int, Role]) -> list[Turn]:
    """Leave out the conversations that a validation or test file has too, unless they have trained, or are all."""
    names = {turn.conversation for turn in held_out if known.get(turn.conversation) != Role.TRAIN}
    others = [turn for turn in turns if turn.conversation not in names]
    if not others:
        return list(turns)
    return others


def warn_of_used(split: DialogueSplit, model: str, turns: Sequence[Turn], role: Role, name: object) -> None:
    """Warn if turns that the user gave for `role` have had an earlier one, so that they are not held out."""
    roles = split.roles(turns)
    used = sum(roles.get(turn.conversation, role) < role for turn in turns)
    if used:
        verbs = "trained or validated" if role == Role.TEST else "trained"
        warn(f"The {model} has {verbs} on {used} of the {len(turns)} turns of {name}, so they are not held out.")


def _lowest(pairs: Iterable[tuple[int, Role]]) -> dict[int, Role]:
    roles: dict[int, Role] = {}
    for name, role in pairs:
        roles[name] = min(role, roles.get(name, role))
    return roles


def _from_lists(lists: Mapping[str, Any]) -> dict[int, Role]:
    pairs = []
    for role, key in _KEYS.items():
        names = lists.get(key) or ()
        pairs += [(name, role) for name in names]
    return _lowest(pairs)


def _to_lists(roles: Mapping[int, Role]) -> dict[str, list[int]]:
    lists = {}
    for role, key in _KEYS.items():
        lists[key] = sorted(name for name, own in roles.items() if own == role)
    return lists
