"""`ppo/pixels` on the built-in Catch, against Stable-Baselines3's `CnnPolicy` with the same settings and steps.

Its network is another, and may want another rate, so it gets the best of three.
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import stable_baselines3
from measure import DEVICE, NO_VALIDATION, preset, real_or_tiny, seconds
from stable_baselines3.common.vec_env import DummyVecEnv

from litloom.cli import main as litloom
from litloom.lit_models import PPO
from litloom.lit_models.ppo.catch import CELLS, Catch

SEEDS = range(real_or_tiny(3, 1))
TIMESTEPS = real_or_tiny(40_000, 512)
EPISODES = real_or_tiny(200, 4)
RATES = real_or_tiny((1e-4, 3e-4, 1e-3), (1e-3,))
PIXELS = preset("ppo/pixels", ("--model.total_timesteps", TIMESTEPS))


class Run(NamedTuple):
    caught: float
    seconds: float


def caught(act: Callable[[np.ndarray], np.ndarray]) -> float:
    """The share of the balls that the likeliest actions catch."""
    games = [Catch() for _ in range(EPISODES)]
    seen = []
    for number, game in enumerate(games):
        picture, _ = game.reset(seed=10_000 + number)
        seen.append(picture)
    rewards = np.zeros(EPISODES)
    for _ in range(CELLS - 1):
        actions = act(np.stack(seen))
        for number, game in enumerate(games):
            seen[number], rewards[number], *_ = game.step(actions[number])
    return float(np.mean(rewards > 0))


def ours(seed: int, folder: Path) -> Run:
    flags = "--seed_everything", seed, "--trainer.default_root_dir", folder, *NO_VALIDATION
    taken = seconds(lambda: litloom(["fit", *PIXELS, *flags]))
    agent = PPO.from_pretrained(folder / "checkpoints/last.ckpt")
    return Run(caught(agent.act), taken)


def theirs(seed: int, rate: float) -> Run:
    settings = {"n_steps": 64, "batch_size": 128, "n_epochs": 4, "ent_coef": 0.01, "seed": seed, "device": DEVICE}
    model = stable_baselines3.PPO("CnnPolicy", DummyVecEnv([Catch] * 8), lambda left: rate * left, **settings)
    taken = seconds(lambda: model.learn(TIMESTEPS))

    def act(seen: np.ndarray) -> np.ndarray:
        actions, _ = model.predict(seen, deterministic=True)
        return actions

    return Run(caught(act), taken)


def medians(runs: list[Run]) -> Run:
    return Run(median(run.caught for run in runs), median(run.seconds for run in runs))


def main(work: Path) -> None:
    our_runs = []
    their_runs = {rate: [] for rate in RATES}
    for seed in SEEDS:
        our_runs.append(ours(seed, work / str(seed)))
        for rate in RATES:
            their_runs[rate].append(theirs(seed, rate))
    print("caught by seed, ours:", [run.caught for run in our_runs])
    for rate, runs in their_runs.items():
        print(f"caught by seed, theirs at the rate {rate}:", [run.caught for run in runs])
    our = medians(our_runs)
    their_best = max(medians(runs) for runs in their_runs.values())
    figures = {
        "device": DEVICE.type,
        "caught": round(our.caught, 3),
        "sb3_caught": round(their_best.caught, 3),
        "seconds": round(our.seconds, 3),
        "sb3_seconds": round(their_best.seconds, 3),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
