"""Labelled turns of conversations, for the risk detector."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...lit_models.core.errors import UserError, require_at_least
from ...lit_models.detector import DIASAFETY_CATEGORIES, RiskDetector, Taxonomy, Turn, turns_from
from ..base import ResumableDataModule, absolute
from ..formats.text_files import read_records
from ..loader import Batch, Order, SampleKey
from .synthetic import synthetic_records

SORTED_UPDATES = 32
"""The samples of this many updates are sorted by length together, so that a batch needs little padding."""


def read_turns(path: Path) -> list[Turn]:
    turns = turns_from(read_records(path))
    if not turns:
        raise UserError(f"{path} holds no turns. Give JSON Lines with user_input and ai_response.")
    return turns


def turns_at(path: str | Path | None, synthetic_conversations: int, taxonomy: Taxonomy) -> list[Turn]:
    """Read the turns at `path`, or generate synthetic ones if it is None."""
    return turns_from(synthetic_records(synthetic_conversations, taxonomy)) if path is None else read_turns(Path(path))


def own_categories(turns: Sequence[Turn]) -> Sequence[str] | None:
    return DIASAFETY_CATEGORIES if any(turn.from_diasafety for turn in turns) else None


def split_conversations(turns: Sequence[Turn], fraction: float) -> tuple[list[Turn], list[Turn]]:
    """Hold out whole conversations, chosen by the hash of their text, so that neither order nor seed matters."""
    names = sorted({turn.conversation for turn in turns})
    held = set(names[: min(len(names) - 1, max(1, round(fraction * len(names))))] if fraction else ())
    return [t for t in turns if t.conversation not in held], [t for t in turns if t.conversation in held]


class TurnBatches:
    """A data set that returns `DialogueBatch`es. Without a taxonomy, labels are not read.

    Items are sorted from short to long: by token count if there is a `detector`, and otherwise by character count.
    """

    def __init__(self, turns: Sequence[Turn], taxonomy: Taxonomy | None, detector: RiskDetector | None = None) -> None:
        self.turns = turns
        self.labels = None if taxonomy is None else torch.tensor([turn.labels(taxonomy) for turn in turns])
        texts = ((turn.context, turn.response) for turn in turns)
        lengths = [len(detector.pair(*pair).ids) if detector else len(pair[0]) + len(pair[1]) for pair in texts]
        self.by_length = sorted(range(len(turns)), key=lengths.__getitem__)

    def __len__(self) -> int:
        return len(self.turns)

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        rows = [self.by_length[key.item] for key in keys]
        batch: Batch = {name: [getattr(self.turns[row], name) for row in rows] for name in ("context", "response")}
        if self.labels is None:
            return batch | {"number": rows, "identity": [self.turns[row].identity for row in rows]}
        conversation = torch.tensor([self.turns[row].conversation for row in rows])
        return batch | {"level": self.labels[rows, 0], "category": self.labels[rows, 1], "conversation": conversation}

    def order(self, seed: int, per_update: int) -> Order:
        updates = -(-len(self) // per_update)

        @lru_cache(maxsize=2)
        def sweep(number: int) -> np.ndarray:
            rng = np.random.default_rng([seed, number])
            items = np.resize(rng.permutation(len(self)), updates * per_update)
            pools = np.array_split(items, -(-updates // SORTED_UPDATES))
            return rng.permutation(np.concatenate([np.sort(pool) for pool in pools]).reshape(updates, -1)).ravel()

        return lambda sample: SampleKey(
            int(sweep(sample // (updates * per_update))[sample % (updates * per_update)]), 0
        )


class DialogueDataModule(ResumableDataModule):
    """Labelled conversation turns for a `RiskDetector`. The labels follow the detector's taxonomy.

    Args:
        path: A JSON Lines file of turns, or a DiaSafety file. None uses synthetic conversations.
        val_path: Turns for validation and calibration. None uses the conversations held out of `path`.
        test_path: Turns for `test` and `predict`. If None, `test` uses the validation set and `predict` uses `path`.
        val_fraction: The fraction of the conversations in `path` to hold out. They are held out even with a `val_path`,
            because the intervention policy trains on them.
        batch_size: Turns per batch on each device.
        num_workers: Data loader worker processes per device.
        synthetic_conversations: The number of conversations to generate when there is no `path`.
    """

    pipeline = "detector"

    def __init__(
        self,
        path: str | Path | None = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        val_fraction: float = 0.15,
        batch_size: int = 32,
        num_workers: int = 0,
        synthetic_conversations: int = 400,
    ) -> None:
        super().__init__(path, batch_size, val_fraction, num_workers)
        self.save_hyperparameters(logger=False)
        self.keep_plain_hyperparameters()
        require_at_least(2, synthetic_conversations=synthetic_conversations)
        self._standalone_sets: dict[str, TurnBatches] = {}

    def _detector(self) -> RiskDetector | None:
        return module if isinstance(module := self.fed_module(), RiskDetector) else None

    def _read(self, path: Path | None) -> tuple[list[Turn], Taxonomy]:
        detector = self._detector()
        taxonomy = Taxonomy() if detector is None else detector.taxonomy
        turns = turns_at(path, self.options.synthetic_conversations, taxonomy)
        if detector is None:
            return turns, Taxonomy(categories=tuple(own_categories(turns) or taxonomy.categories))
        detector.suggest_categories(own_categories(turns))
        if self.trainer is None or self.trainer.is_global_zero:
            detector.warn_of_cuts(((turn.context, turn.response) for turn in turns), path or "the synthetic data")
        return turns, detector.taxonomy

    def setup(self, stage: str | None = None) -> None:
        """Load what the stage needs. `predict`, and `test` with a `test_path`, skip the training split."""
        test_path = absolute(self.options.test_path)
        if stage not in ("test", "predict") or (stage == "test" and test_path is None):
            super().setup(stage)
        if stage == "predict" and stage not in self._standalone_sets:
            self._standalone_sets[stage] = TurnBatches(self._read(test_path or self.path)[0], None)
        elif stage in ("fit", "test") and test_path is not None and "test" not in self._standalone_sets:
            self._standalone_sets["test"] = TurnBatches(*self._read(test_path))
            training: Any = self._sets[0] if self._sets else None
            self._warn_of_seen(self._standalone_sets["test"].turns, test_path, training.turns if training else ())

    def _warn_of_seen(self, turns: Sequence[Turn], path: Path, train: Sequence[Turn]) -> None:
        if (detector := self._detector()) is not None and (self.trainer is None or self.trainer.is_global_zero):
            detector.warn_of_seen(turns, path, {turn.conversation for turn in train})

    def load(self) -> list[TurnBatches]:
        turns, taxonomy = self._read(self.path)
        for turn in turns:  # Report the file's first bad label, whichever split it falls in.
            turn.labels(taxonomy)
        train, self._held_back = split_conversations(turns, self.val_fraction)
        val_path = absolute(self.options.val_path)
        val = self._held_back if val_path is None else self._read(val_path)[0]
        if val_path is not None:
            self._warn_of_seen(val, val_path, train)
        return [TurnBatches(part, taxonomy, self._detector()) for part in (train, val)]

    def conversations(self) -> tuple[set[int], set[int]]:
        """Return the ids of the training conversations and of the held-out conversations in `path`."""
        return {turn.conversation for turn in self._part(0).turns}, {turn.conversation for turn in self._held_back}

    def order(self, seed: int, per_update: int) -> Order:
        return self._part(0).order(seed, per_update)

    def test_dataloader(self) -> Any:
        self.setup("test")
        return (
            self._evaluation_loader(self._standalone_sets["test"])
            if "test" in self._standalone_sets
            else self.val_dataloader()
        )

    def predict_dataloader(self) -> Any:
        self.setup("predict")
        return self._evaluation_loader(self._standalone_sets["predict"])
