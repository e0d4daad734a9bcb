"""Training clips that are played backwards."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from litloom.datamodules import LatentDataModule
from litloom.datamodules.encoding.cache import Cache
from litloom.datamodules.world import summary
from litloom.lit_models import UserError, WorldModel, WorldUNet
from support.running import litloom

KNOWN = {"velocity_actions": [1]}


def walk_cache(lengths, folder="cache", mode="frames"):
    """Frame t shows t², and its action is the next frame's value as a position, and the step to it as a velocity."""
    Path(folder, "latents").mkdir(parents=True)
    settings = {"mode": mode, "vae": {"time_stride": 1, "space_stride": 1}}
    Path(folder, "cache.json").write_text(json.dumps({"format_version": 1, "latents": settings}))
    for episode, length in enumerate(lengths):
        path = np.arange(length + 1, dtype=np.float32) ** 2
        latents = np.tile(path[:-1, None, None, None], (1, 2, 4, 4)).astype(np.float16)
        np.save(f"{folder}/latents/episode_{episode:06d}.npy", latents)
        Cache(folder).write_controls(episode, {"action": np.stack([path[1:], np.diff(path)], axis=1)}, {})
    return folder


def batches(data, epochs=20):
    return [batch for _ in range(epochs) for batch in data.train_dataloader()]


@pytest.mark.parametrize("settings", [{}, {"first_frame_gap": 5, "random_offset": True}])
@pytest.mark.parametrize("stride", [1, 3])
def test_the_actions_of_a_clip_lead_to_its_frames_in_either_direction(stride, settings):
    cache = walk_cache([40, 31, 8, 22])
    data = LatentDataModule(cache, 4, frame_stride=stride, time_reversal=0.4, velocity_actions=[1], **settings)
    directions = []
    for batch in batches(data):
        values = batch["video"][:, :, 0, 0, 0]
        real = batch.get("frame_mask", torch.ones_like(values, dtype=torch.bool))
        rows = batch["action"].unflatten(2, (stride, 2))
        is_predicted = batch["i2v_mask"].bool() & real
        assert batch["action_mask"][is_predicted].all()
        steps = values.diff(dim=1, prepend=values[:, :1])
        assert torch.equal(rows[..., 1].sum(dim=2)[is_predicted], steps[is_predicted])
        signs = 1 - 2 * batch["backwards"][:, None].int()
        assert (steps * signs)[real].min() >= 0
        assert (rows[..., 0].diff(dim=2) * signs[..., None]).ge(0)[is_predicted].all()
        was_reached = is_predicted & (values >= stride**2)
        assert torch.equal(rows[..., 0].amax(dim=2)[was_reached], values[was_reached])
        directions += batch["backwards"].tolist()
    assert np.mean(directions) == pytest.approx(0.4, abs=0.12)
    assert not any("backwards" in batch for batch in data.val_dataloader())


def test_a_clip_that_is_played_backwards_begins_before_the_held_out_end():
    data = LatentDataModule(walk_cache([40]), 4, time_reversal=0.9, first_frame_gap=30, val_fraction=0.25, **KNOWN)
    unreversed = LatentDataModule("cache", 4, val_fraction=0.25)
    assert max(batch["video"].max() for batch in batches(data)) == max(
        batch["video"].max() for batch in batches(unreversed, epochs=60)
    )


def test_causal_latents_keep_their_order():
    data = LatentDataModule(walk_cache([20, 20], mode="clip"), 4, time_reversal=0.9, **KNOWN)
    assert all(batch["video"].diff(dim=1).gt(0).all() for batch in batches(data, epochs=2))


def test_actions_of_an_unknown_kind_are_not_reversed():
    data = LatentDataModule(walk_cache([9, 9]), 4, time_reversal=0.9)
    assert not any("backwards" in batch for batch in batches(data, epochs=1))
    assert "no clip is played backwards" in data.describe_actions()


