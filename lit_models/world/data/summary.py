"""The shapes and statistics that a world model needs before training, from a data module or from the first batch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from ...core.errors import UserError
from ...core.lightning.internals import stage_loader
from ..batch import InputSpec
from ..geometry.cameras import ACTION_LABELS, Steps, typical_steps
from .origin import DataMetadata


@dataclass(frozen=True)
class DataSummary:
    """A description of a whole data set.

    Attributes:
        inputs: The shapes.
        statistics: The training episodes' `latent_mean` and `latent_std` [C], `action_mean` and `action_std` [A],
            `camera_scale`, and the empty prompt's embedding `empty_text` [1,D].
        origin: Where the cache is, and how and with which VAE it was made.
    """

    inputs: InputSpec
    statistics: dict[str, Tensor] = field(default_factory=dict)
    origin: DataMetadata = field(default_factory=DataMetadata)


@runtime_checkable
class HasSummary(Protocol):
    """A data module that describes its data once it is set up."""

    summary: DataSummary | None


@runtime_checkable
class Adaptable(Protocol):
    """A network whose input and output layers are sized from the data."""

    def adapt(self, data: InputSpec) -> InputSpec:
        """Build those layers, and return the inputs that the network uses."""


def first_batch(trainer: Trainer) -> Any:
    loader = stage_loader(trainer)
    if isinstance(loader, Iterator):
        raise UserError("The shapes come from a first batch, which an iterator would lose. Pass a DataLoader.")
    with isolate_rng():
        return next(iter(loader), None)


def summarise_batch(batch: Mapping[str, Any], trainer: Trainer, empty_text: Tensor | None) -> DataSummary:
    """Summarise a user's own data from one batch."""
    inputs = InputSpec.of(batch)
    statistics = {} if empty_text is None else {"empty_text": empty_text}
    if inputs.action_labels and not 0 <= batch["action"].min() <= batch["action"].max() < ACTION_LABELS:
        raise UserError("An action label is 9·move + turn, from 0 to 80. For other numbers give vectors [B,T,A].")
    grid = list(batch["video"].shape[3:])
    if not inputs.cameras:
        return DataSummary(inputs, statistics, DataMetadata(grid=grid))
    if batch["intrinsic"][..., :2, 2].max() > 2:
        raise UserError("The batch's intrinsic is in pixels. Divide its first two rows by the width and height.")
    steps = trainer.strategy.broadcast(typical_steps(list(batch["w2c"].cpu().double().numpy())))
    statistics["camera_scale"] = torch.tensor(Steps().move / steps.move)
    return DataSummary(inputs, statistics, DataMetadata(grid=grid, pose_steps=list(steps)))
