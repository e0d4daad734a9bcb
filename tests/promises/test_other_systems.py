"""Real runs under the rules of Windows, and with the loader workers of macOS and Windows, which are spawned."""

import io
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

from litloom.callbacks.metrics_file import MetricsFile
from litloom.commands.process import print_any_text
from litloom.lit_models import UserError
from litloom.lit_models.core.io.atomic import atomic_write, remove_leftovers
from litloom.lit_models.core.io.locks import join_jobs, run_lock
from litloom.lit_models.core.quoting import command_line
from support.faults import using
from support.hand import hand_robot
from support.pipelines import PIPELINES
from support.running import assert_identical, checkpoint, history, in_processes, litloom, weights
from support.windows import on_windows, spawning_main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in reads /proc")
RELEASED = Path(__file__).parents[1] / "released/v1"


@pytest.fixture
def windows():
    with on_windows() as held:
        yield held


def test_the_stand_in_refuses_what_windows_refuses(windows):
    torch.save(torch.ones(3), "mapped")
    mapped = torch.load("mapped", mmap=True)
    Path("free").touch()
    with Path("open").open("wb"):
        for name in ("open", "mapped"):
            for change in (Path(name).unlink, lambda name=name: Path("free").replace(name)):
                with pytest.raises(PermissionError):
                    change()
    del mapped
    with pytest.raises(FileExistsError):
        Path("free").rename("mapped")
    with pytest.raises(OSError, match="Invalid"):
        Path("12:30").mkdir()
    Path("free").replace("mapped")


@pytest.mark.slow
def test_a_run_resumes_over_its_own_checkpoint_and_is_exported(pipeline, unbroken, windows):
    fit = pipeline.fit("run", "--ckpt_path", "last", "--checkpoint.keep_last", 1)
    assert [litloom(*fit, *using("Interrupt", batch=3)), litloom(*fit)] == [130, 0]
    assert_identical(weights("run"), weights(unbroken))
    assert history("run") == history(unbroken)
    assert not list(Path("run").rglob("*.partial"))
    if not pipeline.config:
        assert litloom("export", "--ckpt", "run/checkpoints/last.ckpt", "--out", "export") == 0


def test_a_released_run_resumes_over_its_checkpoint_and_ctrl_c_saves_it(windows, capfd):
    Path("run/checkpoints").mkdir(parents=True)
    shutil.copy(RELEASED / "ppo.ckpt", "run/checkpoints/last.ckpt")
    step = checkpoint("run")["global_step"]
    fit = "fit", "--ckpt_path", "run/checkpoints/last.ckpt", "--trainer.max_steps", step + 9
    assert litloom(*fit, *using("Interrupt", batch=1)) == 130
    assert f"Ctrl-C: saved update {step + 1}" in capfd.readouterr().out
    assert litloom(*fit, *using("Interrupt", batch=1, times=2)) == 130
    assert checkpoint("run")["global_step"] == step + 1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.slow
def test_the_demo_runs_again_on_the_same_data_and_on_other_data(windows, capsys):
    command = "demo", "--preset", "tiny", "--dataset-root", hand_robot(Path("my röbot")), "--out", "a b"
    assert litloom(*command) == 0
    assert 'litloom play --ckpt "a b/model"' in capsys.readouterr().out
    assert litloom(*command) == 0
    assert litloom(*command, "--episodes", "1-5") == 0
    assert litloom("verify", "a b/cache") == 0
    assert litloom("predict", "--ckpt_path", "a b/vae/checkpoints/last.ckpt") == 0
    assert not list(Path().rglob("*.partial"))


@pytest.mark.slow
def test_a_recording_is_cached_and_a_damaged_episode_is_cached_again(vae, windows):
    assert litloom("record", "--env", "litloom.lit_models.ppo.catch:Catch", "--episodes", 2, "--out", "set") == 0
    cache = "cache", "--what", "latents", "--dataset-root", "set", "--vae", vae, "--out", "cache", "--mode", "clip"
    assert litloom(*cache, "--height", 32, "--width", 32) == 0
    Path("cache/controls/episode_000001.npz").write_bytes(b"")
    assert litloom(*cache, "--height", 32, "--width", 32) == 0
    assert litloom("verify", "cache") == 0


