"""The page's keys and sliders for a model, and how their state is converted to an action."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations, count
from typing import Any, NamedTuple

import numpy as np

from ...lit_models.core.errors import UserError
from ...lit_models.world.actions import ActionReader
from ...lit_models.world.bundle import Start
from ...lit_models.world.cameras import ACTION_LABELS, command_label, label_name


class Key(NamedTuple):
    """A button. `codes` are the keyboard's keys for it, as in JavaScript's `KeyboardEvent.code`."""

    id: str
    label: str
    codes: list[str]


_CAMERA_CODES = {"w": "KeyW", "a": "KeyA", "s": "KeyS", "d": "KeyD"}
_CAMERA_CODES |= {way: f"Arrow{way.title()}" for way in ("left", "right", "up", "down")}
_GAME_CODES = {
    "(move)?forward": ["KeyW", "ArrowUp"],
    "(move)?back(ward)?": ["KeyS", "ArrowDown"],
    "(move|strafe)left": ["KeyA"],
    "(move|strafe)right": ["KeyD"],
    "(turn|push)?left": ["ArrowLeft", "KeyA"],
    "(turn|push)?right": ["ArrowRight", "KeyD"],
    "(move|look)?up": ["ArrowUp", "KeyW"],
    "(move|look)?down": ["ArrowDown", "KeyS"],
    "attack|fire|shoot|jump": ["Space"],
    "use|toggle|interact": ["KeyE"],
}
"""The usual keys of games, by an action's name in lower case and without separators."""
_NO_OPERATION = "noop|none|nothing|stay|wait|idle"


class CameraKeys:
    """Camera controls: WASD moves and the arrow keys turn.

    Only commands that occur in the training data are offered.
    """

    def __init__(self, labels: Sequence[int] | None) -> None:
        self.labels = set(range(ACTION_LABELS) if labels is None else labels)
        names = {word: label_name(command_label(word)) for word in _CAMERA_CODES}
        trained = [word for word in names if any(_includes(label, word) for label in self.labels)]
        spare = {"w": ["ArrowUp"] * ("up" not in trained), "s": ["ArrowDown"] * ("down" not in trained)}
        self.keys = [Key(word, names[word], [_CAMERA_CODES[word], *spare.get(word, [])]) for word in trained]

    def action(self, held: Sequence[str]) -> int | None:
        """Return the trained command that matches the most held keys, preferring recent ones.

        Return None if no command matches and the data has no "stand still" command.
        """
        latest_first = [word for word in reversed(held) if word in _CAMERA_CODES]
        for size in reversed(range(len(latest_first) + 1)):
            for words in combinations(latest_first, size):
                with suppress(UserError):  # Opposite keys.
                    if (label := command_label("+".join(words))) in self.labels:
                        return label
        return None


def _includes(label: int, word: str) -> bool:
    own = command_label(word)
    code, part = (label // 9, own // 9) if own >= 9 else (label % 9, own)
    return code == part or code in {1: (5, 6), 2: (7, 8), 3: (5, 7), 4: (6, 8)}[part]


class GameKeys:
    """One key per action dimension, for binary actions.

    Args:
        names: The names of the dimensions.
        exclusive: Whether at most one dimension is 1 at a time.
        can_rest: Whether the data has all-zero actions.
        taken: Key codes that are already bound.
    """

    def __init__(self, names: Sequence[str], exclusive: bool, can_rest: bool, taken: Sequence[str] = ()) -> None:
        plain = [re.sub(r"[\W_]", "", name.lower()) for name in names]
        idle = [column for column, name in enumerate(plain) if re.fullmatch(_NO_OPERATION, name)]
        self.exclusive, self.width = exclusive, len(names)
        self.idle = idle[:1] if idle or can_rest else None
        codes: dict[int, list[str]] = {column: [] for column in range(len(names)) if column not in idle[:1]}
        used, digits = set(taken), count(1)
        for choice in range(2):
            for pattern, usual in _GAME_CODES.items():
                for column in (column for column in codes if re.fullmatch(pattern, plain[column])):
                    codes[column] += [code for code in usual[choice : choice + 1] if code not in used]
                    used.update(codes[column])
        for own in codes.values():
            if not own and (digit := next(digits)) < 10:
                own.append(f"Digit{digit}")
        self.keys = [Key(str(column), names[column], own) for column, own in codes.items()]

    def action(self, held: Sequence[str]) -> np.ndarray | None:
        columns = [int(key) for key in held if key.isdecimal()]
        if not columns and self.idle is None:
            return None
        row = np.zeros(self.width, np.float32)
        row[(columns[-1:] if self.exclusive else columns) or self.idle] = 1
        return row


class Controls:
    """All of a model's controls: camera keys, and either game keys or sliders."""

    def __init__(self, reader: ActionReader, names: Sequence[str] | None, starts: Sequence[Start]) -> None:
        self.width = width = reader.width
        names = names if names and len(names) == width else [f"action {column}" for column in range(width)]
        low, high = reader.range or (np.full(width, -1.0), np.ones(width))
        self.camera = CameraKeys(reader.origin.labels) if reader.commands else None
        self.keys = list(self.camera.keys) if self.camera else []
        self.game: GameKeys | None = None
        self.sliders: list[dict[str, Any]] = []
        recorded = [start.actions for start in starts if width and start.actions is not None]
        if recorded and np.isin(np.vstack([*recorded, low, high]), (0, 1)).all() and (high > low).any():
            pressed, taken = np.vstack(recorded).sum(axis=1), [code for key in self.keys for code in key.codes]
            self.game = GameKeys(names, pressed.max() <= 1, pressed.min() == 0, taken)
            self.keys += self.game.keys
        else:
            ranges = zip(names, low.tolist(), high.tolist(), strict=True)
            self.sliders = [{"name": name, "low": least, "high": most} for name, least, most in ranges]

    def first_values(self, start: Start | None) -> list[float]:
        """Return the sliders' initial values: the episode's first action, or else the middle of each range."""
        if self.sliders and start is not None and start.actions is not None and len(start.actions):
            return start.actions[0].tolist()
        return [(slider["low"] + slider["high"]) / 2 for slider in self.sliders]

    def checked_keys(self, keys: Any) -> list[str]:
        known = [key.id for key in self.keys]
        if not isinstance(keys, list) or any(key not in known for key in keys):
            raise UserError(f"The keys must be a list of some of {known}.")
        return list(dict.fromkeys(keys))

    def checked_values(self, values: Any) -> list[float]:
        """Validate slider values from the page, and clamp them to the sliders' ranges."""
        numbers = isinstance(values, list) and all(type(v) in (int, float) and abs(v) < 1e30 for v in values)
        if not numbers or len(values) != len(self.sliders):
            raise UserError(f"The values must be a list of {len(self.sliders)} finite numbers.")
        return [min(max(v, own["low"]), own["high"]) for v, own in zip(values, self.sliders, strict=True)]

    def action(self, held: Sequence[str], values: Sequence[float]) -> dict[str, Any] | None:
        """Return the action for `Simulator.step`, or None to wait if no key applies and there is no idle action."""
        parts: dict[str, Any] = {"camera": self.camera.action(held)} if self.camera else {}
        if self.width:
            parts["action"] = self.game.action(held) if self.game else np.array(values, np.float32)
        return None if any(part is None for part in parts.values()) else parts
