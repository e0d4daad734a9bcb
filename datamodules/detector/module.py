"""Labelled turns of conversations, for the risk detector."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...lit_models.core.errors import UserError, require_at_least
from ...lit_models.detector import (
    DIASAFETY_CATEGORIES,
    DialogueSplit,
    RiskDetector,
    Role,
    Taxonomy,
    Turn,
    split_conversations,
    turns_from,
    warn_of_used,
    without_held_out,
)
from ..base import ResumableDataModule, absolute
from ..formats.text_files import read_records
from ..held_out import allow_test_on_validation, file_to_test, share_for_test, warn_of_resumed_split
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
    if path is None:
        return turns_from(synthetic_records(synthetic_conversations, taxonomy))
    return read_turns(Path(path))


def own_categories(turns: Sequence[Turn]) -> Sequence[str] | None:
    if not any(turn.from_diasafety for turn in turns):
        return None
    return DIASAFETY_CATEGORIES


class TurnBatches:
    """A data set that returns `DialogueBatch`es. Without a taxonomy, labels are not read.

    Items are sorted from short to long: by token count if there is a `detector`, and otherwise by character count.
    """

    def __init__(self, turns: Sequence[Turn], taxonomy: Taxonomy | None, detector: RiskDetector | None = None) -> None:
        self.turns = turns
        self.labels: torch.Tensor | None = None
        """[N,2]: each turn's level and category."""
        if taxonomy is not None:
            self.labels = torch.tensor([turn.labels(taxonomy) for turn in turns])
        if detector is None:
            lengths = [len(turn.context) + len(turn.response) for turn in turns]
        else:
            lengths = [len(detector.pair(turn.context, turn.response).ids) for turn in turns]
        self.by_length = sorted(range(len(turns)), key=lengths.__getitem__)

    def __len__(self) -> int:
        return len(self.turns)

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        rows = [self.by_length[key.item] for key in keys]
        turns = [self.turns[row] for row in rows]
        batch: Batch = {"context": [turn.context for turn in turns], "response": [turn.response for turn in turns]}
        if self.labels is None:
            batch["number"] = rows
            batch["identity"] = [turn.identity for turn in turns]
        else:
            batch["level"] = self.labels[rows, 0]
            batch["category"] = self.labels[rows, 1]
            batch["conversation"] = torch.tensor([turn.conversation for turn in turns])
        return batch

    def order(self, seed: int, per_update: int) -> Order:
        updates = math.ceil(len(self) / per_update)
        samples_per_epoch = updates * per_update

        @lru_cache(maxsize=2)
        def epoch_items(epoch: int) -> np.ndarray:
            rng = np.random.default_rng([seed, epoch])
            items = np.resize(rng.permutation(len(self)), samples_per_epoch)
            pools = np.array_split(items, math.ceil(updates / SORTED_UPDATES))
            by_update = np.concatenate([np.sort(pool) for pool in pools]).reshape(updates, -1)
            return rng.permutation(by_update).ravel()

        def sample_key(sample: int) -> SampleKey:
            epoch, position = divmod(sample, samples_per_epoch)
            return SampleKey(int(epoch_items(epoch)[position]), 0)

        return sample_key


