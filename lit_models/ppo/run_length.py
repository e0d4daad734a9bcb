"""The length of a run whose batches are only placeholders."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer


class PlaceholderLoader:
    """A dataloader for a module that generates its own data. Each empty batch triggers one update or one evaluation."""

    def __init__(self, length: int = 10) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return ({} for _ in range(self.length))

    def state_dict(self) -> dict[str, Any]:
        """Return an empty state. Having this method tells Lightning that resuming within an epoch is safe."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def overfits(trainer: Trainer) -> bool:
    return bool(trainer.overfit_batches)  # type: ignore[attr-defined]


def updates_per_epoch(trainer: Trainer) -> int:
    limit = trainer.limit_train_batches
    length = len(PlaceholderLoader())
    if isinstance(limit, int):
        return min(limit, length)
    return int(limit * length)


def set_max_steps(trainer: Trainer, planned_updates: int, epochs_given: bool) -> None:
    """Give the trainer a `max_steps`, which the progress bar, the last validation and the checkpoints all rely on."""
    loop = trainer.fit_loop
    if epochs_given and loop.max_epochs:
        loop.epoch_loop.max_steps = loop.max_epochs * updates_per_epoch(trainer)
    else:
        loop.epoch_loop.max_steps = planned_updates
        loop.max_epochs = -1
