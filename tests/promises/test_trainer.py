"""Every argument of `Trainer` and every stock callback works or is refused by name, as docs/embedding.md lists them.

`make test` tries each but pruning on one pipeline, and `make test-all` on all.
"""

import inspect
import json
import re
from logging import getLogger
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from litloom.lit_models import UserError
from support.faults import Spy, using
from support.pipelines import PIPELINES, STEPS
from support.running import assert_identical, checkpoint, history, litloom, plain_trainer, weights

MANUAL = (Path(__file__).parents[2] / "docs/embedding.md").read_text()
NO_INTERVAL = {"val_check_interval": None, "check_val_every_n_epoch": 1}
EPOCHS = {"limit_train_batches": 2, **NO_INTERVAL}
RATES = "lr", "bc/lr", "disc_lr", "critic_lr"


def flags(**settings):
    return [
        f"--trainer.{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()
    ]


def stock(name, **arguments):
    described = {"class_path": f"lightning.pytorch.callbacks.{name}", "init_args": arguments}
    return f"--trainer.callbacks+={json.dumps(described)}"


def fit(pipeline, *more, **settings):
    assert litloom(*pipeline.fit("run", *using("Spy"), *more, *flags(**settings))) == 0
    return Spy.last


def column(key):
    return {int(row["step"]): row[key] for row in history("run") if key in row}


def on_pipelines(names):
    """Each case is quick on one pipeline, and they take turns. Pruning is slow on all."""
    quick_pipelines = [pipeline for pipeline in PIPELINES if not pipeline.is_slow]
    cases = []
    for number, name in enumerate(names):
        quick_pipeline = quick_pipelines[number % len(quick_pipelines)]
        for pipeline in PIPELINES:
            is_quick = pipeline is quick_pipeline and name != "pruning"
            marks = [] if is_quick else [pytest.mark.slow]
            cases.append(pytest.param(name, pipeline, id=f"{name}-{pipeline.name}", marks=marks))
    return cases


def registry():
    cases = {}

    def covers(*names):
        return lambda case: cases.update({case.__name__: (case, names or (case.__name__,))})

    return cases, covers


ARGUMENTS, argument = registry()
CALLBACKS, callback = registry()


@argument("accelerator", "strategy", "devices", "num_nodes", "sync_batchnorm", "use_distributed_sampler")
def hardware(pipeline, refused, capsys):
    """test_ranks.py, test_scale.py and test_workers.py have the cases of several ranks."""
    settings = {"sync_batchnorm": True, "use_distributed_sampler": False, "num_nodes": 1}
    assert fit(pipeline, strategy="auto", devices=1, **settings).trainer.global_step == STEPS
    assert "abacus" in refused(*pipeline.fit("other", *flags(accelerator="abacus")))
    assert "deepspeed" in refused(*pipeline.fit("other", *flags(strategy="deepspeed"))).lower()


@argument("precision", "plugins")
def precision(pipeline, refused, capsys):
    plugin = {"class_path": "lightning.pytorch.plugins.DoublePrecision"}
    for settings in ({"precision": 64}, {"precision": "bf16-true"}, {"precision": "16-true"}, {"plugins": [plugin]}):
        if pipeline.name != "world":
            assert "does not run at precision" in refused(*pipeline.fit("run", *flags(**settings)))
        elif "16" in str(settings):
            assert "Camera poses do not survive 16 bits" in refused(*pipeline.fit("half", *flags(**settings)))
        else:
            assert (
                next(fit(pipeline, enable_checkpointing=False, **settings).module.parameters()).dtype == torch.float64
            )


@argument("logger", "log_every_n_steps", "enable_autolog_hparams", "default_root_dir")
def logging(pipeline, refused, capsys):
    logger = {"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": "theirs", "version": 0}}
    fit(pipeline, logger=logger, log_every_n_steps=3, enable_autolog_hparams=False)
    steps = [1, 3, 6, 8]
    if pipeline.name == "distill":  # It also logs the student's update that follows one of the critic alone.
        steps = [1, 3, 6, 7, 8]
    for folder in ("run", "theirs/lightning_logs/version_0"):
        assert [row["step"] for row in history(folder) if row.keys() & RATES] == steps
    assert not Path("theirs/lightning_logs/version_0/hparams.yaml").exists()


@argument()
def fast_dev_run(pipeline, refused, capsys):
    spy = fit(pipeline, fast_dev_run=True)
    assert spy.trainer.global_step == 1
    assert spy.trainer.callback_metrics[f"val/{pipeline.score}"].isfinite()


