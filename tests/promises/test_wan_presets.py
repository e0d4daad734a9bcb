"""The Wan presets on narrow weights: they stop, resume, test, export and roll out, and so do released runs."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from litloom.lit_models import Simulator, VideoVAE
from litloom.lit_models.world.context.retrieval import Retrieval
from support.cards import card_of, run_card_program
from support.faults import using
from support.pretend import DETERMINISTIC, in_passes, pretending
from support.running import assert_identical, checkpoint, history, in_processes, litloom, weights

RELEASED = Path(__file__).parents[1] / "released/v1"
SHORT = "--trainer.max_steps", 4, "--trainer.val_check_interval", 2, "--trainer.accelerator", "cpu"


def world(wan, cache, folder, *flags, preset="world/full"):
    small = "--data.clip_frames", 6, "--data.val_clip_frames", 3, "--data.batch_size", 2, "--data.num_workers", 0
    quick = "--model.sampling_steps", 1, "--model.warmup_steps", 1, "--model.val_rollout_clips", 1
    run = "--trainer.default_root_dir", folder, "--ckpt_path", "last", *SHORT, *small, *quick, *flags
    return "fit", "--config", preset, "--model.init_from", wan / "diffusers", "--data.path", wan / cache, *run


def vae(wan, folder, *flags):
    small = "--model.discriminator.width", 2, "--model.discriminator.layers", 2, "--model.perceptual", "none"
    small += "--data.height", 32, "--data.clip_frames", 5, "--trainer.precision", 32, "--trainer.limit_val_batches", 0
    run = "--trainer.default_root_dir", folder, "--ckpt_path", "last", *SHORT, *small, *flags
    return "fit", "--config", "video_vae/wan", "--model.init_from", wan, *run


@pytest.mark.parametrize(
    ("cache", "rank"),
    [
        ("vectors", "null"),
        ("labels", 2),
        pytest.param("vectors", 2, marks=pytest.mark.slow),
        pytest.param("labels", "null", marks=pytest.mark.slow),
    ],
)
def test_the_world_preset_resumes_tests_exports_and_rolls_out(narrow_wan, cache, rank):
    assert litloom(*world(narrow_wan, cache, "whole", "--model.lora_rank", rank)) == 0
    broken = world(narrow_wan, cache, "run", "--model.lora_rank", rank)
    assert [litloom(*broken, *using("Terminate", batch=3)), litloom(*broken)] == [143, 0]
    assert_identical(weights("run"), weights("whole"))
    assert history("run") == history("whole")
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt", "--model.perceptual", "none") == 0
    assert math.isfinite(json.loads(Path("run/test_metrics.json").read_text())["test/psnr"])
    assert litloom("export", "--ckpt", "run/checkpoints/last.ckpt", "--out", "export", "--footage") == 0
    assert "on exactly these weights. It scored" in card_of("export").replace("**", "")
    assert run_card_program("export")["frames"].shape[1:] == (32, 32, 3)
    assert litloom("rollout", "--ckpt", "export", "--out", "a.mp4", "--frames", 3, "--precision", "bf16") == 0
    sim = Simulator.from_pretrained("export", dtype=torch.bfloat16)
    sim.reset(sim.starts[0])
    assert sim.step(sim.starts[0].actions[0]).shape == (12, 32, 32, 3)


def test_worldplays_preset_trains_its_camera_and_action_layers_on_retrieved_memory(narrow_wan, monkeypatch):
    retrieved = []
    choose = Retrieval.choose

    def record(*args):
        frames, sizes = choose(*args)
        retrieved.append(isinstance(frames, torch.Tensor))
        return frames, sizes

    monkeypatch.setattr(Retrieval, "choose", record)
    flags = "--model.chunk_latent_num", 1, "--data.clip_frames", 7, "--trainer.max_steps", 2, "--trainer.precision", 32
    assert litloom(*world(narrow_wan, "labels", "run", *flags, preset="world/worldplay")) == 0
    assert any(retrieved)
    for layer in ("prope", "action"):
        added = [tensor for key, tensor in weights("run").items() if key.startswith("network.") and layer in key]
        assert added
        assert all(tensor.any() for tensor in added)
    retrieved.clear()
    assert litloom("rollout", "--ckpt", "run/checkpoints/last.ckpt", "--pose", "w-4,s-4", "--out", "a.mp4") == 0
    assert any(retrieved)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [2, "null"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_worldplays_model_is_distilled_resumes_and_rolls_out(narrow_wan, ranks, rank):
    flags = "--model.chunk_latent_num", 1, "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0
    assert litloom(*world(narrow_wan, "labels", "teacher", *flags, preset="world/worldplay")) == 0
    small = "--data.clip_frames", 8, "--data.val_clip_frames", 3, "--data.batch_size", 1, "--data.num_workers", 0
    quick = "--model.sampling_steps", 2, "--model.consistency_steps", 1, "--model.critic_updates", 2
    command = "fit", "--config", "distill/full", "--model.teacher", "teacher/checkpoints/last.ckpt", *small, *quick
    command += "--data.path", narrow_wan / "labels", "--model.lora_rank", rank, "--ckpt_path", "last", *SHORT
    if ranks > 1:
        command += "--config", "fsdp", "--trainer.devices", ranks
    assert in_processes(ranks, *command, "--trainer.default_root_dir", "whole") == [0] * ranks
    broken = *command, "--trainer.default_root_dir", "run"
    assert in_processes(ranks, *broken, *using("Terminate", batch=2)) == [143] * ranks
    assert in_processes(ranks, *broken) == [0] * ranks
    assert_identical(weights("run"), weights("whole"))
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt", "--model.perceptual", "none") == 0
    assert litloom("export", "--ckpt", "run/checkpoints/last.ckpt", "--out", "export", "--footage") == 0
    assert litloom("rollout", "--ckpt", "export", "--pose", "w-2", "--out", "a.mp4", "--precision", "bf16") == 0


@pytest.mark.slow
@pytest.mark.parametrize("overlay", [(), ("--config", "muon"), ("--model.lora_rank", 2)], ids=["AdamW", "Muon", "LoRA"])
def test_the_world_preset_resumes_under_fsdp_in_bf16(narrow_wan, overlay):
    overlay = *overlay, "--trainer.log_every_n_steps", 1
    flags = "--config", "fsdp", "--trainer.devices", 2, "--data.batch_size", 1, *overlay
    assert in_processes(2, *world(narrow_wan, "vectors", "whole", *flags)) == [0, 0]
    broken = world(narrow_wan, "vectors", "run", *flags)
    assert in_processes(2, *broken, *using("Terminate", batch=3)) == [143, 143]
    assert in_processes(2, *broken) == [0, 0]
    assert_identical(weights("run"), weights("whole"))
    assert {tensor.dtype for tensor in weights("run").values()} == {torch.float32}
    assert litloom(*world(narrow_wan, "vectors", "one", *overlay)) == 0
    assert [row["loss"] for row in history("run")] == pytest.approx([row["loss"] for row in history("one")], rel=1e-2)
    assert litloom("rollout", "--ckpt", "run/checkpoints/last.ckpt", "--out", "a.mp4", "--frames", 2) == 0


@pytest.mark.parametrize("cache", ["vectors", "labels"])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_world_preset_is_sharded_resumed_and_sampled_on_each_device(narrow_wan, cache, device):
    ranks = 2 if device == "cpu" else min(2, torch.cuda.device_count())
    flags = "--config", "fsdp", "--trainer.accelerator", device, "--trainer.devices", ranks
    command = world(narrow_wan, cache, "run", *flags)
    assert in_processes(ranks, *command, *using("Terminate", batch=3)) == [143] * ranks
    assert in_processes(ranks, *command) == [0] * ranks
    assert all(tensor.isfinite().all() for tensor in weights("run").values())
    assert litloom("export", "--ckpt", "run/checkpoints/last.ckpt", "--out", "export", "--footage") == 0
    sim = Simulator.from_pretrained("export", device=device, dtype=torch.bfloat16)
    sim.reset(sim.starts[0])
    assert sim.step(sim.starts[0].actions[0]).std() > 0


@pytest.mark.slow
@pytest.mark.parametrize(("cache", "apple"), [("vectors", True), ("labels", False)])
def test_the_layerwise_pass_never_waits_for_the_device(narrow_wan, cache, apple):
    once = "--trainer.max_steps", 2, "--trainer.num_sanity_val_steps", 0
    # The pretend device takes the meta device's place, so the preset's network is no longer built empty.
    once += "--model.network.num_layers", 1, "--model.network.num_attention_heads", 1, "--model.network.ffn_dim", 8
    with pretending(apple) as waits:
        assert litloom(*world(narrow_wan, cache, "run", *DETERMINISTIC, "--trainer.precision", 32, *once)) == 0
    assert apple or not in_passes(waits)


def test_the_vae_preset_resumes_tests_and_exports(narrow_wan, capfd):
    assert litloom(*vae(narrow_wan / "diffusers", "whole", "--trainer.max_steps", 2)) == 0
    broken = vae(narrow_wan / "diffusers", "run", "--trainer.max_steps", 2)
    assert [litloom(*broken, *using("Terminate", batch=1)), litloom(*broken)] == [143, 0]
    assert_identical(weights("run"), weights("whole"))
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt", "--trainer.limit_test_batches", 1) == 0
    assert litloom("export", "--ckpt", "run/checkpoints/last.ckpt", "--out", "export") == 0
    assert (
        VideoVAE.from_pretrained("export").fingerprint()
        == VideoVAE.from_pretrained(narrow_wan / "original").fingerprint()
    )
    assert "clip_output" not in capfd.readouterr().err


def test_a_released_world_run_resumes_with_each_parameters_own_moments(capsys):
    """Its action and text embedders have equal shapes, and it saved them in the other order."""
    resume = "fit", "--ckpt_path", RELEASED / "wan_world.ckpt", "--data.path", RELEASED / "wan_cache"
    assert litloom(*resume, "--trainer.default_root_dir", "run") == 0
    unbroken = load_file(RELEASED / "wan_world_two_updates_later.safetensors")
    torch.testing.assert_close({key: weights("run")[key] for key in unbroken}, unbroken, rtol=0, atol=1e-4)
    original = "--config", "world/full", "--model.init_from", "wan", "--data.clip_frames", 6, "--data.num_workers", 0
    assert litloom(*resume, *original, *SHORT, "--trainer.default_root_dir", "again") == 0
    assert checkpoint("again")["global_step"] == 4
    warnings = capsys.readouterr().err
    assert warnings.count("--config changes") == 1
    assert "model.lr from 0.0001 to 1e-05" in warnings or "model.weight_decay from 0.01 to 0.0001" in warnings


def test_a_released_vae_run_opens_and_resumes():
    Path("run/checkpoints").mkdir(parents=True)
    path = shutil.copy(RELEASED / "wan_vae.ckpt", "run/checkpoints/last.ckpt")
    assert "clip_output" in checkpoint("run")["hyper_parameters"]["network"]["init_args"]
    for module in (VideoVAE.from_pretrained(path), VideoVAE.load_from_checkpoint(path)):
        assert_identical(dict(module.state_dict()), weights("run"))
    assert litloom("export", "--ckpt", path, "--out", "export") == 0
    assert VideoVAE.from_pretrained("export").fingerprint() == module.fingerprint()
    assert litloom(*vae("wan", "run", "--trainer.max_steps", 3)) == 0
    assert litloom("fit", "--ckpt_path", path, "--trainer.max_steps", 4) == 0
    assert checkpoint("run")["global_step"] == 4
