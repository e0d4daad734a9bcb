"""Generate a video from a first frame and controls, chunk by chunk."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from ...callbacks.comparison import pair_comparison
from ...callbacks.progress import ProgressMeter
from ...datamodules.formats.image_files import read_image
from ...datamodules.formats.video_files import write_video
from ...lit_models import Simulator, WorldModel
from ...lit_models.core.errors import UserError, require_at_least, warn
from ...lit_models.world.data.prompts import default_prompt
from ..calling import command
from ..flag_values import device_flag, dtype_flag, optional_path, optional_text
from ..flags import Precision
from .controls import controls_from_flags
from .drawing import DrawnRollouts, paired
from .footage import ModelFootage, RolloutStart

_KEYS_OF = {"action": ("action", "action_mask"), "w2c": ("w2c", "intrinsic")}


@command
def rollout(
    *,
    ckpt: str | Path,
    out: str | Path,
    episode: int | None = None,
    image: str | Path | None = None,
    pose: str | Path | None = None,
    actions: str | Path | None = None,
    prompt: str | None = None,
    frames: int | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    seed: int = 0,
    compare: bool = False,
    cache: str | Path | None = None,
    vae: str | Path | None = None,
    text_encoder: str | Path | None = None,
    tokenizer: str | Path | None = None,
    device: str | torch.device | None = None,
    start: int = 0,
    given: int = 1,
    precision: Precision = "32",
    dataset: str | None = None,
) -> Path:
    """Generate a video from a first frame and controls, chunk by chunk.

    Args:
        ckpt: A WorldModel checkpoint or export, or the export's Hub name.
        out: The mp4 to write.
        episode: Start from this episode of the cache. Default: the first held-out one.
        image: Start from this image file.
        pose: A camera path: a string such as w-8,right-7, a pose file or a posed scene. Default: the episode's.
        actions: A .npy or JSON file with a row for each video frame. Default: the episode's.
        prompt: The text prompt. Default: the episode's task, or else the empty prompt or the only task.
        frames: The length in latent frames, including the conditioning frames. Default: the length of the controls.
        steps: Denoising steps per chunk. Default: the checkpoint's sampling_steps.
        guidance: The classifier-free guidance scale; 1 disables it. Default: the checkpoint's.
        seed: The random seed for the noise.
        compare: Show the ground-truth video too, enlarged and labelled.
        device: The device to compute on, such as cpu, cuda:1 or mps. Default: cuda if available, or else cpu.

    Args: Files that have moved since training
        cache: The training cache, or another made with the same VAE.
        vae: The VAE that made the cache.
        text_encoder: The text encoder, for `prompt`.
        tokenizer: The text encoder's tokenizer.

    Args: Where in the episode to start
        start: The video frame to start from.
        given: The number of latent frames to condition on.

    Args: Large models, and models of several data sets
        precision: The precision that the world model runs in.
        dataset: The name of the data set to roll out.

    Returns:
        The video's path.
    """
    out = Path(out)
    image = optional_path(image)
    device = device_flag(device)
    require_at_least(1, **{"--frames": frames, "--steps": steps, "--given": given})
    require_at_least(0, **{"--start": start})
    if image is not None and episode is not None:
        raise UserError("--image is not allowed with --episode. Give one of them to start from.")
    if image is not None and (start != 0 or given != 1):
        raise UserError("--start and --given choose frames of an --episode. With --image, leave them out.")
    if out.suffix.lower() != ".mp4" or out.is_dir():
        raise UserError(f"--out {out} must name a file that ends in .mp4.")
    if image is not None and compare:
        raise UserError("--compare needs --episode: a picture has no true video.")

    simulator = Simulator.from_pretrained(
        ckpt,
        device=device,
        dtype=dtype_flag(precision),
        steps=steps,
        guidance=guidance,
        vae=vae,
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        dataset=dataset,
    )
    model = simulator.model
    if model.feature_names:
        raise UserError(f"The model needs the first values of {model.feature_names}. Step it with Simulator in Python.")
    footage = ModelFootage(simulator, cache)

    if image is not None:
        beginning = footage.image(read_image(image))
    else:
        if episode is None:
            episode = footage.default_episode()
        beginning = footage.episode(episode, start, given, frames)

    controls, lengths = controls_from_flags(model, beginning.batch, optional_text(pose), optional_path(actions))
    from_episode = _needed_controls(model) - controls.keys()
    is_length_given = bool(lengths) or frames is not None
    if beginning.latents is not None and (compare or from_episode or not is_length_given):
        lengths[f"Episode {episode}"] = beginning.latents
    beginning = _with_controls(model, beginning, controls, from_episode)
    latents = _length(lengths, frames, given)
    beginning = _with_prompt(model, beginning, prompt)

    origin = model.origin
    drawn = DrawnRollouts(simulator)
    pictures = drawn.pictures(beginning, latents, seed)
    if compare:
        assert episode is not None
        pictures = _beside_truth(pictures, footage.truth(episode, latents, start), origin.pictures(given))
    with ProgressMeter("rollout", "frames", origin.pictures(latents)) as meter:
        count = write_video(out, meter.over(pictures), origin.picture_fps)

    if episode is None:
        print(f"Wrote {count} frames from {image} to {out}")
    else:
        print(f"Wrote {count} frames from episode {episode} to {out}")
        _say_if_trained_on(model, episode)
    if simulator.object_model is not None:
        print("This is the world model's video. `play` and `evaluate` show the export's object model.")
    for line in drawn.describe():
        print(line)
    return out


def _needed_controls(model: WorldModel) -> set[str]:
    inputs = model.normalizer.inputs
    needed = set()
    if inputs.has_actions:
        needed.add("action")
    if inputs.cameras:
        needed.add("w2c")
    return needed


def _with_controls(
    model: WorldModel, beginning: RolloutStart, controls: dict[str, torch.Tensor], from_episode: set[str]
) -> RolloutStart:
    """Replace the episode's controls by the given ones, except those that `from_episode` names."""
    kept_keys = ["video", "text", "text_mask"]
    for control in from_episode:
        kept_keys += _KEYS_OF[control]
    batch = dict(controls)
    for key in kept_keys:
        if key in beginning.batch:
            batch[key] = beginning.batch[key]

    missing = from_episode - batch.keys()
    if "action" in missing and model.normalizer.inputs.action_dim:
        raise UserError("This model needs controls. Give --actions.")
    if missing:
        raise UserError("This model needs controls. Give --pose.")
    return beginning.with_batch(batch)


