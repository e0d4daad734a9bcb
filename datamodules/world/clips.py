"""Building `WorldBatch`es from windows of a `LatentStore`'s episodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...lit_models.core.errors import UserError
from ..clips import Span, Windows
from ..loader import Batch, SampleKey
from .reversal import TimeReversal
from .store import LatentStore

NO_GAP_PROBABILITY = 0.3
"""With `first_frame_gap`, the fraction of clips that still have no gap, like the start of a rollout."""
UNSKIPPED_SHARE = 0.25
"""With `max_frame_skip`, the fraction of a clip's steps that skip no frames, as in a rollout."""


class Backwards(NamedTuple):
    """Which clips [B] of a batch are played backwards, and how."""

    clips: np.ndarray
    reversal: TimeReversal


def world_batch(
    store: LatentStore,
    windows: Sequence[Span],
    frames: int,
    masked: bool = False,
    earlier: np.ndarray | None = None,
    picks: np.ndarray | None = None,
    backwards: Backwards | None = None,
) -> Batch:
    """Stack windows into a `WorldBatch`, with the first frame as the conditioning frame and with any text embeddings.

    A short window repeats its last row. `earlier` [B,K] prepends those frames of each episode as more conditioning
    frames. `picks` [B,frames] selects frames within each window; the default is the first `frames`. For a clip that is
    played `backwards`, both are mirrored about the middle of its window.
    """
    if earlier is None:
        earlier = np.zeros((len(windows), 0), int)
    if picks is None:
        picks = np.arange(frames)
    starts = np.array([[window.start] for window in windows])
    stops = np.array([[window.stop] for window in windows])
    within_window = np.minimum(starts + picks, stops - 1)
    latent_indices = np.hstack([earlier, within_window])
    if backwards is not None:
        mirrored = starts + stops - 1 - latent_indices
        latent_indices = np.where(backwards.clips[:, None], mirrored, latent_indices)

    arrays = _gather(store, windows, latent_indices)
    if backwards is not None:
        _reverse_actions(arrays, store, windows, latent_indices, backwards)
    _begin_with_lone_latents(arrays, store, windows, latent_indices)
    _require_finite(arrays, store, windows)
    if "w2c" in arrays:
        # float32 loses small steps far from the origin, so make the poses relative to the first before casting.
        relative_poses = arrays["w2c"] @ np.linalg.inv(arrays["w2c"][:, :1])
        arrays["w2c"] = relative_poses.astype(np.float32)
        arrays["intrinsic"] = arrays["intrinsic"].astype(np.float32)
    if store.text:
        arrays["text"], arrays["text_mask"] = _padded_text(store, windows, tasks=arrays["task_index"][:, 0].tolist())

    positions = np.arange(-earlier.shape[1], frames)
    is_predicted = positions > 0
    arrays["i2v_mask"] = np.tile(is_predicted, (len(windows), 1)).astype(np.float32)
    if masked:
        arrays["frame_mask"] = positions < stops - starts
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


def _gather(store: LatentStore, windows: Sequence[Span], latent_indices: np.ndarray) -> dict[str, np.ndarray]:
    """Stack the latents and controls at `latent_indices` [B,T] of each window's episode."""
    episodes = [store.from_frame(window.episode, window.offset) for window in windows]
    arrays = {}
    for key, example in episodes[0].items():
        dtype = np.float32 if key == "video" else example.dtype
        clips = [episode[key][indices] for episode, indices in zip(episodes, latent_indices, strict=True)]
        arrays[key] = np.stack(clips, dtype=dtype)
    return arrays


def _reverse_actions(
    arrays: dict[str, np.ndarray],
    store: LatentStore,
    windows: Sequence[Span],
    latent_indices: np.ndarray,
    backwards: Backwards,
) -> None:
    arrays["backwards"] = backwards.clips
    for row in np.flatnonzero(backwards.clips).tolist():
        recorded = store.from_frame(windows[row].episode, windows[row].offset)["action"]
        arrays["action"][row] = backwards.reversal.actions(recorded, latent_indices[row])
        arrays["action_mask"][row] = latent_indices[row] < len(recorded) - 1


def _begin_with_lone_latents(
    arrays: dict[str, np.ndarray], store: LatentStore, windows: Sequence[Span], latent_indices: np.ndarray
) -> None:
    """Replace each clip's first latent by that of a single frame, with which a rollout begins."""
    for row, (window, indices) in enumerate(zip(windows, latent_indices, strict=True)):
        first = indices[0]
        if first == 0 or window.offset:
            continue
        lone_latent = store.lone_latent(window.episode, first)
        if lone_latent is None:
            continue
        is_first = indices == first
        arrays["video"][row, is_first] = lone_latent
        if "action_mask" in arrays:  # As in a rollout, no action precedes a single-frame latent.
            arrays["action_mask"][row, is_first] = False


def _require_finite(arrays: dict[str, np.ndarray], store: LatentStore, windows: Sequence[Span]) -> None:
    for key, array in arrays.items():
        if array.dtype.kind != "f" or np.isfinite(array).all():
            continue
        name = "latents" if key == "video" else f"values of {key}"
        for window, values in zip(windows, array, strict=True):
            if not np.isfinite(values).all():
                raise UserError(
                    f"{store.origin.cache}: episode {window.episode} has non-finite {name}. "
                    "Delete it and cache it again."
                )


