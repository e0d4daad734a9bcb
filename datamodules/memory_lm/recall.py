"""The built-in recall task: key-value pairs that are queried long after they have left the attention window."""

import numpy as np

from ...lit_models.core.errors import UserError
from ...lit_models.memory_lm.common.batch import IGNORED

VALUES = 64
PAIRS = 8
"""Chance accuracy is 1 / `VALUES`. A window holds `PAIRS` pairs, and shares a separator with each neighbour."""
WINDOW = 2 * PAIRS + 2
SEPARATOR = 0


class RecallTask:
    """Endless documents, with the interface of a `Corpus`.

    The first `distance` windows show fresh random pairs, key then value. Each later window asks, in a new order, for
    the keys of the window `distance` before it. Only those answers have labels.
    """

    def __init__(self, distance: int, vocab_size: int) -> None:
        self.distance = distance
        self.length = 2 * distance * (WINDOW - 1) + 1
        needed = 1 + VALUES + distance * PAIRS
        if needed > vocab_size:
            raise UserError(
                f"recall_distance {distance} needs a vocabulary of {needed}. Lower it, or give --data.path."
            )

    def read(self, document: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([document])
        shape = (self.distance, PAIRS)
        keys = 1 + VALUES + rng.permutation(self.distance * PAIRS).reshape(shape)
        values = 1 + rng.integers(VALUES, size=shape)
        shown = np.stack([keys, values], axis=-1)
        order = rng.random(shape).argsort(axis=1)
        asked = np.take_along_axis(shown, order[..., None], axis=1)
        tokens = np.full((2 * self.distance, WINDOW - 1), SEPARATOR)
        tokens[:, 1:] = np.concatenate([shown, asked]).reshape(-1, 2 * PAIRS)
        labels = np.full_like(tokens, IGNORED)
        labels[self.distance :, 2::2] = tokens[self.distance :, 2::2]
        return np.append(tokens, SEPARATOR)[start:stop], np.append(labels, IGNORED)[start:stop]
