"""`ppo/demo` on CartPole-v1 against Stable-Baselines3 with the same settings, seed by seed; and `ppo/pendulum`."""

import json
import math
import statistics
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
from litloom.lit_models import PPO

SEEDS, TIMESTEPS, SOLVED, EPISODES = range(5), 100_000, 475, 20


class Watched(gymnasium.Wrapper):
    """CartPole-v1, noting for both learners alike when the last 20 training episodes first average 475."""

    steps, solved_at, returns = 0, math.inf, deque(maxlen=EPISODES)

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.total = 0.0

    @classmethod
    def begin(cls) -> None:
        cls.steps, cls.solved_at = 0, math.inf
        cls.returns.clear()

    def step(self, action):
        result = self.env.step(action)
        Watched.steps += 1
        self.total += result[1]
        if result[2] or result[3]:
            Watched.returns.append(self.total)
            self.total = 0.0
            if len(Watched.returns) == EPISODES and sum(Watched.returns) >= SOLVED * EPISODES:
                Watched.solved_at = min(Watched.solved_at, Watched.steps)
        return result


class Stopwatch(Callback):
    """From the first rollout to the last checkpoint, with the logging and the saves between."""

    def on_train_start(self, *_) -> None:
        Stopwatch.started = time.perf_counter()

    def on_fit_end(self, *_) -> None:
        Stopwatch.seconds = time.perf_counter() - Stopwatch.started


def greedy_return(act) -> float:
    envs = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * EPISODES)
    observations, alive, total = envs.reset(seed=1_000)[0], np.ones(EPISODES, bool), 0.0
    while alive.any():
        observations, rewards, terminated, truncated, _ = envs.step(act(observations))
        total += rewards[alive].sum()
        alive &= ~(terminated | truncated)
    return total / EPISODES


def ours(seed: int, folder: Path) -> tuple[float, float, float]:
    Watched.begin()
    flags = "--data.path", "__main__:Watched", "--seed_everything", seed, "--trainer.default_root_dir", folder
    quiet = "--trainer.limit_val_batches", 0, "--trainer.callbacks+", "__main__.Stopwatch"
    litloom(["fit", "--config", "ppo/demo", *flags, *quiet])
    final = greedy_return(PPO.from_pretrained(folder / "checkpoints/last.ckpt").act)
    return Watched.steps / Stopwatch.seconds, Watched.solved_at, final


def theirs(seed: int) -> tuple[float, float, float]:
    Watched.begin()
    settings = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8, "ent_coef": 0.0}
    falling = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
    model = stable_baselines3.PPO(
        "MlpPolicy", DummyVecEnv([Watched] * 8), seed=seed, device="cpu", **settings, **falling
    )
    started = time.perf_counter()
    model.learn(TIMESTEPS)
    speed = Watched.steps / (time.perf_counter() - started)
    return (
        speed,
        Watched.solved_at,
        greedy_return(lambda observations: model.predict(observations, deterministic=True)[0]),
    )


def main(work: Path) -> None:
    torch.set_num_threads(1)  # Both are fastest so.
    runs = np.array([(ours(seed, work / str(seed)), theirs(seed)) for seed in SEEDS])
    speed, steps = ([statistics.median(runs[:, side, figure]) for side in (0, 1)] for figure in (0, 1))
    litloom(["fit", "--config", "ppo/pendulum", "--trainer.default_root_dir", work / "pendulum"])
    litloom(["test", "--ckpt_path", work / "pendulum/checkpoints/last.ckpt"])
    figures = {"steps_per_second": speed[0], "sb3_steps_per_second": speed[1], "speedup": speed[0] / speed[1]}
    figures |= {"steps_to_475": steps[0], "sb3_steps_to_475": steps[1], "steps_ratio": steps[0] / steps[1]}
    figures |= {"worst_final_return": runs[:, 0, 2].min(), "sb3_worst_final_return": runs[:, 1, 2].min()}
    figures["pendulum_return"] = json.loads((work / "pendulum/test_metrics.json").read_text())["test/return"]
    print("steps to 475 by seed, ours and theirs:", runs[:, :, 1].T.tolist())
    print(json.dumps({key: float(f"{value:.5g}") for key, value in figures.items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
