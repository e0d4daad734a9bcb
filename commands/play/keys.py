"""The keys of a camera or of a game, and the action that a set of held keys stands for."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ...lit_models.core.errors import UserError
from ...lit_models.world.geometry.cameras import ACTION_LABELS, MOVES, TURNS, command_label, label_name


class Key(NamedTuple):
    """A button. `codes` are the keyboard's keys for it, as in JavaScript's `KeyboardEvent.code`."""

    id: str
    label: str
    codes: list[str]


MOVE_KEYS = ("w", "a", "s", "d")
_CAMERA_CODES = {
    "w": "KeyW",
    "a": "KeyA",
    "s": "KeyS",
    "d": "KeyD",
    "left": "ArrowLeft",
    "right": "ArrowRight",
    "up": "ArrowUp",
    "down": "ArrowDown",
}
_SPARE_ARROWS = {"w": "up", "s": "down"}
"""A camera that cannot turn up or down moves with those arrows."""
_GAME_CODES = {
    "(move|go)?forward": ["KeyW", "ArrowUp"],
    "(move|go)?back(ward)?": ["KeyS", "ArrowDown"],
    "(move|strafe)left": ["KeyA", "ArrowLeft"],
    "(move|strafe)right": ["KeyD", "ArrowRight"],
    "(turn|push|go)?left": ["ArrowLeft", "KeyA"],
    "(turn|push|go)?right": ["ArrowRight", "KeyD"],
    "(move|look|go)?up": ["ArrowUp", "KeyW"],
    "(move|look|go)?down": ["ArrowDown", "KeyS"],
    "attack|fire|shoot|jump": ["Space"],
    "use|toggle|interact": ["KeyE"],
}
"""The usual keys of games, by an action's name in lower case and without separators."""
_SPARE_CODES = [f"Digit{digit}" for digit in "1234567890"] + [f"Key{letter}" for letter in "FGHJKLCVBNM"]
_NO_OPERATION = "noop|none|(do)?nothing|stay|wait|idle|standstill"
_ATARI_ACTION = "(UP|DOWN)?(RIGHT|LEFT)?(FIRE)?"
MOST_KEYS_AT_ONCE = 10


