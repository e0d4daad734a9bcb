"""The manual builds and its examples run, and the source keeps its layers."""

import ast
import json
import re
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule

from litloom import callbacks, datamodules, lit_models
from litloom.cli import COMMANDS, TRAINING_COMMANDS
from litloom.configs import presets
from litloom.datamodules.detector.synthetic import synthetic_records
from litloom.lit_models.detector import Taxonomy
from support.data import CAMERA, lerobot
from support.memory import save_backbone
from support.running import in_processes, litloom
from support.wan import original_vae_keys, save_original_repository, save_text_encoder, wan_vae

ROOT = Path(__file__).parents[1]
PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if re.search("```(sh|python)", path.read_text())
]
SLOW_PAGES = "caches", "many_gpus", "tutorial", "simulator", "wan"
SMALL_WAN = "--data.batch_size", 1, "--data.num_workers", 0, "--model.sampling_steps", 1, "--model.perceptual", "none"
T5 = "google-t5/t5-small"
LAYERS = ["lit_models", "datamodules", "callbacks", "commands"]


def make_inputs(text):
    """What a page's commands name, small, and with stand-ins for what would be downloaded."""
    lerobot("ROBOT")
    for name in ("BOOK", "OTHER_BOOK", "NOTES"):
        Path(name).write_text("The key is in the blue teapot. " * 4)
    records = [json.dumps(record) for _, record in synthetic_records(40, Taxonomy())]
    for name, some in (("TURNS", records[:80]), ("OTHER_TURNS", records[80:])):
        Path(name).write_text("\n".join(some))
    if "distilbert/distilgpt2" in text:
        save_backbone("distilbert/distilgpt2")
    if "--text-encoder google" in text:
        save_text_encoder(T5)
    if "--vae Wan2.2_VAE.pth" in text:
        torch.save(original_vae_keys(wan_vae()), "Wan2.2_VAE.pth")
    if "--vae Wan-AI" in text:
        save_original_repository("Wan-AI/Wan2.2-TI2V-5B")


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem in SLOW_PAGES)) for page in PAGES],
)
def test_a_pages_examples_run_at_the_tiny_size(page):
    make_inputs(page.read_text())
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(block, {})
        for line in (line for line in block.splitlines() if line.startswith("litloom")):
            words = shlex.split(
                re.sub("(?<!distilbert)(?<!runs)/(demo|distilgpt2|minilm)", "/tiny", line).replace("CAMERAS", CAMERA),
                comments=True,
            )[1:]
            words += ["--preset", "tiny"] * (words[0] == "demo")
            words += ["--trainer.max_steps", 2] * (words[0] == "fit" and "--config" in words and "help" not in line)
            # The stand-in for the Hub's encoder is a folder, and an export records no folder.
            words += ["--text-encoder", T5] * (words[0] == "rollout" and Path(T5).exists())
            words += SMALL_WAN * ("world/full" in words)
            words += ["--trainer.devices", 2] * ("--trainer.devices" in words)
            assert in_processes(2, *words) == [0, 0] if "--trainer.devices" in words else litloom(*words) == 0, line


def test_the_manual_builds_with_every_public_name_and_no_broken_link(tmp_path):
    build = sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path
    done = subprocess.run(build, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "PointsDataModule</span>" in (tmp_path / "new_pipeline/index.html").read_text()
    page = (tmp_path / "api/index.html").read_text()
    names = [name for package in (lit_models, datamodules, callbacks) for name in package.__all__]
    names += [name for name in json.loads((ROOT / "tests/released/public_names.json").read_text()) if "." in name]
    assert set(re.findall(r'<h[34] id="(?:lit_models|datamodules|callbacks)\.([\w.]+)"', page)) == set(names)


def test_every_promise_names_a_test_that_exists():
    tests = "".join(f"{path.name}\n{path.read_text()}" for path in ROOT.glob("tests/promises/*.py"))
    named = re.findall(r"`(test_[\w.]+)`", (ROOT / "docs/promises.md").read_text())
    assert [name for name in named if f"def {name}(" not in tests and f"{name}\n" not in tests] == []


def test_help_lists_the_commands_and_presets_without_importing_torch():
    script = "import sys, litloom.cli; litloom.cli.main(['--help']); assert 'torch' not in sys.modules"
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert {*COMMANDS, *presets()} <= set(re.findall(r"[\w/]+", shown))


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - set(TRAINING_COMMANDS)))
def test_a_commands_help_and_a_misspelt_flag_need_no_torch(command):
    script = (
        "import atexit, sys, litloom.cli; atexit.register(lambda: print('torch' in sys.modules)); litloom.cli.main()"
    )
    flags = {"cache": "--what text --out a", "verify": "", "demo": "--episodes 0-3", "record": "--env a --out a"}
    given = flags.get(command, "--ckpt a --device cpu" if command in ("play", "generate") else "--ckpt a --out a")
    for words, status, text in ((["--help"], 0, "usage: litloom"), ([*given.split(), "--sede"], 2, "--sede")):
        done = subprocess.run([sys.executable, "-c", script, command, *words], capture_output=True, text=True)
        assert (done.returncode, done.stdout.split()[-1]) == (status, "False")
        assert text in done.stdout + done.stderr


def test_no_module_is_split_into_base_classes():
    modules = (getattr(lit_models, name) for name in lit_models.__all__ if name[0].isupper())
    bases = {cls.__name__: cls.__bases__ for cls in modules if issubclass(cls, lit_models.TrainingModule)}
    assert bases.pop("TrainingModule") == (LightningModule,)
    assert bases.pop("InterventionPolicy") == (lit_models.PPO,)
    assert set(bases.values()) == {(lit_models.TrainingModule,)}


def imports(folder):
    """Each of our modules that a file under the folder imports, as the parts of its path from the root."""
    for path in (ROOT / folder).rglob("*.py"):
        package = path.relative_to(ROOT).parts[:-1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = package[: len(package) - node.level + 1]
                for name in [node.module] if node.module else [alias.name for alias in node.names]:
                    yield path, package, (*base, *name.split("."))
            elif isinstance(node, ast.Import | ast.ImportFrom):
                assert not re.search(r"(from|import) litloom", ast.unparse(node)), f"{path} must import relatively"


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    above = {*LAYERS[LAYERS.index(layer) + 1 :], "cli"}
    assert [(path, target) for path, _, target in imports(layer) if target[0] in above] == []


def test_core_knows_no_pipeline_and_pipelines_keep_out_of_each_others_insides():
    for path, package, target in imports("lit_models"):
        if len(package) > 1 and target[1] not in ("core", package[1]):
            assert package[1] != "core", path
            assert len(target) == 2, f"{path} imports {'.'.join(target)}"


def test_no_two_classes_share_a_name():
    sources = [path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")]
    names = Counter(name for path in sources for name in re.findall(r"^class (\w+)", path.read_text(), re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []
