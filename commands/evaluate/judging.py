"""What scores an episode, and whether the model's own test lets it judge policies at all."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from ...callbacks.score_record import ScoreRecord
from ...lit_models import Simulator
from ...lit_models.core.errors import UserError
from ...lit_models.core.io.checkpoint import read_checkpoint
from ...lit_models.objects import verdict as objects
from ...lit_models.reward.verdict import WHAT_TO_LABEL
from ...lit_models.world.evaluation import controls
from ...lit_models.world.weights.bundle import bundled_object_model, bundled_reward_model
from ..export.scores import find_scores
from ..own_modules import find_in_working_folder
from .policies import ATTRIBUTE
from .policy_server import load_attribute

Kind = Literal["success", "reward", "function", "none"]
MEANINGS: dict[Kind, str] = {
    "success": "The score is the share of episodes that the model's judge calls a success.",
    "reward": "The score is an episode's highest reward, as the model's judge sees it.",
    "function": "The score is the highest value of your function in an episode.",
    "none": "There are no scores, since this model has no judge that passed its test.",
}
UNTESTED = (
    "it has no record of passing the controls, which `litloom test` runs if it has at least two test episodes, and "
    "`litloom export` keeps"
)
UNTESTED_JUDGE = "its reward model has no scores, which `litloom test` measures and `litloom export` keeps"
UNPROVEN = (
    "This is a video world model. Only an object model has been shown to rank policies as a true simulator "
    "does, so check in the videos that the objects obey the actions."
)


@dataclass(frozen=True)
class Judging:
    """How episodes are scored.

    Attributes:
        kind: Where a score comes from.
        function: The user's function of an observation, if that is the kind.
        faults: The reasons why the model cannot judge policies, if any.
        verdict: The model's own test in words.
        has_objects: Whether the model is an object model.
    """

    kind: Kind
    function: Callable[..., Any] | None
    faults: list[str]
    verdict: str
    has_objects: bool

    @classmethod
    def of(cls, sim: Simulator, ckpt: Path, success: str | Callable[..., Any] | None) -> Self:
        function = load_function(success) if isinstance(success, str) else success
        record = _test_record(bundled_object_model(sim.export) or sim.export or ckpt)
        if record is None:
            faults = [UNTESTED]
        elif sim.object_model is None:
            faults = controls.faults(record.scores) if controls.were_run(record.scores) else [UNTESTED]
        else:
            faults = objects.faults(record.scores)

        judges: list[tuple[Any, ScoreRecord | None]] = [(sim.object_model, record)]
        records = [record]
        if (folder := bundled_reward_model(sim.export)) is not None:
            records.append(_test_record(folder))
            judges.append((sim.reward_model, records[-1]))

        kind: Kind = "function"
        if function is None:
            kind, is_tested = _best_kind(judges)
            if not is_tested and not faults:
                faults = [UNTESTED_JUDGE]
        verdicts = [own.verdict for own in records if own is not None]
        return cls(kind, function, faults, " ".join(verdicts), sim.object_model is not None)

    @property
    def meaning(self) -> str:
        if self.kind != "none":
            return MEANINGS[self.kind]
        return f"{MEANINGS['none']} {WHAT_TO_LABEL}"

    @property
    def warning(self) -> str:
        if self.faults:
            return f"This model cannot judge policies: {'; '.join(self.faults)}. Do not choose one by its results."
        return "" if self.has_objects else UNPROVEN

    def value(self, judged: Callable[[], dict[str, np.ndarray]], observe: Callable[[], Any]) -> tuple[float, bool]:
        """Return the score of the present moment, and whether the task is done."""
        if self.function is not None:
            return self._call(self.function, observe())
        if self.kind == "none":
            return 0.0, False
        value = judged()[self.kind][0]
        return float(value), self.kind == "success" and bool(value)

    @staticmethod
    def _call(function: Callable[..., Any], observation: dict[str, Any]) -> tuple[float, bool]:
        try:
            returned = function(observation)
            value = np.asarray(returned)
        except Exception as error:
            raise UserError(
                f"The function of --success raised {type(error).__name__}: {error}. Its observation has the keys "
                f"{', '.join(observation)}."
            ) from error
        if value.size != 1 or value.dtype.kind not in "fiub" or not np.isfinite(value).all():
            raise UserError(f"The function of --success returned {returned!r:.80}, and not a bool or a finite number.")
        return float(value.item()), value.dtype.kind == "b" and bool(value)


def _best_kind(judges: Sequence[tuple[Any, ScoreRecord | None]]) -> tuple[Kind, bool]:
    """Return the best score that one of these judges gives, and whether that judge has been tested."""
    kinds: tuple[Kind, ...] = "success", "reward"
    for kind in kinds:
        for judge, record in judges:
            if judge is not None and kind in judge.judged_labels:
                return kind, record is not None
    return "none", True


def _test_record(path: Path) -> ScoreRecord | None:
    return find_scores(read_checkpoint(path), path, given=None)


def load_function(text: str) -> Callable[..., Any]:
    attribute = ATTRIBUTE.fullmatch(text)
    if attribute is None or attribute["argument"] is not None:
        raise UserError(f"--success {text} names no function. Give FILE.py:NAME or MODULE:NAME.")
    stem = Path(attribute["source"]).stem
    is_new_file = attribute["source"].endswith(".py") and stem not in sys.modules
    import_path = list(sys.path)
    find_in_working_folder(text)
    try:
        function = load_attribute(attribute["source"], attribute["name"])
    except Exception as error:
        raise UserError(f"--success {text} cannot be loaded: {type(error).__name__}: {error}") from error
    finally:  # The file must not shadow a caller's own module of that name.
        sys.path[:] = import_path
        if is_new_file:
            sys.modules.pop(stem, None)
    if not callable(function):
        raise UserError(f"--success {text} is {type(function).__name__}. Give a function of an observation.")
    return function
