"""Cutting documents into windows, and ordering the windows for training and for evaluation."""

import heapq
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from ...lit_models.memory_lm.common.batch import IGNORED
from ..loader import Batch, Order, SampleKey
from .corpus import Corpus
from .recall import WINDOW, RecallTask
from .split import START, STOP


class WindowPlace(NamedTuple):
    """A document's number, and a window's start and stop in it."""

    document: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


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
        self.lengths = spans[:, STOP] - spans[:, START]
        self.counts = np.ceil((self.lengths - 1) / (window - 1)).astype(np.int64)
        """The number of windows in each span."""
        self.firsts = np.concatenate([[0], self.counts.cumsum()])

    def __len__(self) -> int:
        return int(self.firsts[-1])

    @property
    def longest(self) -> int:
        """The number of tokens in the longest span."""
        return int(self.lengths.max(initial=0))

    def longest_windows(self, count: int) -> "TextWindows":
        places = (self.place(SampleKey(item, None)) for item in range(len(self)))
        chosen = heapq.nsmallest(count, places, key=lambda place: -place.length)
        return TextWindows(self.source, np.array(sorted(chosen)), self.window)

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        batch = self.batch([self.place(key) for key in keys])
        batch["in_order"] = self.in_order
        return batch

    def place(self, key: SampleKey) -> WindowPlace:
        span = int(self.firsts.searchsorted(key.item, side="right")) - 1
        document, first, last = self.spans[span].tolist()
        start = first + (key.item - int(self.firsts[span])) * (self.window - 1)
        return WindowPlace(document, start, min(start + self.window, last))

    def batch(self, places: Sequence[WindowPlace]) -> Batch:
        shape = len(places), max(place.length for place in places)
        ids = np.zeros(shape, np.int64)
        labels = np.full(shape, IGNORED)
        real = np.zeros(shape, bool)
        for row, place in enumerate(places):
            row_ids, row_labels = self.source.read(place.document, place.start, place.stop)
            ids[row, : place.length] = row_ids
            labels[row, : place.length] = row_labels
            real[row, : place.length] = True
        numbers, starts, _ = np.array(places).T
        if isinstance(self.source, Corpus):
            documents = self.source.ids[numbers]
        else:
            documents = numbers
        fields = {"input_ids": ids, "labels": labels, "attention_mask": real, "document": documents, "start": starts}
        return {key: torch.from_numpy(np.ascontiguousarray(field)) for key, field in fields.items()}

    def order(self, seed: int, rows: int) -> Order:
        """For each pass, shuffle and concatenate the documents, and give each batch row a contiguous part to read."""
        steps = math.ceil(len(self) / rows)

        @lru_cache(maxsize=2)
        def laid_out(sweep: int) -> tuple[np.ndarray, np.ndarray]:
            spans = np.random.default_rng([seed, sweep]).permutation(len(self.spans))
            return spans, self.counts[spans].cumsum()

        def key(sample: int) -> SampleKey:
            update, row = divmod(sample, rows)
            spans, ends = laid_out(update // steps)
            place = (row * len(self) // rows + update % steps) % len(self)
            which = int(ends.searchsorted(place, side="right"))
            windows_left = ends[which] - place
            span_end = self.firsts[spans[which] + 1]
            return SampleKey(int(span_end - windows_left), 0)

        return key


class RecallWindows(TextWindows):
    """Windows of the recall task. In training every document is new, and the batch rows are staggered within theirs."""

    def __init__(self, task: RecallTask, documents: int, first: int) -> None:
        numbers = np.arange(first, first + documents)
        spans = np.stack([numbers, np.zeros_like(numbers), np.full_like(numbers, task.length)], axis=1)
        super().__init__(task, spans, WINDOW)

    def place(self, key: SampleKey) -> WindowPlace:
        place = super().place(key)
        if key.draw is None:
            return place
        return place._replace(document=key.draw)

    def order(self, seed: int, rows: int) -> Order:
        count = int(self.counts[0])

        def key(sample: int) -> SampleKey:
            update, row = divmod(sample, rows)
            lap, window = divmod(update + row * count // rows, count)
            document = np.random.default_rng([seed, row, lap]).integers(2**32, 2**62)
            return SampleKey(window, int(document))

        return key


class DocumentLoader:
    """Yields each document once, one window per batch. Single-window documents are batched `batch_size` at a time.

    Each rank gets whole documents. FSDP2 needs all ranks to run the same number of batches and forward passes, so ranks
    with less work are padded with repeats marked `filler`.
    """

    def __init__(self, windows: TextWindows, batch_size: int, rank: int, world_size: int) -> None:
        self.windows = windows
        self.own: list[list[int]] = []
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
                batch = self._batch(spans, number)
                batch["first"] = number == 0
                batch["last"] = number == count - 1
                yield batch
        for _ in range(self.fillers):
            batch = self._batch([0], 0)
            batch["filler"] = torch.ones(1, dtype=torch.bool)
            yield batch

    def batches_to_first_label(self) -> int:
        """Return the number of batches up to and including the first that has a label, or 0 if none has."""
        for count, batch in enumerate(self, 1):
            if (batch["labels"][:, 1:] != IGNORED).any():
                return count
        return 0

    def _batch(self, spans: list[int], number: int) -> dict[str, Any]:
        """Return the `number`-th window of each span."""
        windows = self.windows
        places = [windows.place(SampleKey(int(windows.firsts[span]) + number, None)) for span in spans]
        document, start, _ = places[0]
        # These preceding tokens and the first half of this window form a window that overlaps it by half.
        overlap = 0
        if number > 0:
            overlap = (windows.window - 1) // 2
        before, _ = windows.source.read(document, start - overlap, start)
        batch = windows.batch(places)
        batch["before"] = torch.from_numpy(before.astype(np.int64)).expand(len(spans), -1).clone()
        batch["number"] = [place.document for place in places]
        batch["window"] = windows.window
        return batch
