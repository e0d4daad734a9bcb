"""A fixed camera's recordings with their objects tracked, for `ObjectModel`."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...lit_models.core.errors import UserError, require_at_least, warn
from ...lit_models.objects import ObjectData, ObjectModel, Scene
from ..clips import Span, spread_evenly
from ..episode_lists import as_names, chosen_episodes
from ..held_out import share_for_test
from ..loader import ResumableLoader
from ..reward.labels import teachable
from ..state.split import RowSplit, RowSplitDataModule
from .clips import ScoredEpisodes, TrackedSpans, TrainingClips
from .episodes import Episodes, TrackedEpisode

MOST_TRAINING_ROWS = 60_000
MOST_HELD_OUT_ROWS = 12_000
"""Tracking takes a few milliseconds for each row, so a larger data set gives evenly spaced episodes."""
KEPT_PICTURES = 15_000


class ObjectDataModule(RowSplitDataModule):
    """Finds the scene of a LeRobot data set's training episodes, and tracks its objects. It keeps all in memory.

    A model that has a scene already, as a resumed one does, gets the objects of that scene.

    Args:
        path: A LeRobot data set. None uses a built-in table, on which a hand pushes a puck to a goal.
        view: The fixed camera. The default is the only one.
        state_keys: The columns to concatenate into the state. The default is that of `StateDataModule`.
        action_keys: The columns to concatenate into the action. The default is `action`, or other columns of that name.
        episodes: The episodes to use, including the held-out ones, such as `0,3,10-19`. The default is all.
        clip_rows: The number of actions in a training clip.
        batch_size: Clips per batch on each device.
        val_fraction: The fraction of episodes to validate on, spread evenly over those that do not test.
        test_fraction: The fraction of episodes to hold out for `test`, from the end. The default is `val_fraction`.
        num_workers: Data loader worker processes per device.
    """

    pipeline = "objects"

    def __init__(
        self,
        path: str | Path | None = None,
        view: str | None = None,
        state_keys: list[str] | str | None = None,
        action_keys: list[str] | str | None = None,
        episodes: list[int] | int | str | None = None,
        clip_rows: int = 8,
        batch_size: int = 128,
        val_fraction: float = 0.1,
        test_fraction: float | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__(path, batch_size, val_fraction, num_workers)
        self.save_hyperparameters(logger=False)
        self.keep_plain_hyperparameters()
        share_for_test(val_fraction, test_fraction)
        require_at_least(1, clip_rows=clip_rows)
        if path is None and (view or state_keys or action_keys):
            raise UserError("view, state_keys and action_keys choose from a data set. Give one as --data.path.")
        self.episodes = chosen_episodes(episodes)
        self.description = ObjectData()
        self._episodes: Episodes | None = None
        self._scene: Scene | None = None

    def load(self) -> list[Any]:
        episodes = self._read()
        self.split = RowSplit.of(episodes.rows, self.fed_module(), self.val_fraction, self.options.test_fraction)
        self._scene = None
        train, val, test = self.split.spans
        labels = self._labels(episodes, train)
        sets: list[Any] = [TrainingClips(self._tracked(train, MOST_TRAINING_ROWS, labels), self.options.clip_rows)]
        other_actions = torch.from_numpy(episodes.rows[train[0].episode].action) if train else None
        sets.append(ScoredEpisodes(self._tracked(val, MOST_HELD_OUT_ROWS, labels), other_actions))
        if self.split.has_test_part:
            sets.append(ScoredEpisodes(self._tracked(test, MOST_HELD_OUT_ROWS, labels), other_actions))
        return sets

    def _read(self) -> Episodes:
        if self._episodes is None and self.path is None:
            self._episodes = Episodes.built_in(self.episodes)
        if self._episodes is None:
            assert self.path is not None
            keys = as_names(self.options.state_keys), as_names(self.options.action_keys)
            self._episodes = Episodes.read(self.path, self.options.view, *keys, self.episodes)
        self.description = self._episodes.description
        return self._episodes

    def _labels(self, episodes: Episodes, train: Sequence[Span]) -> list[str]:
        """Return the labels that the data can teach, and any other of its labels that the model has learnt."""
        names = teachable([episodes.labels[span.episode] for span in train])
        module = self.fed_module()
        learnt = module.labels if isinstance(module, ObjectModel) else []
        return [name for name in next(iter(episodes.labels.values())) if name in names or name in learnt]

    def _tracked(self, spans: Sequence[Span], most_rows: int, labels: Sequence[str]) -> TrackedSpans:
        rows = sum(span.length for span in spans)
        if rows > most_rows:
            kept = spread_evenly(spans, max(1, len(spans) * most_rows // rows))
            warn(f"The objects are tracked through {len(kept)} of {len(spans)} episodes, or about {most_rows:,} rows.")
            spans = kept
        step = min(self.options.clip_rows, math.ceil(max(1, min(rows, most_rows)) / KEPT_PICTURES))
        return TrackedSpans(spans, partial(self._track, spans, step), step, labels)

    def _track(self, spans: Sequence[Span], picture_step: int) -> list[TrackedEpisode]:
        return self._read().tracked(spans, self.scene(), picture_step)

    def _modules_scene(self) -> Scene | None:
        module = self.fed_module()
        if isinstance(module, ObjectModel):
            return module.scene
        return None

    def scene(self) -> Scene:
        """Return the model's scene if it has one, and otherwise find that of the training episodes."""
        self.setup()
        if self._scene is None:
            self._scene = copy.deepcopy(self._modules_scene())
        if self._scene is None:
            self._scene = self._read().find_scene(self.split.spans.train)
        return self._scene.cpu()

    def is_outdated(self) -> bool:
        theirs = self._modules_scene()
        if self._scene is not None and theirs is not None and not self._scene.equals(theirs):
            return True
        return super().is_outdated()

    def training_episodes(self) -> list[Any]:
        self.split_record()
        tracked = self._train_set().tracked
        return [tracked.whole(number) for number in range(len(tracked.spans))]

    def train_dataloader(self) -> ResumableLoader:
        loader = super().train_dataloader()
        _ = self._train_set().tracked.episodes  # Otherwise each worker would track them.
        return loader

    def _evaluation_loader(self, data: Any) -> Any:
        _ = data.tracked.episodes
        return super()._evaluation_loader(data)