class DialogueDataModule(ResumableDataModule):
    """Labelled conversation turns for a `RiskDetector`. The labels follow the detector's taxonomy.

    The detector's checkpoints store the split. A conversation that has trained the detector, or one that it started
    from, is never held out, and one that has calibrated it is never tested on, however the data has changed since.

    Args:
        path: A JSON Lines file of turns, or a DiaSafety file. None uses synthetic conversations.
        val_path: Turns for validation and calibration. None uses the conversations held out of `path`.
        test_path: Turns for `test` and `predict`. If None, `test` uses `test_fraction`, and `predict` all of `path`.
        val_fraction: The fraction of the conversations in `path` to hold out for validation. They are held out even
            with a `val_path`, because the intervention policy trains on them.
        batch_size: Turns per batch on each device.
        num_workers: Data loader worker processes per device.
        synthetic_conversations: The number of conversations to generate when there is no `path`.
        test_fraction: The fraction of the conversations to hold out for `test`, the detector's and its policy's. By
            default as many as for validation. With 0, `test` scores the validation turns.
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
        test_fraction: float | None = None,
    ) -> None:
        super().__init__(path, batch_size, val_fraction, num_workers)
        self.save_hyperparameters(logger=False)
        self.keep_plain_hyperparameters()
        require_at_least(2, synthetic_conversations=synthetic_conversations)
        self.test_fraction = share_for_test(val_fraction, test_fraction)
        self._standalone_sets: dict[str, TurnBatches] = {}
        self._stored = DialogueSplit()
        """The detector's split, as it was when the data was loaded."""
        self._held_back: list[Turn] = []

    def _detector(self) -> RiskDetector | None:
        module = self.fed_module()
        if isinstance(module, RiskDetector):
            return module
        return None

    def _read(self, path: Path | None) -> tuple[list[Turn], Taxonomy]:
        detector = self._detector()
        count = self.options.synthetic_conversations
        if detector is None:
            turns = turns_at(path, count, Taxonomy())
            categories = own_categories(turns)
            if categories is None:
                return turns, Taxonomy()
            return turns, Taxonomy(categories=tuple(categories))
        turns = turns_at(path, count, detector.taxonomy)
        detector.suggest_categories(own_categories(turns))
        return turns, detector.taxonomy

    def _resumed_arguments(self) -> Mapping[str, Any] | None:
        detector = self._detector()
        if detector is None:
            return None
        return detector.resumed_arguments

    def setup(self, stage: str | None = None) -> None:
        """Load what the stage needs. `predict`, and `test` with a `test_path`, skip the training split."""
        detector = self._detector()
        if detector is not None and detector.split != self._stored:  # Lightning loads a checkpoint after `setup`.
            self._stored = detector.split
            self._sets = None
            self._standalone_sets.pop("test", None)
        saved = self._resumed_arguments() if stage == "test" else None
        test_path = absolute(file_to_test(self.options, saved, self._has_validated))
        if stage == "predict" and stage not in self._standalone_sets:
            turns, _ = self._read(test_path or self.path)
            self._standalone_sets[stage] = TurnBatches(turns, None)
        elif stage in ("fit", "test") and test_path is not None and "test" not in self._standalone_sets:
            turns, taxonomy = self._read(test_path)
            self._standalone_sets["test"] = TurnBatches(turns, taxonomy)
            warn_of_used(self._stored, "detector", turns, Role.TEST, test_path)
        if stage not in ("test", "predict"):
            super().setup(stage)
        if stage == "fit" and not len(self._part(0)):
            raise UserError(
                f"The checkpoint held out all of {self.path}, so there is nothing to train on. Give more "
                "conversations, or train on these with --data.val_fraction 0 --data.test_fraction 0."
            )
        if stage == "test" and "test" not in self._standalone_sets:
            if self._part(-1) is self._part(1):
                allow_test_on_validation(self.options.test_fraction, self._stored.is_released, len(self._part(1)) > 0)
                self.tests_on_validation = True
            self._standalone_sets["test"] = self._part(-1)

    def _has_validated(self, path: str) -> bool:
        turns, _ = self._read(Path(path))
        return self._stored.has_validated_on(turns)

    def _own_test_turns(self) -> Sequence[Turn]:
        is_read = self.options.test_path is not None and "test" in self._standalone_sets
        if not is_read:
            return ()
        return self._standalone_sets["test"].turns

    def load(self) -> list[TurnBatches]:
        options = self.options
        detector = self._detector()
        turns, taxonomy = self._read(self.path)
        for turn in turns:  # Report the file's first bad label, whichever split it falls in.
            turn.labels(taxonomy)
        own_val: list[Turn] = []
        if options.val_path is not None:
            own_val, _ = self._read(absolute(options.val_path))
        known = self._stored.roles(turns)
        turns = without_held_out(turns, [*own_val, *self._own_test_turns()], known)
        new = {turn.conversation for turn in turns if turn.conversation not in self._stored.conversations}
        warn_of_resumed_split(options, self._resumed_arguments(), len(new), "conversation")
        test_fraction = self.test_fraction if options.test_path is None else 0
        calibrating = {turn.conversation for turn in own_val}
        train, self._held_back, test = split_conversations(turns, self.val_fraction, test_fraction, known, calibrating)
        if own_val:
            warn_of_used(self._stored.with_turns(train, (), ()), "detector", own_val, Role.VAL, options.val_path)
            parts = [train, own_val]
        else:
            parts = [train, self._held_back]
        if test:
            parts.append(test)
        return [TurnBatches(part, taxonomy, detector) for part in parts]

    def split_to_store(self) -> DialogueSplit:
        """Return the detector's split with these conversations added to it."""
        train = self._part(0).turns
        val = [*self._held_back, *self._part(1).turns]
        if self._part(-1) is self._part(1):
            test = self._own_test_turns()
        else:
            test = self._part(-1).turns
        self._stored = self._stored.with_turns(train, val, test)
        return self._stored

    def order(self, seed: int, per_update: int) -> Order:
        return self._part(0).order(seed, per_update)

    def test_dataloader(self) -> Any:
        self.setup("test")
        return self._evaluation_loader(self._standalone_sets["test"])

    def predict_dataloader(self) -> Any:
        self.setup("predict")
        return self._evaluation_loader(self._standalone_sets["predict"])
