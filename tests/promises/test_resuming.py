"""Promises 5, 6 and 7: stopping anywhere, and what a checkpoint is."""

import shutil
import signal
from pathlib import Path

import pytest
import torch

from support.faults import using
from support.pipelines import PIPELINES, STEPS
from support.running import assert_identical, checkpoint, history, in_processes, litloom, weights


@pytest.mark.parametrize("batches", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_stopping_after_every_update_changes_no_bit(pipeline, unbroken, batches):
    """That crosses the ends of epochs, validations and the start of each phase."""
    flags = ()
    if batches > 1:
        flags = "--model.accumulate_grad_batches", batches, *("--trainer.limit_train_batches", 4) * pipeline.supervised
        unbroken = "whole"
        assert litloom(*pipeline.fit(unbroken, *flags)) == 0
    command = pipeline.fit("run", "--ckpt_path", "last", *flags)
    for step in range(1, STEPS + 1):
        assert litloom(*command, *using("Terminate", batch=1)) == 143
        assert checkpoint("run")["global_step"] == step
    assert litloom(*command) == 0
    assert_identical(weights("run"), weights(unbroken))
    assert_identical(weights("run", "best"), weights(unbroken, "best"))
    assert history("run") == history(unbroken)


def test_a_finished_run_can_be_extended_from_its_checkpoint_alone(pipeline, unbroken):
    assert litloom(*pipeline.fit("run", "--trainer.max_steps", 3)) == 0
    assert litloom("fit", "--ckpt_path", "run/checkpoints/last.ckpt", "--trainer.max_steps", STEPS) == 0
    assert_identical(weights("run"), weights(unbroken))
    assert [row["step"] for row in history("run")] == list(range(1, STEPS + 1))


@pytest.mark.slow
@pytest.mark.supervised
@pytest.mark.parametrize("validation", [0, 1.0])
def test_a_run_that_counts_epochs_and_accumulates_can_be_extended(pipeline, validation):
    epochs = "--trainer.max_steps", -1, "--trainer.val_check_interval", 1.0, "--trainer.check_val_every_n_epoch", 1
    flags = *epochs, "--trainer.limit_val_batches", validation, "--model.accumulate_grad_batches", 2
    flags += "--checkpoint.every_n_steps", 100, "--ckpt_path", "last", "--trainer.max_epochs"
    assert [litloom(*pipeline.fit(run, *flags, count)) for run, count in (("whole", 3), ("run", 1), ("run", 3))] == [
        0
    ] * 3
    assert_identical(weights("run"), weights("whole"))


@pytest.mark.slow
@pytest.mark.supervised
def test_sigterm_to_the_workers_too_in_the_middle_of_an_accumulation(pipeline):
    accumulate = "--model.accumulate_grad_batches", 2
    assert litloom(*pipeline.fit("whole", *accumulate)) == 0
    command = pipeline.fit("run", *accumulate, "--data.num_workers", 2, "--ckpt_path", "last")
    assert in_processes(1, *command, *using("Terminate", batch=5)) == [143]
    assert checkpoint("run")["global_step"] == 3
    assert in_processes(1, *command) == [0]
    assert_identical(weights("run"), weights("whole"))


@pytest.mark.parametrize(
    ("kill", "status"),
    [pytest.param(True, -signal.SIGXFSZ, marks=pytest.mark.slow), (False, 1)],
    ids=["killed", "full disk"],
)
def test_a_save_that_fails_half_way_leaves_the_previous_checkpoint(pipeline, unbroken, kill, status):
    command = pipeline.fit("run", "--ckpt_path", "last")
    assert in_processes(1, *command, *using("FillDisk", step=6, kill=kill)) == [status]
    assert checkpoint("run")["global_step"] == 4
    assert history("run")[-1]["step"] == 6
    assert len(list(Path("run/checkpoints").glob(".*.partial"))) == kill
    assert litloom(*command) == 0
    assert_identical(weights("run"), weights(unbroken))
    assert [row["step"] for row in history("run")] == list(range(1, STEPS + 1))
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]


def test_a_kill_during_a_save_leaves_the_previous_checkpoint():
    world = PIPELINES[1]
    flags = "--ckpt_path", "last", "--trainer.max_steps", 4, "--trainer.limit_val_batches", 0
    assert litloom(*world.fit("whole", *flags)) == 0
    command = world.fit("run", *flags)
    assert in_processes(1, *command, *using("DieInSave", step=4)) == [-signal.SIGKILL]
    assert checkpoint("run")["global_step"] == 2
    assert len(list(Path("run/checkpoints").glob(".*.partial"))) == 1
    assert litloom(*command) == 0
    assert_identical(weights("run"), weights("whole"))
    assert history("run") == history("whole")
    assert list(Path("run").rglob("*.partial")) == []


def test_checkpoints_are_plain_data_with_a_version(pipeline, unbroken, refused):
    saved = checkpoint(unbroken)
    assert (saved["litloom"]["format_version"], saved["litloom"]["pipeline"]) == (1, pipeline.kind or pipeline.name)
    module = type(pipeline.module()).load_from_checkpoint(unbroken / "checkpoints/last.ckpt", weights_only=True)
    assert_identical(dict(module.state_dict()), dict(saved["state_dict"]))
    saved["litloom"]["format_version"] = 2
    torch.save(saved, "newer.ckpt")
    assert "format version 2" in refused("test", "--ckpt_path", "newer.ckpt")


def test_a_flag_given_on_resuming_takes_effect_or_is_refused(pipeline, unbroken, refused):
    shutil.copytree(unbroken, "run")
    resume = pipeline.fit("run", "--ckpt_path", "last", "--trainer.max_steps", STEPS + 1)
    assert "already holds checkpoints" in refused(*pipeline.fit("run"))
    assert "seed_everything 5" in refused(*resume, "--seed_everything", 5)
    assert "init_from" in refused(*resume, "--model.init_from", unbroken / "checkpoints/best.ckpt")
    size = 3 if pipeline.name == "detector" else 8
    assert f"model.{pipeline.size} is {size}" in refused(*resume, f"--model.{pipeline.size}", size)
    decay = ("--model.weight_decay", 0.25) * pipeline.supervised
    assert litloom(*resume, "--model.lr", 0.5, *decay) == 0
    assert history("run")[-1]["lr"] == pytest.approx(0.5 * pipeline.top_rate, rel=1e-3)
    assert checkpoint("run")["optimizer_states"][0]["param_groups"][0]["weight_decay"] == 0.25 * pipeline.supervised


def test_init_from_takes_the_weights_alone(pipeline, unbroken):
    still = [flag for name in pipeline.rates for flag in (f"--model.{name}", 0)]
    start = "--model.init_from", unbroken / "checkpoints/last.ckpt"
    assert litloom(*pipeline.fit("run", *start, *still, "--seed_everything", 1, "--trainer.max_steps", 1)) == 0
    assert checkpoint("run")["global_step"] == 1
    source = weights(unbroken)
    changing = ("long_term_memory", "reservoir", "temperatures", "cloned")
    kept = [key for key in source if not any(part in key for part in changing)]
    assert_identical(
        [weights("run")[key] for key in kept], [source.get(k.replace("network.", "ema."), source[k]) for k in kept]
    )
    assert all(weights("run")[key] > source[key] for key in source if key.endswith("arrivals"))