def test_a_mixture_marks_every_clip(monkeypatch):
    monkeypatch.setattr(summary, "velocity_dimensions", lambda *_: np.array([False, True]))
    walk_cache([20, 20, 20], "steered")
    walk_cache([21, 21, 21], "watched")
    for path in Path("watched/controls").iterdir():
        path.unlink()
    data = LatentDataModule(["steered", "watched"], 4, time_reversal=0.5)
    for batch in batches(data, epochs=3):
        values = batch["video"][:, :, 0, 0, 0]
        assert torch.equal(batch["backwards"], values[:, 1] < values[:, 0])
    assert any(batch["backwards"].any() for batch in batches(data, epochs=3))


def test_only_a_network_that_reads_the_direction_trains_on_them():
    batch = {"video": torch.randn(2, 3, 2, 8, 8), "action": torch.randn(2, 3, 2)}
    marked = {**batch, "backwards": torch.tensor([True, False])}
    blind = WorldModel(WorldUNet(width=8))
    blind.build(batch)
    with pytest.raises(UserError, match="time_reversal to 0"):
        blind.loss(marked)

    data = LatentDataModule(walk_cache([9, 9]), 4, time_reversal=0.9, **KNOWN)
    data.module = blind
    assert not any("backwards" in batch for batch in batches(data, epochs=1))

    model = WorldModel(WorldUNet(width=8, reads_direction=True))
    model.build(batch)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    difference = (model(marked) - model(batch)).abs()
    assert difference[0].max() > 1e-3
    assert difference[1].max() == 0


def test_fit_prints_how_it_read_the_actions_and_takes_a_correction(capsys, refused):
    fit = "fit", "--config", "world/simulator", "--data.path", walk_cache([14] * 4), "--trainer.max_steps", 1
    fit += "--data.batch_size", 2, "--model.network.width", 8
    assert "an action's numbers are 0 to 1" in refused(*fit, "--data.velocity_actions", "[2]")
    assert litloom(*fit, "--data.velocity_actions", "[1]", "--trainer.default_root_dir", "run") == 0
    assert "Actions: [1] are velocities, and any others are position targets\n" in capsys.readouterr().out
    assert velocities_of("run") == [False, True]

    corrected = "--data.velocity_actions", "[0]", "--trainer.max_steps", 2, "--trainer.default_root_dir"
    assert litloom(*fit, *corrected, "tuned", "--model.init_from", "run/checkpoints/last.ckpt") == 0
    assert litloom(*fit, *corrected, "run", "--ckpt_path", "last") == 0
    assert velocities_of("tuned") == velocities_of("run") == [True, False]


def velocities_of(run):
    return WorldModel.from_pretrained(f"{run}/checkpoints/last.ckpt").network.activity.is_velocity.tolist()


def parked_cache(folder, parked):
    """The actions at the places `parked` keep one value in each episode."""
    walk_cache([14] * 4, folder)
    for episode, path in enumerate(sorted(Path(folder, "controls").iterdir())):
        controls = dict(np.load(path))
        controls["action"][:, parked] = episode
        np.savez(path, **controls)
    return folder


def test_fit_finds_idle_actions_and_further_training_only_takes_them_into_use(capsys, refused):
    def fit(folder, cache, *flags):
        settings = "--data.batch_size", 2, "--model.network.width", 8, "--data.velocity_actions", "[]"
        run = "--data.path", cache, "--trainer.max_steps", 1, "--trainer.default_root_dir", folder
        return "fit", "--config", "world/simulator", *settings, *run, *flags

    def idle_after(folder, *arguments):
        assert litloom(*fit(folder, *arguments)) == 0
        return WorldModel.from_pretrained(f"{folder}/checkpoints/last.ckpt").network.activity.is_idle.tolist()

    first_parked = parked_cache("first_parked", [0])
    assert idle_after("run", first_parked) == [True, False]
    assert "[0] hardly move in an episode" in capsys.readouterr().out
    assert idle_after("off", first_parked, "--data.idle_actions", "[]") == [False, False]
    assert idle_after("all", parked_cache("both_parked", [0, 1])) == [False, False]
    start = "--model.init_from", "run/checkpoints/last.ckpt"
    assert idle_after("same", first_parked, *start) == [True, False]
    assert idle_after("tuned", parked_cache("second_parked", [1]), *start) == [False, False]
    of_a_velocity = "--data.idle_actions", "[0]", "--data.velocity_actions", "[0]"
    assert "includes a velocity" in refused(*fit("bad", first_parked, *of_a_velocity))
