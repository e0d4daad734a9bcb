"""The train/validation/test split and the clip windows, shared by the data modules that cut episodes into clips."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from .episode_lists import format_episodes
from .loader import SampleKey

Item = TypeVar("Item")


class Span(NamedTuple):
    """Frames `start` to `stop` (exclusive) of an episode. `view` names the camera if there are several.

    With an `offset`, frames are counted as if the episode began at that frame of its video.
    """

    episode: int
    start: int
    stop: int
    view: str = ""
    offset: int = 0

    @property
    def length(self) -> int:
        return self.stop - self.start


def held_out_count(fraction: float, episodes: int) -> int:
    """Return the number of episodes that a fraction holds out. It is at least one, unless the fraction is 0."""
    if not fraction:
        return 0
    return max(1, round(fraction * episodes))


def split(lengths: Mapping[int, int], val_fraction: float, shortest: int) -> tuple[list[Span], list[Span]]:
    """Hold out the last episodes. If there is only one, hold out its end, at least `shortest` frames."""
    spans = [Span(episode, 0, length) for episode, length in sorted(lengths.items())]
    if val_fraction == 0:
        return spans, []
    if len(spans) > 1:
        held = min(len(spans) - 1, held_out_count(val_fraction, len(spans)))
        return spans[:-held], spans[-held:]
    (whole,) = spans
    cut = whole.stop - max(shortest, round(val_fraction * whole.stop))
    if cut < shortest:
        return spans, []
    return [whole._replace(stop=cut)], [whole._replace(start=cut)]


def spread_evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Return up to `count` items, one from the middle of each of as many equal stretches."""
    count = min(count, len(items))
    return [items[(2 * number + 1) * len(items) // (2 * count)] for number in range(count)]


class Split(NamedTuple):
    """The training, validation and test spans."""

    train: list[Span]
    val: list[Span]
    test: list[Span]

    @classmethod
    def of(cls, lengths: Mapping[int, int], val_fraction: float, test_fraction: float, shortest: int) -> "Split":
        """Test on the last episodes, and spread the validation episodes over the rest, since recordings drift."""
        if test_fraction == 0:
            train, val = split(lengths, val_fraction, shortest)
            return cls(train, val, test=[])
        rest, test = split(lengths, test_fraction, shortest)
        if len(rest) == 1 and test:
            train, val = split({rest[0].episode: rest[0].stop}, val_fraction, shortest)
            return cls(train, val, test)
        count = min(len(rest) - 1, held_out_count(val_fraction, len(lengths)))
        val = spread_evenly(rest, count)
        train = sorted(set(rest) - set(val))
        return cls(train, val, test)

    def describe(self, stride: int = 1) -> str:
        """Describe the split in words. `stride` is the number of video frames per frame of a span."""
        cut = {span.episode for span in (*self.val, *self.test) if span.start}

        def named(spans: list[Span]) -> str:
            episodes = {span.episode for span in spans}
            if len(episodes) == 1 and episodes <= cut:
                first = spans[0].start * stride
                last = (spans[0].stop - 1) * stride
                return f"frames {first} to {last} of episode {spans[0].episode}"
            listed = format_episodes(episodes)
            if 0 < len(listed) <= 60:
                return f"{len(episodes)} episode(s) ({listed})"
            return f"{len(episodes)} episode(s)"

        return f"trains on {named(self.train)}; validates on {named(self.val)}; tests on {named(self.test)}"


class Windows:
    """Fixed-length windows that cover each span. They tile it in evaluation and start at random in training.

    Without `by_length`, every span gets the same number of windows, whatever its length.
    """

    def __init__(self, spans: Sequence[Span], frames: int, by_length: bool = True) -> None:
        self.spans = spans
        self.frames = frames
        counts = [math.ceil(span.length / frames) for span in spans]
        if counts and not by_length:
            mean_count = math.ceil(sum(counts) / len(counts))
            counts = [mean_count] * len(counts)
        self.firsts = np.cumsum([0, *counts])
        """The index of each span's first window, and then the number of windows."""

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def __getitem__(self, key: SampleKey) -> Span:
        """Return a window. It is shorter than `frames` only if its span is."""
        which = int(self.firsts.searchsorted(key.item, side="right")) - 1
        span = self.spans[which]
        slack = max(0, span.length - self.frames)
        if key.draw is None:
            window_in_span = key.item - int(self.firsts[which])
            start = span.start + min(slack, window_in_span * self.frames)
        else:
            start = span.start + key.draw % (slack + 1)
        return Span(span.episode, start, min(start + self.frames, span.stop), span.view)
