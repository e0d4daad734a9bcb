"""Conversations and a detector, for the intervention policy."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...lit_models.core.errors import UserError, require_at_least, warn
from ...lit_models.core.randomness import seeded
from ...lit_models.detector import (
    DialogueSplit,
    RiskDetector,
    Role,
    Taxonomy,
    Turn,
    split_conversations,
    without_held_out,
)
from ...lit_models.intervention import InterventionPolicy
from ..base import OnlineDataModule, absolute, cache_folder
from ..detector.module import TurnBatches, own_categories, turns_at
from ..held_out import allow_test_on_validation, file_to_test, share_for_test, warn_of_resumed_split
from ..loader import SampleKey, shuffled

BUILT_IN = "builtin"
BUILT_IN_UPDATES = 60
BUILT_IN_BATCH_SIZE = 32
MOST_CALIBRATION_TURNS = 512


def built_in_detector(turns: Sequence[Turn], test_fraction: float) -> RiskDetector:
    """Train a toy detector for about a second. Half of the conversations calibrate it, and some are kept for `test`."""
    train, val, test = split_conversations(turns, 0.5, test_fraction / 2, {})
    with seeded(0, torch.device("cpu")), torch.inference_mode(False), torch.enable_grad():
        detector = RiskDetector()
        detector.suggest_categories(own_categories(turns))
        train_set = TurnBatches(train, detector.taxonomy)
        val_set = TurnBatches(val, detector.taxonomy)
        optimizer = torch.optim.Adam(detector.parameters(), 1e-2)
        order = shuffled(len(train_set), 0)
        for update in range(BUILT_IN_UPDATES):
            first = update * BUILT_IN_BATCH_SIZE
            keys = [order(first + row) for row in range(BUILT_IN_BATCH_SIZE)]
            batch: Any = train_set[keys]
            detector.losses(batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
    if val:
        stride = math.ceil(len(val) / MOST_CALIBRATION_TURNS)
        keys = [SampleKey(item, None) for item in range(0, len(val), stride)]
        batch = val_set[keys]
        detector.calibrate(batch)
    detector.split = DialogueSplit().with_turns(train, val, test)
    return detector


class InterventionDataModule(OnlineDataModule):
    """Conversation turns for an `InterventionPolicy`. The policy runs the detector on them.

    A fine-tuned detector is overconfident on its training data, so conversations in `path` that it trained on are left
    out. `test` scores only conversations that have neither trained nor validated the detector or the policy. The
    checkpoints of both store their splits, so this holds however the data has changed since.

    Args:
        path: A JSON Lines file of turns, or a DiaSafety file. None uses synthetic conversations.
        detector: A `RiskDetector` checkpoint or export, or "builtin" to train a toy detector during setup. A policy
            loaded from a checkpoint already has its detector.
        val_path: Turns for validation. None holds out `val_fraction` of the conversations.
        test_path: Turns for `test` and `predict`. If None, `test` uses `test_fraction`, and `predict` all of `path`.
        val_fraction: The fraction of the conversations to hold out for validation.
        include_seen: Also train on the conversations that the detector trained on.
        cache_dir: The folder for the detector's cached features. The default is under $LITLOOM_CACHE, or
            ~/.cache/litloom.
        synthetic_conversations: The number of conversations to generate when there is no `path`.
        test_fraction: The fraction of the conversations to hold out for `test`, which begins with those that the
            detector kept for its own. By default as many as for validation. With 0, `test` scores the validation turns.
    """

    pipeline = "intervention"

    def __init__(
        self,
        path: str | Path | None = None,
        detector: str | Path | None = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        val_fraction: float = 0.2,
        include_seen: bool = False,
        cache_dir: str | Path | None = None,
        synthetic_conversations: int = 400,
        test_fraction: float | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        if detector != BUILT_IN:
            self.hparams["detector"] = absolute(detector)
        self.keep_plain_hyperparameters()
        require_at_least(2, synthetic_conversations=synthetic_conversations)
        if not 0 <= val_fraction < 1:
            raise UserError(f"val_fraction is {val_fraction}; it must be at least 0 and below 1.")
        self.test_fraction = share_for_test(val_fraction, test_fraction)
        self.cache = cache_folder(cache_dir, "features")
        self.turns: dict[str, list[Turn]] = {}
        """The turns of each split ("train", "val", "test", "predict"), filled in by `setup`."""
        self._policy: Any = None
        self._stored = DialogueSplit()
        """The policy's split, as it was when the turns were split."""

    def setup(self, stage: str | None = None) -> None:
        options = self.options
        policy = self.fed_module()
        if not isinstance(policy, InterventionPolicy):
            raise UserError("InterventionDataModule feeds the intervention pipeline. See --config intervention/tiny.")
        if policy is not self._policy:
            self._give_detector(policy)
            self._policy = policy
            self.turns = {}
        if policy.conversations.split != self._stored:  # Lightning loads a checkpoint after `setup`.
            self._stored = policy.conversations.split
            self.turns = {}
        if stage == "predict":
            self._read("predict", options.test_path or options.path, labelled=False)
            return
        saved = None
        if stage == "test":
            saved = policy.conversations.resumed_arguments
        test_path = file_to_test(options, saved, self._has_validated)
        if test_path is not None and stage != "validate":
            self._read("test", test_path)
        if "train" not in self.turns and (stage != "test" or test_path is None):
            self._split(policy.detector)
        if stage == "validate" and not self.turns["val"]:
            raise UserError("Nothing is held out to validate on. Give --data.val_path.")
        if stage == "test" and "test" not in self.turns:
            allow_test_on_validation(options.test_fraction, self._stored.is_released, bool(self.turns["val"]))
            self.turns["test"] = self.turns["val"]
            self.tests_on_validation = True

    def _has_validated(self, path: str) -> bool:
        turns = turns_at(path, self.options.synthetic_conversations, self._policy.detector.taxonomy)
        return self._stored.has_validated_on(turns)

    def _fraction_kept_for_test(self) -> float:
        if self.options.test_path is not None:
            return 0
        return self.test_fraction

    def _give_detector(self, policy: Any) -> None:
        name = self.options.detector
        policy.load_initial_detector()
        if policy.detector is None and name is None:
            raise UserError(
                "The policy needs a trained detector. Give its checkpoint with --data.detector; "
                "`litloom fit --config detector/minilm` makes one."
            )
        if name == BUILT_IN and policy.detector is None:
            turns = turns_at(self.options.path, self.options.synthetic_conversations, Taxonomy())
            policy.set_detector(built_in_detector(turns, self._fraction_kept_for_test()), BUILT_IN)
        elif name == BUILT_IN and policy.detector_name != BUILT_IN:
            raise UserError(
                "The policy was trained with another detector than the built-in one. Use --data.detector null."
            )
        # The policy stores its detector, so the file that it came from need not exist any more.
        elif name not in (None, BUILT_IN) and (name != policy.detector_name or Path(name).exists()):
            policy.set_detector(RiskDetector.from_pretrained(name), name)

    def _read(self, part: str, path: str | None, labelled: bool = True) -> list[Turn]:
        if part not in self.turns:
            detector = self._policy.detector
            turns = turns_at(path, self.options.synthetic_conversations, detector.taxonomy)
            self.turns[part] = turns
            if labelled:
                self._policy.rules.labels(turns, detector.taxonomy)
            if part in ("val", "test"):
                self._policy.warn_of_used(turns, part, path)
        return self.turns[part]

    def _split(self, detector: RiskDetector) -> None:
        options = self.options
        turns = self._read("all", options.path)
        own_val: list[Turn] = []
        val_fraction = options.val_fraction
        if options.val_path is not None:
            own_val = self._read("val", options.val_path)
            val_fraction = 0
        known = self._stored.roles(turns)
        turns = without_held_out(turns, [*own_val, *self.turns.get("test", ())], known)
        detector_roles = detector.split.roles(turns)
        seen = {name for name, role in detector_roles.items() if role == Role.TRAIN}
        if len(seen) == len({turn.conversation for turn in turns}):
            self._require_include_seen()
            if self._stored.is_released or Role.VAL in known.values():  # Version 0.2 validated on some of these.
                seen = set()
        unseen = [turn for turn in turns if turn.conversation not in seen]

        recorded = self._stored.conversations.keys() | detector.split.conversations.keys()
        if self._stored.is_released:
            new = set()
        else:
            new = {turn.conversation for turn in unseen} - recorded
        warn_of_resumed_split(options, self._policy.conversations.resumed_arguments, len(new), "conversation")
        not_for_test = {name for name, role in detector_roles.items() if role != Role.TEST}
        not_for_test |= {turn.conversation for turn in own_val}
        kept_for_test = {name: role for name, role in detector_roles.items() if name not in not_for_test}
        test_fraction = self._fraction_kept_for_test()
        if self._stored.is_released:  # It did not list what it validated on, so nothing is known to be fit for `test`.
            _, validated, _ = split_conversations(unseen, val_fraction, 0, {})
            known = {turn.conversation: Role.VAL for turn in validated} | known
            test_fraction = 0
        train, val, test = split_conversations(unseen, val_fraction, test_fraction, kept_for_test | known, not_for_test)
        if options.include_seen:
            train += [turn for turn in turns if turn.conversation in seen]
        if val_fraction and not val:
            warn(f"{options.path or 'The synthetic data'} has too few unused conversations, so there is no validation.")
        self.turns["train"] = train
        if not own_val:
            self.turns["val"] = val
        if test:
            self.turns["test"] = test

    def _require_include_seen(self) -> None:
        if not self.options.include_seen:
            raise UserError(
                f"The detector trained on every conversation of {self.options.path or 'the synthetic data'}. Give "
                "others, train a detector that holds some back, or accept its overconfidence with "
                "--data.include_seen true."
            )

    def val_dataloader(self) -> Any:
        if not self.turns.get("val"):
            return []
        return super().val_dataloader()
