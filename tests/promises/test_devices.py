"""Every pipeline on an accelerator: a real one if there is one, and always a pretend one."""

import json
import math
from pathlib import Path

import pytest
import torch

from litloom.callbacks import CacheWriter
from litloom.datamodules import EpisodeDataModule
from litloom.datamodules.loader import EvaluationLoader
from litloom.lit_models import LatentEncoder, Simulator
from litloom.lit_models.core.randomness import seeded
from support.faults import using
from support.pipelines import STEPS
from support.player import SMALL_ROOMS, bar
from support.pretend import DETERMINISTIC, DEVICE, FLAGS, Strategy, in_passes, pretending
from support.running import history, litloom, plain_trainer, weights


def test_the_pretend_device_catches_what_it_should():
    with pretending() as waits:
        x = torch.arange(3.0, device=DEVICE)
        (x * torch.tensor(2.0)).sum()
        assert not waits
        for wait in (x.tolist, x.sum().item, x.nonzero, lambda: x[x > 0], lambda: x[[0, 1]], lambda: x.new_tensor([1])):
            waits.clear()
            wait()
            assert waits
        for mistake in (lambda: x + torch.ones(3), x.numpy):
            with pytest.raises((RuntimeError, TypeError), match="device"):
                mistake()
        assert x.tolist() == [0, 1, 2]
    with pretending(apple=True):
        for mistake in (x.double, lambda: x.cpu().double().to(DEVICE), lambda: x.cpu().to(DEVICE, non_blocking=True)):
            with pytest.raises(TypeError, match="Apple"):
                mistake()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.long() @ x.long(),
        lambda x: torch.rand(3, device=DEVICE, generator=torch.Generator()),
        lambda x: torch.rand(3, generator=torch.Generator(DEVICE)),
        lambda x: x.pin_memory(),
        lambda x: torch.zeros(()).expand(3).pin_memory(),
    ],
)
def test_the_pretend_device_refuses_what_cuda_refuses(mistake):
    with pretending(), pytest.raises(RuntimeError, match=r"device|pinned|single memory location"):
        mistake(torch.arange(3.0, device=DEVICE))


def test_the_pretend_device_refuses_what_is_not_deterministic_only_when_asked():
    with pretending():
        x = torch.ones(1, 1, 2, 2, device=DEVICE, requires_grad=True)
        sampled = torch.nn.functional.grid_sample(x, x, align_corners=False).sum()
        sampled.backward(retain_graph=True)
        torch.use_deterministic_algorithms(True)
        with pytest.raises(RuntimeError, match="deterministic"):
            sampled.backward()
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_loader_pins_a_batch_that_holds_expanded_tensors():
    class Expanded(list):
        def __getitem__(self, keys):
            return {"pixels": torch.ones(()).expand(2, 3), "trip": {"w2c": torch.eye(4).expand(2, 4, 4)}}

    with pretending():
        (batch,) = EvaluationLoader(Expanded([0, 1]), 2, 0, 1, 0)
    assert batch["pixels"].tolist() == [[1, 1, 1], [1, 1, 1]]
    assert torch.equal(batch["trip"]["w2c"][1], torch.eye(4))


def test_apples_generator_is_seeded_and_put_back(monkeypatch):
    generator = torch.Generator().manual_seed(1)
    for name, own in {"get_rng_state": "get_state", "set_rng_state": "set_state", "manual_seed": "manual_seed"}.items():
        monkeypatch.setattr(torch.mps, name, getattr(generator, own))
    with seeded(7, torch.device("mps")):
        assert generator.initial_seed() == 7
    assert generator.initial_seed() == 1


def test_no_pass_waits_for_the_device_and_no_tensor_is_on_the_wrong_one(pipeline, unbroken):
    steps = 6 if pipeline.name in ("video_vae", "intervention", "distill") else 2  # Until the last phase has begun.
    short = "--trainer.max_steps", steps, "--trainer.limit_val_batches", 0
    with pretending() as waits:
        assert litloom(*pipeline.fit("run", *DETERMINISTIC, *short)) == 0
    assert not in_passes(waits)
    ours, theirs = (
        next(row[pipeline.loss] for row in history(run) if pipeline.loss in row) for run in ("run", unbroken)
    )
    assert ours == pytest.approx(theirs, rel=1e-3)


