"""One model for several data sets, whose actions differ in width, rate and scale.

The network sees one wide action vector. In each of its rows every data set has its own columns, which are 0 for samples
of other data sets, and the row ends with a one-hot id of the data set. Labels are one-hot too. A network's first layer
thus holds an action embedding for each robot and an embedding of the robot itself, so any network can be used.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Controls, InputSpec
from ..geometry.cameras import ACTION_LABELS
from .normalizer import Normalizer
from .origin import DataMetadata

PLACE_KEY = "dataset_batch"
"""The key of an evaluation batch that holds its data set's name and its batch index within that data set."""


def place_of(batch: Any, batch_idx: int) -> tuple[str | None, int]:
    if not isinstance(batch, Mapping) or PLACE_KEY not in batch:
        return None, batch_idx
    name, number = batch[PLACE_KEY]
    return name, number


@dataclass(frozen=True)
class ActionLayout:
    """Where each data set's actions lie in the wide action vector. `sets` maps each data set's name to its shapes."""

    sets: Mapping[str, InputSpec]

    @classmethod
    def of(cls, origin: DataMetadata) -> Self:
        return cls({name: InputSpec.from_dict(record["inputs"]) for name, record in (origin.datasets or {}).items()})

    def own_shape(self, name: str) -> tuple[int, int]:
        """Return the rows and columns of one latent frame's action in this data set."""
        own = self.sets[name]
        if own.action_dim:
            return own.action_rows, own.action_dim // own.action_rows
        if own.action_labels:
            return 1, ACTION_LABELS
        return 1, 0

    @property
    def rows(self) -> int:
        return max(self.own_shape(name)[0] for name in self.sets)

    @property
    def inputs(self) -> InputSpec:
        columns = sum(self.own_shape(name)[1] + 1 for name in self.sets)
        first = next(iter(self.sets.values()))
        return replace(first, action_dim=self.rows * columns, action_labels=False, action_rows=self.rows)

    def placed(self, name: str, values: Tensor, code: float) -> Tensor:
        """Place a data set's vectors [...,A] in the wide vector, repeating rows if another data set has more."""
        own = values.unflatten(-1, self.own_shape(name))
        own = torch.stack([own[..., row * own.shape[-2] // self.rows, :] for row in range(self.rows)], dim=-2)
        lead = own.shape[:-1]
        actions = []
        codes = []
        for other in self.sets:
            if other == name:
                actions.append(own)
                codes.append(own.new_full((*lead, 1), code))
            else:
                _, columns = self.own_shape(other)
                actions.append(own.new_zeros(*lead, columns))
                codes.append(own.new_zeros(*lead, 1))
        parts = [*actions, *codes]
        return torch.cat(parts, dim=-1).flatten(-2)

    def widened(self, name: str, batch: Mapping[str, Any], like: Tensor) -> dict[str, Any]:
        """Return one data set's batch with its action as the wide vector. `like` is the batch's latents."""
        own = self.sets[name]
        if own.action_labels:
            action = batch["action"][..., None] == torch.arange(ACTION_LABELS, device=like.device)
        elif own.action_dim:
            action = batch["action"]
        else:
            action = like.new_zeros(*like.shape[:2], 0)
        mask = batch.get("action_mask")
        if mask is None:
            mask = torch.ones(like.shape[:2], dtype=torch.bool, device=like.device)
        return {**batch, "action": self.placed(name, action.float(), 1), "action_mask": mask}

    def statistics(self, own: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """The wide vector's `action_mean` and `action_std`, from each data set's statistics."""
        vectors = [name for name, inputs in self.sets.items() if inputs.action_dim]
        wide = {}
        for key in ("action_mean", "action_std"):  # `Normalizer` replaces a standard deviation of 0 with 1.
            wide[key] = torch.zeros(self.inputs.action_dim)
            for name in vectors:
                wide[key] += self.placed(name, own[name][key], 0)
        return wide


class MixedNormalizer(Normalizer):
    """Standardises each sample with its data set's statistics, and keeps the one-hot id on frames with no action."""

    columns: Tensor
    codes: Tensor

    def __init__(self, inputs: InputSpec, statistics: Mapping[str, Tensor], layout: ActionLayout) -> None:
        super().__init__(inputs, {"camera_scale": torch.ones(len(layout.sets)), **statistics})
        self.layout = layout
        ones = {name: torch.ones(layout.own_shape(name)).flatten() for name in layout.sets}
        columns = torch.stack([layout.placed(name, values, 1) for name, values in ones.items()])
        codes = sum(layout.placed(name, 0 * values, 1) for name, values in ones.items())
        self.register_buffer("columns", columns > 0, persistent=False)
        self.register_buffer("codes", torch.as_tensor(codes) > 0, persistent=False)

    def _dataset(self, batch: Mapping[str, Any]) -> Tensor:
        return batch["action"][..., -len(self.columns) :].argmax(dim=-1)

    def _camera_scale(self, batch: Mapping[str, Any]) -> Tensor:
        return self.camera_scale[self._dataset(batch), None]

    def controls(self, batch: Mapping[str, Any]) -> Controls:
        controls = super().controls(batch)
        if controls.action is None:
            return controls
        action = torch.where(self.columns[self._dataset(batch)], controls.action, 0)
        return controls._replace(action=torch.where(self.codes, batch["action"].to(action.dtype), action))


class DatasetNormalizer(Normalizer):
    """Lets a model that was trained on several data sets take the actions of one, in that data set's own format."""

    def __init__(self, whole: MixedNormalizer, name: str) -> None:
        own = whole.layout.sets[name]
        layout = whole.layout
        statistics = dict(whole.named_buffers())
        if own.action_dim:
            numbers = layout.placed(name, 1 + torch.arange(own.action_dim), 0).long()
            where = F.one_hot(numbers).argmax(dim=0)[1:].to(whole.action_mean.device)
            statistics |= {key: statistics[key][where] for key in ("action_mean", "action_std")}
        actions = {key: vars(own)[key] for key in ("action_dim", "action_labels", "action_rows")}
        super().__init__(replace(whole.inputs, **actions), statistics)
        self.whole = whole
        self.name = name

    def controls(self, batch: Mapping[str, Any]) -> Controls:
        if PLACE_KEY in batch:  # The data module has already widened its evaluation batches.
            return self.whole.controls(batch)
        self.check(InputSpec.of(batch))
        return self.whole.controls(self.whole.layout.widened(self.name, batch, batch["video"]))


def normalizer_for(inputs: InputSpec, statistics: Mapping[str, Tensor], origin: DataMetadata) -> Normalizer:
    if origin.datasets:
        return MixedNormalizer(inputs, statistics, ActionLayout.of(origin))
    return Normalizer(inputs, statistics)
