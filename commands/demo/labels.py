"""Whether the demo's data set has labels that can teach a reward model."""

from dataclasses import dataclass

from ...datamodules.fingerprints import short_hash
from ...datamodules.reward.labels import read_labels, teachable_from_pictures
from ...datamodules.sources import LeRobotSet, Source
from ...lit_models.core.errors import UserError
from ...lit_models.reward.verdict import CANNOT_TEACH

FEWEST_EPISODES = 10
FEWEST_OF_EACH_OUTCOME = 15
"""A fifth of them test, and a judge is trusted on success only with three of each."""


@dataclass(frozen=True)
class LabelChoice:
    """A hash that changes when the labels do, and the reason why they cannot teach a reward model, if there is one."""

    digest: str
    fault: str | None


def choose_labels(source: Source, episodes: list[int]) -> LabelChoice | None:
    """Return None for data that no policy can be run on."""
    if not isinstance(source, LeRobotSet) or not source.action_keys:
        return None
    try:
        labels = read_labels(source, episodes)
    except UserError as error:
        return LabelChoice("", str(error))
    digest = short_hash(b"".join(values.tobytes() for own in labels.values() for values in own.values()))
    names = teachable_from_pictures(list(labels.values()))
    if not names:
        return LabelChoice(digest, CANNOT_TEACH)
    if names == ["success"]:
        successes = sum(bool((own["success"] == 1).any()) for own in labels.values())
        failures = len(labels) - successes
        if min(successes, failures) < FEWEST_OF_EACH_OUTCOME:
            return LabelChoice(
                digest,
                f"Learning and testing success takes {FEWEST_OF_EACH_OUTCOME} successful and as many failed episodes, "
                f"and there are {successes} and {failures}. Record more.",
            )
    if len(labels) < FEWEST_EPISODES:
        return LabelChoice(digest, f"Learning a reward takes {FEWEST_EPISODES} episodes, not {len(labels)}.")
    return LabelChoice(digest, None)
