"""Promise 9: other people's trainers, loaders and networks."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from support.running import assert_identical, history, plain_trainer


@pytest.mark.supervised
def test_it_learns_under_a_plain_trainer_and_loads_again(pipeline):
    module, loader = pipeline.module(lr=3e-3), DataLoader([pipeline.sample() for _ in range(2)], batch_size=2)
    (before,) = plain_trainer().validate(module, loader, verbose=False)
    saver = ModelCheckpoint("saved", monitor="val/loss")
    settings = {"callbacks": [saver], "enable_checkpointing": True, "logger": CSVLogger(".", "logs", "")}
    trainer = plain_trainer(max_epochs=20, check_val_every_n_epoch=10, log_every_n_steps=5, **settings)
    trainer.fit(module, loader, loader)
    assert trainer.global_step == 20
    assert [row["step"] for row in history("logs") if pipeline.loss in row] == [1, 5, 10, 15, 20]
    loaded = type(module).load_from_checkpoint(saver.best_model_path, weights_only=True)
    (after,) = plain_trainer().validate(loaded, loader, verbose=False)
    assert after["val/loss"] == pytest.approx(saver.best_model_score.item())
    if pipeline.name != "distill":  # It learns from its teacher, and test_distillation_mixture.py shows that.
        assert after["val/loss"] < 0.95 * before["val/loss"]


@pytest.mark.supervised
def test_it_is_built_and_saved_without_a_trainer(pipeline):
    settings = {"disc_weight": 0} if pipeline.name == "video_vae" else {}
    module = pipeline.module(**settings)
    batch = next(iter(DataLoader([pipeline.sample()])))
    module.build(batch)
    module.save_checkpoint("saved.ckpt")
    assert_identical(type(module).from_pretrained("saved.ckpt").state_dict(), module.state_dict())


def test_it_builds_with_no_arguments(pipeline):
    module = type(example := pipeline.module())()
    if pipeline.name == "intervention":  # It never makes up a detector.
        module.use(example.detector, train=[{"user_input": "a", "ai_response": "b", "risk_level": 0}])
    if pipeline.name == "objects":  # Its batches' poses mean nothing without their scene.
        module.use(example.scene)
    if pipeline.name == "distill":  # It never makes up a teacher.
        module = type(example)(example.hparams.teacher, consistency_steps=1)
    trainer = plain_trainer(max_steps=6 if pipeline.name == "intervention" else 2)
    trainer.fit(module, DataLoader([pipeline.sample()]) if pipeline.supervised else None)
    assert trainer.callback_metrics[pipeline.loss].isfinite()
    assert sum(parameter.numel() for parameter in module.parameters()) < 1e6


@pytest.mark.supervised
def test_dropout_in_a_network_resumes_exactly_whatever_the_new_processs_seed(pipeline):
    loader = DataLoader([pipeline.sample() for _ in range(2)])

    def train(seed, steps, resume=None):
        seed_everything(seed, verbose=False)
        module = pipeline.module()
        if module.network is None:  # Its layers come from the data.
            module.build(next(iter(loader)))
        layer = next(layer for layer in module.network.modules() if isinstance(layer, nn.Linear))
        layer.register_forward_hook(lambda _, __, output: nn.functional.dropout(output, 0.5))
        trainer = plain_trainer(max_steps=steps)
        trainer.fit(module, loader, ckpt_path=resume)
        trainer.save_checkpoint(f"{steps}.ckpt")
        return module.state_dict()

    whole = train(0, 4)
    train(0, 2)
    assert_identical(train(1, 4, "2.ckpt"), whole)


def test_importing_changes_no_global_state_and_needs_no_optional_package():
    script = """
import logging, os, random, signal, sys, warnings
import lightning, numpy, torch, torchmetrics, torch.distributed.fsdp, torch.distributed.tensor

def state():
    return (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist(), dict(os.environ),
        torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(), list(warnings.filters),
        torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark, signal.getsignal(signal.SIGTERM),
        list(logging.root.handlers), list(sys.path))

before, loaded = state(), set(sys.modules)
import litloom.lit_models
assert not {"av", "diffusers", "gymnasium", "jsonargparse", "peft", "wandb"} & (set(sys.modules) - loaded)
import litloom.callbacks, litloom.cli, litloom.datamodules
assert state() == before
assert not {"callbacks", "cli", "datamodules", "wandb"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_training_leaves_the_global_generator_to_the_host(pipeline):
    module, samples = pipeline.module(), [pipeline.sample()]
    before = torch.get_rng_state()
    plain_trainer(max_steps=2).fit(module, DataLoader(samples, generator=torch.Generator()))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_run_that_failed_in_a_batch_never_touches_the_generator_later(pipeline):
    def fail():
        trainer = plain_trainer(max_steps=1, callbacks=[LambdaCallback(on_before_optimizer_step=lambda *_: 1 / 0)])
        with pytest.raises(ZeroDivisionError):
            trainer.fit(pipeline.module(), DataLoader([pipeline.sample()]))

    fail()
    before = torch.manual_seed(5).get_state()
    gc.collect()
    assert torch.equal(torch.get_rng_state(), before)


def test_lightnings_own_checkpoints_are_named_after_their_step(pipeline):
    loader, saver = (
        DataLoader([pipeline.sample() for _ in range(3)]),
        ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1),
    )
    plain_trainer(max_steps=8, callbacks=[saver], enable_checkpointing=True).fit(pipeline.module(), loader, loader)
    assert {path.stem: torch.load(path)["global_step"] for path in Path().glob("*.ckpt")} == {
        f"step={n}": n for n in (2, 4, 6, 8)
    }