def _length(lengths: dict[str, int], frames: int | None, given: int) -> int:
    """Return the number of latent frames. `lengths` is how long each flag's or the episode's controls last."""
    lengths_of_flags = [length for name, length in lengths.items() if name.startswith("--")]
    if frames is not None:
        latents = frames
    elif lengths_of_flags:
        latents = max(lengths_of_flags)
    elif lengths:
        latents = max(lengths.values())
    else:
        raise UserError("Nothing says how long the video should be. Give --frames.")

    for name, length in lengths.items():
        if length < latents:
            raise UserError(f"{name} has controls for {length} latent frames, not {latents}. Lower --frames.")
    if latents < given:
        raise UserError(f"--given is {given}, and the video has only {latents} latent frames. Raise --frames.")
    if latents == given and frames is None:
        warn("The controls end with the given frames, so nothing is generated.")
    return latents


def _with_prompt(model: WorldModel, beginning: RolloutStart, prompt: str | None) -> RolloutStart:
    if prompt is None:
        if "text" in beginning.batch:
            return beginning
        prompt = default_prompt(model, "--prompt")
        if not prompt:
            return beginning
    elif not model.normalizer.inputs.text_dim:
        raise UserError("This model was trained without text, so --prompt would do nothing. Leave it out.")
    elif prompt.endswith(".txt") and len(prompt) < 256 and Path(prompt).is_file():
        warn(f"--prompt is the text itself, so the prompt is {prompt!r} and not that file's content.")
    return beginning.with_batch(beginning.batch | model.embed([prompt]))


def _beside_truth(pictures: Iterator[np.ndarray], truth: Iterator[np.ndarray], given: int) -> Iterator[np.ndarray]:
    for number, pair in enumerate(paired(pictures, truth)):
        label = "given" if number < given else "generated"
        yield pair_comparison(*pair, label)


def _say_if_trained_on(model: WorldModel, episode: int) -> None:
    origin = model.origin
    if origin.trained_on:
        if episode in origin.trained_on:
            print("The model trained on that episode.")
    elif origin.held_out == [episode]:
        print("The model trained on all but the end of that episode.")
