"""A `Simulator`'s late step against an early one, `imagine` against single steps, and its worlds against MuJoCo."""

import json
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from against_mujoco import mujoco_figures
from measure import DEMOS, DEVICE, NO_VALIDATION, preset, real_or_tiny, rounded, sample, seconds, seconds_in_turns

from litloom.cli import main as litloom
from litloom.lit_models import Simulator

CANDIDATES = real_or_tiny(64, 2)
STEPS = real_or_tiny(8, 2)
EARLY_AND_LATE = real_or_tiny((20, 500), (2, 4))
EARLY_AND_LATE_IN_ROOMS = real_or_tiny((100, 10_000), (2, 4))
TURNS = real_or_tiny(100, 1)
ROOM_EPISODES = real_or_tiny(20, 4)


def train(folder: Path, *flags: object) -> Path:
    """The preset's network at its full size. What it has learnt does not change its speed."""
    litloom(["fit", *flags, "--trainer.max_steps", 2, *NO_VALIDATION, "--trainer.default_root_dir", folder])
    return folder / "checkpoints/last.ckpt"


def forks_before(sim: Simulator, steps: tuple[int, int], action_at: Callable[[int], object]) -> list[Simulator]:
    """Walk up to the later of these steps, and return a fork from just before each."""
    forks = []
    for step in range(1, max(steps) + 1):
        if step in steps:
            forks.append(sim.fork())
        sim.step(action_at(step))
    return forks


def step_seconds(states: list[Simulator], action: object, turns: int) -> list[float]:
    """The median time of a step from each state. They are timed in turns, on forks, so that all see one load."""
    times = [[] for _ in states]
    for _ in range(turns):
        for state, own_times in zip(states, times, strict=True):
            fork = state.fork()
            own_times.append(seconds(partial(fork.step, action)))
    return [statistics.median(own_times) for own_times in times]


def measure(sim: Simulator, picture: np.ndarray, actions: np.ndarray) -> dict[str, float]:
    """`actions` are [CANDIDATES,STEPS,...]."""
    sim.reset(picture)
    states = forks_before(sim, EARLY_AND_LATE, lambda step: actions[0, step % STEPS])
    early, late = step_seconds(states, actions[0, 0], TURNS)

    def imagine() -> None:
        sim.imagine(actions[:, :, None])

    def one_by_one() -> None:
        for candidate in actions:
            fork = sim.fork()
            for action in candidate:
                fork.step(action)

    together, apart = seconds_in_turns([imagine, one_by_one], 3)
    return {"step_ms": 1000 * early, "step_growth": late / early, "imagine_speedup": min(apart) / min(together)}


def circling(step: int) -> str:
    return "d" if step % 97 == 0 else "w+left"


def robot_figures(work: Path, picture: np.ndarray, rng: np.random.Generator) -> dict[str, float]:
    root = sample("lerobot/g1_v21_bottle")
    vae = train(work / "vae", *preset("video_vae/robot"), "--data.path", root, "--data.episodes", "0-3")
    pictures = "--dataset-root", root, "--episodes", "0-3", "--height", 48, "--width", 64
    litloom(["cache", "--what", "latents", *pictures, "--vae", vae, "--out", work / "cache"])
    robot = preset("world/robot", ("--data.batch_size", 2))
    path = train(work / "robot", *robot, "--data.path", work / "cache", "--data.frame_stride", 4)
    sim = Simulator.from_pretrained(path, DEVICE)
    low, high = sim.action_reader.range
    return measure(sim, picture, rng.uniform(low, high, (CANDIDATES, STEPS, len(low))))


def transformer_figures(work: Path, picture: np.ndarray, rng: np.random.Generator) -> dict[str, float]:
    path = train(work / "room", *DEMOS["world"], "--data.room_episodes", ROOM_EPISODES)
    sim = Simulator.from_pretrained(path, DEVICE)
    commands = rng.choice(sim.model.origin.labels, (CANDIDATES, STEPS))
    figures = measure(sim, picture, commands)
    return {f"transformer_{key}": value for key, value in figures.items()}


def rooms_figures(work: Path) -> dict[str, float]:
    """A late step of a walk in circles against an early one. With one sampling step, retrieval counts most."""
    rooms = preset("world/rooms", ("--data.batch_size", 2))
    path = train(work / "rooms", *rooms, "--data.room_episodes", ROOM_EPISODES)
    sim = Simulator.from_pretrained(path, DEVICE, steps=1)
    sim.reset(np.zeros((32, 32, 3), np.uint8))
    states = forks_before(sim, EARLY_AND_LATE_IN_ROOMS, circling)
    early, late = step_seconds(states, "left", 2 * TURNS)
    return {"rooms_step_ms": 1000 * early, "retrieval_growth": late / early}


def main(work: Path) -> None:
    rng = np.random.default_rng(0)
    picture = rng.integers(256, size=(96, 128, 3), dtype=np.uint8)
    figures = {
        "device": DEVICE.type,
        **robot_figures(work, picture, rng),
        **transformer_figures(work, picture, rng),
        **rooms_figures(work),
        **mujoco_figures(work / "mujoco"),  # It comes last, since it keeps the process on one core.
    }
    print(json.dumps(rounded(figures)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
