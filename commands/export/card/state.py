"""A state model's test in words, for the world model's card and for the end of the demo."""

from collections.abc import Mapping
from typing import Any

GUESSES = {"error_held": "the first state held", "error_last_action": "the last action taken for the state"}
NEGLIGIBLE = 0.05
"""An error below this share of the held state's is harmless, even where the last action is the state exactly."""


def describe_state_scores(scores: Mapping[str, Any]) -> str:
    """`scores` are those of `litloom test`, without their prefix."""
    when = "At the end of a held-out clip"
    if "horizon_seconds" in scores:
        when = f"After {scores['horizon_seconds']:.3g} s of a held-out clip"
    guesses = " and ".join(f"{scores[key]:.3g} for {words}" for key, words in GUESSES.items() if key in scores)
    error = scores["error"]
    text = f"{when}, the state's mean absolute error is {error:.3g} in the data set's units, against {guesses}."
    if scores["error_ratio"] >= 1 and error > NEGLIGIBLE * scores["error_held"]:
        text += " That is no better than guessing, so a policy that reads the state may be misled."
        text += " A state of only the joints' positions (--state-key), or more episodes, may do better."
    return text
