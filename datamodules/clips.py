"""What the data modules that cut episodes into clips share: the split and the windows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..lit_models.core.errors import warn
from .loader import Key


class Span(NamedTuple):
    """Frames `start` to `stop` (exclusive) of an episode, from one camera where there is a choice."""

    episode: int
    start: int
    stop: int
    view: str = ""

    @property
    def length(self) -> int:
        return self.stop - self.start


def split(lengths: Mapping[int, int], val_fraction: float, shortest: int) -> tuple[list[Span], list[Span]]:
    """Hold out the last episodes whole. Of a single episode hold out the end, at least `shortest` frames."""
    spans = [Span(episode, 0, length) for episode, length in sorted(lengths.items())]
    if val_fraction == 0:
        return spans, []
    if len(spans) > 1:
        held = min(len(spans) - 1, max(1, round(val_fraction * len(spans))))
        return spans[:-held], spans[-held:]
    (whole,) = spans
    cut = whole.stop - max(shortest, round(val_fraction * whole.stop))
    if cut < shortest:
        warn(f"The only episode has {whole.stop} frames, too few to hold any out, so there is no validation.")
        return spans, []
    return [whole._replace(stop=cut)], [whole._replace(start=cut)]


class Windows:
    """As many windows as it takes to cover each span. In evaluation they tile it; in training each starts anywhere.

    Without `by_length`, each span gets the same number instead.
    """

    def __init__(self, spans: Sequence[Span], frames: int, by_length: bool = True) -> None:
        self.spans, self.frames = spans, frames
        counts = [-(-span.length // frames) for span in spans]
        self.firsts = np.cumsum([0, *(count if by_length else -(-sum(counts) // len(counts)) for count in counts)])

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def __getitem__(self, key: Key) -> Span:
        """The window, which is short only where its span is."""
        which = int(self.firsts.searchsorted(key.item, side="right")) - 1
        span = self.spans[which]
        slack = max(0, span.length - self.frames)
        if key.draw is None:
            start = span.start + min(slack, (key.item - int(self.firsts[which])) * self.frames)
        else:
            start = span.start + key.draw % (slack + 1)
        return Span(span.episode, start, min(start + self.frames, span.stop), span.view)
