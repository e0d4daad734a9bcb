"""Batches for `ObjectModel`: short clips to train on, and whole episodes to score."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..clips import Span, Windows
from ..loader import Batch, SampleKey
from .episodes import TrackedEpisode

SCORED_PICTURES = 8


class TrackedSpans:
    """Spans whose objects are tracked only when they are first needed, since `test` needs no training episode."""

    def __init__(
        self, spans: Sequence[Span], track: Callable[[], list[TrackedEpisode]], picture_step: int, labels: Sequence[str]
    ) -> None:
        self.spans = spans
        self.picture_step = picture_step
        self.labels = labels
        self._track = track

    @cached_property
    def episodes(self) -> list[TrackedEpisode]:
        return self._track()

    def clip(self, number: int, start: int, steps: int, picture_rows: Tensor) -> dict[str, Tensor]:
        """Return one sample of an `ObjectBatch`. Past the episode's end its last row repeats, under the mask."""
        episode = self.episodes[number]
        length = len(episode.action)
        rows = start + torch.arange(steps + 1)
        actions = rows[:-1].clamp(max=length - 1)
        before = max(0, start - 1)
        return {
            "state": episode.state[rows.clamp(max=length)],
            "action": episode.action[actions],
            "poses": episode.poses[rows.clamp(max=length)],
            "pictures": episode.pictures[picture_rows // self.picture_step],
            "picture_rows": picture_rows - start,
            "mask": rows[:-1] < length,
            "previous_state": episode.state[before],
            "previous_action": episode.action[before],
            **{name: episode.labels[name][actions] for name in self.labels},
        }

    def whole(self, number: int) -> Batch:
        steps = len(self.episodes[number].action)
        return _stacked([self.clip(number, 0, steps, torch.zeros(1, dtype=torch.long))])


class TrainingClips:
    """Clips of `steps` actions, each with one of its pictures. A picture is kept at least every `steps` rows."""

    def __init__(self, tracked: TrackedSpans, steps: int) -> None:
        self.tracked = tracked
        self.steps = steps
        self.windows = Windows([Span(number, 0, span.length) for number, span in enumerate(tracked.spans)], 1 + steps)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        clips = []
        for key in keys:
            window = self.windows[key]
            kept = [row for row in range(window.start, window.stop) if row % self.tracked.picture_step == 0]
            row = kept[(key.draw or 0) // 2**16 % len(kept)]  # The draw's low bits have chosen the window.
            clips.append(self.tracked.clip(window.episode, window.start, self.steps, torch.tensor([row])))
        return _stacked(clips)


class ScoredEpisodes:
    """Whole episodes, each with the actions of the other one whose objects start farthest from its own."""

    def __init__(self, tracked: TrackedSpans) -> None:
        self.tracked = tracked

    def __len__(self) -> int:
        return len(self.tracked.spans)

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        episodes = self.tracked.episodes
        steps = max(len(episodes[key.item].action) for key in keys)
        first_places = torch.stack([episode.poses[0, :, :2] for episode in episodes])
        clips = []
        for key in keys:
            kept = torch.linspace(0, len(episodes[key.item].pictures) - 1, SCORED_PICTURES).long()
            clip = self.tracked.clip(key.item, 0, steps, kept * self.tracked.picture_step)
            if len(episodes) > 1:
                distances = (first_places - first_places[key.item]).norm(dim=2).sum(dim=1)
                distances[key.item] = -1
                other = episodes[int(distances.argmax())].action
                clip["wrong_action"] = other[torch.arange(steps).clamp(max=len(other) - 1)]
            clips.append(clip)
        return _stacked(clips)


def _stacked(clips: Sequence[dict[str, Tensor]]) -> Batch:
    return {key: torch.stack([clip[key] for clip in clips]) for key in clips[0]}
