"""`ddp_spawn` and `ddp_notebook` hand the trained module back, and whatever they send to a worker can be pickled."""

import multiprocessing
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from support.faults import Spy, using
from support.pipelines import PIPELINES, STEPS, train_in_workers
from support.running import assert_identical, checkpoint, in_processes, litloom, plain_trainer, weights


@pytest.mark.parametrize("strategy", ["ddp_notebook", pytest.param("ddp_spawn", marks=pytest.mark.slow)])
def test_the_calling_process_gets_every_trained_tensor(pipeline, strategy):
    assert in_processes(1, pipeline.name, strategy, target=train_in_workers) == [0]
    (saved,) = Path("checkpoints").glob("*.ckpt")
    assert_identical(torch.load("returned.pt"), torch.load(saved)["state_dict"])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp_fork", "ddp_spawn"])
def test_the_command_line_trains_stops_and_resumes_in_workers_as_under_ddp(pipeline, strategy):
    assert in_processes(2, *pipeline.fit("ddp", *pipeline.on(2))) == [0, 0]
    fit = pipeline.fit("run", *pipeline.on(2), "--trainer.strategy", strategy, "--ckpt_path", "last")
    assert in_processes(1, *fit, *using("Terminate", batch=3, rank=1)) == [143]
    assert checkpoint("run")["global_step"] == 3
    assert in_processes(1, *fit) == [0]
    assert_identical(weights("run"), weights("ddp"))


def test_modules_and_data_modules_can_be_pickled_after_fit(pipeline):
    assert litloom(*pipeline.fit("run", *using("Spy"))) == 0
    trainer, score = Spy.last.trainer, f"val/{pipeline.score}"
    module, data = (pickle.loads(pickle.dumps(part)) for part in (Spy.last.module, trainer.datamodule))
    assert_identical(module.state_dict(), weights("run"))
    (scores,) = plain_trainer().validate(module, datamodule=data, verbose=False)
    assert trainer.global_step == STEPS
    assert scores[score] == pytest.approx(trainer.callback_metrics[score].item(), rel=1e-4)


def test_no_loader_worker_outlives_fit():
    others = set(multiprocessing.active_children())
    assert litloom(*PIPELINES[1].fit("run", *using("Spy"), "--data.num_workers", 1)) == 0
    assert Spy.last.trainer.datamodule.num_workers == 1
    assert set(multiprocessing.active_children()) <= others


def test_what_a_plain_trainer_saved_loads_exports_and_resumes(pipeline):
    module, loader = pipeline.module(), DataLoader([pipeline.sample()]) if pipeline.supervised else None
    (trainer := plain_trainer(max_steps=2)).fit(module, loader)
    trainer.save_checkpoint("plain.ckpt")
    assert litloom("export", "--ckpt", "plain.ckpt", "--out", "export") == 0
    paths = ["plain.ckpt", "export"]
    if pipeline.name == "distill":  # Its export is a plain world model, which test_distilled_models.py opens.
        paths.remove("export")
    for path in paths:
        loaded = type(module).from_pretrained(path).state_dict()
        assert_identical(loaded, {key: module.state_dict()[key] for key in loaded})
    torch.manual_seed(0)  # The policy's detector must be the same.
    (trainer := plain_trainer(max_steps=3)).fit(pipeline.module(), loader, ckpt_path="plain.ckpt")
    assert trainer.global_step == 3
