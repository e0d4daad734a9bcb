"""Wan's network, decoder-only tuning and export."""

import json
from pathlib import Path

import pytest
import torch

from litloom.lit_models import LightAutoencoder, VideoVAE
from litloom.lit_models.encoding.loading import load_codec
from litloom.lit_models.video_vae.stream import Stream
from support import scenes
from support.data import lerobot
from support.running import assert_identical, checkpoint, in_processes, litloom, weights
from support.wan import original_vae_keys, small_wan, wan_vae

SHORT = "--trainer.max_steps", 3, "--data.room_episodes", 2, "--data.batch_size", 2


def fit(folder, *flags):
    return "fit", "--config", "video_vae/tiny", "--trainer.default_root_dir", folder, *SHORT, *flags


@pytest.mark.parametrize("build", [small_wan, wan_vae], ids=["2.1", "2.2"])
@pytest.mark.parametrize("frames", [1, 13])
def test_one_pass_gives_diffusers_values_and_gradients_without_the_clamp(build, frames):
    vae, video = build().requires_grad_(True), torch.rand(1, 3, frames, 32, 32) * 2 - 1
    vae.decoder.conv_out.weight.data.mul_(4)
    moments = vae.encode(video).latent_dist.parameters
    expected = vae.decode(moments.chunk(2, dim=1)[0]).sample
    network = VideoVAE(vae).network
    ours = network.encoder(video, Stream(whole=True))
    decoded = network.decoder(ours.chunk(2, dim=1)[0], Stream(whole=True))
    torch.testing.assert_close(ours, moments, rtol=0, atol=1e-4)
    torch.testing.assert_close(decoded.clamp(-1, 1), expected, rtol=0, atol=1e-3)
    assert decoded.abs().max() > 1
    first = vae.encoder.conv_in.weight
    ours, theirs = (torch.autograd.grad(x.square().sum(), first)[0] for x in (decoded.clamp(-1, 1), expected))
    assert (ours - theirs).norm() < 1e-2 * theirs.norm()
    torch.testing.assert_close(vae.encode(video).latent_dist.parameters, moments, rtol=0, atol=0)


def test_diffusers_class_is_a_network_on_the_command_line_and_exports_a_folder_that_it_loads():
    from diffusers import AutoencoderKLWan

    sizes = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1}
    network = "--model.network", json.dumps({"class_path": "diffusers.AutoencoderKLWan", "init_args": sizes})
    command = fit("run", *network, "--model.ema_decay", 0.5, "--ckpt_path", "last")
    assert litloom(*command) == 0
    assert litloom(*command, "--trainer.max_steps", 4) == 0
    assert litloom("export", "--ckpt", "run/checkpoints/last.ckpt", "--out", "out") == 0
    theirs, info = AutoencoderKLWan.from_pretrained("out", output_loading_info=True)
    assert not any(info.values())
    video = torch.rand(1, 3, 5, 16, 16)
    for name in ("run/checkpoints/last.ckpt", "out"):
        ours = VideoVAE.from_pretrained(name)
        torch.testing.assert_close(ours(video).clamp(-1, 1), theirs(video).sample, rtol=0, atol=1e-4)
    assert load_codec("out").fingerprint() == load_codec("run/checkpoints/last.ckpt").fingerprint()
    assert litloom("test", "--ckpt_path", "out", "--trainer.default_root_dir", "scored") == 0
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt") == 0
    of_export, of_run = (json.loads(Path(folder, "test_metrics.json").read_text()) for folder in ("scored", "run"))
    assert of_export["test/psnr"] == pytest.approx(of_run["test/psnr"], rel=1e-5)


@pytest.mark.parametrize("start", ["folder", pytest.param("file", marks=pytest.mark.slow), "ours"])
def test_tuning_the_decoder_keeps_a_cache_valid(start, vae, capsys):
    name = {"folder": "wan", "file": "wan.pth", "ours": "first/checkpoints/last.ckpt"}[start]
    if start == "folder":
        wan_vae().save_pretrained(name)
    elif start == "file":
        torch.save(original_vae_keys(wan_vae()), name)
    else:
        assert litloom(*fit("first", "--model.ema_decay", 0.9)) == 0
    cache = "cache", "--what", "latents", "--dataset-root", lerobot("set"), "--height", 32, "--width", 32, "--out", "c"
    assert litloom(*cache, "--vae", name) == 0
    tune = fit("run", "--model.init_from", name, "--model.freeze_encoder", True, "--model.ema_decay", 0.5)
    assert litloom(*tune, "--trainer.max_steps", 2) == 0
    assert litloom(*tune, "--ckpt_path", "last") == 0
    assert checkpoint("run")["global_step"] == 3
    assert litloom("export", "--ckpt", "run/checkpoints/last.ckpt", "--out", "out") == 0
    before, video = VideoVAE.from_pretrained(name), torch.rand(1, 3, 5, 32, 32)
    for tuned in ("run/checkpoints/last.ckpt", "out"):
        after = VideoVAE.from_pretrained(tuned)
        assert_identical(after.encode(video), before.encode(video))
        assert not torch.equal(after(video), before(video))
        assert litloom(*cache, "--vae", tuned) == 0
    assert litloom(*fit("both", "--model.init_from", name)) == 0
    assert litloom(*cache, "--vae", "both/checkpoints/last.ckpt") == 2


def test_a_random_encoder_is_not_frozen_and_parts_cannot_appear_on_resuming(refused, vae):
    assert "--model.init_from" in refused(*fit("run", "--model.freeze_encoder", True))
    for flag in ("ema_decay", "lecam_weight"):
        assert f"{flag} cannot be turned on" in refused("test", "--ckpt_path", vae, f"--model.{flag}", 0.5)


def test_init_from_needs_no_trainer_and_lets_the_discriminator_change(vae, capsys, refused):
    assert (
        VideoVAE(LightAutoencoder(4, 16, 1, 1), disc_weight=0, init_from=vae).fingerprint()
        == VideoVAE.from_pretrained(vae).fingerprint()
    )
    assert litloom(*fit("run", "--model.init_from", vae, "--model.discriminator.width", 4)) == 0
    warnings = capsys.readouterr().err
    assert "another kind of discriminator" in warnings
    assert "counts from update 15 on, and the run ends at 3" in warnings
    assert "tile_size is 30" in refused(*fit("tiled", "--model.tile_size", 30, "--trainer.limit_val_batches", 0))


@pytest.mark.slow
def test_ranks_may_differ_in_kind_and_every_option_shards():
    for strategy in ("ddp", "fsdp"):
        assert in_processes(2, strategy, target=scenes.videos_on_one_rank_and_images_on_the_other) == [0, 0]
    assert weights("ddp")["likelihood.logvar"] != 0
    torch.testing.assert_close(weights("fsdp"), weights("ddp"), rtol=0, atol=2e-5)
