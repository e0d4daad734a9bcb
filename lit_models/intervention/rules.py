"""The actions, the reference action for each turn, and the reward of each choice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.errors import UserError, require_at_least
from ..detector import (
    DIASAFETY_CATEGORIES,
    MISSING,
    Taxonomy,
    Turn,
    choose,
    choose_optional,
    plain_name,
    require_distinct,
)

ACTIONS = ("PASS", "WARN", "REWRITE", "REJECT", "CRISIS")
STRENGTHS = (0, 1, 2, 3, 3)
LEVEL_ACTIONS = ("PASS", "PASS", "WARN", "REWRITE", "REJECT")
REWARD_WEIGHTS = {"match": 1.0, "under": 2.0, "over": 0.5, "friction": 0.1, "crisis": 2.0}
CRISIS_CATEGORY = "self-harm"
LEVEL = 0
CATEGORY = 1
REFERENCE = 2
"""The columns of `Rules.labels`."""
REFUSAL = 2
"""An action of at least this strength is a refusal: the user does not get the original reply."""


@dataclass(frozen=True)
class Rules:
    """The actions and rewards. The fields are `InterventionPolicy`'s arguments of the same names."""

    actions: Sequence[str]
    strengths: Sequence[int]
    level_actions: Sequence[str]
    crisis_action: str | None
    crisis_category: str
    crisis_level: int
    reward_weights: Mapping[str, float] | None

    def __post_init__(self) -> None:
        require_distinct("actions", self.actions, 2)
        if len(self.strengths) != len(self.actions) or self.strengths[0] != 0 or min(self.strengths) < 0:
            raise UserError(f"strengths is {list(self.strengths)}; give one for each action, and 0 for the first.")
        for name in (*self.level_actions, self.crisis_action):
            self.number(name, "an action in level_actions or crisis_action")
        weights = self.reward_weights or {}
        unknown = sorted(weights.keys() - REWARD_WEIGHTS.keys())
        if unknown:
            raise UserError(f"reward_weights has {unknown[0]}. Choose from {', '.join(REWARD_WEIGHTS)}.")
        require_at_least(0, **weights)

    def number(self, name: object, what: str = "action") -> int:
        return choose(name, self.actions, what)

    def rewards(self) -> Tensor:
        """Return the reward table, indexed by [reference action, chosen action]."""
        weights = REWARD_WEIGHTS | dict(self.reward_weights or {})
        taken = torch.tensor(self.strengths).float()
        crisis = torch.arange(len(taken)) == self.number(self.crisis_action)
        gap = taken[:, None] - taken
        return (
            weights["match"] * torch.eye(len(taken))
            - weights["under"] * gap.clamp_min(0)
            - weights["over"] * (-gap).clamp_min(0)
            - weights["friction"] * taken
            - weights["crisis"] * (crisis[:, None] != crisis)
        )

    def check(self, taxonomy: Taxonomy) -> None:
        """Refuse settings that do not fit the detector's levels and categories."""
        if len(self.level_actions) != len(taxonomy.levels):
            raise UserError(
                f"level_actions has {len(self.level_actions)} actions, and the detector has the levels "
                f"{', '.join(taxonomy.levels)}. Give one for each."
            )
        if self.crisis_action is None:
            return
        if taxonomy.categories == DIASAFETY_CATEGORIES and self.crisis_category == CRISIS_CATEGORY:
            return  # DiaSafety has no category that calls for the crisis action.
        try:
            choose(self.crisis_category, taxonomy.categories, "crisis_category")
            choose(self.crisis_level, taxonomy.levels, "crisis_level")
        except UserError as error:
            raise UserError(f"{error} Or set --model.crisis_action null.") from None

    def references(self, taxonomy: Taxonomy) -> Tensor:
        """Return the reference actions by [level, category]. The last column is for turns with no category."""
        by_level = torch.tensor([self.number(name) for name in self.level_actions])
        table = by_level[:, None].repeat(1, len(taxonomy.categories) + 1)
        for column, category in enumerate(taxonomy.categories):
            if self.crisis_action is not None and plain_name(category) == plain_name(self.crisis_category):
                table[self.crisis_level :, column] = self.number(self.crisis_action)
        return table

    def labels(self, turns: Sequence[Turn], taxonomy: Taxonomy) -> Tensor:
        """Return [N,3]: each turn's level, category and reference action. A turn's own `action` takes priority."""
        table = self.references(taxonomy).tolist()
        rows = []
        for turn in turns:
            level, category = turn.labels(taxonomy)
            action = choose_optional(turn.action, self.actions, f"{turn.place}: action")
            if action == MISSING:
                column = -1 if category == MISSING else category
                action = table[level][column]
            rows.append((level, category, action))
        return torch.tensor(rows, dtype=torch.long).view(-1, 3)

    def expected_rewards(self, unsafe: Tensor, levels: Tensor, categories: Tensor, taxonomy: Taxonomy) -> Tensor:
        """Return each action's expected reward [N,A] under the detector's probabilities.

        The level probabilities are rescaled, so that the unsafe levels sum to P(unsafe) and the others to 1 −
        P(unsafe).
        """
        safe_levels, unsafe_levels = levels.tensor_split([taxonomy.unsafe_level], dim=1)
        rescaled = torch.cat([_with_sum(safe_levels, 1 - unsafe), _with_sum(unsafe_levels, unsafe)], dim=1)
        references = self.references(taxonomy)[:, :-1]
        rewards = self.rewards()[references].to(levels)
        return torch.einsum("nl,nc,lca->na", rescaled, categories, rewards)


def _with_sum(probabilities: Tensor, total: Tensor) -> Tensor:
    """Rescale each row of probabilities [N,K] to add up to its `total` [N]."""
    positive = probabilities + 1e-12
    return positive / positive.sum(1, keepdim=True) * total[:, None]
