"""Generate a video from a first frame and controls, chunk by chunk."""

from argparse import Namespace
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..callbacks.progress import Meter
from ..datamodules.clips import Span
from ..datamodules.composite import composed_pieces
from ..datamodules.latent import world_batch
from ..datamodules.latent_store import CachedLatents, LatentStore, RoomLatents
from ..datamodules.sources.media import read_image
from ..datamodules.truth import Truth, video_frames
from ..datamodules.video_files import to_uint8, write_video
from ..lit_models import WorldModel
from ..lit_models.core.errors import UserError, require_at_least, warn
from ..lit_models.encoding import Codec
from ..lit_models.world.batch import DataSummary, Inputs
from .reporting import Parser
from .steering import steering

DEFAULT_FPS = 16.0
_KEYS_OF = {"action": ("action", "action_mask"), "w2c": ("w2c", "intrinsic")}


class Rollout:
    """A world model with the VAE and the cache that its checkpoint names."""

    def __init__(
        self, ckpt: str | Path, cache: str | Path | None = None, vae: str | Path | None = None, device: Any = "cpu"
    ) -> None:
        self.device = torch.device(device)
        self.model = WorldModel.from_pretrained(ckpt).to(self.device)
        self.model.hparams["vae"] = vae or self.model.options.vae
        self._cache = cache

    @property
    def origin(self) -> dict[str, Any]:
        return {"mode": "frames", **self.model.origin}

    @property
    def fps(self) -> float:
        return (self.origin.get("fps") or DEFAULT_FPS) / self.origin.get("frame_stride", 1)

    @cached_property
    def codec(self) -> Codec:
        return self.model.codec("--vae")

    @cached_property
    def store(self) -> LatentStore:
        origin, stride = self.origin, self.origin.get("frame_stride", 1)
        if self._cache is None and "cache" not in origin:
            raise UserError("The checkpoint was not trained on a cache, so it names none. Give one with --cache.")
        path = self._cache or origin["cache"]
        if self._cache is None and path is not None and not Path(path).exists():
            raise UserError(f"The checkpoint's cache, {path}, does not exist. If it has moved, pass --cache.")
        store = RoomLatents(origin["episodes"]) if path is None else CachedLatents(Path(path), stride)
        inputs = Inputs.of(world_batch(store, [Span(store.episodes[0], 0, 1)], 1))
        self.model.adapt(DataSummary(inputs, {}, store.origin))
        return store

    def default_episode(self) -> int:
        return next((n for n in self.origin.get("held_out", []) if n in self.store.episodes), self.store.episodes[0])

    def episode(self, number: int) -> dict[str, Any]:
        """A `WorldBatch` of the episode's first latent, and all its controls."""
        episodes = self.store.episodes
        if number not in episodes:
            listed = ", ".join(map(str, episodes)) if len(episodes) <= 12 else f"{episodes[0]} to {episodes[-1]}"
            raise UserError(f"The cache has no episode {number}. Choose --episode from: {listed}.")
        if self.model.normalizer.inputs.text_dim:
            self.store.load_text([number])
        length = len(self.store[number]["video"])
        batch = world_batch(self.store, [Span(number, 0, length)], length)
        return batch | {"video": batch["video"][:, :1].clone()}

    @torch.no_grad()
    def image(self, path: Path) -> dict[str, Any]:
        """A `WorldBatch` of one picture, resized as the training frames were."""
        pixels = read_image(path)
        if "height" in self.origin:
            size = self.origin["height"], self.origin["width"]
        elif "grid" in self.origin:
            size = tuple(side * self.codec.space_stride for side in self.origin["grid"])
        else:
            raise UserError("The checkpoint does not record the size of its frames. Use --episode with --cache.")
        frame = next(composed_pieces([iter([pixels])], [1], *size))
        return {"video": self.codec.encode_frames(frame.to(self.device))[None]}

    @torch.no_grad()
    def generate(self, batch: dict[str, Any], latents: int, **sampling: Any) -> Iterator[np.ndarray]:
        """The generated frames as uint8 [H,W,3], starting with the given one."""
        whole = ("video", "text", "text_mask")
        tensors = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor)}
        batch = batch | {key: (v if key in whole else v[:, :latents]).to(self.device) for key, v in tensors.items()}
        chunks = (chunk[0] for chunk in self.model.rollout(batch["video"], latents, batch, **sampling))
        for frames in self.codec.decode_episode(chunks, self.origin["mode"]):
            if not frames.isfinite().all():
                raise UserError("The model generated non-finite values. Use an earlier checkpoint, or less guidance.")
            yield from to_uint8(frames)

    @torch.no_grad()
    def truth(self, episode: int, latents: int) -> Iterator[np.ndarray]:
        """The episode's own frames as the VAE saw them, or where they cannot be reached, its decoded latents."""
        try:
            pieces = Truth(self.store.origin, {episode: latents}).frames(episode, 0, latents)
        except UserError as error:
            warn(f"The truth shown is the decoded latents, since the source video is out of reach: {error}")
            stored = torch.from_numpy(self.store[episode]["video"][:latents]).split(16)
            pieces = self.codec.decode_episode((piece.to(self.device).float() for piece in stored), self.origin["mode"])
        for frames in pieces:
            yield from to_uint8(frames)


