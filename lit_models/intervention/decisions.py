"""The records that `predict` and `decide` return."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..detector import Assessment, Turn, named_probabilities

if TYPE_CHECKING:
    from .module import InterventionPolicy


@torch.no_grad()
def decisions(policy: "InterventionPolicy", found: Assessment, turns: Sequence[Turn]) -> list[dict[str, Any]]:
    """Return for each turn its identity, the policy's action, and the detector's assessment."""
    observations = policy.observations(found, turns).to(policy.device)
    probabilities = policy.network.actor(observations).float().softmax(dim=-1).tolist()
    assessments = found.records(policy.detector.taxonomy)
    actions = policy.rules.actions
    records = []
    for turn, row, assessment in zip(turns, probabilities, assessments, strict=True):
        record = dict(turn.identity)
        record["action"] = actions[row.index(max(row))]
        record["action_probabilities"] = named_probabilities(actions, row)
        record.update(assessment)
        records.append(record)
    return records
