"""A cache is right or says that it is not: through reruns, shards, kills, bad episodes and other tools' folders."""

import json
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from litloom.callbacks.cache_jobs import LatentJob
from litloom.commands import cache as command
from litloom.datamodules import LatentDataModule
from litloom.datamodules.episode_lists import format_episodes, parse_episodes
from support.data import CAMERA, TASKS, encode_video, lerobot, marked_frame, write_lines
from support.running import history, in_processes, killed_in_episode, litloom
from support.wan import save_text_encoder, wan_vae

LENGTHS = (13, 17, 10, 9)
WHERE = ("--dataset-root", "set", "--out", "cache")
TEXT = ("cache", "--what", "text", *WHERE, "--text-encoder", "t5", "--max-text-tokens", 6, "--batch", 3)
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@pytest.fixture
def cache(vae):
    lerobot("set", lengths=LENGTHS)
    shutil.copy(vae, "vae.ckpt")
    return "cache", "--what", "latents", *WHERE, "--vae", "vae.ckpt", "--height", 16, "--width", 32, "--batch", 4


def video(episode):
    return Path(f"set/videos/chunk-{episode // 2:03d}/{CAMERA}/episode_{episode:06d}.mp4")


def rows(episode):
    return Path(f"set/data/chunk-{episode // 2:03d}/episode_{episode:06d}.parquet")


def latents(episode):
    return Path(f"cache/latents/episode_{episode:06d}.npy")


def contents(folder="cache"):
    return {path.name: path.read_bytes() for path in Path(folder, "latents").iterdir()}


def inodes():
    return {int(path.stem[-6:]): path.stat().st_ino for path in Path("cache/latents").glob("*.npy")}


def test_a_second_run_encodes_only_what_is_new_or_changed(cache, monkeypatch):
    assert litloom(*cache, "--episodes", "0-2") == 0
    before = inodes()
    encode_video(video(1), [marked_frame(5, n) for n in range(17)])
    shutil.copytree("set", "copy", copy_function=shutil.copy)
    shutil.rmtree("set")
    assert litloom(*cache, "--dataset-root", "copy") == 0
    assert [episode for episode, inode in inodes().items() if before.get(episode) == inode] in ([0, 2], [2, 0])
    assert len(inodes()) == 4
    monkeypatch.setattr(command, "LatentEncoder", None)
    assert litloom(*cache, "--dataset-root", "copy") == 0


def test_adding_to_a_shared_v3_file_leaves_the_earlier_episodes_alone(cache):
    shutil.rmtree("set")
    lerobot("set", "v3.0", LENGTHS[:1], codec="png")
    assert litloom(*cache) == 0
    before = inodes()
    lerobot("set", "v3.0", LENGTHS, codec="png")
    assert litloom(*cache) == 0
    assert (len(inodes()), inodes()[0]) == (4, before[0])


@pytest.mark.slow
def test_shards_devices_and_overlapping_jobs_all_make_the_same_cache(cache, refused):
    assert litloom(*cache, "--out", "whole") == 0
    assert litloom(*cache, "--episodes", "3,0,2", "--shard", 1, "--num-shards", 2) == 0
    assert list(inodes()) == [2]
    assert [line.split(":")[0].strip() for line in refused("verify", "cache").splitlines()[1:]] == [
        "episode 0",
        "episode 3",
    ]
    assert in_processes(2, *cache, "--devices", 2) == [0, 0]
    assert in_processes(3, *cache, "--out", "raced", joined=False) == [0, 0, 0]
    assert contents() == contents("raced") == contents("whole")
    assert litloom("verify", "raced") == 0


@pytest.mark.parametrize(("how", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 143)])
@pytest.mark.slow
def test_a_killed_job_leaves_no_partial_episode_and_resumes(cache, how, status):
    assert litloom(*cache, "--out", "whole") == 0
    assert in_processes(1, *cache, target=partial(killed_in_episode, how=how)) == [status]
    before = inodes()
    assert list(before) == [0]
    assert litloom(*cache) == 0
    assert (inodes()[0], contents()) == (before[0], contents("whole"))


def test_bad_episodes_are_all_listed_after_the_others_are_finished(cache, refused):
    encode_video(video(0), [marked_frame(0, n) for n in range(11)])
    video(1).write_text(LFS)
    rows(3).write_bytes(rows(3).read_bytes()[:-20])
    for message in (refused(*cache), refused("verify", "set")):
        short, pointer, footer = message.splitlines()[1:]
        assert "has 11 frames for episode 0, which has 13" in short
        assert "episode 1:" in pointer
        assert "LFS" in pointer
        assert "episode 3:" in footer
        assert "no parquet footer" in footer
    assert sorted(path.name for path in Path("cache").glob("*/*")) == ["episode_000002.npy", "episode_000002.npz"]


