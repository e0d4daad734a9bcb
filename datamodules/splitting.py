"""Splitting episodes so that nothing is held out which a model, its ancestors or its VAE have trained on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ..lit_models.core.errors import UserError, warn
from ..lit_models.core.io.episode_history import Record
from .clips import Span, Split, held_out_count, spread_evenly
from .stored_split import Cut, Fingerprints, Part, StoredSplit

FEWEST_SCENES = 3
"""Whole scenes are held out only if there is one for each part."""
_NEW_EPISODES = "new episodes (also to --data.episodes, if the run has that)"


@dataclass
class SplitBasis:
    """The module's records that a data module split its episodes by, and the record of the result.

    A plain `Trainer` sets up the data before it loads a checkpoint, so the split may have to be made again.
    """

    own: Record | None = None
    ancestor: Record | None = None
    result: Record = field(default_factory=dict)

    @classmethod
    def of(cls, module: Any) -> Self:
        history = getattr(module, "episode_history", None)
        if history is None:
            return cls()
        return cls(history.own, history.ancestor)

    def holds_for(self, module: Any) -> bool:
        """Return whether the module's records are still those that the split was made by, or are its result."""
        if module is None:
            return True
        now = self.of(module)
        is_unchanged = now.own == self.own and now.ancestor == self.ancestor
        return is_unchanged or now.own == self.result


