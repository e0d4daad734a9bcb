"""Batches for `ObjectModel`: short clips to train on, and whole episodes to score."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..clips import Span, Windows
from ..loader import Batch, SampleKey
from .episodes import TrackedEpisode

SCORED_PICTURES = 8
RARE_SUCCESS = 0.05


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

    @cached_property
    def _rows(self) -> dict[str, Tensor]:
        """All episodes' rows one after another. Each has a state more than it has actions, so its last is repeated."""
        parts = []
        for episode in self.episodes:
            of_actions = {"action": episode.action, **{name: episode.labels[name] for name in self.labels}}
            padded = {key: torch.cat([values, values[-1:]]) for key, values in of_actions.items()}
            parts.append({"state": episode.state, "poses": episode.poses, **padded})
        return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}

    @cached_property
    def _lengths(self) -> Tensor:
        return torch.tensor([span.length for span in self.spans])

    def clips(self, numbers: Sequence[int], starts: Sequence[int], steps: int, picture_rows: list[list[int]]) -> Batch:
        """Return an `ObjectBatch` of clips of these episodes. Past an end the last row repeats, under the mask."""
        last = self._lengths[list(numbers), None] - 1
        first = self._lengths.cumsum(dim=0)[list(numbers), None] - last - 1
        start = torch.tensor(starts)[:, None]
        within = start + torch.arange(steps + 1)
        rows = first + within.minimum(last)
        before = (first + (start - 1).clamp_min(0))[:, 0]
        pictures = []
        for number, own in zip(numbers, picture_rows, strict=True):
            pictures += [self.episodes[number].pictures[row // self.picture_step] for row in own]
        return {
            **{key: self._rows[key][rows] for key in ("state", "poses")},
            **{key: self._rows[key][rows[:, :-1]] for key in ("action", *self.labels)},
            "pictures": torch.stack(pictures).unflatten(0, (len(numbers), -1)),
            "picture_rows": torch.tensor(picture_rows) - start,
            "mask": within[:, :-1] < last,
            "previous_state": self._rows["state"][before],
            "previous_action": self._rows["action"][before],
        }

    def whole(self, number: int) -> Batch:
        return self.clips([number], [0], self.spans[number].length - 1, [[0]])


class TrainingClips:
    """Clips of `steps` actions, each with one of its pictures. A picture is kept at least every `steps` rows."""

    def __init__(self, tracked: TrackedSpans, steps: int) -> None:
        self.tracked = tracked
        self.steps = steps
        self.windows = Windows([Span(number, 0, span.length) for number, span in enumerate(tracked.spans)], 1 + steps)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        windows = [self._window(key) for key in keys]
        picture_rows = []
        for key, window in zip(keys, windows, strict=True):
            kept = [row for row in range(window.start, window.stop) if row % self.tracked.picture_step == 0]
            draw = (key.draw or 0) // 2**16  # The rest of the draw has chosen the window.
            picture_rows.append([kept[draw % len(kept)]])
        numbers = [window.episode for window in windows]
        return self.tracked.clips(numbers, [window.start for window in windows], self.steps, picture_rows)

    def _window(self, key: SampleKey) -> Span:
        """Only one window holds an episode's last row. If success shows only there, draw that one more often."""
        window = self.windows[key]
        if key.draw is None or not self._successes_are_rare:
            return window
        length = self.tracked.spans[window.episode].length
        start = min(key.draw % length, length - window.length)
        return window._replace(start=start, stop=start + window.length)

    @cached_property
    def _successes_are_rare(self) -> bool:
        if "success" not in self.tracked.labels:
            return False
        labels = torch.cat([episode.labels["success"] for episode in self.tracked.episodes])
        return bool((labels == 1).float().mean() < RARE_SUCCESS)


class ScoredEpisodes:
    """Whole episodes, each with the actions of the other one whose objects start farthest from its own.

    A lone episode gets the `spare_actions` of a training episode. All are padded to the longest, since under FSDP2
    every rank must call the networks equally often.
    """

    def __init__(self, tracked: TrackedSpans, spare_actions: Tensor | None) -> None:
        self.tracked = tracked
        self.spare_actions = spare_actions

    def __len__(self) -> int:
        return len(self.tracked.spans)

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        episodes = self.tracked.episodes
        steps = max(len(episode.action) for episode in episodes)
        numbers = [key.item for key in keys]
        picture_rows = []
        for number in numbers:
            kept = torch.linspace(0, len(episodes[number].pictures) - 1, SCORED_PICTURES).long()
            picture_rows.append((kept * self.tracked.picture_step).tolist())
        batch = self.tracked.clips(numbers, [0] * len(numbers), steps, picture_rows)
        if len(episodes) > 1 or self.spare_actions is not None:
            others = [self._other_actions(number) for number in numbers]
            batch["wrong_action"] = torch.stack([own[torch.arange(steps).clamp(max=len(own) - 1)] for own in others])
        return batch

    def _other_actions(self, number: int) -> Tensor:
        episodes = self.tracked.episodes
        if len(episodes) == 1:
            assert self.spare_actions is not None
            return self.spare_actions
        first_places = torch.stack([episode.poses[0, :, :2] for episode in episodes])
        distances = (first_places - first_places[number]).norm(dim=2).sum(dim=1)
        distances[number] = -1
        return episodes[int(distances.argmax())].action