def test_a_source_that_goes_missing_never_costs_finished_latents(cache, refused):
    assert litloom(*cache) == 0
    before = contents()
    video(1).unlink()
    assert "episode 1" in refused(*cache)
    assert contents() == before


@pytest.mark.parametrize("value", [float("nan"), 1e6], ids=["nan", "beyond float16"])
def test_non_finite_latents_are_never_stored(cache, refused, value):
    saved = torch.load("vae.ckpt")
    saved["state_dict"]["network.encoder.moments.bias"][0] = value
    torch.save(saved, "vae.ckpt")
    assert refused(*cache).count("non-finite latents") == 4
    assert not list(Path("cache").glob("*/*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--width", 48), "width 32, and this run has width 48"),
        (("--mode", "clip"), "mode frames"),
        (("--precision", "bf16"), "precision 32"),
        (("--action-key", "observation.state"), "action_keys"),
        (("--vae", "wan"), "made with vae"),
        (("--dataset-root", "other"), "is another"),
        (("--shard", 2, "--num-shards", 2), "--shard 2 is out of range"),
    ],
)
def test_settings_that_differ_from_the_caches_are_named(cache, refused, flags, message):
    assert litloom(*cache, "--episodes", 0) == 0
    header = Path("cache/cache.json").read_text()
    wan_vae().save_pretrained("wan")
    lerobot("other", lengths=(12, 5))
    assert message in refused(*cache, *flags)
    assert (list(inodes()), Path("cache/cache.json").read_text()) == ([0], header)


def test_verify_finds_each_kind_of_damage(cache, refused):
    shutil.rmtree("set")
    lerobot("set", lengths=(5,) * 7)
    assert (litloom("verify", "set"), litloom(*cache), litloom("verify", "cache")) == (0, 0, 0)
    latents(0).unlink()
    latents(1).write_bytes(latents(1).read_bytes()[:-2])
    shutil.copy(latents(6), latents(2))
    np.save(latents(3), np.load(latents(3)) * np.float16("nan"))
    Path("cache/controls/episode_000004.npz").unlink()
    encode_video(video(5), [marked_frame(0, n) for n in range(5)])
    faults = refused("verify", "cache").splitlines()[1:]
    causes = ("is missing", "is damaged", "fails its checksum", "non-finite", "npz is missing", "source has changed")
    for episode, (fault, cause) in enumerate(zip(faults, causes, strict=True)):
        assert f"episode {episode}:" in fault
        assert cause in fault


def test_text_is_cached_for_every_task_and_joined_to_its_frames(cache, capsys, refused, monkeypatch):
    network, tokenizer = save_text_encoder("t5")
    texts = {9: "the cube " * 5, **dict(enumerate(TASKS))}
    write_lines(Path("set/meta/tasks.jsonl"), [{"task_index": n, "task": text} for n, text in texts.items()])
    assert (litloom(*TEXT), litloom(*cache), litloom("verify", "cache")) == (0, 0, 0)
    assert "Cut 1 of 4 task text(s)" in capsys.readouterr().err
    stored = dict(np.load("cache/text_cache.npz"))
    assert (stored["tokens"].dtype, stored["mask"].dtype, stored["task_index"].tolist()) == (
        np.float16,
        bool,
        [0, 1, 2, 9],
    )
    assert (stored["mask"].sum(1).tolist(), stored["empty_mask"].sum()) == ([4, 2, 4, 6], 1)
    assert not stored["tokens"][~stored["mask"]].any()
    for text, tokens in (("", stored["empty_tokens"]), (TASKS[2], stored["tokens"][2])):
        expected = network(tokenizer(text, return_tensors="pt").input_ids).last_hidden_state[0]
        np.testing.assert_allclose(tokens[: len(expected)], expected, rtol=1e-3, atol=1e-4)

    batch = next(iter(LatentDataModule("cache", batch_size=9, val_fraction=0).train_dataloader()))
    tasks = 2 * (batch["action"][:, -1, 0].long() % 2)
    assert set(tasks.tolist()) == {0, 2}
    assert np.array_equal(batch["text"], stored["tokens"][tasks])
    assert np.array_equal(batch["text_mask"], stored["mask"][tasks])

    assert in_processes(2, *TEXT, "--out", "shared", "--devices", 2) == [0, 0]
    np.testing.assert_allclose(np.load("shared/text_cache.npz")["tokens"], stored["tokens"], atol=2e-3)
    save_text_encoder("other", seed=1)
    assert "max_text_tokens 6" in refused(*TEXT, "--max-text-tokens", 8)
    assert "made with text_encoder" in refused(*TEXT, "--text-encoder", "other")
    monkeypatch.setattr(command, "TextEncoder", None)
    assert litloom(*TEXT) == 0
    write_lines(Path("set/meta/tasks.jsonl"), [{"task_index": n, "task": "valid"} for n in texts])
    assert "tasks are not those" in refused("verify", "cache")


