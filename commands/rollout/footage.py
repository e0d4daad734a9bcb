"""The footage that a rollout starts from and is compared with: a cached episode, an export's start, or an image."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...datamodules.clips import Span
from ...datamodules.encoding.source_video import SourceVideo
from ...datamodules.formats.video_index import index_video
from ...datamodules.world.clips import world_batch
from ...datamodules.world.earlier_splits import renumbered
from ...datamodules.world.opening import open_store
from ...datamodules.world.store import LatentStore
from ...lit_models import InputSpec, Simulator
from ...lit_models.core.errors import UserError, warn
from ...lit_models.core.io.export_paths import is_hidden
from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.data.summary import DataSummary
from ...lit_models.world.inference.actions import as_tensor
from ...lit_models.world.inference.decoding import FrameDecoder
from ...lit_models.world.inference.pictures import encode, to_uint8
from ...lit_models.world.rendering.renderer import split_cameras, tiled
from ...lit_models.world.weights.bundle import start_video
from ..export.starts import stored_pictures, true_pictures

LISTED_EPISODES = 12
BLACK = 16
"""The highest mean 8-bit level of a black quarter, with room for compression."""
ASPECT_TOLERANCE = 0.15
"""It allows for the rounding of a model's sides, and still tells three cameras side by side from four."""


