"""The split as a checkpoint stores it: the fingerprints of the episodes in each part."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from ..lit_models.core.io.export_paths import is_hidden
from .clips import Span, Split
from .fingerprints import DIGITS

Part = Literal["train", "val", "test"]
Fingerprints = Mapping[int, Sequence[str]]
"""Each episode's fingerprints, by its number."""


class Cut(NamedTuple):
    """For an episode whose end was held out: how many of its first video frames trained, and trained or validated."""

    trained: int = 0
    validated: int = 0


def distinctive(fingerprints: Fingerprints) -> dict[int, list[str]]:
    """Drop the fingerprints that different episodes share, such as that of a dead camera or of a scripted motion."""
    without_copies = {own[0]: own for own in fingerprints.values()}
    counts: Counter[str] = Counter()
    for own in without_copies.values():
        counts.update(set(own))
    kept = {}
    for episode, (first, *others) in fingerprints.items():
        unshared = [fingerprint for fingerprint in others if counts[fingerprint] <= 1]
        kept[episode] = [first, *unshared]
    return kept


@dataclass(frozen=True)
class StoredSplit:
    """Every episode that a run or its ancestors have used, including those that have since left the data set.

    Attributes:
        train: The fingerprints of the episodes that trained.
        val: Those that validated, and so chose `best.ckpt`.
        test: Those that were held out for `test`.
        cuts: The episodes that were divided by frames, by fingerprint.
        val_fraction: The fraction that the run asked to validate on.
        test_fraction: The fraction that it asked to test on.
    """

    train: frozenset[str] = frozenset()
    val: frozenset[str] = frozenset()
    test: frozenset[str] = frozenset()
    cuts: Mapping[str, Cut] = field(default_factory=dict)
    val_fraction: float = 0.0
    test_fraction: float = 0.0

    @classmethod
    def of(cls, split: Split, fingerprints: Fingerprints, stride: int = 1) -> Self:
        """Record a split. `stride` is the number of video frames for each frame of a span."""
        divided = {span.episode for span in (*split.val, *split.test) if span.start}

        def whole(spans: Iterable[Span]) -> frozenset[str]:
            found: set[str] = set()
            for span in spans:
                if span.episode not in divided:
                    found.update(fingerprints[span.episode])
            return frozenset(found)

        def frames_reached(spans: Iterable[Span], episode: int) -> int:
            stops = [span.stop for span in spans if span.episode == episode]
            if not stops:
                return 0
            return (max(stops) - 1) * stride + 1

        cuts: dict[str, Cut] = {}
        for episode in divided:
            trained = frames_reached(split.train, episode)
            validated = frames_reached((*split.train, *split.val), episode)
            for fingerprint in fingerprints[episode]:
                cuts[fingerprint] = Cut(trained, validated)
        return cls(whole(split.train), whole(split.val), whole(split.test), cuts)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        cuts = {fingerprint: Cut(trained, validated) for fingerprint, (trained, validated) in record["cuts"].items()}
        return cls(
            train=_unpacked(record["train"]),
            val=_unpacked(record["val"]),
            test=_unpacked(record["test"]),
            cuts=cuts,
            val_fraction=record["val_fraction"],
            test_fraction=record["test_fraction"],
        )

    def to_record(self) -> dict[str, Any]:
        return {
            "train": _packed(self.train),
            "val": _packed(self.val),
            "test": _packed(self.test),
            "cuts": {fingerprint: list(cut) for fingerprint, cut in sorted(self.cuts.items())},
            "val_fraction": self.val_fraction,
            "test_fraction": self.test_fraction,
        }

    def __or__(self, other: "StoredSplit") -> "StoredSplit":
        """Join two records. Training outranks validation, which outranks testing. The fractions are the left one's."""
        train = self.train | other.train
        val = (self.val | other.val) - train
        test = (self.test | other.test) - train - val
        cuts: dict[str, Cut] = {}
        for fingerprint in (self.cuts.keys() | other.cuts.keys()) - train:
            cuts[fingerprint] = _furthest([self.cuts.get(fingerprint, Cut()), other.cuts.get(fingerprint, Cut())])
        return replace(self, train=train, val=val, test=test, cuts=cuts)

    def part_of(self, fingerprints: Sequence[str]) -> Part | None:
        """Return the part that an episode was in, or None if it is new. A divided episode counts as trained on."""
        if not self.train.isdisjoint(fingerprints) or any(one in self.cuts for one in fingerprints):
            return "train"
        if not self.val.isdisjoint(fingerprints):
            return "val"
        if not self.test.isdisjoint(fingerprints):
            return "test"
        return None

    def cut_of(self, fingerprints: Sequence[str]) -> Cut | None:
        """Return how far into an episode training and validation reached, or None if all of it trained."""
        if not self.train.isdisjoint(fingerprints):
            return None
        cuts = [self.cuts.get(fingerprint, Cut()) for fingerprint in fingerprints]
        if not self.val.isdisjoint(fingerprints):
            cuts.append(Cut(validated=sys.maxsize))
        return _furthest(cuts)

    def for_another_model(self) -> "StoredSplit":
        """Drop the marks of validation, since it chose no checkpoint of that model."""
        cuts = {fingerprint: cut._replace(validated=cut.trained) for fingerprint, cut in self.cuts.items()}
        return replace(self, val=frozenset(), cuts=cuts)


def is_numbered(record: Mapping[str, Any]) -> bool:
    """Return whether a record is of version 0.1 or 0.2, which knew episodes by number and stored no fingerprints."""
    return "arguments" in record


def derived_split(
    arguments: Mapping[str, Any], lengths: Mapping[int, int], fingerprints: Fingerprints, shortest: int, stride: int
) -> StoredSplit:
    """Return the split that version 0.1 or 0.2 made of these episodes, given its data module's arguments."""
    if arguments.get("val_path"):
        val_fraction = 0
    else:
        val_fraction = arguments["val_fraction"]
    test_fraction = arguments.get("test_fraction") or 0
    stored = StoredSplit()
    if lengths:
        split = Split.of(lengths, val_fraction, test_fraction, shortest)
        stored = StoredSplit.of(split, fingerprints, stride)
    return replace(stored, val_fraction=val_fraction, test_fraction=test_fraction)


def is_same_data(then: str | Path | None, now: str | Path | None, own_run: bool) -> bool:
    """Return whether a checkpoint of version 0.1 or 0.2 knew this data, for which it recorded only a path.

    None is the built-in data. A run's own data may have been renamed, and is taken to be if the old path is gone. An
    export hides the path, and is taken to know the data, since that can only keep more episodes from being held out.
    """
    if then is None or now is None:
        return then is None and now is None
    if is_hidden(then):
        return True
    return Path(then).name == Path(now).name or (own_run and not Path(then).exists())


def _furthest(cuts: Sequence[Cut]) -> Cut:
    trained = max((cut.trained for cut in cuts), default=0)
    validated = max((cut.validated for cut in cuts), default=0)
    return Cut(trained, validated)


def _packed(fingerprints: Iterable[str]) -> str:
    """One string is far quicker to save and load than a list of a hundred thousand."""
    return "".join(sorted(fingerprints))


def _unpacked(text: str) -> frozenset[str]:
    return frozenset(text[start : start + DIGITS] for start in range(0, len(text), DIGITS))
