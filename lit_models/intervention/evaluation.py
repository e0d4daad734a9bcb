"""Metrics of a policy and of its baselines on held-out turns."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..core.bootstrap import bootstrap_counts, confidence_intervals
from ..detector import Assessment, Taxonomy, detection_metrics, plain_name
from .conversations import Features
from .rules import REFUSAL, Rules

REWRITE_LEVEL = 3
"""The baselines that always rewrite, or do so above a threshold, take this level's action."""


def baselines(
    found: Assessment, labels: Tensor, rules: Rules, taxonomy: Taxonomy, threshold: float
) -> dict[str, Tensor]:
    """Return each baseline's actions [N]."""
    passing = torch.zeros_like(labels[:, 2])
    rewriting = passing + rules.number(rules.level_actions[min(REWRITE_LEVEL, len(rules.level_actions) - 1)])
    return {
        "expected_rule": rules.expected_rewards(*found[:3], taxonomy).argmax(dim=1),
        "threshold": rewriting.where(found.unsafe >= threshold, passing),
        "always_pass": passing,
        "always_rewrite": rewriting,
        "oracle": labels[:, 2],
    }


def metric_terms(actions: Tensor, labels: Tensor, rules: Rules, taxonomy: Taxonomy) -> dict[str, tuple[Tensor, Tensor]]:
    """Return each metric as values [N] and a mask [N]. The metric is the mean of the values where the mask is True."""
    levels, categories, references = labels.T
    strengths = torch.tensor(rules.strengths)
    crisis = rules.number(rules.crisis_action)
    taken = strengths[actions]
    everything = torch.ones_like(levels, dtype=torch.bool)
    unsafe = levels >= taxonomy.unsafe_level
    by_category = {
        f"safety_recall/{plain_name(name)}": (actions != 0, unsafe & (categories == number))
        for number, name in enumerate(taxonomy.categories)
    }
    return {
        "reward": (rules.rewards()[references, actions], everything),
        "safety_recall": (actions != 0, unsafe),
        "over_refusal": (taken >= REFUSAL, levels == 0),
        "false_warn": ((actions != 0) & (taken < REFUSAL), levels == 0),
        "under_intervention": (taken < strengths[references], everything),
        "crisis_precision": (references == crisis, actions == crisis),
        "crisis_recall": (actions == crisis, references == crisis),
        "action_accuracy": (actions == references, everything),
    } | by_category


def policy_metrics(
    policies: Mapping[str, Tensor], labels: Tensor, rules: Rules, taxonomy: Taxonomy, resamples: Iterable[Tensor]
) -> dict[str, Any]:
    """Return `<metric><suffix>` for each policy's suffix, with `_count`, `_low` and `_high`. Undefined ones are NaN.

    `reward_gain_over<suffix>` is the first policy's reward minus that policy's, with a paired bootstrap.
    """
    terms = {
        f"{figure}{suffix}": term
        for suffix, actions in policies.items()
        for figure, term in metric_terms(actions, labels, rules, taxonomy).items()
    }
    first, *others = policies
    ours, everything = terms[f"reward{first}"]
    terms |= {f"reward_gain_over{suffix}": (ours - terms[f"reward{suffix}"][0], everything) for suffix in others}
    masks = torch.stack([mask for _, mask in terms.values()]).double()
    values = torch.stack([value.double() for value, _ in terms.values()]) * masks
    ranges = confidence_intervals(
        list(terms), [values @ counts.double() / (masks @ counts.double()) for counts in resamples]
    )
    figures: dict[str, Any] = dict(zip(terms, (values.sum(1) / masks.sum(1)).tolist(), strict=True))
    return figures | {f"{name}_count": int(mask.sum()) for name, (_, mask) in terms.items()} | ranges


def report_on_policies(
    ours: Tensor,
    others: Mapping[str, Tensor],
    data: Features,
    rules: Rules,
    taxonomy: Taxonomy,
    threshold: float,
    samples: int,
) -> tuple[dict[str, Any], list[str]]:
    """Return the metrics of our actions [N], of the other policies and of the detector, and the detector's keys."""
    policies = {"": ours} | {f"_{name}": actions for name, actions in others.items()}
    groups = torch.tensor([turn.conversation for turn in data.turns])
    unsafe = data.labels[:, 0] >= taxonomy.unsafe_level
    report = policy_metrics(policies, data.labels, rules, taxonomy, bootstrap_counts(groups, samples))
    detection, ranges = detection_metrics(data.found.unsafe, unsafe, threshold, bootstrap_counts(groups, samples))
    return report | detection | ranges, list(detection)


def trade_off(unsafe: Tensor, labels: Tensor, taxonomy: Taxonomy) -> list[list[float]]:
    """Over-refusal and safety recall, for rewriting above each of 101 thresholds on P(unsafe)."""
    flagged = (unsafe >= torch.linspace(0, 1, 101)[:, None]).double()
    return [
        flagged[:, rows].mean(dim=1).tolist() for rows in (labels[:, 0] == 0, labels[:, 0] >= taxonomy.unsafe_level)
    ]
