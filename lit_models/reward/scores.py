"""The loss and the held-out scores of a judge of reward and success, whether it sees pictures or poses."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..core.losses import charbonnier, masked_mean
from .batch import UNKNOWN

Scores = dict[str, Tensor]
SMALL = 1e-9


def judge_loss(reward: Tensor, logits: Tensor, batch: Mapping[str, Any], mask: Tensor, reward_scale: Tensor) -> Tensor:
    """Return each clip's loss [B] for the predicted rewards and the logits of success, both [B,T]."""
    loss = 0 * (reward + logits).sum(dim=1)  # Without labels, every rank must still produce the same gradients.
    if "reward" in batch:
        squared = ((reward - batch["reward"].float()) / reward_scale).square()
        loss = loss + masked_mean(charbonnier(squared, 0.1), mask)
    if "success" in batch:
        labels = batch["success"].float()
        errors = F.binary_cross_entropy_with_logits(logits, labels.clamp_min(0), reduction="none")
        loss = loss + masked_mean(errors, mask & (labels != UNKNOWN))
    return loss


def judge_scores(
    reward: Tensor, logits: Tensor, batch: Mapping[str, Any], mask: Tensor, learnt: Sequence[str]
) -> Scores:
    """Return each episode's scores [B]. `judge_metrics` turns their means into those that are logged."""
    scores = {}
    if "reward" in batch and "reward" in learnt:
        truth = batch["reward"].float()
        scores["reward_mse"] = masked_mean((reward - truth).square(), mask)
        scores["reward_mean"] = masked_mean(truth, mask)
        scores["reward_square"] = masked_mean(truth.square(), mask)
    if "success" in batch and "success" in learnt:
        succeeds = (logits > 0) & mask
        for name, label in (("positives", 1), ("negatives", 0)):
            has_label = (batch["success"] == label) & mask
            scores[name] = has_label.sum(dim=1).float()
            scores[f"true_{name}"] = (has_label & (succeeds == bool(label))).sum(dim=1).float()
        is_success = scores["positives"] > 0
        agrees = succeeds.any(dim=1) == is_success
        scores["episode_success_accuracy"] = agrees.float()
        for name, is_of_kind in (("successes", is_success), ("failures", ~is_success)):
            scores[name] = is_of_kind.float()
            scores[f"true_{name}"] = (is_of_kind & agrees).float()
    return scores


def judge_metrics(means: Mapping[str, Tensor]) -> Scores:
    result = {}
    if "reward_mse" in means:
        variance = means["reward_square"] - means["reward_mean"].square()
        result["reward_r2"] = 1 - means["reward_mse"] / variance.clamp_min(SMALL)
    if "positives" in means:
        result["episode_success_accuracy"] = means["episode_success_accuracy"]
        result["success_share"] = means["positives"] / (means["positives"] + means["negatives"] + SMALL)
        result.update(balanced_accuracy("success_balanced_accuracy", means, "positives", "negatives"))
    return result


def balanced_accuracy(key: str, means: Mapping[str, Tensor], *classes: str) -> Scores:
    """Return the classes' mean recall under the key, or nothing if one is absent: a constant would then be perfect."""
    if not all(means[name] > 0 for name in classes):
        return {}
    first, second = (means[f"true_{name}"] / means[name] for name in classes)
    return {key: (first + second) / 2}
