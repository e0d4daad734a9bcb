"""Conversations and a detector, for the intervention policy."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from ...lit_models.core.errors import UserError, require_at_least
from ...lit_models.core.randomness import seeded
from ...lit_models.detector import RiskDetector, Taxonomy, Turn
from ...lit_models.intervention import InterventionPolicy
from ..base import OnlineDataModule, absolute, cache_folder
from ..detector.module import TurnBatches, own_categories, split_conversations, turns_at
from ..loader import SampleKey, shuffled

BUILT_IN = "builtin"
BUILT_IN_UPDATES = 60


def built_in_detector(turns: Sequence[Turn]) -> RiskDetector:
    """Train a toy detector for about a second on half of these conversations, and calibrate it on the rest."""
    with seeded(0, torch.device("cpu")), torch.inference_mode(False), torch.enable_grad():
        detector = RiskDetector()
        detector.suggest_categories(own_categories(turns))
        train, held_back = (TurnBatches(part, detector.taxonomy) for part in split_conversations(turns, 0.5))
        optimizer, order = torch.optim.Adam(detector.parameters(), 1e-2), shuffled(len(train), 0)
        for update in range(BUILT_IN_UPDATES):
            batch: Any = train[[order(32 * update + row) for row in range(32)]]
            detector.losses(batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
    if len(held_back):
        batch = held_back[[SampleKey(item, None) for item in range(0, len(held_back), -(-len(held_back) // 512))]]
        with torch.no_grad():
            detector.calibrate(detector(batch["context"], batch["response"])[0], detector.labels(batch))
    detector.trained_on, detector.held_back = (
        {turn.conversation for turn in part.turns} for part in (train, held_back)
    )
    return detector


class InterventionDataModule(OnlineDataModule):
    """Conversation turns for an `InterventionPolicy`. The policy runs the detector on them.

    A fine-tuned detector is overconfident on its training data, so conversations in `path` that it trained on are left
    out.

    Args:
        path: A JSON Lines file of turns, or a DiaSafety file. None uses synthetic conversations.
        detector: A `RiskDetector` checkpoint or export, or "builtin" to train a toy detector during setup. A policy
            loaded from a checkpoint already has its detector.
        val_path: Turns for validation. None holds out `val_fraction` of the conversations.
        test_path: Turns for `test` and `predict`. If None, `test` uses the validation set and `predict` uses `path`.
        val_fraction: The fraction of the conversations to hold out for validation.
        include_seen: Also train on the conversations that the detector trained on.
        cache_dir: The folder for the detector's cached features. The default is under $LITLOOM_CACHE, or
            ~/.cache/litloom.
        synthetic_conversations: The number of conversations to generate when there is no `path`.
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
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.hparams["detector"] = detector if detector == BUILT_IN else absolute(detector)
        self.keep_plain_hyperparameters()
        require_at_least(2, synthetic_conversations=synthetic_conversations)
        if not 0 <= val_fraction < 1:
            raise UserError(f"val_fraction is {val_fraction}; it must be at least 0 and below 1.")
        self.cache = cache_folder(cache_dir, "features")
        self.turns: dict[str, list[Turn]] = {}
        """The turns of each split ("train", "val", "test", "predict"), filled in by `setup`."""
        self._policy: Any = None

    def setup(self, stage: str | None = None) -> None:
        options, policy = self.options, self.fed_module()
        if not isinstance(policy, InterventionPolicy):
            raise UserError("InterventionDataModule feeds the intervention pipeline. See --config intervention/tiny.")
        if policy is not self._policy:
            self._give_detector(policy)
            self._policy, self.turns = policy, {}
        if stage == "predict":
            self._read("predict", options.test_path or options.path, labelled=False)
            return
        if options.test_path is not None and stage != "validate":
            self._read("test", options.test_path)
        if "train" not in self.turns and (stage != "test" or options.test_path is None):
            self._split(policy.detector)
        if stage in ("validate", "test") and not (self.turns.get("val") or (stage == "test" and "test" in self.turns)):
            raise UserError(f"Nothing is held out to {stage} on. Give --data.{stage.removesuffix('idate')}_path.")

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
            policy.set_detector(built_in_detector(turns), BUILT_IN)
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
            self.turns[part] = turns = turns_at(path, self.options.synthetic_conversations, detector.taxonomy)
            if labelled:
                self._policy.rules.labels(turns, detector.taxonomy)
            if self.trainer is None or self.trainer.is_global_zero:
                detector.warn_of_cuts(((turn.context, turn.response) for turn in turns), path or "the synthetic data")
                if part in ("val", "test"):
                    detector.warn_of_seen(turns, path)
        return self.turns[part]

    def _split(self, detector: RiskDetector) -> None:
        options = self.options
        turns = self._read("all", options.path)
        seen = detector.has_seen(turns)
        unseen = [turn for turn, known in zip(turns, seen, strict=True) if not known]
        if not (unseen or options.include_seen):
            raise UserError(
                f"The detector trained on every conversation of {options.path or 'the synthetic data'}. Give others, "
                "train a detector that holds some back, or accept its overconfidence with --data.include_seen true."
            )
        train, val = split_conversations(unseen or turns, options.val_fraction if options.val_path is None else 0)
        if options.include_seen and unseen:
            train += compress(turns, seen)
        self.turns |= {"train": train, "val": val if options.val_path is None else self._read("val", options.val_path)}

    def val_dataloader(self) -> Any:
        return super().val_dataloader() if self.turns.get("val") else []