def test_a_memory_is_saved_over_the_file_that_it_came_from(windows):
    Path("notes.txt").write_text("The key is in the blue teapot. " * 3)
    command = "generate", "--ckpt", RELEASED / "memory_lm.ckpt", "--remember", "notes.txt", "--save-memory", "memory"
    assert litloom(*command) == 0
    before = Path("memory").read_bytes()
    Path("notes.txt").write_text("The map is under the stairs. " * 3)
    assert litloom(*command, "--memory", "memory") == 0
    assert Path("memory").read_bytes() != before


def test_a_second_run_is_refused_and_a_run_that_wrote_nothing_leaves_no_folder(windows):
    with run_lock(Path("runs/a"), rank=0), pytest.raises(UserError, match="Another `fit`"):
        run_lock(Path("runs/a"), rank=0).__enter__()
    assert not Path("runs").exists()


def test_a_job_is_alone_only_when_all_others_have_left(windows):
    first, first_is_alone = join_jobs(Path(".jobs"))
    second, second_is_alone = join_jobs(Path(".jobs"))
    first.close()
    third, third_is_alone = join_jobs(Path(".jobs"))
    second.close()
    third.close()
    last, last_is_alone = join_jobs(Path(".jobs"))
    last.close()
    assert [first_is_alone, second_is_alone, third_is_alone, last_is_alone] == [True, False, False, True]


def test_a_killed_writers_file_is_removed_and_one_that_awaits_its_renaming_is_kept(windows):
    Path(".old.partial").touch()
    Path(".new.partial").touch()
    os.utime(".old.partial", (0, 0))
    remove_leftovers(Path())
    assert [path.name for path in Path().glob("*.partial")] == [".new.partial"]


def test_a_save_waits_for_a_program_that_is_reading_the_old_file(windows, monkeypatch):
    windows.add(Path("a").absolute())
    monkeypatch.setattr("time.sleep", lambda _: windows.clear())
    with atomic_write(Path("a")) as file:
        file.write(b"new")
    assert Path("a").read_bytes() == b"new"


def test_metrics_that_are_open_in_a_spreadsheet_stop_nothing_and_lose_no_row(windows):
    logger = MetricsFile(Path.cwd())
    logger.log_metrics({"loss": 1}, 1)
    windows.add(logger.path)
    with pytest.warns(UserWarning, match="open in another program"):
        logger.log_metrics({"loss": 2}, 2)
    logger.log_metrics({"loss": 3, "lr": 1}, 3)
    windows.clear()
    logger.finalize("success")
    assert [row["loss"] for row in history(".")] == [1, 2, 3]


def test_a_name_that_windows_forbids_gets_one_message(windows, refused):
    assert "a name that this disk allows" in refused(*PIPELINES[4].fit("what?"))


def test_output_that_goes_to_a_file_holds_any_text(windows, monkeypatch):
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    monkeypatch.setattr(sys, "stderr", sys.stdout)
    print_any_text()
    print("σ 猫", end="")
    assert sys.stdout.buffer.getvalue().decode() == "σ 猫"


def test_a_printed_command_can_be_pasted_into_the_systems_shell():
    words = [r"C:\runs\demo", r"C:\my runs\it's", "0,3-5", "a&b", "$HOME's"]
    assert shlex.split(command_line(*words)) == words
    with on_windows():
        assert command_line(*words) == r"""C:\runs\demo "C:\my runs\it's" "0,3-5" "a&b" '$HOME''s'"""


@pytest.mark.slow
@pytest.mark.supervised
def test_spawned_loader_workers_change_no_bit(pipeline, unbroken):
    fit = pipeline.fit("run", "--data.num_workers", 1)
    assert in_processes(1, *fit, target=spawning_main) == [0]
    assert_identical(weights("run"), weights(unbroken))
