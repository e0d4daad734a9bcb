"""More ranks, more nodes, other launchers, and checkpoints in shards."""

import json
import sys
from pathlib import Path

import pytest
import torch

from support.faults import using, watched
from support.pipelines import PIPELINES, STEPS
from support.running import (
    assert_identical,
    checkpoint,
    free_port,
    history,
    in_processes,
    litloom,
    logged_main,
    program,
    weights,
)

WORLD, RESUME, SHARDED = PIPELINES[1], ("--ckpt_path", "last"), ("--checkpoint.sharded", "true")
UNEVEN = {
    "video_vae": ("--data.room_episodes", 10, "--data.val_fraction", 0.5),
    "world": ("--data.room_episodes", 10, "--data.val_fraction", 0.5),
    "memory_lm": ("--data.recall_documents", 5),
    "detector": ("--data.val_fraction", 0.4),
}


def assert_as_one_process(pipeline, folder, unbroken, ranks):
    for rank in range(1, ranks):
        assert_identical(watched(folder, rank)["weights"], watched(folder, 0)["weights"])
    assert [row["step"] for row in history(folder)] == list(range(1, STEPS + 1))
    if pipeline.supervised:
        torch.testing.assert_close(weights(folder), weights(unbroken), rtol=0, atol=2e-5)
        for ours, theirs in zip(history(folder), history(unbroken), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_four_ranks_equal_one_process(pipeline, unbroken, strategy):
    assert in_processes(4, *pipeline.fit("run", *pipeline.on(4, strategy), *using("Watch"))) == [0] * 4
    assert_as_one_process(pipeline, "run", unbroken, 4)


@pytest.mark.slow
def test_two_nodes_under_torchrun_equal_one_process(pipeline, unbroken):
    strategy = ["fsdp", "ddp"][PIPELINES.index(pipeline) % 2]
    where = "--nnodes", 2, "--nproc-per-node", 1, "--master-addr", "127.0.0.1", "--master-port", free_port()
    flags = *pipeline.on(2, strategy), "--trainer.devices", 1, "--trainer.num_nodes", 2, *SHARDED, *using("Watch")

    def node(number):
        torchrun = sys.executable, "-m", "torch.distributed.run", *where, "--node-rank", number
        return program(*torchrun, "-m", "litloom", *pipeline.fit("run", *flags))

    with node(0) as first, node(1) as second:
        assert [first.wait(240), second.wait(60)] == [0, 0], Path("output.txt").read_text()
    assert_as_one_process(pipeline, "run", unbroken, 2)


@pytest.mark.slow
def test_a_run_moves_between_numbers_of_ranks_and_kinds_of_checkpoint(pipeline, unbroken):
    """A file from one process, shards from four and from two, and then whole weights from DDP."""
    for ranks, strategy, steps in ((1, "ddp", 2), (4, "fsdp", 4), (2, "fsdp", 6), (2, "ddp", 8)):
        flags = *pipeline.on(ranks, strategy), *SHARDED, *RESUME, "--trainer.max_steps", steps
        assert in_processes(ranks, *pipeline.fit("run", *flags), target=logged_main) == [0] * ranks
        assert checkpoint("run")["global_step"] == steps
    assert "Resuming on 2 rank(s) a run that had 4" in Path("stderr.txt").read_text()
    assert [row["step"] for row in history("run")] == list(range(1, STEPS + 1))
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
    assert Path("run/checkpoints/last.ckpt").is_file()
    if pipeline.supervised:
        torch.testing.assert_close(weights("run"), weights(unbroken), rtol=0, atol=2e-5)


@pytest.mark.slow
def test_three_ranks_score_each_sample_once(pipeline, unbroken):
    """A sample that was counted twice, or left out, would move the means."""
    flags = "--ckpt_path", unbroken / "checkpoints/last.ckpt", *UNEVEN.get(pipeline.name, ())
    command = "validate", *flags, *using("Scores"), "--trainer.default_root_dir"
    Path("one").mkdir(), Path("three").mkdir()
    assert litloom(*command, "one", *pipeline.batches_of(1)) == 0
    assert in_processes(3, *command, "three", "--trainer.devices", 3, *pipeline.batches_of(2)) == [0] * 3
    one, three = (json.loads(Path(folder, "validate.json").read_text()) for folder in ("one", "three"))
    assert three == pytest.approx(one, rel=1e-4, nan_ok=True)


@pytest.mark.parametrize("trained", [pytest.param(p, id=p.name) for p in PIPELINES if p.supervised])
@pytest.mark.slow
def test_a_sharded_checkpoint_survives_a_full_disk_and_serves_wherever_a_file_does(trained, refused):
    fsdp, path = trained.on(2, "fsdp"), Path("run/checkpoints/last.ckpt")
    assert in_processes(2, *trained.fit("whole", *fsdp)) == [0, 0]
    command = trained.fit("run", *fsdp, *SHARDED, *RESUME)
    assert in_processes(2, *command, *using("FillDisk", step=6, kill=False, rank=1)) == [1, 1]
    assert (checkpoint("run")["global_step"], len(list(path.iterdir()))) == (4, 3)
    Path("run/checkpoints/best.ckpt/killed-rank-0.pt").touch()
    assert in_processes(2, *command, "--checkpoint.monitor", "null") == [0, 0]
    assert_identical(weights("run"), weights("whole"))
    assert not list(Path("run").rglob("killed-*"))

    shards = sorted(path.glob("*-rank-*.pt"))
    assert max(shard.stat().st_size for shard in shards) < 0.6 * Path("whole/checkpoints/last.ckpt").stat().st_size
    assert all(torch.load(file, weights_only=True) for file in path.iterdir())
    assert_identical(dict(type(trained.module()).from_pretrained(path).state_dict()), weights("whole"))
    assert litloom("export", "--ckpt", path, "--out", "export") == 0
    assert litloom("validate", "--ckpt_path", path, "--trainer.enable_checkpointing", "false") == 0
    assert litloom(*trained.fit("next", "--model.init_from", path, "--trainer.max_steps", 1)) == 0
    shards[1].unlink()
    assert f"{shards[1]} does not exist" in refused("test", "--ckpt_path", path)


@pytest.mark.slow
def test_the_slurm_script_requeues_a_job_that_was_stopped():
    """Stand-ins for SLURM's two commands start the tasks as it would, and note the requeue."""
    Path("bin").mkdir()
    srun = """shift; for rank in 0 1; do SLURM_PROCID=$rank SLURM_LOCALID=$rank "$@" & tasks="$tasks $!"; done
worst=0; for task in $tasks; do wait $task; status=$?; [ $status -gt $worst ] && worst=$status; done; exit $worst"""
    for name, text in (("srun", srun), ("scontrol", 'echo "$@" >> requeued')):
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    job = {"JOB_ID": 7, "JOB_NAME": "train", "JOB_NUM_NODES": 1, "NTASKS": 2, "NTASKS_PER_NODE": 2, "NODEID": 0}
    environment = {f"SLURM_{key}": str(value) for key, value in job.items()} | {"MASTER_ADDR": "127.0.0.1"}
    environment["PATH"] = f"{Path('bin').absolute()}:{Path(sys.executable).parent}:/usr/bin:/bin"
    script = Path(__file__).parents[2] / "examples/train.sbatch"
    for status in (143, 0):
        flags = WORLD.fit("mine", "--config", "fsdp", *using("Terminate", batch=5, rank=1))[1:]
        with program("bash", script, *flags, environment=environment | {"MASTER_PORT": str(free_port())}) as batch:
            assert batch.wait(180) == status, Path("output.txt").read_text()
    assert Path("requeued").read_text() == "requeue 7\n"
    assert [row["step"] for row in history("mine")] == list(range(1, STEPS + 1))
