"""Generate a video from an episode's first frame and its controls, chunk by chunk."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..callbacks.progress import Meter
from ..datamodules.cache import time_stride
from ..datamodules.clips import Span
from ..datamodules.composite import composed_pieces
from ..datamodules.latent import world_batch
from ..datamodules.latent_store import CachedLatents, LatentStore, RoomLatents
from ..datamodules.sources import Room, open_source
from ..datamodules.video_files import to_uint8, write_video
from ..lit_models import WorldModel
from ..lit_models.core.errors import UserError, require_at_least, warn
from ..lit_models.encoding.codec import Codec
from ..lit_models.encoding.loading import load_recorded_codec
from ..lit_models.world.batch import DataSummary, Inputs
from .reporting import Parser

DEFAULT_FPS = 16.0


class Rollout:
    """A world model with the VAE and the cache that its checkpoint names, on the best device there is."""

    def __init__(self, ckpt: str | Path, cache: str | Path | None = None, vae: str | Path | None = None) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.model = WorldModel.from_checkpoint(ckpt).to(self.device)
        trained_on = self.model.origin
        self.store = self._open_store(trained_on, cache)
        first = self.store.episodes[0]
        self.model.adapt(DataSummary(Inputs.of(world_batch(self.store, [Span(first, 0, 1)], 1)), {}, self.store.origin))
        self.origin = self.store.origin
        self.codec: Codec = load_recorded_codec(self.origin.get("vae") or trained_on.get("vae", {}), vae).to(
            self.device
        )
        self.held_out = [episode for episode in trained_on.get("held_out", []) if episode in self.store.episodes]
        self.fps = self.origin.get("fps") or DEFAULT_FPS

    @staticmethod
    def _open_store(origin: dict[str, Any], moved_to: str | Path | None) -> LatentStore:
        if moved_to is not None:
            return CachedLatents(Path(moved_to))
        if not origin:
            raise UserError("The checkpoint was not trained on a cache, so it names none. Give one with --cache.")
        if origin["cache"] is None:
            return RoomLatents(origin["episodes"])
        if not Path(origin["cache"]).exists():
            raise UserError(
                f"The checkpoint's cache, {origin['cache']}, does not exist. If it has moved, pass --cache."
            )
        return CachedLatents(Path(origin["cache"]))

    def default_episode(self) -> int:
        return (self.held_out or self.store.episodes)[0]

    def length(self, episode: int) -> int:
        """The episode's number of latent frames."""
        episodes = self.store.episodes
        if episode not in episodes:
            listed = ", ".join(map(str, episodes)) if len(episodes) <= 12 else f"{episodes[0]} to {episodes[-1]}"
            raise UserError(f"The cache has no episode {episode}. Choose --episode from: {listed}.")
        return len(self.store[episode]["video"])

    def video_frames(self, latents: int) -> int:
        return 1 + (latents - 1) * time_stride(self.origin)

    @torch.no_grad()
    def generate(self, episode: int, latents: int, steps: int | None = None, seed: int = 0) -> Iterator[np.ndarray]:
        """The generated frames as uint8 [H,W,3], starting with the given one."""
        batch = world_batch(self.store, [Span(episode, 0, latents)], latents)
        given = batch.pop("video")[:, :1].to(self.device)
        controls = {key: value.to(self.device) for key, value in batch.items()}
        chunks = (chunk[0] for chunk in self.model.rollout(given, latents, controls, steps, seed))
        for frames in self.codec.decode_episode(chunks, self.origin["mode"]):
            if not frames.isfinite().all():
                raise UserError("The model generated non-finite values. Use an earlier checkpoint.")
            yield from to_uint8(frames)

    @torch.no_grad()
    def truth(self, episode: int, latents: int) -> Iterator[np.ndarray]:
        """The episode's own frames as the VAE saw them, or where they cannot be reached, its decoded latents."""
        origin, count = self.origin, self.video_frames(latents)
        try:
            if "views" not in origin:
                raise UserError("The cache does not record its source.")
            size, root = (origin["height"], origin["width"]), origin["dataset_root"]
            source = Room(episode + 1, *size) if root is None else open_source(Path(root))
            source.require_views(origin["views"])
            if source.lengths.get(episode, 0) < count:
                raise UserError(f"{root} no longer holds episode {episode}.")
            for view in origin["views"]:
                source.check(episode, view)
            pieces = composed_pieces([source.frames(episode, v, 0, count) for v in origin["views"]], [1] * count, *size)
        except UserError as error:
            warn(f"The truth shown is the decoded latents, since the source video is out of reach: {error}")
            stored = torch.from_numpy(self.store[episode]["video"][:latents])
            pieces = self.codec.decode_episode((p.to(self.device).float() for p in stored.split(16)), origin["mode"])
        for frames in pieces:
            yield from to_uint8(frames)


def parser() -> Parser:
    flags = Parser("rollout", __doc__)
    add = flags.add_argument
    add("--ckpt", required=True, help="a WorldModel checkpoint")
    add("--out", required=True, type=Path, help="the mp4 to write")
    add("--episode", type=int, help="the cache's episode to start from (default: the first held-out one)")
    add("--frames", type=int, help="how many latent frames, the given one included (default: the whole episode)")
    add("--steps", type=int, help="Euler steps for each chunk (default: the checkpoint's sampling_steps)")
    add("--seed", type=int, default=0, help="decides the noise (default: 0)")
    add("--compare", action="store_true", help="put the true video to the right of the generated one")
    add("--cache", help="the cache, if it has moved or is another of the same VAE")
    add("--vae", help="the cache's VAE, if it has moved")
    return flags


def run(command: str, args: list[str]) -> None:
    flags = parser().parse_args(args)
    require_at_least(1, **{"--frames": flags.frames, "--steps": flags.steps})
    if flags.out.suffix.lower() != ".mp4" or flags.out.is_dir():
        raise UserError(f"--out {flags.out} must name a file that ends in .mp4.")
    rollout = Rollout(flags.ckpt, flags.cache, flags.vae)
    episode = rollout.default_episode() if flags.episode is None else flags.episode
    latents = flags.frames or rollout.length(episode)
    if latents > rollout.length(episode):
        raise UserError(f"Episode {episode} has controls for {rollout.length(episode)} latent frames. Lower --frames.")
    frames = rollout.generate(episode, latents, flags.steps, flags.seed)
    if flags.compare:
        frames = (np.hstack(pair) for pair in zip(frames, rollout.truth(episode, latents), strict=True))
    with Meter("rollout", "frames", rollout.video_frames(latents)) as meter:
        count = write_video(flags.out, meter.over(frames), rollout.fps)
    print(f"Wrote {count} frames of episode {episode} to {flags.out}")
