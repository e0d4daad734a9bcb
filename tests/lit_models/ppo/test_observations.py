"""Pictures, normalisation, `MultiDiscrete` actions and the test's video."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Categorical

from litloom.datamodules import GymDataModule
from litloom.lit_models import PPO
from litloom.lit_models.ppo import EnvSource
from litloom.lit_models.ppo.agent import ActorCritic, log_prob_and_entropy
from litloom.lit_models.ppo.catch import Catch
from litloom.lit_models.ppo.convolutional import PictureEncoder
from litloom.lit_models.ppo.environments import Environments
from litloom.lit_models.ppo.layout import Layout
from litloom.lit_models.ppo.normalization import Normalization
from litloom.lit_models.ppo.rollout import collect
from support import envs
from support.data import decode_video
from support.faults import using
from support.pretend import FLAGS, in_passes, pretending
from support.running import assert_identical, checkpoint, history, in_processes, litloom, plain_trainer, weights

NORMALIZED = "--model.normalize_observations", True, "--model.normalize_rewards", True


@pytest.mark.parametrize(
    ("space", "axes"),
    [
        (spaces.Box(0, 255, (12, 9, 3), np.uint8), lambda x: x.transpose(2, 0, 1)),
        (spaces.Box(0, 255, (4, 12, 9), np.uint8), lambda x: x),
        (spaces.Box(0, 255, (12, 9), np.uint8), lambda x: x[None]),
        (spaces.Box(0, 255, (2, 12, 9, 3), np.uint8), lambda x: x.transpose(0, 3, 1, 2).reshape(6, 12, 9)),
        (spaces.Box(0, 255, (4, 3, 12, 9), np.uint8), lambda x: x.reshape(12, 12, 9)),
        (spaces.Box(0, 1, (8, 8, 12)), lambda x: x.transpose(2, 0, 1)),
        (spaces.Box(-1, 1, (12, 9, 1)), lambda x: x.transpose(2, 0, 1)),
    ],
)
def test_a_picture_is_found_within_a_dictionary_and_scaled(space, axes):
    whole = spaces.Dict({"a": spaces.Discrete(3), "b": spaces.Tuple([spaces.Box(0, 1, (2,)), space])}, seed=0)
    (picture,), seen = Layout.of(whole, None).pictures, whole.sample()
    encoder = PictureEncoder(picture)
    encoder.layers = torch.nn.Identity()
    expected = (axes(seen["b"][1]).astype(float) - space.low.min()) / (float(space.high.max()) - space.low.min())
    np.testing.assert_allclose(encoder(torch.tensor(spaces.flatten(whole, seen))[None])[0], expected, atol=1e-6)


@pytest.mark.parametrize("space", [(0, 255, (128,)), (-1, 1, (10, 10)), (0, 255, (7, 7, 3)), (0, 1e6, (9, 9, 3))])
def test_other_arrays_are_plain_numbers(space):
    assert Layout.of(spaces.Box(*space), None) == Layout()


def test_it_learns_from_a_picture_and_a_number_to_choose_several_things():
    model = PPO(lr=3e-3, n_rollout_steps=128, batch_size=64, eval_episodes=40, normalize_observations=True)
    (trainer := plain_trainer(max_steps=15, limit_val_batches=0)).fit(model, GymDataModule(envs.Signs))
    trainer.save_checkpoint("a.ckpt")
    assert litloom("test", "--ckpt_path", "a.ckpt", "--trainer.default_root_dir", "out") == 0
    assert json.loads(Path("out/test_metrics.json").read_text())["test/return"] > 1.9  # Guessing scores 0.83.
    assert not Path("out/media").exists()


def test_multi_discrete_actions_have_the_product_of_their_parts_probabilities():
    logits, actions = torch.randn(6, 5), torch.stack([torch.randint(2, (6,)), torch.randint(3, (6,))], dim=1)
    first, second = Categorical(logits=logits[:, :2]), Categorical(logits=logits[:, 2:])
    expected = (
        first.log_prob(actions[:, 0]) + second.log_prob(actions[:, 1]),
        (first.entropy() + second.entropy()).mean(),
    )
    torch.testing.assert_close(log_prob_and_entropy(logits, None, actions, choices=(2, 3)), expected)


def test_the_statistics_are_those_of_all_observations_and_discounted_sums_so_far():
    network, running = ActorCritic(1, 2, False, 4), Environments(EnvSource(envs.Counter), 1)
    normalization = Normalization(np.arange(1), rewards=True)
    running.reset(0)
    first, second = (collect(network, running, 4, 0.5, 1.0, torch.device("cpu"), normalization) for _ in range(2))
    seen, sums = np.resize([0.0, 1, 2], 8), np.resize([1, 1.5, 1.75], 8)
    ours = [value.item() for part in normalization.children() for value in (part.mean, part.var)]
    assert ours == pytest.approx([seen.mean(), seen.var(), sums.mean(), sums.var()])
    expected = (seen - seen[:4].mean()) / seen[:4].std()
    np.testing.assert_allclose(torch.cat([first[0].observations, second[0].observations])[:, 0], expected, rtol=1e-5)
    assert second[0].returns[1].item() == pytest.approx(1 / sums.std())
    assert (second[1].tolist(), second[2]) == ([1] * 4, [3])
    normalization.learn_observations(torch.tensor([[torch.nan]]))
    assert normalization.observations.mean.item() == pytest.approx(seen.mean())


def test_large_observations_are_normalised_by_default_and_learned():
    def far():
        env = gymnasium.wrappers.FlattenObservation(envs.Aim())
        env = gymnasium.wrappers.TransformObservation(env, lambda x: 100 * x + 500, spaces.Box(0, 999, (4,)))
        return gymnasium.wrappers.TransformReward(env, lambda reward: 1000 * reward)

    trainer = plain_trainer(max_steps=1, limit_val_batches=0)
    with pytest.warns(UserWarning, match="normalize_observations true"):
        trainer.fit(PPO(far, n_rollout_steps=16, normalize_observations=False))
    trainer.save_checkpoint("raw.ckpt")
    model = PPO(far, lr=3e-3, n_rollout_steps=256, batch_size=64, normalize_rewards=True)
    (trainer := plain_trainer(max_steps=20)).fit(model)
    assert trainer.callback_metrics["val/return"] > -150  # Aiming at the centre scores -430.
    trainer.save_checkpoint("normalised.ckpt")

    for name, normalizes in {"raw.ckpt": False, "normalised.ckpt": True}.items():
        resumed = PPO(far, normalize_rewards=normalizes)
        plain_trainer().validate(resumed, ckpt_path=name, verbose=False)
        assert resumed.hparams.normalize_observations is normalizes
        assert_identical(dict(resumed.state_dict()), dict(PPO.from_pretrained(name).state_dict()))


@pytest.mark.parametrize(("scale", "normalizes"), [(1, False), (100, True)])
def test_observations_that_start_at_zero_and_grow_large_are_normalised(scale, normalizes):
    def counting():
        return gymnasium.wrappers.TransformObservation(envs.Counter(), lambda x: scale * x, spaces.Box(0, 999, (1,)))

    model = PPO(counting, n_rollout_steps=32, batch_size=32)
    plain_trainer(max_steps=1, limit_val_batches=0).fit(model)
    assert model.hparams.normalize_observations is normalizes


def test_an_info_may_change_its_shape_and_type():
    class Contacts(envs.Counter):
        def step(self, action):
            return *super().step(action)[:4], {"contacts": np.zeros((action, 3)), "cause": "hit" if action else 0}

    model = PPO(Contacts, n_rollout_steps=32, batch_size=32)
    plain_trainer(max_steps=1).fit(model)
    assert model.timesteps == 32


def tiny(folder, *flags):
    return "fit", "--config", "ppo/tiny", "--trainer.default_root_dir", folder, "--trainer.max_steps", 4, *flags


def pixels(folder, *flags):
    small = "--model.n_rollout_steps", 32, "--model.n_epochs", 1, "--model.eval_episodes", 1
    return tiny(folder, "--data.path", "litloom.lit_models.ppo.catch:Catch", *small, *flags)


@pytest.mark.parametrize("run", [tiny, pixels])
def test_a_normalised_run_resumes_exactly(run, refused):
    broken = run("broken", *NORMALIZED, "--ckpt_path", "last")
    assert [litloom(*broken, *using("Terminate", batch=2)), litloom(*broken)] == [143, 0]
    assert litloom(*run("whole", *NORMALIZED)) == 0
    assert_identical(weights("whole"), weights("broken"))
    assert "was trained with True" in refused(*broken, "--model.normalize_rewards", False)


@pytest.mark.slow
def test_the_statistics_are_over_all_ranks():
    flags = *NORMALIZED, "--data.path", "support.envs:Rank", "--config", "ddp", "--trainer.devices", 2
    assert in_processes(2, *tiny("run", *flags)) == [0, 0]
    assert [weights("run")[f"normalization.observations.{name}"].item() for name in ("mean", "var")] == [0.5, 0.25]


@pytest.mark.slow
def test_pictures_and_statistics_keep_to_the_device():
    flags = *NORMALIZED, *FLAGS, "--data.path", "support.envs:Signs", "--trainer.max_steps", 2
    with pretending(apple=True) as waits:
        assert litloom(*tiny("run", *flags)) == 0
    assert not in_passes(waits)


def test_an_agent_that_took_pictures_as_numbers_still_does():
    as_then = "--data.path", "support.envs:flat_catch", "--model.normalize_observations", False
    assert litloom(*pixels("old", *as_then, "--trainer.max_steps", 1)) == 0
    saved, seen = checkpoint("old"), np.stack([Catch().reset(seed=seed)[0] for seed in range(9)])
    del saved["litloom"]["layout"]
    torch.save(saved, "old.ckpt")
    network = ActorCritic(44 * 44 * 3, 3, False, 64)
    network.load_state_dict({key.removeprefix("network."): value for key, value in saved["state_dict"].items()})
    expected = network.actor(torch.tensor(seen).flatten(1).float()).argmax(dim=1)
    assert PPO.from_pretrained("old.ckpt").act(seen).tolist() == expected.tolist()
    for name, start in {"resumed": "--ckpt_path", "anew": "--model.init_from"}.items():
        assert litloom(*pixels(name, start, "old.ckpt")) == 0
        assert (weights(name).keys(), history(name)[-1]["step"]) == (saved["state_dict"].keys(), 4)


def test_the_test_films_its_first_episode(refused, monkeypatch, capsys):
    assert litloom(*pixels("run", "--trainer.max_steps", 1)) == 0
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt") == 0
    video = decode_video("run/media/test.mp4")
    assert (video[:, :, :, 0].max(axis=2).argmax(axis=1) // 4).tolist() == list(range(10))
    flat = "--data.path", "support.envs:flat_catch"
    assert "was trained for" in refused("test", "--ckpt_path", "run/checkpoints/last.ckpt", *flat)
    monkeypatch.setattr(gymnasium.vector.SyncVectorEnv, "render", gymnasium.Env.render)
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt") == 0
    assert "cannot draw itself" in capsys.readouterr().err


@pytest.mark.parametrize(("divisor", "high", "effect"), [(255, 255, "looks blank"), (1, 1, "too bright")])
def test_a_picture_with_wrong_bounds_gets_a_warning(divisor, high, effect):
    def scaled():
        return gymnasium.wrappers.TransformObservation(Catch(), lambda x: x / divisor, spaces.Box(0, high, (44, 44, 3)))

    with pytest.warns(UserWarning, match=effect):
        plain_trainer(max_steps=1, limit_val_batches=0).fit(PPO(scaled, n_rollout_steps=8, n_epochs=1))
