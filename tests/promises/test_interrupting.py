"""The first Ctrl-C saves, and the second stops at once. A terminal sends each to every process of the job."""

import os
import signal
from pathlib import Path

import pytest

from support.faults import using
from support.pipelines import PIPELINES, STEPS
from support.running import LITLOOM, checkpoint, in_processes, litloom, program, wait_until

WORLD, PPO = PIPELINES[1], PIPELINES[4]
JOBS = {
    "workers": ("--data.num_workers", 2),
    "ranks": (*WORLD.on(2), "--data.num_workers", 1),
    "forked ranks": (*WORLD.on(2), "--trainer.strategy", "ddp_fork"),
}


def output():
    return Path("output.txt").read_text()


def has_ended(job):
    """Whether every process of the job has exited. Linux only."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, group, *_ = path.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        if int(group) == job.pid and state != "Z":
            return False
    return True


def test_ctrl_c_during_the_last_save_is_not_lost():
    assert litloom(*PPO.fit("run", "--trainer.max_steps", 1, *using("Interrupt"))) == 130
    assert checkpoint("run")["global_step"] == 1


def test_a_program_that_handles_ctrl_c_itself_keeps_its_handler():
    received = []
    earlier = signal.signal(signal.SIGINT, lambda *_: received.append(True))
    try:
        assert litloom(*PPO.fit("run", "--trainer.max_steps", 1, *using("Interrupt", batch=1))) == 0
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert received


@pytest.mark.slow
def test_ctrl_c_to_one_rank_makes_all_save():
    assert in_processes(2, *WORLD.fit("run", *WORLD.on(2, "fsdp"), *using("Interrupt", batch=3, rank=1))) == [130, 130]
    assert checkpoint("run")["global_step"] == 3 < STEPS


@pytest.mark.slow
@pytest.mark.parametrize("flags", JOBS.values(), ids=JOBS)
@pytest.mark.parametrize(("presses", "saved"), [(1, 3), (2, 2)])
def test_ctrl_c_in_a_terminal(flags, presses, saved):
    with program(*LITLOOM, *WORLD.fit("run", *flags, *using("Pause", step=3))) as job:
        assert wait_until(Path("paused").exists, lambda: job.poll() is None)
        os.killpg(job.pid, signal.SIGINT)
        assert wait_until(lambda: "Ctrl-C again" in output(), lambda: job.poll() is None)
        if presses == 1:
            Path("paused").unlink()
        else:
            os.killpg(job.pid, signal.SIGINT)
        assert job.wait(60) == 130
        wait_until(lambda: has_ended(job))
    assert checkpoint("run")["global_step"] == saved
    assert "Traceback" not in output()


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_environments_in_other_processes_outlive_a_signal_to_the_whole_job(sent, status):
    flags = "--data.path", "support.envs:in_processes", "--trainer.max_steps", 10**6
    with program(*LITLOOM, *PPO.fit("run", *flags)) as job:
        assert wait_until(lambda: "fit " in output(), lambda: job.poll() is None)
        os.killpg(job.pid, sent)
        assert job.wait(60) == status
        wait_until(lambda: has_ended(job))
    assert f"update {checkpoint('run')['global_step']}" in output()
    assert "Traceback" not in output()


@pytest.mark.slow
def test_ctrl_c_saves_the_demos_stage_and_starts_no_other():
    with program(*LITLOOM, "demo", "--out", "demo") as job:
        assert wait_until(Path("demo/vae/metrics.csv").exists, lambda: job.poll() is None)
        wait_until(lambda: "\n2" in Path("demo/vae/metrics.csv").read_text(), lambda: job.poll() is None)
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(60) == 130
    assert checkpoint("demo/vae")["global_step"] >= 20
    assert not Path("demo/cache").exists()


@pytest.mark.slow
def test_ctrl_c_during_the_imports_prints_one_line():
    with program(*LITLOOM, *WORLD.fit("run")) as job:
        wait_until(lambda: "libtorch" in Path(f"/proc/{job.pid}/maps").read_text())
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(60) == 130
    assert output() == "litloom: error: Interrupted.\n"
