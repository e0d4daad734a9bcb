"""PPO's parts against plain references, and whole runs."""

import copy
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Independent, Normal

from litloom.datamodules import GymDataModule
from litloom.lit_models import PPO
from litloom.lit_models.ppo import EnvSource, collector
from litloom.lit_models.ppo.advantages import gae
from litloom.lit_models.ppo.agent import ActorCritic, choose, draw_noise
from litloom.lit_models.ppo.environments import Environments
from litloom.lit_models.ppo.rollout import collect
from support import envs
from support.running import assert_identical, checkpoint, history, in_processes, litloom, plain_trainer

CPU = torch.device("cpu")
KINDS = pytest.mark.parametrize("env", [None, envs.Aim], ids=["discrete", "continuous"])


@pytest.mark.parametrize("seed", range(10))
def test_gae_equals_the_sum_that_defines_it(seed):
    rng = np.random.default_rng(seed)
    rewards, values, following = rng.normal(size=(3, 9, 3))
    terminated, truncated = rng.random((2, 9, 3)) < 0.15
    expected = np.zeros((9, 3))
    for start, env in np.ndindex(9, 3):
        for step in range(start, 9):
            future = 0 if terminated[step, env] else 0.9 * following[step, env]
            expected[start, env] += (0.9 * 0.7) ** (step - start) * (rewards[step, env] + future - values[step, env])
            if terminated[step, env] or truncated[step, env]:
                break
    np.testing.assert_allclose(gae(rewards, values, following, terminated, truncated, 0.9, 0.7), expected)


@pytest.mark.parametrize(("terminates", "last"), [(True, 1), (False, 1 + 0.5 * 30)])
def test_a_time_limit_bootstraps_from_the_true_next_observation_and_a_termination_does_not(terminates, last):
    network, running = (
        ActorCritic(1, 2, False, 4),
        Environments(EnvSource(envs.Counter, kwargs={"terminates": terminates}), 1),
    )
    network.critic.forward = lambda observations: 10 * observations
    running.reset(0)
    rows, _, returns = collect(network, running, 4, 0.5, 1.0, CPU)
    assert rows.observations.flatten().tolist() == [0, 1, 2, 0]
    assert rows.returns.tolist() == [1 + 0.5 + 0.25 * last, 1 + 0.5 * last, last, 1 + 0.5 * 10]
    assert returns == [3]


def test_noise_samples_the_distribution():
    logits, log_std = torch.tensor([0.0, 1, 2]), torch.tensor([0.0, -1])
    shares = choose(logits + draw_noise((20_000, 3), None, CPU), None).bincount() / 20_000
    torch.testing.assert_close(shares, logits.softmax(0), rtol=0, atol=0.015)
    torch.testing.assert_close(draw_noise((20_000, 2), log_std, CPU).std(0), log_std.exp(), rtol=0.03, atol=0)


def spied(monkeypatch):
    """Gets each rollout's experience, and the network as it was then."""
    seen = []

    def spy(network, *args):
        result = collect(network, *args)
        seen.append((copy.deepcopy(network), result[0]))
        return result

    monkeypatch.setattr(collector, "collect", spy)
    return seen


