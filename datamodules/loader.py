"""Loaders whose order depends only on a seed and a position, so that they resume exactly on any number of ranks."""

import math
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

    def key_of(sample: int) -> SampleKey:
        number, position = divmod(sample, items)
        permutation, draws = sweep(number)
        return SampleKey(item=int(permutation[position]), draw=int(draws[position]))

    return key_of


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
                self._stream = self._start_stream()
            batch = next(self._stream)
            self.position += self.batch_size * self.world_size
            yield batch

    def _start_stream(self) -> Iterator[Batch]:
        """The stream must not refer to this loader, or its workers would outlive it until a garbage collection."""
        own_start = self.position + self.rank * self.batch_size
        firsts = count(own_start, step=self.batch_size * self.world_size)
        keys = _batch_keys(self.order(self.seed), firsts, self.batch_size)
        return _load(self.data, keys, self.num_workers)

    def close(self) -> None:
        """End the workers. Iterating again starts new ones at `position`."""
        self._stream = None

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
        edges = [0, len(data)]
        if isinstance(data, HasSections):
            edges = [0, *data.sections, len(data)]
        for start, stop in pairwise(edges):
            section = range(start, stop)
            if not section:
                continue
            size = min(batch_size, math.ceil(len(section) / world_size))
            for global_start in range(start, stop, size * world_size):
                own_start = global_start + rank * size
                self.batches.append((range(own_start, own_start + size), section))

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        keys = (_wrapped_keys(items, section) for items, section in self.batches)
        batches = _load(self.data, keys, self.num_workers)
        for (items, section), batch in zip(self.batches, batches, strict=True):
            filler = torch.tensor(items) >= section.stop
            if "filler" in batch:
                filler = filler | batch["filler"]
            yield {**batch, "filler": filler}


def _batch_keys(order: Order, firsts: Iterable[int], batch_size: int) -> Iterator[list[SampleKey]]:
    for first in firsts:
        yield [order(sample) for sample in range(first, first + batch_size)]


def _wrapped_keys(items: range, section: range) -> list[SampleKey]:
    """Return the evaluation keys of these items. Those past the section's end start it again."""
    positions = [(item - section.start) % len(section) for item in items]
    return [SampleKey(section[position], draw=None) for position in positions]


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
    receiver = None
    if isinstance(data, ReceivesBatches):
        receiver = data
    for batch in batches:
        if isinstance(batch, UserError):
            raise batch
        if receiver is not None:
            receiver.received(batch)
        yield batch
