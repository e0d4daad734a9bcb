"""Splitting episodes that are known by their states and actions, in keeping with a model's earlier splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ...lit_models.core.errors import UserError
from ...lit_models.core.io.episode_history import Record
from ...lit_models.core.module import TrainingModule
from ..base import ResumableDataModule
from ..clips import Split
from ..held_out import share_for_test
from ..loader import ResumableLoader
from ..splitting import SplitBasis, Splitter, nothing_held_out, warn_of_new_episodes, warn_of_testing_on_validation
from ..stored_split import StoredSplit, distinctive
from .episodes import StateEpisode

SHORTEST_SPAN = 2


@dataclass(frozen=True)
class RowSplit:
    """A split, and what it followed from.

    Attributes:
        spans: The training, validation and test spans.
        basis: The model's records that it was made by, and its own record.
        has_test_part: If false, `test` scores the validation episodes.
        new_episodes: How many episodes the model's own split did not know.
        follows_history: Whether any episode was in an earlier split.
    """

    spans: Split = field(default_factory=lambda: Split([], [], []))
    basis: SplitBasis = field(default_factory=SplitBasis)
    has_test_part: bool = False
    new_episodes: int = 0
    follows_history: bool = False

    @classmethod
    def in_order(
        cls,
        order: Sequence[int],
        episodes: Mapping[int, StateEpisode],
        module: Any,
        val_fraction: float,
        test_fraction: float | None,
    ) -> Self:
        """Split the episodes as if they had been recorded in this order."""
        split = cls.of(dict(enumerate(episodes[number] for number in order)), module, val_fraction, test_fraction)
        parts = (sorted(span._replace(episode=order[span.episode]) for span in spans) for spans in split.spans)
        return replace(split, spans=Split(*parts))

    @classmethod
    def of(
        cls, episodes: Mapping[int, StateEpisode], module: Any, val_fraction: float, test_fraction: float | None
    ) -> Self:
        basis = SplitBasis.of(module)
        splitter = Splitter(
            val_fraction=val_fraction,
            test_fraction=test_fraction,
            default_test_fraction=share_for_test(val_fraction, None),
            own=None if basis.own is None else StoredSplit.from_record(basis.own),
            ancestor=StoredSplit() if basis.ancestor is None else StoredSplit.from_record(basis.ancestor),
            strict=isinstance(module, TrainingModule) and module.built_from_config,
        )
        lengths = {number: len(episode.state) for number, episode in episodes.items()}
        fingerprints = distinctive({number: episode.fingerprints() for number, episode in episodes.items()})
        spans = splitter.split(lengths, fingerprints, SHORTEST_SPAN)
        basis.result = splitter.record(StoredSplit.of(spans, fingerprints)).to_record()
        has_test_part = bool(splitter.test_share)
        return cls(spans, basis, has_test_part, splitter.count_new(fingerprints), splitter.knows_any(fingerprints))


class RowSplitDataModule(ResumableDataModule):
    """A data module whose `load` makes a `RowSplit`, which checkpoints then record."""

    split = RowSplit()

    def is_outdated(self) -> bool:
        return not self.split.basis.holds_for(self.fed_module())

    def split_record(self) -> Record:
        """Return the split as a checkpoint stores it."""
        if not len(self._train_set()):
            raise UserError("All of these episodes are held out for this model, so none is left to train on.")
        return self.split.basis.result

    def describe_split(self) -> str:
        self.setup()
        return self.split.spans.describe()

    def require_held_out(self, stage: str) -> None:
        if not len(self._held_out_set(stage)):
            raise UserError(nothing_held_out(stage, self.split.follows_history))

    def train_dataloader(self) -> ResumableLoader:
        self.split_record()
        warn_of_new_episodes(self.split.new_episodes)
        return super().train_dataloader()

    def test_dataloader(self) -> Any:
        self.require_held_out("test")
        loader = super().test_dataloader()
        if self.tests_on_validation:
            warn_of_testing_on_validation()
        return loader