@dataclass(frozen=True)
class Splitter:
    """Splits episodes, given the splits that came before.

    A run keeps its own held-out episodes. Further ones are taken only from episodes that no earlier run trained on, and
    for testing only from those that chose no checkpoint. Copies of an episode stay in one part, and so do the episodes
    of a scene.

    Attributes:
        val_fraction: The fraction of episodes to validate on.
        test_fraction: The fraction to test on. None is the run's own earlier fraction, or else `default_test_fraction`.
        default_test_fraction: The fraction that a new run tests on.
        own: The split of the run that is resumed or evaluated.
        ancestor: The split of the run whose weights a new run starts from.
        vae: The split of the VAE that made the latents.
        strict: Refuse a fraction above the run's own if it changes nothing. Otherwise it may be a mere default.
    """

    val_fraction: float
    test_fraction: float | None
    default_test_fraction: float
    own: StoredSplit | None = None
    ancestor: StoredSplit = field(default_factory=StoredSplit)
    vae: StoredSplit = field(default_factory=StoredSplit)
    strict: bool = False

    @property
    def test_share(self) -> float:
        """The fraction to test on. At 0, `test` scores the validation episodes."""
        if self.test_fraction is not None:
            return self.test_fraction
        if self.own is not None:
            return self.own.test_fraction
        return self.default_test_fraction

    @property
    def history(self) -> StoredSplit:
        """Everything that the weights themselves have seen."""
        if self.own is None:
            return self.ancestor
        return self.own

    def record(self, used: StoredSplit) -> StoredSplit:
        """Return what a checkpoint stores after training with the split `used`."""
        return replace(used, val_fraction=self.val_fraction, test_fraction=self.test_share) | self.history

    def knows_any(self, fingerprints: Fingerprints) -> bool:
        """Return whether an earlier split limits that of these episodes."""
        return bool(_parts_in(self.history | self.vae, fingerprints))

    def count_new(self, fingerprints: Fingerprints) -> int:
        """Return how many of these episodes the run's own data did not have, or 0 for a new run."""
        if self.own is None:
            return 0
        return len(fingerprints) - len(_parts_in(self.own, fingerprints))

    def validated_any(self, spans: Sequence[Span], fingerprints: Fingerprints) -> bool:
        """Return whether any of these held-out spans helped to choose a checkpoint of the weights."""
        return any(self.history.part_of(fingerprints[span.episode]) in ("train", "val") for span in spans)

    def split(
        self,
        lengths: Mapping[int, int],
        fingerprints: Fingerprints,
        shortest: int,
        stride: int = 1,
        scenes: Mapping[int, str | None] | None = None,
    ) -> Split:
        """Split the episodes.

        Args:
            lengths: Each episode's number of frames.
            fingerprints: Each episode's distinctive fingerprints.
            shortest: The fewest frames that a part of an episode may have.
            stride: The number of video frames for each of those frames.
            scenes: Each episode's `Source.scene`.
        """
        copies: dict[tuple[str, int], list[int]] = {}
        for episode in sorted(lengths):
            content = (fingerprints[episode][0], lengths[episode])
            copies.setdefault(content, []).append(episode)
        # The first episode of each group of copies stands for them all.
        groups = {episodes[0]: episodes for episodes in copies.values()}
        group_lengths = {first: lengths[first] for first in groups}
        parts = self._split_scenes(group_lengths, _pooled(fingerprints, groups), shortest, stride, scenes or {})
        if len(groups) == len(lengths):
            return parts
        return Split(
            train=_with_copies(parts.train, groups),
            val=_with_copies(parts.val, groups),
            test=_with_copies(parts.test, groups),
        )

    def _split_scenes(
        self,
        lengths: Mapping[int, int],
        fingerprints: Fingerprints,
        shortest: int,
        stride: int,
        scenes: Mapping[int, str | None],
    ) -> Split:
        """Split one episode of each scene, and let the others follow it."""
        groups = self._scene_groups(fingerprints, scenes)
        if groups:
            leading_lengths = {leader: lengths[leader] for leader in groups}
            parts = self._split_distinct(leading_lengths, _pooled(fingerprints, groups), shortest, stride)
            divides_a_scene = any(span.start and len(groups[span.episode]) > 1 for span in (*parts.val, *parts.test))
            if not divides_a_scene:
                return Split(
                    train=_with_rest_of_scenes(parts.train, groups, lengths),
                    val=_with_rest_of_scenes(parts.val, groups, lengths),
                    test=_with_rest_of_scenes(parts.test, groups, lengths),
                )
        return self._split_distinct(lengths, fingerprints, shortest, stride)

    def _scene_groups(self, fingerprints: Fingerprints, scenes: Mapping[int, str | None]) -> dict[int, list[int]]:
        """Return each scene's episodes under the one that stands for it, or nothing if scenes do not matter.

        That one is chosen by its fingerprint. The first would put the scenes with the fewest clips last, to be tested.
        """
        by_scene: dict[str | int, list[int]] = {}
        for episode in fingerprints:
            by_scene.setdefault(scenes.get(episode) or episode, []).append(episode)
        if len(by_scene) < FEWEST_SCENES or len(by_scene) == len(fingerprints):
            return {}
        earlier = self.history, self.vae
        groups = {}
        for episodes in by_scene.values():
            if any(_is_divided(stored, episodes, fingerprints) for stored in earlier):
                groups.update({episode: [episode] for episode in episodes})  # They keep their parts.
            else:
                groups[min(episodes, key=lambda episode: fingerprints[episode][0])] = episodes
        return dict(sorted(groups.items()))

    def _split_distinct(
        self, lengths: Mapping[int, int], fingerprints: Fingerprints, shortest: int, stride: int
    ) -> Split:
        kept = _parts_in(self.own or StoredSplit(), fingerprints)
        inherited = _parts_in(self.ancestor | self.vae, fingerprints)
        if not kept and not inherited:
            fresh = self._usual(lengths, self.val_fraction, self.test_share, shortest)
            if self.val_fraction and not fresh.val:
                frames = sum(span.length for span in fresh.train)
                warn(f"Only {frames} frames are left to train on, too few to hold any out, so there is no validation.")
            return fresh

        val, test = self._held_out(fingerprints, kept, inherited)
        held_out = {*val, *test}
        train = [episode for episode in lengths if episode not in held_out]
        whole = Split(_whole_spans(train, lengths), _whole_spans(val, lengths), _whole_spans(test, lengths))
        if len(train) != 1:
            return whole
        # Where a run's own split differs from what its VAE saw, as it could before splits were stored, the run's holds.
        if train[0] in kept:
            earlier = self.history
        else:
            earlier = self.history | self.vae.for_another_model()
        cut = earlier.cut_of(fingerprints[train[0]])
        if cut is None:
            return whole
        val_fraction = 0 if val else self.val_fraction
        test_fraction = 0 if test else self.test_share
        usual = self._usual({train[0]: lengths[train[0]]}, val_fraction, test_fraction, shortest)
        divided = _delayed(usual, cut, shortest, stride)
        return Split(divided.train, whole.val or divided.val, whole.test or divided.test)

    def _usual(self, lengths: Mapping[int, int], val_fraction: float, test_fraction: float, shortest: int) -> Split:
        """Split episodes that no run has seen. If only one part can be held out, by default it is validation."""
        split = Split.of(lengths, val_fraction, test_fraction, shortest)
        if val_fraction and not split.val and self.test_fraction is None:
            return Split.of(lengths, val_fraction, 0, shortest)
        return split

    def _held_out(
        self, fingerprints: Fingerprints, kept: Mapping[int, Part], inherited: Mapping[int, Part]
    ) -> tuple[list[int], list[int]]:
        """Return the whole episodes to validate and to test on."""
        own = self.own or StoredSplit()
        val_quota = held_out_count(self.val_fraction, len(fingerprints))
        test_quota = held_out_count(self.test_share, len(fingerprints))
        val = [episode for episode, part in kept.items() if part == "val"]
        test = [episode for episode, part in kept.items() if part == "test"]
        if self.val_fraction < own.val_fraction:
            val = spread_evenly(val, val_quota)
        if self.test_share < own.test_fraction:
            test = _last(test, test_quota)
        if val and self.val_fraction <= own.val_fraction:
            val_quota = len(val)  # Scores on other episodes could not be compared with that of best.ckpt.

        unused = [episode for episode in fingerprints if episode not in kept and inherited.get(episode) != "train"]
        has_training = len(unused) + len(val) + len(test) < len(fingerprints)
        spare = len(unused)
        if not has_training:  # One of them must be left to train on.
            spare = max(0, spare - 1)
        val_wanted = max(0, val_quota - len(val))
        test_wanted = max(0, test_quota - len(test))
        more_val, more_test = _shared(spare, val_wanted, test_wanted)
        tested = [episode for episode in unused if inherited.get(episode) == "test"]
        validated = [episode for episode in unused if inherited.get(episode) == "val"]
        new = [episode for episode in unused if episode not in inherited]
        if spare == 1 and validated and not val and val_quota:
            more_val = 1
            more_test = 0

        by_the_vae_alone = [episode for episode in validated if self.ancestor.part_of(fingerprints[episode]) != "val"]
        test_candidates = [*reversed(tested), *reversed(new), *reversed(by_the_vae_alone)]
        added_test = test_candidates[:more_test]
        added_val: list[int] = []
        taken = set(added_test)
        for candidates in (validated, new, tested):
            left = [episode for episode in candidates if episode not in taken]
            added_val += spread_evenly(left, more_val - len(added_val))

        if self.own is not None and self.strict:
            _require_effect("val_fraction", self.val_fraction, own.val_fraction, val_wanted, added_val)
            _require_effect("test_fraction", self.test_share, own.test_fraction, test_wanted, added_test)
        return sorted(val + added_val), sorted(test + added_test)


