"""Videos and images for the video VAE."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..lit_models.core.errors import UserError, require_at_least, warn
from .base import ResumableDataModule, absolute
from .clips import Span, split
from .episode_lists import as_names
from .loader import Order
from .sources import LeRobotSet, Room, Source, VideoFiles
from .sources.files import unreadable_message
from .sources.media import ImageFiles, list_media
from .video_clips import BadFiles, Clips, Footage, Mixture, WholeFiles

MEMORY_BYTES = 2**30
"""Data that is no larger than this at the training size is decoded once and kept."""
WORKERS = 4

Kinds = dict[str, Footage]
"""The data under "video" and "image", of which one may be absent."""


class VideoDataModule(ResumableDataModule):
    """Random clips of videos, mixed with images.

    Args:
        path: A video or an image, a folder of them, a JSON Lines manifest of {"video": path} and {"image": path}, or
            a LeRobot data set. None takes the built-in room.
        image_path: More images: a folder or a manifest.
        val_path: Held-out files, in any form that `path` takes. None holds out `val_fraction` of the data.
        clip_frames: Frames in a clip: 1 + a multiple of the VAE's time stride. An image sample stacks a quarter as
            many pictures.
        height: Frames are scaled to cover this height and `width`, and cut to the centre. By default 64, or 32
            for the room.
        width: By default the height.
        crop_size: Train on random squares of this side, cut from the frames. Validation sees whole frames.
        target_fps: Faster videos keep every n-th frame, with n = ⌊fps / target_fps⌋. None keeps all.
        image_ratio: The share of updates that train on images. By default their share of the samples.
        views: A LeRobot set's cameras to use, as a list or with commas. By default all that have files.
        batch_size: Samples in a batch, on each device.
        iters_per_epoch: Batches in an epoch of the endless loader. By default one pass over the data.
        val_fraction: The share of episodes or files held out, from the end. Of a single video, the share of its frames.
        skip_unreadable: Warn of files that cannot be opened and train without them, instead of stopping.
        max_bad_files: How many files may fail to decode on a rank before the run stops.
        num_workers: Processes that decode. By default up to 4, and none for data that is kept in memory.
        room_episodes: Paths through the built-in room.
    """

    pipeline = "video_vae"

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
    ) -> None:
        super().__init__(path, batch_size, val_fraction, num_workers or 0)
        self.save_hyperparameters(logger=False)
        self.keep_plain_hyperparameters()
        require_at_least(1, clip_frames=clip_frames, height=height, width=width, crop_size=crop_size)
        require_at_least(1, room_episodes=room_episodes, iters_per_epoch=iters_per_epoch, target_fps=target_fps)
        require_at_least(0, max_bad_files=max_bad_files)
        if image_ratio is not None and not 0 <= image_ratio <= 1:
            raise UserError(f"image_ratio is {image_ratio}; it must be from 0 to 1.")
        height = height or width or (32 if path is None and image_path is None else 64)
        self.size, self.iters_per_epoch = (height, width or height), iters_per_epoch
        self.bad_files = BadFiles(max_bad_files)
        self._files: list[tuple[Footage, Span, str]] | None = None

    def setup(self, stage: str | None = None) -> None:
        """Prediction reads whole files, and so needs no clips."""
        if stage == "predict":
            self._whole_files()
        else:
            super().setup(stage)

    def load(self) -> tuple[Mixture, Mixture]:
        options, data = self.options, self._open(self.path, absolute(self.options.image_path))
        parts = self._clips(data, self.val_fraction if options.val_path is None else 0)
        if options.val_path is not None:
            parts = parts[0], self._clips(self._open(absolute(options.val_path)), 0)[0]
        if "video" in data:
            first = next(episode for episode, length in data["video"].source.lengths.items() if length)
            self.fps = data["video"].source.rate(first) / data["video"].step(first)
        self._keep_or_stream([clips for part in parts for clips in part.values()])
        stacked = max(1, options.clip_frames // 4)
        train, val = (Mixture(part.get("video"), part.get("image"), stacked, self.bad_files) for part in parts)
        return train, val

    def _clips(self, data: Kinds, val_fraction: float) -> tuple[dict[str, Clips], dict[str, Clips]]:
        """The training and the held-out clips of each kind."""
        parts: tuple[dict[str, Clips], dict[str, Clips]] = {}, {}
        for kind, footage in data.items():
            frames = self.options.clip_frames if kind == "video" else 1
            views = self._usable(footage, frames, alone=len(data) == 1)
            lengths = {episode: footage.length(episode) for episode in views}
            halves = split(lengths, val_fraction if sum(lengths.values()) > 1 else 0, frames)
            for part, spans in zip(parts, halves, strict=True):
                if spans := [span._replace(view=view) for span in spans for view in views[span.episode]]:
                    part[kind] = Clips(footage, spans, frames, self.options.crop_size)
        return parts

    def order(self, seed: int, per_update: int) -> Order:
        return self._part(0).order(seed, per_update, self.options.image_ratio)

    def predict_dataloader(self) -> WholeFiles:
        """All of `path` and `image_path`, held out or not. The ranks share the files."""
        rank, world_size = self._ranks()
        module = self.trainer and self.trainer.lightning_module
        return WholeFiles(self._whole_files()[rank::world_size], module.piece_frames() if module else 16)  # type: ignore[operator]

    def _whole_files(self) -> list[tuple[Footage, Span, str]]:
        self._files = self._files or [
            (footage, Span(episode, 0, footage.source.lengths[episode], view), kind)
            for kind, footage in self._open(self.path, absolute(self.options.image_path)).items()
            for episode, views in self._usable(footage, 1, alone=True).items()
            for view in views
        ]
        return self._files

    def _open(self, path: Path | None, image_path: Path | None = None) -> Kinds:
        sources = dict(self._sources(path, image_path))
        if faults := [fault for source in sources.values() for fault in source.unreadable.values()]:
            sources = {kind: source for kind, source in sources.items() if any(source.lengths.values())}
            if not (self.options.skip_unreadable and sources):
                remedy = "\nOr go on without them: --data.skip_unreadable true." if sources else ""
                raise UserError(unreadable_message(faults) + remedy)
            warn(f"Going on without {len(faults)} file(s). {unreadable_message(faults)}")
        return {kind: Footage(source, self.size, self.options.target_fps) for kind, source in sources.items()}

    def _sources(self, path: Path | None, image_path: Path | None) -> Iterator[tuple[str, Source]]:
        images: list[Path] = []
        if path is None and image_path is None:
            yield "video", Room(self.options.room_episodes, *self.size)
        elif path is not None and (path / "meta" / "info.json").exists():
            yield "video", LeRobotSet(path, None)
        elif path is not None:
            files = list_media(path)
            images = files["image"]
            if files["video"]:
                yield "video", VideoFiles(path, files["video"])
        if image_path is not None:
            files = list_media(image_path)
            if files["video"]:
                raise UserError(f"{image_path} holds videos, such as {files['video'][0]}. Give those as --data.path.")
            images = list(dict.fromkeys(images + files["image"]))
        if images:
            yield "image", ImageFiles(images[0].parent, images)

    def _usable(self, footage: Footage, frames: int, alone: bool) -> dict[int, list[str]]:
        """The cameras of each episode that is there and is long enough."""
        source, place = footage.source, footage.source.root or "the room"
        views = as_names(None if isinstance(source, ImageFiles) else self.options.views) or source.available_views()
        source.require_views(views)
        episodes = [episode for episode in source.lengths if episode not in source.unreadable]
        present = {episode: [view for view in views if source.has(episode, view)] for episode in episodes}
        if missing := sum(len(views) - len(found) for found in present.values()):
            warn(f"{place} lacks {missing} of the {len(views) * len(present)} videos it lists; using the rest.")
        lengths = {episode: footage.length(episode) for episode, found in present.items() if found}
        usable = {episode: present[episode] for episode, length in lengths.items() if length >= frames}
        if alone and not usable:
            raise UserError(
                f"The longest video in {place} has {max(lengths.values())} frames, and a clip needs {frames}. "
                "Lower --data.clip_frames."
            )
        if len(usable) < len(lengths):
            warn(f"Left out {len(lengths) - len(usable)} video(s) shorter than a clip of {frames} frames.")
        for episode, found in usable.items():
            for view in found:
                source.check(episode, view)
        return usable

    def _keep_or_stream(self, sets: list[Clips]) -> None:
        frames = sum(span.length for clips in sets for span in clips.windows.spans)
        if 3 * frames * self.size[0] * self.size[1] <= MEMORY_BYTES:
            for clips in sets:
                clips.keep()
        elif self.options.num_workers is None:
            self.num_workers = min(WORKERS, os.cpu_count() or 1)
