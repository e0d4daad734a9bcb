"""How far `steps_ratio` moves by chance: both learners on twenty more seeds, each stopped once CartPole is solved."""

import json
import statistics
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from ppo import Watched, ours, theirs

SEEDS, TARGET = range(200, 400, 10), 1.1


class Solved(Exception):
    pass


def steps_to_solve(learn, *args) -> float:
    with suppress(Solved):
        learn(*args)
    return Watched.solved_at


def stopping(step):
    def step_until_solved(env, action):
        if Watched.solved_at < np.inf:
            raise Solved
        return step(env, action)

    return step_until_solved


def main(work: Path) -> None:
    torch.set_num_threads(1)
    Watched.step = stopping(Watched.step)
    mine, peer = zip(
        *((steps_to_solve(ours, seed, work / str(seed)), steps_to_solve(theirs, seed)) for seed in SEEDS), strict=True
    )
    print("steps to 475, ours and theirs:", mine, peer)
    # The benchmark's statistic, with the peer on both sides.
    draws = np.random.default_rng(0).permuted(np.tile(peer, (10_000, 1)), axis=1)
    against_itself = np.median(draws[:, :5], axis=1) / np.median(draws[:, 5:10], axis=1)
    figures = {"steps_to_475": statistics.median(mine), "sb3_steps_to_475": statistics.median(peer)}
    figures["steps_ratio"] = round(figures["steps_to_475"] / figures["sb3_steps_to_475"], 3)
    print(json.dumps(figures | {"sb3_misses_against_itself": (against_itself > TARGET).mean()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