@argument("max_epochs", "limit_train_batches", "check_val_every_n_epoch", "reload_dataloaders_every_n_epochs")
def epochs(pipeline, refused, capsys):
    settings = EPOCHS | {"max_epochs": 6, "check_val_every_n_epoch": 3, "reload_dataloaders_every_n_epochs": 1}
    where = "fit", "--config", pipeline.tiny, *pipeline.flags, *using("Spy"), "--trainer.default_root_dir"
    assert litloom(*where, "run", *flags(**settings)) == 0
    assert (Spy.last.trainer.global_step, sorted(set(Spy.last.validations))) == (12, [6, 12])
    assert litloom(*where, "kept", *flags(**settings | {"reload_dataloaders_every_n_epochs": 0})) == 0
    assert_identical(weights("kept"), weights("run"))


@argument("max_time", "min_steps", "max_steps")
def time_limit(pipeline, refused, capsys):
    assert fit(pipeline, max_time="00:00:00:00", min_steps=3, min_epochs=0).trainer.global_step == 3
    assert checkpoint("run")["global_step"] == 3


@argument()
def min_epochs(pipeline, refused, capsys):
    assert fit(pipeline, max_time="00:00:00:00", min_epochs=2, **EPOCHS).trainer.global_step == 4


@argument("limit_val_batches", "limit_test_batches", "limit_predict_batches", "val_check_interval")
def limits(pipeline, refused, capsys):
    fit(pipeline, limit_val_batches=1, val_check_interval=3)
    assert list(column(f"val/{pipeline.score}")) == [3, 6, 8]
    assert Path("run/checkpoints/best.ckpt").exists()
    for stage in ("test", "predict"):
        limit = f"--trainer.limit_{stage}_batches"
        assert litloom(stage, "--ckpt_path", "run/checkpoints/last.ckpt", *using("Spy"), limit, 1) == 0
        assert len(Spy.last.batches) == getattr(Spy.last.trainer, f"limit_{stage}_batches")
        assert len(Spy.last.batches) == 1 or pipeline.name == "memory_lm"  # Its first windows have no labels.


@argument()
def overfit_batches(pipeline, refused, capsys):
    cloning = ("--model.bc", False) * (pipeline.name == "intervention")
    spy = fit(pipeline, *cloning, overfit_batches=1)
    assert spy.trainer.global_step == STEPS
    if pipeline.supervised:
        key = "input_ids" if pipeline.name == "memory_lm" else pipeline.input_key
        assert_identical([batch[key] for batch in spy.batches], [spy.batches[0][key]] * STEPS)
    else:
        assert spy.module.timesteps == 32


@argument("num_sanity_val_steps", "inference_mode", "detect_anomaly", "deterministic", "benchmark")
def checks(pipeline, refused, capsys):
    try:
        settings = {"inference_mode": False, "detect_anomaly": True, "deterministic": True, "benchmark": False}
        spy = fit(pipeline, num_sanity_val_steps=1, **settings)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert (spy.validations[0], spy.modes) == (0, {"anomaly"})
    assert litloom(*pipeline.fit("plain")) == 0
    assert_identical(weights("run"), weights("plain"))


@argument("enable_checkpointing", "enable_progress_bar", "enable_model_summary")
def switches(pipeline, refused, capsys):
    spy = fit(pipeline, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=True)
    assert not Path("run/checkpoints").exists()
    assert spy.trainer.progress_bar_callback is None
    assert "Trainable params" in "".join(capsys.readouterr())


