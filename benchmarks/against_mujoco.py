"""For `simulator.py`: a batch of an object model's worlds against Meta-World itself, both with 96×96 pictures."""

import os
from pathlib import Path

import numpy as np
import torch
from measure import real_or_tiny, seconds_in_turns
from recordings import record, write_episodes
from true_tasks import BuiltInTable, MetaWorldPush, require_simulators

from litloom.commands.api import demo, export, fit
from litloom.lit_models import RobotVectorEnv, Simulator

WORLDS = real_or_tiny(16, 2)
EPISODES = real_or_tiny(48, 16)
UPDATES = real_or_tiny(600, 2)
"""The time of a picture depends on how much of it the robot covers, which this many updates teach."""
TURNS = real_or_tiny(3, 1)


def mujoco_figures(work: Path) -> dict[str, float]:
    """Both replay recorded episodes on one core, with a reward at each step. Resets are not counted."""
    task_class = real_or_tiny(MetaWorldPush, BuiltInTable)
    if task_class is MetaWorldPush:
        require_simulators()
    task = task_class()
    rng = np.random.default_rng(0)
    episodes = []
    for number in range(EPISODES):
        task.reset(number)
        episodes.append(record(task, task.expert(rng, 0.3), task.steps + 1))
    write_episodes(work / "data", episodes, task.fps, "")
    world = demo(dataset_root=work / "data", out=work / "demo", preset="tiny")
    trainer = {"max_steps": UPDATES, "val_check_interval": UPDATES, "default_root_dir": work / "objects"}
    objects = fit(config="objects/robot", data={"path": work / "data"}, trainer=trainer)
    sim = Simulator.from_pretrained(export(ckpt=world, object_model=objects.ckpt_path, out=work / "model"), "cpu")

    replayed = episodes[:WORLDS]
    starts = [{key: values[0] for key, values in own.items() if key.startswith("observation.")} for own in replayed]
    actions = np.stack([own["action"][: task.steps] for own in replayed])
    envs = RobotVectorEnv(sim, WORLDS, starts, success=lambda _: False, max_episode_steps=task.steps)

    def our_resets() -> None:
        envs.reset(seed=0)

    def ours() -> None:
        our_resets()
        for rows in actions.swapaxes(0, 1):
            envs.step(rows)

    def their_resets() -> None:
        for number in range(WORLDS):
            task.reset(number)

    def theirs() -> None:
        for number, rows in enumerate(actions):
            task.reset(number)
            for row in rows:
                task.step(row)
                task.observe()

    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # The software renderer has threads of its own.
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), {min(os.sched_getaffinity(0))})
    best = [min(times) for times in seconds_in_turns([ours, our_resets, theirs, their_resets], TURNS)]
    our_seconds = best[0] - best[1]
    their_seconds = best[2] - best[3]
    task.close()
    steps = WORLDS * task.steps
    return {
        "steps_per_second": steps / our_seconds,
        "mujoco_steps_per_second": steps / their_seconds,
        "speedup_over_mujoco": their_seconds / our_seconds,
    }
