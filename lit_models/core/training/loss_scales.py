"""An fp16 loss scale for each optimiser, so that an overflow in one does not skip another's update."""

import copy
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor


class LossScales:
    """Holds the `GradScaler`s. An optimiser shares the trainer's until `add_gradients` is called with its index."""

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self._saved = dict(saved or {})
        self._own: dict[int, Any] = {}

    def scaler(self, trainer: Trainer, optimizer_idx: int) -> Any:
        shared = getattr(trainer.precision_plugin, "scaler", None)
        if shared is None:
            return None
        return self._own.get(optimizer_idx, shared)

    def rescaled(self, loss: Tensor, trainer: Trainer, optimizer_idx: int) -> Tensor:
        """Rescale the loss, so that it has this optimiser's loss scale once Lightning has applied the trainer's."""
        if optimizer_idx == 0:
            return loss
        shared = self.scaler(trainer, 0)
        if shared is None:
            return loss
        if optimizer_idx not in self._own:
            self._own[optimizer_idx] = copy.deepcopy(shared)
            state = self._saved.pop(str(optimizer_idx), None)
            if state:
                self._own[optimizer_idx].load_state_dict(state)
        one = loss.new_ones(()).float()
        return loss * (self._own[optimizer_idx].scale(one) / shared.scale(one))

    def state_dict(self) -> dict[str, Any]:
        state = dict(self._saved)
        for optimizer_idx, scaler in self._own.items():
            state[str(optimizer_idx)] = scaler.state_dict()
        return state
