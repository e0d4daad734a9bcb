"""Promises 3 and 4, and the others on two real gloo ranks."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy

from litloom.lit_models import UserError
from support.faults import using, watched
from support.pipelines import PIPELINES, STEPS
from support.running import assert_identical, checkpoint, history, in_processes, litloom, logged_main, weights

STRATEGIES = pytest.mark.parametrize("strategy", ["ddp", "fsdp"])


def with_both_strategies():
    """A quick pipeline is quick under one strategy, and the strategies take turns."""
    cases = []
    for number, pipeline in enumerate(PIPELINES):
        for turn, strategy in enumerate(["ddp", "fsdp"]):
            is_quick = turn == number % 2 and not pipeline.is_slow
            marks = [] if is_quick else [pytest.mark.slow]
            cases.append(pytest.param(pipeline, strategy, id=f"{pipeline.name}-{strategy}", marks=marks))
    return cases


@pytest.mark.parametrize(("pipeline", "strategy"), with_both_strategies(), indirect=["pipeline"])
def test_two_ranks_equal_one_process_and_resume_exactly(pipeline, unbroken, strategy):
    assert in_processes(2, *pipeline.fit("whole", *pipeline.on(2, strategy), *using("Watch")), target=logged_main) == [
        0,
        0,
    ]
    first, second = watched("whole", 0), watched("whole", 1)
    assert_identical(first["weights"], second["weights"])
    assert_identical(first["weights"][STEPS], {k: v for k, v in weights("whole").items() if k != "temperatures"})
    shards = strategy == "fsdp" and pipeline.supervised
    assert max(first["share"], second["share"]) < 0.56 if shards else first["share"] == 1
    assert ("runs as under DDP" in Path("stderr.txt").read_text()) == (strategy == "fsdp" and not shards)
    if pipeline.supervised:
        torch.testing.assert_close(weights("whole"), weights(unbroken), rtol=0, atol=2e-5)
        for ours, theirs in zip(history("whole"), history(unbroken), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)

    # Only the second rank is signalled, before the VAE's discriminator has ever stepped.
    broken = pipeline.fit("broken", *pipeline.on(2, strategy), "--ckpt_path", "last")
    assert in_processes(2, *broken, *using("Terminate", batch=3, rank=1)) == [143, 143]
    assert checkpoint("broken")["global_step"] == 3
    assert in_processes(2, *broken) == [0, 0]
    assert_identical(weights("broken"), weights("whole"))
    assert history("broken") == history("whole")

    # The language model's test starts from an empty bank, and PPO's from other seeds, so `validate` is compared.
    for command in ("test", "validate"):
        assert (
            litloom(command, "--ckpt_path", "whole/checkpoints/last.ckpt", *pipeline.batches_of(4), *using("Scores"))
            == 0
        )
    key = f"val/{pipeline.score}"
    assert json.loads(Path("whole/validate.json").read_text())[key] == pytest.approx(
        history("whole")[-1][key], rel=1e-4
    )
    assert math.isfinite(json.loads(Path("whole/test_metrics.json").read_text())[f"test/{pipeline.score}"])
    assert litloom("export", "--ckpt", "whole/checkpoints/last.ckpt", "--scores", "whole", "--out", "export") == 0
    assert "measured these scores" in Path("export/README.md").read_text()


@pytest.mark.slow
@STRATEGIES
def test_nan_on_one_rank_skips_the_update_on_both_in_bf16_with_accumulation(pipeline, strategy):
    mixed = "--trainer.precision", "bf16-mixed", "--model.accumulate_grad_batches", 2
    poison = using("Poison", key=pipeline.input_key, first=6, last=6, rank=1, gradient=strategy == "fsdp")
    assert in_processes(2, *pipeline.fit("run", *pipeline.on(2, strategy), *mixed, *poison, *using("Watch"))) == [
        0,
        0,
    ]
    after = watched("run", 0)["weights"]
    assert_identical(after, watched("run", 1)["weights"])
    assert_identical(after[6], after[5])
    assert any(not torch.equal(after[7][key], after[6][key]) for key in after[6])


@pytest.mark.slow
@pytest.mark.supervised
def test_lightnings_own_model_parallel_strategy_works_and_its_default_mesh_is_refused(pipeline, unbroken, capfd):
    def strategy(**sizes):
        init_args = {"save_distributed_checkpoint": False, **sizes}
        value = json.dumps({"class_path": "ModelParallelStrategy", "init_args": init_args})
        return "--trainer.strategy", value, "--trainer.devices", 2, "--data.batch_size", 2

    assert in_processes(2, *pipeline.fit("refused", *strategy())) == [2, 2]
    assert in_processes(2, *pipeline.fit("run", *strategy(data_parallel_size=2, tensor_parallel_size=1))) == [0, 0]
    torch.testing.assert_close(weights("run"), weights(unbroken), rtol=0, atol=2e-5)


def test_fsdp1_is_refused_with_the_setting_to_use(pipeline):
    module, on_gpus = pipeline.module(), SimpleNamespace(strategy=FSDPStrategy(), state=SimpleNamespace(fn="fit"))
    on_gpus.lightning_module, on_gpus.max_epochs = module, None
    with pytest.raises(UserError, match="FSDP2Strategy"):
        module.trainer = on_gpus
