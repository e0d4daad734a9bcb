"""Setting up a rollout, which starts from a cached episode, from a start frame in an export, or from an image."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...datamodules.clips import Span
from ...datamodules.encoding.source_video import SourceVideo
from ...datamodules.world.clips import world_batch
from ...datamodules.world.earlier_splits import renumbered
from ...datamodules.world.store import LatentStore, open_store
from ...lit_models.core.devices import default_device
from ...lit_models.core.errors import UserError, warn
from ...lit_models.core.io.export_paths import is_hidden
from ...lit_models.core.precision import autocast
from ...lit_models.encoding import Codec
from ...lit_models.world.batch import InputSpec
from ...lit_models.world.data.summary import DataSummary
from ...lit_models.world.inference.actions import ActionReader, as_tensor
from ...lit_models.world.inference.decoding import FrameDecoder
from ...lit_models.world.inference.loading import load_for_sampling
from ...lit_models.world.inference.pictures import (
    encode,
    finite_uint8,
    own_size,
    picture_size,
    preprocess_frames,
    to_uint8,
)
from ...lit_models.world.weights.bundle import export_folder, read_starts

_NOT_BY_FRAME = ("video", "text", "text_mask")
BLACK = 16
"""The highest mean 8-bit level of a black quarter, with room for compression."""


def _has_black_quarter(pixels: np.ndarray, views: int) -> bool:
    """Return whether a picture [H,W,3] has the black quarter that two or three tiled cameras leave."""
    height, width = pixels.shape[:2]
    return views < 4 and pixels[height // 2 :, width // 2 :].mean() <= BLACK


@dataclass(frozen=True)
class RolloutStart:
    """The inputs of a rollout.

    Attributes:
        batch: A `WorldBatch` whose `video` holds the conditioning latents, and whose controls extend beyond them.
        latents: The number of latents that those controls cover, or None if there are no controls.
        picture: The last conditioning frame as the VAE's input, [1,3,H,W], if it is available.
    """

    batch: dict[str, Any]
    latents: int | None = None
    picture: Tensor | None = None

    def with_batch(self, batch: dict[str, Any]) -> "RolloutStart":
        return replace(self, batch=batch)


class Rollout:
    """A world model with the VAE and the cache that its checkpoint names."""

    def __init__(
        self,
        ckpt: str | Path,
        cache: str | Path | None = None,
        vae: str | Path | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        dataset: str | None = None,
    ) -> None:
        self.model, checkpoint = load_for_sampling(ckpt, device or default_device(), dtype, dataset)
        self.model.hparams["vae"] = vae or self.model.options.vae
        self._cache = cache
        self._dtype = dtype
        if cache:
            starts = []
        else:
            starts = read_starts(export_folder(checkpoint), self.model.origin.dataset_name)
        self._exported = {start.episode: start for start in starts}
        self.starts = self._exported if self._exported and not self._has_its_cache() else {}
        """The start frames stored in an export. They are used only if its cache is unavailable."""

    def _has_its_cache(self) -> bool:
        """Return whether the cache opens and fits the model. Another run's cache may have replaced it."""
        try:
            return bool(self.store.episodes)
        except UserError:
            return False

    @cached_property
    def codec(self) -> Codec:
        return self.model.codec("--vae")

    @cached_property
    def store(self) -> LatentStore:
        store = open_store(self.model.origin, self._cache)
        inputs = InputSpec.of(world_batch(store, [Span(store.episodes[0], 0, 1)], 1))
        self.model.adapt(DataSummary(inputs, {}, store.origin))
        self.model.origin = renumbered(self.model.origin, self.model.episode_history.own, store)
        return store

    def default_episode(self) -> int:
        if not self.starts and self._cache is None and is_hidden(self.model.origin.cache):
            raise UserError("The export holds no footage to start from. Give a picture with --image, or a --cache.")
        episodes = list(self.starts) or self.store.episodes
        return next((n for n in self.model.origin.held_out or () if n in episodes), episodes[0])

    @torch.no_grad()
    def episode(self, number: int, start: int = 0, given: int = 1, latents: int | None = None) -> RolloutStart:
        """Start from `given` latents at the episode's video frame `start`, with its controls for `latents`, or all."""
        if number in self.starts and (start, given) == (0, 1):
            return self._stored(number)
        if self.starts:
            raise UserError(
                f"The export's cache is not beside it, and it holds only the first frames of episodes "
                f"{', '.join(map(str, self.starts))}. Choose one of those, or pass --cache."
            )
        store = self.store
        episodes = self.store.episodes
        if number not in episodes:
            if len(episodes) <= 12:
                listed = ", ".join(map(str, episodes))
            else:
                listed = f"{episodes[0]} to {episodes[-1]}"
            raise UserError(f"The cache has no episode {number}. Choose --episode from: {listed}.")
        needed = start + (given - 1) * store.origin.rows_per_latent
        frames = store.frames(number)
        if needed >= frames:
            raise UserError(f"Episode {number} has {frames} frames, and --start with --given reaches frame {needed}.")
        if self.model.normalizer.inputs.text_dim:
            store.load_text([number])
        length = len(store.from_frame(number, start)["video"])
        used = length if latents is None else min(length, max(latents, given))
        batch = world_batch(store, [Span(number, 0, used, offset=start)], used)
        batch["video"] = batch["video"][:, :given].clone()
        # A causal VAE encodes the first frame differently from the rest, so a later start is encoded again.
        anew = store.origin.causal and start > 0
        pictures = None
        try:
            if anew or self.model.options.keep_detail:
                pictures = torch.cat(list(SourceVideo(store.origin, {number: given}).frames(number, 0, given, start)))
        except UserError as error:
            if anew:
                raise UserError(f"--start needs the source video of a cache in clip mode, but {error}") from error
            if number in self._exported and (start, given) == (0, 1):
                pictures = self.image(self._exported[number].picture).picture
            else:
                warn(f"The given frame's detail is not kept, since the source video is out of reach: {error}")
        if anew and pictures is not None:
            batch["video"] = encode(self.codec, pictures.to(self.model.device), causal=True)
        return RolloutStart(batch, length, None if pictures is None else pictures[-1:])

    def image(self, pixels: np.ndarray) -> RolloutStart:
        """Start from one image, resized as the training frames were."""
        codec = self.codec
        origin = self.model.origin
        size = picture_size(origin, codec) or own_size(pixels[None], codec)
        if origin.view_count > 1 and pixels.shape[:2] != size and not _has_black_quarter(pixels, origin.view_count):
            raise UserError(
                f"This model sees the cameras {', '.join(origin.views or ())} in one picture, in the order top left, "
                f"bottom left, top right, bottom right. Give --image such a picture, {size[1]} wide and {size[0]} high."
            )
        picture = preprocess_frames([pixels[None]], None, size).to(self.model.device)
        return RolloutStart({"video": encode(self.codec, picture, self.model.origin.causal)}, None, picture)

    def _stored(self, number: int) -> RolloutStart:
        start = self.starts[number]
        reader = ActionReader(self.model.normalizer, self.model.origin)
        beginning = self.image(start.picture)
        batch = beginning.batch | (self.model.embed([start.prompt]) if start.prompt else {})
        if start.actions is None:
            return beginning.with_batch(batch)
        latents = len(start.actions) // reader.stride
        controls = reader.controls({"action" if reader.width else "camera": start.actions}, latents, np.eye(4))
        batch |= {key: as_tensor(values)[None] for key, values in controls.items()}
        return replace(beginning, batch=batch, latents=1 + latents)

    @torch.no_grad()
    def generate(self, beginning: RolloutStart, latents: int, **sampling: Any) -> Iterator[np.ndarray]:
        """Yield the frames as uint8 [H,W,3], starting with the conditioning frames."""
        model = self.model
        picture = beginning.picture
        tensors = {key: value for key, value in beginning.batch.items() if isinstance(value, Tensor)}
        batch = {key: (v if key in _NOT_BY_FRAME else v[:, :latents]).to(model.device) for key, v in tensors.items()}
        given = batch["video"]
        done = 0
        frames, decode = model.decoding("--vae").start(given, None if picture is None else picture.to(model.device))
        yield from finite_uint8(frames[0])
        chunks = model.rollout(given, latents, batch, **sampling)
        while True:
            with autocast(model.device, self._dtype):  # The VAE stays in float32.
                chunk = next(chunks, None)
                if chunk is None:
                    return
            new = chunk[:, max(0, given.shape[1] - done) :]
            done = done + chunk.shape[1]
            if new.shape[1]:
                yield from finite_uint8(decode(new)[0])

    @torch.no_grad()
    def truth(self, episode: int, latents: int, start: int = 0) -> Iterator[np.ndarray]:
        """Yield the episode's source frames, or its decoded latents if the source is unavailable."""
        store = self.store
        try:
            pieces = SourceVideo(store.origin, {episode: latents}).frames(episode, 0, latents, start)
        except UserError as error:
            warn(f"The truth shown is the decoded latents, since the source video is out of reach: {error}")
            stored = torch.tensor(store.from_frame(episode, start)["video"][:latents]).split(16)
            decode = FrameDecoder(self.codec, store.origin.causal)
            pieces = (decode(piece[None].to(self.model.device))[0] for piece in stored)
        for frames in pieces:
            yield from to_uint8(frames)
