"""Batches for `RewardModel`: single moments to train on, and whole episodes to score."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...lit_models.core.resampling import resized_frames
from ...lit_models.reward.batch import UNKNOWN
from ..clips import Span, spread_evenly
from ..loader import Batch, SampleKey
from .episodes import LabelledEpisodes

MOST_BYTES = 300 * 2**20
"""The most that the pictures of the training, the validation or the test episodes take in memory."""
FEWEST_MOMENTS = 8
MOST_MOMENTS = 128
"""Each episode gives this many evenly spaced moments, as far as the memory allows."""
RARE_SUCCESS = 0.05
DRAWS_FOR_A_SUCCESS = 8
"""If successes are rarer than that, one in this many samples is one."""


class Moments:
    """Evenly spaced moments of some spans. Their pictures are read only when they are first needed."""

    def __init__(self, episodes: LabelledEpisodes, spans: Sequence[Span], labels: Sequence[str], side: int) -> None:
        self.source = episodes
        self.labels = labels
        self.side = side
        most = MOST_BYTES // (3 * side**2 * len(episodes.views))
        self.spans = spread_evenly(spans, max(1, most // FEWEST_MOMENTS))
        count = min(MOST_MOMENTS, max(FEWEST_MOMENTS, most // max(1, len(self.spans))))
        self.rows = [self._chosen_rows(span, count) for span in self.spans]

    def _chosen_rows(self, span: Span, count: int) -> np.ndarray:
        """Return the rows of actions whose outcomes are kept. A success may last one row, so the first is included."""
        rows = np.linspace(span.start, span.stop - 2, count).round().astype(int)
        if "success" in self.labels:
            successes = np.flatnonzero(self.source.labels[span.episode]["success"][span.start : span.stop - 1] == 1)
            rows = np.append(rows, span.start + successes[:1])
        return np.unique(rows)

    @cached_property
    def values(self) -> dict[str, Tensor]:
        """Each label of all moments, one episode after another."""
        values = {}
        for name in self.labels:
            parts = [
                self.source.labels[span.episode][name][rows] for span, rows in zip(self.spans, self.rows, strict=True)
            ]
            values[name] = torch.from_numpy(np.concatenate(parts))
        return values

    @cached_property
    def pictures(self) -> Tensor:
        """The pictures [N,V,side,side,3] of all moments. A row's label is of the picture that follows its action."""
        size = self.side, self.side
        pictures = torch.empty(sum(map(len, self.rows)), len(self.source.views), *size, 3, dtype=torch.uint8)
        first = 0
        for span, rows in zip(self.spans, self.rows, strict=True):
            places = {row: first + number for number, row in enumerate(rows.tolist())}
            for camera, view in enumerate(self.source.views):
                frames = self.source.frames(span.episode, view, span.start + 1, span.stop)
                for row, frame in enumerate(frames, span.start):
                    if row in places:
                        pictures[places[row], camera] = resized_frames(frame[None], size)[0]
            first += len(rows)
        return pictures

    def batch(self, moments: Tensor) -> Batch:
        """Return a `RewardBatch` of the moments with these indices [B,T]."""
        return {"pictures": self.pictures[moments], **{name: own[moments] for name, own in self.values.items()}}


class TrainingMoments:
    """The moments that have a label, one to a sample."""

    def __init__(self, moments: Moments) -> None:
        self.moments = moments
        self.labelled = torch.arange(sum(map(len, moments.rows)))
        self.rare_successes = self.labelled[:0]
        if "success" not in moments.labels or not moments.spans:
            return
        success = moments.values["success"]
        if "reward" not in moments.labels:
            self.labelled = self.labelled[success != UNKNOWN]
        if (success == 1).sum() < RARE_SUCCESS * len(self.labelled):
            self.rare_successes = (success == 1).nonzero()[:, 0]

    def __len__(self) -> int:
        return len(self.labelled)

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        return self.moments.batch(torch.stack([self._moment(key) for key in keys])[:, None])

    def _moment(self, key: SampleKey) -> Tensor:
        if key.draw is None or not len(self.rare_successes):
            return self.labelled[key.item]
        which, turn = divmod(key.draw, DRAWS_FOR_A_SUCCESS)
        if turn:
            return self.labelled[key.item]
        return self.rare_successes[which % len(self.rare_successes)]


class JudgedEpisodes:
    """Whole episodes. All are padded to the longest, since under FSDP2 every rank must call the network as often."""

    def __init__(self, moments: Moments) -> None:
        self.moments = moments
        self.lengths = torch.tensor([len(rows) for rows in moments.rows])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        numbers = [key.item for key in keys]
        lengths = self.lengths[numbers, None]
        firsts = self.lengths.cumsum(dim=0)[numbers, None] - lengths
        within = torch.arange(int(self.lengths.max()))
        return {**self.moments.batch(firsts + within.minimum(lengths - 1)), "mask": within < lengths}
