"""The results of `evaluate` as plain data, which is written as JSON, printed, and shown on the page."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from ...lit_models.world.weights.evaluation_starts import EvaluationStart
from ..export.card.markdown import counted
from .intervals import interval, paired_difference
from .judging import Judging
from .trials import Outcome

OFTEN_OUT_OF_RANGE = 0.2
FEWEST_STARTS = 6
TRUST_THE_ORDER = "Trust the order more than the scores, which are not the rates that the robot would reach."
Results = dict[str, Any]


def summarize(
    model: str, judging: Judging, starts: Sequence[EvaluationStart], steps: int, outcomes: Sequence[Outcome]
) -> Results:
    """The policies are listed from the best to the worst, with the controls among them."""
    finished = [outcome for outcome in outcomes if outcome.failure is None]
    comparisons = []
    if judging.kind != "none":
        finished.sort(key=lambda outcome: (-np.mean(outcome.scores), outcome.is_control))
        comparisons = [_compared(better, worse) for better, worse in combinations(finished, 2)]
    policies = [_described(outcome, judging) for outcome in finished]
    failed = [outcome for outcome in outcomes if outcome.failure is not None]
    can_judge = not judging.faults and judging.kind != "none"
    return {
        "model": model,
        "can_judge": can_judge,
        "ranking": [policy["name"] for policy in policies if can_judge and not policy["is_control"]],
        "score": judging.kind,
        "score_meaning": judging.meaning,
        "warnings": _warnings(judging, policies, comparisons),
        "model_verdict": judging.verdict,
        "steps": steps,
        "episodes": [start.episode for start in starts],
        "policies": policies,
        "comparisons": comparisons,
        "failed": [{"name": one.name, "reason": one.failure, "traceback": one.traceback} for one in failed],
    }


def _described(outcome: Outcome, judging: Judging) -> dict[str, Any]:
    entry = {
        "name": outcome.name,
        "is_control": outcome.is_control,
        "out_of_range": outcome.actions_out_of_range / outcome.actions,
    }
    if judging.kind == "none":
        return entry
    return {**entry, **interval(np.array(outcome.scores))._asdict(), "scores": outcome.scores}


def _compared(better: Outcome, worse: Outcome) -> dict[str, Any]:
    difference, is_clear = paired_difference(np.array(better.scores), np.array(worse.scores))
    return {"better": better.name, "worse": worse.name, **difference._asdict(), "is_clear": is_clear}


def _warnings(judging: Judging, policies: Sequence[Results], comparisons: Sequence[Results]) -> list[str]:
    warnings = []
    if judging.warning:
        warnings.append(judging.warning)
    if comparisons and len(policies[0]["scores"]) < FEWEST_STARTS:
        warnings.append(f"With fewer than {FEWEST_STARTS} starts, no difference can be called and no interval holds.")
    own = [policy for policy in policies if not policy["is_control"]]
    controls = {policy["name"] for policy in policies if policy["is_control"]}
    clear = {(pair["better"], pair["worse"]) for pair in comparisons if pair["is_clear"]}
    beats_controls = [all((policy["name"], control) in clear for control in controls) for policy in own]
    if own and comparisons and not any(beats_controls):
        warnings.append(
            "No policy is clearly better than both the idle and the random one, so their order means little. Give "
            "more starts or --steps, and check that the policies read the data set's keys and return its units."
        )
    for policy in own:
        if policy["out_of_range"] > OFTEN_OUT_OF_RANGE:
            warnings.append(
                f"{policy['out_of_range']:.0%} of the actions of {policy['name']} lie far outside the recorded range, "
                "and were clipped to it. Check that it returns the data set's units."
            )
    return warnings


def unclear_rivals(results: Results, name: str) -> list[str]:
    """Return the policies from which this one differs too little to call."""
    pairs = [(pair["better"], pair["worse"]) for pair in results["comparisons"] if not pair["is_clear"]]
    return [worse if better == name else better for better, worse in pairs if name in (better, worse)]


def places(results: Results) -> dict[str, int]:
    """Return each ranked policy's place. Policies with equal scores share one."""
    means = {policy["name"]: policy["mean"] for policy in results["policies"] if policy["name"] in results["ranking"]}
    return {name: 1 + sum(other > mean for other in means.values()) for name, mean in means.items()}


def _short(score: float) -> str:
    if abs(score) < 10:
        return f"{score:z.3f}"
    return f"{score:.4g}"


def as_text(results: Results) -> str:
    lines = [
        f"{counted(len(results['episodes']), 'start')}, of up to {results['steps']} steps. {results['score_meaning']}"
    ]
    if results["score"] != "none":
        width = max(len(policy["name"]) for policy in results["policies"])
        lines += ["", f"    {'policy':<{width}}   score  95% interval      too close to call"]
        for policy in results["policies"]:
            place = places(results).get(policy["name"], "")
            bounds = f"{_short(policy['low'])} to {_short(policy['high'])}"
            rivals = ", ".join(unclear_rivals(results, policy["name"]))
            lines.append(
                f"{place:>2}  {policy['name']:<{width}}  {_short(policy['mean']):>6}  {bounds:<16}  {rivals}".rstrip()
            )
    if results["can_judge"]:
        lines += ["", TRUST_THE_ORDER]
    lines += [f"\n{failed['name']} failed: {failed['reason']}." for failed in results["failed"]]
    lines += [f"\n{warning}" for warning in results["warnings"]]
    return "\n".join(lines)