def _subsets(held: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Yield the subsets of the held keys, the largest first, and among equals those with the latest keys first."""
    latest_first = list(reversed(held))[:MOST_KEYS_AT_ONCE]
    for size in reversed(range(len(latest_first) + 1)):
        yield from combinations(latest_first, size)


class CameraKeys:
    """Camera controls: WASD moves and the arrow keys turn.

    Only commands that occur in the training data are offered.
    """

    def __init__(self, labels: Sequence[int] | None) -> None:
        if labels is None:
            labels = range(ACTION_LABELS)
        self.labels = set(labels)
        trained = [word for word in _CAMERA_CODES if any(_includes(label, word) for label in self.labels)]
        self.keys: list[Key] = []
        for word in trained:
            codes = [_CAMERA_CODES[word]]
            if word in _SPARE_ARROWS and _SPARE_ARROWS[word] not in trained:
                codes.append(_CAMERA_CODES[_SPARE_ARROWS[word]])
            self.keys.append(Key(word, label_name(command_label(word)), codes))

    def action(self, held: Sequence[str]) -> int | None:
        """Return the trained command that matches the most held keys, preferring recent ones.

        Return None if no command matches and the data has no "stand still" command.
        """
        for words in _subsets([word for word in held if word in _CAMERA_CODES]):
            with suppress(UserError):  # Opposite keys.
                label = command_label("+".join(words))
                if label in self.labels:
                    return label
        return None


def _includes(label: int, word: str) -> bool:
    """Return whether a command moves or turns as this key does, alone or as part of a diagonal."""
    move, turn = divmod(label, len(TURNS))
    key_move, key_turn = divmod(command_label(word), len(TURNS))
    if word in MOVE_KEYS:
        return MOVES[key_move] in MOVES[move].split()
    return TURNS[key_turn] in TURNS[turn].split()


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _buttons_of(name: str, names: Collection[str]) -> list[str]:
    """Split the name of a discrete action into its buttons, as in `RIGHTFIRE`, `FORWARD+LEFT` and `right A`."""
    atari = re.fullmatch(_ATARI_ACTION, name, re.IGNORECASE)
    if name and atari:
        return [button for button in atari.groups() if button]
    joined = [part.strip() for part in name.split("+")]
    if len(joined) > 1 and all(joined):
        return joined
    words = re.split(r"[\s_,]+", name)
    if all(word in names for word in words):
        return words
    return [name]


class GameKeys:
    """The keys of binary actions. A discrete action that names several buttons is played by holding their keys.

    Args:
        names: The names of the dimensions.
        exclusive: Whether at most one dimension is 1 at a time.
        can_rest: Whether the data has all-zero actions.
        taken: Key codes that are already bound.
        unused: The dimensions that are never 1 in the training data, and so get no key.
    """

    def __init__(
        self,
        names: Sequence[str],
        exclusive: bool,
        can_rest: bool,
        taken: Sequence[str] = (),
        unused: Collection[int] = (),
    ) -> None:
        self.exclusive = exclusive
        self.width = len(names)
        columns = [column for column in range(len(names)) if column not in unused]
        no_operations = [column for column in columns if re.fullmatch(_NO_OPERATION, _plain(names[column]))]
        idle = no_operations[:1]
        buttons_of_column = {}
        for column in columns:
            if column in idle:
                continue
            if exclusive:
                buttons_of_column[column] = _buttons_of(names[column], names)
            else:
                buttons_of_column[column] = [names[column]]

        # A key's id is the dimension that it sets alone. A button that occurs only in combinations has none.
        labels = {str(column): buttons[0] for column, buttons in buttons_of_column.items() if len(buttons) == 1}
        id_of_label = {label: key for key, label in labels.items()}
        self._columns: dict[frozenset[str], list[int]] = {}
        """The dimensions that each set of held keys turns on."""
        for column, buttons in buttons_of_column.items():
            if len(buttons) == 1:
                keys = [str(column)]
            else:
                keys = [id_of_label.get(label, f"button {label}") for label in buttons]
            labels.update(zip(keys, buttons, strict=True))
            self._columns.setdefault(frozenset(keys), [column])
        if idle or can_rest:
            self._columns[frozenset()] = idle
        self.keys = _bound(labels, taken)

    def action(self, held: Sequence[str]) -> np.ndarray | None:
        """Return the action's row, or None if no key is held and the game has no action for that."""
        known = {key.id for key in self.keys}
        held = [key for key in held if key in known]
        if not held:
            columns = self._columns.get(frozenset())
        elif self.exclusive:
            columns = self._best_match(held)
        else:
            columns = [int(key) for key in held]
        if columns is None:
            return None
        row = np.zeros(self.width, np.float32)
        row[columns] = 1
        return row

    def _best_match(self, held: Sequence[str]) -> list[int]:
        """Choose the action with the most held keys, or else the simplest one that has the latest key."""
        for keys in map(frozenset, _subsets(held)):
            if keys and keys in self._columns:
                return self._columns[keys]
        with_latest_key = [keys for keys in self._columns if held[-1] in keys]
        simplest = min(with_latest_key, key=len)
        return self._columns[simplest]


def _bound(labels: dict[str, str], taken: Sequence[str]) -> list[Key]:
    """Give every button its usual key, then its second choice where that is free, and the others a spare key."""
    keys = [Key(key, label, []) for key, label in labels.items()]
    used = set(taken)
    for choice in range(2):
        for pattern, usual in _GAME_CODES.items():
            if choice >= len(usual):
                continue
            code = usual[choice]
            for key in keys:
                if code not in used and re.fullmatch(pattern, _plain(key.label)):
                    key.codes.append(code)
                    used.add(code)
    unbound = [key for key in keys if not key.codes]
    for key, code in zip(unbound, _SPARE_CODES, strict=False):
        key.codes.append(code)
    return keys
