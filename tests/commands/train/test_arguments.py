"""The parser decides what an argument means. A user's mistake gets one message, and a program's fault its traceback."""

import random
import sys
from pathlib import Path

import pytest
import torch
import yaml

from litloom.commands.train.arguments import split_arguments
from litloom.lit_models import WorldModel
from support.faults import using
from support.pipelines import PIPELINES
from support.running import checkpoint, litloom, program

WORLD, PPO = PIPELINES[1], PIPELINES[4]
OWN = """
from litloom.lit_models import WorldModel
from support.envs import Counter

class Faulty(WorldModel):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        {}["teacher"]

class Narrow(WorldModel):
    def __init__(self, lr: float = 0.01):
        super().__init__(lr=lr, chunk_latent_num=2, sampling_steps=1)

def make():
    return Counter()

def broken():
    return {}["arena"]
"""


@pytest.fixture
def own(monkeypatch):
    """A module of the user's in the working folder."""
    Path("mine.py").write_text(OWN)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


@pytest.mark.parametrize("seed", range(20))
def test_a_value_stays_a_value_however_it_is_written(seed):
    rng = random.Random(seed)
    values = ["vit-h", "help", "a=b", "-1", "-0.5", "a --config b", "x.help", "last", "é:1", "", "print_config"]
    pairs = [(f"--model.key{n}", rng.choice(values)) for n in range(5)]
    words = [word for flag, value in pairs for word in rng.choice([[flag, value], [f"{flag}={value}"]])]
    assert [(argument.flag, argument.value) for argument in split_arguments("fit", words)] == pairs


@pytest.mark.parametrize("flags", [("--model.lr",), ("stray",), ("--trainer.max_st", 1), ("--model.lr", 1, 2)])
def test_a_command_line_that_does_not_parse(flags, refused):
    assert str(flags[-1] if len(flags) != 2 else flags[0]) in refused(*PPO.fit("run"), *flags)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "lengths"),
    [
        (("--trainer.max_epochs", 20), (-1, 20)),
        (("--trainer.max_epochs", 1000), (-1, 1000)),
        (("--trainer.max_epochs", 2, "--trainer.max_steps", 5), (5, 2)),
    ],
)
def test_a_length_in_epochs_replaces_the_presets_in_steps(flags, lengths):
    stop = using("Terminate", batch=1)
    assert litloom("fit", "--config", "detector/tiny", *flags, *stop, "--trainer.default_root_dir", "run") == 143
    trainer = yaml.safe_load(Path("run/config.yaml").read_text())["trainer"]
    assert (trainer["max_steps"], trainer["max_epochs"]) == lengths


def test_a_fault_in_the_users_code_keeps_its_traceback(own):
    with pytest.raises(KeyError, match="teacher") as raised:
        litloom(*WORLD.fit("run", "--model", "mine.Faulty"))
    assert raised.traceback[-1].path.name == "mine.py"
    with pytest.raises(KeyError, match="arena"):
        litloom(*PPO.fit("run", "--data.path", "mine:broken"))


def test_a_subclass_without_kwargs_trains_resumes_and_loads(own):
    fit = "fit", "--trainer.default_root_dir", "run", "--trainer.limit_val_batches", 0, "--trainer.max_steps"
    assert litloom(*fit, 1, "--model", "mine.Narrow", "--data", "LatentDataModule", "--data.room_episodes", 2) == 0
    assert litloom(*fit, 2, "--ckpt_path", "last") == 0
    for cls in (sys.modules["mine"].Narrow, WorldModel):
        options = cls.from_pretrained("run/checkpoints/last.ckpt").hparams
        assert (options.lr, options.chunk_latent_num) == (0.01, 2)


def test_a_module_in_the_working_folder_is_found_and_a_missing_one_gets_a_hint(own, refused):
    assert litloom(*PPO.fit("run", "--data.path", "mine:make")) == 0
    assert checkpoint("run")["litloom"]["spaces"] == [1, 2, False]
    assert "PYTHONPATH" in refused(*PPO.fit("other", "--data.path", "absent:make"))
    assert "PYTHONPATH" in refused(*PPO.fit("other", "--model", "absent.Agent"))


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_running_out_of_memory_gets_one_message(allocate, monkeypatch, capsys):
    monkeypatch.setattr(WorldModel, "training_step", lambda *_: allocate())
    assert litloom(*WORLD.fit("run")) == 1
    assert "There is not enough memory" in capsys.readouterr().err


def test_nothing_that_jsonargparse_has_deprecated_is_called():
    script = "import sys, warnings, litloom.cli; warnings.filterwarnings('error', module='litloom'); litloom.cli.main()"
    every_warning = {"JSONARGPARSE_DEPRECATION_WARNINGS": "all"}
    with program(sys.executable, "-c", script, *PPO.fit("run"), environment=every_warning) as job:
        assert job.wait(120) == 0
    lines = [line for line in Path("output.txt").read_text().splitlines() if "JsonargparseDeprecationWarning" in line]
    assert [line for line in lines if "lightning" not in line] == []


def test_the_printed_config_is_the_one_that_would_run(refused, capsys):
    command = "fit", "--config", "world/tiny", "--print_config"
    assert "Did you mean trainer.max_steps" in refused(*command, "--trainer.max_step", 2)
    assert litloom(*command, "--trainer.max_epochs", 3) == 0
    assert yaml.safe_load(capsys.readouterr().out)["trainer"]["max_steps"] == -1


def test_a_users_own_lost_connection_keeps_its_traceback(monkeypatch):
    def fail(*_):
        raise RuntimeError("my server: Connection reset by peer")

    monkeypatch.setattr(WorldModel, "on_update", fail)
    with pytest.raises(RuntimeError, match="my server"):
        litloom("fit", "--config", "world/tiny")
