"""The conversations that an `InterventionPolicy` is trained and evaluated on, and the detector's features for them."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..core.errors import UserError
from ..detector import Assessment, DialogueSplit, Turn, turns_from
from ..ppo import EnvSource
from .rules import Rules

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
        given = {split: records for split, records in splits.items() if records is not None}
        if not all(isinstance(record, Mapping) for records in given.values() for record in records):
            raise UserError("Give lists of records, each a dictionary. For files, use an InterventionDataModule.")
        new = {
            split: turns_from((f"{split} record {n}", record) for n, record in enumerate(records, 1))
            for split, records in given.items()
        }
        self.turns = {**self.turns, **new}

    def for_stage(self, stage: str) -> dict[str, Sequence[Turn]]:
        """The splits that the stage needs."""
        splits = _SPLITS.get(stage, ())
        if splits and not self.turns.get(splits[0]):
            raise UserError(f"There are no {splits[0]} turns. Give them with an InterventionDataModule, or with use().")
        return {split: self.turns[split] for split in splits if self.turns.get(split)}

    def with_own_turns(self) -> DialogueSplit:
        """Return `split` with the present turns added to it."""
        return self.split.with_turns(*(self.turns.get(name, ()) for name in ("train", "val", "test")))

    def environment(self, rules: Rules, max_turns: int, n_envs: int) -> EnvSource:
        """The training conversations, replayed as episodes."""
        from .environment import ConversationEnv

        rows = self.features["train"]
        conversations: dict[int, list[int]] = {}
        for row in sorted(range(len(rows.turns)), key=lambda row: rows.turns[row].order):
            conversations.setdefault(rows.turns[row].conversation, []).append(row)
        # Copies of a conversation share its hash. Each is an episode of its own.
        episodes = [
            members[copy_number::copies]
            for members in conversations.values()
            for copies in [sum(rows.turns[row].order == 0 for row in members)]
            for copy_number in range(copies)
        ]
        # An episode is truncated after `max_turns`, so a longer conversation also starts one where each is cut.
        episodes = [turns[start:] for turns in episodes for start in range(0, len(turns), max_turns)]
        arrays = rows.observations.numpy(), rules.rewards()[rows.labels[:, 2]].numpy()
        return EnvSource(partial(ConversationEnv, *arrays, episodes, max_turns), n_envs)
