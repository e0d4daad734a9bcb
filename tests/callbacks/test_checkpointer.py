import os
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.demos import BoringModel

from litloom.callbacks import Checkpointer, checkpointer
from support.faults import using
from support.pipelines import PIPELINES
from support.running import checkpoint, litloom, plain_trainer

WORLD, DETECTOR = PIPELINES[1], PIPELINES[3]


def fit(steps, resume=None, **settings):
    """The update in each checkpoint afterwards, on a module that knows nothing of litloom."""
    saver = Checkpointer(**settings)
    trainer = plain_trainer(max_steps=steps, callbacks=[saver], enable_checkpointing=True, limit_val_batches=0)
    trainer.fit(BoringModel(), ckpt_path=resume)
    return {path.name: torch.load(path)["global_step"] for path in Path("checkpoints").iterdir()}


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize(("keep", "kept"), [(0, []), (2, [6, 7]), (-1, [2, 4, 6, 7])])
def test_retention_keeps_the_latest_saves(keep, kept, links, monkeypatch):
    if not links:
        monkeypatch.setattr(os, "link", lambda *_: os.close(-1))
    assert fit(7, every_n_steps=2, keep_last=keep) == {"last.ckpt": 7} | {f"step_{n:07d}.ckpt": n for n in kept}


def test_retention_spares_a_users_own_files_and_the_future_of_a_run_that_went_back():
    fit(8, every_n_steps=2, keep_last=-1)
    Path("checkpoints/step_0000004.ckpt").rename("checkpoints/step_0000004_good.ckpt")
    after = fit(6, "checkpoints/step_0000002.ckpt", every_n_steps=3, keep_last=1)
    assert after == {"last.ckpt": 6, "step_0000004_good.ckpt": 4, "step_0000006.ckpt": 6, "step_0000008.ckpt": 8}


def test_the_clock_counts_from_the_last_save_of_any_kind(monkeypatch):
    minutes = count()  # It is read once an update, and once more after a save.
    monkeypatch.setattr(checkpointer, "time", SimpleNamespace(monotonic=lambda: 60 * next(minutes)))
    assert sorted(set(fit(12, every_n_steps=7, every_n_minutes=3, keep_last=-1).values())) == [3, 6, 7, 10, 12]


def test_going_back_to_an_earlier_checkpoint_keeps_the_better_best():
    fit = DETECTOR.fit("run", "--checkpoint.keep_last", -1, "--trainer.val_check_interval", 2)
    assert litloom(*fit) == 0
    assert litloom(*fit, "--ckpt_path", "run/checkpoints/step_0000002.ckpt", "--trainer.max_steps", 4) == 0
    assert (checkpoint("run")["global_step"], checkpoint("run", "best")["global_step"]) == (4, 8)


def test_a_validation_with_nothing_held_out_delays_no_save():
    nothing = "--data.val_fraction", 0, "--trainer.val_check_interval", 1
    assert litloom(*WORLD.fit("run", *nothing, *using("Terminate", batch=2))) == 143
    assert checkpoint("run")["global_step"] == 2
