"""Promises 1, 2 and 8: what an update is, at every precision, and when one is skipped."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from support.faults import Watch, using, watched
from support.pipelines import STEPS
from support.running import assert_identical, checkpoint, history, litloom, plain_trainer, weights

PRECISIONS = ["32", "bf16-mixed", "16-mixed"]


def precise(precision, scale=256.0):
    if precision == "16-mixed":  # The plain flag falls back to bf16 on a CPU.
        return {"plugins": MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", init_scale=scale))}
    return {"precision": precision}


class Gradients(Callback):
    """The gradient that each optimiser really steps on."""

    def on_train_start(self, trainer, module):
        self.seen = []
        for optimizer in trainer.optimizers:
            optimizer.register_step_pre_hook(self.record)

    def record(self, optimizer, *_):
        self.seen.append(torch.cat([p.grad.flatten() for group in optimizer.param_groups for p in group["params"]]))


def first_gradients(pipeline, precision, batch_size=4, **settings):
    torch.manual_seed(0)
    module, samples, gradients = pipeline.module(**settings), [pipeline.sample() for _ in range(4)], Gradients()
    plain_trainer(max_steps=1, callbacks=[gradients], **precise(precision)).fit(module, DataLoader(samples, batch_size))
    assert len(gradients.seen) == (len(module.optimizer_configs()) if pipeline.supervised else 1)
    return gradients.seen


def test_steps_schedules_and_intervals_all_count_updates(pipeline, unbroken, monkeypatch):
    saves, original = [], torch.save
    monkeypatch.setattr(torch, "save", lambda state, file: (saves.append(state["global_step"]), original(state, file)))
    assert litloom(*pipeline.fit("run", "--model.accumulate_grad_batches", 3)) == 0
    rows = history("run")
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    assert [row["step"] for row in rows if f"val/{pipeline.score}" in row] == [4, 8]
    assert sorted(set(saves)) == [2, 4, 6, 8]
    assert [row.get("lr") for row in rows] == [row.get("lr") for row in history(unbroken)]
    batches = checkpoint("run")["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["processed"]
    assert batches == (3 * STEPS if pipeline.supervised else STEPS)


@pytest.mark.parametrize(
    "flag",
    [pytest.param("--model.accumulate_grad_batches", marks=pytest.mark.slow), "--trainer.accumulate_grad_batches"],
)
def test_accumulating_equals_one_large_batch(pipeline, flag):
    # The VAE's adaptive weight is a ratio of each batch's own gradients, so it is left out.
    plain = ("--model.disc_warmup", STEPS) if pipeline.name == "video_vae" else ()
    plain += ("--model.dropout", 0) * (pipeline.name == "intervention")
    assert litloom(*pipeline.fit("large", *plain)) == 0
    halves = pipeline.batches_of(2) or ("--model.batch_size", 8)
    halves += ("--model.bc_batch_size", 32) * (pipeline.name == "intervention")
    assert litloom(*pipeline.fit("small", *plain, *halves, flag, 2)) == 0
    torch.testing.assert_close(weights("small"), weights("large"), rtol=0, atol=2e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_accumulated_gradients_are_unscaled_at_every_precision(pipeline, precision):
    exact = first_gradients(pipeline, "32", 2, gradient_clip_val=None, accumulate_grad_batches=2)
    mixed = first_gradients(pipeline, precision, 2, gradient_clip_val=None, accumulate_grad_batches=2)
    whole = first_gradients(pipeline, precision, 4, gradient_clip_val=None)
    for ours, reference in zip(mixed, exact, strict=True):
        assert (ours - reference).norm() <= 0.2 * reference.norm()
    assert (mixed[-1] - whole[-1]).norm() <= 0.02 * whole[-1].norm()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_optimiser_is_clipped_at_every_precision(pipeline, precision):
    for gradient in first_gradients(pipeline, precision, gradient_clip_val=1e-3):
        assert gradient.norm().item() == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.supervised
def test_validation_inside_an_accumulation_changes_nothing(pipeline):
    def train(**settings):
        torch.manual_seed(0)
        module, loader = pipeline.module(accumulate_grad_batches=2), DataLoader([pipeline.sample() for _ in range(4)])
        plain_trainer(max_steps=2, num_sanity_val_steps=0, **settings).fit(module, loader, loader)
        return {key: tensor for key, tensor in module.state_dict().items() if key != "temperatures"}

    assert_identical(train(val_check_interval=1, limit_val_batches=1), train(limit_val_batches=0))


@pytest.mark.parametrize("gradient", [False, True], ids=["loss", "gradient"])
def test_a_non_finite_update_is_skipped_with_a_warning(pipeline, gradient, capsys):
    poison = using("Poison", key=pipeline.input_key, first=6, last=6, gradient=gradient)
    assert litloom(*pipeline.fit("run", *poison, *using("Watch"))) == 0
    assert capsys.readouterr().err.count("Skipped update 6: non-finite") == 1
    after = watched("run")["weights"]
    assert_identical(after[6], after[5])
    assert all(tensor.isfinite().all() for tensor in after[8].values())
    assert any(not torch.equal(after[7][key], after[6][key]) for key in after[6])


def test_a_run_of_them_stops_training_and_leaves_the_last_good_checkpoint(pipeline, capsys):
    poison = using("Poison", key=pipeline.input_key, first=3, last=STEPS)
    assert litloom(*pipeline.fit("run", *poison, "--model.max_bad_updates", 5)) == 1
    assert "5 updates in a row were non-finite" in capsys.readouterr().err
    assert checkpoint("run")["global_step"] == 2
    for path in Path("run/checkpoints").iterdir():
        assert all(tensor.isfinite().all() for tensor in weights("run", path.stem).values())


@pytest.mark.filterwarnings("error:Skipped update")
def test_the_scalers_own_overflows_do_not_count(pipeline):
    module, watch = pipeline.module(max_bad_updates=1), Watch()
    trainer = plain_trainer(max_steps=3, callbacks=[watch], **precise("16-mixed", scale=2.0**40))
    trainer.fit(module, DataLoader([pipeline.sample()]))
    assert_identical(watch.weights[3], watch.weights[1])
    assert trainer.precision_plugin.scaler.get_scale() == 2.0**37
