"""A late step of a `Simulator` against an early one, and `imagine` against stepping its candidates one by one."""

import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from measure import DEVICE, sample, seconds

from litloom.cli import main as litloom
from litloom.lit_models import Simulator

CANDIDATES, STEPS = 64, 8


def train(preset: str, folder: Path, *flags: object) -> Path:
    """The preset's network at its full size. What it has learnt does not change its speed."""
    short = "--trainer.max_steps", 2, "--trainer.limit_val_batches", 0, "--trainer.default_root_dir", folder
    litloom(["fit", "--config", preset, *short, *flags])
    return folder / "checkpoints/last.ckpt"


def measure(sim: Simulator, picture: np.ndarray, actions: np.ndarray) -> dict[str, float]:
    """`actions` are [CANDIDATES,STEPS,...]. The two steps are timed in turns, on forks, so that both see one load."""
    sim.reset(picture)
    before = {}
    for step in range(1, 501):
        before |= {step: sim.fork()} if step in (20, 500) else {}
        sim.step(actions[0, step % STEPS])

    def next_step(fork: Simulator) -> float:
        return seconds(lambda: fork.step(actions[0, 0]))

    turns = [[next_step(state.fork()) for state in before.values()] for _ in range(100)]
    early, late = map(statistics.median, zip(*turns, strict=True))

    def one_by_one() -> None:
        for candidate in actions:
            fork = sim.fork()
            for action in candidate:
                fork.step(action)

    turns = [[seconds(lambda: sim.imagine(actions[:, :, None])), seconds(one_by_one)] for _ in range(3)]
    together, apart = map(min, zip(*turns, strict=True))
    return {"step_ms": 1000 * early, "step_growth": late / early, "imagine_speedup": apart / together}


def retrieval_growth(sim: Simulator) -> dict[str, float]:
    """Step 10,000 of a walk in circles against step 100, in turns. With one sampling step, retrieval counts most."""
    sim.reset(np.zeros((32, 32, 3), np.uint8))
    before = {}
    for step in range(1, 10_001):
        before |= {step: sim.fork()} if step in (100, 10_000) else {}
        sim.step("w+left" if step % 97 else "d")
    turns = [[seconds(partial(state.fork().step, "left")) for state in before.values()] for _ in range(200)]
    early, late = map(statistics.median, zip(*turns, strict=True))
    return {"rooms_step_ms": 1000 * early, "retrieval_growth": late / early}


def main(work: Path) -> None:
    root, rng = sample("lerobot/g1_v21_bottle"), np.random.default_rng(0)
    vae = train("video_vae/robot", work / "vae", "--data.path", root, "--data.episodes", "0-3")
    pictures = "--dataset-root", root, "--episodes", "0-3", "--height", 48, "--width", 64
    litloom(["cache", "--what", "latents", *pictures, "--vae", vae, "--out", work / "cache"])
    path = train("world/robot", work / "robot", "--data.path", work / "cache", "--data.frame_stride", 4)
    robot, picture = Simulator.from_pretrained(path, DEVICE), rng.integers(256, size=(96, 128, 3), dtype=np.uint8)
    low, high = robot.action_reader.range
    figures = measure(robot, picture, rng.uniform(low, high, (CANDIDATES, STEPS, len(low))))

    room = Simulator.from_pretrained(train("world/demo", work / "room", "--data.room_episodes", 20), DEVICE)
    commands = rng.choice(room.model.origin.labels, (CANDIDATES, STEPS))
    figures |= {f"transformer_{key}": value for key, value in measure(room, picture, commands).items()}
    path = train("world/rooms", work / "rooms", "--data.room_episodes", 20)
    figures |= retrieval_growth(Simulator.from_pretrained(path, DEVICE, steps=1))
    print(json.dumps({"device": DEVICE.type} | {key: float(f"{value:.4g}") for key, value in figures.items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
