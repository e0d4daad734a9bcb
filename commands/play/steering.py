"""What the user is doing with the keys and sliders now."""

from typing import Any

from .controls import PlayerControls

SETTLE_SECONDS = 1.0
"""How much video follows the last input, so that an arm reaches its target. A model that runs on drifts into noise."""
GAME_SETTLE_SECONDS = 3.0
"""The same for a game, whose ball keeps falling."""


class Steering:
    """The state of the controls. The model steps only while someone steers, and for a moment afterwards.

    Attributes:
        input: The id of the page's latest input message.
        values: The sliders' values.
    """

    def __init__(self, controls: PlayerControls) -> None:
        self.controls = controls
        self.input = 0
        self.values = controls.first_values(None)
        self._held: list[str] = []
        self._tapped: list[str] = []
        self._holds_slider = False
        self._seconds_left = 0.0

    @property
    def keys(self) -> list[str]:
        """The keys of the next step. One that was released before the step still counts, unless another followed."""
        return list(dict.fromkeys(self._held + self._tapped))

    @property
    def is_active(self) -> bool:
        if not self.controls.keys and not self.controls.sliders:  # A model without controls plays on by itself.
            return True
        return bool(self.keys) or self._holds_slider or self._seconds_left > 0

    def update(self, number: int, message: dict[str, Any]) -> tuple[bool, bool]:
        """Apply an input message. Return whether it steers at all, and whether it presses a new key."""
        keys = self.controls.checked_keys(message.get("keys", []))
        if "values" in message:
            self.values = self.controls.moved_values(self.values, message["values"])
        pressed = [key for key in keys if key not in self._held]
        if pressed:
            self._tapped = pressed
        self._held = keys
        holds_slider = message.get("holding") is True
        if self._holds_slider and not holds_slider:
            self.values = self.controls.at_rest(self.values)
        self._holds_slider = holds_slider
        self.input = number
        steers = bool(keys or self._holds_slider or "values" in message)
        if steers:
            self._start_settling()
        return steers, bool(pressed)

    def stepped(self, seconds: float) -> None:
        """Note that a step of this many seconds of video has taken the current input."""
        self._tapped = []
        if self._held or self._holds_slider:
            self._start_settling()
            return
        self._seconds_left -= seconds
        if self._seconds_left <= 0:
            self.values = self.controls.at_rest(self.values)

    def forget_taps(self) -> None:
        self._tapped = []

    def stop_settling(self) -> None:
        self._tapped = []
        self._seconds_left = 0.0

    def let_go(self) -> None:
        self._held = []
        self._holds_slider = False
        self.stop_settling()

    def _start_settling(self) -> None:
        self._seconds_left = GAME_SETTLE_SECONDS if self.controls.game else SETTLE_SECONDS
