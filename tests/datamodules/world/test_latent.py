from pathlib import Path

import numpy as np
import pytest
import torch

from litloom.datamodules import LatentDataModule
from litloom.datamodules.clips import Span
from litloom.datamodules.encoding.cache import Cache
from litloom.datamodules.world import summary
from litloom.datamodules.world.clips import world_batch
from litloom.datamodules.world.store import CachedLatents
from litloom.lit_models import UserError
from litloom.lit_models.world.inference.actions import align
from support.data import actions
from support.running import checkpoint, litloom


def bare_cache(lengths, shape=(5, 3, 7), controls=True):
    """Latent t of episode e is filled with 100·e + t."""
    Path("cache/latents").mkdir(parents=True)
    for episode, length in enumerate(lengths):
        values = 100 * episode + np.arange(length, dtype=np.float16)
        np.save(f"cache/latents/episode_{episode:06d}.npy", np.tile(values[:, None, None, None], (1, *shape)))
        if controls:
            Cache("cache").write_controls(episode, {"action": actions(episode, length)}, {})
    return "cache"


def test_an_action_conditions_the_next_frame():
    rows = {"action": np.arange(10.0)[:, None], "task_index": np.arange(10)}
    frames, clip = align(rows, 10, 1), align(rows, 3, 4)
    assert frames["action"][1:, 0].tolist() == list(range(9))
    assert clip["action"][1:].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert (clip["action_mask"].tolist(), clip["task_index"].tolist()) == ([False, True, True], [0, 4, 8])
    assert align({"action": np.array([9, 9, 9, 9, 2, 2, 2, 2, 0])}, 3, 4)["action"].tolist() == [0, 9, 2]


def test_clips_line_up_with_their_actions_and_short_episodes_are_masked():
    data = LatentDataModule(bare_cache([12, 3, 9]), clip_frames=6, batch_size=9, test_fraction=0)
    batch = next(iter(data.train_dataloader()))
    assert batch["i2v_mask"].tolist() == [[0, 1, 1, 1, 1, 1]] * 9
    for row in range(9):
        real, acted = batch["frame_mask"][row], batch["action_mask"][row] & batch["frame_mask"][row]
        values, action = batch["video"][row, :, 0, 0, 0], batch["action"][row]
        assert real.sum() == (6 if values[0] < 100 else 3)
        assert values[real].diff().eq(1).all()
        assert torch.equal((100 * action[:, 0] + action[:, 1] + 1)[acted], values[acted])
        assert torch.equal(acted, real & (values % 100 > 0))


@pytest.mark.parametrize("lengths", [[40, 3, 7, 9], [30]])
def test_a_clip_that_skips_frames_keeps_their_poses_and_stays_out_of_the_held_out_ones(lengths):
    bare_cache(lengths, controls=False)
    for episode, length in enumerate(lengths):
        w2c = np.tile(np.eye(4), (length, 1, 1))
        w2c[:, 2, 3] = -np.arange(length)
        Cache("cache").write_controls(episode, {"w2c": w2c, "intrinsic": np.tile(np.eye(3), (length, 1, 1))}, {})
    with pytest.raises(UserError, match="the pictures' size"):
        LatentDataModule("cache").setup()
    Path("cache/cache.json").write_text('{"format_version": 1, "latents": {"height": 8, "width": 8}}')
    data, steps = LatentDataModule("cache", clip_frames=4, batch_size=20, max_frame_skip=5), set()
    for batch in (batch for _ in range(4) for batch in data.train_dataloader()):
        values, real = batch["video"][:, :, 0, 0, 0], batch.get("frame_mask", torch.ones(20, 4, dtype=torch.bool))
        assert torch.equal(batch["w2c"][:, :, 2, 3], values[:, :1] - values)
        assert values.max() < (300 if lengths[1:] else 27)
        steps |= set(values.diff()[real[: len(values), 1:]].tolist())
    assert steps == {1, 2, 3, 4, 5, 6}
    assert all(batch["video"][:, :, 0, 0, 0].diff().eq(1).all() for batch in data.val_dataloader())


def test_skipping_frames_needs_poses():
    with pytest.raises(UserError, match="max_frame_skip needs camera poses"):
        LatentDataModule(bare_cache([12, 9]), max_frame_skip=2).setup()


def test_statistics_come_from_the_training_episodes_alone():
    data = LatentDataModule(bare_cache([12, 9, 3, 7]))
    data.setup()
    found = data.summary.statistics
    used = np.concatenate([actions(0, 12)[:-1], actions(2, 3)[:-1]])
    values = np.concatenate([np.arange(12), 200 + np.arange(3)])
    np.testing.assert_allclose([found["action_mean"], found["action_std"]], [used.mean(0), used.std(0)], rtol=1e-5)
    np.testing.assert_allclose(
        [found["latent_mean"], found["latent_std"]], [[values.mean()] * 5, [values.std()] * 5], rtol=1e-5
    )
    assert data.summary.origin.held_out == [3, 1]