def nothing_held_out(stage: str, by_history: bool) -> str:
    """Say why there is nothing to score, and what to do. `by_history` is whether earlier training limits the choice."""
    if not by_history:
        return f"Nothing is held out to {stage} on. Raise --data.val_fraction, or give more data."
    cause = f"Nothing is left to {stage} on, since the model or its VAE has seen the other episodes."
    if stage == "validate":
        return f"{cause} Add {_NEW_EPISODES}."
    otherwise = "score the validation episodes, which chose best.ckpt, with --data.test_fraction 0"
    return f"{cause} Add {_NEW_EPISODES}, or {otherwise}."


def warn_of_new_episodes(count: int) -> None:
    if count:
        warn(
            f"The data has {count} episode(s) that are new or changed since the checkpoint. The others keep their "
            "parts of the split. The run trains on them only for the updates that it has left."
        )


def warn_of_shared_scenes(split: Split, scenes: Mapping[int, str | None]) -> None:
    trained = {scenes[span.episode] for span in split.train} - {None}
    if any(scenes[span.episode] in trained for span in (*split.val, *split.test)):
        warn(
            "Some held-out frames show a scene that trains, so the scores say little about new places. Whole scenes "
            f"are held out only if there are at least {FEWEST_SCENES}, and no earlier run or VAE has divided them."
        )


