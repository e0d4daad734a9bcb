"""One tab's simulation. Messages only update the user's current intent, so requests never queue up."""

import itertools
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ...lit_models.core.errors import UserError
from ...lit_models.world.rendering.images import resized_pixels, scaled_to_area, size_of
from ...lit_models.world.weights.bundle import Start
from .keys import MOVE_KEYS
from .model import PROMPT_CHARACTERS, ServedModel, data_url, to_jpeg
from .recording import Recordings
from .steering import Steering
from .walk import Camera, latent_labels

SHOWN_AREA = 360 * 480
"""All cameras together are drawn with at most this many pixels, so that a laptop keeps up with the robot's rate."""

Message = dict[str, Any]
Job = Callable[[], list[Message]]
"""A job for the model's thread. It returns frame messages."""
Beginning = int | np.ndarray | dict[str, np.ndarray]
"""The index of one of the model's starts, an uploaded picture, or one for each camera."""


class Session:
    """A tab's state. `handle` and `next_job` run in the server's thread, and jobs run one at a time in the model's.

    Attributes:
        id: The secret with which a reloaded or disconnected page reconnects to this world.
        latest: The message with the newest frame.
        urgent: Whether new user input should preempt the frames that are still queued.
    """

    def __init__(self, model: ServedModel) -> None:
        self.id = secrets.token_urlsafe(16)
        self.model = model
        self.simulator = model.simulator.fork()
        self.steering = Steering(model.controls)
        self.recordings = Recordings()
        self.latest: Message | None = None
        self.urgent = False
        self.paused = False
        self._chunk_seconds = self.simulator.pictures_per_chunk / self.simulator.fps
        self._seeds = itertools.count()
        self._start: Beginning | None = None
        self._chosen: Beginning | None = None  # It becomes `_start` when its reset has run.
        self._views: dict[str, np.ndarray] = {}
        self._camera = Camera.at_start(model.origin, None, None)
        self._prompt = model.tasks[0] if model.tasks else ""
        self._prompt_is_new = False
        self._replayed_rows: int | None = None
        self._truth: Iterator[np.ndarray] = iter(())
        self._wanted: dict[str, Job] = {}
        if model.starts:
            self._chosen = 0
            self._wanted["reset"] = partial(self._reset, 0)

    def state(self) -> Message:
        walk = self.recordings.latest
        start_index = self._start if isinstance(self._start, int) else None
        return {
            "type": "state",
            "input": self.steering.input,
            "paused": self.paused,
            "replaying": self._replayed_rows is not None,
            "can_replay": self.model.can_replay(self._episode),
            "start": start_index,
            "uploaded_views": list(self._views),
            "prompt": self._prompt,
            "values": self.steering.values,
            "at_wall": self._is_at_wall(),
            "is_far": self._replayed_rows is None and self._camera.is_beyond(self.model.usual_distance),
            "walk": walk.number,
            "walk_is_over": walk is not self.recordings.current,
            "recording_is_full": self.recordings.current.is_full,
        }

    @property
    def _episode(self) -> Start | None:
        return self._episode_of(self._start)

    def _episode_of(self, start: Beginning | None) -> Start | None:
        if not isinstance(start, int):
            return None
        return self.model.starts[start]

    # What the page asks for.

    def handle(self, message: Message) -> None:
        match message:
            case {"type": "input", "id": int(number)}:
                self._steer(number, message)
            case {"type": "pause", "paused": bool(paused)}:
                self.paused = paused
                self.steering.forget_taps()
            case {"type": "reset", "start": int(number)} if 0 <= number < len(self.model.starts):
                self._want_reset(int(number))
            case {"type": "reset"} if "start" not in message and self._chosen is not None:
                self._want_reset(self._chosen)
            case {"type": "replay"} if self._can_replay_chosen():
                assert self._chosen is not None
                self._want_reset(self._chosen, replay=True)
            case {"type": "prompt", "text": str(text)} if self.model.reads_text:
                if len(text) > PROMPT_CHARACTERS:
                    raise UserError(f"The prompt has {len(text):,} characters, and the limit is {PROMPT_CHARACTERS:,}.")
                self._wanted["prompt"] = partial(self._set_prompt, text)
            case _:
                raise UserError("The server did not understand a message, or this model cannot do that.")

    def _can_replay_chosen(self) -> bool:
        return self.model.can_replay(self._episode_of(self._chosen))

    def upload(self, picture: np.ndarray, view: str | None = None) -> None:
        """Start from a picture. One camera's picture waits until there is one of each camera."""
        views = self.model.views
        if view is None:
            if views and picture.shape[:2] != self.simulator.size:
                raise UserError(f"This model sees {len(views)} cameras, so upload a picture for each of them.")
            self._want_reset(picture)
            return
        if view not in views:
            raise UserError("The model has no such camera, so reload the page.")
        self._views[view] = picture
        if len(self._views) == len(views):
            self._want_reset(dict(self._views))

    def _want_reset(self, start: Beginning, replay: bool = False) -> None:
        self._chosen = start
        self._wanted["reset"] = partial(self._reset, start, replay)
        self.urgent = True
        self.paused = False
        self.steering.stop_settling()

    def _steer(self, number: int, message: Message) -> None:
        steers, presses_key = self.steering.update(number, message)
        if steers:
            self._replayed_rows = None
        if self.paused:
            self.steering.forget_taps()
        elif presses_key:
            self.urgent = True

    # What the model does next.

    def _labels(self, label: int) -> list[int]:
        """Return the commands of the next step's latent frames."""
        latents = self.simulator.rows_per_step // self.model.origin.rows_per_latent
        return [label] * latents

    def _is_at_wall(self) -> bool:
        camera_keys = self.model.controls.camera
        if camera_keys is None:
            return False
        label = camera_keys.action(self.steering.keys)
        return label is not None and self._camera.meets_wall(self._labels(label))

    def _action(self) -> dict[str, Any] | None:
        """Return the current action, or None to wait. A wall stops the camera's move, but not its turn."""
        if not self.steering.is_active:
            return None
        keys = self.steering.keys
        if self._is_at_wall():
            keys = [key for key in keys if key not in MOVE_KEYS]
        return self.model.controls.action(keys, self.steering.values)

    def has_work(self) -> bool:
        if self._wanted:
            return True
        if self.latest is None or self.paused:
            return False
        return self._replayed_rows is not None or self._action() is not None

    def next_job(self) -> Job:
        """Call this only when the model is free, so that the job has the latest input."""
        self.urgent = False
        if self._wanted:
            oldest = next(iter(self._wanted))
            return self._wanted.pop(oldest)
        if self._replayed_rows is not None:
            return self._replay_job(self._replayed_rows)
        action = self._action()
        labels = []
        if not action:  # A model without controls has an empty action.
            action = None
        elif "camera" in action:
            labels = self._labels(action["camera"])
        self.steering.stepped(self._chunk_seconds)
        return partial(self._step, action, labels, self.steering.input, None)

    def _replay_job(self, first: int) -> Job:
        recorded = self._recorded_actions()
        stop = first + self.simulator.rows_per_step
        rows = recorded[first:stop]
        if stop + self.simulator.rows_per_chunk <= len(recorded):
            self._replayed_rows = stop
        else:
            self._replayed_rows = None
        if self.model.controls.sliders:
            self.steering.values = rows[-1].tolist()
        labels = []
        if self.model.controls.camera:
            labels = latent_labels(rows, self.model.origin)
        return partial(self._step, rows, labels, self.steering.input, first)

    def _recorded_actions(self) -> np.ndarray:
        episode = self._episode
        assert episode is not None
        assert episode.actions is not None
        return episode.actions

    def _reset(self, start: Beginning, replay: bool = False) -> list[Message]:
        """Restart from `start`. A new episode or a replay uses the episode's prompt. A failure changes nothing."""
        episode = self._episode_of(start)
        prompt = self._prompt
        if episode is not None and episode.prompt is not None and (replay or episode is not self._episode):
            prompt = episode.prompt
        given = start if episode is None else episode
        try:
            if not prompt:
                prompt = self.model.default_prompt()
            picture = self.simulator.reset(given, prompt=prompt, seed=next(self._seeds))
        except Exception:
            self._chosen = self._start
            raise
        self._start = start
        self._camera = Camera.at_start(self.model.origin, self.model.room, episode)
        self._prompt = prompt
        self._prompt_is_new = False
        replayed_rows = 0 if replay else None
        self._replayed_rows = replayed_rows
        self._truth = iter(())
        if replay and episode is not None:
            self._truth = self.model.truth(episode)
        self.steering.values = self.model.controls.first_values(episode)
        self.recordings.restart()
        message = self._shown(picture, self.steering.input, replayed_rows)
        message["given"] = True
        return [message]

    def _set_prompt(self, text: str) -> list[Message]:
        text = text.strip()
        if not text:
            text = self.model.default_prompt()
        if text:
            self.simulator.model.embed([text])  # A missing text encoder is reported now, and not at the next step.
        self._prompt = text
        self._prompt_is_new = True
        return []

    def _step(self, action: Any, labels: list[int], input_id: int, replayed_rows: float | None) -> list[Message]:
        """Take a step. In a replay, `replayed_rows` is how many of the episode's actions came before it."""
        new_prompt = self._prompt if self._prompt_is_new else None
        try:
            pictures = self.simulator.step(action, new_prompt)
        except Exception:
            self.paused = True  # The next step would fail in the same way.
            raise
        self._prompt_is_new = False
        self._camera = self._camera.after(labels)
        messages = []
        for picture in pictures:
            if replayed_rows is not None:
                replayed_rows += len(action) / len(pictures)
            messages.append(self._shown(picture, input_id, replayed_rows))
        return messages

    def _shown(self, frame: np.ndarray, input_id: int, replayed_rows: float | None) -> Message:
        renderer = self.simulator.renderer
        if self.simulator.runs_objects and self.simulator.pictures_per_chunk == 1:  # It draws the latest frame itself.
            picture = self.simulator.observe()[self.model.origin.camera_names[0]]
            picture = resized_pixels(picture, scaled_to_area(size_of(picture), SHOWN_AREA))
        else:
            picture, _ = renderer.video_frame(frame, SHOWN_AREA // len(renderer.cameras))
        jpeg = to_jpeg(picture)
        self.recordings.current.add(jpeg)
        message: Message = {"type": "picture", "image": data_url(jpeg), "input": input_id}
        if replayed_rows is not None:
            rows_per_second = self.simulator.rows_per_chunk / self._chunk_seconds
            message["replay"] = {
                "seconds": replayed_rows / rows_per_second,
                "duration": len(self._recorded_actions()) / rows_per_second,
            }
            truth = next(self._truth, None)
            if truth is not None:
                message["truth"] = data_url(to_jpeg(resized_pixels(truth, size_of(picture))))
        self.latest = message
        return message
