"""The shapes and statistics that a world model needs before training, from a data module or from the first batch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from ...core.errors import UserError
from ..batch import InputSpec
from ..geometry.cameras import ACTION_LABELS, Steps, typical_steps
from .features import Feature
from .normalizer import statistic_name
from .origin import DataMetadata

CLIPS_FOR_STATISTICS = 256
"""With a user's own loader, features are standardised with the statistics of its first clips."""


@dataclass(frozen=True)
class DataSummary:
    """A description of a whole data set.

    Attributes:
        inputs: The shapes.
        statistics: The training episodes' mean and standard deviation of each signal, under `statistic_name`;
            `camera_scale`; and the empty prompt's embedding `empty_text` [1,D].
        origin: Where the cache is, and how and with which VAE it was made.
    """

    inputs: InputSpec
    statistics: dict[str, Tensor] = field(default_factory=dict)
    origin: DataMetadata = field(default_factory=DataMetadata)


@runtime_checkable
class HasSummary(Protocol):
    """A data module that describes its data once it is set up."""

    summary: DataSummary | None


def count_clips(batch: Any) -> int:
    """Check a user's own batch, and return its number of clips."""
    InputSpec.of(batch)
    return len(batch["video"])


def summarise_batches(batches: Sequence[Mapping[str, Any]], feature_names: Sequence[str]) -> DataSummary:
    """Summarise a user's own data. All but the features' statistics come from the first batch."""
    batch = batches[0]
    inputs = InputSpec.of(batch, feature_names)
    if inputs.action_labels and not 0 <= batch["action"].min() <= batch["action"].max() < ACTION_LABELS:
        raise UserError("An action label is 9·move + turn, from 0 to 80. For other numbers give vectors [B,T,A].")
    statistics = {}
    for feature in inputs.features:
        statistics.update(_feature_statistics(batches, feature))
    grid = list(batch["video"].shape[3:])
    if not inputs.cameras:
        return DataSummary(inputs, statistics, DataMetadata(grid=grid))
    if batch["intrinsic"][..., :2, 2].max() > 2:
        raise UserError("The batch's intrinsic is in pixels. Divide its first two rows by the width and height.")
    steps = typical_steps(list(batch["w2c"].cpu().double().numpy()))
    statistics["camera_scale"] = torch.tensor(Steps().move / steps.move)
    return DataSummary(inputs, statistics, DataMetadata(grid=grid, pose_steps=list(steps)))


def _feature_statistics(batches: Iterable[Mapping[str, Any]], feature: Feature) -> dict[str, Tensor]:
    clips = []
    for batch in batches:
        Feature.of(batch, feature.name)
        for row, values in enumerate(batch[feature.name]):
            if batch.get("frame_mask") is not None:
                values = values[batch["frame_mask"][row].bool()]
            if feature.kind == "latent":
                values = values.movedim(1, 3).flatten(0, 2)
            clips.append(values.detach().cpu().double())
    values = torch.cat(clips[:CLIPS_FOR_STATISTICS])
    if not values.isfinite().all():
        raise UserError(f"The batch's {feature.name} has values that are not finite.")
    return {
        statistic_name(feature.name, "mean"): values.mean(dim=0),
        statistic_name(feature.name, "std"): values.std(dim=0, correction=0),
    }
