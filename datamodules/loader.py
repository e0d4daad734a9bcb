"""Loaders whose order depends only on a seed and a position, so that they resume exactly on any number of ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import count, pairwise
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..lit_models.core.distributed.worker_signals import ignore_external_signals, signals_held_back
from ..lit_models.core.errors import UserError, warn
from ..lit_models.core.lightning.internals import map_tensors

Batch = dict[str, Any]


class SampleKey(NamedTuple):
    """Identifies a sample. `item` is its index, and `draw` is the only random seed it may use (None in evaluation)."""

    item: int
    draw: int | None


Order = Callable[[int], SampleKey]
"""Maps a position in the endless sample stream to that sample's key."""


def shuffled(items: int, *seed: int) -> Order:
    """Return an endless order that reshuffles the items for each pass."""

    @lru_cache(maxsize=2)
    def sweep(number: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([*seed, number])
        return rng.permutation(items), rng.integers(2**62, size=items)

    return lambda sample: SampleKey(*(int(values[sample % items]) for values in sweep(sample // items)))


class BatchDataset(Protocol):
    """A data set that makes a whole batch at once, perhaps in a worker process."""

    def __len__(self) -> int: ...

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch: ...


@runtime_checkable
class HasSections(Protocol):
    """A data set whose evaluation batches must not cross section boundaries.

    `sections` lists the sections' first items.
    """

    sections: Sequence[int]


@runtime_checkable
class ReceivesBatches(Protocol):
    """A data set with a hook that is called in the main process on each of its batches."""

    def received(self, batch: Batch) -> None: ...


class ResumableLoader:
    """Splits an endless stream of samples, by default shuffled passes over the data, into the ranks' batches.

    Each step takes the next `world_size · batch_size` samples and gives each rank a contiguous slice, so two ranks see
    the same data as one process with twice the batch size. One iteration (an epoch) yields the next `length` steps.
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
        self.data = data
        self.batch_size = batch_size
        self.length = length
        self.seed = seed
        self.rank = rank
        self.world_size = world_size
        self.num_workers = num_workers
        self.position = 0
        """The number of samples consumed by all ranks together, not counting those prefetched by workers."""
        self._stream: Iterator[Batch] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Drop the running iterator. A copy restarts it from `position`."""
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
        self.seed = state["seed"]
        self.position = state["position"]
        self._stream = None


class EvaluationLoader:
    """Yields every item once, in order.

    All ranks get equally many full batches, padded with repeats marked `filler`.
    """

    def __init__(self, data: BatchDataset, batch_size: int, rank: int, world_size: int, num_workers: int) -> None:
        self.data = data
        self.num_workers = num_workers
        self.batches: list[tuple[range, range]] = []
        """For each batch, its item range (which may run past the end of its section) and the section's range."""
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
    """Returns a `UserError` instead of raising it, since DataLoader would paste a traceback into its message."""

    def __init__(self, data: BatchDataset) -> None:
        self.data = data

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch | UserError:
        try:
            return map_tensors(Tensor, _pinnable, self.data[keys])
        except UserError as error:
            return error


def _pinnable(tensor: Tensor) -> Tensor:
    """Copy an expanded tensor. Pinning keeps the strides, and cannot write to elements that share their memory."""
    if 0 not in tensor.stride():
        return tensor
    return tensor.contiguous()


def _load(data: BatchDataset, keys: Iterable[list[SampleKey]], num_workers: int) -> Iterator[Batch]:
    loader: DataLoader[Any] = DataLoader(
        _ErrorsAsValues(data),  # type: ignore[arg-type]
        sampler=keys,
        batch_size=None,
        num_workers=num_workers,
        # Lightning initialises CUDA even for a run on the CPU, where pinning would take memory on the first GPU.
        pin_memory=torch.cuda.memory_reserved() > 0,
        worker_init_fn=ignore_external_signals,
        generator=torch.Generator(),  # This keeps the loader from consuming the global RNG.
    )
    with signals_held_back():
        batches = iter(loader)
    receiver = data if isinstance(data, ReceivesBatches) else None
    for batch in batches:
        if isinstance(batch, UserError):
            raise batch
        if receiver is not None:
            receiver.received(batch)
        yield batch
