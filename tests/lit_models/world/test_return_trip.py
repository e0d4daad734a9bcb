"""The built-in rooms, and scoring a return to a place."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from litloom.datamodules import LatentDataModule
from litloom.datamodules.clips import Span
from litloom.datamodules.sources import built_in, room
from litloom.datamodules.world.return_trips import return_trips, returns_to_first_view
from litloom.lit_models.world.data.origin import DataMetadata
from litloom.lit_models.world.evaluation.return_trip import FIRST_VISIT, RETURN, SECOND_VISIT, texture, trip_labels
from litloom.lit_models.world.geometry.cameras import Steps, labels_from_poses, poses_from_labels
from support.data import encode_video
from support.player import SMALL_ROOMS
from support.running import litloom


def scores(run):
    return json.loads(Path(run, "test_metrics.json").read_text()), Path(run, "test_verdict.txt").read_text()


@pytest.mark.parametrize("episode", range(8))
def test_each_room_is_its_own_and_its_labels_are_its_poses(episode):
    rooms = built_in(True, 9)
    path = rooms.path(episode)
    assert np.abs(path.position).max() <= room.REACH
    assert labels_from_poses(path.w2c())[1:].tolist() == path.labels[:-1].tolist()
    own, again, other = (rooms.views(n, path.position[:1], path.yaw[:1]) for n in (episode, episode, episode + 1))
    assert np.array_equal(own, again)
    assert np.array_equal(own[0], next(rooms.frames(episode, "camera", 0, 1)))
    assert np.abs(own.astype(int) - other).mean() > 10


@pytest.mark.parametrize("rooms", [False, True])
def test_the_trip_turns_84_degrees_and_visits_the_same_poses_twice(rooms):
    trip = return_trips(built_in(rooms, 2), [Span(0, 0, 4), Span(1, 0, 4)], torch.zeros(2, 1, 3, 8, 8))
    for w2c, labels in zip(trip["w2c"].numpy(), trip["action"].numpy(), strict=True):
        np.testing.assert_allclose(w2c, poses_from_labels(labels, Steps(0.12, 6)), atol=1e-5)
        degrees = np.degrees(np.arccos(w2c[:, 2, 2].clip(-1, 1)))
        np.testing.assert_allclose([degrees.max(), *degrees[list(RETURN)]], [84, 24, 18, 12, 6, 0], atol=0.05)
        np.testing.assert_allclose(w2c[list(FIRST_VISIT)], w2c[list(SECOND_VISIT)], atol=1e-5)
        assert np.linalg.norm(w2c[RETURN[-1], :3, 3]) == pytest.approx(0.24, abs=1e-4)


def test_a_smear_is_not_sharp_and_noise_is_found():
    path = built_in(True, 1).path(0)
    truth = torch.tensor(built_in(True, 1).views(0, path.position, path.yaw)).permute(0, 3, 1, 2) / 127.5 - 1
    smear = torch.nn.functional.avg_pool2d(truth, 7, 1, 3, count_include_pad=False)
    videos = torch.stack([truth, smear, smear + 0.1 * torch.randn_like(smear)])
    sharpness, noisiness = texture(videos, truth.expand_as(videos))
    assert sharpness[0] == 1 > 0.5 > sharpness[1]
    assert noisiness[2] > 3 * noisiness[0]


def test_recorded_frames_count_only_once_the_camera_has_been_away():
    path, origin = room.camera_path((0, 0, 0), trip_labels(True)[:30], 1), DataMetadata(pose_steps=[0.12, 6])
    found = returns_to_first_view(path.w2c(), room.Room.path_controls(path)["intrinsic"], origin)
    assert 26 <= found.argmax() <= 28
    assert found[found.argmax() :].all()


@pytest.mark.parametrize("returns", [True, False])
def test_recorded_data_is_scored_where_it_returns_or_the_verdict_says_that_it_does_not(returns):
    path = room.camera_path((0, 0, 0), [1] * 12 + [2 if returns else 1] * 12, 1)
    np.save("w2c.npy", path.w2c())
    np.save("lens.npy", room.Room.path_controls(path)["intrinsic"] * [[32], [32], [1]])
    for episode in range(3):
        encode_video(Path(f"{episode}.mp4"), built_in(True, 3).views(episode, path.position, path.yaw))
    lines = (json.dumps({"video_path": f"{n}.mp4", "w2c": "w2c.npy", "intrinsic": "lens.npy"}) for n in range(3))
    Path("list.jsonl").write_text("\n".join(lines))
    size = "--height", 32, "--width", 32
    assert (
        litloom("cache", "--what", "latents", "--dataset-root", "list.jsonl", "--vae", "pooling", *size, "--out", "c")
        == 0
    )
    run = "--data.path", "c", "--trainer.max_steps", 1, "--trainer.default_root_dir", "run"
    assert litloom("fit", *SMALL_ROOMS, *run, "--trainer.limit_val_batches", 0, "--model.sampling_steps", 1) == 0
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt", "--data.val_clip_frames", 25) == 0
    found, verdict = scores("run")
    assert ({"test/psnr_return", "test/psnr_return_window", "test/psnr_return_repeat"} <= set(found)) == returns
    assert ("No scored clip returns" in verdict) != returns
    Path("list.jsonl").unlink()
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt", "--data.val_clip_frames", 3) == 0
    assert "Memory is not scored without the source video" in scores("run")[1]


def test_the_rooms_preset_learns_to_find_an_unseen_room_again():
    run = "--trainer.max_steps", 60, "--trainer.limit_val_batches", 0, "--trainer.default_root_dir", "run"
    data = "--data.room_episodes", 40, "--data.batch_size", 8, "--model.sampling_steps", 1
    assert litloom("fit", *SMALL_ROOMS, *run, *data) == 0
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt", "--data.from_episode_start", True) == 0
    found, verdict = scores("run")
    assert found["test/psnr_return"] > 2 + max(found["test/psnr_return_window"], found["test/psnr_return_repeat"])
    assert found["test/psnr_revisit"] > 2 + found["test/psnr_revisit_window"]
    assert "with retrieval off" in verdict


def test_the_rooms_are_a_kind_of_cache_of_their_own(refused):
    cache = "cache", "--what", "latents", "--vae", "pooling", "--height", 16, "--width", 16, "--episodes", "0-2"
    assert litloom(*cache, "--rooms", "--out", "cache") == litloom("verify", "cache") == 0
    (data := LatentDataModule("cache")).setup()
    assert (data.summary.origin.built_in, data.summary.origin.fps) == ("rooms", 8)
    assert "with --rooms. Use that, or another --out" in refused(*cache, "--out", "cache")
    assert litloom(*cache, "--out", "one") == 0
    assert "without --rooms" in refused(*cache, "--rooms", "--out", "one")
    assert "built-in" in refused(*cache, "--rooms", "--dataset-root", ".", "--out", "other")
