"""The manual's examples run, and the source keeps its layers."""

import ast
import json
import re
import shlex
from pathlib import Path

import pytest

from litloom.datamodules.synthetic_dialogues import synthetic_records
from litloom.lit_models.detector import Taxonomy
from support.data import lerobot
from support.running import litloom

ROOT = Path(__file__).parents[1]
PAGES = ("training", "video_vae", "world_model", "memory_lm", "ppo", "intervention")
LAYERS = ["lit_models", "datamodules", "callbacks", "commands"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_a_pages_examples_run_at_the_tiny_size(page):
    lerobot("ROBOT")
    for name in ("BOOK", "NOTES"):
        Path(name).write_text("The key is in the blue teapot. " * 4)
    records = [json.dumps(record) for _, record in synthetic_records(40, Taxonomy())]
    for name, some in (("TURNS", records[:80]), ("OTHER_TURNS", records[80:])):
        Path(name).write_text("\n".join(some))
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if language == "python":
            exec(block, {})
        for line in block.splitlines():
            if line.startswith("litloom") and "--trainer.devices" not in line:  # More devices relaunch the program.
                words = shlex.split(re.sub("/(demo|distilgpt2|minilm)", "/tiny", line), comments=True)[1:]
                assert (
                    litloom(*words, *["--trainer.max_steps", 2] * (words[0] == "fit" and "--config" in words)) == 0
                ), line


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    above = set(LAYERS[LAYERS.index(layer) + 1 :])
    for path in (ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert (node.module or "").split(".")[0] not in above | {"litloom"}, f"{path}:{node.lineno}"
