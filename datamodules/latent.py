"""Clips of latents and controls for the world model."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..lit_models.core.errors import UserError, require_at_least, warn
from ..lit_models.world.batch import DataSummary, Inputs
from .clips import ClipDataModule, Span, Windows, split
from .latent_store import CachedLatents, LatentStore, RoomLatents
from .loader import Batch, Key

BATCH_VALUES = 150_000
STATISTICS_FRAMES = 8192
"""About how many latents, spread over the training episodes, the mean and deviation are taken from."""


def world_batch(store: LatentStore, windows: Sequence[Span], frames: int, masked: bool = False) -> Batch:
    """Stack windows into a `WorldBatch` whose first frame is given, and has the text.

    A short window repeats its last row.
    """
    episodes = [store[window.episode] for window in windows]
    arrays = {}
    for key, example in episodes[0].items():
        dtype = np.float32 if key == "video" else example.dtype
        arrays[key] = stacked = np.empty((len(windows), frames, *example.shape[1:]), dtype)
        for row, episode, (_, start, stop, _) in zip(stacked, episodes, windows, strict=True):
            row[: stop - start] = episode[key][start:stop]
            if stop - start < frames:
                row[stop - start :] = row[stop - start - 1]
    if "w2c" in arrays:
        # Far from the origin float32 cannot hold a small step, so poses leave float64 relative to the first.
        arrays["w2c"] = (arrays["w2c"] @ np.linalg.inv(arrays["w2c"][:, :1])).astype(np.float32)
        arrays["intrinsic"] = arrays["intrinsic"].astype(np.float32)
    if store.text:
        arrays["text"] = np.zeros((len(windows), *store.text_shape), np.float32)
        arrays["text_mask"] = np.zeros((len(windows), store.text_shape[0]), bool)
        for row, task in enumerate(arrays["task_index"][:, 0].tolist()):
            tokens = store.text[task]
            arrays["text"][row, : len(tokens)], arrays["text_mask"][row, : len(tokens)] = tokens, True
    arrays["i2v_mask"] = np.tile(np.arange(frames) > 0, (len(windows), 1)).astype(np.float32)
    if masked:
        arrays["frame_mask"] = np.arange(frames) < np.array([[window.length] for window in windows])
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


class LatentClips:
    """Makes `WorldBatch`es from spans of a store."""

    def __init__(self, store: LatentStore, spans: Sequence[Span], frames: int) -> None:
        self.store, self.windows = store, Windows(spans, frames)
        # A mask keeps attention off its fastest kernels, so only data with short episodes gets one.
        self.masked = any(span.length < frames for span in spans)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, keys: Sequence[Key]) -> Batch:
        return world_batch(self.store, [self.windows[key] for key in keys], self.windows.frames, self.masked)


def mean_and_std(parts: Iterable[np.ndarray]) -> tuple[Tensor, Tensor]:
    """Of each column over all the parts' rows, in one pass. A constant column's deviation is exactly 0."""
    count, origin, total, squares = 0, None, 0.0, 0.0
    for part in parts:
        if len(part):
            origin = part[0].astype(np.float64) if origin is None else origin
            offsets = part - origin
            count, total, squares = count + len(part), total + offsets.sum(0), squares + np.square(offsets).sum(0)
    variance = np.maximum(squares / count - np.square(total / count), 0)
    return torch.tensor(origin + total / count).float(), torch.tensor(np.sqrt(variance)).float()  # type: ignore[operator]


class LatentDataModule(ClipDataModule):
    """Random clips of a memory-mapped cache, or of the built-in room pooled to 3×8×8.

    Args:
        path: A folder that `litloom cache` wrote. None takes the room.
        clip_frames: Latent frames in a clip. A shorter episode is padded and masked.
        val_clip_frames: The same in validation, by default `clip_frames`.
        batch_size: Clips in a batch, on each device. None takes as many as hold about 150,000 numbers, which keeps
            a step on a CPU equally long whatever the latents' size.
        val_fraction: The share of episodes held out, from the end. Of a single one, the share of its frames.
        num_workers: Processes that load.
        room_episodes: Paths through the built-in room.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        clip_frames: int = 8,
        val_clip_frames: int | None = None,
        batch_size: int | None = 4,
        val_fraction: float = 0.1,
        num_workers: int = 0,
        room_episodes: int = 16,
    ) -> None:
        super().__init__(path, 1 if batch_size is None else batch_size, val_fraction, num_workers)
        self.save_hyperparameters(logger=False)
        self.keep_plain_hyperparameters()
        require_at_least(2, clip_frames=clip_frames, val_clip_frames=val_clip_frames)
        require_at_least(1, room_episodes=room_episodes)
        self.clip_frames, self.val_clip_frames = clip_frames, val_clip_frames or clip_frames
        self.room_episodes, self._batch_follows_data = room_episodes, batch_size is None
        self.summary: DataSummary | None = None
        """The shapes, statistics and origin that `WorldModel` reads, once `setup` has run."""

    def load(self) -> tuple[LatentClips, LatentClips]:
        store = RoomLatents(self.room_episodes) if self.path is None else CachedLatents(self.path)
        lengths = self._checked_lengths(store)
        store.load_text(lengths)
        train, held_out = split(lengths, self.val_fraction, shortest=2)
        if self._batch_follows_data:
            self.batch_size = max(1, BATCH_VALUES // (self.clip_frames * store[train[0].episode]["video"][0].size))
        inputs = Inputs.of(world_batch(store, [train[0]._replace(stop=2)], 2))
        origin = store.origin | {"held_out": [span.episode for span in held_out], "episodes": len(store.episodes)}
        self.summary = DataSummary(inputs, self._statistics(store, train, inputs), origin)
        return LatentClips(store, train, self.clip_frames), LatentClips(store, held_out, self.val_clip_frames)

    def _checked_lengths(self, store: LatentStore) -> dict[int, int]:
        """Open every episode now, so that a damaged or odd one is named before training and not during it."""
        lengths, first = {}, None
        for episode in store.episodes:
            shapes = {key: list(rows.shape[1:]) for key, rows in store[episode].items()}
            first = first or shapes
            if odd := [key for key in sorted({*shapes, *first}) if shapes.get(key) != first.get(key)]:
                name = "latents" if odd[0] == "video" else odd[0]
                raise UserError(
                    f"{self.path}: the shape of {name} is {shapes.get(odd[0], 'missing')} in episode {episode} and "
                    f"{first.get(odd[0], 'missing')} in episode {store.episodes[0]}. Run `litloom cache` again."
                )
            lengths[episode] = len(store[episode]["video"])
        usable = {episode: length for episode, length in lengths.items() if length > 1}
        if not usable:
            raise UserError(f"Every episode in {self.path} is a single latent, so there is nothing to predict.")
        if len(usable) < len(lengths):
            warn(f"Left out {len(lengths) - len(usable)} episode(s) of a single latent, which have nothing to predict.")
        return usable

    def _statistics(self, store: LatentStore, spans: Sequence[Span], inputs: Inputs) -> dict[str, Tensor]:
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
