"""Clips of pixels for the video VAE."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import center_crop, resize

from ..lit_models.core.errors import UserError, require_at_least, warn
from .clips import ClipDataModule, Span, Windows, split
from .episode_lists import as_names
from .loader import Batch, Key
from .sources import Room, Source, open_source

MEMORY_BYTES = 2**30
"""Data that is no larger than this at the training size is decoded once and kept."""


def cover(frame: np.ndarray, height: int, width: int) -> Tensor:
    """Scale uint8 [H,W,3] until it just covers height×width, and cut out the centre, as [3,height,width]."""
    scale = max(height / frame.shape[0], width / frame.shape[1])
    size = [max(height, round(frame.shape[0] * scale)), max(width, round(frame.shape[1] * scale))]
    pixels = resize(torch.from_numpy(frame).permute(2, 0, 1), size, InterpolationMode.BICUBIC, antialias=True)
    return center_crop(pixels, [height, width])


class VideoClips:
    """Makes `VideoBatch`es from spans of a source."""

    def __init__(
        self, source: Source, spans: Sequence[Span], frames: int, size: tuple[int, int], crop: int | None, keep: bool
    ) -> None:
        self.source, self.windows, self.size, self.crop = source, Windows(spans, frames), size, crop
        self.kept = {(span.episode, span.view): (span.start, self._decode(span)) for span in spans if keep}

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, keys: Sequence[Key]) -> Batch:
        return {"video": torch.stack([self._clip(key) for key in keys]).transpose(1, 2) / 127.5 - 1}

    def _decode(self, span: Span) -> Tensor:
        frames = self.source.frames(span.episode, span.view, span.start, span.stop)
        return torch.stack([cover(frame, *self.size) for frame in frames])

    def _clip(self, key: Key) -> Tensor:
        window = self.windows[key]
        if self.kept:
            first, frames = self.kept[window.episode, window.view]
            clip = frames[window.start - first : window.stop - first]
        else:
            clip = self._decode(window)
        if self.crop is None or key.draw is None:
            return clip
        top, left = np.random.default_rng(key.draw).integers([max(0, side - self.crop) + 1 for side in self.size])
        return clip[..., top : top + self.crop, left : left + self.crop]


class VideoDataModule(ClipDataModule):
    """Random clips of a video file, a folder of videos, a LeRobot data set or the built-in room.

    Args:
        path: The data. None takes the room.
        clip_frames: Frames in a clip: 1 + a multiple of the VAE's time stride.
        height: Frames are scaled to cover this height and `width`, and cut to the centre. By default 64, or 32
            for the room.
        width: By default the height.
        crop_size: Train on random squares of this side, cut from the frames. Validation sees whole frames.
        views: A LeRobot set's cameras to use, as a list or with commas. By default all that have files.
        batch_size: Clips in a batch, on each device.
        val_fraction: The share of episodes or files held out, from the end. Of a single one, the share of its frames.
        num_workers: Processes that decode.
        room_episodes: Paths through the built-in room.
    """

    pipeline = "video_vae"

    def __init__(
        self,
        path: str | Path | None = None,
        clip_frames: int = 9,
        height: int | None = None,
        width: int | None = None,
        crop_size: int | None = None,
        views: list[str] | str | None = None,
        batch_size: int = 4,
        val_fraction: float = 0.1,
        num_workers: int = 0,
        room_episodes: int = 16,
    ) -> None:
        super().__init__(path, batch_size, val_fraction, num_workers)
        self.save_hyperparameters(logger=False)
        self.keep_plain_hyperparameters()
        require_at_least(1, clip_frames=clip_frames, height=height, width=width, crop_size=crop_size)
        require_at_least(1, room_episodes=room_episodes)
        height = height or width or (32 if path is None else 64)
        self.size = (height, width or height)
        self.clip_frames, self.crop_size, self.views, self.room_episodes = (
            clip_frames,
            crop_size,
            as_names(views),
            room_episodes,
        )

    def load(self) -> tuple[VideoClips, VideoClips]:
        source = Room(self.room_episodes, *self.size) if self.path is None else open_source(self.path)
        source.require_readable()
        self.fps = source.fps
        views = self.views or source.available_views()
        source.require_views(views)
        present = {episode: [view for view in views if source.has(episode, view)] for episode in source.lengths}
        if missing := sum(len(views) - len(found) for found in present.values()):
            warn(f"{self.path} lacks {missing} of the {len(views) * len(present)} videos it lists; using the rest.")
        lengths = {episode: source.lengths[episode] for episode, found in present.items() if found}
        usable = {episode: length for episode, length in lengths.items() if length >= self.clip_frames}
        if not usable:
            raise UserError(
                f"The longest video in {self.path or 'the room'} has {max(lengths.values())} frames, and a clip needs "
                f"{self.clip_frames}. Lower --data.clip_frames."
            )
        if len(usable) < len(lengths):
            warn(f"Left out {len(lengths) - len(usable)} video(s) shorter than a clip of {self.clip_frames} frames.")
        for episode in usable:
            for view in present[episode]:
                source.check(episode, view)
        pixels = sum(length * len(present[episode]) for episode, length in usable.items()) * np.prod(self.size)
        train, held_out = (
            VideoClips(
                source,
                [span._replace(view=view) for span in spans for view in present[span.episode]],
                self.clip_frames,
                self.size,
                self.crop_size,
                keep=bool(3 * pixels <= MEMORY_BYTES),
            )
            for spans in split(usable, self.val_fraction, self.clip_frames)
        )
        return train, held_out
