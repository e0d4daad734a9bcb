"""The benchmarks reach into the modules, so a change there can break them."""

import importlib
from pathlib import Path

import pytest
import torch
from bare import Loop
from lightning.pytorch import Callback

from support.pipelines import PIPELINES
from support.running import litloom


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("benchmarks/*.py")), ids=lambda path: path.stem)
def test_it_imports(path):
    assert importlib.import_module(path.stem).__doc__


class BareStep(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        loop = Loop(module)
        loop.prepare(batch)()
        pairs = zip(loop.network.parameters(), module.network.parameters(), strict=True)
        Path("trained").write_text(str(any(not torch.equal(*pair) for pair in pairs)))


@pytest.mark.parametrize("pipeline", [one for one in PIPELINES if not one.config], ids=lambda one: one.name)
def test_the_bare_loop_trains_its_own_copy(pipeline, monkeypatch):
    monkeypatch.setattr("support.faults.BareStep", BareStep, raising=False)
    monkeypatch.setattr(BareStep, "__module__", "support.faults")
    flags = (
        "--trainer.max_steps",
        1,
        "--trainer.limit_val_batches",
        0,
        "--trainer.callbacks+",
        "support.faults.BareStep",
    )
    assert litloom(*pipeline.fit("run", *flags, *("--model.bc", False) * (pipeline.name == "intervention"))) == 0
    assert Path("trained").read_text() == "True"