@KINDS
@pytest.mark.parametrize("parts", [1, 4])
def test_an_update_equals_the_textbooks(env, parts, monkeypatch):
    seen, sizes = spied(monkeypatch), {"batch_size": 64 // parts, "accumulate_grad_batches": parts}
    model = PPO(env, lr=1e-2, clip_eps=0.05, n_rollout_steps=64, n_epochs=5, **sizes)
    trainer = plain_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(model)
    ((network, rows),) = seen
    optimizer = torch.optim.Adam(network.parameters(), 1e-2, eps=1e-5)

    def policy():
        outputs = network.actor(rows.observations)
        return Categorical(logits=outputs) if env is None else Independent(Normal(outputs, network.log_std.exp()), 1)

    old, advantages = (
        policy().log_prob(rows.actions).detach(),
        (rows.advantages - rows.advantages.mean()) / rows.advantages.std(),
    )
    losses = []
    for _ in range(5):
        ratio = (policy().log_prob(rows.actions) - old).exp()
        surrogate = torch.min(ratio * advantages, ratio.clamp(0.95, 1.05) * advantages).mean()
        error = (network.critic(rows.observations)[:, 0] - rows.returns).square().mean()
        losses.append(-surrogate + 0.5 * error - 0.01 * policy().entropy().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimizer.step()
    assert trainer.callback_metrics["clip_fraction"] > 0
    assert trainer.callback_metrics["loss"].item() == pytest.approx(torch.stack(losses).mean().item(), rel=1e-3)
    torch.testing.assert_close(model.network.state_dict(), network.state_dict(), rtol=0, atol=1e-4)


@KINDS
@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_the_first_minibatchs_ratio_is_one(env, precision):
    model, kls = PPO(env, lr=1e-2, clip_eps=1e-3, n_rollout_steps=64, batch_size=16, n_epochs=1), []
    losses = model.losses
    model.losses = lambda *args: (kls.append(values := losses(*args)), values)[1]
    plain_trainer(max_steps=3, precision=precision, limit_val_batches=0).fit(model)
    assert [values["clip_fraction"].item() > 0 for values in kls] == [False, True, True, True] * 3


def test_a_minibatch_of_one_row_is_finite_and_every_row_is_used_once_an_epoch(monkeypatch):
    seen, model = spied(monkeypatch), PPO(envs.Aim, n_rollout_steps=16, batch_size=5, n_epochs=1, max_bad_updates=1)
    plain_trainer(max_steps=1, limit_val_batches=0).fit(model)
    rows = seen[0][1]
    parts = [part for (part,) in model.minibatches(rows)]
    assert [len(part.actions) for part in parts] == [5, 5, 5, 1]
    assert torch.equal(torch.cat([part.returns for part in parts]).sort().values, rows.returns.sort().values)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_it_learns_continuous_actions_from_a_factory_and_stops_at_total_timesteps():
    model = PPO(lr=3e-3, n_rollout_steps=256, batch_size=64, total_timesteps=5000)
    trainer = plain_trainer(max_epochs=-1)
    trainer.fit(model, GymDataModule(envs.Aim, n_envs=4))
    assert (trainer.global_step, model.timesteps) == (20, 5120)
    assert trainer.callback_metrics["val/return"] > -0.15  # Aiming at the centre scores -0.43.
    trainer.save_checkpoint("a.ckpt")
    assert litloom("test", "--ckpt_path", "a.ckpt", "--trainer.default_root_dir", "out") == 0
    assert json.loads(Path("out/test_metrics.json").read_text())["test/return"] > -0.15


def test_a_third_party_environments_episodes_restart_and_saves_follow_the_timesteps(capsys, monkeypatch):
    saves, original = [], torch.save
    monkeypatch.setattr(torch, "save", lambda state, file: (saves.append(state["global_step"]), original(state, file)))
    fit = (
        "fit",
        "--config",
        "ppo/demo",
        "--model.n_epochs",
        1,
        "--trainer.default_root_dir",
        "run",
        "--ckpt_path",
        "last",
    )
    assert litloom(*fit, "--trainer.max_steps", 9, "--checkpoint.every_n_timesteps", 1000) == 0
    assert sorted(set(saves)) == [4, 8, 9]
    assert litloom(*fit, "--trainer.max_steps", 10, "--trainer.log_every_n_steps", 1) == 0
    assert "episodes start again" in capsys.readouterr().err
    assert (history("run")[-1]["timesteps"], history("run")[-1]["lr"]) == pytest.approx((2560, 1e-4))


def test_ranks_have_their_own_episodes_and_stop_early_together():
    flags = "--model.target_kl", 1e-4, "--trainer.max_steps", 3, "--config", "ddp", "--trainer.devices", 2
    assert in_processes(2, "fit", "--config", "ppo/tiny", "--trainer.default_root_dir", "run", *flags) == [0, 0]
    saved = checkpoint("run")
    assert saved["episodes"][0] != saved["episodes"][1]
    assert saved["litloom"]["timesteps"] == 3 * 2 * 128
    assert 3 < saved["optimizer_states"][0]["state"][0]["step"] < 3 * 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--data.path", "CartPol-v1"), "Did you mean: `CartPole`"),
        (("--data.path", "support.envs:many_buttons"), "Discrete or Box"),
        (("--data.path", "support.envs:vector", "--data.env_kwargs", '{"mode": "NextStep"}'), "SAME_STEP"),
        (("--data.path", "CartPole-v1", "--data.env_kwargs", '{"colour": 1}'), "colour"),
        (("--data.n_envs", 3), "multiple of the 3"),
    ],
)
def test_an_environment_that_cannot_work_is_refused(flags, message, refused):
    assert message in refused("fit", "--config", "ppo/tiny", *flags)