def _has_black_quarter(pixels: np.ndarray, views: int) -> bool:
    """Return whether a picture [H,W,3] has the black quarter that two or three tiled cameras leave."""
    height, width = pixels.shape[:2]
    return views < 4 and pixels[height // 2 :, width // 2 :].mean() <= BLACK


def _require_all_cameras(pixels: np.ndarray, origin: DataMetadata, size: tuple[int, int]) -> None:
    """Refuse a picture [H,W,3] that does not seem to hold all the cameras of a model of this size."""
    cameras = origin.cameras
    height, width = pixels.shape[:2]
    if cameras.count == 1 or (height, width) == size:
        return
    if cameras.kind == "separate":
        seems_whole = math.isclose(width / height, size[1] / size[0], rel_tol=ASPECT_TOLERANCE)
        order = "side by side from left to right"
    else:
        seems_whole = _has_black_quarter(pixels, cameras.count)
        order = "in the order top left, bottom left, top right, bottom right"
    if not seems_whole:
        raise UserError(
            f"This model sees the cameras {', '.join(origin.views or ())} in one picture, {order}. Give --image such "
            f"a picture, {size[1]} wide and {size[0]} high."
        )


@dataclass(frozen=True)
class RolloutStart:
    """The inputs of a rollout.

    Attributes:
        batch: A `WorldBatch` whose `video` holds the conditioning latents, and whose controls extend beyond them.
        latents: The number of latents that those controls cover, or None if there are no controls.
        picture: The last conditioning frame as the VAE's input, [1,3,H,W], if it is available.
        cameras: Each camera's picture of that frame at its own size, if they are available.
    """

    batch: dict[str, Tensor]
    latents: int | None = None
    picture: Tensor | None = None
    cameras: Sequence[np.ndarray] | None = None

    def with_batch(self, batch: dict[str, Tensor]) -> "RolloutStart":
        return replace(self, batch=batch)


class ModelFootage:
    """The recordings of a simulator's model: its cache, or where that is unavailable, the starts in its export."""

    def __init__(self, simulator: Simulator, cache: str | Path | None = None) -> None:
        self.simulator = simulator
        self.model = simulator.model
        self._cache = cache
        self._exported = {}
        if not cache:
            self._exported = {start.episode: start for start in simulator.starts}
        self.starts = {}
        if self._exported and not self._has_its_cache():
            self.starts = self._exported

    def _has_its_cache(self) -> bool:
        """Return whether the cache opens and fits the model. Another run's cache may have replaced it."""
        try:
            return bool(self.store.episodes)
        except UserError:
            return False

    @cached_property
    def store(self) -> LatentStore:
        store = open_store(self.model.origin, self._cache)
        first_latent = Span(store.episodes[0], 0, 1)
        inputs = InputSpec.of(world_batch(store, [first_latent], 1))
        self.model.adapt(DataSummary(inputs, {}, store.origin))
        self.model.origin = renumbered(self.model.origin, self.model.episode_history.own, store)
        return store

    def default_episode(self) -> int:
        if not self.starts and self._cache is None and is_hidden(self.model.origin.cache):
            raise UserError("The export holds no footage to start from. Give a picture with --image, or a --cache.")
        if self.starts:
            episodes = list(self.starts)
        else:
            episodes = self.store.episodes
        for episode in self.model.origin.held_out or ():
            if episode in episodes:
                return episode
        return episodes[0]

    def episode(self, number: int, start: int = 0, given: int = 1, latents: int | None = None) -> RolloutStart:
        """Start from `given` latents at the episode's video frame `start`, with its controls for `latents`, or all."""
        is_first_frame = start == 0 and given == 1
        if number in self.starts and is_first_frame:
            return self._stored(number)
        if self.starts:
            raise UserError(
                f"The export's cache is not beside it, and it holds only the first frames of episodes "
                f"{', '.join(map(str, self.starts))}. Choose one of those, or pass --cache."
            )
        self._require_frames(number, start, given)
        store = self.store
        if self.model.normalizer.inputs.text_dim:
            store.load_text([number])
        length = len(store.from_frame(number, start)["video"])
        used = length
        if latents is not None:
            used = min(length, max(latents, given))
        batch = world_batch(store, [Span(number, 0, used, offset=start)], used)
        batch["video"] = batch["video"][:, :given].clone()

        cameras = self._last_given_cameras(number, start, given)
        if store.origin.causal and start > 0:
            # A causal VAE encodes the first frame differently from the rest, so a later start is encoded again.
            try:
                pictures = self._source_frames(number, start, given)
            except UserError as error:
                raise UserError(f"--start needs the source video of a cache in clip mode, but {error}") from error
            batch["video"] = encode(self.model.codec(), pictures.to(self.model.device), causal=True)
            return RolloutStart(batch, length, pictures[-1:], cameras)
        if self.model.options.keep_detail:
            return RolloutStart(batch, length, self._last_given_picture(number, start, given), cameras)
        return RolloutStart(batch, length, None, cameras)

    def _require_frames(self, number: int, start: int, given: int) -> None:
        store = self.store
        episodes = store.episodes
        if number not in episodes:
            if len(episodes) <= LISTED_EPISODES:
                listed = ", ".join(map(str, episodes))
            else:
                listed = f"{episodes[0]} to {episodes[-1]}"
            raise UserError(f"The cache has no episode {number}. Choose --episode from: {listed}.")
        needed = start + (given - 1) * store.origin.rows_per_latent
        frames = store.frames(number)
        if needed >= frames:
            raise UserError(f"Episode {number} has {frames} frames, and --start with --given reaches frame {needed}.")

    def _source_frames(self, number: int, start: int, latents: int) -> Tensor:
        video = SourceVideo(self.store.origin, {number: latents})
        return torch.cat(list(video.frames(number, 0, latents, start)))

    def _last_given_picture(self, number: int, start: int, given: int) -> Tensor | None:
        try:
            return self._source_frames(number, start, given)[-1:]
        except UserError as error:
            if number in self._exported and start == 0 and given == 1:
                return self.image(self._exported[number].picture).picture
            warn(f"The given frame's detail is not kept, since the source video is out of reach: {error}")
            return None

    def _last_given_cameras(self, number: int, start: int, given: int) -> Sequence[np.ndarray] | None:
        try:
            video = SourceVideo(self.store.origin, {number: given})
            return next(video.cameras(number, given - 1, given, start))
        except UserError:
            if number in self._exported and start == 0 and given == 1:
                return self._exported_cameras(number)
            return None

    def _exported_cameras(self, number: int) -> Sequence[np.ndarray] | None:
        cameras = self._exported[number].cameras
        if cameras is None:
            return None
        return [cameras[name] for name in self.model.origin.camera_names]

    def image(self, pixels: np.ndarray) -> RolloutStart:
        """Start from one image, resized as the training frames were."""
        if self.simulator.size is not None:
            _require_all_cameras(pixels, self.model.origin, self.simulator.size)
        video, picture = self.simulator.encode([pixels[None]], tiled=True)
        return RolloutStart({"video": video}, None, picture, split_cameras(pixels, self.model.origin.cameras))

    def _stored(self, number: int) -> RolloutStart:
        start = self.starts[number]
        reader = self.simulator.action_reader
        beginning = replace(self.image(start.picture), cameras=self._exported_cameras(number))
        batch = dict(beginning.batch)
        if start.prompt:
            batch.update(self.model.embed([start.prompt]))
        if start.actions is None:
            return beginning.with_batch(batch)
        latents = len(start.actions) // reader.stride
        kind = "action" if reader.width else "camera"
        for key, values in reader.controls({kind: start.actions}, latents, np.eye(4)).items():
            batch[key] = as_tensor(values)[None]
        return replace(beginning, batch=batch, latents=1 + latents)

    @torch.no_grad()
    def truth(self, episode: int, latents: int, start: int = 0) -> Iterator[np.ndarray]:
        """Yield the episode's source frames, or else its decoded latents, with the cameras tiled as in a video."""
        if episode in self.starts:
            yield from self._exported_truth(episode, latents)
            return
        try:
            pictures = true_pictures(self.store.origin, episode, latents, start)
        except UserError as error:
            warn(f"The truth shown is the decoded latents, since the source video is out of reach: {error}")
            pictures = self._decoded_truth(episode, latents, start)
        yield from pictures

    def _decoded_truth(self, episode: int, latents: int, start: int) -> Iterator[np.ndarray]:
        origin = self.store.origin
        video = self.store.from_frame(episode, start)["video"]
        decode = FrameDecoder(self.model.codec(), origin.causal)
        for piece in torch.tensor(video[:latents]).split(16):
            for frame in to_uint8(decode(piece[None].to(self.model.device))[0]):
                yield tiled(split_cameras(frame, origin.cameras))

    def _exported_truth(self, episode: int, latents: int) -> Iterator[np.ndarray]:
        origin = self.model.origin
        pictures = origin.pictures(latents)
        if origin.dataset_root is None:  # Built-in data is rendered on demand.
            return true_pictures(origin, episode, latents)
        assert self.simulator.export is not None
        path = start_video(self.simulator.export, episode, origin.dataset_name)
        if not path.exists():
            raise UserError(f"The export has no true video of episode {episode} to compare with. Give --cache.")
        stored = index_video(path).frames
        if stored < pictures:
            raise UserError(
                f"The export has only the first {stored} true frames of episode {episode}, not {pictures}. Lower "
                "--frames, or give --cache."
            )
        return stored_pictures(path, origin, pictures)
