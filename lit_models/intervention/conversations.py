"""The conversations that an `InterventionPolicy` is trained and evaluated on, and the detector's features for them."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..core.errors import UserError
from ..detector import Assessment, DialogueSplit, Role, Turn, turns_from, warn_of_used
from ..ppo import EnvSource
from .rules import REFERENCE, Rules

Records = Sequence[Mapping[str, Any]] | None
_SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",)}


class Features(NamedTuple):
    """Turns, the detector's assessment of them, their observations [N,D], and their labels [N,3] (see `Rules`)."""

    turns: Sequence[Turn]
    found: Assessment
    observations: Tensor
    labels: Tensor


class Conversations:
    """Each split's turns, and the features of those that the present stage uses."""

    def __init__(self) -> None:
        self.turns: Mapping[str, Sequence[Turn]] = {}
        self.features: dict[str, Features] = {}
        self.cache: Path | None = None
        self.split = DialogueSplit()
        """The conversations that the policy, and those that it started from, have trained on and held out."""
        self.resumed_arguments: Mapping[str, Any] | None = None
        """The data arguments of the policy's own checkpoint, or None if it has loaded none."""

    def add(self, **splits: Records) -> None:
        turns = dict(self.turns)
        for split, records in splits.items():
            if records is None:
                continue
            if not all(isinstance(record, Mapping) for record in records):
                raise UserError("Give lists of records, each a dictionary. For files, use an InterventionDataModule.")
            turns[split] = turns_from((f"{split} record {n}", record) for n, record in enumerate(records, 1))
        self.turns = turns

    def for_stage(self, stage: str) -> dict[str, Sequence[Turn]]:
        """The splits that the stage needs."""
        splits = _SPLITS.get(stage, ())
        if splits and not self.turns.get(splits[0]):
            raise UserError(f"There are no {splits[0]} turns. Give them with an InterventionDataModule, or with use().")
        return {split: self.turns[split] for split in splits if self.turns.get(split)}

    def with_own_turns(self) -> DialogueSplit:
        """Return `split` with the present turns added to it."""
        train = self.turns.get("train", ())
        val = self.turns.get("val", ())
        test = self.turns.get("test", ())
        return self.split.with_turns(train, val, test)

    def warn_if_not_held_out(self, split: str, detector_split: DialogueSplit) -> None:
        """Warn of a split's turns that the detector or the policy has met. A data module makes this check itself."""
        turns = self.turns[split]
        # The policy's training turns, too, should be held out from the detector.
        role = Role.TEST if split == "test" else Role.VAL
        warn_of_used(detector_split, "detector", turns, role, split)
        if split != "train":
            warn_of_used(self.with_own_turns(), "policy", turns, role, split)

    def environment(self, rules: Rules, max_turns: int, n_envs: int) -> EnvSource:
        """The training conversations, replayed as episodes."""
        from .environment import ConversationEnv

        train = self.features["train"]
        observations = train.observations.numpy()
        rewards = rules.rewards()[train.labels[:, REFERENCE]].numpy()
        episodes = _episodes(train.turns, max_turns)
        return EnvSource(partial(ConversationEnv, observations, rewards, episodes, max_turns), n_envs)


def _episodes(turns: Sequence[Turn], max_turns: int) -> list[list[int]]:
    """Return the rows of each episode's turns, in order."""
    conversations: dict[int, list[int]] = {}
    for row in sorted(range(len(turns)), key=lambda row: turns[row].order):
        conversations.setdefault(turns[row].conversation, []).append(row)
    episodes = []
    for members in conversations.values():
        # Copies of a conversation share its hash. Each is an episode of its own.
        copies = sum(turns[row].order == 0 for row in members)
        for copy_number in range(copies):
            rows = members[copy_number::copies]
            # An episode is truncated after `max_turns`, so a longer conversation also starts one where each is cut.
            for start in range(0, len(rows), max_turns):
                episodes.append(rows[start:])
    return episodes
