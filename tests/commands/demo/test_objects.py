"""The demo's choice between an object model and the world model."""

import json
from pathlib import Path

import pytest

from litloom.commands.demo import sizing
from litloom.commands.demo.budget import with_updates
from litloom.commands.demo.objects import why_unsuited
from litloom.commands.demo.recipes import FitArguments
from litloom.lit_models import Simulator
from support.running import checkpoint, litloom
from support.table import table_set


def test_a_data_set_without_objects_is_passed_over_with_the_reason(robot_demo):
    assert "takes 8 training episodes" in why_unsuited(FitArguments(), robot_demo.parent / "set")


@pytest.mark.slow
def test_validation_chooses_the_model_and_a_rerun_follows_the_inputs(monkeypatch, capsys):
    updates = {"objects": 300}

    def objects(self):
        small = FitArguments(model={"width": 48, "robot_width": 16, "lr": 0.01}, data={"batch_size": 32})
        return with_updates(self.recipe.objects.changed(small), updates["objects"], 1)

    monkeypatch.setattr(sizing.Sizing, "objects", objects)
    monkeypatch.setattr(sizing.Sizing, "reward", lambda self: with_updates(self.recipe.reward, 2, 1))
    monkeypatch.setattr(sizing.Sizing, "vae", lambda self: with_updates(self.recipe.vae, 2, 1))
    monkeypatch.setattr(sizing.Sizing, "world", lambda self, *_: with_updates(self.recipe.world, 2, 1))
    demo = "demo", "--dataset-root", table_set(Path("set")), "--height", 16, "--out", "out"
    assert litloom(*demo) == 0
    printed = capsys.readouterr().out
    assert "passes the controls on the validation episodes" in printed
    assert "[11/11]" in printed
    assert Simulator.from_pretrained("out/model").object_model is not None
    assert "test/untouched_drift" in json.loads(Path("out/world/test_metrics.json").read_text())

    assert litloom(*demo) == 0
    assert not Path("out/previous").exists()

    updates["objects"] = 1
    assert litloom(*demo, "--seed", 1) == 0
    printed = capsys.readouterr().out
    assert "The object model cannot judge policies" in printed
    assert "[12/12]" in printed
    assert Simulator.from_pretrained("out/model").object_model is None
    assert Simulator.from_pretrained("out/model").reward_model is not None
    assert checkpoint("out/previous/1/objects")["global_step"] == 300
    assert Path("out/previous/1/world").is_dir()  # It had been trained only briefly.
