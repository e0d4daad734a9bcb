"""The argument parsers of all commands except the four that LightningCLI parses.

This file imports nothing heavy, so `--help` and misspelt flags are answered at once. A value that needs a heavy import
to parse, such as a device, stays a string here and is converted by its command.
"""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

EXIT_USER_ERROR = 2
"""The exit status for a user error."""
EXIT_INTERRUPTED = 130
DEFAULT_PORT = 8765
DEFAULT_FPS = 30
DEVICE_HELP = "the device to compute on, such as cpu, cuda:1 or mps (default: cuda if available, or else cpu)"
PRECISIONS = (
    dict.fromkeys(("32", "fp32", "32-true"), "32")
    | dict.fromkeys(("bf16", "bf16-mixed", "bf16-true"), "bf16")
    | dict.fromkeys(("16", "fp16", "16-mixed"), "16")
)
"""Maps each accepted spelling of a precision to its canonical name."""


def fail(message: object, status: int = EXIT_USER_ERROR) -> NoReturn:
    print(f"litloom: error: {message}", file=sys.stderr, flush=True)
    raise SystemExit(status) from None


def expand_home(text: str) -> str:
    """Expand a leading `~` or `~user`, which a shell leaves alone in `--out=~/o`.

    Every path on a command line passes here. A file whose own name starts with `~` is made absolute, so that nothing
    expands it later.
    """
    parts = Path(text).parts
    if not parts or not parts[0].startswith("~"):
        return text
    # `Path.expanduser` raises for a file such as ~a.mp4, and Windows would take that for another user's folder.
    home = Path(os.path.expanduser(parts[0]))  # noqa: PTH111
    names_a_home = parts[0] == "~" or (home.is_absolute() and home.is_dir())
    if text.startswith("~") and names_a_home:
        return str(home.joinpath(*parts[1:]))
    return str(Path(text).absolute())


def path(text: str) -> Path:
    return Path(expand_home(text))


class Parser(argparse.ArgumentParser):
    """A command's argument parser. It reports a bad flag in one line, like any other user error."""

    def __init__(self, command: str, description: str | None, add_help: bool = True) -> None:
        super().__init__(f"litloom {command}", description=description, allow_abbrev=False, add_help=add_help)

    def add_device(self) -> None:
        self.add_argument("--device", help=DEVICE_HELP)

    def error(self, message: str) -> NoReturn:
        fail(f"{message}. See `{self.prog} --help`.")


def cache() -> Parser:
    flags = Parser(
        "cache",
        "Encode a data set's frames, controls and task texts into a cache, which `fit --config world/...` trains on.",
    )
    add = flags.add_argument
    add(
        "--what",
        required=True,
        choices=["latents", "text"],
        help="encode the frames (with their actions and poses), or the task texts",
    )
    add(
        "--dataset-root",
        type=expand_home,
        help="a LeRobot data set, a video, a folder of videos or a manifest (default: the built-in room)",
    )
    add(
        "--out", required=True, type=expand_home, help="the cache folder; a second run adds only what is new or changed"
    )
    add("--batch", type=int, default=16, help="frames or texts encoded at once (default: 16)")
    add("--devices", default="1", help="the number of devices, a list such as 0,2, or auto (default: 1)")
    add = flags.add_argument_group("latents").add_argument
    add(
        "--vae",
        type=expand_home,
        help="a VideoVAE checkpoint, or Wan's VAE as a .pth file, a folder or a Hub name (default: the cache's VAE)",
    )
    add("--views", help="one camera, or up to four, comma-separated, to tile into one frame")
    add("--episodes", help="the episodes to use, such as 0,3,10-19 (default: all)")
    add("--action-key", help="the action columns, comma-separated (default: action or actions, or else all action.*)")
    add(
        "--mode",
        choices=["frames", "clip"],
        default="frames",
        help="encode each frame independently, or each episode as a causal clip (default: frames)",
    )
    add("--height", type=int, default=160, help="the height that frames are resized to (default: 160)")
    add("--width", type=int, default=320, help="the width that frames are resized to (default: 320)")
    add(
        "--precision",
        choices=[name for name, short in PRECISIONS.items() if short != "16"],
        default="32",
        metavar="{32,bf16}",
        help="the precision that the VAE runs in (default: 32)",
    )
    add("--shard", type=int, default=0, help="this job's index, from 0 to --num-shards minus 1 (default: 0)")
    add("--num-shards", type=int, default=1, help="how many jobs share the episodes (default: 1)")
    add_to_latents = add
    add = flags.add_argument_group("text").add_argument
    add(
        "--text-encoder",
        type=expand_home,
        help="umT5's .pth file, or a T5 model's folder or Hub name (default: the cache's encoder)",
    )
    add("--tokenizer", type=expand_home, help="the tokenizer's folder or Hub name (default: the text encoder's own)")
    add("--max-text-tokens", type=int, help="pad or truncate texts to this length (default: truncate nothing)")
    add_to_latents(
        "--cut-to-shortest",
        action="store_true",
        help="drop the last rows of an episode whose video ends early, instead of refusing it",
    )
    add_to_latents(
        "--decoder", choices=["pyav", "decord"], default="pyav", help="the video decoding library (default: pyav)"
    )
    add_to_latents(
        "--rooms", action="store_true", help="without --dataset-root, render each episode in a different built-in room"
    )
    flags.add_device()
    return flags


