"""From the same weights and the same steps, our update equals that of Stable-Baselines3."""

import gymnasium
import numpy as np
import pytest
import torch

from litloom.lit_models import PPO
from litloom.lit_models.ppo import collector
from litloom.lit_models.ppo.rollout import collect
from support.running import plain_trainer

NAMES = {"actor.first": "mlp_extractor.policy_net.0", "actor.second": "mlp_extractor.policy_net.2"}
NAMES |= {"critic.first": "mlp_extractor.value_net.0", "critic.second": "mlp_extractor.value_net.2"}
NAMES |= {"actor.last": "action_net", "critic.last": "value_net"}


def renamed(network):
    parts = ((key, *key.rpartition(".")[::2]) for key in network.state_dict())
    return {f"{NAMES[layer]}.{kind}" if layer else key: network.state_dict()[key].clone() for key, layer, kind in parts}


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_two_rollouts_and_their_minibatches_give_the_same_weights(name, monkeypatch):
    sb3 = pytest.importorskip("stable_baselines3")
    starts, actions, orders, randperm = [], [], [], torch.randperm

    def make():
        return gymnasium.make(name, max_episode_steps=12)

    def spy(network, *args):
        starts.append(renamed(network))
        result = collect(network, *args)
        actions.extend(result[0].actions.split(8))
        return result

    monkeypatch.setattr(collector, "collect", spy)
    monkeypatch.setattr(torch, "randperm", lambda *args, **how: orders.append(randperm(*args, **how)) or orders[-1])
    shared = {"n_epochs": 3, "batch_size": 64, "gamma": 0.9, "gae_lambda": 0.8}
    ours = PPO(make, lr=3e-3, clip_eps=0.05, n_rollout_steps=128, **shared)
    (trainer := plain_trainer(max_steps=2, limit_val_batches=0)).fit(ours)
    assert trainer.callback_metrics["clip_fraction"] > 0

    envs = sb3.common.vec_env.DummyVecEnv([make] * 8)
    theirs = sb3.PPO(
        "MlpPolicy", envs, 3e-3, 16, clip_range=0.05, ent_coef=0.01, seed=ours.seed, device="cpu", **shared
    )
    theirs.policy.load_state_dict(starts[0])
    # It takes our actions and our order of rows. Its rows are by environment, and ours by step.
    monkeypatch.setattr(theirs.policy.action_dist, "sample", lambda: actions.pop(0))
    monkeypatch.setattr(np.random, "permutation", lambda _: (rows := orders.pop(0).numpy()) % 8 * 16 + rows // 8)
    theirs.learn(256)
    assert not actions + orders
    assert (renamed(ours.network)["action_net.weight"] - starts[0]["action_net.weight"]).abs().max() > 5e-3
    torch.testing.assert_close(renamed(ours.network), dict(theirs.policy.state_dict()), rtol=0, atol=2e-5)
