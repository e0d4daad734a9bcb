"""The main job, from videos to a generated video."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from litloom.datamodules.sources import Room
from litloom.lit_models import VideoVAE
from support.data import decode_video, lerobot, read_mark
from support.running import litloom
from support.world import footage_of


def chain(root, *choice):
    assert (
        litloom(
            "fit",
            "--config",
            "video_vae/tiny",
            "--data.path",
            root,
            "--trainer.default_root_dir",
            "vae",
            "--trainer.max_steps",
            3,
        )
        == 0
    )
    size = "--height", 32, "--width", 32
    assert (
        litloom(
            "cache",
            "--what",
            "latents",
            "--dataset-root",
            root,
            *choice,
            *size,
            "--vae",
            "vae/checkpoints/last.ckpt",
            "--out",
            "cache",
        )
        == 0
    )
    assert (
        litloom(
            "fit",
            "--config",
            "world/tiny",
            "--data.path",
            "cache",
            "--trainer.default_root_dir",
            "world",
            "--trainer.max_steps",
            3,
        )
        == 0
    )
    return "rollout", "--ckpt", "world/checkpoints/last.ckpt", "--out", "out.mp4"


def test_the_demo_fills_its_folder(demo):
    for run in ("vae", "world"):
        names = {path.relative_to(demo / run).as_posix() for path in (demo / run).rglob("*.*")}
        assert names == {
            ".lock",
            "config.yaml",
            "metrics.csv",
            "curves.png",
            "checkpoints/last.ckpt",
            "checkpoints/best.ckpt",
            *(f"media/val_00000{step}.{kind}" for step in (20, 40) for kind in ("mp4", "png")[: 1 + (run == "vae")]),
        }
    assert json.loads((demo / "cache/cache.json").read_text())["latents"]["mode"] == "clip"
    assert np.load(demo / "cache/latents/episode_000000.npy").shape == (17, 4, 8, 8)
    assert {len(rows) for rows in np.load(demo / "cache/controls/episode_000000.npz").values()} == {65}
    assert decode_video(demo / "rollout.mp4").shape == (65, 32, 32, 3)
    assert (demo / "preview.gif").read_bytes().startswith(b"GIF")


def test_a_rollout_starts_at_the_given_frame_and_follows_its_seed(demo, vae):
    rollout = footage_of(demo / "world/checkpoints/last.ckpt")
    batch = rollout.episode(2).batch
    first, again, other = (np.stack(list(rollout.simulator.clips.video(batch, 4, seed=seed))) for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first[1:], other[1:])
    frame = torch.tensor(next(Room(3).frames(2, "camera", 0, 1))).permute(2, 0, 1)[None, :, None] / 127.5 - 1
    expected = (VideoVAE.from_pretrained(vae)(frame)[0, :, 0].permute(1, 2, 0).detach().numpy() + 1) * 127.5
    assert np.abs(first[0] - expected).max() < 1


def test_compare_puts_the_source_video_beside_it_and_moved_files_are_found_by_flags(tmp_path, refused, capsys, vae):
    rollout = chain(lerobot(tmp_path / "set", "v3.0"))
    assert litloom(*rollout, "--episode", 1, "--compare") == 0
    video = decode_video("out.mp4")
    assert video.shape == (17, 24 + 128, 2 * 192, 3)
    assert [read_mark(frame[24:, 192:]) for frame in video] == [(1, frame, 0) for frame in range(17)]
    assert "0, 1, 2" in refused(*rollout, "--episode", 3)
    assert "controls for 10" in refused(*rollout, "--frames", 11)

    for name in ("set", "cache", "vae"):
        shutil.move(name, f"moved {name}")
    assert "--cache" in refused(*rollout, "--vae", "moved vae/checkpoints/last.ckpt")
    assert "--vae" in refused(*rollout, "--cache", "moved cache")
    assert "not the VAE that made the cache" in refused(*rollout, "--cache", "moved cache", "--vae", vae)
    assert litloom(*rollout, "--cache", "moved cache", "--vae", "moved vae/checkpoints/last.ckpt", "--compare") == 0
    assert "The truth shown is the decoded latents" in capsys.readouterr().err
    assert len(decode_video("out.mp4")) == 10


@pytest.mark.slow
@pytest.mark.realdata
@pytest.mark.parametrize(
    ("name", "view", "episode", "frames", "size", "action_width"),
    [
        ("gr00t_v20_h264", "observation.images.ego_view", 4, 328, (256, 256), 44),
        ("internvla_v21_av1_3cam", "video.ego_view", 2, 398, (480, 640), 61),
        ("droid_v30_h264", "observation.image.exterior_image_2_left", 0, 722, (360, 640), 2),
    ],
)
def test_the_chain_runs_on_real_robot_video(samples, name, view, episode, frames, size, action_width):
    rollout = chain(samples / "lerobot" / name, "--views", view, "--episodes", episode)
    assert litloom(*rollout, "--episode", episode) == 0
    assert decode_video("out.mp4").shape == (frames, *size, 3)
    assert np.load(Path(f"cache/controls/episode_{episode:06d}.npz"))["action"].shape == (frames, action_width)
