"""Running one policy from every start, and keeping its scores and a few videos."""

import math
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...datamodules.formats.video_files import write_video
from ...lit_models import Simulator
from ...lit_models.world.inference.robot_state import STATE_KEY
from ...lit_models.world.inference.worlds import open_worlds
from ...lit_models.world.rendering.images import resized_pixels, scaled_to_area, size_of
from ...lit_models.world.rendering.renderer import tiled
from ...lit_models.world.weights.evaluation_starts import EvaluationStart
from .judging import Judging
from .policies import Policy, PolicyFailure

VIDEO_AREA = 192 * 256
MOST_VIDEO_FPS = 10
RANGE_MARGIN = 0.25
"""An action counts as out of range if it lies beyond the recorded range by this share of that range's width."""
NORMALIZED_LIMIT = 4.0


@dataclass
class Outcome:
    """What came of one policy.

    Attributes:
        name: The policy's name.
        is_control: Whether it is the idle or the random policy.
        scores: Each start's score.
        videos: An mp4 of each of the first few starts.
        actions: How many rows it played.
        actions_out_of_range: How many of those were far outside the recorded range.
        largest_action: The largest magnitude of any number in them.
        failure: Why it has no result, if so.
        traceback: The policy's own traceback, if it raised an exception.
    """

    name: str
    is_control: bool = False
    scores: list[float] = field(default_factory=list)
    videos: list[bytes] = field(default_factory=list)
    actions: int = 0
    actions_out_of_range: int = 0
    largest_action: float = 0.0
    failure: str | None = None
    traceback: str = ""


class Trials:
    """Every policy gets the same starts, the same number of steps, and the same seed for each start."""

    def __init__(
        self, sim: Simulator, starts: Sequence[EvaluationStart], judging: Judging, steps: int, videos: int, seed: int
    ) -> None:
        self.sim = sim
        self.starts = starts
        self.judging = judging
        self.steps = steps
        self.videos = videos
        self.seed = seed
        self._worlds = open_worlds(sim, 1)
        self._rows_per_frame = math.ceil(sim.rows_per_second / MOST_VIDEO_FPS)
        self._observation: dict[str, np.ndarray] | None = None

    def run(self, policy: Policy, outcome: Outcome, on_episode: Callable[[], object]) -> None:
        """Fill in the outcome. Raise `PolicyFailure` with the start and the step at which the policy failed."""
        for number, start in enumerate(self.starts):
            self._episode(policy, outcome, number, start)
            on_episode()

    def _episode(self, policy: Policy, outcome: Outcome, number: int, start: EvaluationStart) -> None:
        seed = (self.seed * len(self.starts) + number) % 2**31
        self._worlds.reset({0: start}, {0: seed})
        self._observation = None
        frames = [self._frame()] if number < self.videos else None
        waiting: deque[np.ndarray] = deque()
        best = -math.inf
        step = 0

        def observe() -> dict[str, Any]:
            return {**{key: values.copy() for key, values in self._observe().items()}, "task": start.task}

        try:
            policy.reset(start, seed)
            for step in range(self.steps):
                if not waiting:
                    waiting.extend(self._checked(policy.act(observe)))
                self._step(waiting.popleft(), outcome)
                score, is_done = self.judging.value(self._worlds.judged, observe)
                best = max(best, score)
                if frames is not None and (is_done or (step + 1) % self._rows_per_frame == 0):
                    frames.append(self._frame())
                if is_done:
                    break
        except PolicyFailure as failure:
            where = f"at step {step + 1} from start {number + 1}"
            if start.episode is not None:
                where += f" (episode {start.episode})"
            raise PolicyFailure(f"{where}, {failure}", failure.traceback) from None
        outcome.scores.append(best)
        if frames is not None:
            outcome.videos.append(self._encoded(frames))

    def looks_normalized(self, outcome: Outcome) -> bool:
        """Return whether a policy's actions were all tiny, where the recorded ones are in pixels or degrees."""
        recorded = self.sim.action_reader.range
        if recorded is None or outcome.is_control or outcome.failure is not None:
            return False
        return 0 < outcome.largest_action <= NORMALIZED_LIMIT and np.abs(recorded).max() > 10 * NORMALIZED_LIMIT

    def _checked(self, action: np.ndarray) -> np.ndarray:
        width = self.sim.action_reader.width
        if action.ndim not in (1, 2) or action.shape[-1] != width or not action.size:
            raise PolicyFailure(f"it returned the shape {list(action.shape)}, and not [{width}] or [rows, {width}]")
        if not (np.abs(action) < np.finfo(np.float32).max).all():
            raise PolicyFailure("it returned NaN or infinity")
        return action.astype(np.float32).reshape(-1, width)

    def _step(self, row: np.ndarray, outcome: Outcome) -> None:
        outcome.actions += 1
        outcome.largest_action = max(outcome.largest_action, float(np.abs(row).max()))
        if self.sim.action_reader.range is not None:
            low, high = self.sim.action_reader.range
            margin = np.where(high > low, RANGE_MARGIN * (high - low), np.inf)
            outcome.actions_out_of_range += bool(((row < low - margin) | (row > high + margin)).any())
        self._worlds.step(row[None])
        self._observation = None

    def _observe(self) -> dict[str, np.ndarray]:
        if self._observation is None:
            self._observation = {key: values[0] for key, values in self._worlds.observe().items()}
        return self._observation

    def _frame(self) -> np.ndarray:
        cameras = [pixels for key, pixels in self._observe().items() if key != STATE_KEY]
        return tiled([resized_pixels(pixels, scaled_to_area(size_of(pixels), VIDEO_AREA)) for pixels in cameras])

    def _encoded(self, frames: Sequence[np.ndarray]) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "episode.mp4")
            write_video(path, frames, self.sim.rows_per_second / self._rows_per_frame)
            return path.read_bytes()
