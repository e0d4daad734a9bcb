"""The environments that step one row at a time, over an object model and over a world model."""

import os
import pickle
import runpy
import sys
import warnings

import cloudpickle
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import SyncVectorEnv

from litloom.lit_models import RobotEnv, RobotVectorEnv, Simulator, UserError
from litloom.lit_models.world.inference.robot_env import with_lerobot_keys
from support.table import CAMERA, STATE, TASK, Pusher

pytestmark = pytest.mark.xdist_group("table")


@pytest.fixture(scope="module", params=["model", "demo/model"])
def any_sim(request, table_models):
    return Simulator.from_pretrained(table_models / request.param)


@pytest.fixture(scope="module")
def sim(table_models):
    return Simulator.from_pretrained(table_models / "model")


def test_it_passes_gymnasiums_checks_with_lerobots_keys(any_sim):
    env = RobotEnv(any_sim, render_mode="rgb_array")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(symmetric and normalized|not having a spec)")
        check_env(env)
    observation, info = env.reset(seed=0)
    assert {key: values.shape for key, values in observation.items()} == {"pixels": (40, 40, 3), "agent_pos": (2,)}
    assert (info, env.task_description, env._max_episode_steps) == ({"is_success": False}, TASK, 26)


def test_named_cameras_become_a_dictionary():
    observation = {"observation.images.top": 1, "observation.images.wrist": 2, STATE: 3}
    assert with_lerobot_keys(observation) == {"pixels": {"top": 1, "wrist": 2}, "agent_pos": 3}


def test_the_batch_is_gymnasiums_own_vector_of_single_environments(any_sim):
    settings = {"max_episode_steps": 5, "success": lambda observation: observation[STATE][0] > 8.5}
    starts = RobotEnv(any_sim).starts[:1]
    ours = RobotVectorEnv(any_sim, 3, starts, **settings)
    theirs = SyncVectorEnv([lambda: RobotEnv(any_sim, starts, **settings)] * 3)
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    assert data_equivalence(ours.reset(seed=4), theirs.reset(seed=4))
    actions = np.array([[1, 0], [0.7, 0.5], [0, 0]], np.float32)
    ended = np.zeros((2, 3), bool)
    for _ in range(13):
        (observation, *rest), (expected, *expected_rest) = ours.step(actions), theirs.step(actions)
        assert observation in ours.observation_space
        assert np.abs(observation["pixels"].astype(int) - expected["pixels"]).max() <= 1
        assert data_equivalence((observation["agent_pos"], rest), (expected["agent_pos"], expected_rest))
        ended |= rest[1:3]
    assert ended[0, 0] and ended[1, 2]  # noqa: PT018


def test_the_state_follows_each_row_whatever_the_models_stride(any_sim):
    assert any_sim.rows_per_step == 2
    env = RobotEnv(any_sim)
    first, _ = env.reset(seed=0)
    moved = [env.step(np.array([0.5, 0]))[0]["agent_pos"][0] - first["agent_pos"][0] for _ in range(3)]
    assert moved == pytest.approx([0.75, 1.5, 2.25], abs=0.1)


def test_a_policy_that_sees_the_pictures_succeeds_and_consecutive_seeds_cover_the_starts(sim):
    env = RobotEnv(sim, dataset_keys=True, max_episode_steps=40)
    policy = Pusher()
    pictures = set()
    successes = 0
    for seed in range(len(env.starts)):
        observation, _ = env.reset(seed=seed)
        pictures.add(observation[CAMERA].tobytes())
        policy.reset()
        terminated = truncated = False
        while not (terminated or truncated):
            observation, reward, terminated, truncated, info = env.step(policy(observation))
        successes += info["is_success"] and reward > 0.5
    assert successes >= 5
    assert len(pictures) == 6


def test_mistakes_are_named(sim):
    env = RobotEnv(sim)
    with pytest.raises(UserError, match="Call reset first"):
        env.step(np.zeros(2))
    env.reset()
    with pytest.raises(UserError, match=r"shape \(4, 2\)"):
        env.step(np.zeros((4, 2)))
    with pytest.raises(UserError, match="finite"):
        env.step(np.array([0, np.nan]))
    env = RobotEnv(sim, success=lambda observation: -0.3)
    env.reset()
    with pytest.raises(UserError, match="not a bool"):
        env.step(np.zeros(2))
    with pytest.raises(UserError, match="each start needs one"):
        RobotEnv(sim, [env.starts[0].observation[CAMERA]])


@pytest.mark.slow
def test_an_exports_env_file_gives_the_same_episodes_from_a_second_process(table_models, sim):
    os.environ["LITLOOM_PYTHON"] = sys.executable
    module = runpy.run_path(table_models / "model/env.py")
    remote = module["make_env"](n_envs=2, use_async_envs=False)
    server = module["SERVERS"][os.getpid()].process
    try:
        assert pickle.loads(cloudpickle.dumps(remote.env_fns))  # LeRobot sends them to its workers.
        local = SyncVectorEnv([lambda: RobotEnv(sim, render_mode="rgb_array")] * 2)
        assert data_equivalence(remote.reset(seed=[3, 4]), local.reset(seed=[3, 4]))
        actions = np.ones((2, 2), np.float32)
        assert data_equivalence(remote.step(actions), local.step(actions))
        assert data_equivalence(remote.render(), local.render())
        assert remote.call("task_description") == (TASK, TASK)
        with pytest.raises(ValueError, match="finite"):
            remote.step(np.nan * actions)
        remote.close()
    finally:
        server.communicate(timeout=30)
    assert server.returncode == 0
