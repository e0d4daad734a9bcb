"""Clips of latents and controls for the world model."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...lit_models import WorldModel
from ...lit_models.core.errors import UserError, require_at_least, warn
from ...lit_models.core.io.episode_history import Record
from ...lit_models.world.batch import InputSpec
from ...lit_models.world.data.datasets import ActionLayout
from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.data.summary import DataSummary
from ...lit_models.world.geometry.cameras import Steps, typical_steps
from ..base import ResumableDataModule
from ..clips import Span, Split
from ..episode_lists import chosen_episodes, format_episodes
from ..held_out import share_for_test
from ..loader import Order
from ..splitting import SplitBasis, Splitter, nothing_held_out, warn_of_new_episodes, warn_of_testing_on_validation
from ..stored_split import StoredSplit, distinctive
from .clips import LatentClips, world_batch
from .earlier_splits import SHORTEST_SPAN, model_split, vae_split
from .evaluation_clips import EvaluationClips
from .mixing import MixedClips, MixedEvaluation, mixed_summary, named_paths, per_dataset, shares_of
from .store import CachedLatents, LatentStore, RoomLatents

Item = TypeVar("Item")

VAL_CLIP_FRAMES = 17
BATCH_VALUES = 150_000
STATISTICS_FRAMES = 8192
"""The approximate number of training latents sampled to estimate the mean and standard deviation."""
SAMPLED_EPISODES = 2048
"""At most this many episodes are opened before training, to compute the statistics and the action range."""


def evenly_spaced(items: Sequence[Item]) -> list[Item]:
    """Return at most `SAMPLED_EPISODES` evenly spaced items."""
    count = min(len(items), SAMPLED_EPISODES)
    return [items[number * len(items) // count] for number in range(count)]


def mean_and_std(parts: Iterable[np.ndarray]) -> tuple[Tensor, Tensor]:
    """Compute each column's mean and standard deviation over all parts in one pass.

    A constant column's is exactly 0.
    """
    count = 0
    origin = None
    total = 0.0
    squares = 0.0
    for part in parts:
        if len(part):
            if origin is None:
                origin = part[0].astype(np.float64)
            offsets = part - origin
            count = count + len(part)
            total = total + offsets.sum(0)
            squares = squares + np.square(offsets).sum(0)
    variance = np.maximum(squares / count - np.square(total / count), 0)
    return torch.tensor(origin + total / count).float(), torch.tensor(np.sqrt(variance)).float()  # type: ignore[operator]


class LatentDataModule(ResumableDataModule):
    """Random clips of latents and controls from a memory-mapped cache, for a `WorldModel`.

    Args:
        path: A folder written by `litloom cache`. To mix several caches of the same VAE, give a list of folders or a
            mapping from names to folders; a list names each data set after its folder. None uses the built-in synthetic
            room, pooled to 3×8×8 latents.
        clip_frames: Latent frames per training clip. A shorter episode is padded and masked.
        val_clip_frames: Latent frames per validation clip, and the length of the rollouts that `test` evaluates.
        episodes: The episodes to use, including the held-out ones, such as `0,3,10-19`. The default is all.
        frame_stride: Use every n-th frame of a cache in `frames` mode, and concatenate the actions in between. With
            several caches, this may be a list or a mapping.
        sample_by_length: Sample episodes in proportion to their length, instead of uniformly.
        batch_size: Clips per batch on each device. None picks a batch of about 150,000 values, so that a CPU step takes
            about the same time at any latent size.
        val_fraction: The fraction of episodes to validate on. For a single episode, it is the fraction of its frames.
            A trained model keeps its own split, and no episode that it or its VAE trained on is ever held out.
        num_workers: Data loader worker processes per device.
        room_episodes: The number of episodes of the built-in room.
        test_fraction: The fraction of episodes to hold out for `test`, from the end. The validation episodes are
            spread evenly over the rest. The default is `val_fraction`. At 0, the last episodes validate, and
            `test` scores them too.
        horizon_seconds: The length of the evaluated rollouts in seconds. If set, it overrides `val_clip_frames`.
        from_episode_start: Evaluate one rollout from the first frame of each held-out episode, instead of clips that
            cover the whole episode.
        random_offset: With a `frame_stride` of n, let a training clip start at any frame, not only at every n-th.
        first_frame_gap: If above 0, train on clips that imitate the middle of a long rollout. Two conditioning frames
            are prepended: the rollout's first frame, taken up to this many latents earlier, and the frame just before
            the clip.
        weights: The sampling weights of several caches. The default is proportional to their numbers of clips.
        rooms: Without a `path`, render each episode in a different synthetic room.
        max_frame_skip: Skip up to this many latents between consecutive frames of a training clip, so that much of each
            view is new. The data must have camera poses, since only they tell the model how far it moved.
    """

    pipeline = "world"

    def __init__(
        self,
        path: list[str | Path] | dict[str, str | Path] | str | Path | None = None,
        clip_frames: int = 8,
        val_clip_frames: int = VAL_CLIP_FRAMES,
        episodes: list[int] | int | str | None = None,
        frame_stride: int | list[int] | dict[str, int] = 1,
        sample_by_length: bool = True,
        batch_size: int | None = 4,
        val_fraction: float = 0.1,
        num_workers: int = 0,
        room_episodes: int = 16,
        test_fraction: float | None = None,
        horizon_seconds: float | None = None,
        from_episode_start: bool = False,
        random_offset: bool = False,
        first_frame_gap: int = 0,
        weights: list[float] | dict[str, float] | None = None,
        rooms: bool = False,
        max_frame_skip: int = 0,
    ) -> None:
        caches = named_paths(path)
        single: Any = None if caches else path
        super().__init__(single, 1 if batch_size is None else batch_size, val_fraction, num_workers)
        self.save_hyperparameters(logger=False)
        self.hparams["path"] = single
        self.keep_plain_hyperparameters()
        self._caches: dict[str, LatentDataModule] = {}
        if caches:
            if episodes is not None:
                raise UserError("episodes chooses within one cache. With several, choose with `litloom cache`.")
            strides = per_dataset("frame_stride", frame_stride, list(caches))
            if weights is not None:
                weights = per_dataset("weights", weights, list(caches))
            self.hparams.update(path=caches, weights=weights)
            self.hparams["frame_stride"] = frame_stride if isinstance(frame_stride, int) else strides
            frame_stride = min(strides.values())
        if not isinstance(frame_stride, int) or (weights is not None and not caches):
            raise UserError(
                "path is a single cache, and the weights or the list of frame_stride are for several caches. Give path "
                "a list of them. A checkpoint of several brings its own, and is tested on all."
            )
        require_at_least(2, clip_frames=clip_frames, val_clip_frames=val_clip_frames)
        require_at_least(1, room_episodes=room_episodes, frame_stride=frame_stride)
        require_at_least(0, first_frame_gap=first_frame_gap, max_frame_skip=max_frame_skip)
        share_for_test(val_fraction, test_fraction)
        if horizon_seconds is not None and not 0 < horizon_seconds < float("inf"):
            raise UserError(f"horizon_seconds is {horizon_seconds}; it must be above 0.")
        if horizon_seconds is not None and val_clip_frames != VAL_CLIP_FRAMES:
            warn("horizon_seconds decides a rollout's length. For val_clip_frames, give --data.horizon_seconds null.")
        if path is None and frame_stride > 1:
            raise UserError("frame_stride needs a cache in frames mode. Give one with --data.path.")
        self.clip_frames = clip_frames
        self.val_clip_frames = val_clip_frames
        self.episodes = chosen_episodes(episodes)
        self.frame_stride = frame_stride
        self.sample_by_length = sample_by_length
        self.room_episodes = room_episodes
        self._batch_follows_data = batch_size is None
        self._basis = SplitBasis()
        self._stored = StoredSplit()
        self._new_episodes = 0
        self._follows_history = False
        self._tests_on_validation = False
        self._name: str | None = None
        """The name of this cache, where it is one of several."""
        self._of_other_caches = StoredSplit()
        self.summary: DataSummary | None = None
        """The shapes, statistics and origin that `WorldModel` reads, once `setup` has run."""

    def load(self) -> Sequence[Any]:
        self._basis = SplitBasis.of(self.fed_module())
        if isinstance(self.options.path, dict):
            sets = self._load_several()
        else:
            sets = self._load_one()
        self._basis.result = self._stored.to_record()
        return sets

    def is_outdated(self) -> bool:
        return self._name is None and not self._basis.holds_for(self.fed_module())

    def split_record(self) -> Record:
        """Return the split as a checkpoint stores it."""
        self.setup()
        if not len(self._part(0)):
            raise UserError("All of these episodes are held out for this model, so none is left to train on.")
        return self._basis.result

    def require_held_out(self, stage: str) -> None:
        if not len(self._part(1 if stage == "validate" else -1)):
            raise UserError(nothing_held_out(stage, self._follows_history))

    def _load_several(self) -> Sequence[Any]:
        """Load the caches sorted by name, so that the order in which they were given does not matter."""
        hp = self.options
        names = sorted(self.options.path)
        strides = per_dataset("frame_stride", hp.frame_stride, names)
        taken = inspect.signature(LatentDataModule).parameters
        self._stored = StoredSplit()
        for name in names:
            own = {"path": Path(hp.path[name]), "frame_stride": strides[name], "weights": None}
            cache = LatentDataModule(**{key: hp[key] for key in taken if key in hp} | own)
            cache.module = self.fed_module()
            cache._name = name
            cache._of_other_caches = self._stored
            cache._sets = cache.load()
            self._caches[name] = cache
            self._stored = cache._stored | self._stored
        self._follows_history = any(cache._follows_history for cache in self._caches.values())
        training = {name: cache._part(0) for name, cache in self._caches.items()}
        shares = shares_of(hp.weights or {name: len(clips) for name, clips in training.items()})
        summaries = {name: cache.summary for name, cache in self._caches.items() if cache.summary}
        self.summary = mixed_summary(summaries, shares)
        self.batch_size = self._caches[names[0]].batch_size
        held_out = (range(sum(len(cache._part(which)) for cache in self._caches.values())) for which in (1, -1))
        return [MixedClips(training, shares, ActionLayout.of(self.summary.origin)), *held_out]

    def _load_one(self) -> list[LatentClips]:
        store: LatentStore
        if self.path is None:
            store = RoomLatents(self.room_episodes, self.options.rooms)
        else:
            store = CachedLatents(self.path, self.frame_stride)
        store.require_current(self.episodes)
        self._lengths = lengths = self._checked_lengths(store)
        store.load_text(evenly_spaced(list(lengths)), every_task=len(lengths) > SAMPLED_EPISODES)
        splitter = self._splitter(store)
        parts = self._split_episodes(store, lengths, splitter)
        train = parts.train or [*parts.val, *parts.test]  # A trained model may be scored on held-out episodes alone.
        if self._batch_follows_data:
            self.batch_size = max(1, BATCH_VALUES // (self.clip_frames * store[train[0].episode]["video"][0].size))
        inputs = InputSpec.of(world_batch(store, [train[0]._replace(stop=2)], 2))
        inputs = replace(inputs, action_rows=store.origin.rows_per_latent)
        origin = self._origin(store, parts, inputs)
        statistics = self._statistics(store, evenly_spaced(train), inputs)
        if inputs.cameras:
            statistics["camera_scale"] = torch.tensor(Steps().move / origin.steps.move)
        if None in store.text:
            statistics["empty_text"] = torch.tensor(store.text[None][:1])
        self.summary = DataSummary(inputs, statistics, origin)
        held_out = [parts.val, parts.test] if splitter.test_share else [parts.val]
        hp = self.options
        if hp.max_frame_skip and not inputs.cameras:
            raise UserError("max_frame_skip needs camera poses, and the data has none. For a robot, use world/robot.")
        sampling = self.sample_by_length, hp.random_offset, hp.first_frame_gap, hp.max_frame_skip
        training = LatentClips(store, parts.train, self.clip_frames, *sampling)
        return [training, *(self._scored_clips(store, spans) for spans in held_out)]

    def _splitter(self, store: LatentStore) -> Splitter:
        model = self.fed_module()
        basis = self._basis
        is_world = isinstance(model, WorldModel)
        own = basis.own and model_split(basis.own, store, True, self._name)
        ancestor = basis.ancestor and model_split(basis.ancestor, store, False, self._name)
        return Splitter(
            self.val_fraction,
            self.options.test_fraction,
            share_for_test(self.val_fraction, None),
            own=own or None,
            ancestor=ancestor or StoredSplit(),
            vae=vae_split(store, model.options.vae if is_world else None) | self._of_other_caches,
            strict=is_world and model.built_from_config,
        )

    def _split_episodes(self, store: LatentStore, lengths: dict[int, int], splitter: Splitter) -> Split:
        fingerprints = distinctive(store.fingerprints(list(lengths)))
        stride = store.origin.rows_per_latent
        self._split = splitter.split(lengths, fingerprints, SHORTEST_SPAN, stride)
        self._stored = splitter.record(StoredSplit.of(self._split, fingerprints, stride))
        self._new_episodes = splitter.count_new(fingerprints)
        self._follows_history = splitter.knows_any(fingerprints)
        self._tests_on_validation = not splitter.test_share and splitter.validated_any(self._split.val, fingerprints)
        return self._split

    def describe_split(self) -> str:
        assert self.summary is not None
        if self._caches:
            shares = self._part(0).shares
            lines = (
                f"{name}, {shares[name]:.0%} of the clips: {own.describe_split()}" for name, own in self._caches.items()
            )
            return "\n  ".join(lines)
        return self._split.describe(self.summary.origin.rows_per_latent)

    def _scored_clips(self, store: LatentStore, spans: Sequence[Span]) -> LatentClips:
        origin = store.origin
        seconds = self.options.horizon_seconds
        wanted = self.val_clip_frames
        if seconds is not None:
            wanted = 1 + max(1, round(seconds * origin.picture_fps / origin.time_stride))
        frames = min(wanted, max((span.length for span in spans), default=2))
        if self.options.from_episode_start:
            spans = [span._replace(stop=min(span.stop, span.start + frames)) for span in spans]
        return LatentClips(store, spans, frames)

    def order(self, seed: int, per_update: int) -> Order:
        clips = self._part(0)
        if isinstance(clips, MixedClips):
            return clips.order(seed)
        return super().order(seed, per_update)

    def val_dataloader(self) -> Any:
        return self._with_pixels(1)

    def train_dataloader(self) -> Any:
        self.split_record()
        caches = self._caches.values() or [self]
        if self.val_fraction and any(cache._follows_history and not cache._split.val for cache in caches):
            warn("The model or its VAE has seen every episode that could validate, so add new ones for a best.ckpt.")
        warn_of_new_episodes(sum(cache._new_episodes for cache in caches))
        return super().train_dataloader()

    def test_dataloader(self) -> Any:
        self.require_held_out("test")
        if any(cache._tests_on_validation for cache in self._caches.values() or [self]):
            warn_of_testing_on_validation()
        return self._with_pixels(-1)

    def _with_pixels(self, which: int) -> Any:
        clips = self._part(which)
        for cache in self._caches.values():
            cache.trainer = self.trainer
            cache.module = self.module
            cache.batch_size = self.batch_size
        if self._caches:
            loaders = {name: cache._with_pixels(which) for name, cache in self._caches.items()}
            if not len(clips):
                return []
            return MixedEvaluation(loaders, self._part(0).layout)
        stage = self.trainer and self.trainer.state.fn
        model = self.fed_module()
        if not len(clips) or not isinstance(model, WorldModel) or stage == "predict":
            return self._evaluation_loader(clips)
        if stage == "fit":
            return self._evaluation_loader(EvaluationClips(clips, self._lengths, None, model.options.val_rollout_clips))
        origin = self.summary.origin if self.summary else None
        return self._evaluation_loader(EvaluationClips(clips, self._lengths, self._split.train, len(clips), origin))

    def _origin(self, store: LatentStore, parts: Split, inputs: InputSpec) -> DataMetadata:
        train = parts.train or [*parts.val, *parts.test]
        first = store[train[0].episode]
        held_out = list(dict.fromkeys(span.episode for span in (*parts.test, *parts.val)))
        trained_on = sorted({span.episode for span in train} - set(held_out))
        origin = replace(store.origin, held_out=held_out, trained_on=trained_on, episodes=len(store.episodes))
        origin = replace(origin, grid=list(first["video"].shape[2:]))
        origin = replace(origin, tasks=store.task_texts(span.episode for span in evenly_spaced(train)))
        actions = (store[span.episode]["action"][1 : span.stop] for span in evenly_spaced(train))
        if inputs.action_labels:
            origin = replace(origin, labels=sorted({label for rows in actions for label in rows.tolist()}))
        elif inputs.action_dim:
            by_row = (rows.reshape(len(rows) * origin.rows_per_latent, -1) for rows in actions)
            ends = np.concatenate([(rows.min(axis=0), rows.max(axis=0)) for rows in by_row])
            origin = replace(origin, action_low=ends.min(axis=0).tolist(), action_high=ends.max(axis=0).tolist())
            origin = replace(origin, action_travel=np.median(ends[1::2] - ends[::2], axis=0).tolist())
        if inputs.cameras:
            steps = typical_steps([store[span.episode]["w2c"][: span.stop] for span in train[:: 1 + len(train) // 256]])
            origin = replace(origin, pose_steps=list(steps), intrinsic=first["intrinsic"][0].tolist())
        return origin

    def _checked_lengths(self, store: LatentStore) -> dict[int, int]:
        """Return the usable episodes' lengths, and report bad episodes early.

        A large cache is only partly checked here.
        """
        if self.episodes is None:
            chosen = store.episodes
        else:
            chosen = sorted(set(self.episodes))
        if not chosen or (absent := set(chosen) - set(store.episodes)):
            named = f"no episode {format_episodes(absent)[:80]}" if chosen else "been given no episodes"
            raise UserError(
                f"{self.path or 'The room'} has {named}. Choose from {format_episodes(store.episodes)[:200]}."
            )
        for episode in evenly_spaced(chosen):
            store[episode]
        lengths = store.lengths(chosen)
        usable = {episode: length for episode, length in lengths.items() if length > 1}
        if not usable:
            raise UserError(f"Every episode in {self.path} is a single latent, so there is nothing to predict.")
        if len(usable) < len(lengths):
            warn(f"Left out {len(lengths) - len(usable)} episode(s) of a single latent, which have nothing to predict.")
        return usable

    def _statistics(self, store: LatentStore, spans: Sequence[Span], inputs: InputSpec) -> dict[str, Tensor]:
        every = -(-sum(span.length for span in spans) // STATISTICS_FRAMES)

        def latents() -> Iterable[np.ndarray]:
            seen = 0
            for span in spans:
                some = store[span.episode]["video"][span.start + -seen % every : span.stop : every]
                seen += span.length
                if not np.isfinite(some).all():
                    raise UserError(f"{self.path}: episode {span.episode} has non-finite latents. Cache it again.")
                yield from (frame.reshape(inputs.channels, -1).T for frame in some)

        statistics = dict(zip(("latent_mean", "latent_std"), mean_and_std(latents()), strict=True))
        if inputs.action_dim:
            actions = (store[span.episode]["action"][max(1, span.start) : span.stop] for span in spans)
            statistics |= zip(("action_mean", "action_std"), mean_and_std(actions), strict=True)
        return statistics
