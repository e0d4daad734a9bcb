"""The commands that cache a data set again as causal clips, for weights that need those."""

from collections.abc import Mapping
from pathlib import Path

from ...core.quoting import command_line
from ..data.origin import DataMetadata


def clip_mode_message(weights: str | Path, data: DataMetadata) -> str:
    """Say why these weights cannot train on data in `frames` mode, and how to make the caches that they can."""
    if data.datasets:
        origins = [data.of_dataset(name) for name in data.datasets]
    else:
        origins = [data]
    commands = ""
    for origin in origins:
        commands += "".join(f"\n  {command}" for command in _cache_commands(origin))
    if any((origin.frame_stride or 1) > 1 for origin in origins):
        stride = " and no --data.frame_stride"
    else:
        stride = ""
    return (
        f"{weights} learnt from causal latents of 4 frames, and the data has mode frames. Cache it as clips:"
        f"{commands}\n"
        f"Then train with that --out as --data.path{stride}. To retrain the weights on single frames instead, give "
        "--model.latent_mode frames."
    )


def _cache_commands(origin: DataMetadata) -> list[str]:
    """Return the commands that repeat this cache in `clip` mode. Capitals stand for what it does not record."""
    root = origin.dataset_root
    if root is None and origin.views is None:
        root = "DATA_SET"
    shared = {"--dataset-root": root, "--out": f"{origin.cache or 'cache'}_clip"}
    latents = {
        "--mode": "clip",
        "--vae": (origin.vae or {}).get("name", "VAE"),
        "--episodes": _ranges([*(origin.trained_on or ()), *(origin.held_out or ())]),
        "--views": ",".join(origin.views or ()),
        "--layout": origin.layout,
        "--height": origin.height,
        "--width": origin.width,
        "--action-key": ",".join(origin.action_keys or ()),
    }
    rooms = ["--rooms"] if origin.built_in == "rooms" else []
    commands = [["--what", "latents", *_flags(shared | latents), *rooms]]
    if origin.text is not None:
        text = {
            "--text-encoder": origin.text.get("text_encoder", {}).get("name", "TEXT_ENCODER"),
            "--tokenizer": origin.text.get("tokenizer", {}).get("name"),
        }
        commands.append(["--what", "text", *_flags(shared | text)])
    return [command_line("litloom", "cache", *words) for words in commands]


def _ranges(episodes: list[int]) -> str:
    """Write episodes as `--episodes` takes them."""
    present = set(episodes)
    firsts = sorted(episode for episode in present if episode - 1 not in present)
    lasts = sorted(episode for episode in present if episode + 1 not in present)
    return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))


def _flags(values: Mapping[str, object]) -> list[str]:
    words = []
    for flag, value in values.items():
        if value:
            words += [flag, str(value)]
    return words
