"""The manual builds, and its examples run."""

import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import torch

from litloom import callbacks, datamodules, lit_models
from litloom.cli import parser_of
from litloom.datamodules.detector.synthetic import synthetic_records
from litloom.lit_models.detector import Taxonomy
from support.data import CAMERA, lerobot
from support.memory import save_backbone
from support.posed_scenes import PointScene
from support.running import finish, in_processes, litloom, printing_main, start, wait_until
from support.table import table_set
from support.wan import original_vae_keys, save_original_repository, save_text_encoder, wan_vae

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL_WAN = "--data.batch_size", 1, "--data.num_workers", 0, "--model.sampling_steps", 1, "--model.perceptual", "none"
T5 = "google-t5/t5-small"
INSTALLING = "make setup", "source .venv/bin/activate"
"""These lines are skipped, since the tests run in the environment that they make."""


def blocks(page, languages):
    """The language and the text of each block in one of these languages, with continued lines joined."""
    text = page.read_text().replace(" \\\n", " ")
    pattern = "|".join(languages)
    return re.findall(rf"```({pattern})\n(.*?)```", text, re.DOTALL)


def pages_with(languages, slow):
    cases = []
    for page in PAGES:
        if blocks(page, languages):
            marks = [pytest.mark.slow] if page.stem in slow else []
            cases.append(pytest.param(page, id=page.name, marks=marks))
    return cases


def make_inputs(text):
    """What a page's commands name, small, and with stand-ins for what would be downloaded."""
    lerobot("ROBOT")
    for name in ("BOOK", "OTHER_BOOK", "NOTES", "book.txt"):
        Path(name).write_text("The key is in the blue teapot. " * 4)
    records = [json.dumps(record) for _, record in synthetic_records(40, Taxonomy())]
    for name, some in (("TURNS", records[:80]), ("OTHER_TURNS", records[80:])):
        Path(name).write_text("\n".join(some))
    if "mine.py:small" in text:
        Path("mine.py").write_text("small = lambda _: [0, 0, 0]\nlarge = lambda _: [1, 1, 1]\n")
    if "SCENES" in text:
        for seed, name in enumerate(("garden", "hall", "kitchen")):
            PointScene(seed).photographs(f"SCENES/{name}/images")
            PointScene(seed).transforms(f"SCENES/{name}/transforms.json")
    if "LABELLED" in text:
        table_set(Path("LABELLED"), 12)
    if "distilbert/distilgpt2" in text:
        save_backbone("distilbert/distilgpt2")
    if "--text-encoder google" in text:
        save_text_encoder(T5)
    if "--vae Wan2.2_VAE.pth" in text:
        torch.save(original_vae_keys(wan_vae()), "Wan2.2_VAE.pth")
    if "--vae Wan-AI" in text:
        save_original_repository("Wan-AI/Wan2.2-TI2V-5B")


def tiny_words(line):
    """The words after `litloom` in a line of the manual, changed so that the command takes seconds."""
    line = re.sub("(?<!distilbert)(?<!runs)/(demo|distilgpt2|minilm)", "/tiny", line)
    line = line.replace("CAMERAS", CAMERA)
    _, command, *flags = shlex.split(line, comments=True)
    if command == "demo":
        flags += ["--preset", "tiny"]
    if command == "fit" and "--config" in flags and "help" not in line:
        flags += ["--trainer.max_steps", 2]
    if command == "evaluate":
        flags += ["--steps", 4]
    if command == "rollout" and Path(T5).exists():
        # The stand-in for the Hub's encoder is a folder, and an export records no folder.
        flags += ["--text-encoder", T5]
    if command == "record" and "Vizdoom" in line:
        flags += ["--episodes", 6, "--frames", 40]
    if "world/full" in flags:
        flags += SMALL_WAN
    if "distill/full" in flags:
        flags += [*SMALL_WAN, "--model.consistency_steps", 1]
    if "--trainer.devices" in flags:
        flags += ["--trainer.devices", 2]
    return [command, *flags]