@pytest.mark.slow
def test_resuming_testing_and_predicting_keep_to_the_device(pipeline):
    command = pipeline.fit("run", *DETERMINISTIC, "--ckpt_path", "last", "--model.accumulate_grad_batches", 2)
    command += ("--data.val_clip_frames", 5, "--trainer.max_steps", 3) * (pipeline.name == "world")
    with pretending() as waits:
        assert litloom(*command, *using("Terminate", batch=3)) == 143
        assert litloom(*command) == 0
        for stage in ("test", "predict"):
            assert litloom(stage, "--ckpt_path", "run/checkpoints/last.ckpt", *DETERMINISTIC) == 0
    assert not in_passes(waits)
    assert math.isfinite(json.loads(Path("run/test_metrics.json").read_text())[f"test/{pipeline.score}"])


@pytest.mark.slow
def test_it_trains_tests_and_predicts_on_a_device_without_float64(pipeline):
    steps = 6 if pipeline.name in ("video_vae", "intervention", "distill") else 2
    short = ("--data.val_clip_frames", 5) * (pipeline.name == "world")
    with pretending(apple=True):
        assert litloom(*pipeline.fit("run", *FLAGS, "--trainer.max_steps", steps, *short)) == 0
        for stage in ("test", "predict"):
            assert litloom(stage, "--ckpt_path", "run/checkpoints/last.ckpt", *FLAGS) == 0
    assert math.isfinite(json.loads(Path("run/test_metrics.json").read_text())[f"test/{pipeline.score}"])


@pytest.mark.slow
@pytest.mark.parametrize("apple", [False, True])
def test_the_other_commands_keep_to_the_device(demo, robot_demo, vae, apple):
    Path("notes.txt").write_text("The key is in the blue teapot. " * 3)
    lm, world = Path(__file__).parents[1] / "released/v1/memory_lm.ckpt", demo / "world/checkpoints/last.ckpt"
    with pretending(apple):
        for folder in (demo, robot_demo):
            sim = Simulator.from_pretrained(folder / "model", device=DEVICE)
            sim.reset(sim.starts[0])
            assert sim.step(sim.starts[0].actions[0]).std() > 0
        reading = "--remember", "notes.txt", "--save-memory", "notes.safetensors", "--max-new-tokens", 3
        assert litloom("generate", "--ckpt", lm, "--prompt", "The key", *reading, "--device", DEVICE) == 0
        assert (
            litloom("rollout", "--ckpt", world, "--pose", "w-3", "--compare", "--out", "a.mp4", "--device", DEVICE) == 0
        )
        trainer = plain_trainer(strategy=Strategy(), callbacks=[CacheWriter("cache")])
        trainer.predict(LatentEncoder(vae), datamodule=EpisodeDataModule(episodes="0-1", height=32, width=32))
    assert litloom("verify", "cache") == 0


@pytest.mark.slow
@pytest.mark.parametrize("apple", [False, True])
def test_the_rooms_are_tested_and_stepped_past_the_cap_on_the_device(apple):
    run = "--trainer.default_root_dir", "run", "--trainer.max_steps", 1, "--model.max_memory_frames", 5
    with pretending(apple):
        assert litloom("fit", *SMALL_ROOMS, *run, *DETERMINISTIC, "--model.sampling_steps", 1) == 0
        assert (
            litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt", *FLAGS, "--trainer.limit_test_batches", 1) == 0
        )
        sim = Simulator.from_pretrained("run/checkpoints/last.ckpt", device=DEVICE)
        sim.reset(bar())
        assert all(sim.step("right").std() > 0 for _ in range(8))
    assert math.isfinite(json.loads(Path("run/test_metrics.json").read_text())["test/psnr_return"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
def test_the_rooms_train_and_test_on_cuda(precision):
    cuda = "--trainer.accelerator", "cuda", "--trainer.precision", precision
    assert litloom("fit", *SMALL_ROOMS, *cuda, "--trainer.default_root_dir", "run", "--trainer.max_steps", 4) == 0
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt", *cuda) == 0
    assert math.isfinite(json.loads(Path("run/test_metrics.json").read_text())["test/psnr_return"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
def test_it_trains_resumes_and_tests_on_cuda(pipeline, precision):
    cuda = "--trainer.accelerator", "cuda", "--trainer.precision", precision
    command = pipeline.fit("run", *cuda, "--ckpt_path", "last")
    assert [litloom(*command, *using("Terminate", batch=3)), litloom(*command)] == [143, 0]
    assert [row["step"] for row in history("run")] == list(range(1, STEPS + 1))
    assert all(tensor.isfinite().all() for tensor in weights("run").values())
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt", *cuda) == 0
    assert math.isfinite(json.loads(Path("run/test_metrics.json").read_text())[f"test/{pipeline.score}"])
