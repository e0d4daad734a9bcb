"""Building `WorldBatch`es from windows of a `LatentStore`'s episodes."""

from collections.abc import Sequence

import numpy as np
import torch

from ...lit_models.core.errors import UserError
from ..clips import Span, Windows
from ..loader import Batch, SampleKey
from .store import LatentStore

NO_GAP_PROBABILITY = 0.3
"""With `first_frame_gap`, the fraction of clips that still have no gap, like the start of a rollout."""
UNSKIPPED_SHARE = 0.25
"""With `max_frame_skip`, the fraction of a clip's steps that skip no frames, as in a rollout."""


def world_batch(
    store: LatentStore,
    windows: Sequence[Span],
    frames: int,
    masked: bool = False,
    earlier: np.ndarray | None = None,
    picks: np.ndarray | None = None,
) -> Batch:
    """Stack windows into a `WorldBatch`, with the first frame as the conditioning frame and with any text embeddings.

    A short window repeats its last row. `earlier` [B,K] prepends those frames of each episode as more conditioning
    frames. `picks` [B,frames] selects frames within each window; the default is the first `frames`.
    """
    episodes = [store.from_frame(window.episode, window.offset) for window in windows]
    if earlier is None:
        earlier = np.zeros((len(windows), 0), int)
    starts, stops = np.array([(window.start, window.stop) for window in windows]).T[..., None]
    rows = np.hstack([earlier, np.minimum(starts + (np.arange(frames) if picks is None else picks), stops - 1)])
    places = np.arange(-earlier.shape[1], frames)
    arrays = {}
    for key, example in episodes[0].items():
        dtype = np.float32 if key == "video" else example.dtype
        arrays[key] = np.stack([episode[key][own] for episode, own in zip(episodes, rows, strict=True)], dtype=dtype)
    for row, (own, window) in enumerate(zip(rows, windows, strict=True)):
        if own[0] and not window.offset and (lone := store.lone_latent(window.episode, own[0])) is not None:
            arrays["video"][row, own == own[0]] = lone
            if "action_mask" in arrays:  # As in a rollout, no action precedes a single-frame latent.
                arrays["action_mask"][row, own == own[0]] = False
    for key in (key for key, array in arrays.items() if array.dtype.kind == "f" and not np.isfinite(array).all()):
        episode = next(
            w.episode for w, values in zip(windows, arrays[key], strict=True) if not np.isfinite(values).all()
        )
        name = "latents" if key == "video" else f"values of {key}"
        raise UserError(f"{store.origin.cache}: episode {episode} has non-finite {name}. Delete it and cache it again.")
    if "w2c" in arrays:
        # float32 loses small steps far from the origin, so make the poses relative to the first before casting.
        arrays["w2c"] = (arrays["w2c"] @ np.linalg.inv(arrays["w2c"][:, :1])).astype(np.float32)
        arrays["intrinsic"] = arrays["intrinsic"].astype(np.float32)
    if store.text:
        arrays["text"] = np.zeros((len(windows), *store.text_shape), np.float32)
        arrays["text_mask"] = np.zeros((len(windows), store.text_shape[0]), bool)
        for row, task in enumerate(arrays["task_index"][:, 0].tolist()):
            tokens = store.tokens(task, windows[row].episode)
            arrays["text"][row, : len(tokens)] = tokens
            arrays["text_mask"][row, : len(tokens)] = True
    arrays["i2v_mask"] = np.tile(places > 0, (len(windows), 1)).astype(np.float32)
    if masked:
        arrays["frame_mask"] = places < stops - starts
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


class LatentClips:
    """A data set of `WorldBatch`es from spans of a store. See `LatentDataModule` for the last three arguments."""

    def __init__(
        self,
        store: LatentStore,
        spans: Sequence[Span],
        frames: int,
        by_length: bool = True,
        random_offset: bool = False,
        first_frame_gap: int = 0,
        max_frame_skip: int = 0,
    ) -> None:
        self.max_frame_skip = max_frame_skip
        self.spans = {span.episode: span for span in spans if max_frame_skip}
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
            spread = [self._spread(window, key) for window, key in zip(windows, keys, strict=True)]
            windows = [window for window, _ in spread]
            picks = np.stack([own for _, own in spread])
        if self.offsets == 1 and not self.first_frame_gap:
            return world_batch(self.store, windows, frames, masked, picks=picks)
        offsets, chances, shares = np.array([np.random.default_rng(key.draw).random(3) for key in keys]).T
        windows = [self._moved(w, int(share * self.offsets)) for w, share in zip(windows, offsets, strict=True)]
        if not self.first_frame_gap:
            return world_batch(self.store, windows, frames, masked, picks=picks)
        starts = np.array([window.start for window in windows])
        gaps = np.minimum(
            starts, np.where(chances < NO_GAP_PROBABILITY, 0, 1 + (shares * self.first_frame_gap).astype(int))
        )
        earlier = np.stack([starts - gaps, starts - np.minimum(gaps, 1)], axis=1)
        batch = world_batch(self.store, windows, frames, masked, earlier, picks)
        if "action_mask" in batch:  # No action precedes the first frame, or a copy of it.
            batch["action_mask"][:, :3] &= torch.from_numpy(gaps[:, None] > [self.first_frame_gap, 1, 0])
        return batch | {"given_frames": 3}

    def _spread(self, window: Span, key: SampleKey) -> tuple[Span, np.ndarray]:
        """Widen a window within its span for frame skipping. Return it and the indices of the frames to keep."""
        rng = np.random.default_rng([key.draw or 0, 1])
        span = self.spans[window.episode]
        steps = self.windows.frames - 1
        skips = rng.integers(1, self.max_frame_skip + 1, steps) * (rng.random(steps) >= UNSKIPPED_SHARE)
        skipped = np.cumsum([0, *skips]).clip(max=span.length - window.length)
        start = int(np.clip(window.start - skipped[-1] // 2, span.start, span.stop - window.length - skipped[-1]))
        return window._replace(start=start, stop=start + window.length + int(skipped[-1])), np.arange(
            steps + 1
        ) + skipped

    def _moved(self, window: Span, offset: int) -> Span:
        fits = offset and window.stop <= len(self.store.from_frame(window.episode, offset)["video"])
        if not fits:
            return window
        return window._replace(offset=offset)
