"""The flags of every command but the four that LightningCLI parses.

This file imports nothing heavy, so `--help` and a misspelt flag get their answer at once. A value that needs more to
be understood, such as a device, stays text here and is converted by its command.
"""

import argparse
import sys
from pathlib import Path
from typing import NoReturn

MISTAKE = 2
"""The exit status after a user's mistake."""
DEFAULT_PORT, DEFAULT_FPS = 8765, 30
PRECISIONS = (
    dict.fromkeys(("32", "fp32", "32-true"), "32")
    | dict.fromkeys(("bf16", "bf16-mixed", "bf16-true"), "bf16")
    | dict.fromkeys(("16", "fp16", "16-mixed"), "16")
)
"""Each spelling of a precision, and its shortest one."""


def fail(message: object, status: int = MISTAKE) -> NoReturn:
    print(f"litloom: error: {message}", file=sys.stderr, flush=True)
    raise SystemExit(status) from None


class Parser(argparse.ArgumentParser):
    """A command's flags. A bad one gets one line, like any other mistake."""

    def __init__(self, command: str, description: str | None, add_help: bool = True) -> None:
        super().__init__(f"litloom {command}", description=description, allow_abbrev=False, add_help=add_help)

    def add_device(self) -> None:
        self.add_argument("--device", help="such as cpu or cuda:1 (default: cuda if there is one)")

    def error(self, message: str) -> NoReturn:
        fail(f"{message}. See `{self.prog} --help`.")


def cache() -> Parser:
    flags = Parser(
        "cache",
        "Encode a data set's frames, controls and task texts into a cache, which `fit --config world/...` trains on.",
    )
    add = flags.add_argument
    add("--what", required=True, choices=["latents", "text"], help="latents with their controls, or the task texts")
    add("--dataset-root", help="a LeRobot data set, a video, a folder of videos or a manifest (default: the room)")
    add("--out", required=True, help="the cache folder; a second run adds only what is new or changed")
    add("--batch", type=int, default=16, help="frames or texts encoded at once (default: 16)")
    add("--devices", default="1", help="how many devices share the work, a list such as 0,2, or auto (default: 1)")
    add = flags.add_argument_group("latents").add_argument
    add("--vae", help="a VideoVAE checkpoint; or Wan's as a .pth, a folder or a Hub name (default: the cache's)")
    add("--views", help="one camera, or a comma list of up to four for a composite")
    add("--episodes", help="a comma list, with ranges such as 10-19 (default: all)")
    add("--action-key", help="the action's column, or a comma list (default: action, or all action.*)")
    add("--mode", choices=["frames", "clip"], default="frames", help="each frame alone (default), or causally")
    add("--height", type=int, default=160, help="of the encoded picture (default: 160)")
    add("--width", type=int, default=320, help="of the encoded picture (default: 320)")
    add(
        "--precision",
        choices=[name for name, short in PRECISIONS.items() if short != "16"],
        default="32",
        metavar="{32,bf16}",
        help="the VAE's (default: 32)",
    )
    add("--shard", type=int, default=0, help="take every --num-shards-th episode, from this one (default: 0)")
    add("--num-shards", type=int, default=1, help="how many jobs share the episodes (default: 1)")
    add_to_latents = add
    add = flags.add_argument_group("text").add_argument
    add("--text-encoder", help="umT5's .pth, or a T5 model's folder or Hub name (default: the cache's)")
    add("--tokenizer", help="a folder or a Hub name (default: the encoder's own)")
    add("--max-text-tokens", type=int, default=64, help="texts are padded or cut to this length (default: 64)")
    add_to_latents(
        "--cut-to-shortest", action="store_true", help="cut an episode to its shortest camera, instead of refusing it"
    )
    add_to_latents(
        "--decoder", choices=["pyav", "decord"], default="pyav", help="what reads the videos (default: pyav)"
    )
    add_to_latents("--rooms", action="store_true", help="without --dataset-root, a new built-in room for each path")
    return flags


