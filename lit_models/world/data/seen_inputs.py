"""Recording the actions and captions of a user's own loader, which no data module describes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batch import InputSpec
from .origin import DataMetadata
from .prompts import RECORDED_TASKS


class SeenInputs:
    """The range of the action vectors, and a few of the captions, that this rank has trained on."""

    def __init__(self) -> None:
        self._low: Tensor | None = None
        self._high: Tensor | None = None
        self._tasks: set[str] = set()

    def add(self, batch: Mapping[str, Any], inputs: InputSpec) -> None:
        """Take in a training batch, without waiting for its device."""
        if inputs.text_dim and batch.get("caption") is not None:
            self._tasks = set(sorted(self._tasks.union(batch["caption"]))[:RECORDED_TASKS])
        elif inputs.text_dim and batch.get("text") is None:
            self._tasks.add("")
        if not inputs.action_dim:
            return
        action = batch["action"].detach().float()
        is_real = action.isfinite()
        for key in ("action_mask", "frame_mask"):
            if batch.get(key) is not None:
                is_real = is_real & batch[key].bool()[..., None]
        low = torch.where(is_real, action, torch.inf).amin(dim=(0, 1))
        high = torch.where(is_real, action, -torch.inf).amax(dim=(0, 1))
        if self._low is not None and self._high is not None:
            low = torch.minimum(self._low, low)
            high = torch.maximum(self._high, high)
        self._low = low
        self._high = high

    def recorded_in(self, origin: DataMetadata) -> DataMetadata:
        """Return `origin` with what was seen since the last call added to what it already records."""
        if self._tasks:
            origin = replace(origin, tasks=sorted(self._tasks.union(origin.tasks or ()))[:RECORDED_TASKS])
        if self._low is not None and self._high is not None:
            low = np.minimum(self._low.tolist(), origin.action_low or np.inf)
            high = np.maximum(self._high.tolist(), origin.action_high or -np.inf)
            if (low <= high).all():
                origin = replace(origin, action_low=low.tolist(), action_high=high.tolist())
        self._low = None
        self._high = None
        self._tasks = set()
        return origin
