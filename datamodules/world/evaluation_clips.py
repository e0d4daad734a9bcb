"""Held-out clips with what pixel metrics need: ground-truth frames, mismatched controls and the mean training frame."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ...lit_models.core.errors import UserError, warn
from ...lit_models.world.data.origin import DataMetadata
from ..clips import Span
from ..encoding.source_video import SourceVideo
from ..formats.video_files import thread_map
from ..loader import Batch, SampleKey
from ..sources import Room
from .clips import LatentClips, world_batch
from .return_trips import return_trips, returns_to_first_view

MEAN_PICTURE_FRAMES = 256
"""A mean of this many training frames scores within 0.02 dB of the mean of all."""


class EvaluationClips:
    """Adds ground-truth pixels and the baselines' inputs to batches of held-out clips.

    Args:
        clips: The held-out clips.
        lengths: Every episode's number of latents.
        training: The spans to compute the mean frame from. None, as in `fit`, omits both baselines (the mean frame and
            mismatched controls).
        limit: Only the first `limit` clips are rolled out, so only their ground truth is loaded.
        returns: The full `DataMetadata`, to evaluate frames where the camera returns to its first view. None skips
            that.
    """

    def __init__(
        self,
        clips: LatentClips,
        lengths: Mapping[int, int],
        training: Sequence[Span] | None,
        limit: int,
        returns: DataMetadata | None = None,
    ) -> None:
        self.clips = clips
        self.lengths = lengths
        self.origin = clips.store.origin
        self.with_baselines = training is not None
        self.limit = limit
        episodes = list(lengths)
        self.next_episode = dict(zip(episodes, episodes[1:] + episodes[:1], strict=True))
        self.span_starts = {span.episode: span.start for span in clips.windows.spans}
        self.truth: SourceVideo | None = None
        self.mean_picture: Tensor | None = None
        self.room: Room | None = None
        """The built-in room, where `test` can render return trips in it."""
        self.returning: dict[Span, np.ndarray] = {}
        """For each clip in which the camera returns to its first view, a mask of the video frames where it is back."""

        rolled_out = [clips.windows[SampleKey(item, None)] for item in range(min(limit, len(clips)))]
        self._open_source(rolled_out, training)
        if self.truth is None or returns is None:
            return
        source = self.truth.source
        if isinstance(source, Room) and self.origin.rows_per_latent == source.STEP_FRAMES:
            self.room = source
        elif returns.pose_steps:
            self._find_returns(rolled_out, returns)

    def _open_source(self, windows: Sequence[Span], training: Sequence[Span] | None) -> None:
        try:
            if windows:
                self.truth = SourceVideo(self.origin, {window.episode: window.stop for window in windows})
            if training:
                self.mean_picture = self._mean_picture(training)
        except UserError as error:
            if self.truth is None:
                lacking = "The truth is the decoded latents"
            else:
                lacking = "The mean picture is not scored"
            if self.with_baselines or self.origin.dataset_root is not None:
                warn(f"{lacking}, since the source video is out of reach: {error}")

    def _find_returns(self, windows: Sequence[Span], origin: DataMetadata) -> None:
        time_stride = self.origin.time_stride
        for window in filter(self._is_scored, windows):
            episode = self.clips.store[window.episode]
            w2c = episode["w2c"][window.start : window.stop]
            intrinsic = episode["intrinsic"][window.start : window.stop]
            is_back = returns_to_first_view(w2c, intrinsic, origin)
            if is_back.any():
                # The first latent is a single video frame.
                self.returning[window] = is_back.repeat(time_stride)[time_stride - 1 :]

    def _is_scored(self, window: Span) -> bool:
        """With a causal VAE, only each episode's first clip is evaluated, since decoding must begin at the start."""
        return not self.origin.causal or window.start == self.span_starts[window.episode]

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        windows = [self.clips.windows[key] for key in keys]
        batch = self.clips[keys]
        batch["episode"] = torch.tensor([window.episode for window in windows])
        has_controls = any(key in batch for key in ("action", "w2c", "text"))
        if self.with_baselines and has_controls:
            batch["wrong_controls"] = self._mismatched_controls(windows)
        if self.mean_picture is not None:
            batch["mean_picture"] = self.mean_picture
        self._add_pixels(batch, keys, windows)
        if self.room is not None:
            batch["return_trip"] = return_trips(self.room, windows, batch["video"][:, :1])
        elif self.returning:  # Every rank and batch gets the mask, since under FSDP2 all must run the same rollouts.
            batch["return_mask"] = torch.zeros_like(batch["pixel_mask"])
            for row, window in enumerate(windows):
                if window in self.returning:
                    is_back = self.returning[window]
                    batch["return_mask"][row, : len(is_back)] = torch.from_numpy(is_back)
        return batch

    def _add_pixels(self, batch: Batch, keys: Sequence[SampleKey], windows: Sequence[Span]) -> None:
        """Add the mask of the video frames to score, and the true frames if the source is in reach."""
        pictures = self.origin.pictures(self.clips.windows.frames)
        mask = torch.zeros(len(keys), pictures, dtype=torch.bool)
        batch["pixel_mask"] = mask
        if self.truth is not None:
            # A batch beyond the limit has no true frames, but under FSDP2 it may be rolled out beside one that has.
            batch["pixels"] = torch.zeros(len(keys), pictures, 3, *self.truth.size)
        for row, (key, window) in enumerate(zip(keys, windows, strict=True)):
            if key.item >= self.limit or not self._is_scored(window):
                continue
            mask[row, : self.origin.pictures(window.length)] = True
            if self.truth is not None:
                pieces = self.truth.frames(window.episode, window.start, window.stop)
                batch["pixels"][row, mask[row]] = torch.cat(list(pieces))

    def _mismatched_controls(self, windows: Sequence[Span]) -> Batch:
        mismatched = [self._mismatched_window(window) for window in windows]
        controls = world_batch(self.clips.store, mismatched, self.clips.windows.frames)
        del controls["video"]
        return controls

    def _mismatched_window(self, window: Span) -> Span:
        """Pick a clip of the next episode, half an episode away, since episodes of a task are alike at equal times."""
        other = self.next_episode[window.episode]
        own_starts = max(1, self.lengths[window.episode] - window.length + 1)
        other_starts = max(1, self.lengths[other] - window.length + 1)
        same_time = window.start * other_starts // own_starts
        start = (same_time + other_starts // 2) % other_starts
        stop = min(start + window.length, self.lengths[other])
        return Span(other, start, stop)

    def _mean_picture(self, spans: Sequence[Span]) -> Tensor:
        ends = np.cumsum([span.length for span in spans])
        chosen = np.unique(np.linspace(0, ends[-1] - 1, MEAN_PICTURE_FRAMES).round().astype(int))
        span_indices = ends.searchsorted(chosen, side="right")
        windows = []
        for position, index in zip(chosen, span_indices, strict=True):
            span = spans[index]
            before_end = int(ends[index] - position)
            latent = span.stop - before_end
            windows.append(Span(span.episode, latent, latent + 1))
        truth = SourceVideo(self.origin, {window.episode: window.stop for window in windows})

        def first_frame(window: Span) -> Tensor:
            pieces = truth.frames(window.episode, window.start, window.stop)
            return next(pieces)[0]

        frames = thread_map(first_frame, windows)
        return sum(frames, torch.zeros(())) / len(windows)
