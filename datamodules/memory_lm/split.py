"""Splitting a corpus so that text which has trained a checkpoint, or chosen it, is never held out for a later score.

A split is a table [N,4] whose rows are a document's number, a start, a stop and a role, in the corpus's order.
"""

import base64
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .corpus import Corpus
from .shingles import LENGTH, sampled_shingles, spacing_for

DOCUMENT, START, STOP, ROLE = range(4)
"""The columns of a split."""
TRAIN, VAL, TEST, NEW = range(4)
"""The roles. Text that has had several keeps the lowest. `NEW` text has had none yet."""
MARGIN = 8
"""A recognised shingle gives its role to this many spacings on either side, which nearly always reach the next one."""
BOILERPLATE = 4
"""A shingle that more documents than this share, such as a template's, does not identify a document."""


@dataclass(frozen=True)
class SplitRecord:
    """The roles of all the text that a checkpoint and its ancestors have met.

    Attributes:
        documents: A split in which each document's hash replaces its number, sorted.
        shingles: For each spacing, rows [M,2] of a sampled shingle's hash and its role, sorted. They recognise the
            passages of a document that has been edited, extended, cut up or joined to another.
    """

    documents: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.int64))
    shingles: Mapping[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_plain_data(cls, stored: Mapping[str, Any]) -> "SplitRecord":
        if "documents" not in stored:
            return cls()
        shingles = {int(spacing): _unpacked(text, 2) for spacing, text in stored["shingles"].items()}
        return cls(_unpacked(stored["documents"], 4), shingles)

    def to_plain_data(self) -> dict[str, Any]:
        shingles = {str(spacing): _packed(table) for spacing, table in self.shingles.items()}
        return {"documents": _packed(self.documents), "shingles": shingles}

    def knows(self, corpus: Corpus, numbers: np.ndarray) -> np.ndarray:
        """Return whether each of these documents is recorded exactly as it is."""
        return np.isin(corpus.ids[numbers], self.documents[:, DOCUMENT])

    def roles(self, corpus: Corpus, numbers: np.ndarray, window: int) -> np.ndarray:
        """Return the split of these documents that the record implies. One that fits a `window` gets one role."""
        is_known = self.knows(corpus, numbers)
        known = _rows_of(self.documents, corpus.ids[numbers[is_known]], numbers[is_known])
        others = numbers[~is_known]
        matched = {}
        for document, start, stop, role in self._passages(corpus, others):
            if document not in matched:
                matched[document] = np.full(corpus.lengths[document], NEW, np.int8)
            passage = matched[document][max(0, start) : stop]
            np.minimum(passage, role, out=passage)
        unmatched = others[~np.isin(others, list(matched))]
        tables = [known, whole_documents(corpus, unmatched, NEW)]
        for document, roles in matched.items():
            if len(roles) <= window and len(numbers) > 1:
                roles[:] = roles.min()
            starts = np.concatenate([[0], 1 + np.flatnonzero(np.diff(roles))])
            stops = np.append(starts[1:], len(roles))
            tables.append(np.stack([np.full_like(starts, document), starts, stops, roles[starts]], axis=1))
        return _sorted(np.concatenate(tables))

    def _passages(self, corpus: Corpus, numbers: np.ndarray) -> Iterator[tuple[int, int, int, int]]:
        """Yield the document, start, stop and role of each run of recorded shingles in these documents."""
        if not len(numbers):
            return
        for spacing, recorded in self.shingles.items():
            margin = MARGIN * spacing
            recorded_hashes, recorded_roles = recorded.T
            for block in sampled_shingles(corpus, whole_documents(corpus, numbers, NEW), spacing):
                spans, positions, hashes = block.T
                nearest = recorded_hashes.searchsorted(hashes).clip(max=len(recorded) - 1)
                is_recorded = recorded_hashes[nearest] == hashes
                for role in (TRAIN, VAL, TEST):
                    found = is_recorded & (recorded_roles[nearest] == role)
                    for span, first, last in _runs(spans[found], positions[found], 2 * margin):
                        yield numbers[span], first - margin, last + LENGTH + margin, role

    def with_split(self, corpus: Corpus, split: np.ndarray) -> "SplitRecord":
        """Return the record with this split added. The split must have been derived from `roles`."""
        without_copies = distinct(corpus, np.unique(split[:, DOCUMENT]))
        split = split[np.isin(split[:, DOCUMENT], without_copies)]
        rows = _by_hash(corpus, split)
        others = self.documents[~np.isin(self.documents[:, DOCUMENT], rows[:, DOCUMENT])]
        documents = _sorted(np.concatenate([others, rows]))
        if np.array_equal(documents, self.documents):
            return self
        spacing = spacing_for(tokens_in(split))
        found = _identifying_shingles(corpus, split, spacing)
        if not len(found):
            return SplitRecord(documents, self.shingles)
        if self._has_held_out_any(found):
            # A document that is not here may have had its text used here, so its shingles must decide its roles.
            is_recognisable = documents[:, STOP] >= LENGTH + 2 * MARGIN * max(self.shingles)
            is_held_out = documents[:, ROLE] != TRAIN
            doubtful = np.setdiff1d(documents[is_recognisable & is_held_out, DOCUMENT], rows[:, DOCUMENT])
            documents = documents[~np.isin(documents[:, DOCUMENT], doubtful)]
        if spacing in self.shingles:
            found = np.concatenate([self.shingles[spacing], found])
        found = _sorted(found)
        _, with_lowest_role = np.unique(found[:, 0], return_index=True)
        return SplitRecord(documents, {**self.shingles, spacing: found[with_lowest_role]})

    def _has_held_out_any(self, shingles: np.ndarray) -> bool:
        """Return whether any of these rows of hash and role has had a later role until now."""
        hashes, roles = shingles.T
        for recorded in self.shingles.values():
            recorded_hashes, recorded_roles = recorded.T
            for role in (TRAIN, VAL):
                if np.isin(recorded_hashes[recorded_roles > role], hashes[roles == role]).any():
                    return True
        return False


def _runs(spans: np.ndarray, positions: np.ndarray, max_gap: int) -> Iterator[tuple[int, int, int]]:
    """Yield the span and the first and last position of each run of positions that are at most `max_gap` apart."""
    if not len(spans):
        return
    breaks = (np.diff(spans) != 0) | (np.diff(positions) > max_gap)
    for run in np.split(np.arange(len(spans)), 1 + np.flatnonzero(breaks)):
        yield spans[run[0]], positions[run[0]], positions[run[-1]]


def _identifying_shingles(corpus: Corpus, split: np.ndarray, spacing: int) -> np.ndarray:
    """Return rows of hash and role for the split's sampled shingles, without the boilerplate."""
    blocks = []
    for block in sampled_shingles(corpus, split, spacing):
        spans, positions, hashes = block.T
        crosses_a_cut = positions + LENGTH > split[spans, STOP]
        last_spans = np.where(crosses_a_cut, spans + 1, spans)
        roles = np.minimum(split[spans, ROLE], split[last_spans, ROLE])
        rows = np.stack([hashes, roles, split[spans, DOCUMENT]], axis=1)
        blocks.append(np.unique(rows, axis=0))
    found = np.unique(np.concatenate(blocks), axis=0)
    _, counts = np.unique(found[:, 0], return_counts=True)
    return found[counts.repeat(counts) <= BOILERPLATE, :2]


def whole_documents(corpus: Corpus, numbers: np.ndarray, role: int) -> np.ndarray:
    return np.stack([numbers, np.zeros_like(numbers), corpus.lengths[numbers], np.full_like(numbers, role)], axis=1)


def distinct(corpus: Corpus, numbers: np.ndarray) -> np.ndarray:
    """Return the first of each set of equal documents, in order."""
    _, firsts = np.unique(corpus.ids[numbers], return_index=True)
    return numbers[np.sort(firsts)]


def with_copies(corpus: Corpus, split: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Extend a split of the `distinct` documents to all of `numbers`, so that copies are split alike."""
    return _rows_of(_by_hash(corpus, split), corpus.ids[numbers], numbers)


def tokens_in(split: np.ndarray, role: int | None = None) -> int:
    if role is not None:
        split = split[split[:, ROLE] == role]
    return int((split[:, STOP] - split[:, START]).sum())


def fill(split: np.ndarray, fractions: Mapping[int, float], window: int) -> np.ndarray:
    """Give the `NEW` text its roles. `fractions` are the shares that are wanted for `VAL` and `TEST`.

    A held-out part stays as it is, so that scores stay comparable, unless it has less than half of its share.
    """
    split = split.copy()
    is_first_split = tokens_in(split, NEW) == tokens_in(split)
    for role, fraction in fractions.items():
        if not fraction:
            split[split[:, 3] == role, ROLE] = TRAIN
            continue
        wanted = max(2, round(fraction * tokens_in(split)))
        held = tokens_in(split, role)
        if 2 * held < wanted and tokens_in(split, NEW):
            # Text that was added is meant to be trained on, so at most half of it is taken.
            if is_first_split:
                count = wanted
            else:
                count = min(wanted - held, tokens_in(split, NEW) // 2)
            split = _hold_out_end(split, role, max(2, count), window)
    split[split[:, 3] == NEW, ROLE] = TRAIN
    return split


def _hold_out_end(split: np.ndarray, role: int, count: int, window: int) -> np.ndarray:
    """Hold out the last `count` new tokens. A document is cut only if it is the only one, or longer than a window."""
    new = np.flatnonzero(split[:, ROLE] == NEW)
    ends = (split[new, STOP] - split[new, START]).cumsum()
    place = int(ends[-1]) - count
    last = int(ends.searchsorted(place, side="right"))
    document, start, stop, _ = split[new[last]].tolist()
    cut = stop - (int(ends[last]) - place)
    may_be_cut = stop - start > window or split[0, DOCUMENT] == split[-1, DOCUMENT]
    if may_be_cut and start + 2 <= cut <= stop - 2:
        split[new[last + 1 :], ROLE] = role
        split[new[last], STOP] = cut
        return np.insert(split, new[last] + 1, [document, cut, stop, role], axis=0)
    first = last
    if not tokens_in(split, TRAIN):  # Leave something to train on.
        first = max(1, last)
    split[new[first:], ROLE] = role
    return split


def _by_hash(corpus: Corpus, split: np.ndarray) -> np.ndarray:
    """Return the split with each document's hash in place of its number, sorted."""
    return _sorted(np.column_stack([corpus.ids[split[:, DOCUMENT]], split[:, START:]]))


def _rows_of(by_hash: np.ndarray, hashes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Look up each document's rows by its hash, and return them under its number."""
    firsts = by_hash[:, DOCUMENT].searchsorted(hashes, side="left")
    counts = by_hash[:, DOCUMENT].searchsorted(hashes, side="right") - firsts
    within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return np.column_stack([numbers.repeat(counts), by_hash[firsts.repeat(counts) + within, START:]])


def _sorted(table: np.ndarray) -> np.ndarray:
    return table[np.lexsort((table[:, 1], table[:, 0]))]


def _packed(table: np.ndarray) -> str:
    """Pack a table into text, which an export's JSON can hold. It compresses best a column at a time."""
    return base64.b64encode(zlib.compress(table.T.astype("<i8").tobytes(), 1)).decode()


def _unpacked(text: str, columns: int) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8").reshape(columns, -1).T