def test_an_evaluation_episode_that_never_ends_is_cut(monkeypatch):
    monkeypatch.setattr("litloom.lit_models.ppo.evaluation.LONGEST_EPISODE", 2)
    with pytest.warns(UserWarning, match="cut after 2 steps"):
        assert plain_trainer().validate(PPO(envs.Counter), verbose=False) == [{"val/return": 2}]


def test_a_factorys_vector_is_used_and_another_environments_checkpoint_is_refused(refused):
    fit = "fit", "--config", "ppo/tiny", "--data.path", "support.envs:vector", "--trainer.default_root_dir", "run"
    assert litloom(*fit, "--trainer.max_steps", 1) == 0
    assert history("run")[-1]["episode_return"] == history("run")[-1]["val/return"] == 3
    assert "was trained for" in refused(
        "test", "--ckpt_path", "run/checkpoints/last.ckpt", "--data.path", "CartPole-v1"
    )


def test_a_checkpoint_cannot_choose_a_function_to_call(refused):
    fit = "fit", "--config", "ppo/tiny", "--data.path", "support.envs:vector", "--trainer.default_root_dir", "run"
    assert litloom(*fit, "--trainer.max_steps", 1) == 0
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt", "--data.path", "support.envs:vector") == 0
    saved = torch.load("run/checkpoints/last.ckpt")
    saved["datamodule_hyper_parameters"] |= {"path": "os:makedirs", "env_kwargs": {"name": "called"}}
    torch.save(saved, "edited.ckpt")
    assert "give --data.path os:makedirs" in refused("test", "--ckpt_path", "edited.ckpt")
    assert not Path("called").exists()


def test_an_episodes_last_observation_survives_an_environment_that_reuses_its_array():
    class Reusing(envs.Counter):
        def reset(self, **kwargs):
            self.state = getattr(self, "state", np.zeros(1, np.float32))
            self.state[:] = super().reset(**kwargs)[0]
            return self.state, {}

        def step(self, action):
            self.state[:], *rest = super().step(action)
            return self.state, *rest

    def trained(env):
        torch.manual_seed(0)
        plain_trainer(max_steps=2).fit(module := PPO(lambda: env(terminates=False), n_rollout_steps=16, batch_size=16))
        return module.state_dict()

    assert_identical(trained(Reusing), trained(envs.Counter))


def test_an_integer_box_gets_the_nearest_action():
    env = envs.Counter()
    env.action_space = gymnasium.spaces.Box(-2, 2, (4,), np.int8)
    taken = []
    env.step = lambda action, step=env.step: taken.append(action.tolist()) or step(action)
    vector = Environments(EnvSource(lambda: env), 1)
    vector.reset(0)
    vector.step(np.array([[0.95, -0.6, 0.4, 7.0]]), [])
    assert taken == [[1, -1, 0, 2]]