def warn_of_testing_on_validation() -> None:
    warn(
        "No episodes were held out for testing, so `test` scores the validation episodes. They chose best.ckpt, so the "
        "scores are optimistic. For true ones, add new episodes and give --data.test_fraction."
    )


def _parts_in(stored: StoredSplit, fingerprints: Fingerprints) -> dict[int, Part]:
    """Return the part of each episode that the stored split knows."""
    if stored == StoredSplit():
        return {}
    parts = ((episode, stored.part_of(own)) for episode, own in fingerprints.items())
    return {episode: part for episode, part in parts if part is not None}


def _whole_spans(episodes: Sequence[int], lengths: Mapping[int, int]) -> list[Span]:
    return [Span(episode, 0, lengths[episode]) for episode in episodes]


def _pooled(fingerprints: Fingerprints, groups: Mapping[int, Sequence[int]]) -> dict[int, list[str]]:
    """Give the episode that stands for each group the fingerprints of all its episodes."""
    pooled: dict[int, list[str]] = {}
    for leader, episodes in groups.items():
        pooled[leader] = []
        for episode in episodes:
            pooled[leader].extend(fingerprints[episode])
    return pooled


def _is_divided(stored: StoredSplit, episodes: Sequence[int], fingerprints: Fingerprints) -> bool:
    """Return whether an earlier split held out some of these episodes, or the end of one, and not all alike."""
    parts = {stored.part_of(fingerprints[episode]) for episode in episodes} - {None}
    has_cut = any(fingerprint in stored.cuts for episode in episodes for fingerprint in fingerprints[episode])
    return len(parts) > 1 or has_cut


def _with_rest_of_scenes(
    spans: Sequence[Span], groups: Mapping[int, Sequence[int]], lengths: Mapping[int, int]
) -> list[Span]:
    extended = list(spans)
    for span in spans:
        others = [episode for episode in groups[span.episode] if episode != span.episode]
        extended += _whole_spans(others, lengths)
    return sorted(extended)


def _with_copies(spans: Sequence[Span], groups: Mapping[int, Sequence[int]]) -> list[Span]:
    """Repeat each span for every episode in its episode's group."""
    repeated = []
    for span in spans:
        repeated += [span._replace(episode=episode) for episode in groups[span.episode]]
    return sorted(repeated)


def _last(episodes: Sequence[int], count: int) -> list[int]:
    return list(episodes[max(0, len(episodes) - count) :])


def _shared(spare: int, val: int, test: int) -> tuple[int, int]:
    """Divide too few spare episodes in proportion, with at least one for each part if there are two."""
    if val + test <= spare:
        return val, test
    for_test = math.ceil(spare * test / (val + test))
    if val and spare > 1:
        for_test = min(for_test, spare - 1)
    return spare - for_test, for_test


def _require_effect(name: str, fraction: float, before: float, wanted: int, added: Sequence[int]) -> None:
    """Refuse a fraction that was raised in a trained run, if that cannot hold out any more episodes."""
    if fraction > before and wanted > 0 and not added:
        raise UserError(
            f"{name} {fraction} cannot take effect: the run had {before}, and the model has seen all the other "
            f"episodes. Leave it out, or add {_NEW_EPISODES}."
        )


def _delayed(usual: Split, cut: Cut, shortest: int, stride: int) -> Split:
    """Move the held-out ends of one episode later, past the frames that `cut` says were used before."""
    episode = usual.train[0].episode
    end = max(span.stop for span in (*usual.train, *usual.val, *usual.test))
    test_start = end
    if usual.test:
        earliest = max(usual.test[0].start, math.ceil(cut.validated / stride))
        if end - earliest >= shortest:
            test_start = earliest
    val_start = test_start
    if usual.val:
        earliest = max(usual.val[0].start, math.ceil(cut.trained / stride))
        if test_start - earliest >= shortest:
            val_start = earliest

    def spans(start: int, stop: int) -> list[Span]:
        if start >= stop:
            return []
        return [Span(episode, start, stop)]

    return Split(train=spans(0, val_start), val=spans(val_start, test_start), test=spans(test_start, end))
