"""The time until `ppo/demo` solves CartPole-v1, against Stable-Baselines3 with the same settings; and `ppo/pendulum`.

The seeds are 0 to 19. Each run is timed from its first step until it has solved the task, and ends there.
"""

import json
import math
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import ClassVar, NamedTuple

import gymnasium
import numpy as np
import stable_baselines3
import torch
from lightning.pytorch import Callback
from measure import DEMOS, NO_VALIDATION, preset, real_or_tiny, rounded
from stable_baselines3.common.vec_env import DummyVecEnv

from litloom.cli import main as litloom

SEEDS = range(real_or_tiny(20, 1))
TIMESTEPS = 100_000
SOLVED_RETURN = real_or_tiny(475, 10)
EPISODES = 20
PENDULUM = preset("ppo/pendulum", ("--trainer.max_steps", 1, "--model.n_epochs", 1, "--model.eval_episodes", 2))


class Solution(NamedTuple):
    """What it took to solve the task."""

    seconds: float
    steps: float


UNSOLVED = Solution(math.inf, math.inf)


class Watched(gymnasium.Wrapper):
    """CartPole-v1, noting for both learners alike when the last 20 training episodes first average 475."""

    steps = 0
    started = 0.0
    returns: ClassVar = deque(maxlen=EPISODES)
    solution = UNSOLVED

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.total = 0.0

    @classmethod
    def begin(cls) -> None:
        cls.steps = 0
        cls.solution = UNSOLVED
        cls.returns.clear()

    @classmethod
    def is_solved(cls) -> bool:
        return cls.solution is not UNSOLVED

    def step(self, action):
        if Watched.steps == 0:
            Watched.started = time.perf_counter()
        observation, reward, terminated, truncated, info = self.env.step(action)
        Watched.steps += 1
        self.total += reward
        if terminated or truncated:
            Watched.returns.append(self.total)
            self.total = 0.0
            is_good = len(Watched.returns) == EPISODES and sum(Watched.returns) >= SOLVED_RETURN * EPISODES
            if is_good and not Watched.is_solved():
                Watched.solution = Solution(time.perf_counter() - Watched.started, Watched.steps)
        return observation, reward, terminated, truncated, info


class StopWhenSolved(Callback):
    def on_train_batch_end(self, trainer, *_) -> None:
        trainer.should_stop = Watched.is_solved()


def ours(seed: int, folder: Path) -> Solution:
    """Through the command line, with its logging and its checkpoints."""
    Watched.begin()
    flags = "--data.path", "__main__:Watched", "--seed_everything", seed, "--trainer.default_root_dir", folder
    litloom(["fit", *DEMOS["ppo"], *flags, *NO_VALIDATION, "--trainer.callbacks+", "__main__.StopWhenSolved"])
    return Watched.solution


def theirs(seed: int) -> Solution:
    Watched.begin()
    settings = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8, "ent_coef": 0.0}
    falling = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
    envs = DummyVecEnv([Watched] * 8)
    model = stable_baselines3.PPO("MlpPolicy", envs, seed=seed, device="cpu", **settings, **falling)
    model.learn(TIMESTEPS, lambda *_: not Watched.is_solved())
    return Watched.solution


def summary(runs: list[Solution]) -> dict[str, float]:
    """Medians over the seeds, and how many solved the task. The speed is that of those."""
    solved = [run for run in runs if run is not UNSOLVED]
    return {
        "seconds_to_solve": np.median([run.seconds for run in runs]),
        "steps_per_second": np.median([run.steps / run.seconds for run in solved]),
        "steps_to_475": np.median([run.steps for run in runs]),
        "solved": len(solved),
    }


def pendulum_return(folder: Path) -> float:
    litloom(["fit", *PENDULUM, "--trainer.default_root_dir", folder])
    litloom(["test", "--ckpt_path", folder / "checkpoints/last.ckpt"])
    scores = json.loads((folder / "test_metrics.json").read_text())
    return scores["test/return"]


def main(work: Path) -> None:
    torch.set_num_threads(1)  # Both are fastest so.
    our_runs = []
    their_runs = []
    for seed in SEEDS:
        our_runs.append(ours(seed, work / str(seed)))
        their_runs.append(theirs(seed))
    figures = summary(our_runs)
    for key, value in summary(their_runs).items():
        figures[f"sb3_{key}"] = value
    figures["time_to_solve_speedup"] = figures["sb3_seconds_to_solve"] / figures["seconds_to_solve"]
    figures["speedup"] = figures["steps_per_second"] / figures["sb3_steps_per_second"]
    figures["steps_ratio"] = figures["steps_to_475"] / figures["sb3_steps_to_475"]
    figures["pendulum_return"] = pendulum_return(work / "pendulum")
    print("steps to 475 by seed, ours:", [run.steps for run in our_runs])
    print("steps to 475 by seed, theirs:", [run.steps for run in their_runs])
    print(json.dumps(rounded(figures, digits=5)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
