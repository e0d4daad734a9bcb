"""The page's keys and sliders for a model, and how their state is converted to an action."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...lit_models import Simulator
from ...lit_models.core.errors import UserError
from ...lit_models.world.weights.bundle import Start
from .keys import CameraKeys, GameKeys, Key

WAIT = Key("wait", "let time pass", ["KeyX"])
LITTLE_TRAVEL = 1 / 3
"""A slider moves little if an episode covers less of its range than this share of what it covers of the busiest's."""
_VELOCITY = re.compile(r"(?<![a-z])(vel|velocity|velocities|speed|delta)(?![a-z])", re.IGNORECASE)


class Slider(NamedTuple):
    """One dimension of an action.

    Attributes:
        name: The data set's name for it.
        low: Its lowest value in training.
        high: Its highest value in training.
        minimum: The slider's left end, which is below `low` if a start's recorded actions are.
        maximum: The slider's right end.
        moves_little: Whether it changes far less than others within an episode. That only puts it last on the page.
        is_velocity: Whether 0 stands still, so that it returns to 0 when it is let go.
    """

    name: str
    low: float
    high: float
    minimum: float
    maximum: float
    moves_little: bool
    is_velocity: bool


class PlayerControls:
    """All of a model's controls: camera keys, and either game keys or sliders.

    The kind of control comes from the training statistics, since an export may have no recorded actions.
    """

    def __init__(self, simulator: Simulator, names: Sequence[str] | None, starts: Sequence[Start]) -> None:
        reader = simulator.action_reader
        self.width = reader.width
        self.camera: CameraKeys | None = None
        self.keys: list[Key] = []
        if reader.commands:
            self.camera = CameraKeys(reader.origin.labels)
            self.keys += self.camera.keys
        self.game: GameKeys | None = None
        self.sliders: list[Slider] = []
        self._usual_values: list[float] = []
        if self.width:
            self._add_vector_controls(simulator, names, starts)
        if self.keys and self.action([], self._usual_values) is not None:
            self.keys.append(WAIT)

    def _add_vector_controls(self, simulator: Simulator, names: Sequence[str] | None, starts: Sequence[Start]) -> None:
        if not names or len(names) != self.width:
            names = [f"action {column + 1}" for column in range(self.width)]
        if simulator.action_reader.range:
            low, high = simulator.action_reader.range
        else:
            low = np.full(self.width, -1.0)
            high = np.ones(self.width)
        normalizer = simulator.model.normalizer
        mean = normalizer.action_mean[-self.width :].float().numpy(force=True)
        std = normalizer.action_std[-self.width :].float().numpy(force=True)
        recorded = [start.actions for start in starts if start.actions is not None and len(start.actions)]
        if _is_binary(low, high, mean, std):
            exclusive, can_rest = _how_buttons_combine(mean, recorded)
            taken = []
            for key in self.keys:
                taken += key.codes
            unused = np.flatnonzero(high == 0).tolist()
            self.game = GameKeys(names, exclusive, can_rest, taken, unused)
            self.keys += self.game.keys
            return
        every_value = np.vstack([low, high, *recorded])
        minimum = every_value.min(axis=0)
        maximum = every_value.max(axis=0)
        travel = simulator.model.origin.to_dict().get("action_travel")
        moves_little = _moves_little(high - low, travel, recorded)
        for column, name in enumerate(names):
            has_both_signs = bool(low[column] < 0 < high[column])
            slider = Slider(
                name=name,
                low=low[column].item(),
                high=high[column].item(),
                minimum=minimum[column].item(),
                maximum=maximum[column].item(),
                moves_little=moves_little[column].item(),
                is_velocity=has_both_signs and _VELOCITY.search(name) is not None,
            )
            self.sliders.append(slider)
        self._usual_values = mean.clip(low, high).tolist()

    def first_values(self, start: Start | None) -> list[float]:
        """Return the sliders' initial values: the episode's first action, or else the mean action of training."""
        if self.sliders and start is not None and start.actions is not None and len(start.actions):
            return start.actions[0].tolist()
        return self._usual_values

    def at_rest(self, values: Sequence[float]) -> list[float]:
        """Return the values under which the robot stays where it is."""
        resting = list(values)
        for column, slider in enumerate(self.sliders):
            if slider.is_velocity:
                resting[column] = 0.0
        return resting

    def checked_keys(self, keys: Any) -> list[str]:
        known = [key.id for key in self.keys]
        if not isinstance(keys, list) or any(key not in known for key in keys):
            raise UserError(f"The keys must be a list of some of {known}.")
        return list(dict.fromkeys(keys))

    def moved_values(self, values: Sequence[float], moved: Any) -> list[float]:
        """Return `values` with the page's changes. `moved` has a number for each moved slider, and else None."""
        if not isinstance(moved, list) or len(moved) != len(self.sliders) or not all(map(_is_number_or_none, moved)):
            raise UserError(f"The values must be a list of {len(self.sliders)} finite numbers or nulls.")
        changed = list(values)
        for column, slider in enumerate(self.sliders):
            if moved[column] is not None:
                changed[column] = min(max(moved[column], slider.minimum), slider.maximum)
        return changed

    def action(self, held: Sequence[str], values: Sequence[float]) -> dict[str, Any] | None:
        """Return the action for `Simulator.step`, or None to wait if no key applies and there is no idle action."""
        parts: dict[str, Any] = {}
        if self.camera:
            parts["camera"] = self.camera.action(held)
        if self.game:
            parts["action"] = self.game.action(held)
        elif self.width:
            parts["action"] = np.array(values, np.float32)
        if any(part is None for part in parts.values()):
            return None
        return parts


def _is_number_or_none(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and abs(value) < 1e30)


def _is_binary(low: np.ndarray, high: np.ndarray, mean: np.ndarray, std: np.ndarray) -> bool:
    """Values from 0 to 1 with mean p have the variance p(1 − p) only if each is 0 or 1."""
    varies = high > low
    if not varies.any() or not np.isin([low, high], (0, 1)).all():
        return False
    varies &= (mean > 0) & (mean < 1)  # The statistics come from a sample of the rows, which can miss a rare action.
    variance = std[varies] ** 2
    p = mean[varies]
    return bool(np.all(variance > 0.99 * p * (1 - p)))


def _how_buttons_combine(mean: np.ndarray, recorded: Sequence[np.ndarray]) -> tuple[bool, bool]:
    """Return whether at most one dimension is 1 at a time, and whether all can be 0."""
    if abs(mean.sum() - 1) < 1e-4:  # One-hot.
        return True, False
    if not recorded:
        return False, True
    pressed = np.vstack(recorded).sum(axis=1)
    return bool(pressed.max() <= 1), bool(pressed.min() == 0)


def _moves_little(widths: np.ndarray, travel: Any, recorded: Sequence[np.ndarray]) -> np.ndarray:
    """`travel` is each dimension's median range within an episode, if training recorded that."""
    if travel is None and recorded:
        travel = np.median([np.ptp(rows, axis=0) for rows in recorded], axis=0)
    if travel is None:
        return widths == 0
    divisors = np.where(widths > 0, widths, np.inf)
    share = np.minimum(np.divide(travel, divisors), 1)
    return (widths == 0) | (share < LITTLE_TRAVEL * share.max())
