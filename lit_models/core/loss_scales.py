"""An fp16 loss scale for each optimiser, so that an overflow in one does not skip another's update."""

import copy
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor


class LossScales:
    """The first optimiser has the trainer's scaler. Another shares it, until a loss names that optimiser."""

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self._saved, self._own = dict(saved or {}), dict[int, Any]()

    def scaler(self, trainer: Trainer, recipe: int) -> Any:
        shared = getattr(trainer.precision_plugin, "scaler", None)
        return None if shared is None else self._own.get(recipe, shared)

    def rescaled(self, loss: Tensor, trainer: Trainer, recipe: int) -> Tensor:
        """The loss, such that it ends at the recipe's scale once Lightning has multiplied it by the trainer's."""
        if not recipe or (shared := self.scaler(trainer, 0)) is None:
            return loss
        if recipe not in self._own:
            self._own[recipe] = copy.deepcopy(shared)
            if state := self._saved.pop(str(recipe), None):
                self._own[recipe].load_state_dict(state)
        one = loss.new_ones(()).float()
        return loss * (self._own[recipe].scale(one) / shared.scale(one))

    def state_dict(self) -> dict[str, Any]:
        return self._saved | {str(recipe): scaler.state_dict() for recipe, scaler in self._own.items()}
