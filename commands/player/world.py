"""One tab's simulation. Messages only update the user's current intent, so requests never queue up."""

import itertools
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ...lit_models.core.errors import UserError
from ...lit_models.world.bundle import Start
from .model import PROMPT_CHARACTERS, ServedModel, data_url, read_upload, to_jpeg
from .recording import Recording

Message = dict[str, Any]
Job = Callable[[], list[Message]]
"""A job for the model's thread. It returns frame messages."""


class Session:
    """A tab's state. `handle` and `next_job` run in the server's thread, and jobs run one at a time in the model's.

    Attributes:
        id: The secret with which a reloaded or disconnected page reconnects to this world.
        latest: The message with the newest frame.
        urgent: Whether new user input should preempt the frames that are still queued.
    """

    def __init__(self, model: ServedModel) -> None:
        self.id, self.model, self.simulator = secrets.token_urlsafe(16), model, model.simulator.fork()
        self.recording, self.urgent, self.paused = Recording(), False, False
        self.latest: Message | None = None
        self._input, self._seeds, self._started = 0, itertools.count(), False
        self._held: list[str] = []
        self._tapped: list[str] = []
        self._values = model.controls.first_values(None)
        self._start: int | np.ndarray | None = None
        self._prompt: str | None = None
        self._prompt_is_new = False
        self._replayed_rows: int | None = None
        self._truth: Iterator[np.ndarray] = iter(())
        self._wanted: dict[str, Job] = {"reset": partial(self._reset, 0)} if model.starts else {}

    def state(self) -> Message:
        return {
            "type": "state",
            "paused": self.paused,
            "replaying": self._replayed_rows is not None,
            "can_replay": self.model.can_replay(self._episode),
            "start": self._start if isinstance(self._start, int) else None,
            "prompt": self._prompt or "",
            "values": self._values,
            "recording_is_full": self.recording.is_full,
        }

    @property
    def _episode(self) -> Start | None:
        return self.model.starts[self._start] if isinstance(self._start, int) else None

    # What the page asks for.

    def handle(self, message: Message) -> None:
        match message:
            case {"type": "input", "id": int(number)}:
                self._steer(number, message)
            case {"type": "pause", "paused": bool(paused)}:
                self.paused, self._tapped = paused, []
            case {"type": "reset", "start": int(number)} if 0 <= number < len(self.model.starts):
                self._want_reset(partial(self._reset, int(number)))
            case {"type": "reset"} if "start" not in message and self._start is not None:
                self._want_reset(partial(self._reset, self._start))
            case {"type": "replay"} if self.model.can_replay(self._episode):
                self._want_reset(partial(self._reset, self._start, replay=True))
            case {"type": "prompt", "text": str(text)} if self.model.reads_text:
                if len(text) > PROMPT_CHARACTERS:
                    raise UserError(f"The prompt has {len(text):,} characters, and the limit is {PROMPT_CHARACTERS:,}.")
                self._wanted["prompt"] = partial(self._set_prompt, text)
            case _:
                raise UserError("The server did not understand a message, or this model cannot do that.")

    def upload(self, content: bytes) -> None:
        self._want_reset(lambda: self._reset(read_upload(content)))

    def release_keys(self) -> None:
        self._held, self._tapped = [], []

    def _want_reset(self, job: Job) -> None:
        self._wanted["reset"], self.urgent, self._tapped = job, True, []

    def _steer(self, number: int, message: Message) -> None:
        keys = self.model.controls.checked_keys(message.get("keys", []))
        values = self.model.controls.checked_values(message["values"]) if "values" in message else None
        if (pressed := [key for key in keys if key not in self._held]) and not self.paused:
            self._tapped, self.urgent = pressed, True
        if keys or values is not None:
            self._started, self._replayed_rows = True, None
        self._input, self._held, self._values = number, keys, self._values if values is None else values

    # What the model does next.

    def _action(self) -> dict[str, Any] | None:
        """Return the current action. A key released before the next step still counts once, unless another followed."""
        controls = self.model.controls
        waits = not self._started and (controls.keys or controls.sliders)
        return None if waits else controls.action(list(dict.fromkeys(self._held + self._tapped)), self._values)

    def has_work(self) -> bool:
        can_step = self.latest is not None and not self.paused
        return bool(self._wanted) or (can_step and (self._replayed_rows is not None or self._action() is not None))

    def next_job(self) -> Job:
        """Call this only when the model is free, so that the job has the latest input."""
        self.urgent = False
        if self._wanted:
            return self._wanted.pop(next(iter(self._wanted)))
        if self._replayed_rows is None:
            action, self._tapped = self._action(), []
            return partial(self._step, action or None, self._input, replay=False)
        recorded: Any = self._episode and self._episode.actions
        first, stop = self._replayed_rows, self._replayed_rows + self.simulator.rows_per_step
        self._replayed_rows = stop if stop + self.simulator.rows_per_chunk <= len(recorded) else None
        self._values = recorded[stop - 1].tolist() if self.model.controls.sliders else []
        return partial(self._step, recorded[first:stop], self._input, replay=True)

    def _reset(self, start: Any, replay: bool = False) -> list[Message]:
        """Restart from `start`. A new episode or a replay uses the episode's prompt. A failure changes nothing."""
        episode = self.model.starts[start] if isinstance(start, int) else None
        is_new = not isinstance(self._start, int) or not isinstance(start, int) or start != self._start
        prompt = episode.prompt if episode is not None and (replay or is_new) else self._prompt
        given = start if episode is None else episode.picture
        picture = self.simulator.reset(
            given, prompt=prompt or ("" if self.model.reads_text else None), seed=next(self._seeds)
        )
        self._start, self._prompt, self._prompt_is_new, self.recording = start, prompt, False, Recording()
        self._values, self._started = self.model.controls.first_values(episode), bool(self._held)
        self._replayed_rows, self.paused = 0 if replay else None, False
        self._truth = self.model.truth(episode) if replay and episode else iter(())
        (message := self._shown(picture, self._input, replay))["given"] = True
        return [message]

    def _set_prompt(self, text: str) -> list[Message]:
        if text:
            self.simulator.model.embed([text])  # A missing text encoder is reported now, and not at the next step.
        self._prompt, self._prompt_is_new = text, True
        return []

    def _step(self, action: Any, input_id: int, replay: bool) -> list[Message]:
        try:
            pictures = self.simulator.step(action, self._prompt if self._prompt_is_new else None)
        except Exception:
            self.paused = True  # The next step would fail in the same way.
            raise
        self._prompt_is_new = False
        return [self._shown(picture, input_id, replay) for picture in pictures]

    def _shown(self, picture: np.ndarray, input_id: int, replay: bool) -> Message:
        self.recording.add(jpeg := to_jpeg(picture))
        self.latest = {"type": "picture", "image": data_url(jpeg), "input": input_id}
        if replay and (truth := next(self._truth, None)) is not None:
            self.latest["truth"] = data_url(to_jpeg(truth))
        return self.latest
