"""Videos and images for the video VAE."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from ...lit_models.core.errors import UserError, require_at_least, warn
from ...lit_models.video_vae import VideoVAE
from ..base import ResumableDataModule, absolute
from ..clips import Span, Split, require_fractions
from ..episode_lists import as_names, chosen_episodes
from ..loader import Order
from ..sources import LeRobotSet, Source, VideoFiles, built_in, is_lerobot
from ..sources.files import unreadable_message
from ..sources.media import ImageFiles, list_media
from .clips import BadFiles, ChunkedVideoLoader, Clips, ResampledSource, VideoImageDataset

MEMORY_BYTES = 2**30
"""Data up to this size at the training resolution is decoded once and kept in memory."""
WORKERS = 4

Kinds = dict[str, ResampledSource]
"""The sources under the keys "video" and "image". One of them may be absent."""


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
        val_fraction: The fraction of episodes or files to hold out, from the end. For a single video, it is the
            fraction of its frames.
        skip_unreadable: Skip files that cannot be opened, with a warning, instead of stopping.
        max_bad_files: How many files may fail to decode on a rank before the run stops.
        num_workers: Data loader worker processes per device. The default is up to 4, or 0 if the data is kept in
            memory.
        room_episodes: The number of episodes of the built-in room.
        as_cached: Preprocess frames as `litloom cache` does: resize each to `height` × `width` without cropping, and
            tile several `views` into one frame.
        episodes: The episodes or videos to use, including the held-out ones, such as `0,3,10-19`.
        test_fraction: The fraction of episodes to hold out for `test`, from the end. If above 0, the validation
            episodes are spread evenly over the rest. `LatentDataModule` holds out the same episodes when given the same
            two fractions.
        rooms: Without a `path`, render each episode in a different synthetic room.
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
        test_fraction: float = 0.0,
        rooms: bool = False,
    ) -> None:
        super().__init__(path, batch_size, val_fraction, num_workers or 0)
        self.save_hyperparameters(logger=False)
        self.keep_plain_hyperparameters()
        require_at_least(1, clip_frames=clip_frames, height=height, width=width, crop_size=crop_size)
        require_at_least(1, room_episodes=room_episodes, iters_per_epoch=iters_per_epoch, target_fps=target_fps)
        require_at_least(0, max_bad_files=max_bad_files)
        require_fractions(val_fraction, test_fraction)
        if test_fraction and val_path:
            raise UserError("val_path is what `test` scores, so test_fraction would do nothing. Set it to 0.")
        self.episodes = chosen_episodes(episodes)
        if image_ratio is not None and not 0 <= image_ratio <= 1:
            raise UserError(f"image_ratio is {image_ratio}; it must be from 0 to 1.")
        height = height or width or (32 if path is None and image_path is None else 64)
        self.size, self.iters_per_epoch = (height, width or height), iters_per_epoch
        if (crop_size or 0) > max(self.size):
            warn(f"crop_size is {crop_size}, and the frames are {self.size[0]}×{self.size[1]}, so they are used whole.")
        self.bad_files = BadFiles(max_bad_files)
        self._scoring_only = False
        self._splits: dict[str, Split] = {}
        self._files: list[tuple[ResampledSource, Span, str]] | None = None

    def setup(self, stage: str | None = None) -> None:
        """Only what the stage reads is opened and decoded."""
        if stage == "predict":
            self._whole_files()
            return
        scoring = stage in ("validate", "test")
        if self._scoring_only and stage == "fit":
            self._sets = None
        self._scoring_only = scoring if self._sets is None else self._scoring_only
        super().setup(stage)

    def load(self) -> list[VideoImageDataset]:
        options, val_path = self.options, absolute(self.options.val_path)
        held_out = self._open(val_path) if val_path else {}
        train: dict[str, Clips] = {}
        test: dict[str, Clips] = {}
        val = self._clips(held_out, None, 0)[0]
        if not (val_path and self._scoring_only):
            files = (one.source for one in held_out.values() if isinstance(one.source, VideoFiles))
            taken = {path.resolve() for source in files for path in source.paths}
            data = self._open(self.path, absolute(options.image_path), taken)
            train, rest, test = self._clips(data, self.episodes, 0 if val_path else self.val_fraction)
            train, val = {} if self._scoring_only else train, val or rest
        if videos := train.get("video") or val.get("video"):
            first = videos.windows.spans[0].episode
            self.fps = videos.footage.source.rate(first) / videos.footage.step(first)
        if options.image_ratio and train.keys() == {"video"} and (self.trainer is None or self.trainer.is_global_zero):
            warn(f"image_ratio is {options.image_ratio}, and there are no images. Add some with --data.image_path.")
        self._keep_or_stream([*train.values(), *val.values()])
        stacked = max(1, options.clip_frames // 4)
        parts = (train, val, test) if test else (train, val)
        return [VideoImageDataset(part.get("video"), part.get("image"), stacked, self.bad_files) for part in parts]

    def describe_split(self) -> str | None:
        videos_alone = self._splits.keys() == {"video"} and not self.options.val_path
        return self._splits["video"].describe() if videos_alone else super().describe_split()

    def _clips(self, data: Kinds, episodes: list[int] | None, val_fraction: float) -> list[dict[str, Clips]]:
        """The training, the validation and the test clips of each kind."""
        parts: list[dict[str, Clips]] = [{}, {}, {}]
        for kind, footage in data.items():
            frames = self.options.clip_frames if kind == "video" else 1
            views = self._usable(footage, frames, episodes if kind == "video" else None)
            lengths = {episode: footage.length(episode) for episode in views}
            shares = (val_fraction, self.options.test_fraction) if sum(lengths.values()) > 1 else (0, 0)
            self._splits[kind] = Split.of(lengths, shares[0], shares[1], frames)
            for part, spans in zip(parts, self._splits[kind], strict=True):
                if spans := [span._replace(view=view) for span in spans for view in views[span.episode]]:
                    part[kind] = Clips(footage, spans, frames, self.options.crop_size)
        return parts

    def order(self, seed: int, per_update: int) -> Order:
        return self._part(0).order(seed, per_update, self.options.image_ratio)

    def predict_dataloader(self) -> ChunkedVideoLoader:
        """Load all of `path` and `image_path`, including held-out data. The files are divided among the ranks."""
        rank, world_size = self._ranks()
        module = self.fed_module()
        return ChunkedVideoLoader(
            self._whole_files()[rank::world_size],
            module.chunked().piece_frames if isinstance(module, VideoVAE) else 16,
            self.bad_files,
        )

    def _whole_files(self) -> list[tuple[ResampledSource, Span, str]]:
        self._files = self._files or [
            (footage, Span(episode, 0, footage.source.lengths[episode], view), kind)
            for kind, footage in self._open(self.path, absolute(self.options.image_path)).items()
            for episode, views in self._usable(footage, 1, self.episodes if kind == "video" else None).items()
            for view in views
        ]
        return self._files

    def _open(self, path: Path | None, image_path: Path | None = None, held_out: Collection[Path] = ()) -> Kinds:
        sources = dict(self._sources(path, image_path, held_out))
        chosen = set() if self.episodes is None or path != self.path else set(self.episodes)
        faults = [
            fault
            for kind, source in sources.items()
            for episode, fault in source.unreadable.items()
            if kind == "image" or not chosen or episode in chosen
        ]
        if faults:
            sources = {kind: source for kind, source in sources.items() if source.lengths.keys() - source.unreadable}
            if not (self.options.skip_unreadable and sources):
                remedy = "\nOr go on without them: --data.skip_unreadable true." if sources else ""
                raise UserError(unreadable_message(faults) + remedy)
            warn(f"Going on without {len(faults)} file(s). {unreadable_message(faults)}")
        return {
            kind: ResampledSource(
                source, self.size, self.options.target_fps, self._views(source) * self.options.as_cached
            )
            for kind, source in sources.items()
        }

    def _sources(
        self, path: Path | None, image_path: Path | None, held_out: Collection[Path]
    ) -> Iterator[tuple[str, Source]]:
        files: dict[str, list[Path]] = {"video": [], "image": []}
        if path is None and image_path is None:
            yield "video", built_in(self.options.rooms, self.options.room_episodes, *self.size)
        elif path is not None and is_lerobot(path):
            robot = LeRobotSet(path)
            robot.note_unreadable(self._views(robot))
            yield "video", robot
        elif path is not None:
            files = list_media(path)
        if image_path is not None:
            more = list_media(image_path)
            if more["video"]:
                raise UserError(f"{image_path} holds videos, such as {more['video'][0]}. Give those as --data.path.")
            files["image"] = list(dict.fromkeys(files["image"] + more["image"]))
        kept = {
            kind: [file for file in paths if not (held_out and file.resolve() in held_out)]
            for kind, paths in files.items()
        }
        if shared := sum(len(files[kind]) - len(kept[kind]) for kind in files):
            if not any(kept.values()) and not (path and is_lerobot(path)):
                raise UserError(f"Every file of {path} is in val_path too, so none is left to train on.")
            warn(f"{shared} file(s) of {path} are in val_path too, and are not trained on.")
        for kind, reader in (("video", VideoFiles), ("image", ImageFiles)):
            if kept[kind]:
                yield kind, reader(path or kept[kind][0].parent, kept[kind])

    def _views(self, source: Source) -> list[str]:
        views = as_names(None if isinstance(source, ImageFiles) else self.options.views)
        if self.options.as_cached:
            return source.resolve_views(views, "--data.views")
        source.require_views(views)
        return views or source.available_views()

    def _usable(self, footage: ResampledSource, frames: int, chosen: list[int] | None) -> dict[int, list[str]]:
        """Return the available cameras of each episode that is present and long enough for a clip."""
        source, place = footage.source, footage.source.root or "the room"
        views = self._views(source)
        episodes = [episode for episode in source.choose(chosen, "--data.episodes") if episode not in source.unreadable]
        present = {episode: [view for view in views if source.has(episode, view)] for episode in episodes}
        if missing := sum(len(views) - len(found) for found in present.values()):
            warn(f"{place} lacks {missing} of the {len(views) * len(present)} videos it lists; using the rest.")
        if footage.composed:
            present = {episode: ["+".join(views)] for episode, found in present.items() if found == views}
        lengths = {episode: footage.length(episode) for episode, found in present.items() if found}
        if not lengths:
            raise UserError(f"None of the chosen episodes of {place} has the files of {', '.join(views)}.")
        usable = {episode: present[episode] for episode, length in lengths.items() if length >= frames}
        if not usable:
            raise UserError(
                f"The longest video in {place} has {max(lengths.values())} frames, and a clip needs {frames}. "
                "Lower --data.clip_frames."
            )
        if len(usable) < len(lengths):
            warn(f"Left out {len(lengths) - len(usable)} video(s) shorter than a clip of {frames} frames.")
        return usable

    def _keep_or_stream(self, sets: list[Clips]) -> None:
        frames = sum(span.length for clips in sets for span in clips.windows.spans)
        if 3 * frames * self.size[0] * self.size[1] <= MEMORY_BYTES:
            for clips in sets:
                clips.keep(self.bad_files)
        elif self.options.num_workers is None:
            self.num_workers = min(WORKERS, os.cpu_count() or 1)
