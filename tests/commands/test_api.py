"""The commands, called from Python."""

import asyncio
import inspect
import logging
import os
import random
import shlex
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from litloom.cli import COMMANDS, TRAINING_COMMANDS, parser_of
from litloom.commands import api
from litloom.commands.rollout import command as rollout_command
from litloom.commands.train.arguments import training_flags
from litloom.lit_models import UserError, VideoVAE
from support.memory import save_backbone
from support.running import assert_identical, litloom, weights

RELEASED = Path(__file__).parents[1] / "released/v1"
CATCH = "litloom.lit_models.ppo.catch:Catch"


def fit_vae(**trainer):
    trainer = {"max_steps": 2, "limit_val_batches": 0, "default_root_dir": "run", **trainer}
    return api.fit(config="video_vae/tiny", trainer=trainer, seed_everything=3)


def process_state():
    return {
        "signals": [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)],
        "environment": {name: value for name, value in os.environ.items() if name.startswith(("PL_", "CUBLAS", "LIT"))},
        "filters": list(warnings.filters),
        "logging": logging.getLogger("lightning.pytorch").level,
        "torch": (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark),
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
    }


def test_every_command_is_a_function():
    assert {name for name in api.__all__ if name.islower()} == set(COMMANDS)


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - set(TRAINING_COMMANDS)))
def test_the_flags_that_are_read_from_the_source_are_the_functions_parameters(name):
    _help, *actions = parser_of(name)._actions
    parameters = inspect.signature(getattr(api, name)).parameters
    assert [action.dest for action in actions] == list(parameters)
    for action in actions:
        assert action.required == (parameters[action.dest].default is inspect.Parameter.empty)
        assert action.help.endswith(".")


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (api.cache, {"what": "pixels", "out": "c"}, "what is 'pixels'"),
        (api.cache, {"what": "latents", "out": "c", "batch": "16"}, "batch is '16'; its type must be int"),
        (api.cache, {"what": "latents", "out": "c", "precision": "16"}, "precision is '16'"),
        (api.cache, {"what": "latents", "out": "c", "episodes": [-1]}, "--episodes"),
        (api.export, {"ckpt": None, "out": "e"}, r"its type must be str \| Path"),
        (api.export, {"ckpt": "missing.ckpt", "out": "e"}, "missing.ckpt"),
        (api.export, {"ckpt": RELEASED / "ppo.ckpt", "out": Path(__file__, "e")}, "test_api.py"),
        (api.rollout, {"ckpt": "a", "out": "a.mp4", "frames": True}, "frames is True"),
        (api.rollout, {"ckpt": "a", "out": "a.mp4", "frames": 0}, "--frames is 0"),
        (api.rollout, {"ckpt": "a", "out": "a.mp4", "image": "a.png", "episode": 0}, "not allowed with"),
        (api.generate, {"ckpt": "a", "prompt": "a", "remember": "book.txt"}, "remember is 'book.txt'"),
        (api.play, {"ckpt": "a", "allow_host": "proxy.test"}, "allow_host is"),
        (api.record, {"env": CATCH, "out": "r", "action_names": ["a"]}, "--action-names must hold"),
        (api.demo, {"views": ["a"]}, "Give one with --dataset-root"),
        (api.verify, {}, "Give a cache or a data set"),
        (api.fit, {"config": "ppo/tiny", "trainer": {"max_step": 1}}, "Did you mean trainer.max_steps"),
        (api.fit, {"config": "ppo/tiny", "trainer": {"callbacks": [object()]}}, "takes only plain data"),
        (api.fit, {"config": "ppo/tiny", "trainer": {"limit_val_batches": 2.5}}, "limit_val_batches"),
    ],
)
def test_a_mistake_raises_a_user_error(function, arguments, message):
    with pytest.raises(UserError, match=message):
        function(**arguments)


