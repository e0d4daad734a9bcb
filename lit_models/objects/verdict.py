"""An object model's held-out scores in words, and whether they let it judge policies."""

import math
from collections.abc import Mapping

from ..reward import describe_judge

LEAST_GAIN_DB = 8.0
"""The pictures must beat the empty background by this much, which explains 84% of what differs from it."""
MOST_ERROR_RATIO = 0.5
LEAST_MARGIN = 0.25
"""The recorded actions must make this much more progress than each control."""
CONTROLS = {"progress_idle": "an idle robot", "progress_wrong": "another episode's actions"}


def faults(scores: Mapping[str, float]) -> list[str]:
    """Return the reasons why a model with these scores, whose keys have no prefix, cannot judge policies."""
    if not all(math.isfinite(scores[key]) for key in ("psnr", "object_error_ratio", "progress_recorded")):
        return ["its predictions are not finite"]
    found = []
    if scores["psnr"] < scores["psnr_background"] + LEAST_GAIN_DB:
        found.append("its pictures miss too much of what the camera sees")
    if scores["object_error_ratio"] > MOST_ERROR_RATIO:
        found.append("its objects do not follow the actions closely enough")
    for key, name in CONTROLS.items():
        if key not in scores:
            found.append(f"it was not tested under {name}")
        elif scores["progress_recorded"] < max(0, scores[key]) + LEAST_MARGIN:
            found.append(f"the recorded actions do little better in it than {name}")
    return found


def verdict(scores: Mapping[str, float], seconds: float | None) -> str:
    after = "At the end of a clip" if seconds is None else f"After {seconds:.3g} s"
    controls = [f"{scores[key]:z.0%} under {name}" for key, name in CONTROLS.items() if key in scores]
    text = (
        f"The pictures score {scores['psnr']:.1f} dB, against {scores['psnr_background']:.1f} dB for the background. "
        f"{after} an object is {scores['object_error']:.2g} pixels off, against {scores['object_error_held']:.2g} if "
        f"it were held still. Over whole episodes the objects go {scores['progress_recorded']:z.0%} of the way to "
        f"where they really ended, against {' and '.join(controls)}."
    )
    found = faults(scores)
    if found:
        return f"{text} It cannot judge policies: {'; '.join(found)}."
    return f"{text} It passes the controls for judging policies. {describe_judge(scores)}"
