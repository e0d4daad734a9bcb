"""Posed videos, from each pose format to the batch that the model gets."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from litloom.datamodules import LatentDataModule
from litloom.datamodules.formats.pose_files import read_poses
from litloom.datamodules.sources import open_source
from litloom.lit_models import UserError
from litloom.lit_models.world.geometry.cameras import Steps, parse_pose_string, poses_from_labels
from support.data import encode_video, marked_frame, write_lines
from support.running import litloom
from support.world import rigid

FRAMES = 17
K = [[36.0, 0, 24], [0, 40, 16], [0, 0, 1]]
NORMALISED = [[0.75, 0, 0.5], [0, 1.25, 0.5], [0, 0, 1]]
W2C = poses_from_labels(parse_pose_string("w-8,right-8"), Steps(0.02, 0.75))


@pytest.fixture
def line():
    for episode in range(2):
        encode_video(f"set/clips/é {episode}.mp4", [marked_frame(episode, n) for n in range(FRAMES)])
    return {"video_path": "clips/é 0.mp4", "caption": "a walk"}


def controls(*lines):
    write_lines(Path("set/list.jsonl"), lines)
    return open_source(Path("set/list.jsonl")).controls(0)


def write_format(name):
    c2w = np.linalg.inv(W2C)
    if name == "lists":
        return {"w2c": W2C.tolist(), "intrinsic": K}
    if name == "arrays":
        np.save("set/w2c.npy", W2C[:, :3].astype(np.float32))
        np.save("set/k.npy", np.tile(NORMALISED, (FRAMES, 1, 1)))
        return {"w2c": "w2c.npy", "intrinsic": "k.npy"}
    if name == "lingbot":
        np.save("set/clips/poses.npy", c2w)
        np.save("set/clips/intrinsics.npy", np.tile([0.75 * 832, 1.25 * 480, 416, 240], (FRAMES, 1)))
        return {"pose_path": "clips"}
    if name == "training":
        entries = {str(n): {"w2c": pose.tolist(), "intrinsic": K} for n, pose in enumerate(W2C)}
    else:
        entries = {
            str(n): {"extrinsic": pose.tolist(), "K": [[1440, 0, 960], [0, 1350, 540], [0, 0, 1]]}
            for n, pose in enumerate(c2w[::4])
        }
    Path("set/poses.json").write_text(json.dumps(entries, sort_keys=True), encoding="utf-8-sig")
    return {"pose_path": ".\\poses.json"}


@pytest.mark.parametrize("name", ["lists", "arrays", "lingbot", "training", "inference"])
def test_every_format_gives_the_same_cameras(line, name):
    found = controls(line | write_format(name))
    np.testing.assert_allclose(found["w2c"], W2C, atol=1e-5)
    np.testing.assert_allclose(found["intrinsic"], [NORMALISED] * FRAMES, atol=1e-6)


def test_a_pose_string_in_a_file(line):
    Path("set/path.txt").write_bytes(b"\xef\xbb\xbfw-2,\r\nright-2\r\n")
    np.testing.assert_allclose(controls(line | {"pose_path": "path.txt"})["w2c"], W2C, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w2c": W2C[:16].tolist()}, "line 1 has 16 poses, and its video has 17 frames"),
        ({"action": [9] * 18}, "18 actions, and its video has 17"),
        ({"action": [81] * 17}, "from 0 to 80"),
        ({"intrinsic": None}, "both w2c and intrinsic"),
        ({"intrinsic": [[900, 0, 960], [0, 900, 540], [0, 0, 1]]}, "outside the"),
        ({"w2c": W2C.swapaxes(1, 2).tolist()}, "pose 2 is not a rotation"),
        ({"w2c": [[1, 2], [3]]}, "array of finite numbers"),
        ({"w2c": "gone.npy"}, "gone.npy does not exist"),
        ({"w2c": None, "intrinsic": None, "c2w": "a.npy"}, "c2w is not read"),
        ({"video_path": None}, "line 1: video_path is missing"),
    ],
)
def test_bad_poses_are_named(line, change, message):
    with pytest.raises(UserError, match=message):
        controls(line | write_format("lists") | change)


@pytest.mark.parametrize("label", ["{}", "frame_{}.png", "cam0/take2_{:04d}.jpg", "field"])
def test_poses_are_ordered_by_their_frame_numbers_and_a_gap_is_refused(label):
    def read(numbers):
        entries = [{"extrinsic": np.linalg.inv(W2C[n]).tolist()} for n in numbers]
        if label == "field":
            content = [entry | {"frame_id": n} for n, entry in zip(numbers, entries, strict=True)]
        else:
            content = dict(zip(map(label.format, numbers), entries, strict=True))
        Path("a.json").write_text(json.dumps(content))
        return read_poses(Path("a.json")).w2c

    np.testing.assert_allclose(read([10, 11, 8, 9]), W2C[8:12], atol=1e-6)
    np.testing.assert_allclose(read([0, 4, 8]), W2C[:9:4], atol=1e-6)
    with pytest.raises(UserError, match=r"1 gap\(s\) in its frame numbers, the first after 10"):
        read([8, 9, 10, 12])


def test_missing_poses_are_never_the_identity(line):
    with pytest.raises(UserError, match="line 2 has no poses"):
        controls(line | write_format("lists"), line)


@pytest.mark.parametrize(("mode", "stride"), [("clip", 1), ("frames", 4)])
def test_poses_labels_and_intrinsics_follow_the_crop_the_resize_and_the_stride(line, vae, mode, stride):
    posed = line | {"w2c": (W2C @ rigid(1, distance=5000).numpy()).tolist(), "intrinsic": K}
    write_lines(Path("set/list.jsonl"), [posed, posed | {"video_path": "clips/é 1.mp4"}])
    size = "--height", 8, "--width", 24, "--mode", mode
    assert (
        litloom("cache", "--what", "latents", "--dataset-root", "set/list.jsonl", "--vae", vae, "--out", "cache", *size)
        == 0
    )
    np.testing.assert_allclose(
        np.load("cache/controls/episode_000000.npz")["intrinsic"][3], [[18, 0, 12], [0, 10, 4], [0, 0, 1]]
    )
    data = LatentDataModule("cache", clip_frames=3, frame_stride=stride, batch_size=16, test_fraction=0)
    batch = next(iter(data.train_dataloader()))
    stored = torch.from_numpy(np.load("cache/latents/episode_000000.npy")[::stride]).float()
    starts = [next(n for n in range(3) if torch.equal(clip[1:], stored[n + 1 : n + 3])) for clip in batch["video"]]
    assert set(starts) == {0, 1, 2}
    for row, start in enumerate(starts):
        poses = W2C[4 * start :: 4][:3]
        np.testing.assert_allclose(batch["w2c"][row], poses @ np.linalg.inv(poses[0]), atol=1e-6)
        assert batch["action"][row].tolist() == [0, 9, 9, 1, 1][start : start + 3]
    np.testing.assert_allclose(batch["intrinsic"][0, 0], NORMALISED)
    assert data.summary.origin.pose_steps == pytest.approx([0.08, 3])


def test_a_folder_of_plain_videos_is_cached_past_a_bad_one(line, vae, refused):
    Path("set/clips/z.mp4").write_text("not a video")
    cache = (
        "cache",
        "--what",
        "latents",
        "--dataset-root",
        "set",
        "--vae",
        vae,
        "--out",
        "cache",
        "--height",
        8,
        "--width",
        8,
    )
    assert "z.mp4 is not a video" in refused(*cache)
    assert [len(np.load(path)) for path in Path("cache/latents").iterdir()] == [FRAMES] * 2


def test_actions_of_another_width_are_refused_before_training(line, refused):
    lines = [line | {"action": [[0.5] * width] * FRAMES} for width in (2, 3, 3)]
    write_lines(Path("set/list.jsonl"), lines)
    cache = "cache", "--what", "latents", "--dataset-root", "set/list.jsonl", "--vae", "pooling", "--out", "cache"
    cache += "--height", 8, "--width", 8
    fault = "episode 0: it has actions of width 2, and episode 1 has actions of width 3"
    assert fault in refused("verify", "set/list.jsonl")
    assert fault in refused(*cache)
    assert sorted(path.stem for path in Path("cache/latents").iterdir()) == ["episode_000001", "episode_000002"]
    assert litloom(*cache, "--episodes", 0) == 0
    assert fault in refused("verify", "cache")
