"""What a shared cluster does to a run, done from outside to real processes."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from litloom.lit_models.core.io.checkpoint import read_checkpoint
from support.data import lerobot
from support.faults import using
from support.pipelines import PIPELINES, STEPS
from support.running import (
    LITLOOM,
    assert_identical,
    checkpoint,
    children,
    finish,
    history,
    in_processes,
    litloom,
    logged_main,
    program,
    start,
    wait_until,
    weights,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")]
WORLD, RESUME = PIPELINES[1], ("--ckpt_path", "last")


def logged_lines(folder="run"):
    path = Path(folder, "metrics.csv")
    return len(path.read_text().splitlines()) if path.exists() else 0


def assert_same_run(ours, theirs):
    assert_identical(weights(ours), weights(theirs))
    assert history(ours) == history(theirs)


def other_ranks(launcher):
    """Imports start short-lived children too."""

    def is_rank(pid):
        with contextlib.suppress(OSError):
            return b"LOCAL_RANK=1" in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")

    return list(filter(is_rank, children(launcher.pid)))


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("strategy", [None, "ddp", "fsdp"])
def test_sigterm_at_random_moments_changes_no_bit(pipeline, strategy):
    """One process has loader workers, which are signalled too. Of two ranks only one is."""
    rng, count, steps = random.Random(f"{pipeline.name}{strategy}"), 1 if strategy is None else 2, 12
    flags = "--model.accumulate_grad_batches", 2, "--trainer.max_steps", steps, "--checkpoint.every_n_steps", 5
    flags += pipeline.on(2, strategy) if strategy else ("--data.num_workers", 2) * pipeline.supervised
    flags += ("--checkpoint.sharded", "true") * (strategy == "fsdp")
    assert in_processes(count, *pipeline.fit("whole", *flags)) == [0] * count
    stops = 0
    while True:
        goal, ranks = max(logged_lines(), 1) + rng.randint(1, 3), start(count, *pipeline.fit("run", *flags, *RESUME))
        if wait_until(lambda: logged_lines() >= goal, ranks[0].is_alive) and goal < steps - 4:  # noqa: B023
            time.sleep(rng.uniform(0, 0.03))
            victim = rng.choice(ranks).pid
            for pid in (victim, *children(victim)):
                subprocess.run(["sh", "-c", f"kill -TERM {pid}"], check=False)
        statuses = finish(ranks)
        if statuses == [0] * count:
            break
        assert statuses == [143] * count
        stops += 1
    assert stops >= 1
    assert_same_run("run", "whole")


def test_sigterm_to_the_real_launcher_or_to_its_child(pipeline):
    number = PIPELINES.index(pipeline)
    flags = *pipeline.on(2, ["ddp", "fsdp"][number // 2 % 2]), "--trainer.max_steps", 12, *RESUME
    with program(*LITLOOM, *pipeline.fit("run", *flags)) as launcher:
        assert wait_until(lambda: logged_lines() > 1, lambda: launcher.poll() is None)
        (child,) = other_ranks(launcher)
        os.kill(child if number % 2 else launcher.pid, signal.SIGTERM)
        assert launcher.wait(120) == 143
        wait_until(lambda: not running(child))
    assert [in_processes(2, *pipeline.fit(run, *flags)) for run in ("run", "whole")] == [[0, 0]] * 2
    assert_same_run("run", "whole")
    assert "Traceback" not in Path("output.txt").read_text()


@pytest.mark.parametrize("victim", ["alone", "launcher", "child"])
def test_sigterm_before_training_has_begun(victim):
    with program(*LITLOOM, *WORLD.fit("run", *WORLD.on(1 if victim == "alone" else 2))) as launcher:
        wait_until(lambda: victim == "alone" or other_ranks(launcher))
        time.sleep(1.5)  # The newest process is importing torch.
        others = other_ranks(launcher)
        os.kill(others[0] if victim == "child" else launcher.pid, signal.SIGTERM)
        assert launcher.wait(120) == 143
        wait_until(lambda: not any(map(running, others)))
    assert not list(Path("run").glob("checkpoints/*"))
    assert "Traceback" not in Path("output.txt").read_text()


def test_sigterm_to_one_rank_of_a_run_that_saves_nothing():
    flags = *WORLD.on(2), "--trainer.enable_checkpointing", "false", *using("Terminate", batch=2, rank=1)
    assert in_processes(2, *WORLD.fit("run", *flags)) == [143, 143]


def test_a_command_without_ranks_obeys_sigterm_inside_a_slurm_job():
    with program(*LITLOOM, "verify", "nowhere", environment={"SLURM_NTASKS": "2"}) as job:
        wait_until(lambda: "libtorch" in Path(f"/proc/{job.pid}/maps").read_text())
        job.terminate()
        assert job.wait(120) == 143
    assert Path("output.txt").read_text() == ""


def test_the_ranks_of_a_real_launch_share_one_new_folder():
    with program(*LITLOOM, *WORLD.fit("null", *WORLD.on(2))) as launcher:
        assert launcher.wait(180) == 0
    (folder,) = Path("runs").iterdir()
    assert checkpoint(folder)["global_step"] == STEPS


def kill_in_a_write(ranks, folder, rng):
    """Let a few new files pass, and SIGKILL all ranks while the next is open. Says if it was left unfinished."""

    def unfinished():
        return {Path(top, name) for top, _, names in os.walk(folder) for name in names if name.endswith(".partial")}

    old, new, wanted = unfinished(), set(), rng.randint(1, 3)
    assert wait_until(lambda: new.update(unfinished() - old) or len(new) >= wanted, ranks[0].is_alive)
    for process in ranks:
        process.kill()
    assert set(finish(ranks)) <= {-signal.SIGKILL, 1}
    return bool(unfinished() - old)


def survive_kills(pipeline, kills, count, *flags):
    rng, reached, hits = random.Random(0), 0, 0
    flags = *flags, *RESUME, "--checkpoint.every_n_steps", 1, "--checkpoint.keep_last", 2, "--trainer.max_steps"
    for _ in range(kills):
        hits += kill_in_a_write(start(count, *pipeline.fit("run", *flags, 1000)), "run/checkpoints", rng)
        steps = {path.name: read_checkpoint(path)["global_step"] for path in Path("run").glob("checkpoints/[!.]*")}
        assert steps.get("last.ckpt", 0) >= reached
        reached = steps.get("last.ckpt", 0)
    assert hits >= kills // 2
    for run in ("run", "whole"):
        assert in_processes(count, *pipeline.fit(run, *flags, reached + 2)) == [0] * count
    assert_same_run("run", "whole")
    assert not list(Path("run").rglob("*.partial"))


def test_twelve_kills_aimed_at_saves(pipeline):
    survive_kills(pipeline, 12, 1)


def test_eight_kills_aimed_at_sharded_saves():
    survive_kills(WORLD, 8, 2, *WORLD.on(2, "fsdp"), "--checkpoint.sharded", "true")


def cache_command(vae, out):
    return "cache", "--what", "latents", "--episodes", "0-59", "--height", 32, "--width", 32, "--vae", vae, "--out", out


def stored(folder):
    return {path.name: np.load(path).tobytes() for path in Path(folder).glob("latents/[!.]*")}


def test_twenty_kills_aimed_at_cache_writes(vae):
    assert litloom(*cache_command(vae, "whole")) == 0
    rng, hits, whole = random.Random(0), 0, stored("whole")
    for _ in range(20):
        hits += kill_in_a_write(start(1, *cache_command(vae, "cache")), "cache", rng)
        assert stored("cache").items() <= whole.items()
        assert all(dict(np.load(path)) for path in Path("cache").glob("controls/[!.]*"))
    assert hits >= 10
    assert litloom(*cache_command(vae, "cache")) == litloom("verify", "cache") == 0
    assert stored("cache") == whole
    assert not list(Path("cache").rglob("*.partial"))


def on_a_small_disk(kilobytes, *command):
    """Run with a file system of that size at `disk`, which is then copied to `copy`."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("mounting a small file system needs user namespaces")
    Path("disk").mkdir()
    script = f'mount -t tmpfs -o size={kilobytes}k none disk || exit 99; "$@"; status=$?; cp -r disk copy; exit $status'
    with program("unshare", "-rm", "sh", "-c", script, "sh", *LITLOOM, *command) as job:
        status = job.wait(180)
    if status == 99:
        pytest.skip("mounting a small file system is not permitted")
    output = Path("output.txt").read_text()
    assert status == 1, output
    assert "No space left on device" in output
    assert "Traceback" not in output
    assert not list(Path("copy").rglob("*.partial"))


