"""Steering a rollout from the command line, and scoring rollouts."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchmetrics.functional.image import structural_similarity_index_measure

from litloom.datamodules.sources import Room
from litloom.lit_models import VideoVAE
from litloom.lit_models.world.inference.clips import ClipGenerator
from support.data import actions, decode_video, lerobot
from support.running import litloom
from support.wan import save_text_encoder, wan_vae
from support.world import footage_of


@pytest.fixture
def given(monkeypatch):
    """What the last rollout was asked for."""
    asked = {}
    original = ClipGenerator.video

    def record(self, batch, latents, *args):
        asked.clear()
        asked.update({key: values[:, :latents] for key, values in batch.items()}, frames=latents)
        return original(self, batch, latents, *args)

    monkeypatch.setattr(ClipGenerator, "video", record)
    return asked


@pytest.fixture
def rollout(demo):
    Image.fromarray(next(Room(1, 64, 64).frames(0, "camera", 0, 1))).save("first.png")
    return "rollout", "--ckpt", demo / "world/checkpoints/last.ckpt", "--out", "out.mp4"


def test_a_pose_string_of_any_length_takes_the_training_datas_steps(rollout, given, capsys):
    assert litloom(*rollout, "--image", "first.png", "--pose", "w-2,right-3") == 0
    assert len(decode_video("out.mp4")) == 21
    assert given["action"].tolist() == [[0, 9, 9, 1, 1, 1]]
    c2w = np.linalg.inv(given["w2c"][0, -1])
    np.testing.assert_allclose([c2w[2, 3], np.degrees(np.arcsin(c2w[0, 2]))], [0.24, 18], rtol=1e-6)
    assert litloom(*rollout, "--episode", 0, "--pose", "up-20") == 0
    assert given["frames"] == 21
    assert "never had 1 of these commands (turn up)" in capsys.readouterr().err


def test_an_episodes_own_controls_can_be_given_as_files(rollout, given):
    assert litloom(*rollout, "--episode", 3) == 0
    own, controls = dict(given), Room(4).controls(3)
    c2w = np.linalg.inv(controls["w2c"])
    c2w[:, :3, 3] *= 40  # A path in other units is scaled back.
    np.save("poses.npy", c2w)
    Path("path.txt").write_text("w-16")
    np.save("intrinsics.npy", controls["intrinsic"] * [[832], [480], [1]])
    Path("labels.json").write_text(json.dumps(controls["action"].tolist()))
    for flags in (("--pose", "poses.npy"), ("--actions", "labels.json")):
        assert litloom(*rollout, "--episode", 3, *flags) == 0
        for key in ("action", "w2c", "intrinsic"):
            np.testing.assert_allclose(given[key], own[key], atol=1e-5)
    assert litloom(*rollout, "--episode", 3, "--pose", "path.txt") == 0
    np.testing.assert_allclose(given["intrinsic"], own["intrinsic"], atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--pose", "w-2,jump-1"), "'jump' is not a word of a pose string. Choose from w, s"),
        (("--pose", "gone.json"), "gone.json does not exist"),
        (("--image", "first.png"), "Give --pose"),
        (("--image", "first.png", "--episode", 0), "not allowed with"),
        (("--image", "notes.png", "--pose", "w-1"), "is not an image"),
        (("--pose", "w-2", "--frames", 5), "--pose has controls for 3"),
        (("--prompt", "a room"), "trained without text"),
        (("--guidance", 3), "Guidance needs"),
    ],
)
def test_a_mistake_writes_no_video(rollout, refused, flags, message):
    Path("notes.png").write_text("notes")
    assert message in refused(*rollout, *flags)
    assert not Path("out.mp4").exists()


def test_text_actions_and_guidance_through_wans_vae(given, refused):
    lerobot("set")
    wan_vae().save_pretrained("wan")
    save_text_encoder("t5")
    where = "--dataset-root", "set", "--out", "cache"
    assert (
        litloom("cache", "--what", "latents", *where, "--vae", "wan", "--height", 32, "--width", 48, "--mode", "clip")
        == 0
    )
    assert litloom("cache", "--what", "text", *where, "--text-encoder", "t5") == 0
    settings = "--data.path", "cache", "--model.caption_dropout", 0.2, "--trainer.max_steps", 3
    assert litloom("fit", "--config", "world/tiny", *settings, "--trainer.default_root_dir", "run") == 0
    rollout = "rollout", "--ckpt", "run/checkpoints/last.ckpt", "--out", "out.mp4"
    assert litloom(*rollout, "--episode", 1) == 0
    own = dict(given)
    np.save("actions.npy", actions(1, 17))
    Image.new("RGB", (50, 70)).save("first.jpg")
    shutil.rmtree("cache")
    steer = "--image", "first.jpg", "--actions", "actions.npy", "--guidance", 3
    assert litloom(*rollout, *steer, "--prompt", "place the cube") == 0
    assert decode_video("out.mp4").shape == (17, 32, 48, 3)
    assert torch.equal(given["action"], own["action"])
    torch.testing.assert_close(given["text"], own["text"], rtol=1e-3, atol=1e-4)
    np.save("actions.npy", np.zeros((8, 2)))
    assert "vectors [N,3]" in refused(*rollout, *steer)
    assert "without camera poses" in refused(*rollout, "--image", "first.jpg", "--pose", "w-3")


def test_a_short_rollout_reads_only_its_own_part_of_the_episode(demo):
    rollout = footage_of(demo / "world/checkpoints/last.ckpt")
    whole, part = rollout.episode(0), rollout.episode(0, latents=3)
    assert part.latents == whole.latents == 17
    assert torch.equal(part.batch["w2c"], whole.batch["w2c"][:, :3])


def test_an_exported_vae_is_the_same_vae(demo, vae, rollout):
    assert litloom("export", "--ckpt", vae, "--out", "export") == 0
    assert VideoVAE.from_pretrained("export").fingerprint() == VideoVAE.from_pretrained(vae).fingerprint()
    assert litloom(*rollout, "--vae", "export", "--frames", 2) == 0


def test_the_scores_are_those_of_the_generated_pixels_and_say_what_the_truth_is(demo, monkeypatch):
    runs = []
    original = ClipGenerator.generate

    def record(self, batch, seed=0):
        generated = original(self, batch, seed)
        runs.append((batch["action"], generated["video"]))
        return generated

    monkeypatch.setattr(ClipGenerator, "generate", record)
    test = "test", "--ckpt_path", demo / "world/checkpoints/last.ckpt", "--trainer.default_root_dir", "out"
    assert litloom(*test) == 0
    scores = json.loads(Path("out/test_metrics.json").read_text())
    (own, right), (other, wrong), _ = runs  # The third is the return trip.
    assert [own[0, 1:].tolist(), other[0, 1:].tolist()] == [
        Room(8).controls(n)["action"][:-1:4].tolist() for n in (7, 0)
    ]
    codec = footage_of(demo / "world/checkpoints/last.ckpt").model.codec()

    def pixels(latents):
        return (torch.cat(list(codec.decode_episode([latents[0].cpu().clone()], "clip"))).clamp(-1, 1) + 1) / 2

    def psnr(video, truth):
        return -10 * (video - truth)[1:].square().mean().log10().item()

    truth = torch.tensor(np.stack(list(Room(8).frames(7, "camera", 0, 65)))).permute(0, 3, 1, 2) / 255
    _, ssim_map = structural_similarity_index_measure(
        pixels(right)[1:], truth[1:], data_range=1.0, return_full_image=True
    )
    expected = {
        "psnr": psnr(pixels(right), truth),
        "psnr_wrong_controls": psnr(pixels(wrong), truth),
        "psnr_repeat_first_frame": psnr(truth[:1], truth),
        "ssim": ssim_map[..., 5:-5, 5:-5].mean().item(),
        "truth_is_source_video": 1,
    }
    assert {key: scores[f"test/{key}"] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert {path.name for path in Path("out/media").iterdir()} == {"test.mp4", "test_horizon.png"}

    shutil.copytree(demo / "cache", "cache")
    header = json.loads(Path("cache/cache.json").read_text())
    Path("cache/cache.json").write_text(json.dumps(header | {"dataset_root": "gone"}))
    assert litloom(*test, "--data.path", "cache") == 0
    scores = json.loads(Path("out/test_metrics.json").read_text())
    decoded = pixels(torch.from_numpy(np.load("cache/latents/episode_000007.npy")).float()[None])
    assert (scores["test/truth_is_source_video"], scores["test/psnr"]) == (
        0,
        pytest.approx(psnr(pixels(right), decoded), rel=1e-4),
    )
