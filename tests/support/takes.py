"""A robot's data set whose episodes are named takes, so that it can be written again with some added or deleted."""

import shlex
import shutil
from pathlib import Path

from support.data import actions, lerobot, marked_frame
from support.running import litloom

CACHE = "cache", "--what", "latents", "--dataset-root", "set", "--out", "cache", "--height", 8, "--width", 12


def record_takes(takes, version="v2.1", root="set"):
    """Write the takes as episodes 0, 1, 2 and so on. A take's actions begin with its name."""
    shutil.rmtree(root, ignore_errors=True)
    takes = list(takes)
    return lerobot(
        root,
        version,
        [6] * len(takes),
        picture=lambda episode, frame, camera: marked_frame(takes[episode], frame),
        acts=lambda episode, length: actions(takes[episode], length),
    )


def cache_takes(takes, version="v2.1", vae="pooling"):
    record_takes(takes, version)
    assert litloom(*CACHE, "--vae", vae) == 0


def takes_in(loader):
    return {int(action) for batch in loader for action in batch["action"][:, -1, 0]}


def follow_advice(message):
    """Run the commands that a refusal names."""
    commands = [shlex.split(line) for line in message.splitlines() if line.strip().startswith("litloom ")]
    assert commands
    for _, *words in commands:
        assert litloom(*words) == 0


def cached_files():
    return {path.name: path.stat().st_ino for path in Path("cache/latents").glob("*.npy")}
