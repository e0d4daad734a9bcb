"""The private attributes of Lightning and torch that we use still exist, and are used in one file only."""

import ast
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from litloom.lit_models import PPO
from litloom.lit_models.core.lightning import internals
from support.running import plain_trainer

ROOT = Path(internals.__file__).parents[3]
SOURCES = [
    path for part in ("callbacks", "commands", "datamodules", "lit_models") for path in (ROOT / part).rglob("*.py")
]
NAMED_TUPLE = {"_replace", "_asdict", "_fields", "_make"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE


def private_names(path):
    """Those that the file reaches for in an object or a module."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            yield from filter(is_private, [node.attr])
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from filter(is_private, [*node.module.split("."), *(alias.name for alias in node.names)])
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            yield from filter(is_private, [str(getattr(node.args[1], "value", ""))])


def own_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node, ast.Name):
            yield node.id
        elif isinstance(getattr(node, "ctx", None), ast.Store) and ast.unparse(node).startswith("self."):
            yield getattr(node, "attr", "")


def test_no_other_file_uses_one():
    others = [path for path in SOURCES if path != Path(internals.__file__)]
    ours = {name for path in others for name in own_names(path)} | {"_exit"}
    assert {(path.name, name) for path in others for name in private_names(path) if name not in ours} == set()


@pytest.fixture(scope="module")
def owners():
    trainer, module = plain_trainer(max_steps=1), PPO(n_rollout_steps=16, batch_size=16)
    trainer.fit(module)
    loop = trainer.fit_loop
    loops = loop, loop.epoch_loop, loop.epoch_loop.val_loop
    parts = trainer._signal_connector, ModelParallelStrategy(), WeightAveraging(), WandbLogger(offline=True)
    parts += transformers.BertConfig(), FSDPModule, FSDPState()
    return trainer, module, *loops, *parts, torch, torch.utils, torch.Tensor, torch.ops.aten.add_.Tensor, internals


@pytest.mark.parametrize("name", sorted(set(private_names(Path(internals.__file__)))))
def test_each_still_exists(name, owners):
    if name == "_frameskip":
        owners = [pytest.importorskip("ale_py.env").AtariEnv("pong")]
    assert any(hasattr(owner, name) for owner in owners)
