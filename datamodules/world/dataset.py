"""One of the data sets that a `LatentDataModule` reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ...lit_models.core.errors import UserError, warn
from ..clips import Span, spread_evenly
from ..episode_lists import format_episodes
from ..loader import Batch
from ..splitting import Splitter, warn_of_shared_scenes
from ..stored_split import StoredSplit, distinctive
from .clips import LatentClips, world_batch
from .earlier_splits import SHORTEST_SPAN
from .reversal import TimeReversal
from .store import LatentStore
from .summary import described_spans, evenly_spaced, summarize_store

BATCH_VALUES = 150_000
"""The number of values in a batch whose size is chosen from the data."""

CONTROL_EPISODES = 6
CONTROL_SECONDS = 20
FEWEST_CONTROL_LATENTS = 4


@dataclass(frozen=True)
class ClipOptions:
    """How episodes are cut into clips. `LatentDataModule` describes each option."""

    clip_frames: int
    sample_by_length: bool
    random_offset: bool
    first_frame_gap: int
    max_frame_skip: int
    val_clip_frames: int
    horizon_seconds: float | None
    from_episode_start: bool
    time_reversal: float
    velocity_actions: Sequence[int] | None
    idle_actions: Sequence[int] | None


class LatentDataset:
    """The episodes of one store, split and cut into clips.

    Args:
        store: The latents.
        lengths: The number of latents of each episode to use, as `open_episodes` returns them.
        splitter: The rules of the split, and the splits that came before.
        options: How to cut the clips.

    Attributes:
        split: The spans of each part.
        stored_split: What a checkpoint stores after training on them.
        new_episodes: How many of the episodes a resumed run did not have.
        follows_history: Whether an earlier split limited this one.
        tests_on_validation: Whether `test` scores episodes that helped to choose a checkpoint.
        tests_on_new_episodes: Whether `test` scores episodes that the checkpoint's own data did not have.
        summary: The shapes, statistics and metadata of the data.
        train_clips: The clips to train on.
        val_clips: The clips to validate on.
        test_clips: The clips to test on. They are `val_clips` if the test fraction is 0.
    """

    def __init__(self, store: LatentStore, lengths: dict[int, int], splitter: Splitter, options: ClipOptions) -> None:
        self.store = store
        self.lengths = lengths
        self.options = options

        fingerprints = distinctive(store.fingerprints(list(lengths)))
        stride = store.origin.rows_per_latent
        scenes = {episode: store.scene(episode) for episode in lengths}
        self.split = splitter.split(lengths, fingerprints, SHORTEST_SPAN, stride, scenes)
        warn_of_shared_scenes(self.split, scenes)
        self.stored_split = splitter.record(StoredSplit.of(self.split, fingerprints, stride))
        self.new_episodes = splitter.count_new(fingerprints)
        self.follows_history = splitter.knows_any(fingerprints)
        self.tests_on_validation = not splitter.test_share and splitter.validated_any(self.split.val, fingerprints)
        tested = {span.episode: fingerprints[span.episode] for span in self.split.test or self.split.val}
        self.tests_on_new_episodes = splitter.own is None or splitter.count_new(tested) > 0
        self.summary = summarize_store(store, self.split, options.velocity_actions, options.idle_actions)

        if options.max_frame_skip and not self.summary.inputs.cameras:
            raise UserError(
                "max_frame_skip needs camera poses, and the data has none. For a robot, use world/simulator."
            )
        self.train_clips = LatentClips(
            store,
            self.split.train,
            options.clip_frames,
            by_length=options.sample_by_length,
            random_offset=options.random_offset,
            first_frame_gap=options.first_frame_gap,
            max_frame_skip=options.max_frame_skip,
            reversal=self._time_reversal(),
        )
        self.val_clips = self._held_out_clips(self.split.val)
        self.test_clips = self.val_clips
        if splitter.test_share:
            self.test_clips = self._held_out_clips(self.split.test)

    def default_batch_size(self) -> int:
        """Return the number of training clips that hold about `BATCH_VALUES` values."""
        episode = described_spans(self.split)[0].episode
        latent = self.store[episode]["video"][0]
        clip_values = self.options.clip_frames * latent.size
        return max(1, BATCH_VALUES // clip_values)

    def whole_test_episodes(self) -> Iterator[tuple[Batch, Tensor]]:
        """Yield a few test episodes from their starts, each with the next one's actions. Two are needed."""
        spans = [span for span in self.split.test or self.split.val if span.length >= FEWEST_CONTROL_LATENTS]
        chosen = spread_evenly(spans, CONTROL_EPISODES)
        if len(chosen) < 2:
            return
        origin = self.store.origin
        most = max(FEWEST_CONTROL_LATENTS, round(CONTROL_SECONDS * origin.picture_fps / origin.time_stride))
        for span, other in zip(chosen, [*chosen[1:], chosen[0]], strict=True):
            latents = min(span.length, most)
            yield world_batch(self.store, [span], latents), world_batch(self.store, [other], latents)["action"]

    def describe_split(self) -> str:
        return self.split.describe(self.store.origin.rows_per_latent)

    def describe_rest(self) -> str | None:
        """Say which of the data set's actions are read as velocities, if it has action vectors."""
        inputs = self.summary.inputs
        if not inputs.action_dim:
            return None
        if inputs.rest_action is None:
            return (
                "the pictures do not show whether they are positions or velocities, so the model will not hold still, "
                "and no clip is played backwards; if only the robot moves things, give --data.velocity_actions"
            )
        one_row = inputs.rest_action[: inputs.action_dim // inputs.action_rows]
        velocities = [number for number, rest in enumerate(one_row) if rest is not None]
        reading = f"{velocities} are velocities, and any others are position targets"
        if not velocities:
            reading = "all are position targets"
        if self.options.velocity_actions is None:
            reading += ", judging by the pictures; --data.velocity_actions corrects that"
        return reading

    def describe_idle(self) -> str | None:
        inputs = self.summary.inputs
        idle = [number for number in inputs.idle_actions if number < inputs.action_dim // inputs.action_rows]
        if not idle or self.options.idle_actions is not None:
            return None
        return (
            f"{idle} hardly move in an episode, so only their changes count, unless the starting weights already read "
            "their values; --data.idle_actions corrects that"
        )

    def _time_reversal(self) -> TimeReversal | None:
        """Causal latents cannot be reordered, and a moving camera is steered by its poses."""
        inputs = self.summary.inputs
        if not self.options.time_reversal or inputs.rest_action is None or inputs.cameras or self.store.origin.causal:
            return None
        is_velocity = np.array([rest is not None for rest in inputs.rest_action])
        return TimeReversal(self.options.time_reversal, inputs.action_rows, is_velocity)

    def _held_out_clips(self, spans: Sequence[Span]) -> LatentClips:
        origin = self.store.origin
        frames = self.options.val_clip_frames
        if self.options.horizon_seconds is not None:
            generated = round(self.options.horizon_seconds * origin.picture_fps / origin.time_stride)
            frames = 1 + max(1, generated)
        longest = max((span.length for span in spans), default=SHORTEST_SPAN)
        frames = min(frames, longest)
        if self.options.from_episode_start:
            spans = [span._replace(stop=min(span.stop, span.start + frames)) for span in spans]
        return LatentClips(self.store, spans, frames)


def open_episodes(store: LatentStore, episodes: Sequence[int] | None) -> dict[int, int]:
    """Check the chosen episodes, or all of them, and load their texts. Return the usable ones' numbers of latents.

    Bad episodes are reported here, before training, but a large cache is only partly checked.
    """
    store.require_current(episodes)
    chosen = store.episodes
    if episodes is not None:
        chosen = sorted(set(episodes))
    _require_present(store, chosen)
    for episode in evenly_spaced(chosen):
        store.check(episode)

    lengths = store.lengths(chosen)
    usable = {episode: length for episode, length in lengths.items() if length > 1}
    if not usable:
        raise UserError(f"Every episode in {store.origin.cache} is a single latent, so there is nothing to predict.")
    if len(usable) < len(lengths):
        count = len(lengths) - len(usable)
        warn(f"Left out {count} episode(s) of a single latent, which have nothing to predict, in {store.origin.cache}.")

    sampled = evenly_spaced(list(usable))
    store.load_text(sampled, every_task=len(sampled) < len(usable))
    return usable


def _require_present(store: LatentStore, chosen: Sequence[int]) -> None:
    absent = set(chosen) - set(store.episodes)
    if absent:
        problem = f"has no episode {format_episodes(absent)[:80]}"
    elif not chosen:
        problem = "has been given no episodes"
    else:
        return
    place = store.origin.cache or "The room"
    raise UserError(f"{place} {problem}. Choose from {format_episodes(store.episodes)[:200]}.")
