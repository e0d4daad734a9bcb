"""The scripts in examples/ run, and do what they say."""

import json
import runpy
import sys
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
import torch

from litloom.lit_models import VideoVAE
from support.faults import using
from support.gan import GAN
from support.running import assert_identical, checkpoint, history, in_processes, litloom, weights

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)

    def script(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        return runpy.run_path(str(EXAMPLES / name), run_name="example")

    return script


def test_a_module_learns_under_a_plain_trainer(run):
    found = run("plain_trainer.py")
    assert found["after"]["val/loss"] < 0.8 * found["before"]["val/loss"]


def test_a_frozen_vae_feeds_a_head_and_stays_as_it_was(run, vae):
    found = run("frozen_vae.py", vae)
    assert found["trainer"].callback_metrics["loss"] < 0.02
    assert_identical(found["model"].vae.state_dict(), VideoVAE.from_pretrained(vae).state_dict())


def test_a_swapped_network_learns_and_loads_again(run):
    assert run("swapped_network.py")["scores"]["val/psnr"] > 20


def test_a_policy_steps_a_robots_model(run, robot_demo):
    assert len(run("policy_in_the_loop.py", robot_demo / "model")["observations"]) == 7
    assert Path("policy.gif").read_bytes().startswith(b"GIF")


@pytest.mark.slow
def test_planning_arrives_where_the_model_is_right(run, demo):
    """The tiny demo has learnt too little, so after one run the true room takes the model's place."""
    found = run("plan_to_goal.py", demo / "model", 1)
    sim, look, act, (start, goal) = found["sim"], found["look"], found["act"], found["tasks"][0]
    poses = {look(start).tobytes(): start}

    def imagine(rows):
        paths = [list(accumulate(plan.ravel()[::4].tolist(), act, initial=sim.pose))[1:] for plan in rows]
        pictures = np.array([[look(pose) for pose in path] for path in paths])
        poses.update({first.tobytes(): path[0] for first, path in zip(pictures[:, 0], paths, strict=True)})
        return pictures.repeat(4, axis=1)

    sim.reset, sim.imagine = lambda picture: setattr(sim, "pose", poses[picture.tobytes()]), imagine
    assert found["arrives"](found["replan"], start, goal)


def test_our_checkpointer_keeps_and_resumes_a_third_party_module(run):
    run("our_callbacks.py")
    names = sorted(path.stem for path in Path("runs/regression/checkpoints").iterdir())
    assert names == ["best", "last", "step_0000075", "step_0000100"]
    assert_identical(dict(run("our_callbacks.py")["trainer"].lightning_module.state_dict()), weights("runs/regression"))


@pytest.mark.usefixtures("run")
def test_our_command_line_trains_stops_resumes_and_scores_a_third_party_module():
    command = "fit", "--model", "your_module.Regression", "--data", "your_module.Line", "--trainer.max_steps", 200
    command += "--trainer.default_root_dir", "run", "--ckpt_path", "last"
    assert litloom(*command, *using("Terminate", batch=70)) == 143
    assert litloom(*command) == 0
    assert checkpoint("run")["global_step"] == 200
    assert [row["step"] for row in history("run") if "loss" in row] == [49, 99, 149, 199]
    torch.testing.assert_close(weights("run")["layer.weight"], torch.tensor([[3.0]]), atol=1e-2, rtol=0)
    assert litloom("validate", "--ckpt_path", "run/checkpoints/best.ckpt") == 0


def test_the_new_pipeline_learns_the_circle():
    """tests/promises/ holds it to everything else."""
    short = "--trainer.max_steps", 300, "--trainer.val_check_interval", 300, "--model.lr", 0.01
    assert litloom("fit", "--config", EXAMPLES / "new_pipeline.yaml", *short, "--trainer.default_root_dir", "run") == 0
    assert litloom("predict", "--ckpt_path", "run/checkpoints/last.ckpt") == 0
    points = [json.loads(line)["point"] for line in Path("run/predictions.jsonl").read_text().splitlines()]
    assert np.median(abs(np.linalg.norm(points, axis=1) - 3)) < 0.4  # Untrained, it is 1.8.


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_a_gan_written_by_the_manual_resumes_loads_and_runs_on_two_ranks(strategy):
    fit = "fit", "--model", "support.gan.GAN", "--model.network", "support.gan.Generator", "--ckpt_path", "last"
    fit += "--data", "support.gan.make_data", "--trainer.max_steps", 4, "--trainer.default_root_dir"
    assert litloom(*fit, "one", *using("Terminate", batch=2)) == 143
    assert litloom(*fit, "one") == 0
    two = "--config", strategy, "--trainer.devices", 2, "--data.batch_size", 4
    assert in_processes(2, *fit, "two", *two) == [0, 0]
    loaded = GAN.from_pretrained("two/checkpoints/last.ckpt")
    torch.testing.assert_close(dict(loaded.state_dict()), weights("one"), rtol=0, atol=1e-5)
    assert not torch.equal(loaded.ema[0].weight, loaded.network[0].weight)