def test_play_is_refused_inside_an_event_loop():
    async def cell():
        api.play(ckpt="a")

    with pytest.raises(UserError, match="notebook"):
        asyncio.run(cell())


def test_the_sections_of_fit_become_flags():
    keywords = {
        "config": ["world/tiny", "ddp"],
        "model": {"lr": np.float32(0.5), "class_path": "mine.Model", "network.width": 8},
        "data": {"path": {"left": Path("a")}, "test_path": None},
        "ckpt_path": None,
        "device": torch.device("cpu"),
    }
    assert training_flags(keywords) == [
        ("--config", "world/tiny"),
        ("--config", "ddp"),
        ("--model", "mine.Model"),
        ("--model.lr", "0.5"),
        ("--model.network.width", "8"),
        ("--data.path", '{"left": "a"}'),
        ("--data.test_path", "null"),
        ("--device", "cpu"),
    ]


def test_fit_trains_the_weights_of_the_command_line_and_leaves_the_process_as_it_was():
    short = "--trainer.max_steps", 2, "--trainer.limit_val_batches", 0, "--trainer.default_root_dir", "shell"
    assert litloom("fit", "--config", "video_vae/tiny", *short, "--seed_everything", 3) == 0
    del os.environ["PL_GLOBAL_SEED"]
    torch.manual_seed(1)

    before = process_state()
    run = fit_vae(deterministic=True, default_root_dir=Path("a: b"))
    assert process_state() == before
    assert (run.folder, run.ckpt_path) == (Path("a: b"), Path("a: b/checkpoints/last.ckpt"))
    assert_identical(weights(run.folder), weights("shell"))

    scored = api.validate(ckpt_path=run.ckpt_path, trainer={"limit_val_batches": 1}, verbose=False)
    assert scored.metrics["val/psnr"] > 0


@pytest.mark.parametrize("interrupts", [1, 2])
def test_ctrl_c_is_a_keyboard_interrupt_and_goes_on_working(interrupts, monkeypatch):
    def interrupt(*_):
        for _ in range(interrupts):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(VideoVAE, "on_update", interrupt)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts by ignoring it.
    try:
        with pytest.raises(KeyboardInterrupt):
            fit_vae()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, earlier)


def test_record_and_verify_take_pythons_own_types_and_expand_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    Path("my_catch.py").write_text("from litloom.lit_models.ppo.catch import Catch")
    out = api.record(env="my_catch:Catch", out=Path("~/set"), episodes=np.int64(3), frames=4, fps=10, env_kwargs={})
    assert out == tmp_path / "set"
    assert str(Path.cwd()) not in sys.path
    assert api.verify("~/set", episodes=range(2)) == [0, 1]


def test_generate_returns_what_it_prints(capsys):
    save_backbone("backbone")
    Path("notes.txt").write_text("The key is in the blue teapot. " * 4)
    capsys.readouterr()
    result = api.generate(ckpt=Path("backbone"), remember=[Path("notes.txt")], prompt="The key is", sources=True)
    assert f"{result.text}\n\n" in capsys.readouterr().out
    assert {source.name for source in result.sources} == {"notes.txt"}


@pytest.mark.slow
def test_the_command_lines_that_the_demo_prints_make_what_it_made(capsys, monkeypatch):
    videos = []  # The frames are compared, since the video encoder need not give the same bytes twice.
    monkeypatch.setattr(rollout_command, "write_video", lambda _, frames, fps: videos.append(np.stack(list(frames))))
    model = api.demo(preset="tiny", out="-first", device=torch.device("cpu"))
    assert model == Path("-first/model")
    printed = [line.partition("] litloom ")[2] for line in capsys.readouterr().out.splitlines() if "] litloom " in line]
    assert len(printed) == 5
    for line in printed:
        assert litloom(*shlex.split(line.replace("-first", "second"))) == 0
    assert_identical(weights("-first/world"), weights("second/world"))
    first, second = videos
    assert np.array_equal(first, second)
