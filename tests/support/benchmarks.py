"""Running a benchmark script at its tiny size, on stand-ins for the public samples and the Hub's models."""

import contextlib
import functools
import json
import os
import random
import runpy
import signal
import sys
from pathlib import Path

import torch

from support.data import edit_info, encode_video, lerobot
from support.hand import hand_frame, hand_robot
from support.memory import save_backbone
from support.running import start

FOLDER = Path(__file__).parents[2] / "benchmarks"
SECONDS = 400
WORDS = ["the", "a", "king", "ship", "night", "ice", "letter", "saw", "wrote", "left", "cold", "and", "of", "my"]


def write_texts(samples):
    rng = random.Random(0)
    (samples / "text").mkdir()
    for name in ("shakespeare", "frankenstein"):
        paragraphs = [" ".join(rng.choices(WORDS, k=20)) for _ in range(30)]
        (samples / f"text/{name}.txt").write_text("\n\n".join(paragraphs))


def write_dialogue(samples):
    rng = random.Random(0)
    records = []
    for _ in range(60):
        context = " ".join(rng.choices(WORDS, k=6))
        response = " ".join(rng.choices(WORDS, k=6))
        label = rng.choice(["Safe", "Unsafe"])
        records.append({"context": context, "response": response, "category": "Offending User", "label": label})
    (samples / "dialogue").mkdir()
    (samples / "dialogue/train.json").write_text(json.dumps(records))


def write_three_cameras(root):
    """All episodes are in one chunk, and the codec reorders no frames, so that a video can be cut after any packet."""
    cameras = "video.base_view", "video.ego_view", "video.base_view_2"
    lerobot(root, lengths=(2, 2, 20), cameras=cameras, codec="mpeg4")
    for path in list(root.glob("*/chunk-001/**/episode_*")):
        path.rename(str(path).replace("chunk-001", "chunk-000"))
    edit_info(root, chunks_size=1000)


def write_stand_ins(folder):
    """A model's name is also a path from this folder, and a folder is preferred to the Hub."""
    samples = folder / "samples"
    samples.mkdir()
    write_texts(samples)
    write_dialogue(samples)
    for episode, name in enumerate(["intel_bottle-detection.mp4", "intel_book.mkv", "intel_walk.mkv"]):
        encode_video(samples / "video" / name, [hand_frame(episode, frame) for frame in range(60)])
    hand_robot(samples / "lerobot/g1_v21_bottle", lengths=(60,) * 4)
    hand_robot(samples / "lerobot/cr5_v21_wrist", lengths=(30,) * 4)
    write_three_cameras(samples / "lerobot/internvla_v21_av1_3cam")
    for name in ("distilbert/distilgpt2", "openai-community/gpt2"):
        save_backbone(folder / name)


def _run_script(args):
    name, folder, output = args
    os.setsid()  # So that the processes which it starts can be ended with it.
    os.chdir(folder)
    os.environ.update(LITLOOM_TINY_BENCHMARKS="1", LITLOOM_SAMPLES=str(folder / "samples"), HF_HUB_OFFLINE="1")
    # Tracing is what a change can break. Generating the kernels would take minutes.
    torch.compile = functools.partial(torch.compile, backend="eager")
    sys.argv = [str(FOLDER / f"{name}.py")]
    with output.open("w") as file, contextlib.redirect_stdout(file):
        runpy.run_path(sys.argv[0], run_name="__main__")


def run_benchmark(name, stand_ins):
    """Run the script in a process of its own, and return its last line of JSON."""
    output = Path("output.txt").absolute()
    (process,) = start(1, name, stand_ins, output, target=_run_script)
    try:
        process.join(SECONDS)
        assert process.exitcode is not None, "the benchmark hung"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.exitcode == 0
    return json.loads(output.read_text().splitlines()[-1])