def test_a_disk_that_really_fills_during_training(pipeline, unbroken):
    size = (unbroken / "checkpoints/last.ckpt").stat().st_size // 1024
    on_a_small_disk(2 * size + 24, *pipeline.fit("disk", "--checkpoint.keep_last", -1))
    assert 0 < checkpoint("copy")["global_step"] < STEPS
    assert litloom(*pipeline.fit("copy", *RESUME)) == 0
    assert_same_run("copy", unbroken)


def test_a_disk_that_really_fills_during_caching(vae):
    lerobot("set", lengths=(13,) * 8)
    command = "cache", "--what", "latents", "--dataset-root", "set", "--height", 64, "--width", 64, "--vae", vae
    on_a_small_disk(120, *command, "--out", "disk")
    assert litloom(*command, "--out", "whole") == 0
    assert 0 < len(stored("copy")) < 8
    assert stored("copy").items() <= stored("whole").items()
    assert litloom(*command, "--out", "copy") == 0
    assert stored("copy") == stored("whole")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_ends_the_other(pipeline, victim):
    command = pipeline.fit("run", *pipeline.on(2, ["ddp", "fsdp"][victim]), *using("Die", step=4, rank=victim))
    statuses = in_processes(2, *command, target=logged_main)
    assert (statuses[victim], statuses[1 - victim]) == (-signal.SIGKILL, 1)
    assert "litloom: error: Another rank has stopped" in Path("stderr.txt").read_text()
    assert checkpoint("run")["global_step"] == 2


@pytest.mark.supervised
def test_a_loader_worker_that_dies_ends_all_ranks(pipeline):
    flags = *pipeline.on(2), "--data.num_workers", 1, *using("Die", step=4, rank=1, worker=True)
    assert in_processes(2, *pipeline.fit("run", *flags), target=logged_main) == [1, 1]
    assert "litloom: error: A loader's worker has died" in Path("stderr.txt").read_text()
    assert checkpoint("run")["global_step"] == 2


@pytest.mark.parametrize("victim", ["launcher", "child"])
def test_a_death_before_the_ranks_have_met_leaves_nobody_waiting(victim):
    with program(*LITLOOM, *WORLD.fit("run", *WORLD.on(2))) as launcher:
        wait_until(lambda: other_ranks(launcher))
        (child,) = other_ranks(launcher)
        os.kill(child if victim == "child" else launcher.pid, signal.SIGKILL)
        assert launcher.wait(120) != 0
        wait_until(lambda: not running(child))
