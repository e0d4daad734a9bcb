"""Environments that break gymnasium's interface, or their own spaces."""

import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FilterObservation, TimeLimit

from litloom.lit_models import UserError
from litloom.lit_models.ppo import EnvSource
from litloom.lit_models.ppo.environments import Environments
from litloom.lit_models.ppo.evaluation import evaluate_policy
from support import envs

VECTOR = spaces.Box(-1, 1, (3,), np.float32)
PICTURE = spaces.Box(0, 255, (8, 9, 3), np.uint8)
PARTS = spaces.Dict({"arm": VECTOR, "gear": spaces.Discrete(2)})
ZEROS = np.zeros(3, np.float32)


class Scripted(gymnasium.Env):
    """Starts at a valid observation, and then returns `result` from every step."""

    action_space = spaces.Discrete(2)

    def __init__(self, result, space=VECTOR):
        self.result = result
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.result


class Sentence(gymnasium.Space):
    def sample(self):
        return "go left"


def first_step(factory, count=2):
    running = Environments(EnvSource(factory), count)
    running.reset(0)
    return running.step(np.zeros(running.count, int), [])


def refusal(factory):
    with pytest.raises(UserError) as raised:
        first_step(factory)
    return str(raised.value)


@pytest.mark.parametrize(
    ("space", "observation", "cause"),
    [
        (VECTOR, np.zeros(7), "shape (7,), but its observation_space declares shape (3,)"),
        (VECTOR, 0.0, "shape ()"),
        (VECTOR, None, "as None"),
        (VECTOR, {"arm": ZEROS}, "declares numbers"),
        (VECTOR, [0, [1, 2], 3], "declares numbers"),
        (VECTOR, [0, np.nan, 0], "not finite: index [1] is nan"),
        (VECTOR, [0, 0, -np.inf], "index [2] is -inf"),
        (PICTURE, np.zeros((3, 8, 9), np.uint8), "shape (3, 8, 9)"),
        (PICTURE, np.full((8, 9, 3), 0.5), "the value 0.5"),
        (PICTURE, np.full((8, 9, 3), 300), "the value 300"),
        (spaces.Discrete(4), -1, "as -1"),
        (spaces.MultiDiscrete([2, 2]), [0, 2], "as [0, 2]"),
        (PARTS, ZEROS, "a dictionary of ['arm', 'gear']"),
        (PARTS, {"arm": ZEROS}, "without 'gear'"),
        (PARTS, {"arm": np.zeros(2), "gear": 0}, "observation['arm'] with shape (2,)"),
        (spaces.Tuple([VECTOR, VECTOR]), (ZEROS,), "a tuple of 2 parts"),
        (spaces.Text(4), "a b", "charset and max_length"),
    ],
)
def test_an_observation_outside_its_space_is_refused(space, observation, cause):
    assert cause in refusal(lambda: Scripted((observation, 0.0, False, False, {}), space))


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ((ZEROS, 0.0, False, {}), "at step 1 of an episode: step() returned 4 values"),
        (None, "returned None"),
        ((ZEROS, 0.0, False, False, None), "the dictionary info"),
        ((ZEROS, np.zeros(2), False, False, {}), "shape (2,) as its reward"),
        ((ZEROS, None, False, False, {}), "None as its reward"),
        ((ZEROS, np.nan, False, False, {}), "a reward that is not finite"),
        ((ZEROS, 0.0, np.array([True, False]), False, {}), "as terminated"),
        ((ZEROS, 0.0, False, "no", {}), "as truncated"),
        ((ZEROS * np.nan, 0.0, False, True, {}), "observation that is not finite"),
    ],
)
def test_a_step_that_breaks_the_interface_is_refused(result, cause):
    assert cause in refusal(lambda: Scripted(result))


def test_the_old_interface_is_named_under_wrappers_and_in_a_factorys_vector():
    def old():
        return Scripted((ZEROS, 0.0, False, {}))

    class WithoutSeed(Scripted):
        def reset(self):
            return ZEROS

    class WithoutInfo(envs.Counter):
        def reset(self, *, seed=None, options=None):
            return np.zeros(2, np.float32)

    five = "must return (observation, reward, terminated, truncated, info)"
    assert five in refusal(lambda: TimeLimit(old(), 9))
    assert five in refusal(lambda: gymnasium.make(gymnasium.envs.registration.EnvSpec("Old-v0", old, kwargs={})))
    assert five in refusal(lambda: gymnasium.vector.SyncVectorEnv([old], autoreset_mode="SameStep"))
    for factory in (lambda: WithoutSeed(None), lambda: TimeLimit(WithoutSeed(None), 9), WithoutInfo):
        assert "seed=None, options=None) must return (observation, info)" in refusal(factory)


def test_an_error_in_the_environments_own_code_keeps_its_traceback():
    env = Scripted(None)
    env.step = lambda action: len(action)
    with pytest.raises(TypeError, match="has no len"):
        first_step(lambda: TimeLimit(env, 9), count=1)


def test_values_of_one_meaning_are_taken():
    result = ([[0, 1, 0]], np.array([2.5]), np.array([0]), np.False_, {})
    step = first_step(lambda: Scripted(result))
    assert step.next_observations.tolist() == [[0, 1, 0]] * 2
    assert step.rewards.tolist() == [2.5, 2.5]
    assert not step.terminated.any()


def test_a_simulator_may_terminate_because_its_state_is_not_finite():
    step = first_step(lambda: Scripted((np.array([np.nan, np.inf, 1]), -1.0, True, False, {})))
    assert step.next_observations.tolist() == [[0, 0, 1]] * 2


def test_a_vector_wrappers_results_are_checked():
    def spoiled():
        return gymnasium.wrappers.vector.TransformReward(envs.vector(), lambda rewards: rewards * np.inf)

    assert "a reward that is not finite" in refusal(spoiled)


@pytest.mark.parametrize("part", [Sentence(), spaces.Sequence(VECTOR)])
def test_a_part_that_is_not_numbers_is_named_and_the_advice_works(part):
    def errand():
        result = ({"arm": ZEROS + 1, "mission": part.sample()}, 0.0, False, False, {})
        return Scripted(result, spaces.Dict({"arm": VECTOR, "mission": part}))

    message = refusal(errand)
    assert "observation['mission']" in message
    kept = re.search(r"FilterObservation\(env, \['(\w+)'\]\)", message)[1]
    assert first_step(lambda: FilterObservation(errand(), [kept])).next_observations.tolist() == [[1, 1, 1]] * 2


def test_copies_must_be_separate_alike_and_have_spaces():
    shared = envs.Counter()
    assert "same environment each time" in refusal(lambda: shared)
    sizes = iter([2, 3])
    assert "Make them alike" in refusal(lambda: Scripted(None, spaces.Discrete(next(sizes))))
    assert "has no observation_space" in refusal(gymnasium.Env)


def test_an_episode_is_played_to_its_environments_own_time_limit(monkeypatch):
    monkeypatch.setattr("litloom.lit_models.ppo.evaluation.LONGEST_EPISODE", 2)
    source = EnvSource("MountainCar-v0", kwargs={"max_episode_steps": 7})
    assert evaluate_policy(source, lambda seen: np.zeros(len(seen), int), 2, 0) == [-7, -7]


def test_the_state_of_an_environment_with_a_dictionary_is_kept():
    class Savable(envs.Aim):
        def state_dict(self):
            return {"kept": 1}

    running = Environments(EnvSource(Savable), 1)
    running.reset(0)
    assert running.state_dict()["envs"][0][0] == {"kept": 1}