def serve_and_stop(words):
    """Start `play`, fetch its page, and press Ctrl-C."""
    output = Path("stdout.txt")
    output.write_text("")
    (server,) = start(1, *words, "--port", 0, target=printing_main)
    try:
        assert wait_until(lambda: "Ctrl-C stops" in output.read_text(), server.is_alive)
        address = re.search(r"Play at (http://127\.0\.0\.1:\d+/)", output.read_text()).group(1)
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(address, timeout=30) as response:
            assert b"<title>" in response.read()
        os.kill(server.pid, signal.SIGINT)
        assert finish([server]) == [0]
    finally:
        server.kill()


def run_command(line):
    words = tiny_words(line)
    if words[0] == "play":
        serve_and_stop(words)
    elif "--trainer.devices" in words:
        assert in_processes(2, *words) == [0, 0], line
    else:
        assert litloom(*words) == 0, line


def parse_command(line):
    _, command, *flags = shlex.split(line, comments=True)
    parser_of(command).parse_args(flags)


def run_console_block(block):
    """Run the lines that follow a prompt. The others are their output."""
    lacks_vizdoom = "Vizdoom" in block and importlib.util.find_spec("vizdoom") is None
    for line in re.findall(r"^\$ (.*)", block, re.MULTILINE):
        if line in INSTALLING:
            continue
        if line.startswith("cd "):
            # A copy, so that nothing is written into the repository.
            folder = line.removeprefix("cd ")
            os.chdir(shutil.copytree(ROOT / folder, folder))
        elif not line.startswith("litloom "):
            pytest.fail(f"no rule says how to run or skip `{line}`")
        elif lacks_vizdoom:
            parse_command(line)
        else:
            run_command(line)


@pytest.mark.parametrize(
    "page",
    pages_with(
        ["sh", "python"],
        slow=[
            "caches",
            "distillation",
            "many_gpus",
            "objects",
            "pictures",
            "policies",
            "reward",
            "scenes",
            "tutorial",
            "simulator",
            "state",
            "wan",
        ],
    ),
)
def test_a_pages_examples_run_at_the_tiny_size(page):
    make_inputs(page.read_text())
    for language, block in blocks(page, ["sh", "python"]):
        if language == "python":
            exec(block, {})
        for line in block.splitlines():
            if line.startswith("litloom"):
                run_command(line)


@pytest.mark.parametrize("page", pages_with(["console"], slow=["README", "rooms", "tutorial"]))
def test_a_pages_console_blocks_run_at_the_tiny_size(page, request):
    texts = [block for _, block in blocks(page, ["console"])]
    text = "".join(texts)
    make_inputs(text)
    if "--ckpt runs/demo/" in text and "--out runs/demo" not in text:
        shutil.copytree(request.getfixturevalue("demo"), "runs/demo")
    for block in texts:
        run_console_block(block)


def test_the_manual_builds_with_every_public_name_and_no_broken_link(tmp_path):
    build = sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path
    done = subprocess.run(build, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "PointsDataModule</span>" in (tmp_path / "new_pipeline/index.html").read_text()
    page = (tmp_path / "api/index.html").read_text()
    released = json.loads((ROOT / "tests/released/public_names.json").read_text())
    methods = [name for name in released if "." in name]
    names = [*lit_models.__all__, *datamodules.__all__, *callbacks.__all__, *methods]
    assert set(re.findall(r'<h[34] id="(?:lit_models|datamodules|callbacks)\.([\w.]+)"', page)) == set(names)


def test_every_promise_names_a_test_that_exists():
    tests = "".join(f"{path.name}\n{path.read_text()}" for path in ROOT.glob("tests/promises/*.py"))
    named = re.findall(r"`(test_[\w.]+)`", (ROOT / "docs/promises.md").read_text())
    assert [name for name in named if f"def {name}(" not in tests and f"{name}\n" not in tests] == []
