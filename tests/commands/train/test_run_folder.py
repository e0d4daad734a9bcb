"""One `fit` to a folder, and what is written there."""

import errno
import json
import os
import signal
import stat
import sys
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from litloom.callbacks import Checkpointer, metrics_file
from litloom.lit_models import UserError
from litloom.lit_models.core.io import locks
from support.data import decode_video
from support.faults import using
from support.pipelines import PIPELINES
from support.running import (
    checkpoint,
    children,
    finish,
    history,
    in_processes,
    litloom,
    plain_trainer,
    program,
    start,
    wait_until,
)

WORLD, PPO = PIPELINES[1], PIPELINES[4]


@pytest.mark.parametrize("name", ["vit-h", "help", "model.help", "print_config", "a -h"])
def test_a_folders_name_is_never_taken_for_a_request_for_help(name, refused):
    assert litloom(*PPO.fit(f"runs/{name}")) == 0
    saved = Path("runs", name, "checkpoints/last.ckpt").read_bytes()
    assert "already holds checkpoints" in refused(*PPO.fit(f"runs/{name}"))
    assert "already holds checkpoints" in refused(*PPO.fit("other"), f"--trainer.default_root_dir=runs/{name}")
    assert Path("runs", name, "checkpoints/last.ckpt").read_bytes() == saved


@pytest.fixture
def running():
    """A run in `run` that waits after its first save."""
    (job,) = start(1, *WORLD.fit("run", *using("Pause", step=3), "--data.num_workers", 1))
    assert wait_until(Path("paused").exists, job.is_alive)
    yield job
    job.kill()


def test_a_second_fit_is_refused_and_other_commands_are_not(running, refused):
    config = Path("run/config.yaml").read_text()
    Path("link").symlink_to("run")
    for folder, flags in (("run", ()), ("link", ("--ckpt_path", "last"))):
        assert "Another `fit` is running" in refused(*WORLD.fit(folder, "--model.lr", 0.5, *flags))
    trainer = plain_trainer(default_root_dir="run", callbacks=[Checkpointer()], enable_checkpointing=True, max_steps=1)
    with pytest.raises(UserError, match="Another `fit`"):
        trainer.fit(WORLD.module(), DataLoader([WORLD.sample()]))
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt") == 0
    assert litloom("rollout", "--ckpt", "run/checkpoints/last.ckpt", "--out", "a.mp4") == 0
    Path("paused").unlink()
    assert finish([running]) == [0]
    assert Path("run/config.yaml").read_text() == config


def test_a_killed_run_leaves_no_lock_though_its_workers_may_outlive_it(running):
    os.kill(running.pid, signal.SIGKILL)
    running.join()
    assert litloom(*WORLD.fit("run", "--ckpt_path", "last")) == 0
    assert checkpoint("run")["global_step"] == 8