def test_another_tools_cache_trains_as_it_is_and_gains_controls_without_encoding(cache, refused):
    wan_vae().save_pretrained("wan")
    wan_vae(seed=1).save_pretrained("other wan")
    save_text_encoder("t5")
    cache = *cache, "--vae", "wan"
    assert litloom(*cache, "--out", "ours", "--episodes", "0-2") == 0
    shutil.copytree("ours/latents", "cache/latents")
    tokens = np.ones((3, 6, 12), np.float16)
    np.savez_compressed("cache/text_cache.npz", tokens=tokens, mask=np.ones((3, 6), bool), task_index=np.arange(3))
    before, text = inodes(), Path("cache/text_cache.npz").read_bytes()
    fit = (
        "fit",
        "--config",
        "world/tiny",
        "--data.path",
        "cache",
        "--trainer.max_steps",
        2,
        "--trainer.default_root_dir",
    )
    assert (litloom("verify", "cache"), litloom(*fit, "run")) == (0, 0)
    assert len(history("run")) == 2
    assert "--vae" in refused("rollout", "--ckpt", "run/checkpoints/last.ckpt", "--out", "a.mp4")
    assert litloom("rollout", "--ckpt", "run/checkpoints/last.ckpt", "--out", "a.mp4", "--vae", "wan") == 0

    assert "width 32, and this run has width 64" in refused(*cache, "--width", 64)
    assert "do not reproduce the first frame" in refused(*cache, "--vae", "other wan")
    assert (litloom(*cache), litloom(*TEXT), litloom("verify", "cache")) == (0, 0, 0)
    assert before.items() < inodes().items()
    assert Path("cache/text_cache.npz").read_bytes() == text
    header = json.loads(Path("cache/cache.json").read_text())
    assert header["latents"]["vae"]["status"] == header["text"]["text_encoder"]["status"] == "unverified"
    assert {"action", "text"} <= set(next(iter(LatentDataModule("cache").train_dataloader())))


@pytest.mark.parametrize("seed", range(10))
def test_episode_lists_survive_being_written_as_ranges(seed):
    episodes = np.flatnonzero(np.random.default_rng(seed).random(60) < 0.1 + seed / 10).tolist()
    assert parse_episodes(format_episodes(reversed(episodes))) == episodes


def test_deleting_the_header_does_not_let_two_vaes_mix(cache, refused):
    for seed in (0, 1):
        wan_vae(seed).save_pretrained(f"wan{seed}")
    assert litloom(*cache, "--vae", "wan0", "--episodes", 0) == 0
    Path("cache/cache.json").unlink()
    assert "do not reproduce" in refused(*cache, "--vae", "wan1")
    assert list(inodes()) == [0]


def test_a_partial_download_can_be_chosen_around_and_an_empty_cache_takes_new_settings(cache, refused):
    video(1).unlink()
    assert "episode 1" in refused(*cache, "--episodes", 1, "--width", 48)
    assert "leave them out with --episodes 0,2-3" in refused(*cache)
    assert "episode 1" in refused("verify", "cache")
    assert (litloom(*cache, "--episodes", "0,2,3"), litloom("verify", "cache")) == (0, 0)


def test_a_model_refuses_a_cache_whose_numbers_mean_something_else(cache, refused):
    assert (litloom(*cache), litloom(*cache, "--out", "states", "--action-key", "observation.state")) == (0, 0)
    fit = (
        "fit",
        "--config",
        "world/tiny",
        "--trainer.max_steps",
        1,
        "--trainer.default_root_dir",
        "run",
        "--ckpt_path",
        "last",
    )
    assert litloom(*fit, "--data.path", "cache") == 0
    assert "action_keys" in refused(*fit, "--data.path", "states")
    assert "action_keys" in refused(
        "rollout", "--ckpt", "run/checkpoints/last.ckpt", "--cache", "states", "--out", "a.mp4"
    )
    shutil.rmtree("cache/controls")
    assert "episode_000000.npz is missing" in refused(*fit)


def test_a_job_that_wrote_nothing_does_not_bind_the_next(cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(LatentJob, "add", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        assert litloom(*cache) == 1
    assert litloom(*cache, "--dataset-root", lerobot("other"), "--height", 32, "--mode", "clip") == 0
    assert litloom(*cache) == 2