@argument("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
def gradients(pipeline, refused, capsys):
    def options(**settings):
        given = fit(pipeline, "--ckpt_path", "last", **settings).module.hparams
        return given.accumulate_grad_batches, given.get("gradient_clip_val", given.get("max_grad_norm"))

    assert options(accumulate_grad_batches=2, gradient_clip_val=0.25, max_steps=2) == (2, 0.25)
    assert options(max_steps=3) == (2, 0.25)
    assert options(accumulate_grad_batches=1, gradient_clip_val=None, max_steps=4) == (1, None)
    assert "gradient_clip_algorithm" in refused(*pipeline.fit("other", *flags(gradient_clip_algorithm="value")))
    for key in ("accumulate_grad_batches", "gradient_clip_val"):
        with pytest.raises(UserError, match=key):
            plain_trainer(**{key: 2}).fit(pipeline.module(), DataLoader([pipeline.sample()]))


@argument()
def profiler(pipeline, refused, capsys):
    reporter = {"class_path": "lightning.pytorch.profilers.SimpleProfiler", "init_args": {"filename": "times"}}
    fit(pipeline, profiler=reporter)
    assert "training_step" in next(Path("run").rglob("fit-times.txt")).read_text()


@argument()
def barebones(pipeline, refused, capsys):
    assert "barebones" in refused(*pipeline.fit("run", *flags(barebones=True)))
    trainer = Trainer(barebones=True, max_steps=2, accelerator="cpu")
    trainer.fit(pipeline.module(), DataLoader([pipeline.sample()]) if pipeline.supervised else None)
    assert trainer.global_step == 2


@argument("model_registry", "callbacks")
def model_registry(pipeline, refused, capsys):
    assert "model_registry" in refused(*pipeline.fit("run", *flags(model_registry="mine")))


@callback("EarlyStopping", "ModelCheckpoint", "Timer", "OnExceptionCheckpoint")
def stopping_and_saving(pipeline, refused, capsys):
    score = f"val/{pipeline.score}"
    stops = stock("EarlyStopping", monitor=score, min_delta=1e9, patience=2)
    saves = stock("ModelCheckpoint", dirpath="theirs", filename="{step}", monitor=score, save_top_k=-1)
    others = stock("Timer", duration="00:01:00:00"), stock("OnExceptionCheckpoint", dirpath="failed")
    module = fit(pipeline, stops, saves, *others, val_check_interval=2).module
    assert checkpoint("run")["global_step"] == 6
    assert sorted(path.stem for path in Path("theirs").iterdir()) == ["step=2", "step=4", "step=6"]
    assert_identical(type(module).from_pretrained("theirs/step=6.ckpt").state_dict(), weights("run"))


@callback("LearningRateMonitor", "DeviceStatsMonitor")
def monitors(pipeline, refused, capsys):
    watching = stock("LearningRateMonitor"), stock("DeviceStatsMonitor"), "--ckpt_path", "last"
    assert (
        litloom(*pipeline.fit("run", *watching, *using("Terminate", batch=3), *flags(accumulate_grad_batches=2))) == 143
    )
    fit(pipeline, *watching)
    rows = history("run")
    assert [row["step"] for row in rows] == list(range(STEPS + 1))
    rates = [[value for key, value in row.items() if key.startswith("lr-")] for row in rows]
    logged = [next(row[key] for key in RATES if key in row) for row in rows[1:]]
    # The monitor logs a rate before the update that uses it.
    assert all(rate in before for before, rate in zip(rates, logged, strict=False))


@callback("ModelSummary", "RichModelSummary", "RichProgressBar", "TQDMProgressBar")
def displays(pipeline, refused, capsys):
    for steps, summary, bar in ((2, "ModelSummary", "TQDMProgressBar"), (4, "RichModelSummary", "RichProgressBar")):
        fit(pipeline, stock(summary), stock(bar), "--ckpt_path", "last", max_steps=steps)
        assert "Epoch" in "".join(capsys.readouterr())
        assert checkpoint("run")["global_step"] == steps


@callback("LambdaCallback", "ThroughputMonitor", "BasePredictionWriter")
def those_that_take_functions(pipeline, refused, capsys):
    class Writer(callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, *_):
            seen.append(prediction)

    seen, loader = [], DataLoader([pipeline.sample() for _ in range(2)]) if pipeline.supervised else None
    watch = callbacks.LambdaCallback(on_train_batch_end=lambda trainer, *_: seen.append(trainer.global_step))
    speed = callbacks.ThroughputMonitor(lambda batch: 1, window_size=2)
    trainer = plain_trainer(max_steps=4, callbacks=[watch, speed, Writer()], logger=True, log_every_n_steps=1)
    trainer.fit(module := pipeline.module(), loader)
    assert seen == [1, 2, 3, 4]
    assert trainer.logged_metrics["train/device/batches_per_sec"] > 0
    if pipeline.name != "intervention":  # It predicts only with its data module.
        trainer.predict(module, loader)
        assert isinstance(seen[-1], dict)


@callback("WeightAveraging", "EMAWeightAveraging")
def averaging(pipeline, refused, capsys):
    assert litloom(*pipeline.fit("plain", *using("Watch"), *flags(limit_val_batches=0))) == 0
    steps = torch.load("plain/watch-0.pt")["weights"]
    module = fit(pipeline, stock("WeightAveraging"), limit_val_batches=0).module
    parameters = dict(module.named_parameters())
    for key, tensor in steps[STEPS].items():
        expected = torch.stack([step[key] for step in steps.values()]).mean(0) if key in parameters else tensor
        torch.testing.assert_close(module.state_dict()[key], expected, msg=key)

    ema = stock("EMAWeightAveraging", decay=0.5)
    assert litloom(*pipeline.fit("whole", ema)) == 0
    assert litloom(*pipeline.fit("parts", ema, *using("Terminate", batch=5))) == 143
    assert litloom(*pipeline.fit("parts", ema, "--ckpt_path", "last")) == 0
    assert_identical(weights("parts"), weights("whole"))
    assert litloom(*pipeline.fit("tuned", ema, "--model.init_from", "whole/checkpoints/last.ckpt")) == 0
    assert "WeightAveraging" in refused(*pipeline.fit("sharded", ema, *flags(strategy="fsdp")))


@callback("ModelPruning")
def pruning(pipeline, refused, capsys):
    prune = stock("ModelPruning", pruning_fn="l1_unstructured", amount=0.5, parameter_names=["weight"])
    if not pipeline.module().can_be_pruned:
        assert "ModelPruning does not work" in refused(*pipeline.fit("run", prune))
        return
    module, loader = pipeline.module(), DataLoader([pipeline.sample()])
    prune = callbacks.ModelPruning("l1_unstructured", amount=0.5, parameter_names=["weight"])
    (trainer := plain_trainer(max_steps=2, callbacks=[prune])).fit(module, loader)
    trainer.save_checkpoint("pruned.ckpt")
    values = torch.nn.utils.parameters_to_vector(type(module).from_pretrained("pruned.ckpt").parameters())
    assert (values == 0).float().mean() > 0.3


REFUSED = {
    "BackboneFinetuning": {},
    "BaseFinetuning": {},
    "BatchSizeFinder": {},
    "GradientAccumulationScheduler": {"scheduling": {0: 2}},
    "LearningRateFinder": {},
    "SpikeDetection": {},
    "StochasticWeightAveraging": {"swa_lrs": 0.01},
}


@callback(*REFUSED)
def refusals(pipeline, refused, capsys):
    loader = DataLoader([pipeline.sample()])
    for name, arguments in REFUSED.items():
        with pytest.raises(UserError, match=f"{name} does not work"):
            plain_trainer(callbacks=[getattr(callbacks, name)(**arguments)]).fit(pipeline.module(), loader)
    with pytest.raises(UserError, match="LearningRateFinder"):
        Tuner(plain_trainer()).lr_find(pipeline.module(), loader)
    assert "swa_lrs" in refused(*pipeline.fit("run", stock("StochasticWeightAveraging", swa_lrs=0.01)))


@pytest.mark.parametrize(("case", "pipeline"), on_pipelines([*ARGUMENTS, *CALLBACKS]))
def test_it_works_or_is_refused_by_name(case, pipeline, refused, capsys):
    check, names = (ARGUMENTS | CALLBACKS)[case]
    assert [name for name in names if not re.search(rf"^\|[^|]*`{name}`", MANUAL, re.MULTILINE)] == []
    check(pipeline, refused, capsys)


def test_no_argument_and_no_stock_callback_is_left_out():
    assert {name for _, names in ARGUMENTS.values() for name in names} == set(inspect.signature(Trainer).parameters)
    bases = {"Callback", "Checkpoint", "ProgressBar"}
    assert {name for _, names in CALLBACKS.values() for name in names} == set(callbacks.__all__) - bases


def test_a_thousand_epochs_are_not_taken_for_none():
    module = PIPELINES[4].module(total_timesteps=64)
    stop = callbacks.LambdaCallback(on_train_start=lambda trainer, _: setattr(trainer, "should_stop", True))
    (trainer := plain_trainer(max_epochs=1000, limit_train_batches=2, callbacks=[stop])).fit(module)
    assert trainer.max_steps == 2000
    module = PIPELINES[3].module(total_steps=None)
    plain_trainer(max_epochs=1000, callbacks=[stop]).fit(module, DataLoader([PIPELINES[3].sample()] * 3))
    assert module.schedule_length(None) == 3000


def test_the_profilers_report_is_printed(caplog, monkeypatch):
    monkeypatch.setattr(getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    fit(PIPELINES[4], profiler="simple")
    assert "Profiler Report" in caplog.text


def test_a_run_that_ends_by_epochs_validates_its_final_weights():
    world = PIPELINES[1]
    assert (
        litloom(
            *world.fit("run", "--trainer.max_steps", -1, "--trainer.max_epochs", 1, "--trainer.val_check_interval", 100)
        )
        == 0
    )
    assert "val/loss" in history("run")[-1]


def test_resuming_needs_the_averaging_again(refused):
    world = PIPELINES[1]
    assert litloom(*world.fit("run", stock("EMAWeightAveraging"), "--trainer.max_steps", 2)) == 0
    assert "trained with WeightAveraging" in refused(*world.fit("run", "--ckpt_path", "last", "--trainer.max_steps", 3))


@pytest.mark.slow
def test_resuming_works_with_pruning():
    command = PIPELINES[1].fit("run", stock("ModelPruning", pruning_fn="l1_unstructured", amount=0.1))
    assert litloom(*command, "--trainer.max_steps", 2) == 0
    assert litloom(*command, "--ckpt_path", "last", "--trainer.max_steps", 3) == 0


def test_a_metric_that_early_stopping_cannot_find_is_a_mistake(refused):
    assert "val_loss" in refused(*PIPELINES[4].fit("run", stock("EarlyStopping", monitor="val_loss")))
