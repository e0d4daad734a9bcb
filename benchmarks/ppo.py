"""The time until `ppo/demo` solves CartPole-v1, against Stable-Baselines3 with the same settings; and `ppo/pendulum`.

The seeds are 0 to 19. Each run is timed from its first step until it has solved the task, and ends there.
"""

import json
import math
import tempfile
import time
from collections import deque
from pathlib import Path

import gymnasium
import numpy as np
import stable_baselines3
import torch
from lightning.pytorch import Callback
from stable_baselines3.common.vec_env import DummyVecEnv

from litloom.cli import main as litloom

SEEDS, TIMESTEPS, SOLVED, EPISODES = range(20), 100_000, 475, 20


class Watched(gymnasium.Wrapper):
    """CartPole-v1, noting for both learners alike when the last 20 training episodes first average 475."""

    steps, started, returns = 0, 0.0, deque(maxlen=EPISODES)
    solved = math.inf, math.inf
    """The seconds and the steps that it took."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.total = 0.0

    @classmethod
    def begin(cls) -> None:
        cls.steps, cls.solved = 0, (math.inf, math.inf)
        cls.returns.clear()

    def step(self, action):
        Watched.started = Watched.started if Watched.steps else time.perf_counter()
        result = self.env.step(action)
        Watched.steps += 1
        self.total += result[1]
        if result[2] or result[3]:
            Watched.returns.append(self.total)
            self.total = 0.0
            if len(Watched.returns) == EPISODES and sum(Watched.returns) >= SOLVED * EPISODES:
                Watched.solved = min(Watched.solved, (time.perf_counter() - Watched.started, Watched.steps))
        return result


class StopWhenSolved(Callback):
    def on_train_batch_end(self, trainer, *_) -> None:
        trainer.should_stop = math.isfinite(Watched.solved[0])


def ours(seed: int, folder: Path) -> tuple[float, float]:
    """Through the command line, with its logging and its checkpoints."""
    Watched.begin()
    flags = "--data.path", "__main__:Watched", "--seed_everything", seed, "--trainer.default_root_dir", folder
    quiet = "--trainer.limit_val_batches", 0, "--trainer.callbacks+", "__main__.StopWhenSolved"
    litloom(["fit", "--config", "ppo/demo", *flags, *quiet])
    return Watched.solved


def theirs(seed: int) -> tuple[float, float]:
    Watched.begin()
    settings = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8, "ent_coef": 0.0}
    falling = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
    model = stable_baselines3.PPO(
        "MlpPolicy", DummyVecEnv([Watched] * 8), seed=seed, device="cpu", **settings, **falling
    )
    model.learn(TIMESTEPS, lambda *_: math.isinf(Watched.solved[0]))
    return Watched.solved


def main(work: Path) -> None:
    torch.set_num_threads(1)  # Both are fastest so.
    runs = np.array([(ours(seed, work / str(seed)), theirs(seed)) for seed in SEEDS])
    (seconds, steps), (their_seconds, their_steps) = np.median(runs, axis=0)
    speed, their_speed = np.nanmedian(runs[..., 1] / runs[..., 0], axis=0)
    litloom(["fit", "--config", "ppo/pendulum", "--trainer.default_root_dir", work / "pendulum"])
    litloom(["test", "--ckpt_path", work / "pendulum/checkpoints/last.ckpt"])
    figures = {"seconds_to_solve": seconds, "sb3_seconds_to_solve": their_seconds}
    figures |= {"time_to_solve_speedup": their_seconds / seconds}
    figures |= {"steps_per_second": speed, "sb3_steps_per_second": their_speed, "speedup": speed / their_speed}
    figures |= {"steps_to_475": steps, "sb3_steps_to_475": their_steps, "steps_ratio": steps / their_steps}
    figures |= dict(zip(("solved", "sb3_solved"), np.isfinite(runs[..., 0]).sum(axis=0), strict=True))
    figures["pendulum_return"] = json.loads((work / "pendulum/test_metrics.json").read_text())["test/return"]
    print("steps to 475 by seed, ours and theirs:", runs[:, :, 1].T.tolist())
    print(json.dumps({key: float(f"{value:.5g}") for key, value in figures.items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