def verify() -> Parser:
    flags = Parser(
        "verify",
        "Check a cache or a data set without training. It lists every fault by episode, and exits with 2 if "
        "there is one.",
    )
    add = flags.add_argument
    add("path", nargs="?", type=Path, help="a cache or a data set")
    add("--cache", type=Path, help="a cache")
    add("--dataset-root", type=Path, help="a data set; with a cache, the one to compare it to (default: its own)")
    add("--episodes", help="a comma list (default: all that should be there)")
    add("--views", help="a data set's cameras to decode (default: all that have files)")
    return flags


def rollout() -> Parser:
    flags = Parser("rollout", "Generate a video from a first frame and controls, chunk by chunk.")
    add = flags.add_argument
    add("--ckpt", "--ckpt_path", required=True, help="a WorldModel checkpoint or export")
    add("--out", required=True, type=Path, help="the mp4 to write")
    start = flags.add_mutually_exclusive_group().add_argument
    start("--episode", type=int, help="start from this episode of the cache (default: the first held-out one)")
    start("--image", type=Path, help="start from this picture")
    add("--pose", help="a camera path: a string such as w-8,right-7, or a file (default: the episode's)")
    add("--actions", type=Path, help="a .npy or JSON file with a row for each video frame (default: the episode's)")
    add("--prompt", help="the text (default: the episode's, or else the empty prompt)")
    add("--frames", type=int, help="how many latent frames, the given ones included (default: as the controls last)")
    add("--steps", type=int, help="Euler steps for each chunk (default: the checkpoint's sampling_steps)")
    add("--guidance", type=float, help="the scale of guidance; 1 is none (default: the checkpoint's)")
    add("--seed", type=int, default=0, help="decides the noise (default: 0)")
    add("--compare", action="store_true", help="put the episode's true video to the right, enlarged and labelled")
    add = flags.add_argument_group("what has moved since training").add_argument
    add("--cache", help="the cache, or another of the same VAE")
    add("--vae", help="the cache's VAE")
    add("--text-encoder", help="the text encoder, for --prompt")
    add("--tokenizer", help="its tokenizer")
    flags.add_device()
    add = flags.add_argument_group("where in the episode to start").add_argument
    add("--start", type=int, default=0, help="the first given frame, as the data set numbers it (default: 0)")
    add("--given", type=int, default=1, help="how many latent frames are given, from that one on (default: 1)")
    add = flags.add_argument_group("large models, and models of several data sets").add_argument
    add("--precision", choices=PRECISIONS, default="32", metavar="{32,bf16,16}", help="the network's (default: 32)")
    add("--dataset", help="the name of the data set to roll out")
    return flags


def play() -> Parser:
    flags = Parser("play", "Steer a world model live, in a browser.")
    add = flags.add_argument
    add("--ckpt", "--ckpt_path", required=True, type=Path, help="a WorldModel export or checkpoint")
    add("--fps", type=float, help="pictures a second; 0 is as fast as the model goes (default: the data's rate)")
    add("--steps", type=int, help="Euler steps for each chunk (default: the checkpoint's sampling_steps)")
    add("--guidance", type=float, help="the scale of guidance; 1 is none (default: the checkpoint's)")
    add("--precision", choices=PRECISIONS, default="32", metavar="{32,bf16,16}", help="the network's (default: 32)")
    add("--dataset", help="which robot, for a model of several data sets")
    flags.add_device()
    add = flags.add_argument_group("the server").add_argument
    add("--host", default="127.0.0.1", help="0.0.0.0 lets other devices in, with a token (default: 127.0.0.1)")
    add("--port", type=int, help=f"0 takes any free one (default: {DEFAULT_PORT} if that is free)")
    add("--allow-host", action="append", default=[], metavar="NAME", help="another name that it is reached by")
    add("--max-tabs", type=int, default=4, help="how many tabs may each have a world (default: 4)")
    add = flags.add_argument_group("what has moved since training").add_argument
    add("--cache", help="the cache to take starting pictures from")
    add("--vae", help="the cache's VAE")
    add("--text-encoder", help="the text encoder, for prompts")
    add("--tokenizer", help="its tokenizer")
    return flags


