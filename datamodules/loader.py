"""Loaders whose order depends only on a seed and a position, so that they resume exactly on any number of ranks."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..lit_models.core.errors import UserError, warn

Batch = dict[str, Any]


class Key(NamedTuple):
    """Asks for item `item`. `draw` is the only randomness that the data set may use; None means evaluation."""

    item: int
    draw: int | None


class Batches(Protocol):
    """A data set that makes a whole batch at once."""

    def __len__(self) -> int: ...

    def __getitem__(self, keys: Sequence[Key]) -> Batch: ...


class ResumableLoader:
    """Deals an endless stream of shuffled passes over the data out to the ranks, in full batches.

    Each step takes the next `world_size · batch_size` samples, of which a rank gets a contiguous part, so that two
    ranks see what one process would with twice the batch. One iteration, an epoch, is the next `length` steps.
    """

    def __init__(
        self, data: Batches, batch_size: int, length: int, seed: int, rank: int, world_size: int, num_workers: int
    ) -> None:
        self.data, self.batch_size, self.length, self.seed = data, batch_size, length, seed
        self.rank, self.world_size, self.num_workers = rank, world_size, num_workers
        self.position = 0
        """Samples that all ranks together have been handed, not counting what workers fetched ahead."""
        self._stream: Iterator[Batch] | None = None

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(self.length):
            if self._stream is None:
                self._stream = _load(self.data, self._keys(self.position), self.num_workers)
            batch = next(self._stream)
            self.position += self.batch_size * self.world_size
            yield batch

    def _keys(self, position: int) -> Iterator[list[Key]]:
        count, current = len(self.data), -1
        while True:
            keys = []
            first = position + self.rank * self.batch_size
            for sweep, place in (divmod(sample, count) for sample in range(first, first + self.batch_size)):
                if sweep != current:
                    rng, current = np.random.default_rng([self.seed, sweep]), sweep
                    order, draws = rng.permutation(count), rng.integers(2**62, size=count)
                keys.append(Key(int(order[place]), int(draws[place])))
            yield keys
            position += self.batch_size * self.world_size

    def state_dict(self) -> dict[str, int]:
        return {"seed": self.seed, "position": self.position, "items": len(self.data)}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state["items"] != len(self.data) and state["position"] != self.position:
            warn(f"The data had {state['items']} training clips and now has {len(self.data)}, so their order changes.")
        self.seed, self.position, self._stream = state["seed"], state["position"], None


class EvaluationLoader:
    """Every item once, in order. All ranks get equally many full batches; `filler` marks the repeats that takes."""

    def __init__(self, data: Batches, batch_size: int, rank: int, world_size: int, num_workers: int) -> None:
        self.data, self.num_workers = data, num_workers
        size = min(batch_size, -(-len(data) // world_size))
        starts = range(0, len(data), size * world_size)
        self.items = [range(start + rank * size, start + (rank + 1) * size) for start in starts]

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Batch]:
        keys = ([Key(item % len(self.data), None) for item in items] for items in self.items)
        for items, batch in zip(self.items, _load(self.data, keys, self.num_workers), strict=True):
            yield batch | {"filler": torch.tensor(items) >= len(self.data)}


class _ErrorsAsValues:
    """A worker's exception would come back with a traceback pasted into its message."""

    def __init__(self, data: Batches) -> None:
        self.data = data

    def __getitem__(self, keys: Sequence[Key]) -> Batch | UserError:
        try:
            return self.data[keys]
        except UserError as error:
            return error


def _load(data: Batches, keys: Iterable[list[Key]], num_workers: int) -> Iterator[Batch]:
    loader: DataLoader[Any] = DataLoader(
        _ErrorsAsValues(data),  # type: ignore[arg-type]
        sampler=keys,
        batch_size=None,
        num_workers=num_workers,
        pin_memory=torch.cuda.is_initialized(),
        worker_init_fn=_outlive_foreign_sigterm,
        generator=torch.Generator(),  # Starting a loader then leaves the global generator alone.
    )
    for batch in loader:
        if isinstance(batch, UserError):
            raise batch
        yield batch


def _outlive_foreign_sigterm(worker: int) -> None:
    """A scheduler signals every process of a job, but the trainer needs its workers until it has saved."""
    parent = multiprocessing.parent_process()
    if parent is None or not hasattr(signal, "sigwaitinfo"):
        return

    def obey_only_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=obey_only_parent, daemon=True).start()
