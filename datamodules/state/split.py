"""Splitting episodes that are known by their states and actions, in keeping with a model's earlier splits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from ...lit_models.core.module import TrainingModule
from ..clips import Split
from ..held_out import share_for_test
from ..splitting import SplitBasis, Splitter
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
