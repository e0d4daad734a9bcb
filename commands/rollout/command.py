"""Generate a video from a first frame and controls, chunk by chunk."""

from argparse import Namespace
from pathlib import Path

import torch

from ...callbacks.comparison import comparison
from ...callbacks.progress import ProgressMeter
from ...datamodules.formats.image_files import read_image
from ...datamodules.formats.video_files import write_video
from ...lit_models import WorldModel
from ...lit_models.core.errors import UserError, require_at_least, warn
from ...lit_models.world.data.prompts import default_prompt
from ..flag_values import device_flag, dtype_flag
from .controls import controls_from_flags
from .source import Rollout, RolloutStart

_KEYS_OF = {"action": ("action", "action_mask"), "w2c": ("w2c", "intrinsic")}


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


def _apply_controls(
    flags: Namespace, model: WorldModel, start: RolloutStart, episode: int | None
) -> tuple[RolloutStart, int]:
    """Return the start with the flags' controls (or else the episode's) applied, and the number of latent frames."""
    batch = start.batch
    given, lengths = controls_from_flags(model, batch, flags.pose, flags.actions)
    inputs = model.normalizer.inputs
    if inputs.action_dim or inputs.action_labels:
        needed = {"action"}
    else:
        needed = set()
    needed |= {"w2c"} if inputs.cameras else set()
    if start.latents is not None and (flags.compare or needed - given.keys() or not (lengths or flags.frames)):
        lengths[f"Episode {episode}"] = start.latents
    batch = (
        {key: batch[key] for key in ("video", "text", "text_mask") if key in batch}
        | given
        | {key: batch[key] for source in needed - given.keys() for key in _KEYS_OF[source] if key in batch}
    )
    if missing := needed - batch.keys():
        raise UserError(
            f"This model needs controls. Give {'--actions' if inputs.action_dim and 'action' in missing else '--pose'}."
        )
    latents = _length(flags, lengths)
    if latents < flags.given:
        raise UserError(f"--given is {flags.given}, and the video has only {latents} latent frames. Raise --frames.")
    if latents == flags.given and flags.frames is None:
        warn("The controls end with the given frames, so nothing is generated.")
    return start.with_batch(batch), latents


def _prompt(flags: Namespace, model: WorldModel) -> dict[str, torch.Tensor]:
    if not model.normalizer.inputs.text_dim:
        raise UserError("This model was trained without text, so --prompt would do nothing. Leave it out.")
    if flags.prompt.endswith(".txt") and len(flags.prompt) < 256 and Path(flags.prompt).is_file():
        warn(f"--prompt is the text itself, so the prompt is {flags.prompt!r} and not that file's content.")
    return model.embed([flags.prompt])


def run(flags: Namespace) -> None:
    flags.device = device_flag(flags.device)
    require_at_least(1, **{"--frames": flags.frames, "--steps": flags.steps, "--given": flags.given})
    require_at_least(0, **{"--start": flags.start})
    if flags.image and (flags.start, flags.given) != (0, 1):
        raise UserError("--start and --given choose frames of an --episode. With --image, leave them out.")
    if flags.out.suffix.lower() != ".mp4" or flags.out.is_dir():
        raise UserError(f"--out {flags.out} must name a file that ends in .mp4.")
    if flags.compare and flags.image:
        raise UserError("--compare needs --episode: a picture has no true video.")
    rollout = Rollout(flags.ckpt, flags.cache, flags.vae, flags.device, dtype_flag(flags.precision), flags.dataset)
    model = rollout.model
    episode = flags.episode
    model.hparams.update({key: getattr(flags, key) for key in ("text_encoder", "tokenizer") if getattr(flags, key)})
    if flags.image is None and episode is None:
        episode = rollout.default_episode()
    if episode is None:
        start = rollout.image(read_image(flags.image))
    else:
        start = rollout.episode(episode, flags.start, flags.given, flags.frames)
    start, latents = _apply_controls(flags, model, start, episode)
    if flags.prompt is not None:
        start = start.with_batch(start.batch | _prompt(flags, model))
    elif "text" not in start.batch and (prompt := default_prompt(model, "--prompt")):
        start = start.with_batch(start.batch | model.embed([prompt]))
    origin = model.origin
    frames = rollout.generate(start, latents, steps=flags.steps, guidance=flags.guidance, seed=flags.seed)
    if flags.compare:
        pairs = enumerate(zip(frames, rollout.truth(episode, latents, flags.start), strict=True))
        given = origin.pictures(flags.given)
        frames = (comparison([pair], ["given" if n < given else "generated", "truth"]) for n, pair in pairs)
    with ProgressMeter("rollout", "frames", origin.pictures(latents)) as meter:
        count = write_video(flags.out, meter.over(frames), origin.picture_fps)
    print(f"Wrote {count} frames from {flags.image or f'episode {episode}'} to {flags.out}")
    if episode is not None and episode in (origin.trained_on or ()):
        print("The model trained on that episode.")
    elif episode is not None and not origin.trained_on and origin.held_out == [episode]:
        print("The model trained on all but the end of that episode.")