@pytest.mark.parametrize("preset", ["tiny", "demo"])
@pytest.mark.parametrize("controls", [True, False], ids=["actions", "latents alone"])
def test_the_presets_train_on_any_shape(preset, controls):
    path = bare_cache([7, 2, 3], controls=controls)
    assert (
        litloom(
            "fit",
            "--config",
            f"world/{preset}",
            "--data.path",
            path,
            "--trainer.default_root_dir",
            "run",
            "--trainer.max_steps",
            2,
        )
        == 0
    )
    assert checkpoint("run")["litloom"]["inputs"] == {
        "channels": 5,
        "action_dim": 3 * controls,
        "action_labels": False,
        "cameras": False,
        "text_dim": 0,
        "action_rows": 1,
    }


def test_poses_far_from_the_origin_keep_their_small_steps(demo):
    store = CachedLatents(demo / "cache")
    near = world_batch(store, [Span(0, 2, 6)], 4)
    shift = np.eye(4)
    shift[:3, 3] = 5800
    store[0]["w2c"] = store[0]["w2c"] @ shift
    torch.testing.assert_close(world_batch(store, [Span(0, 2, 6)], 4)["w2c"], near["w2c"], rtol=0, atol=1e-7)
    assert near["intrinsic"][0, 0, :2, 2].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda cache: cache.latents_path(1).write_bytes(cache.latents_path(1).read_bytes()[:-9]),
            "000001.npy is damaged",
        ),
        (lambda cache: np.save(cache.latents_path(1), np.array([{}]), allow_pickle=1), "000001.npy is damaged"),
        (lambda cache: np.save(cache.latents_path(1), np.zeros((4, 5, 3, 8))), r"latents is \[5, 3, 8\] in episode 1"),
        (lambda cache: np.save(cache.latents_path(1), np.full((4, 5, 3, 7), np.nan)), "episode 1 has non-finite"),
        (lambda cache: cache.controls_path(1).write_text("junk"), "000001.npz is damaged"),
        (lambda cache: cache.controls_path(1).unlink(), "action is missing in episode 1"),
        (lambda cache: cache.write_controls(1, {"action": actions(1, 3)}, {}), "3 rows of action.*4 latents"),
        (lambda cache: (cache.root / "cache.json").write_text('{"format_version": 3}'), "format version 3"),
    ],
)
def test_a_damaged_cache_is_named_before_training(damage, message):
    damage(Cache(bare_cache([4, 4, 4, 4, 4])))
    with pytest.raises(UserError, match=message):
        LatentDataModule("cache").setup()


@pytest.mark.parametrize(("by_length", "share"), [(True, 0.9), (False, 0.5)])
def test_chosen_episodes_are_sampled_by_length_or_equally(by_length, share):
    data = LatentDataModule(
        bare_cache([36, 9, 4, 5]), 4, episodes="0,2", val_fraction=0, sample_by_length=by_length, batch_size=200
    )
    episodes = next(iter(data.train_dataloader()))["video"][:, 0, 0, 0, 0] // 100
    assert (set(episodes.tolist()), episodes.eq(0).float().mean().item()) == ({0, 2}, pytest.approx(share))


def test_a_frame_stride_keeps_every_action_between():
    batch = next(iter(LatentDataModule(bare_cache([10, 10, 10]), 4, frame_stride=3).train_dataloader()))
    assert batch["video"][0, :, 0, 0, 0].tolist() == [0, 3, 6, 9]
    assert batch["action"][0, 1:, 1::3].tolist() == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


@pytest.fixture
def large(monkeypatch):
    """A cache of which only episodes 0, 10 and 20 are sampled."""
    monkeypatch.setattr(summary, "SAMPLED_EPISODES", 3)
    return bare_cache([6] * 30)


def test_a_large_cache_starts_without_opening_every_episode(large, monkeypatch):
    opened, read = set(), CachedLatents.read
    monkeypatch.setattr(CachedLatents, "read", lambda self, episode: opened.add(episode) or read(self, episode))
    (data := LatentDataModule(large, clip_frames=6, batch_size=27, test_fraction=0)).setup("fit")
    assert len(opened) <= 6
    assert (next(iter(data.train_dataloader()))["video"][:, 0, 0, 0, 0] // 100).unique().tolist() == list(range(27))


@pytest.mark.parametrize("damage", ["cut", "shape", "no controls", "bad controls", "rows", "nan"])
def test_damage_in_a_large_cache_is_named_before_or_when_it_is_met(large, damage):
    values, controls = Path("cache/latents/episode_000007.npy"), Path("cache/controls/episode_000007.npz")
    {
        "cut": lambda: values.write_bytes(values.read_bytes()[:-9]),
        "shape": lambda: np.save(values, np.load(values)[..., 1:]),
        "no controls": controls.unlink,
        "bad controls": lambda: controls.write_bytes(controls.read_bytes()[:99]),
        "rows": lambda: np.save(values, np.load(values)[1:]),
        "nan": lambda: np.save(values, np.load(values) * np.nan),
    }[damage]()
    with pytest.raises(UserError, match=r"episode( |_00000)7\b"):
        next(iter(LatentDataModule(large, clip_frames=6, batch_size=27).train_dataloader()))


def test_a_label_out_of_range_is_named():
    Path("cache/latents").mkdir(parents=True)
    Path("cache/controls").mkdir()
    np.save("cache/latents/episode_000000.npy", np.zeros((9, 3, 2, 2), np.float16))
    np.savez("cache/controls/episode_000000.npz", action=np.full(9, 500))
    with pytest.raises(UserError, match="episode 0 has an action label outside 0 to 80"):
        LatentDataModule("cache").setup()