def record() -> Parser:
    flags = Parser(
        "record",
        "Play a gymnasium environment, and write its pictures and actions as a data set that `litloom demo` takes.",
    )
    add = flags.add_argument
    add("--env", required=True, help="a gymnasium id such as VizdoomMyWayHome-v1, or a factory's module:name")
    add("--out", required=True, type=Path, help="a new folder")
    add("--episodes", type=int, default=100, help="(default: 100)")
    add("--frames", type=int, default=500, help="the most in an episode (default: 500)")
    add("--hold", type=float, default=0.6, help="the mean seconds that a random action is held (default: 0.6)")
    add("--ckpt", "--ckpt_path", help="a PPO checkpoint or export that plays, in place of random actions")
    add("--explore", type=float, help="with --ckpt, the share of the time given to random actions (default: 0.2)")
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--size", type=int, default=160, help="larger pictures are shrunk to this longer side (default: 160)")
    add("--fps", type=float, help=f"steps a second (default: the environment's render_fps, or {DEFAULT_FPS})")
    add("--action-names", help="a comma list, such as left,right; the player chooses its keys by them")
    add("--env-kwargs", default="{}", help="the environment's arguments, as JSON")
    return flags


def generate() -> Parser:
    flags = Parser("generate", "Continue a prompt with a memory language model, after it has read any documents.")
    add = flags.add_argument
    add(
        "--ckpt",
        "--ckpt_path",
        required=True,
        help="a memory_lm checkpoint or export, or a Hugging Face model's name or folder, which needs no training",
    )
    add("--prompt", help="the text to continue; what follows it is printed")
    add("--remember", nargs="+", action="extend", type=Path, default=[], metavar="FILE", help="documents to read first")
    add(
        "--memory", type=Path, help="start from a saved memory, or from the checkpoint's training bank (default: empty)"
    )
    add("--save-memory", type=Path, help="write the memory to this file, after reading")
    add("--slots", type=int, help="the most tokens that the memory holds (default: the model's)")
    add("--mixture", type=float, help="a fixed share of each token for the memory, in place of the learned one")
    add("--max-new-tokens", type=int, default=40, help="(40)")
    add("--temperature", type=float, default=0.0, help="0 takes the likeliest token (0)")
    add("--top-k", type=int, help="sample among this many tokens only")
    add("--seed", type=int, default=0, help="(0)")
    flags.add_device()
    add("--sources", action="store_true", help="also print the remembered passages that voted for the continuation")
    return flags


def export() -> Parser:
    flags = Parser(
        "export",
        "Write a checkpoint's weights as safetensors with a JSON config, for `from_pretrained` and any --ckpt flag.",
    )
    flags.add_argument(
        "--ckpt", "--ckpt_path", required=True, help="the checkpoint; averaged weights are taken, and LoRA is merged"
    )
    flags.add_argument("--out", required=True, type=Path, help="a new or empty folder")
    add = flags.add_argument_group("what has moved since a world model's training").add_argument
    add("--cache", help="the cache, for the starting pictures and the tasks' embeddings")
    add("--vae", help="the cache's VAE")
    return flags


def demo() -> Parser:
    flags = Parser(
        "demo",
        "Run the whole chain, from videos to a world model that can be stepped: a VAE, a cache, training, "
        "and an export.",
    )
    add = flags.add_argument
    add(
        "--out", type=Path, default=Path("runs/demo"), help="gets model/, the videos and each stage's files (runs/demo)"
    )
    add(
        "--preset",
        choices=["tiny", "demo"],
        default="demo",
        help="demo (default) learns in minutes; tiny takes seconds",
    )
    add(
        "--dataset-root", type=Path, help="a LeRobot data set, a video or a folder of videos (default: a built-in room)"
    )
    add("--views", help="one camera, or a comma list of up to four that share the picture (default: the first)")
    add("--episodes", help="a comma list, with ranges such as 10-19 (default: all)")
    add("--action-key", help="the action's column, or a comma list (default: action, or all action.*)")
    add("--rooms", action="store_true", help="a new built-in room for each path, and a model that remembers it")
    return flags


PARSERS = {parser.__name__: parser for parser in (cache, verify, rollout, play, record, generate, export, demo)}
