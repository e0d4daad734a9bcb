"""The promises hold for each of the world model's networks, and for training on its own outputs."""

import pytest
import torch

from support.faults import using
from support.player import SMALL_ROOMS
from support.pretend import DETERMINISTIC, in_passes, pretending
from support.running import assert_identical, history, in_processes, litloom, weights


@pytest.fixture(
    scope="module", params=["simulator", *(pytest.param(n, marks=pytest.mark.slow) for n in ("robot", "tiny", "rooms"))]
)
def fit(request, robot_demo):
    robot = "--data.path", robot_demo / "cache", "--data.frame_stride", 4, "--model.network.width", 8
    own = {
        "simulator": robot,
        "robot": robot,
        "tiny": ("--data.room_episodes", 6, "--model.self_forcing_start", 1, "--model.self_forcing_chunks", 2),
        "rooms": (*SMALL_ROOMS[2:], "--model.sampling_steps", 2),
    }[request.param]
    short = "--trainer.max_steps", 3, "--trainer.val_check_interval", 3, "--trainer.log_every_n_steps", 1
    flags = "--config", f"world/{request.param}", *own, *short, "--data.batch_size", 4, "--trainer.accelerator", "cpu"
    return lambda folder, *more: ("fit", *flags, "--trainer.default_root_dir", folder, "--ckpt_path", "last", *more)


@pytest.fixture(scope="module")
def whole(fit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LITLOOM_CACHE", str(tmp_path_factory.mktemp("cache")))
        assert litloom(*fit(folder)) == 0
    return folder


def test_a_stopped_run_resumes_bit_for_bit(fit, whole):
    assert [litloom(*fit("run", *using("Terminate", batch=2))), litloom(*fit("run"))] == [143, 0]
    assert_identical(weights("run"), weights(whole))
    assert history("run") == history(whole)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_equal_one_process(fit, whole, strategy):
    assert in_processes(2, *fit("run", "--config", strategy, "--trainer.devices", 2, "--data.batch_size", 2)) == [0, 0]
    torch.testing.assert_close(weights("run"), weights(whole), rtol=0, atol=1e-4)
    for ours, theirs in zip(history("run"), history(whole), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)


def test_no_pass_waits_for_the_device_and_no_tensor_is_on_the_wrong_one(fit, whole):
    with pretending() as waits:
        assert litloom(*fit("run", *DETERMINISTIC, "--trainer.max_steps", 2, "--trainer.limit_val_batches", 0)) == 0
    assert not in_passes(waits)
    assert history("run")[0]["loss"] == pytest.approx(history(whole)[0]["loss"], rel=1e-3)
