"""Recognising a passage wherever it has moved, by a sample of its shingles' hashes (Broder, 1997)."""

from collections.abc import Iterator

import numpy as np

from .corpus import Corpus

LENGTH = 32
"""The tokens in a shingle. It is a power of two."""
SAMPLE_SIZE = 2**15
MIN_SPACING = 4
BLOCK = 2**17
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def spacing_for(tokens: int) -> int:
    """Return the mean distance between sampled shingles, a power of two that leaves at most about `SAMPLE_SIZE`."""
    return max(MIN_SPACING, 2 ** (tokens // SAMPLE_SIZE).bit_length())


def shingle_hashes(tokens: np.ndarray) -> np.ndarray:
    """Return the hash of every `LENGTH` consecutive tokens. Each round joins two hashes of half that length."""
    hashes = tokens.astype(np.uint64) + np.uint64(1)
    width = 1
    while width < LENGTH:
        hashes = (hashes[:-width] * _MULTIPLIER + hashes[width:]) * _MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
        width *= 2
    return hashes.view(np.int64)


def sampled_shingles(corpus: Corpus, spans: np.ndarray, spacing: int) -> Iterator[np.ndarray]:
    """Yield rows [n,3] of span number, position in the document and hash, for the sampled shingles that begin there.

    `spans` [N,3] are documents, starts and stops, in the corpus's order. Only its hash decides if a shingle is sampled.
    """
    firsts = corpus.firsts[spans[:, 0]]
    starts = firsts + spans[:, 1]
    stops = firsts + spans[:, 2]
    document_ends = firsts + corpus.lengths[spans[:, 0]]
    for offset in range(starts[0], stops[-1], BLOCK):
        hashes = shingle_hashes(np.asarray(corpus.tokens[offset : offset + BLOCK + LENGTH - 1]))
        sampled = np.flatnonzero((hashes & (spacing - 1)) == 0)
        places = offset + sampled
        numbers = starts.searchsorted(places, side="right") - 1
        found = np.stack([numbers, places - firsts[numbers], hashes[sampled]], axis=1)
        begins_in_span = places < stops[numbers]
        ends_in_document = places + LENGTH <= document_ends[numbers]
        yield found[begins_in_span & ends_in_document]
