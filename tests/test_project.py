"""`--help` needs no torch, and the source keeps its layers."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from lightning.pytorch import LightningModule

from litloom import lit_models
from litloom.cli import COMMANDS, TRAINING_COMMANDS
from litloom.configs import presets

ROOT = Path(__file__).parents[1]
LAYERS = ["lit_models", "datamodules", "callbacks", "commands"]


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
    flags.update(play="--ckpt a --device cpu", generate="--ckpt a --device cpu", evaluate="--ckpt a --policy b")
    given = flags.get(command, "--ckpt a --out a")
    for words, status, text in ((["--help"], 0, "usage: litloom"), ([*given.split(), "--sede"], 2, "--sede")):
        done = subprocess.run([sys.executable, "-c", script, command, *words], capture_output=True, text=True)
        assert (done.returncode, done.stdout.split()[-1]) == (status, "False")
        assert text in done.stdout + done.stderr


def test_no_module_is_split_into_base_classes():
    modules = (getattr(lit_models, name) for name in lit_models.__all__ if name[0].isupper())
    bases = {cls.__name__: cls.__bases__ for cls in modules if issubclass(cls, lit_models.TrainingModule)}
    assert bases.pop("TrainingModule") == (LightningModule,)
    assert bases.pop("InterventionPolicy") == (lit_models.PPO,)
    assert bases.pop("WorldDistiller") == (lit_models.WorldModel,)
    assert set(bases.values()) == {(lit_models.TrainingModule,)}


def imports(folder):
    """Each of our modules that a file under the folder imports, as the parts of its path from the root."""
    for path in (ROOT / folder).rglob("*.py"):
        package = path.relative_to(ROOT).parts[:-1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = package[: len(package) - node.level + 1]
                if node.module:
                    names = [node.module]
                else:
                    names = [alias.name for alias in node.names]
                for name in names:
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
    names = Counter()
    for layer in LAYERS:
        for path in (ROOT / layer).rglob("*.py"):
            names.update(re.findall(r"^class (\w+)", path.read_text(), re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []
