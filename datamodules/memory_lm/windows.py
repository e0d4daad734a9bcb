"""Cutting documents into windows, and ordering the windows for training and for evaluation."""

import heapq
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import torch

from ...lit_models.memory_lm.common.batch import IGNORED
from ..loader import Batch, Order, SampleKey
from .corpus import Corpus
from .recall import WINDOW, RecallTask

Place = tuple[int, int, int]
"""A document's number, and a window's start and stop in it."""


class TextWindows:
    """A data set that returns `TextBatch`es from spans of documents. Consecutive windows overlap by one token.

    Args:
        source: The documents.
        spans: [N,3], the document, start and stop of each span.
        window: Tokens in a window.
        in_order: Whether each row reads its documents in order. Training batches carry this flag.
    """

    def __init__(self, source: Corpus | RecallTask, spans: np.ndarray, window: int, in_order: bool = True) -> None:
        self.source = source
        self.spans = spans
        self.window = window
        self.in_order = in_order
        self.counts = -(-(spans[:, 2] - spans[:, 1] - 1) // (window - 1))
        self.firsts = np.concatenate([[0], self.counts.cumsum()])

    def __len__(self) -> int:
        return int(self.firsts[-1])

    @property
    def longest(self) -> int:
        """The number of tokens in the longest span."""
        return int((self.spans[:, 2] - self.spans[:, 1]).max(initial=0))

    def longest_windows(self, count: int) -> "TextWindows":
        places = (self.place(SampleKey(item, None)) for item in range(len(self)))
        chosen = heapq.nsmallest(count, places, key=lambda place: place[1] - place[2])
        return TextWindows(self.source, np.array(sorted(chosen)), self.window)

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        return self.batch([self.place(key) for key in keys]) | {"in_order": self.in_order}

    def place(self, key: SampleKey) -> Place:
        span = int(self.firsts.searchsorted(key.item, side="right")) - 1
        document, first, last = self.spans[span].tolist()
        start = first + (key.item - int(self.firsts[span])) * (self.window - 1)
        return document, start, min(start + self.window, last)

    def batch(self, places: Sequence[Place]) -> Batch:
        shape = len(places), max(stop - start for _, start, stop in places)
        ids = np.zeros(shape, np.int64)
        labels = np.full(shape, IGNORED)
        real = np.zeros(shape, bool)
        for row, (document, start, stop) in enumerate(places):
            ids[row, : stop - start], labels[row, : stop - start] = self.source.read(document, start, stop)
            real[row, : stop - start] = True
        numbers, starts, _ = np.array(places).T
        if isinstance(self.source, Corpus):
            documents = self.source.ids[numbers]
        else:
            documents = numbers
        fields = {"input_ids": ids, "labels": labels, "attention_mask": real, "document": documents, "start": starts}
        return {key: torch.from_numpy(np.ascontiguousarray(field)) for key, field in fields.items()}

    def order(self, seed: int, rows: int) -> Order:
        """For each pass, shuffle and concatenate the documents, and give each batch row a contiguous part to read."""
        steps = -(-len(self) // rows)

        @lru_cache(maxsize=2)
        def laid_out(sweep: int) -> tuple[np.ndarray, np.ndarray]:
            spans = np.random.default_rng([seed, sweep]).permutation(len(self.spans))
            return spans, self.counts[spans].cumsum()

        def key(sample: int) -> SampleKey:
            update, row = divmod(sample, rows)
            spans, ends = laid_out(update // steps)
            place = (row * len(self) // rows + update % steps) % len(self)
            which = int(ends.searchsorted(place, side="right"))
            return SampleKey(int(self.firsts[spans[which] + 1] - (ends[which] - place)), 0)

        return key


class RecallWindows(TextWindows):
    """Windows of the recall task. In training every document is new, and the batch rows are staggered within theirs."""

    def __init__(self, task: RecallTask, documents: int, first: int) -> None:
        numbers = np.arange(first, first + documents)
        super().__init__(task, np.stack([numbers, 0 * numbers, 0 * numbers + task.length], axis=1), WINDOW)

    def place(self, key: SampleKey) -> Place:
        document, start, stop = super().place(key)
        return document if key.draw is None else key.draw, start, stop

    def order(self, seed: int, rows: int) -> Order:
        count = int(self.counts[0])

        def key(sample: int) -> SampleKey:
            update, row = divmod(sample, rows)
            lap, window = divmod(update + row * count // rows, count)
            return SampleKey(window, int(np.random.default_rng([seed, row, lap]).integers(2**32, 2**62)))

        return key


class DocumentLoader:
    """Yields each document once, one window per batch. Single-window documents are batched `batch_size` at a time.

    Each rank gets whole documents. FSDP2 needs all ranks to run the same number of batches and forward passes, so ranks
    with less work are padded with repeats marked `filler`.
    """

    def __init__(self, windows: TextWindows, batch_size: int, rank: int, world_size: int) -> None:
        self.windows = windows
        self.own = list[list[int]]()
        loads = [0] * world_size
        for lone, group in groupby(range(len(windows.spans)), key=lambda span: windows.counts[span] == 1):
            spans = list(group)
            size = batch_size if lone else 1
            for first in range(0, len(spans), size):
                lightest = loads.index(min(loads))
                loads[lightest] += int(windows.counts[spans[first]])
                if lightest == rank:
                    self.own.append(spans[first : first + size])
        self.length = max(loads)
        self.fillers = max(loads) - loads[rank]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        for spans in self.own:
            count = int(self.windows.counts[spans[0]])
            for number in range(count):
                yield self._batch(spans, number) | {"first": number == 0, "last": number == count - 1}
        for _ in range(self.fillers):
            yield self._batch([0], 0) | {"filler": torch.ones(1, dtype=torch.bool)}

    def _batch(self, spans: list[int], number: int) -> dict[str, Any]:
        windows = self.windows
        places = [windows.place(SampleKey(int(windows.firsts[span]) + number, None)) for span in spans]
        document, start, _ = places[0]
        # These preceding tokens and the first half of this window form a window that overlaps it by half.
        before = windows.source.read(document, start - (windows.window - 1) // 2 * bool(number), start)[0]
        extra = {"before": torch.from_numpy(before.astype(np.int64)).expand(len(spans), -1).clone()}
        return windows.batch(places) | extra | {"number": [place[0] for place in places], "window": windows.window}
