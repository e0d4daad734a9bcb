"""Videos and images for the video VAE."""

import os
from pathlib import Path
from typing import Any

from ...lit_models.core.errors import UserError, require_at_least, require_choice, warn
from ...lit_models.core.io.episode_history import Record
from ...lit_models.encoding.layouts import LAYOUTS, LayoutName
from ...lit_models.video_vae import VideoVAE
from ..base import ResumableDataModule, absolute
from ..clips import Span
from ..episode_lists import chosen_episodes
from ..held_out import share_for_test
from ..loader import Order, ResumableLoader
from ..splitting import SplitBasis, nothing_held_out, warn_of_new_episodes, warn_of_testing_on_validation
from .clips import BadFiles, ChunkedVideoLoader, Clips, ResampledSource, VideoImageDataset
from .opening import open_sources, usable_episodes
from .parts import Footage, Part, VideoParts

MEMORY_BYTES = 2**30
"""Data up to this size at the training resolution is decoded once and kept in memory."""
WORKERS = 4
DEFAULT_SIDE = 64
ROOM_SIDE = 32
DEFAULT_PIECE_FRAMES = 16
"""The frames in each chunk of `predict`, for a module that is not a `VideoVAE`."""


class VideoDataModule(ResumableDataModule):
    """Random clips of videos, mixed with images.

    Args:
        path: A video or an image, a folder of them, a JSON Lines manifest of {"video": path} and {"image": path}, or
            a LeRobot data set. None uses the built-in synthetic room.
        image_path: A folder or a manifest of images, in addition to any in `path`.
        val_path: Validation files, in any form that `path` accepts. None holds out `val_fraction` of the data.
        clip_frames: Frames per clip, which must be 1 + a multiple of the VAE's time stride. An image sample stacks
            `clip_frames // 4` images (at least one).
        height: The frame height. Frames are resized to cover `height` × `width`, then centre-cropped. The default is
            `width` if that is given, and otherwise 64, or 32 for the built-in room.
        width: The frame width. The default is `height`.
        crop_size: Train on random square crops of this size. Validation uses whole frames.
        target_fps: Subsample faster videos to every n-th frame, with n = ⌊fps / target_fps⌋. None keeps all frames.
        image_ratio: The fraction of updates that train on images. The default is their fraction of the samples.
        views: The LeRobot cameras to use, as a list or a comma-separated string. The default is all that have files.
        batch_size: Samples per batch on each device.
        iters_per_epoch: Batches per epoch. The default is one pass over the data.
        val_fraction: The fraction of episodes or files to validate on. For a single video, it is the fraction of its
            frames. A trained VAE keeps its own split, and nothing that it trained on is ever held out.
        skip_unreadable: Skip files that cannot be opened, with a warning, instead of stopping.
        max_bad_files: How many files may fail to decode on a rank before the run stops.
        num_workers: Data loader worker processes per device. The default is up to 4, or 0 if the data is kept in
            memory.
        room_episodes: The number of episodes of the built-in room.
        as_cached: Preprocess frames as `litloom cache` does: resize each to `height` × `width` without cropping, and
            give several `views` the `layout`.
        episodes: The episodes or videos to use, including the held-out ones, such as `0,3,10-19`.
        test_fraction: The fraction of episodes to hold out for `test`, from the end. The validation episodes are
            spread evenly over the rest. The default is `val_fraction`. At 0, the last episodes validate, and
            `test` scores them too.
        rooms: Without a `path`, render each episode in a different synthetic room.
        test_path: Test files, in any form that `path` accepts. None holds out `test_fraction` of the data.
        layout: With `as_cached`, the cache's layout. `composite` tiles the `views` into one frame. With `separate`,
            each camera's frames are samples of their own.
    """

    pipeline = "video_vae"
    fps: float | None = None
    """The clips' frame rate, set by `setup`."""

    def __init__(
        self,
        path: str | Path | None = None,
        image_path: str | Path | None = None,
        val_path: str | Path | None = None,
        clip_frames: int = 9,
        height: int | None = None,
        width: int | None = None,
        crop_size: int | None = None,
        target_fps: float | None = 24.0,
        image_ratio: float | None = None,
        views: list[str] | str | None = None,
        batch_size: int = 4,
        iters_per_epoch: int | None = None,
        val_fraction: float = 0.1,
        skip_unreadable: bool = False,
        max_bad_files: int = 10,
        num_workers: int | None = None,
        room_episodes: int = 16,
        as_cached: bool = False,
        episodes: list[int] | int | str | None = None,
        test_fraction: float | None = None,
        rooms: bool = False,
        test_path: str | Path | None = None,
        layout: LayoutName = "composite",
    ) -> None:
        super().__init__(path, batch_size, val_fraction, num_workers or 0)
        self.save_hyperparameters(logger=False)
        self.keep_plain_hyperparameters()
        require_at_least(1, clip_frames=clip_frames, height=height, width=width, crop_size=crop_size)
        require_at_least(1, room_episodes=room_episodes, iters_per_epoch=iters_per_epoch, target_fps=target_fps)
        require_at_least(0, max_bad_files=max_bad_files)
        require_choice("layout", layout, LAYOUTS)
        share_for_test(val_fraction, test_fraction)
        if test_fraction and test_path:
            raise UserError("test_path is what `test` scores, so test_fraction would do nothing. Leave it out.")
        self.episodes = chosen_episodes(episodes)
        if image_ratio is not None and not 0 <= image_ratio <= 1:
            raise UserError(f"image_ratio is {image_ratio}; it must be from 0 to 1.")
        if height is None:
            height = width
        if height is None:
            is_built_in = path is None and image_path is None
            height = ROOM_SIDE if is_built_in else DEFAULT_SIDE
        if width is None:
            width = height
        self.size = (height, width)
        self.iters_per_epoch = iters_per_epoch
        if crop_size is not None and crop_size > max(self.size):
            warn(f"crop_size is {crop_size}, and the frames are {height}×{width}, so they are used whole.")
        self.bad_files = BadFiles(max_bad_files)
        self._stage: str | None = None
        self._basis = SplitBasis()
        self._parts: VideoParts | None = None
        self._files: list[tuple[ResampledSource, Span, str]] | None = None

    def setup(self, stage: str | None = None) -> None:
        """Only what the stage reads is opened and decoded."""
        if stage == "predict":
            self._whole_files()
            return
        if stage is not None and stage != self._stage:
            # A fit's sets serve any later stage. Those of a scoring stage lack what the others read.
            if self._stage in ("validate", "test"):
                self._sets = None
            if self._sets is None:
                self._stage = stage
        super().setup(stage)

    def is_outdated(self) -> bool:
        return not self._basis.holds_for(self.fed_module())

    def load(self) -> list[VideoImageDataset]:
        self._basis = SplitBasis.of(self.fed_module())
        parts = self._divide()
        self._parts = parts
        self._basis.result = parts.record().to_record()
        train = self._clips(parts.train)
        val = self._clips(parts.val)
        test = self._clips(parts.test)
        if self._stage in ("validate", "test"):
            train = {}

        videos = [part["video"] for part in (train, val, test) if "video" in part]
        if videos:
            footage = videos[0].footage
            episode = videos[0].windows.spans[0].episode
            self.fps = footage.source.rate(episode) / footage.step(episode)
        image_ratio = self.options.image_ratio
        rank, _ = self._ranks()
        if image_ratio and train.keys() == {"video"} and rank == 0:
            warn(f"image_ratio is {image_ratio}, and there are no images. Add some with --data.image_path.")
        if self._stage == "test" and test:
            self._keep_or_stream(list(test.values()))
        else:
            self._keep_or_stream([*train.values(), *val.values()])

        sets = [self._dataset(train), self._dataset(val)]
        if not parts.tests_on_validation:
            sets.append(self._dataset(test))
        return sets

    def _clips(self, part: Part) -> dict[str, Clips]:
        clips = {}
        for kind, (source, spans) in part.items():
            clips[kind] = Clips(source, spans, self._frames(kind), self.options.crop_size)
        return clips

    def _dataset(self, clips: dict[str, Clips]) -> VideoImageDataset:
        stacked = max(1, self.options.clip_frames // 4)
        return VideoImageDataset(clips.get("video"), clips.get("image"), stacked, self.bad_files)

    def _divide(self) -> VideoParts:
        """Open the files that the stage needs, and divide them into training, validation and test."""
        options = self.options
        module = self.fed_module()
        strict = isinstance(module, VideoVAE) and module.built_from_config
        parts = VideoParts(options, self._basis, strict)
        if options.test_path and self._stage != "validate":
            parts.add_test_files(self._footage(absolute(options.test_path)))
            if self._stage == "test":
                return parts
        if options.val_path:
            parts.add_validation_files(self._footage(absolute(options.val_path)))
            if self._stage == "validate":
                return parts
            if self._stage == "test" and parts.test_on_validation_files():
                return parts
        parts.add_data(self._footage(self.path, absolute(options.image_path), self.episodes))
        return parts

    def _footage(
        self, path: Path | None, image_path: Path | None = None, episodes: list[int] | None = None
    ) -> dict[str, Footage]:
        footage = {}
        for kind, source in self._open(path, image_path).items():
            chosen = episodes if kind == "video" else None
            footage[kind] = Footage(source, usable_episodes(self.options, source, self._frames(kind), chosen))
        return footage

    def _frames(self, kind: str) -> int:
        if kind != "video":
            return 1
        return self.options.clip_frames

    def split_record(self) -> Record:
        """Return the split as a checkpoint stores it."""
        if not len(self._train_set()):
            raise UserError("All of these files are held out for this VAE, so none is left to train on.")
        return self._basis.result

    def require_held_out(self, stage: str) -> None:
        if not len(self._held_out_set(stage)):
            assert self._parts is not None
            raise UserError(nothing_held_out(stage, self._parts.follows_history))

    def train_dataloader(self) -> ResumableLoader:
        self.split_record()
        assert self._parts is not None
        warn_of_new_episodes(self._parts.new_episodes)
        return super().train_dataloader()

    def test_dataloader(self) -> Any:
        self.require_held_out("test")
        assert self._parts is not None
        if self._parts.tests_on_validation and self._parts.validation_was_used:
            warn_of_testing_on_validation()
        return super().test_dataloader()

    def describe_split(self) -> str | None:
        self.setup()
        assert self._parts is not None
        splits = self._parts.splits
        videos_alone = splits.keys() == {"video"} and not self.options.val_path and not self.options.test_path
        if videos_alone:
            return splits["video"].describe()
        return super().describe_split()

    def order(self, seed: int, per_update: int) -> Order:
        return self._train_set().order(seed, per_update, self.options.image_ratio)

    def predict_dataloader(self) -> ChunkedVideoLoader:
        """Load all of `path` and `image_path`, including held-out data. The files are divided among the ranks."""
        rank, world_size = self._ranks()
        module = self.fed_module()
        piece_frames = DEFAULT_PIECE_FRAMES
        if isinstance(module, VideoVAE):
            piece_frames = module.chunked().piece_frames
        return ChunkedVideoLoader(self._whole_files()[rank::world_size], piece_frames, self.bad_files)

    def _whole_files(self) -> list[tuple[ResampledSource, Span, str]]:
        if self._files:
            return self._files
        files = []
        for kind, footage in self._open(self.path, absolute(self.options.image_path)).items():
            chosen = self.episodes if kind == "video" else None
            for episode, views in usable_episodes(self.options, footage, frames=1, chosen=chosen).items():
                length = footage.source.lengths[episode]
                files += [(footage, Span(episode, 0, length, view), kind) for view in views]
        self._files = files
        return files

    def _open(self, path: Path | None, image_path: Path | None) -> dict[str, ResampledSource]:
        chosen = self.episodes if path == self.path else None
        return open_sources(self.options, self.size, path, image_path, chosen)

    def _keep_or_stream(self, sets: list[Clips]) -> None:
        frames = 0
        for clips in sets:
            frames += sum(span.length for span in clips.windows.spans)
        height, width = self.size
        if frames * 3 * height * width <= MEMORY_BYTES:
            for clips in sets:
                clips.keep(self.bad_files)
        elif self.options.num_workers is None:
            self.num_workers = min(WORKERS, os.cpu_count() or 1)
