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
        self.next_episode = dict(zip(lengths, [*list(lengths)[1:], next(iter(lengths))], strict=True))
        self.firsts = {span.episode: span.start for span in clips.windows.spans}
        self.truth: SourceVideo | None = None
        self.mean_picture: Tensor | None = None
        scored = [clips.windows[SampleKey(item, None)] for item in range(min(limit, len(clips)))]
        try:
            if scored:
                self.truth = SourceVideo(self.origin, {window.episode: window.stop for window in scored})
            else:
                self.truth = None
            self.mean_picture = self._mean_picture(training) if training else None
        except UserError as error:
            if self.truth is None:
                lacking = "The truth is the decoded latents"
            else:
                lacking = "The mean picture is not scored"
            if self.with_baselines or self.origin.dataset_root is not None:
                warn(f"{lacking}, since the source video is out of reach: {error}")
        source = self.truth.source if self.truth and returns else None
        self.room: Room | None = None
        if isinstance(source, Room) and self.origin.rows_per_latent == source.STEP_FRAMES:
            self.room = source
        self.returning: dict[Span, np.ndarray] = {}
        if source and returns and returns.pose_steps and not self.room:
            for window in filter(self._is_scored, scored):
                rows = clips.store[window.episode]
                span = slice(window.start, window.stop)
                found = returns_to_first_view(rows["w2c"][span], rows["intrinsic"][span], returns)
                if found.any():
                    self.returning[window] = found.repeat(self.origin.time_stride)[self.origin.time_stride - 1 :]

    def _is_scored(self, window: Span) -> bool:
        """With a causal VAE, only each episode's first clip is evaluated, since decoding must begin at the start."""
        return not self.origin.causal or window.start == self.firsts[window.episode]

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        frames = self.clips.windows.frames
        windows = [self.clips.windows[key] for key in keys]
        batch = self.clips[keys] | {"episode": torch.tensor([window.episode for window in windows])}
        if self.with_baselines and batch.keys() & {"action", "w2c", "text"}:
            wrong = world_batch(self.clips.store, [self._mismatched_window(window) for window in windows], frames)
            batch["wrong_controls"] = {key: value for key, value in wrong.items() if key != "video"}
        if self.mean_picture is not None:
            batch["mean_picture"] = self.mean_picture
        batch["pixel_mask"] = mask = torch.zeros(len(keys), self.origin.pictures(frames), dtype=torch.bool)
        if self.truth is not None:
            # A batch beyond the limit has no true frames, but under FSDP2 it may be rolled out beside one that has.
            batch["pixels"] = torch.zeros(*mask.shape, 3, *self.truth.size)
        for row, (episode, start, stop, *_) in enumerate(windows):
            if keys[row].item < self.limit and self._is_scored(windows[row]):
                mask[row, : self.origin.pictures(stop - start)] = True
                if self.truth is not None:
                    batch["pixels"][row, mask[row]] = torch.cat(list(self.truth.frames(episode, start, stop)))
        if self.room is not None:
            batch["return_trip"] = return_trips(self.room, windows, batch["video"][:, :1])
        elif self.returning:  # Every rank and batch gets the mask, since under FSDP2 all must run the same rollouts.
            batch["return_mask"] = torch.zeros_like(mask)
            for row, found in enumerate(self.returning.get(window, np.zeros(0, bool)) for window in windows):
                batch["return_mask"][row, : len(found)] = torch.from_numpy(found)
        return batch

    def _mismatched_window(self, window: Span) -> Span:
        """Pick a clip of the next episode, half an episode away, since episodes of a task are alike at equal times."""
        other = self.next_episode[window.episode]
        starts, own = (max(1, self.lengths[episode] - window.length + 1) for episode in (other, window.episode))
        start = (window.start * starts // own + starts // 2) % starts
        return Span(other, start, min(start + window.length, self.lengths[other]))

    def _mean_picture(self, spans: Sequence[Span]) -> Tensor:
        ends = np.cumsum([span.length for span in spans])
        chosen = np.unique(np.linspace(0, ends[-1] - 1, MEAN_PICTURE_FRAMES).round().astype(int))
        owners = ends.searchsorted(chosen, side="right")
        places = [(spans[n].episode, int(spans[n].stop - ends[n] + at)) for n, at in zip(owners, chosen, strict=True)]
        truth = SourceVideo(self.origin, {episode: latent + 1 for episode, latent in places})
        frames = thread_map(lambda place: next(truth.frames(*place, place[1] + 1))[0], places)
        return sum(frames, torch.zeros(())) / len(places)
