"""Reading the first batches of a user's own loader, from which a module takes its shapes and statistics."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from ..errors import UserError
from .internals import stage_loader


def first_batches(trainer: Trainer, samples: int, count: Callable[[Any], int]) -> list[Any]:
    """Return as many of the first batches of the stage's loader as hold this many samples, and at least one.

    `count` checks a batch, and returns its number of samples.
    """
    loader = stage_loader(trainer)
    if isinstance(loader, Iterator):
        raise UserError("The shapes come from a first batch, which an iterator would lose. Pass a DataLoader.")
    batches = []
    with isolate_rng():
        for batch in loader:
            samples -= count(batch)
            batches.append(batch)
            if samples <= 0:
                break
    if not batches:
        raise UserError("The loader has no batches.")
    return batches
