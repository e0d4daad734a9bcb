"""`ppo/pixels` on the built-in Catch, against Stable-Baselines3's `CnnPolicy` with the same settings and steps.

Its network is another, and may want another rate, so it gets the best of three.
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import stable_baselines3
from measure import DEVICE, seconds
from stable_baselines3.common.vec_env import DummyVecEnv

from litloom.cli import main as litloom
from litloom.lit_models import PPO
from litloom.lit_models.ppo.catch import CELLS, Catch

SEEDS, TIMESTEPS, EPISODES = range(3), 40_000, 200
RATES = 1e-4, 3e-4, 1e-3


def caught(act: Callable[[np.ndarray], np.ndarray]) -> float:
    """The share of the balls that the likeliest actions catch."""
    games = [Catch() for _ in range(EPISODES)]
    seen = [game.reset(seed=10_000 + number)[0] for number, game in enumerate(games)]
    for _ in range(CELLS - 1):
        seen, rewards, *_ = zip(*map(Catch.step, games, act(np.stack(seen))), strict=True)
    return np.mean(np.array(rewards) > 0)


def ours(seed: int, folder: Path) -> tuple[float, float]:
    flags = "--seed_everything", seed, "--trainer.default_root_dir", folder, "--trainer.limit_val_batches", 0
    taken = seconds(lambda: litloom(["fit", "--config", "ppo/pixels", *flags]))
    return caught(PPO.from_pretrained(folder / "checkpoints/last.ckpt").act), taken


def theirs(seed: int, rate: float) -> tuple[float, float]:
    settings = {"n_steps": 64, "batch_size": 128, "n_epochs": 4, "ent_coef": 0.01, "seed": seed, "device": DEVICE}
    model = stable_baselines3.PPO("CnnPolicy", DummyVecEnv([Catch] * 8), lambda left: rate * left, **settings)
    taken = seconds(lambda: model.learn(TIMESTEPS))
    return caught(lambda seen: model.predict(seen, deterministic=True)[0]), taken


def main(work: Path) -> None:
    runs = np.array([(ours(seed, work / str(seed)), *(theirs(seed, rate) for rate in RATES)) for seed in SEEDS])
    print(f"caught by seed, ours and then theirs at the rates {RATES}:", runs[:, :, 0].T.tolist())
    (share, taken), *peers = np.median(runs, axis=0).tolist()
    their_share, their_taken = max(peers)
    figures = {"caught": share, "sb3_caught": their_share, "seconds": taken, "sb3_seconds": their_taken}
    print(json.dumps({"device": DEVICE.type} | {key: round(float(value), 3) for key, value in figures.items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