def verify() -> Parser:
    flags = Parser(
        "verify",
        "Check a cache or a data set without training. List every problem by episode, and exit with status 2 if "
        "there is one.",
    )
    add = flags.add_argument
    add("path", nargs="?", type=path, help="the cache or data set to check")
    add("--cache", type=path, help="the cache to check")
    add(
        "--dataset-root",
        type=path,
        help="the data set to check, or to compare a cache with (default: the cache's source)",
    )
    add("--episodes", help="the episodes to check, such as 0,3,10-19 (default: all expected episodes)")
    add("--views", help="the cameras to decode, comma-separated (default: all that have files)")
    return flags


def _add_precision(add: Callable[..., object]) -> None:
    add(
        "--precision",
        choices=PRECISIONS,
        default="32",
        metavar="{32,bf16,16}",
        help="the precision that the world model runs in (default: 32)",
    )


def rollout() -> Parser:
    flags = Parser("rollout", "Generate a video from a first frame and controls, chunk by chunk.")
    add = flags.add_argument
    add("--ckpt", "--ckpt_path", required=True, type=expand_home, help="a WorldModel checkpoint or export")
    add("--out", required=True, type=path, help="the mp4 to write")
    start = flags.add_mutually_exclusive_group().add_argument
    start("--episode", type=int, help="start from this episode of the cache (default: the first held-out one)")
    start("--image", type=path, help="start from this image file")
    add(
        "--pose",
        type=expand_home,
        help="a camera path: a string such as w-8,right-7, or a file (default: the episode's)",
    )
    add("--actions", type=path, help="a .npy or JSON file with a row for each video frame (default: the episode's)")
    add("--prompt", help="the text prompt (default: the episode's task, or else the empty prompt or the only task)")
    add(
        "--frames",
        type=int,
        help="the length in latent frames, including the conditioning frames (default: the length of the controls)",
    )
    add("--steps", type=int, help="Euler steps per chunk (default: the checkpoint's sampling_steps)")
    add("--guidance", type=float, help="the classifier-free guidance scale; 1 disables it (default: the checkpoint's)")
    add("--seed", type=int, default=0, help="the random seed for the noise (default: 0)")
    add("--compare", action="store_true", help="show the ground-truth video on the right, enlarged and labelled")
    add = flags.add_argument_group("files that have moved since training").add_argument
    add("--cache", type=expand_home, help="the training cache, or another made with the same VAE")
    add("--vae", type=expand_home, help="the VAE that made the cache")
    add("--text-encoder", type=expand_home, help="the text encoder, for --prompt")
    add("--tokenizer", type=expand_home, help="the text encoder's tokenizer")
    flags.add_device()
    add = flags.add_argument_group("where in the episode to start").add_argument
    add("--start", type=int, default=0, help="the video frame to start from (default: 0)")
    add("--given", type=int, default=1, help="the number of latent frames to condition on (default: 1)")
    add = flags.add_argument_group("large models, and models of several data sets").add_argument
    _add_precision(add)
    add("--dataset", help="the name of the data set to roll out")
    return flags


def play() -> Parser:
    flags = Parser("play", "Steer a world model live, in a browser.")
    add = flags.add_argument
    add("--ckpt", "--ckpt_path", required=True, type=path, help="a WorldModel export or checkpoint")
    add("--fps", type=float, help="frames per second; 0 is unlimited (default: the training data's rate)")
    add("--steps", type=int, help="Euler steps per chunk (default: the checkpoint's sampling_steps)")
    add("--guidance", type=float, help="the classifier-free guidance scale; 1 disables it (default: the checkpoint's)")
    _add_precision(add)
    add("--dataset", help="the name of the data set to play, if the model was trained on several")
    flags.add_device()
    add = flags.add_argument_group("the server").add_argument
    add(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; 0.0.0.0 admits other devices, with a token (default: 127.0.0.1)",
    )
    add("--port", type=int, help=f"the port; 0 picks a free one (default: {DEFAULT_PORT} if it is free)")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="an additional host name to accept, such as a proxy's",
    )
    add("--max-tabs", type=int, default=4, help="the maximum number of browser tabs playing at once (default: 4)")
    add = flags.add_argument_group("files that have moved since training").add_argument
    add("--cache", type=expand_home, help="the cache to take start frames from")
    add("--vae", type=expand_home, help="the VAE that made the cache")
    add("--text-encoder", type=expand_home, help="the text encoder, for prompts")
    add("--tokenizer", type=expand_home, help="the text encoder's tokenizer")
    return flags


