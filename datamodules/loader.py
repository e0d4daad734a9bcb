"""Loaders whose order depends only on a seed and a position, so that they resume exactly on any number of ranks."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import count, pairwise
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..lit_models.core.errors import UserError, warn

Batch = dict[str, Any]


class SampleKey(NamedTuple):
    """Asks for item `item`. `draw` is the only randomness that the data set may use; None means evaluation."""

    item: int
    draw: int | None


Order = Callable[[int], SampleKey]
"""Gives the key of each sample of an endless stream, by its number."""


def shuffled(items: int, *seed: int) -> Order:
    """Pass after pass over the items, each in an order of its own."""

    @lru_cache(maxsize=2)
    def sweep(number: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([*seed, number])
        return rng.permutation(items), rng.integers(2**62, size=items)

    return lambda sample: SampleKey(*(int(values[sample % items]) for values in sweep(sample // items)))


class BatchDataset(Protocol):
    """A data set that makes a whole batch at once, perhaps in a worker process."""

    def __len__(self) -> int: ...

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch: ...


Key, Batches = SampleKey, BatchDataset  # Their names in version 0.1.


@runtime_checkable
class HasSections(Protocol):
    """A data set whose evaluation batches must not cross some places. `sections` are the items that begin a batch."""

    sections: Sequence[int]


@runtime_checkable
class ReceivesBatches(Protocol):
    """A data set that sees each of its batches in the main process."""

    def received(self, batch: Batch) -> None: ...


class ResumableLoader:
    """Splits an endless stream of samples, by default shuffled passes over the data, into the ranks' batches.

    Each step takes the next `world_size · batch_size` samples, of which a rank gets a contiguous part, so that two
    ranks see what one process would with twice the batch. One iteration, an epoch, is the next `length` steps.
    """

    def __init__(
        self,
        data: BatchDataset,
        batch_size: int,
        length: int,
        seed: int,
        rank: int,
        world_size: int,
        num_workers: int,
        order: Callable[[int], Order] | None = None,
    ) -> None:
        self.order = order or partial(shuffled, len(data))
        self.data, self.batch_size, self.length, self.seed = data, batch_size, length, seed
        self.rank, self.world_size, self.num_workers = rank, world_size, num_workers
        self.position = 0
        """Samples that all ranks together have been handed, not counting what workers fetched ahead."""
        self._stream: Iterator[Batch] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on from the position."""
        return vars(self) | {"_stream": None}

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(self.length):
            if self._stream is None:
                self._stream = _load(self.data, self._keys(self.position), self.num_workers)
            batch = next(self._stream)
            self.position += self.batch_size * self.world_size
            yield batch

    def _keys(self, position: int) -> Iterator[list[SampleKey]]:
        order = self.order(self.seed)
        for first in count(position + self.rank * self.batch_size, self.batch_size * self.world_size):
            yield [order(sample) for sample in range(first, first + self.batch_size)]

    def state_dict(self) -> dict[str, int]:
        return {"seed": self.seed, "position": self.position, "items": len(self.data)}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state["items"] != len(self.data) and state["position"] != self.position:
            warn(
                f"The data had {state['items']} training samples and now has {len(self.data)}, so their order changes."
            )
        self.seed, self.position, self._stream = state["seed"], state["position"], None


class EvaluationLoader:
    """Every item once, in order. All ranks get equally many full batches; `filler` marks the repeats that takes."""

    def __init__(self, data: BatchDataset, batch_size: int, rank: int, world_size: int, num_workers: int) -> None:
        self.data, self.num_workers = data, num_workers
        self.batches: list[tuple[range, range]] = []
        """Each batch's items, which may run past the end of its section, and that section."""
        sections = data.sections if isinstance(data, HasSections) else ()
        for first, last in pairwise(dict.fromkeys([0, *sections, len(data)])):
            size = min(batch_size, -(-(last - first) // world_size))
            starts = (start + rank * size for start in range(first, last, size * world_size))
            self.batches += [(range(start, start + size), range(first, last)) for start in starts]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        keys = (
            [SampleKey(part[(item - part.start) % len(part)], None) for item in items] for items, part in self.batches
        )
        for (items, part), batch in zip(self.batches, _load(self.data, keys, self.num_workers), strict=True):
            yield batch | {"filler": (torch.tensor(items) >= part.stop) | batch.get("filler", False)}


class _ErrorsAsValues:
    """A worker's exception would come back with a traceback pasted into its message."""

    def __init__(self, data: BatchDataset) -> None:
        self.data = data

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch | UserError:
        try:
            return self.data[keys]
        except UserError as error:
            return error


def _load(data: BatchDataset, keys: Iterable[list[SampleKey]], num_workers: int) -> Iterator[Batch]:
    loader: DataLoader[Any] = DataLoader(
        _ErrorsAsValues(data),  # type: ignore[arg-type]
        sampler=keys,
        batch_size=None,
        num_workers=num_workers,
        pin_memory=torch.cuda.is_initialized(),
        worker_init_fn=_outlive_foreign_sigterm,
        generator=torch.Generator(),  # Starting a loader then leaves the global generator alone.
    )
    with _sigterm_held_back():
        batches = iter(loader)
    receiver = data if isinstance(data, ReceivesBatches) else None
    for batch in batches:
        if isinstance(batch, UserError):
            raise batch
        if receiver is not None:
            receiver.received(batch)
        yield batch


@contextmanager
def _sigterm_held_back() -> Iterator[None]:
    """Workers that start meanwhile inherit this, which covers the moment before `_outlive_foreign_sigterm`."""
    held = {signal.SIGTERM, signal.SIGINT}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, held) if hasattr(signal, "sigwaitinfo") else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _outlive_foreign_sigterm(worker: int) -> None:
    """A scheduler, or Ctrl-C, signals every process of a job, but the trainer needs its workers until it has ended."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    if parent is None or not hasattr(signal, "sigwaitinfo"):
        return

    def obey_only_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # A fork server passes on no mask.
    threading.Thread(target=obey_only_parent, daemon=True).start()
