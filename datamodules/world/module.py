"""Clips of latents and controls for the world model."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from ...lit_models import WorldDistiller, WorldModel
from ...lit_models.core.errors import UserError, require_at_least, warn
from ...lit_models.core.io.episode_history import Record
from ...lit_models.world.data.datasets import ActionLayout
from ...lit_models.world.data.summary import DataSummary
from ..base import ResumableDataModule
from ..episode_lists import chosen_episodes
from ..held_out import share_for_test
from ..loader import Order
from ..splitting import SplitBasis, Splitter, nothing_held_out, warn_of_new_episodes, warn_of_testing_on_validation
from ..stored_split import StoredSplit
from .clips import LatentClips
from .dataset import ClipOptions, LatentDataset, open_episodes
from .earlier_splits import model_split, vae_split
from .evaluation_clips import EvaluationClips
from .mixing import MixedClips, MixedEvaluation, mixed_summary, named_paths, per_dataset, shares_of
from .room_latents import RoomLatents
from .store import CachedLatents, LatentStore

VAL_CLIP_FRAMES = 17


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
        time_reversal: The fraction of training clips that are played backwards, which teaches that an object follows
            the gripper and not the arm's path. It applies if the network `reads_direction`, to a cache in `frames` mode
            that has no camera poses and whose actions are known to be positions or velocities.
        velocity_actions: Which numbers of an action are velocities, counted from 0. The others are position targets,
            so `[]` says that all are. By default this is judged from the motion in the pictures.
        idle_actions: Which position targets hardly move in an episode, so that a network that `holds_still` reads only
            their changes. `[]` says that none is idle. By default they are found in the data.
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
        time_reversal: float = 0.0,
        velocity_actions: list[int] | None = None,
        idle_actions: list[int] | None = None,
    ) -> None:
        caches = named_paths(path)
        single_path: Any = None if caches else path
        self._batch_follows_data = batch_size is None
        if batch_size is None:
            batch_size = 1
        super().__init__(single_path, batch_size, val_fraction, num_workers)
        self.save_hyperparameters(logger=False)
        self.hparams["path"] = single_path
        self.keep_plain_hyperparameters()
        if caches:
            if episodes is not None:
                raise UserError("episodes chooses within one cache. With several, choose with `litloom cache`.")
            if velocity_actions is not None or idle_actions is not None:
                raise UserError("velocity_actions and idle_actions describe one cache. With several, leave them out.")
            strides = per_dataset("frame_stride", frame_stride, list(caches))
            if weights is not None:
                weights = per_dataset("weights", weights, list(caches))
            self.hparams.update(path=caches, weights=weights)
            if not isinstance(frame_stride, int):
                self.hparams["frame_stride"] = strides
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
        if not 0 <= time_reversal < 1:
            raise UserError(f"time_reversal is {time_reversal}; it must be at least 0, and below 1.")
        if horizon_seconds is not None and not 0 < horizon_seconds < math.inf:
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
        self._basis = SplitBasis()
        self._datasets: dict[Any, LatentDataset] = {}
        """The data sets by name. The name is None if `path` is not a list or a mapping."""
        self.summary: DataSummary | None = None
        """The shapes, statistics and origin that `WorldModel` reads, once `setup` has run."""

    @property
    def _is_mixture(self) -> bool:
        return isinstance(self.options.path, dict)

    @property
    def tests_on_new_episodes(self) -> bool:
        """Whether `test` scores any episode that the checkpoint's own data did not have."""
        return any(dataset.tests_on_new_episodes for dataset in self._datasets.values())

    def load(self) -> Sequence[Any]:
        model = self.fed_module()
        if isinstance(model, WorldDistiller):
            model.read_teacher_settings()
        self._basis = SplitBasis.of(model)
        self._datasets = {}
        stored_split = StoredSplit()
        for name in self._dataset_names():
            store = self._open_store(name)
            lengths = open_episodes(store, self.episodes)
            splitter = self._splitter(store, name, of_other_datasets=stored_split)
            dataset = LatentDataset(store, lengths, splitter, self._clip_options())
            self._datasets[name] = dataset
            stored_split = dataset.stored_split | stored_split
        self._basis.result = stored_split.to_record()

        first = next(iter(self._datasets.values()))
        if self._batch_follows_data:
            self.batch_size = first.default_batch_size()
        if self._is_mixture:
            return self._mix_datasets()
        self.summary = first.summary
        return [first.train_clips, first.val_clips, first.test_clips]

    def _dataset_names(self) -> Sequence[str | None]:
        """The names are sorted, so that the order in which the caches were given does not matter."""
        if self._is_mixture:
            return sorted(self.options.path)
        return [None]

    def _open_store(self, name: str | None) -> LatentStore:
        if name is not None:
            strides = per_dataset("frame_stride", self.options.frame_stride, list(self.options.path))
            return CachedLatents(Path(self.options.path[name]), strides[name])
        if self.path is None:
            return RoomLatents(self.room_episodes, self.options.rooms)
        return CachedLatents(self.path, self.frame_stride)

    def _clip_options(self) -> ClipOptions:
        return ClipOptions(
            clip_frames=self.clip_frames,
            sample_by_length=self.sample_by_length,
            random_offset=self.options.random_offset,
            first_frame_gap=self.options.first_frame_gap,
            max_frame_skip=self.options.max_frame_skip,
            val_clip_frames=self.val_clip_frames,
            horizon_seconds=self.options.horizon_seconds,
            from_episode_start=self.options.from_episode_start,
            time_reversal=self._time_reversal(),
            velocity_actions=self.options.velocity_actions,
            idle_actions=self.options.idle_actions,
        )

    def _time_reversal(self) -> float:
        model = self.fed_module()
        if isinstance(model, WorldModel) and not model.world_network.reads_direction:
            return 0.0
        return self.options.time_reversal

    def _splitter(self, store: LatentStore, name: str | None, of_other_datasets: StoredSplit) -> Splitter:
        """An episode that another of the data sets also holds follows that one's split, as it follows the VAE's."""
        own = None
        if self._basis.own:
            own = model_split(self._basis.own, store, own_run=True, dataset=name)
        ancestor = StoredSplit()
        if self._basis.ancestor:
            ancestor = model_split(self._basis.ancestor, store, own_run=False, dataset=name)

        model = self.fed_module()
        vae_path = None
        strict = False
        if isinstance(model, WorldModel):
            vae_path = model.options.vae
            strict = model.built_from_config
        return Splitter(
            val_fraction=self.val_fraction,
            test_fraction=self.options.test_fraction,
            default_test_fraction=share_for_test(self.val_fraction, None),
            own=own,
            ancestor=ancestor,
            vae=vae_split(store, vae_path) | of_other_datasets,
            strict=strict,
        )

    def _mix_datasets(self) -> Sequence[Any]:
        """Return the mixed training clips. The held-out clips are never mixed, so only their numbers are returned."""
        train_clips = {name: dataset.train_clips for name, dataset in self._datasets.items()}
        weights = self.options.weights
        if not weights:
            weights = {name: len(clips) for name, clips in train_clips.items()}
        shares = shares_of(weights)
        summaries = {name: dataset.summary for name, dataset in self._datasets.items()}
        self.summary = mixed_summary(summaries, shares)

        mixed_clips = MixedClips(train_clips, shares, ActionLayout.of(self.summary.origin))
        val_count = sum(len(dataset.val_clips) for dataset in self._datasets.values())
        test_count = sum(len(dataset.test_clips) for dataset in self._datasets.values())
        return [mixed_clips, range(val_count), range(test_count)]

    def is_outdated(self) -> bool:
        return not self._basis.holds_for(self.fed_module())

    def split_record(self) -> Record:
        """Return the split as a checkpoint stores it."""
        if not len(self._train_set()):
            raise UserError("All of these episodes are held out for this model, so none is left to train on.")
        return self._basis.result

    def require_held_out(self, stage: str) -> None:
        if not len(self._held_out_set(stage)):
            follows_history = any(dataset.follows_history for dataset in self._datasets.values())
            raise UserError(nothing_held_out(stage, follows_history))

    def describe_split(self) -> str:
        if not self._is_mixture:
            return self._datasets[None].describe_split()
        shares = self._train_set().shares
        lines = []
        for name, dataset in self._datasets.items():
            lines.append(f"{name}, {shares[name]:.0%} of the clips: {dataset.describe_split()}")
        return "\n  ".join(lines)

    def describe_actions(self) -> str | None:
        """Say how the actions are read, if that matters to this run."""
        model = self.fed_module()
        holds_still = isinstance(model, WorldModel) and model.world_network.holds_still
        if self._is_mixture or not (holds_still or self._time_reversal()):
            return None
        dataset = self._datasets[None]
        rest = dataset.describe_rest()
        idle = dataset.describe_idle()
        if idle is None or not holds_still:
            return rest
        return f"{rest}. {idle}"

    def order(self, seed: int, per_update: int) -> Order:
        if self._is_mixture:
            return self._train_set().order(seed)
        return super().order(seed, per_update)

    def first_clips(self, count: int) -> dict[str, Any]:
        """Return a batch of training clips that is the same on every rank."""
        order = self.order(0, count)
        return self._train_set()[[order(sample) for sample in range(count)]]

    def train_dataloader(self) -> Any:
        self.split_record()
        datasets = self._datasets.values()
        if self.val_fraction and any(dataset.follows_history and not dataset.split.val for dataset in datasets):
            warn("The model or its VAE has seen every episode that could validate, so add new ones for a best.ckpt.")
        warn_of_new_episodes(sum(dataset.new_episodes for dataset in datasets))
        return super().train_dataloader()

    def val_dataloader(self) -> Any:
        return self._held_out_loader("validate")

    def test_dataloader(self) -> Any:
        self.require_held_out("test")
        self.tests_on_validation = any(dataset.tests_on_validation for dataset in self._datasets.values())
        if self.tests_on_validation:
            warn_of_testing_on_validation()
        return self._held_out_loader("test")

    def whole_test_episodes(self) -> Iterator[tuple[dict[str, Any], Any]]:
        """Yield the episodes that a world model's controls run on. Every rank gets them all."""
        return self._datasets[None].whole_test_episodes()

    def _held_out_loader(self, stage: Literal["validate", "test"]) -> Any:
        if not len(self._held_out_set(stage)):
            return []
        loaders = {}
        for name, dataset in self._datasets.items():
            clips = dataset.val_clips if stage == "validate" else dataset.test_clips
            loaders[name] = self._evaluation_loader(self._with_pixels(dataset, clips))
        if self._is_mixture:
            return MixedEvaluation(loaders, self._train_set().layout)
        return loaders[None]

    def _with_pixels(self, dataset: LatentDataset, clips: LatentClips) -> LatentClips | EvaluationClips:
        """Add what a `WorldModel` needs to score its rollouts. During `fit` it scores few, and no baselines."""
        model = self.fed_module()
        stage = None
        if self.trainer is not None:
            stage = self.trainer.state.fn
        if not len(clips) or not isinstance(model, WorldModel) or stage == "predict":
            return clips
        if stage == "fit":
            return EvaluationClips(clips, dataset.lengths, training=None, limit=model.options.val_rollout_clips)
        return EvaluationClips(
            clips, dataset.lengths, training=dataset.split.train, limit=len(clips), returns=dataset.summary.origin
        )
