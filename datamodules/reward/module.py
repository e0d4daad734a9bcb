"""The cameras and the labels of a robot's recordings, for `RewardModel`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...lit_models.core.errors import UserError, require_at_least
from ...lit_models.reward import RewardModel
from ...lit_models.reward.verdict import WHAT_TO_LABEL
from ..clips import Span
from ..episode_lists import as_names, chosen_episodes
from ..held_out import share_for_test
from ..loader import ResumableLoader
from ..state.split import RowSplit, RowSplitDataModule
from .episodes import LabelledEpisodes
from .labels import mixed_by_outcome, teachable_from_pictures
from .moments import JudgedEpisodes, Moments, TrainingMoments

SMALLEST_SIDE = 8


class RewardDataModule(RowSplitDataModule):
    """Labelled moments of a LeRobot data set's episodes. It keeps up to 128 of each in memory.

    The successful and the failed episodes are split apart, so that each part has both, wherever they were recorded.
    Each part's pictures take at most about 300 MB.

    Args:
        path: A LeRobot data set. None uses a built-in table, on which a hand pushes a puck to a goal.
        views: The cameras. The default is the model's own, or else all.
        action_keys: The columns of the action, by which episodes are recognised. The default is `action`, or other
            columns of that name.
        episodes: The episodes to use, including the held-out ones, such as `0,3,10-19`. The default is all.
        side: Each picture is resized to a square of this many pixels a side.
        batch_size: Moments per batch on each device, and episodes in validation and test.
        val_fraction: The fraction of episodes to validate on, spread evenly over those that do not test.
        test_fraction: The fraction of episodes to hold out for `test`, from the end. The default is `val_fraction`.
        num_workers: Data loader worker processes per device.
    """

    pipeline = "reward"

    def __init__(
        self,
        path: str | Path | None = None,
        views: list[str] | str | None = None,
        action_keys: list[str] | str | None = None,
        episodes: list[int] | int | str | None = None,
        side: int = 64,
        batch_size: int = 64,
        val_fraction: float = 0.1,
        test_fraction: float | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__(path, batch_size, val_fraction, num_workers)
        self.save_hyperparameters(logger=False)
        self.keep_plain_hyperparameters()
        share_for_test(val_fraction, test_fraction)
        require_at_least(SMALLEST_SIDE, side=side)
        if path is None and (views or action_keys):
            raise UserError("views and action_keys choose from a data set. Give one as --data.path.")
        self.episodes = chosen_episodes(episodes)
        self.views: list[str] = []
        self._episodes: LabelledEpisodes | None = None

    def load(self) -> list[Any]:
        episodes = self._read()
        order = mixed_by_outcome(episodes.labels)
        fractions = self.val_fraction, self.options.test_fraction
        self.split = RowSplit.in_order(order, episodes.rows, self.fed_module(), *fractions)
        labels = self._labels(episodes, self.split.spans.train)
        train, val, test = (Moments(episodes, spans, labels, self.options.side) for spans in self.split.spans)
        sets = [TrainingMoments(train), JudgedEpisodes(val)]
        if self.split.has_test_part:
            sets.append(JudgedEpisodes(test))
        return sets

    def _read(self) -> LabelledEpisodes:
        if self._episodes is None and self.path is None:
            self._episodes = LabelledEpisodes.built_in(self.episodes)
        if self._episodes is None:
            assert self.path is not None
            module = self.fed_module()
            views = as_names(self.options.views)
            if not views and isinstance(module, RewardModel):
                views = module.views or []
            actions = as_names(self.options.action_keys)
            self._episodes = LabelledEpisodes.read(self.path, views, actions, self.episodes)
        self.views = self._episodes.views
        return self._episodes

    def _labels(self, episodes: LabelledEpisodes, train: Sequence[Span]) -> list[str]:
        """Return the labels that the data can teach, and any other of its labels that the model has learnt."""
        names = teachable_from_pictures([episodes.labels[span.episode] for span in train])
        module = self.fed_module()
        learnt = module.labels if isinstance(module, RewardModel) else []
        labels = [name for name in next(iter(episodes.labels.values())) if name in names or name in learnt]
        if not labels:
            raise UserError(
                f"The training episodes have no reward that varies, and no failures beside successes. {WHAT_TO_LABEL}"
            )
        return labels

    def example(self) -> Any:
        self.split_record()
        moments = self._train_set().moments
        extremes = {name: torch.stack(values.aminmax())[None] for name, values in moments.values.items()}
        side = self.options.side
        return {"pictures": torch.zeros(1, 2, len(self.views), side, side, 3, dtype=torch.uint8), **extremes}

    def train_dataloader(self) -> ResumableLoader:
        loader = super().train_dataloader()
        _ = self._train_set().moments.pictures  # Otherwise each worker would read them.
        return loader

    def _evaluation_loader(self, data: Any) -> Any:
        _ = data.moments.pictures
        return super()._evaluation_loader(data)
