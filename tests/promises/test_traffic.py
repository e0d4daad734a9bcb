"""What FSDP2 moves between the ranks, and that moving less changes no result."""

import json
from pathlib import Path

import pytest
import torch

from support.faults import using
from support.pipelines import PIPELINES, STEPS
from support.running import assert_identical, checkpoint, history, in_processes, litloom, weights

WORLD = next(pipeline for pipeline in PIPELINES if pipeline.name == "world")
BF16, FLOAT32 = "torch.bfloat16", "torch.float32"


def traffic(*flags):
    """Of the second update and the validation after it, for a network of three blocks."""
    short = "--trainer.max_steps", 2, "--trainer.val_check_interval", 2, "--trainer.limit_val_batches", 1
    settings = "--trainer.precision", "bf16-mixed", "--model.network.num_layers", 3, "--model.muon_lr", "null"
    command = WORLD.fit("run", *WORLD.on(2, "fsdp"), *short, *settings, *flags, *using("CountCollectives"))
    assert in_processes(2, *command) == [0, 0]
    return json.loads(Path("run/collectives.json").read_text())


def test_a_layerwise_update_gathers_in_bf16_and_reduces_once_and_a_rollout_gathers_once():
    counts = traffic("--model.layerwise", True, "--model.activation_checkpointing", True)
    assert counts["train"] == {f"gather {BF16}": 5, f"gather {FLOAT32}": 1, f"reduce {FLOAT32}": 4}
    assert counts["validate"] == {f"gather {BF16}": 2 * 3, f"gather {FLOAT32}": 2}  # The loss, and the rollout.


@pytest.mark.slow
def test_the_chunked_pass_can_gather_once_a_batch_and_reduce_once_an_update():
    held = "--trainer.strategy.keep_gathered", True, "--trainer.strategy.reduce_once", True
    counts = traffic("--model.layerwise", False, "--model.accumulate_grad_batches", 2, *held)
    assert counts["train"] == {f"gather {BF16}": 2 * 3, f"gather {FLOAT32}": 2, f"reduce {FLOAT32}": 4}


@pytest.mark.slow
@pytest.mark.supervised
@pytest.mark.parametrize("options", [["keep_gathered"], ["reduce_once"], ["keep_gathered", "reduce_once"]], ids=str)
def test_holding_weights_or_gradients_changes_no_result(pipeline, options):
    flags = *pipeline.on(2, "fsdp"), "--model.accumulate_grad_batches", 2
    held = [word for option in options for word in (f"--trainer.strategy.{option}", True)]
    assert (
        in_processes(2, *pipeline.fit("plain", *flags))
        == in_processes(2, *pipeline.fit("held", *flags, *held))
        == [0, 0]
    )
    torch.testing.assert_close(weights("held"), weights("plain"), rtol=0, atol=5e-5)


@pytest.mark.slow
@pytest.mark.supervised
def test_two_nodes_of_two_ranks_equal_one_process_and_resume_anywhere(pipeline, unbroken):
    nodes = "--config", "hsdp", "--trainer.num_nodes", 2, "--trainer.devices", 2, *pipeline.batches_of(1)
    flags = *nodes, "--checkpoint.sharded", True, "--ckpt_path", "last"
    assert in_processes(4, *pipeline.fit("whole", *flags), nodes=2) == [0] * 4
    torch.testing.assert_close(weights("whole"), weights(unbroken), rtol=0, atol=5e-5)
    norms = ([row["grad_norm"] for row in history(run) if "grad_norm" in row] for run in ("whole", unbroken))
    assert next(norms) == pytest.approx(next(norms), rel=1e-3)
    assert len(list(Path("whole/checkpoints/last.ckpt").glob("*-rank-*.pt"))) == 2

    assert in_processes(4, *pipeline.fit("run", *flags, *using("Terminate", batch=3, rank=3)), nodes=2) == [143] * 4
    assert in_processes(4, *pipeline.fit("run", *flags), nodes=2) == [0] * 4
    assert_identical(weights("run"), weights("whole"))
    assert litloom(*pipeline.fit("run", "--ckpt_path", "last", "--trainer.max_steps", STEPS + 1)) == 0
    assert checkpoint("run")["global_step"] == STEPS + 1


def test_groups_that_do_not_divide_the_ranks_are_refused(refused):
    assert "shard_over is 3" in refused(*WORLD.fit("run", "--config", "fsdp", "--trainer.strategy.shard_over", 3))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_chunked_pass_on_two_ranks_equals_the_layerwise_pass_on_one(strategy):
    assert litloom(*WORLD.fit("one")) == 0
    assert in_processes(2, *WORLD.fit("two", *WORLD.on(2, strategy), "--model.layerwise", False)) == [0, 0]
    torch.testing.assert_close(weights("two"), weights("one"), rtol=0, atol=5e-5)
