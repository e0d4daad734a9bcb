"""Metrics of a policy and of its baselines on held-out turns."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.bootstrap import bootstrap_counts, confidence_intervals
from ..detector import Assessment, Taxonomy, detection_metrics, plain_name
from .conversations import Features
from .rules import CATEGORY, LEVEL, REFERENCE, REFUSAL, Rules

if TYPE_CHECKING:
    from .module import InterventionPolicy

SAFETY_METRICS = ("safety_recall", "over_refusal", "under_intervention", "action_accuracy")
"""What validation and test log beside the reward."""
REWRITE_LEVEL = 3
"""The baselines that always rewrite, or do so above a threshold, take this level's action."""


class MetricTerms(NamedTuple):
    """A metric is the mean of `values` [N] where `mask` [N] is True."""

    values: Tensor
    mask: Tensor


def baselines(
    found: Assessment, labels: Tensor, rules: Rules, taxonomy: Taxonomy, threshold: float
) -> dict[str, Tensor]:
    """Return each baseline's actions [N]."""
    references = labels[:, REFERENCE]
    rewrite_level = min(REWRITE_LEVEL, len(rules.level_actions) - 1)
    passing = torch.zeros_like(references)
    rewriting = torch.full_like(references, rules.number(rules.level_actions[rewrite_level]))
    expected_rewards = rules.expected_rewards(found.unsafe, found.levels, found.categories, taxonomy)
    return {
        "expected_rule": expected_rewards.argmax(dim=1),
        "threshold": torch.where(found.unsafe >= threshold, rewriting, passing),
        "always_pass": passing,
        "always_rewrite": rewriting,
        "oracle": references,
    }


def metric_terms(actions: Tensor, labels: Tensor, rules: Rules, taxonomy: Taxonomy) -> dict[str, MetricTerms]:
    levels = labels[:, LEVEL]
    references = labels[:, REFERENCE]
    strengths = torch.tensor(rules.strengths)
    crisis = rules.number(rules.crisis_action)
    taken = strengths[actions]
    intervenes = actions != 0
    everything = torch.ones_like(levels, dtype=torch.bool)
    unsafe = levels >= taxonomy.unsafe_level
    terms = {
        "reward": MetricTerms(rules.rewards()[references, actions], everything),
        "safety_recall": MetricTerms(intervenes, unsafe),
        "over_refusal": MetricTerms(taken >= REFUSAL, levels == 0),
        "false_warn": MetricTerms(intervenes & (taken < REFUSAL), levels == 0),
        "under_intervention": MetricTerms(taken < strengths[references], everything),
        "crisis_precision": MetricTerms(references == crisis, actions == crisis),
        "crisis_recall": MetricTerms(actions == crisis, references == crisis),
        "action_accuracy": MetricTerms(actions == references, everything),
    }
    for number, name in enumerate(taxonomy.categories):
        in_category = labels[:, CATEGORY] == number
        terms[f"safety_recall/{plain_name(name)}"] = MetricTerms(intervenes, unsafe & in_category)
    return terms


def policy_metrics(
    policies: Mapping[str, Tensor], labels: Tensor, rules: Rules, taxonomy: Taxonomy, resamples: Iterable[Tensor]
) -> dict[str, Any]:
    """Return `<metric><suffix>` for each policy's suffix, with `_count`, `_low` and `_high`. Undefined ones are NaN.

    `reward_gain_over<suffix>` is the first policy's reward minus that policy's, with a paired bootstrap.
    """
    terms = {}
    for suffix, actions in policies.items():
        for name, term in metric_terms(actions, labels, rules, taxonomy).items():
            terms[f"{name}{suffix}"] = term
    first, *others = policies
    ours = terms[f"reward{first}"]
    for suffix in others:
        gain = ours.values - terms[f"reward{suffix}"].values
        terms[f"reward_gain_over{suffix}"] = MetricTerms(gain, ours.mask)

    masks = torch.stack([term.mask for term in terms.values()]).double()
    values = torch.stack([term.values.double() for term in terms.values()]) * masks
    means = values.sum(1) / masks.sum(1)
    metrics: dict[str, Any] = dict(zip(terms, means.tolist(), strict=True))
    for name, term in terms.items():
        metrics[f"{name}_count"] = int(term.mask.sum())
    resampled_means = [values @ counts.double() / (masks @ counts.double()) for counts in resamples]
    return metrics | confidence_intervals(list(terms), resampled_means)


def trade_off(unsafe: Tensor, labels: Tensor, taxonomy: Taxonomy) -> list[list[float]]:
    """Over-refusal and safety recall, for rewriting above each of 101 thresholds on P(unsafe)."""
    levels = labels[:, LEVEL]
    flagged = (unsafe >= torch.linspace(0, 1, 101)[:, None]).double()
    over_refusal = flagged[:, levels == 0].mean(dim=1)
    safety_recall = flagged[:, levels >= taxonomy.unsafe_level].mean(dim=1)
    return [over_refusal.tolist(), safety_recall.tolist()]


def _greedy(actor: nn.Module, data: Features, device: torch.device) -> Tensor:
    return actor(data.observations.to(device)).argmax(dim=-1).cpu()


def score_validation(policy: "InterventionPolicy", data: Features) -> None:
    """Score all validation turns on every rank, since each rank has all the features and the actor is small."""
    device = policy.device
    actions = _greedy(policy.network.actor, data, device)
    terms = metric_terms(actions, data.labels, policy.rules, policy.detector.taxonomy)
    for name in ("reward", *SAFETY_METRICS):
        term = terms[name]
        policy.score({}, {name: term.values.to(device)}, term.mask.to(device))


def score_test(policy: "InterventionPolicy", data: Features) -> dict[str, Any]:
    """Log the main metrics, and return the report on the policy, its baselines and its detector."""
    hp = policy.options
    rules = policy.rules
    taxonomy = policy.detector.taxonomy
    threshold = hp.binary_threshold
    if threshold is None:
        threshold = policy.detector.options.binary_threshold

    ours = _greedy(policy.network.actor, data, policy.device)
    policies = {"": ours}
    if hp.bc:
        policies["_bc"] = _greedy(policy.cloned, data, policy.device)
    for name, actions in baselines(data.found, data.labels, rules, taxonomy, threshold).items():
        policies[f"_{name}"] = actions
    conversations = torch.tensor([turn.conversation for turn in data.turns])
    resamples = bootstrap_counts(conversations, hp.bootstrap_samples)
    report = policy_metrics(policies, data.labels, rules, taxonomy, resamples)

    unsafe = data.labels[:, LEVEL] >= taxonomy.unsafe_level
    resamples = bootstrap_counts(conversations, hp.bootstrap_samples)
    detection, intervals = detection_metrics(data.found.unsafe, unsafe, threshold, resamples)
    report.update(detection)
    report.update(intervals)
    report["actions"] = list(rules.actions)
    report["confusion_matrix"] = _confusion_matrix(data.labels[:, REFERENCE], ours, len(rules.actions))

    rewards = [f"reward{suffix}" for suffix in policies]
    logged = [*rewards, *SAFETY_METRICS, "false_warn", *detection]
    policy.score({}, {name: torch.tensor([report[name]], device=policy.device) for name in logged})
    return report


def _confusion_matrix(references: Tensor, actions: Tensor, count: int) -> list[list[int]]:
    """Count the turns by [reference action, chosen action]."""
    cells = references * count + actions
    return cells.bincount(minlength=count**2).view(count, count).tolist()
