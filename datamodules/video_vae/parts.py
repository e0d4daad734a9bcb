"""Dividing a VAE's videos and images into training, validation and test, by their content."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ...lit_models.core.errors import UserError, warn
from ...lit_models.core.io.episode_history import Record
from ..clips import Span, Split
from ..episode_lists import chosen_episodes
from ..formats.video_files import thread_map
from ..held_out import share_for_test
from ..sources.hashing import episode_fingerprints
from ..splitting import SplitBasis, Splitter
from ..stored_split import StoredSplit, derived_split, distinctive, is_numbered, is_same_data
from .clips import ResampledSource

Part = dict[str, tuple[ResampledSource, list[Span]]]
"""The source and the spans of each kind, "video" or "image", that a part has any of."""


@dataclass
class Footage:
    """The usable episodes of one source, with each one's cameras."""

    source: ResampledSource
    views: dict[int, list[str]]

    @cached_property
    def fingerprints(self) -> dict[int, list[str]]:
        def of(episode: int) -> list[str]:
            views = self.source.composed
            if not views:
                views = self.views[episode]
            return episode_fingerprints(self.source.source, episode, views)

        episodes = list(self.views)
        fingerprints = dict(zip(episodes, thread_map(of, episodes), strict=True))
        return distinctive(fingerprints)

    def lengths(self, episodes: Iterable[int]) -> dict[int, int]:
        return {episode: self.source.length(episode) for episode in episodes}

    def scenes(self, episodes: Iterable[int]) -> dict[int, str | None]:
        return {episode: self.source.source.scene(episode) for episode in episodes}

    def whole(self, episodes: Iterable[int]) -> list[Span]:
        return [Span(episode, 0, length) for episode, length in self.lengths(episodes).items()]

    def by_camera(self, spans: Iterable[Span]) -> list[Span]:
        of_cameras = []
        for span in spans:
            of_cameras += [span._replace(view=view) for view in self.views[span.episode]]
        return of_cameras

    @property
    def stride(self) -> int:
        """The video frames for each frame of the first episode, which is the only one that a split may divide."""
        return self.source.step(min(self.views))


def _splitter(options: Any, basis: SplitBasis, strict: bool) -> Splitter:
    """A part that has files of its own takes none from the data."""
    val_fraction = 0 if options.val_path else options.val_fraction
    test_fraction = 0 if options.test_path else options.test_fraction
    own = None
    if basis.own is not None:
        own = _stored(basis.own)
    ancestor = StoredSplit()
    if basis.ancestor is not None:
        ancestor = _stored(basis.ancestor)
    return Splitter(
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        default_test_fraction=share_for_test(options.val_fraction, None),
        own=own,
        ancestor=ancestor,
        strict=strict,
    )


