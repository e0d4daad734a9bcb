"""Clips of latents and controls for the world model."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..lit_models.core.errors import UserError, require_at_least, warn
from ..lit_models.world.batch import DataSummary, Inputs
from ..lit_models.world.cameras import Steps, typical_steps
from .base import ResumableDataModule
from .clips import Span, Windows, split
from .episode_lists import format_episodes, parse_episodes
from .latent_store import CachedLatents, LatentStore, RoomLatents
from .loader import Batch, Key
from .truth import Truth, video_frames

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

    def __init__(self, store: LatentStore, spans: Sequence[Span], frames: int, by_length: bool = True) -> None:
        self.store, self.windows = store, Windows(spans, frames, by_length)
        # A mask keeps attention off its fastest kernels, so only data with short episodes gets one.
        self.masked = any(span.length < frames for span in spans)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, keys: Sequence[Key]) -> Batch:
        return world_batch(self.store, [self.windows[key] for key in keys], self.windows.frames, self.masked)


class ScoredClips:
    """Held-out clips with what scoring in pixels takes: the true frames, and another episode's controls."""

    def __init__(self, clips: LatentClips, lengths: Mapping[int, int]) -> None:
        self.clips, self.lengths, self.origin = clips, lengths, clips.store.origin
        self.next_episode = dict(zip(lengths, [*list(lengths)[1:], next(iter(lengths))], strict=True))
        self.truth: Truth | None = None
        try:
            self.truth = Truth(self.origin, {span.episode: span.stop for span in clips.windows.spans})
        except UserError as error:
            warn(f"The truth is the decoded latents, since the source video is out of reach: {error}")

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, keys: Sequence[Key]) -> Batch:
        frames, windows = self.clips.windows.frames, [self.clips.windows[key] for key in keys]
        wrong = world_batch(self.clips.store, [self._elsewhere(window) for window in windows], frames)
        batch = self.clips[keys]
        if wrong.keys() & {"action", "w2c", "text"}:
            batch["wrong_controls"] = {key: value for key, value in wrong.items() if key != "video"}
        batch["pixel_mask"] = mask = torch.zeros(len(keys), video_frames(self.origin, frames), dtype=torch.bool)
        if self.truth is not None:
            batch["pixels"] = torch.zeros(*mask.shape, 3, *self.truth.size)
        firsts = {span.episode: span.start for span in self.clips.windows.spans}
        for row, (episode, start, stop, _) in enumerate(windows):
            # A causal VAE decodes a clip from its start, so of such latents only each episode's first clip is scored.
            if self.origin["mode"] == "frames" or start == firsts[episode]:
                mask[row, : video_frames(self.origin, stop - start)] = True
                if self.truth is not None:
                    batch["pixels"][row, mask[row]] = torch.cat(list(self.truth.frames(episode, start, stop)))
        return batch

    def _elsewhere(self, window: Span) -> Span:
        """The same place in the next episode, or where there is only one, half that episode earlier."""
        other = self.next_episode[window.episode]
        start = window.start - (self.lengths[other] // 2 if other == window.episode else 0)
        start = max(0, min(start, self.lengths[other] - window.length))
        return Span(other, start, min(start + window.length, self.lengths[other]))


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


class LatentDataModule(ResumableDataModule):
    """Random clips of a memory-mapped cache, or of the built-in room pooled to 3×8×8.

    Args:
        path: A folder that `litloom cache` wrote. None takes the room.
        clip_frames: Latent frames in a clip. A shorter episode is padded and masked.
        val_clip_frames: The same in validation, and the length of the rollouts that `test` scores.
        episodes: Which of the cache's to use, the held-out ones included, such as `0,3,10-19`. By default all.
        frame_stride: Use every n-th frame of a cache in `frames` mode, with the actions between side by side.
        sample_by_length: Draw clips from an episode in proportion to its length, instead of equally from each.
        batch_size: Clips in a batch, on each device. None takes as many as hold about 150,000 numbers, which keeps
            a step on a CPU equally long whatever the latents' size.
        val_fraction: The share of episodes held out, from the end. Of a single one, the share of its frames.
        num_workers: Processes that load.
        room_episodes: Paths through the built-in room.
    """

    pipeline = "world"

    def __init__(
        self,
        path: str | Path | None = None,
        clip_frames: int = 8,
        val_clip_frames: int = 17,
        episodes: list[int] | int | str | None = None,
        frame_stride: int = 1,
        sample_by_length: bool = True,
        batch_size: int | None = 4,
        val_fraction: float = 0.1,
        num_workers: int = 0,
        room_episodes: int = 16,
    ) -> None:
        super().__init__(path, 1 if batch_size is None else batch_size, val_fraction, num_workers)
        self.save_hyperparameters(logger=False)
        self.keep_plain_hyperparameters()
        require_at_least(2, clip_frames=clip_frames, val_clip_frames=val_clip_frames)
        require_at_least(1, room_episodes=room_episodes, frame_stride=frame_stride)
        if path is None and frame_stride > 1:
            raise UserError("frame_stride needs a cache in frames mode. Give one with --data.path.")
        self.clip_frames, self.val_clip_frames = clip_frames, val_clip_frames
        episodes = parse_episodes(str(episodes)) if isinstance(episodes, int | str) else episodes
        self.episodes, self.frame_stride, self.sample_by_length = episodes, frame_stride, sample_by_length
        self.room_episodes, self._batch_follows_data = room_episodes, batch_size is None
        self.summary: DataSummary | None = None
        """The shapes, statistics and origin that `WorldModel` reads, once `setup` has run."""

    def load(self) -> tuple[LatentClips, LatentClips]:
        store = RoomLatents(self.room_episodes) if self.path is None else CachedLatents(self.path, self.frame_stride)
        self._lengths = lengths = self._checked_lengths(store)
        store.load_text(lengths)
        train, held_out = split(lengths, self.val_fraction, shortest=2)
        if self._batch_follows_data:
            self.batch_size = max(1, BATCH_VALUES // (self.clip_frames * store[train[0].episode]["video"][0].size))
        inputs = Inputs.of(world_batch(store, [train[0]._replace(stop=2)], 2))
        origin = store.origin | {"held_out": [span.episode for span in held_out], "episodes": len(store.episodes)}
        origin["trained_on"] = sorted({span.episode for span in train} - {span.episode for span in held_out})
        origin["grid"] = list(store[train[0].episode]["video"].shape[2:])
        statistics = self._statistics(store, train, inputs)
        if inputs.action_labels:
            origin["labels"] = sorted(
                {n for span in train for n in store[span.episode]["action"][1 : span.stop].tolist()}
            )
        if inputs.cameras:
            steps = typical_steps([store[span.episode]["w2c"][: span.stop] for span in train[:: 1 + len(train) // 256]])
            origin |= {"pose_steps": list(steps), "intrinsic": store[train[0].episode]["intrinsic"][0].tolist()}
            statistics["camera_scale"] = torch.tensor(Steps().move / steps.move)
        if None in store.text:
            statistics["empty_text"] = torch.tensor(store.text[None][:1])
        self.summary = DataSummary(inputs, statistics, origin)
        frames = min(self.val_clip_frames, max((span.length for span in held_out), default=2))
        self._held_out = LatentClips(store, held_out, frames)
        return LatentClips(store, train, self.clip_frames, self.sample_by_length), self._held_out

    def val_dataloader(self) -> Any:
        loader = super().val_dataloader()
        if loader and self.trainer is not None and self.trainer.state.fn in ("validate", "test"):
            loader.data = ScoredClips(self._held_out, self._lengths)
        return loader

    def _checked_lengths(self, store: LatentStore) -> dict[int, int]:
        """Open every episode now, so that a damaged or odd one is named before training and not during it."""
        chosen = store.episodes if self.episodes is None else sorted(set(self.episodes))
        if not chosen or (absent := set(chosen) - set(store.episodes)):
            named = f"no episode {format_episodes(absent)[:80]}" if chosen else "been given no episodes"
            raise UserError(
                f"{self.path or 'The room'} has {named}. Choose from {format_episodes(store.episodes)[:200]}."
            )
        lengths, first = {}, None
        for episode in chosen:
            shapes = {key: list(rows.shape[1:]) for key, rows in store[episode].items()}
            first = first or shapes
            if odd := [key for key in sorted({*shapes, *first}) if shapes.get(key) != first.get(key)]:
                name = "latents" if odd[0] == "video" else odd[0]
                raise UserError(
                    f"{self.path}: the shape of {name} is {shapes.get(odd[0], 'missing')} in episode {episode} and "
                    f"{first.get(odd[0], 'missing')} in episode {chosen[0]}. Cache episodes of one kind."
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
