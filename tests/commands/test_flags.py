"""Every command takes its device and its paths in the same way."""

from pathlib import Path

import pytest
import torch
import yaml

from litloom.commands.flag_values import trainer_flags
from litloom.commands.flags import PARSERS, expand_home
from litloom.lit_models.core.devices import default_device
from support.running import litloom

NOT_PATHS = {
    *("help", "device", "devices", "views", "episodes", "action_key", "prompt", "dataset", "host", "allow_host"),
    *("env", "action_names", "env_kwargs", "view"),
}


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


@pytest.fixture
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.mark.parametrize("command", PARSERS)
def test_every_path_expands_the_home_folder(command, home):
    for action in PARSERS[command]()._actions:
        if action.dest in NOT_PATHS or action.choices or action.nargs == 0 or action.type in (int, float):
            continue
        assert action.type, f"{action.dest} must be listed here, or take a path"
        assert Path(action.type("~/a b")) == home / "a b"


@pytest.mark.parametrize("name", ["~a.mp4", "./~/a", "~$notes.txt"])
def test_a_file_whose_name_starts_with_a_tilde_is_that_file(name, home):
    assert Path(expand_home(name)).expanduser() == Path.cwd() / name


def test_every_command_that_computes_takes_a_device():
    assert {name for name, parser in PARSERS.items() if "--device" not in parser().format_help()} == {"verify"}


def test_the_default_is_never_apples_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert default_device().type == "cpu"


def test_the_default_is_cuda_where_there_is_one(two_gpus):
    assert trainer_flags(None, "2") == {"accelerator": "cuda", "devices": "2"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--device", "cuda:1"), ("cuda", [1])),
        (("--device", "cuda", "--config", "ddp", "--trainer.accelerator", "gpu"), ("cuda", "auto")),
        (("--device", "cpu", "--config", "fsdp", "--trainer.devices", 2), ("cpu", "2")),
    ],
)
def test_the_device_of_a_training_command_overrides_its_presets(flags, expected, two_gpus, capsys):
    assert litloom("fit", "--config", "ppo/demo", *flags, "--print_config") == 0
    trainer = yaml.safe_load(capsys.readouterr().out)["trainer"]
    assert (trainer["accelerator"], trainer["devices"]) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--device", "cuda:1", "--config", "ddp"), "ddp.yaml, line 4: trainer.devices auto"),
        (("--device", "cuda:1", "--trainer.devices", "[0]"), "conflicts with --trainer.devices [0]"),
        (("--device", "cpu", "--trainer.accelerator", "cuda"), "conflicts with --trainer.accelerator cuda"),
        (("--device", "cuda:2"), "which has: cpu, cuda:0, cuda:1"),
        (("--device", "abacus"), "abacus is not a device"),
    ],
)
def test_a_device_that_conflicts_or_is_missing_is_refused(flags, message, two_gpus, refused):
    assert message in refused("fit", "--config", "ppo/tiny", *flags)