def record() -> Parser:
    flags = Parser(
        "record",
        "Play a gymnasium environment, and record its frames and actions as a data set for `litloom demo`.",
    )
    add = flags.add_argument
    add("--env", required=True, help="a gymnasium id such as ALE/Pong-v5, or a factory's module:name")
    add("--out", required=True, type=path, help="a new or empty folder for the data set")
    add("--episodes", type=int, default=100, help="the number of episodes to record (default: 100)")
    add("--frames", type=int, default=500, help="the maximum number of frames per episode (default: 500)")
    add("--hold", type=float, default=0.6, help="mean seconds to hold each random action (default: 0.6)")
    add(
        "--ckpt",
        "--ckpt_path",
        type=expand_home,
        help="a PPO checkpoint or export to choose the actions (default: random actions)",
    )
    add("--explore", type=float, help="with --ckpt, the fraction of time spent on random actions (default: 0.2)")
    add("--seed", type=int, default=0, help="the random seed (default: 0)")
    add("--size", type=int, default=160, help="the maximum length of a frame's longer side (default: 160)")
    add("--fps", type=float, help=f"steps per second (default: the environment's own rate, or {DEFAULT_FPS})")
    add("--action-names", help="the actions' names, such as left,right; `litloom play` binds keys by name")
    add("--env-kwargs", default="{}", help="the environment's arguments, as JSON")
    flags.add_device()
    add("--view", help="what to record: a key of the observation, observation, or render (default: the colour picture)")
    return flags


def generate() -> Parser:
    flags = Parser("generate", "Continue a prompt with a memory language model, optionally after reading documents.")
    add = flags.add_argument
    add(
        "--ckpt",
        "--ckpt_path",
        required=True,
        type=expand_home,
        help="a memory_lm checkpoint or export, or a Hugging Face model's name or folder, which needs no training",
    )
    add("--prompt", help="the text to continue; only the continuation is printed")
    add("--remember", nargs="+", action="extend", type=path, default=[], metavar="FILE", help="documents to read first")
    add(
        "--memory",
        type=path,
        help="a saved memory to start from, or this model's checkpoint for its training memory (default: empty)",
    )
    add("--save-memory", type=path, help="write the memory to this file, after reading")
    add("--slots", type=int, help="the most tokens the memory may hold; more are refused (default: the model's limit)")
    add("--mixture", type=float, help="a fixed interpolation weight for the memory's prediction (default: the model's)")
    add("--max-new-tokens", type=int, default=40, help="the maximum number of tokens to generate (default: 40)")
    add("--temperature", type=float, default=0.0, help="the sampling temperature; 0 is greedy (default: 0)")
    add("--top-k", type=int, help="sample only from this many of the most likely tokens (default: all)")
    add("--seed", type=int, default=0, help="the random seed for sampling (default: 0)")
    flags.add_device()
    add("--sources", action="store_true", help="also print the retrieved passages that support the continuation")
    return flags


def export() -> Parser:
    flags = Parser(
        "export",
        "Write a checkpoint's weights as safetensors with a JSON config, for `from_pretrained` and any --ckpt flag.",
    )
    flags.add_argument(
        "--ckpt",
        "--ckpt_path",
        required=True,
        type=expand_home,
        help="the checkpoint; its EMA weights are used if it has any, and LoRA is merged",
    )
    flags.add_argument("--out", required=True, type=path, help="a new or empty folder")
    add = flags.add_argument_group("files that have moved since a world model was trained").add_argument
    add("--cache", type=expand_home, help="the cache to take start frames and task embeddings from")
    add("--vae", type=expand_home, help="the VAE that made the cache")
    flags.add_device()
    flags.add_argument(
        "--footage",
        action="store_true",
        help="add the first frames, the actions and the videos of up to 8 of your episodes, for a world model to start "
        "from (default: none, since an export is what people hand on)",
    )
    return flags


def demo() -> Parser:
    flags = Parser(
        "demo",
        "Run the whole pipeline, from videos to an interactive world model: train a VAE, cache latents, "
        "train the world model, and export it.",
    )
    add = flags.add_argument
    add(
        "--out",
        type=path,
        default=Path("runs/demo"),
        help="the folder for the exported model, the videos and each stage's files (default: runs/demo)",
    )
    add(
        "--preset",
        choices=["tiny", "demo"],
        default="demo",
        help="demo learns in minutes; tiny is a smoke test that takes seconds (default: demo)",
    )
    add(
        "--dataset-root", type=path, help="a LeRobot data set, a video or a folder of videos (default: a built-in room)"
    )
    add(
        "--views",
        help="up to four cameras, comma-separated, to tile into one frame (default: head and wrists, or the first)",
    )
    add("--episodes", help="the episodes to use, such as 0,3,10-19 (default: all)")
    add("--action-key", help="the action columns, comma-separated (default: action or actions, or else all action.*)")
    add(
        "--rooms",
        action="store_true",
        help="use a different built-in room for each episode, and train a model that remembers what it has seen",
    )
    flags.add_device()
    return flags


PARSERS = {parser.__name__: parser for parser in (cache, verify, rollout, play, record, generate, export, demo)}
