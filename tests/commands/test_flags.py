"""Every command takes its device and its paths in the same way."""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import yaml

from litloom.cli import COMMANDS, TRAINING_COMMANDS, parser_of
from litloom.commands.flag_values import trainer_flags
from litloom.commands.flags import expand_home
from litloom.commands.train.arguments import split_arguments
from litloom.commands.train.lightning_cli import LitloomCLI
from litloom.lit_models.core.devices import default_device
from support.faults import Spy, using
from support.running import checkpoint, litloom

PARSERS = {name: parser_of(name) for name in COMMANDS if name not in TRAINING_COMMANDS}
NOT_PATHS = {
    *("help", "device", "devices", "views", "episodes", "action_key", "state_key", "prompt", "dataset"),
    *("host", "allow_host", "env", "action_names", "env_kwargs", "view", "policy", "success"),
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
    for action in PARSERS[command]._actions:
        if action.dest in NOT_PATHS or action.choices or action.nargs == 0 or action.type in (int, float):
            continue
        assert action.type, f"{action.dest} must be listed here, or take a path"
        assert Path(action.type("~/a b")) == home / "a b"


@pytest.mark.parametrize("name", ["~a.mp4", "./~/a", "~$notes.txt"])
def test_a_file_whose_name_starts_with_a_tilde_is_that_file(name, home):
    assert Path(expand_home(name)).expanduser() == Path.cwd() / name


def test_every_command_that_computes_takes_a_device():
    assert {name for name, parser in PARSERS.items() if "--device" not in parser.format_help()} == {"verify"}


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


@pytest.fixture
def parsed(monkeypatch):
    """Parse a `fit` command, and return its settings."""
    monkeypatch.setattr(LitloomCLI, "before_instantiate_classes", lambda _: None)
    monkeypatch.setattr(LitloomCLI, "instantiate_classes", lambda _: None)
    monkeypatch.setattr(LitloomCLI, "after_instantiate_classes", lambda _: None)
    return lambda *args: LitloomCLI("fit", split_arguments("fit", args), ExitStack()).config


@pytest.mark.parametrize("name", ["a: b", "[x]", "{x: y}", "#1", "123", "null", "a,b", "${x}", "- a", "2024-01-01"])
def test_a_path_stays_that_path_whatever_it_means_in_yaml(name, parsed):
    Path(name).mkdir()
    flags = [f"--{key}={name}" for key in ("data.path", "model.init_from", "trainer.default_root_dir")]
    config = parsed("--config", "world/tiny", *flags)
    given = config.data.init_args.path, config.model.init_args.init_from, config.trainer.default_root_dir
    assert [Path(path) for path in given] == [Path(name)] * 3


@pytest.mark.parametrize(
    ("preset", "key", "text", "value"),
    [
        ("world/tiny", "path", "[a, 'b: c']", ["a", "b: c"]),
        ("world/tiny", "path", "{left: a/cache, right: '#1'}", {"left": "a/cache", "right": "#1"}),
        ("world/tiny", "path", "null", None),
        ("video_vae/tiny", "views", "[a, b]", ["a", "b"]),
        ("video_vae/tiny", "views", "cam: left,#2", "cam: left,#2"),
    ],
)
def test_lists_mappings_and_names_keep_their_meaning(preset, key, text, value, parsed):
    assert parsed("--config", preset, f"--data.{key}", text).data.init_args[key] == value


def test_a_training_commands_paths_expand_the_home_folder(home, parsed):
    home.mkdir()
    (home / "mine.yaml").write_text("model: {class_path: WorldModel}")
    config = parsed("--config=~/mine.yaml", "--model.vae=~/vae", "--trainer.default_root_dir=~")
    assert (Path(config.model.init_args.vae), Path(config.trainer.default_root_dir)) == (home / "vae", home)


def test_a_checkpoint_and_its_export_are_tested_on_their_own_data_in_their_own_precision():
    turns = [{"context": f"a {n}", "response": "b", "label": label} for n in range(20) for label in ("Safe", "Unsafe")]
    Path("a: b.jsonl").write_text("\n".join(map(json.dumps, turns)))
    fit = "fit", "--config", "detector/tiny", "--data.path", "a: b.jsonl", "--model.bootstrap_samples", 2
    short = "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0
    assert litloom(*fit, *short, "--trainer.default_root_dir", "#1", "--trainer.precision", "bf16-mixed") == 0
    assert checkpoint("#1")["datamodule_hyper_parameters"]["path"] == str(Path("a: b.jsonl").absolute())
    assert litloom("export", "--ckpt", "#1/checkpoints/last.ckpt", "--out", "[x]") == 0
    for flags, precision in (
        (("test", "--ckpt_path", "#1/checkpoints/last.ckpt"), "bf16-mixed"),
        (("predict", "--ckpt_path", "[x]", "--data.path", "a: b.jsonl"), "bf16-mixed"),
        (("validate", "--ckpt_path", "#1/checkpoints/last.ckpt", "--trainer.precision", 32), "32-true"),
    ):
        assert litloom(*flags, *using("Spy")) == 0
        assert Spy.last.trainer.precision == precision
