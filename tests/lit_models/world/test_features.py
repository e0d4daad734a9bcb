"""Signals that a model predicts beside its video."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from litloom.lit_models import Simulator, UserError, VideoVAE, WarpingNetwork, WorldModel, WorldTransformer, WorldUNet
from litloom.lit_models.world.data.features import Feature, pack, unpack
from support.cards import run_card_program
from support.running import litloom, plain_trainer
from support.world import random_batch, random_model

NAMES = ["observation.state", "reward", "wrist"]


def with_features(batch):
    size, frames, _, height, width = batch["video"].shape
    shapes = {"observation.state": (2,), "reward": (), "wrist": (4, height, width)}
    return batch | {name: torch.randn(size, frames, *shape).to(batch["video"]) for name, shape in shapes.items()}


def test_unpacking_undoes_packing():
    batch = with_features({"video": torch.randn(2, 3, 5, 4, 6)})
    features = [Feature.of(batch, name) for name in NAMES]
    frames = pack(batch, features)
    assert frames.shape == (2, 3, 5 + 2 + 1 + 4, 4, 6)
    assert frames[1, 2, 6, 3, 4] == batch["observation.state"][1, 2, 1]
    torch.testing.assert_close(unpack(frames, features), batch)


@pytest.mark.parametrize("network", [WorldTransformer, WorldUNet, WarpingNetwork])
def test_every_network_reads_the_given_values_and_never_the_later_ones(network):
    batch = with_features(random_batch(4))
    model = random_model(batch, network(), features=NAMES, sampling_steps=2)
    generated = model.generate(batch)
    assert {name: values.shape for name, values in generated.items()} == {name: batch[name].shape for name in generated}
    for name in NAMES:
        later = batch[name].clone()
        later[:, 1:] += 1
        torch.testing.assert_close(model.generate(batch | {name: later}), generated, rtol=0, atol=0)
        assert not torch.equal(model(batch | {name: batch[name] + 1})[:, 1:], generated["video"][:, 1:])


def joints(channels):
    """A joint in degrees that each action moves by 10, beside a still picture."""
    action = torch.randn(5, 1)
    state = 500 + 10 * torch.randn(1) + 10 * action.cumsum(0)
    return {"video": torch.zeros(5, channels, 4, 4), "action": action, "state": state}


def test_a_state_is_learnt_scored_stored_and_stepped_in_its_own_units():
    vae = VideoVAE(disc_weight=0)
    trainer = plain_trainer(max_steps=1)
    trainer.fit(vae, DataLoader([{"video": torch.zeros(3, 1, 16, 16)}]))
    trainer.save_checkpoint("vae.ckpt")
    channels = vae.encode(torch.zeros(1, 3, 1, 16, 16)).shape[1]
    settings = {"lr": 1e-2, "warmup_steps": 5, "total_steps": None, "latent_mode": "frames", "perceptual": "none"}
    model = WorldModel(WorldUNet(8, condition_dim=16), features=["state"], vae="vae.ckpt", **settings)
    trainer = plain_trainer(max_steps=100)
    trainer.fit(model, DataLoader([joints(channels) for _ in range(512)], batch_size=16))
    (scores,) = trainer.test(model, DataLoader([joints(channels) for _ in range(8)], batch_size=4), verbose=False)
    assert scores["test/state_error"] < 0.4 * scores["test/state_error_held"]

    trainer.save_checkpoint("world.ckpt")
    assert litloom("export", "--ckpt", "world.ckpt", "--out", "export") == 0
    assert run_card_program("export")["sim"].features.keys() == {"state"}
    sim = Simulator.from_pretrained("export")
    picture = np.zeros((16, 16, 3), np.uint8)
    sim.reset(picture, features={"state": [500]})
    assert sim.features["state"].tolist() == [500]
    other = sim.fork()
    sim.step([1.0])
    other.step([-1.0])
    assert [sim.features["state"][0], other.features["state"][0]] == pytest.approx([510, 490], abs=5)
    for features, message in ((None, r"has the features \['state'\]"), ({"state": [1, 2]}, r"must have \[1\]")):
        with pytest.raises(UserError, match=message):
            sim.reset(picture, features=features)


def test_a_key_that_nothing_reads_is_reported_once():
    batch = with_features(random_batch(3))
    model = random_model(batch, WorldUNet(4), features=["reward", "wrist"])
    with pytest.warns(UserWarning, match="the batch's") as warnings:
        model.loss(batch) + model.loss(batch)
    first, second = (str(warning.message) for warning in warnings)
    assert "give features=['observation.state']" in first
    assert second == "The network does not read the batch's 'w2c'."


@pytest.mark.parametrize(
    ("features", "change", "message"),
    [
        ("reward", {}, "Give a list"),
        (["action"], {}, "means something else"),
        (["rewards"], {}, "no such tensor. It has video"),
        (["reward"], {"reward": torch.zeros(2)}, "one value for each frame"),
        (["wrist"], {"wrist": torch.zeros(2, 3, 4, 8, 8)}, "same height and width"),
        (["reward"], {"reward": torch.full((2, 3), torch.nan)}, "not finite"),
    ],
)
def test_a_feature_that_does_not_suit_is_refused(features, change, message):
    with pytest.raises(UserError, match=message):
        WorldModel(features=features).build(with_features(random_batch(3)) | change)


def test_a_cache_has_no_features_and_says_so(refused):
    assert "A cache holds none" in refused("fit", "--config", "world/tiny", "--model.features", "[state]")


def test_a_vector_has_one_noise_and_counts_as_much_as_the_video_however_wide_it_is():
    batch = {"video": torch.full((2, 3, 1, 4, 4), 2.0), "state": torch.randn(2, 3, 28)}
    model = WorldModel(features=["state"])
    model.build(batch)
    state = model.normalizer.standardize("state", batch["state"])
    assert model.loss(batch).item() == pytest.approx(4 + state.square().mean().item())  # It predicts zeros at first.
    noise = model.training_pass(batch, lambda *shapes: [torch.randn(shape) for shape in shapes], 0, 0).clip.noise
    assert (noise.std(dim=(3, 4)) > 0.01).all(dim=(0, 1)).tolist() == [True] + [False] * 28


def test_the_padding_of_a_feature_may_be_nan():
    batch = with_features(random_batch(3)) | {"frame_mask": torch.tensor([[1, 1, 1], [1, 1, 0]])}
    batch["reward"][1, 2] = torch.nan
    assert random_model(batch, features=NAMES).loss(batch).isfinite()
