"""What an `InterventionPolicy` works with: its frozen detector, and conversations as that detector sees them."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import Tensor

from ..core.checkpoint import KEY, check_header, read_checkpoint
from ..core.errors import UserError, warn
from ..detector import Assessment, RiskDetector, Turn, turns_from
from ..ppo import PPO, EnvSource, Spaces
from .features import extract, observe
from .rules import Rules

Records = Sequence[Mapping[str, Any]] | None


class Rows(NamedTuple):
    """Turns, what the detector says of them, their observations [N,D], and their labels [N,3] (see `Rules`)."""

    turns: Sequence[Turn]
    found: Assessment
    observations: Tensor
    labels: Tensor


class ConversationSetting(PPO):
    """The detector is part of the module, and so of its checkpoints: one file decides a live turn."""

    rules: Rules

    def begin(self) -> None:
        self.detector: Any = None
        self.detector_name = ""
        self.trained_on: set[int] = set()
        """The conversations that the policy has trained on."""
        self.cloned: Any = None
        """The actor as behaviour cloning left it."""
        self._turns: Mapping[str, Sequence[Turn]] = {}
        self._rows: dict[str, Rows] = {}
        self._cache: Path | None = None

    def use(
        self,
        detector: RiskDetector | str | Path | None = None,
        train: Records = None,
        val: Records = None,
        test: Records = None,
    ) -> Self:
        """Without an `InterventionDataModule`: give the detector, and the records for `train`, `val` and `test`."""
        if detector is not None:
            self.adopt(detector if isinstance(detector, RiskDetector) else RiskDetector.from_pretrained(detector))
        records = {part: some for part, some in (("train", train), ("val", val), ("test", test)) if some is not None}
        if not all(isinstance(one, Mapping) for some in records.values() for one in some):
            raise UserError("Give lists of records, each a dictionary. For files, use an InterventionDataModule.")
        numbered = {
            part: ((f"{part} record {n}", one) for n, one in enumerate(some, 1)) for part, some in records.items()
        }
        self._turns = {**self._turns, **{part: turns_from(some) for part, some in numbered.items()}}
        return self

    def adopt(self, detector: RiskDetector, name: str = "") -> None:
        """Take the detector, or refuse it if the policy already has another."""
        if self.detector is None:
            self.rules.check(detector.taxonomy)
            self.detector, self.detector_name = copy.deepcopy(detector).requires_grad_(False).eval(), name
            self.detector.suggest_categories(None)
            if not detector.calibrated:
                warn(f"{name or 'The detector'} is not calibrated, so its probabilities may mislead.")
        elif self.detector.fingerprint() != detector.fingerprint():
            raise UserError(
                f"The detector {name or 'given'} is not the one that the policy was trained with. "
                "Use --data.detector null."
            )

    def adopt_initial_detector(self) -> None:
        if self._init_from is not None and self.detector is None:
            self._adopt_from(read_checkpoint(self._init_from, checksum=False), self._init_from)

    def _adopt_from(self, checkpoint: Mapping[str, Any], name: object = "The checkpoint") -> None:
        check_header(checkpoint, self.pipeline, name)
        state = checkpoint["state_dict"]
        weights = {key.removeprefix("detector."): state[key] for key in state if key.startswith("detector.")}
        self.adopt(
            RiskDetector.from_description(checkpoint[KEY]["detector"], weights), checkpoint[KEY]["detector_name"]
        )
        self.trained_on |= set(checkpoint[KEY]["trained_on"])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.detector is not None:
            self.detector.eval()
        return self

    def fit_spaces(self, spaces: Spaces, *args: Any, **kwargs: Any) -> None:
        super().fit_spaces(spaces, *args, **kwargs)
        if self.cloned is None:
            self.cloned = copy.deepcopy(self.network.actor).requires_grad_(False)

    def observations(self, found: Assessment, turns: Sequence[Turn]) -> Tensor:
        return observe(found, turns, self.options.max_turns, self.options.scores_only)

    def assessments(self, turns: Sequence[Turn], cache: Path | None) -> Assessment:
        self.detector.to(self.trainer.strategy.root_device)
        if len(turns) > 1000:
            self.print(f"Running the detector over {len(turns):,} turns.", flush=True)
        return extract(self.detector, turns, self.global_rank, self.trainer.world_size, cache)

    def adapt_to_data(self) -> None:
        data, stage = self.trainer.datamodule, self.trainer.state.fn  # type: ignore[attr-defined]
        if data is not None:
            self._turns, self._cache = data.turns, data.cache
        self.adopt_initial_detector()
        if self.detector is None:
            raise UserError("The policy has no detector. Give --data.detector CKPT, or call use(detector, train=…).")
        parts = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",)}.get(stage or "", ())
        turns = {part: self._turns.get(part) or self._turns.get("val" if part == "test" else part) for part in parts}
        if parts and not turns[parts[0]]:
            raise UserError(f"There are no {parts[0]} turns. Give them with an InterventionDataModule, or with use().")
        self._warn_of_overlap(turns, filtered=data is not None)
        self._rows = {}
        for part, own in turns.items():
            if own:
                labels, found = self.rules.labels(own, self.detector.taxonomy), self.assessments(own, self._cache)
                self._rows[part] = Rows(own, found, self.observations(found, own), labels)
        if stage == "fit":
            self._source = self._replay(self._rows["train"])
            super().adapt_to_data()
        elif self.spaces is None:
            vectors = 0 if self.options.scores_only else 2 * self.detector.network.width
            width = 2 + len(self.detector.taxonomy.levels) + len(self.detector.taxonomy.categories) + vectors
            self.fit_spaces(Spaces(width, len(self.rules.actions), False))

    def _warn_of_overlap(self, turns: Mapping[str, Sequence[Turn] | None], filtered: bool) -> None:
        self.trained_on |= {turn.conversation for turn in turns.get("train") or ()}
        for part, own in turns.items() if self.trainer.is_global_zero else ():
            if own and not filtered:
                self.detector.warn_of_seen(own, part)
            if own and part != "train" and (seen := sum(turn.conversation in self.trained_on for turn in own)):
                warn(f"The policy trains on {seen} of the {len(own)} {part} turns, so they are not held out.")

    def _replay(self, rows: Rows) -> EnvSource:
        from .environment import ConversationEnv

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
        limit = self.options.max_turns
        if (cut := sum(max(0, len(episode) - limit) for episode in episodes)) and self.trainer.is_global_zero:
            warn(f"{cut} turn(s) lie beyond max_turns ({limit}). Behaviour cloning sees them, and PPO does not.")
        arrays = rows.observations.numpy(), self.rules.rewards()[rows.labels[:, 2]].numpy()
        return EnvSource(partial(ConversationEnv, *arrays, episodes, limit), self.options.n_envs)

    def source(self) -> EnvSource:
        return self._source

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY] |= {"detector": self.detector.description(), "detector_name": self.detector_name}
        checkpoint[KEY]["trained_on"] = sorted(self.trained_on)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self._restored:
            self._adopt_from(checkpoint)
        super().on_load_checkpoint(checkpoint)

    def load_initial_weights(self, name: str | Path) -> None:
        self._adopt_from(read_checkpoint(name, checksum=False), name)
        super().load_initial_weights(name)