class VideoParts:
    """Collects the three parts. Add the test files first, then the validation files, and then the data.

    Args:
        options: The data module's arguments.
        basis: The records of the VAE that the data is for.
        strict: See `Splitter`.
    """

    def __init__(self, options: Any, basis: SplitBasis, strict: bool) -> None:
        self.options = options
        self.basis = basis
        self.train: Part = {}
        self.val: Part = {}
        self.test: Part = {}
        self.splits: dict[str, Split] = {}
        self.follows_history = False
        """Whether an earlier run has seen any of the files."""
        self.validation_was_used = False
        """Whether any of the validation files chose a checkpoint."""
        self.new_episodes = 0
        self._used = StoredSplit()
        self._splitter = _splitter(options, basis, strict)

    @property
    def tests_on_validation(self) -> bool:
        return not self.test and not self.options.test_path and not self._splitter.test_share

    def record(self) -> StoredSplit:
        return self._splitter.record(self._used)

    def add_test_files(self, files: Mapping[str, Footage]) -> None:
        for kind, footage in files.items():
            episodes = self._unseen(footage, "test_path", ("train", "val"))
            self._add(kind, footage, Split([], [], footage.whole(episodes)))

    def add_validation_files(self, files: Mapping[str, Footage]) -> None:
        for kind, footage in files.items():
            episodes = self._unseen(footage, "val_path", ("train",))
            parts = [self._splitter.history.part_of(footage.fingerprints[episode]) for episode in episodes]
            if "val" in parts:
                self.validation_was_used = True
            self._add(kind, footage, Split([], footage.whole(episodes), []))

    def test_on_validation_files(self) -> bool:
        """Let `test` score `val_path` if its files are new to the VAE, or if it has nothing else. Return whether so."""
        if not self.validation_was_used:
            self.test = self.val
        return bool(self.test) or self.tests_on_validation

    def add_data(self, data: Mapping[str, Footage]) -> None:
        held_out = self._used
        for kind, footage in data.items():
            fingerprints = footage.fingerprints
            episodes = [episode for episode in footage.views if held_out.part_of(fingerprints[episode]) is None]
            lengths = footage.lengths(episodes)
            shared = len(footage.views) - len(episodes)
            if shared:
                warn(f"{shared} file(s) of {self.options.path} are in val_path or test_path, and are not trained on.")
            if not lengths:
                continue
            shortest = self.options.clip_frames if kind == "video" else 1
            self._derive_history(footage, lengths, "path", shortest)
            splitter = self._splitter
            if sum(lengths.values()) == 1:
                splitter = replace(splitter, val_fraction=0, test_fraction=0)
            split = splitter.split(lengths, fingerprints, shortest, footage.stride, footage.scenes(episodes))
            self.splits[kind] = split
            self.new_episodes += splitter.count_new({episode: fingerprints[episode] for episode in lengths})
            if splitter.knows_any(fingerprints):
                self.follows_history = True
            if splitter.validated_any(split.val, fingerprints):
                self.validation_was_used = True
            self._add(kind, footage, split)
        if not self.splits:
            raise UserError(f"Every file of {self.options.path} is in val_path or test_path, so none can train.")

    def _add(self, kind: str, footage: Footage, split: Split) -> None:
        self._used |= StoredSplit.of(split, footage.fingerprints, footage.stride)
        for part, spans in ((self.train, split.train), (self.val, split.val), (self.test, split.test)):
            if spans:
                part[kind] = (footage.source, footage.by_camera(spans))

    def _unseen(self, footage: Footage, argument: str, parts: tuple[str, ...]) -> list[int]:
        """Return the episodes that were in none of these parts of an earlier split, nor are held out already."""
        self._derive_history(footage, footage.views, argument, 1)
        seen = []
        others = []
        for episode, fingerprints in footage.fingerprints.items():
            if self._splitter.history.part_of(fingerprints) in parts:
                seen.append(episode)
            elif self._used.part_of(fingerprints) is None:
                others.append(episode)
        if seen:
            self.follows_history = True
            warn(f"Left out {len(seen)} file(s) of {self.options[argument]}, which the VAE has seen in training.")
        repeated = len(footage.views) - len(seen) - len(others)
        if repeated:
            warn(f"Left out {repeated} file(s) of {self.options[argument]}, which are in test_path too.")
        return others

    def _derive_history(self, footage: Footage, episodes: Iterable[int], argument: str, shortest: int) -> None:
        """Add what a run of version 0.1 or 0.2 did with these files, which only its paths and fractions tell."""
        record = self.basis.own or self.basis.ancestor
        if record is None or not is_numbered(record):
            return
        then = record["arguments"]
        now = self.options[argument]
        is_own = self.basis.own is not None
        if argument != "path" and then.get("val_path") and is_same_data(then["val_path"], now, is_own):
            derived = StoredSplit.of(Split([], footage.whole(footage.views), []), footage.fingerprints)
        elif is_same_data(then["path"], now, is_own and argument == "path"):
            lengths = _lengths_then(then, footage.lengths(episodes))
            derived = derived_split(then, lengths, footage.fingerprints, shortest, footage.stride)
        else:
            return
        if is_own:
            self._splitter = replace(self._splitter, own=self._splitter.history | derived)
        else:
            self._splitter = replace(self._splitter, ancestor=self._splitter.ancestor | derived)


def _lengths_then(arguments: Mapping[str, Any], lengths: dict[int, int]) -> dict[int, int]:
    """Keep the episodes that a run with these arguments chose."""
    chosen = chosen_episodes(arguments.get("episodes"))
    if chosen is None and arguments["path"] is None and not arguments.get("image_path"):
        chosen = list(range(arguments["room_episodes"]))
    if chosen is not None:
        lengths = {episode: lengths[episode] for episode in chosen if episode in lengths}
    if sum(lengths.values()) > 1:
        return lengths
    return {}


def _stored(record: Record) -> StoredSplit:
    """A record of version 0.1 or 0.2 starts with only its fractions, and gains its episodes as files are opened."""
    if is_numbered(record):
        return derived_split(record["arguments"], lengths={}, fingerprints={}, shortest=1, stride=1)
    return StoredSplit.from_record(record)
