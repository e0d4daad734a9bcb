"""`litloom demo` on a data set, the export that it ends with, and the split that its stages share."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from litloom.callbacks import Checkpointer
from litloom.commands.demo.plan import frame_stride
from litloom.commands.demo.sizes import picture_size
from litloom.datamodules import EpisodeDataModule, LatentDataModule, VideoDataModule
from litloom.datamodules.clips import Split
from litloom.lit_models import Simulator, WorldModel
from litloom.lit_models.world.inference.pictures import to_uint8
from support.cards import card_of, run_card_program
from support.data import decode_video, encode_video, lerobot, read_mark, rewrite_parquet
from support.hand import hand_actions, hand_frame, hand_robot
from support.running import checkpoint, history, litloom, plain_trainer


def tiny_demo(root, *flags):
    return "demo", "--preset", "tiny", "--dataset-root", root, "--out", "out", *flags


def test_it_ends_with_a_model_a_verdict_and_a_labelled_video(robot_demo):
    scores = json.loads((robot_demo / "world/test_metrics.json").read_text())
    controls = "repeat_first_frame", "wrong_controls", "mean_picture", "vae"
    assert {"test/psnr", "test/ssim", *(f"test/psnr_{name}" for name in controls)} <= scores.keys()
    assert (scores["test/horizon_seconds"], scores["test/episodes"]) == (pytest.approx(6 / 7.5), 1)
    assert f"scores {scores['test/psnr']:.1f} dB" in (robot_demo / "world/test_verdict.txt").read_text()
    origin = Simulator.from_pretrained(robot_demo / "model").model.origin
    assert (origin.trained_on, origin.held_out) == ([0, 1, 3, 4], [5, 2])
    video = decode_video(robot_demo / "comparison.mp4")
    assert video.shape == (7, 192 + 2 * 24, 2 * 256, 3)
    assert np.abs(video[3, 24:-24:4, 256::4].astype(int) - hand_frame(5, 12)).mean() < 8
    assert video[0, :24].min() < 100 < np.median(video[0, :24])


def test_a_rollouts_psnr_chooses_the_best_checkpoint(robot_demo):
    scored = {row["step"]: row["val/psnr"] for row in history(robot_demo / "world") if "val/psnr" in row}
    assert len(scored) == 2
    assert checkpoint(robot_demo / "world", "best")["global_step"] == max(scored, key=scored.get)
    (state,) = (
        state for name, state in checkpoint(robot_demo / "world")["callbacks"].items() if "Checkpointer" in name
    )
    assert state["best_model_score"] == pytest.approx(max(scored.values()))


def test_it_says_what_it_picked_and_takes_a_partial_download(capsys):
    hand_robot("set", (13,) * 6, ("a", "b", "c"))
    next(Path("set").glob("videos/*/b/episode_000001.mp4")).unlink()
    command = tiny_demo("set", "--views", "b,a", "--episodes", "0-4", "--action-key", "observation.state")
    assert litloom(*command) == 0
    said, warned = capsys.readouterr()
    assert "Left out 1 episode(s) whose files are not downloaded (1)" in warned
    for line in (
        "Cameras: b, a",
        "Size: 24×32 for each camera, from their 48×64",
        "Stride: 3,",
        "Actions: 3 numbers a frame, from observation.state",
        "State: 3 numbers a frame, from observation.state",
    ):
        assert line in said
    assert "### Scores of `b`" in card_of("out/model")
    assert (
        run_card_program("out/model")["frames"].shape[1:]
        == Simulator.from_pretrained("out/model").starts[0].picture.shape
    )
    assert said.count("trains on 2 episode(s) (0,3); validates on 1 episode(s) (2); tests on 1 episode(s) (4)") == 4
    assert all(said.count(f"\n{name}: ") == 3 for name in ("Device", "Parameters", "Batch"))
    assert "Each camera beside its best still picture: b " in said
    assert checkpoint("out/vae")["datamodule_hyper_parameters"]["layout"] == "separate"
    assert Simulator.from_pretrained("out/model").size == (24, 64)


@pytest.mark.slow
def test_it_takes_one_video_without_actions():
    encode_video("clip.mp4", [hand_frame(0, frame) for frame in range(90)])
    assert litloom(*tiny_demo("clip.mp4")) == 0
    assert "test/psnr_wrong_controls" not in json.loads(Path("out/world/test_metrics.json").read_text())
    sim = Simulator.from_pretrained("out/model")
    sim.reset(hand_frame(0, 0))
    assert sim.step().shape == (1, 24, 32, 3)


def test_the_videos_of_lerobot_sets_are_not_taken_for_plain_ones(refused):
    lerobot("sets/mine")
    assert "Give that one's folder, sets/mine" in refused(*tiny_demo("sets"))
    shutil.rmtree("sets/mine/meta")
    assert "has no meta/info.json" in refused(*tiny_demo("sets/mine"))


def test_a_run_whose_best_was_chosen_by_the_loss_goes_on_by_the_loss(robot_demo):
    def fit(steps, resume, **settings):
        saver, data = Checkpointer(**settings), LatentDataModule(robot_demo / "cache", batch_size=2)
        schedule = {"max_steps": steps, "val_check_interval": 1, "check_val_every_n_epoch": None}
        trainer = plain_trainer(callbacks=[saver], enable_checkpointing=True, **schedule)
        trainer.fit(WorldModel(sampling_steps=1, lr=steps**3 / 100, warmup_steps=0), data, ckpt_path=resume)
        return saver.monitor

    fit(1, None, monitor="val/loss")
    assert fit(4, "checkpoints/last.ckpt") == "val/loss"
    assert checkpoint(".", "best")["global_step"] == 1


def test_a_to_timestamp_at_the_last_frame_loses_no_frame():
    def at_last_frame(table):
        name = next(name for name in table.column_names if name.endswith("to_timestamp"))
        return table.set_column(table.column_names.index(name), name, pa.array(table[name].to_numpy() - 1 / 30))

    rewrite_parquet(lerobot("set", "v3.0"), "meta/episodes/*/*.parquet", at_last_frame)
    batches = EpisodeDataModule("set", height=32, width=48).predict_dataloader()
    marks = [read_mark(frame)[:2] for batch in batches for frame in to_uint8(batch["frames"])]
    assert marks == [(episode, frame) for episode, length in enumerate((13, 17, 10)) for frame in range(length)]


def test_the_vae_trains_on_the_caches_pictures_and_on_no_held_out_episode():
    lerobot("set", lengths=(5,) * 6, cameras=("a", "b", "c"))
    pictures = {"path": "set", "views": "c,a,b", "height": 32, "width": 96}
    cached = {}
    for batch in EpisodeDataModule(**pictures).predict_dataloader():
        cached |= {to_uint8(frame).tobytes(): batch["episode"] for frame in batch["frames"]}
    data = VideoDataModule(**pictures, as_cached=True, clip_frames=1, target_fps=None, test_fraction=0.1, batch_size=64)
    data.setup("fit")
    seen = {cached[to_uint8(clip[:, 0]).tobytes()] for batch in data.train_dataloader() for clip in batch["video"]}
    assert seen == {0, 1, 3, 4}


def test_cache_warns_where_the_vae_is_far_worse_than_on_its_own_pictures(robot_demo, capsys):
    flags = (
        "cache",
        "--what",
        "latents",
        "--vae",
        robot_demo / "vae/checkpoints/last.ckpt",
        "--height",
        24,
        "--width",
        32,
    )
    for root, warns in ((robot_demo.parent / "set", False), (lerobot("stripes"), True)):
        assert litloom(*flags, "--dataset-root", root, "--out", f"cache {warns}") == 0
        said, warned = capsys.readouterr()
        assert "dB on its own validation data" in said
        assert ("less on these pictures than on its own" in warned) == warns


@pytest.mark.slow
def test_the_rooms_demo_ends_with_a_return_trip_and_the_command_to_play(capsys):
    command = "demo", "--preset", "tiny", "--out", "my rooms"
    assert litloom(*command, "--rooms") == 0
    said = capsys.readouterr().out
    assert "with retrieval off" in said
    assert said.endswith("litloom play --ckpt 'my rooms/model'\n")
    sim = Simulator.from_pretrained("my rooms/model")
    sim.reset(sim.starts[0])
    assert sim.step("w+left").shape == (1, 32, 32, 3)


def test_the_size_and_the_stride_suit_any_camera():
    assert [picture_size(*camera, 48 * 64) for camera in ((480, 640), (256, 256), (1280, 720))] == [
        (48, 64),
        (56, 56),
        (72, 40),
    ]
    assert [frame_stride(fps, 300) for fps in (5, 10, 15, 29.97, 30, 50)] == [1, 2, 2, 4, 4, 7]
    rng = np.random.default_rng(0)
    for height, width, fps, length in rng.integers(2, 4000, (200, 4)).tolist():
        rows, columns = picture_size(height, width, 48 * 64)
        assert rows % 8 == columns % 8 == 0
        assert 0.75 < rows * columns / (48 * 64) < 1.3
        assert 1 <= frame_stride(fps / 30, length) < length


def test_no_frame_is_in_two_parts_of_a_split():
    rng = np.random.default_rng(0)
    for count in (*range(1, 30), 100):
        lengths = dict(
            zip(rng.choice(500, count, replace=False).tolist(), rng.integers(8, 30, count).tolist(), strict=True)
        )
        split = Split.of(lengths, 0.05, 0.1, 2)
        frames = [(span.episode, frame) for part in split for span in part for frame in range(span.start, span.stop)]
        assert all(split)
        assert sorted(frames) == sorted((episode, frame) for episode in lengths for frame in range(lengths[episode]))
        assert [span.episode for span in split.test] == sorted(lengths)[-max(1, round(count / 10)) :]


def test_a_training_clip_has_its_own_actions_and_given_frames_from_before_it(robot_demo):
    data = LatentDataModule(robot_demo / "cache", 3, frame_stride=4, random_offset=True, first_frame_gap=3)
    data.setup("fit")
    latents = [np.load(path) for path in sorted(robot_demo.glob("cache/latents/*.npy"))]
    rows = [np.load(path)["action"] for path in sorted(robot_demo.glob("cache/controls/*.npz"))]
    offsets = set()
    for batch in (batch for _ in range(3) for batch in data.train_dataloader()):
        assert batch["i2v_mask"].tolist() == [[0, 0, 0, 1, 1]] * len(batch["video"])
        for video, action in zip(batch["video"].numpy(), batch["action"].numpy(), strict=True):
            ((episode, last),) = [
                (n, t + 1) for n in range(6) for t in range(24) if (rows[n][t] == action[-1, -3:]).all()
            ]
            assert np.array_equal(action[3:].reshape(8, 3), rows[episode][last - 8 : last])
            assert np.array_equal(video[2:], latents[episode][last - 8 : last + 1 : 4])
            assert any(np.array_equal(video[0], latents[episode][t]) for t in range(last - 8, -1, -4))
            offsets.add(last % 4)
    assert offsets == {0, 1, 2, 3}


@pytest.mark.parametrize("preset", ["world/simulator", pytest.param("world/robot", marks=pytest.mark.slow)])
def test_the_robot_preset_learns_to_follow_its_actions(robot_demo, preset):
    hand_robot("set", (81,) * 12)
    pictures = "--height", 24, "--width", 32, "--vae", robot_demo / "model/vae"
    assert litloom("cache", "--what", "latents", "--dataset-root", "set", *pictures, "--out", "cache") == 0
    shutil.rmtree("set")  # The truth is then the decoded latents, so the short training of the VAE does not count.
    data = "--data.path", "cache", "--data.frame_stride", 4, "--data.clip_frames", 3, "--data.horizon_seconds", 0.6
    data += "--data.batch_size", 16
    short = "--trainer.max_steps", 150, "--model.network.width", 16, "--trainer.default_root_dir", "run"
    assert litloom("fit", "--config", preset, *data, *short, "--model.perceptual", "none") == 0
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt") == 0
    scores = json.loads(Path("run/test_metrics.json").read_text())
    assert scores["test/psnr"] > 2 + max(scores["test/psnr_repeat_first_frame"], scores["test/psnr_wrong_controls"])
    if preset == "world/simulator":
        assert_holds_still(Simulator.from_pretrained("run/checkpoints/last.ckpt"))


def assert_holds_still(sim):
    sim.reset(hand_frame(11, 0))
    for rows in hand_actions(11, 12).reshape(3, 4, -1):
        sim.step(rows)
    held = [sim.step(rows[-1]).astype(int) for _ in range(60)]
    assert np.abs(held[-1] - held[15]).max() <= 1
    assert held[-1][..., 0].max() > (40 + 250) / 2  # It is nearer the hand's red than the background's.


@pytest.mark.realdata
@pytest.mark.slow
@pytest.mark.parametrize("name", ["gr00t_v20_h264", "internvla_v21_av1_3cam", "droid_v30_h264"])
def test_it_runs_on_real_partial_downloads(samples, name):
    assert litloom(*tiny_demo(samples / "lerobot" / name)) == 0
    sim = Simulator.from_pretrained("out/model")
    sim.reset(sim.starts[0].picture)
    assert sim.step(sim.starts[0].actions[: sim.rows_per_step]).shape == (1, *sim.size, 3)