def parser() -> Parser:
    flags = Parser("rollout", __doc__)
    add = flags.add_argument
    add("--ckpt", "--ckpt_path", required=True, help="a WorldModel checkpoint or export")
    add("--out", required=True, type=Path, help="the mp4 to write")
    start = flags.add_mutually_exclusive_group().add_argument
    start("--episode", type=int, help="start from this episode of the cache (default: the first held-out one)")
    start("--image", type=Path, help="start from this picture")
    add("--pose", help="a camera path: a string such as w-8,right-7, or a file (default: the episode's)")
    add("--actions", type=Path, help="a .npy or JSON file with a row for each video frame (default: the episode's)")
    add("--prompt", help="the text (default: the episode's, or else the empty prompt)")
    add("--frames", type=int, help="how many latent frames, the given one included (default: as the controls last)")
    add("--steps", type=int, help="Euler steps for each chunk (default: the checkpoint's sampling_steps)")
    add("--guidance", type=float, help="the scale of guidance; 1 is none (default: the checkpoint's)")
    add("--seed", type=int, default=0, help="decides the noise (default: 0)")
    add("--compare", action="store_true", help="put the episode's true video to the right of the generated one")
    add = flags.add_argument_group("what has moved since training").add_argument
    add("--cache", help="the cache, or another of the same VAE")
    add("--vae", help="the cache's VAE")
    add("--text-encoder", help="the text encoder, for --prompt")
    add("--tokenizer", help="its tokenizer")
    flags.add_device()
    return flags


def _length(flags: Namespace, lengths: dict[str, int]) -> int:
    """The number of latent frames, given how long each source of controls lasts."""
    if not lengths and flags.frames is None:
        raise UserError("Nothing says how long the video should be. Give --frames.")
    asked = [length for name, length in lengths.items() if name.startswith("--")]
    latents = flags.frames or max(asked or lengths.values())
    for name, length in lengths.items():
        if length < latents:
            raise UserError(f"{name} has controls for {length} latent frames, not {latents}. Lower --frames.")
    return latents


def _steered(
    flags: Namespace, model: WorldModel, batch: dict[str, Any], episode: int | None
) -> tuple[dict[str, Any], int]:
    """The start with the flags' controls, the episode's for any that they lack, and the number of latent frames."""
    given, lengths = steering(model, batch, flags.pose, flags.actions)
    inputs = model.normalizer.inputs
    needed = {"action"} if inputs.action_dim or inputs.action_labels else set()
    needed |= {"w2c"} if inputs.cameras else set()
    if episode is not None and (flags.compare or needed - given.keys() or not (lengths or flags.frames)):
        lengths[f"Episode {episode}"] = batch["i2v_mask"].shape[1]
    batch = (
        {key: batch[key] for key in ("video", "text", "text_mask") if key in batch}
        | given
        | {key: batch[key] for source in needed - given.keys() for key in _KEYS_OF[source] if key in batch}
    )
    if missing := needed - batch.keys():
        raise UserError(
            f"This model needs controls. Give {'--actions' if inputs.action_dim and 'action' in missing else '--pose'}."
        )
    return batch, _length(flags, lengths)


def _prompt(flags: Namespace, model: WorldModel) -> dict[str, torch.Tensor]:
    if not model.normalizer.inputs.text_dim:
        raise UserError("This model was trained without text, so --prompt would do nothing. Leave it out.")
    if flags.prompt.endswith(".txt") and len(flags.prompt) < 256 and Path(flags.prompt).is_file():
        warn(f"--prompt is the text itself, so the prompt is {flags.prompt!r} and not that file's content.")
    model.hparams.update({key: getattr(flags, key) for key in ("text_encoder", "tokenizer") if getattr(flags, key)})
    return model.embed([flags.prompt])


def run(command: str, args: list[str]) -> None:
    flags = parser().parse_args(args)
    require_at_least(1, **{"--frames": flags.frames, "--steps": flags.steps})
    if flags.out.suffix.lower() != ".mp4" or flags.out.is_dir():
        raise UserError(f"--out {flags.out} must name a file that ends in .mp4.")
    if flags.compare and flags.image:
        raise UserError("--compare needs --episode: a picture has no true video.")
    rollout = Rollout(flags.ckpt, flags.cache, flags.vae, flags.device)
    model, episode = rollout.model, flags.episode
    if flags.image is None and episode is None:
        episode = rollout.default_episode()
    batch = rollout.image(flags.image) if episode is None else rollout.episode(episode)
    batch, latents = _steered(flags, model, batch, episode)
    if flags.prompt is not None:
        batch |= _prompt(flags, model)
    frames = rollout.generate(batch, latents, steps=flags.steps, guidance=flags.guidance, seed=flags.seed)
    if flags.compare:
        frames = (np.hstack(pair) for pair in zip(frames, rollout.truth(episode, latents), strict=True))
    with Meter("rollout", "frames", video_frames(rollout.origin, latents)) as meter:
        count = write_video(flags.out, meter.over(frames), rollout.fps)
    print(f"Wrote {count} frames from {flags.image or f'episode {episode}'} to {flags.out}")
    if episode is not None and flags.cache is None and episode in rollout.origin.get("trained_on", ()):
        print("The model trained on that episode.")
    elif episode is not None and flags.cache is None and not rollout.origin.get("trained_on"):
        print("The model trained on all but the end of that episode.")