def _padded_text(store: LatentStore, windows: Sequence[Span], tasks: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the embeddings [B,L,D] of the windows' tasks, and the mask [B,L] of their tokens."""
    length, width = store.text_shape
    text = np.zeros((len(windows), length, width), np.float32)
    mask = np.zeros((len(windows), length), bool)
    for row, (window, task) in enumerate(zip(windows, tasks, strict=True)):
        tokens = store.tokens(task, window.episode)
        text[row, : len(tokens)] = tokens
        mask[row, : len(tokens)] = True
    return text, mask


class LatentClips:
    """A data set of `WorldBatch`es from spans of a store. See `LatentDataModule` for the last four arguments."""

    def __init__(
        self,
        store: LatentStore,
        spans: Sequence[Span],
        frames: int,
        by_length: bool = True,
        random_offset: bool = False,
        first_frame_gap: int = 0,
        max_frame_skip: int = 0,
        reversal: TimeReversal | None = None,
    ) -> None:
        self.reversal = reversal
        self.max_frame_skip = max_frame_skip
        self.spans: dict[int, Span] = {}
        """The span of each episode, which skipped and reversed clips must stay within."""
        if max_frame_skip or reversal is not None:
            self.spans = {span.episode: span for span in spans}
        self.store = store
        self.windows = Windows(spans, frames, by_length)
        self.offsets = store.frame_stride if random_offset else 1
        self.first_frame_gap = first_frame_gap

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        windows = [self.windows[key] for key in keys]
        frames = self.windows.frames
        # A mask rules out flash attention, so only a batch that holds a short episode gets one. Ranks may differ in
        # this, since a mask changes no collective.
        masked = any(window.length < frames for window in windows)
        picks = None
        if self.max_frame_skip:
            windows, picks = self._skip_frames(windows, keys)
        backwards = None
        if self.reversal is not None:
            chosen = [key.draw is not None and self.reversal.chooses(key.draw) for key in keys]
            backwards = Backwards(np.array(chosen), self.reversal)
        if self.offsets == 1 and not self.first_frame_gap:
            return world_batch(self.store, windows, frames, masked, picks=picks, backwards=backwards)

        draws = np.array([np.random.default_rng(key.draw).random(3) for key in keys])
        offset_draws, no_gap_draws, gap_draws = draws.T
        for row, draw in enumerate(offset_draws):
            windows[row] = self._with_offset(windows[row], int(draw * self.offsets))
        if not self.first_frame_gap:
            return world_batch(self.store, windows, frames, masked, picks=picks, backwards=backwards)

        starts = np.array([window.start for window in windows])
        gaps = 1 + (gap_draws * self.first_frame_gap).astype(int)
        gaps[no_gap_draws < NO_GAP_PROBABILITY] = 0
        gaps = np.minimum(gaps, self._frames_before(windows, backwards))
        rollout_first = starts - gaps
        just_before = starts - np.minimum(gaps, 1)
        earlier = np.stack([rollout_first, just_before], axis=1)
        batch = world_batch(self.store, windows, frames, masked, earlier, picks, backwards)
        if "action_mask" in batch:  # No action precedes the rollout's first frame, or a copy of it.
            batch["action_mask"][:, 0] = False
            batch["action_mask"][:, 1] &= torch.from_numpy(just_before > rollout_first)
            batch["action_mask"][:, 2] &= torch.from_numpy(starts > rollout_first)
        batch["given_frames"] = 3
        return batch

    def _frames_before(self, windows: Sequence[Span], backwards: Backwards | None) -> np.ndarray:
        """Return how many frames precede each window in the direction in which it is played."""
        counts = np.array([window.start for window in windows])
        if backwards is None:
            return counts
        for row in np.flatnonzero(backwards.clips).tolist():
            window = windows[row]
            recorded = len(self.store.from_frame(window.episode, window.offset)["video"])
            counts[row] = min(recorded, self.spans[window.episode].stop) - window.stop
        return counts

    def _skip_frames(self, windows: Sequence[Span], keys: Sequence[SampleKey]) -> tuple[list[Span], np.ndarray]:
        """Widen each window within its span. Return the windows and the indices [B,T] of the frames to keep."""
        frames = self.windows.frames
        widened = []
        picks = []
        for window, key in zip(windows, keys, strict=True):
            span = self.spans[window.episode]
            rng = np.random.default_rng([key.draw or 0, 1])
            skips = rng.integers(1, self.max_frame_skip + 1, frames - 1)
            skips[rng.random(frames - 1) < UNSKIPPED_SHARE] = 0
            skipped_so_far = np.cumsum([0, *skips]).clip(max=span.length - window.length)
            picks.append(np.arange(frames) + skipped_so_far)

            skipped = int(skipped_so_far[-1])
            length = window.length + skipped
            centred_start = window.start - skipped // 2
            start = int(np.clip(centred_start, span.start, span.stop - length))
            widened.append(window._replace(start=start, stop=start + length))
        return widened, np.stack(picks)

    def _with_offset(self, window: Span, offset: int) -> Span:
        """Move a window later by `offset` video frames, if it then still fits in its episode."""
        if offset == 0:
            return window
        shifted_episode = self.store.from_frame(window.episode, offset)
        if window.stop > len(shifted_episode["video"]):
            return window
        return window._replace(offset=offset)