def test_a_requeued_job_waits_for_the_lock_of_the_one_before(running, monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with monkeypatch.context() as patch:
        patch.setattr(locks.time, "sleep", lambda _: (running.kill(), running.join()))
        with locks.run_lock(Path("run")):
            running.join()
    assert running.exitcode == -signal.SIGKILL


@pytest.mark.slow
def test_every_rank_of_a_second_job_is_refused():
    first = start(2, *PPO.fit("run", *PPO.on(2), *using("Pause", step=3)))
    assert wait_until(Path("paused").exists, first[0].is_alive)
    assert in_processes(2, *PPO.fit("run", *PPO.on(2), "--ckpt_path", "last")) == [2, 2]
    Path("paused").unlink()
    assert finish(first) == [0, 0]


def test_a_file_system_without_locks_gets_a_warning(monkeypatch, capsys):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.lockf", unsupported)
    assert litloom(*PPO.fit("run")) == 0
    assert capsys.readouterr().err.count("has no locks") == 1


def test_a_refused_run_leaves_no_folder(refused):
    refused(*WORLD.fit("runs/new", "--data.path", "nowhere"))
    assert not Path("runs").exists()


def test_a_colon_in_a_name_is_no_protocol():
    assert litloom(*WORLD.fit("run:1")) == 0
    assert len(decode_video(Path("run:1/media/val_0000008.mp4").absolute()))
    assert litloom("rollout", "--ckpt", "run:1/checkpoints/last.ckpt", "--out", "2026-12-25T20:55/o.mp4") == 0


def test_a_run_that_cannot_be_written_still_gets_its_scores(demo, monkeypatch, capsys):
    """Permissions would not stop root."""

    def read_only(path, mode="r", *args, open_=Path.open, **kwargs):
        if demo in path.absolute().parents and set(mode) & set("wxa+"):
            raise OSError(errno.EROFS, "Read-only file system", str(path))
        return open_(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", read_only)
    assert litloom("test", "--ckpt_path", demo / "world/checkpoints/last.ckpt") == 0
    shown = capsys.readouterr()
    assert "test/psnr" in shown.out
    assert "test_metrics.json is not written" in shown.err


def test_an_export_is_as_readable_as_any_new_file_and_has_no_key_of_lightnings(demo):
    before = os.umask(0o022)
    try:
        assert litloom("export", "--ckpt", demo / "world/checkpoints/last.ckpt", "--out", "export") == 0
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("export").rglob("*") if path.is_file()} == {0o644}
    assert '"_' not in json.dumps(json.loads(Path("export/config.json").read_text()))


def test_validation_does_not_rewrite_the_metrics(monkeypatch):
    rewrites, rewrite = [], metrics_file.MetricsFile._rewrite
    monkeypatch.setattr(metrics_file.MetricsFile, "_rewrite", lambda self: rewrites.append(rewrite(self)))
    assert litloom(*PPO.fit("run", "--trainer.max_steps", 20, "--trainer.val_check_interval", 1)) == 0
    assert [(row["step"], "loss" in row, "val/return" in row) for row in history("run")] == [
        (step, True, True) for step in range(1, 21)
    ]
    assert len(rewrites) <= 4


def test_going_back_or_starting_over_keeps_what_it_replaces():
    assert litloom(*PPO.fit("run", "--checkpoint.keep_last", -1)) == 0
    files = {name: Path("run", name).read_bytes() for name in ("checkpoints/last.ckpt", "metrics.csv")}
    assert litloom(*PPO.fit("run", "--ckpt_path", "run/checkpoints/step_0000002.ckpt", "--trainer.max_steps", 3)) == 0
    assert files == {name: Path("run/replaced_1", Path(name).name).read_bytes() for name in files}
    trainer = plain_trainer(default_root_dir="run", callbacks=[Checkpointer()], enable_checkpointing=True, max_steps=1)
    saved = Path("run/checkpoints/last.ckpt").read_bytes()
    with pytest.warns(match="had reached 3"):
        trainer.fit(PPO.module())
    assert Path("run/replaced_2/last.ckpt").read_bytes() == saved


def test_lightnings_checkpoints_of_the_same_names_get_their_own_folder():
    both = [ModelCheckpoint(filename="best", save_last=True, every_n_train_steps=1), Checkpointer()]
    with pytest.warns(match="are taken"):
        plain_trainer(default_root_dir="run", callbacks=both, enable_checkpointing=True, max_steps=1).fit(PPO.module())
    assert {path.name for path in Path("run/checkpoints/lightning").iterdir()} == {"best.ckpt", "last.ckpt"}


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux")
def test_spawned_ranks_end_with_the_process_that_holds_the_lock():
    command = "litloom", *WORLD.fit("run", *WORLD.on(2), "--trainer.strategy", "ddp_fork", *using("Pause", step=3))
    with program("sh", "-c", 'trap "" INT; exec "$@"', "sh", sys.executable, "-m", *command) as job:
        assert wait_until(Path("paused").exists, lambda: job.poll() is None)
        ranks = [Path(f"/proc/{pid}/cmdline") for pid in children(job.pid)]
        job.kill()
        assert len(ranks) >= 2
        assert wait_until(lambda: not any(rank.exists() and rank.read_bytes() for rank in ranks))


@pytest.mark.parametrize("variable", ["RANK", "SLURM_PROCID", "NODE_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"])
def test_the_ranks_of_one_job_do_not_lock_each_other_out(monkeypatch, variable):
    def byte(rank):
        monkeypatch.setenv(variable, str(rank))
        return locks._launched_rank()

    assert 0 == byte(0) != byte(1)
