"""Small environments whose right answers are known."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces

from litloom.lit_models.ppo.catch import Catch


class Counter(gymnasium.Env):
    """Counts 0, 1, 2 with a reward of 1 each, and then ends in one way or the other."""

    observation_space, action_space = spaces.Box(0, 9, (1,), np.float32), spaces.Discrete(2)

    def __init__(self, terminates=True):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        over = self.count == 3
        return np.full(1, self.count, np.float32), 1.0, over and self.terminates, over and not self.terminates, {}


class Aim(gymnasium.Env):
    """One step: say where the target is. It has a dictionary for an observation, and refuses actions out of bounds."""

    observation_space = spaces.Dict({"target": spaces.Box(-1, 1, (2,), np.float32), "noise": spaces.Discrete(2)})
    action_space = spaces.Box(-1, 1, (1, 2), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = {"target": self.np_random.uniform(-0.8, 0.8, 2).astype(np.float32), "noise": 1}
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.seen, -float(np.square(action[0] - self.seen["target"]).sum()), True, False, {}


def in_processes():
    return gymnasium.vector.AsyncVectorEnv([Counter] * 2, autoreset_mode="SameStep")


def vector(mode="SameStep"):
    return gymnasium.vector.SyncVectorEnv([Counter] * 2, autoreset_mode=mode)


def many_buttons():
    env = Counter()
    env.action_space = spaces.MultiBinary(3)
    return env


class Signs(gymnasium.Env):
    """One step: say which half of a picture is bright, and which of three large numbers came with it."""

    observation_space = spaces.Dict({"number": spaces.Box(0, 999, (1,)), "view": spaces.Box(0, 255, (8, 8), np.uint8)})
    action_space = spaces.MultiDiscrete([2, 3], start=[0, 5])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, view = self.np_random.integers([0, 5], [2, 8]), np.zeros((8, 8), np.uint8)
        view[4 * self.answer[0] :][:4] = 255
        self.seen = {"number": np.float32([100 * self.answer[1]]), "view": view}
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.seen, float((action == self.answer).sum()), True, False, {}


class Rank(Counter):
    """Its observation is the rank of its process."""

    def reset(self, **kwargs):
        return np.float32([os.environ["LOCAL_RANK"]]), super().reset(**kwargs)[1]

    def step(self, action):
        return np.float32([os.environ["LOCAL_RANK"]]), *super().step(action)[1:]


def flat_catch():
    return gymnasium.wrappers.FlattenObservation(Catch())


def counter_on_a_map(level):
    return Counter(terminates=level.endswith(".txt"))
