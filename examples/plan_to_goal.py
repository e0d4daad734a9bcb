"""Plan towards a goal picture, act in the true room, and plan again: python plan_to_goal.py MODEL [GOALS]

MODEL is the `model` folder of `litloom demo` on the built-in room. The planner sees only pictures. Poses move the true
camera, and say whether it has arrived.
"""

import math
import sys
from collections.abc import Callable

import numpy as np

from litloom.datamodules.sources import room
from litloom.lit_models import Simulator

GOAL_STEPS, MOST_STEPS = 8, 16
NEAR, NEAR_DEGREES = 1.5 * room.MOVE, 1.5 * room.TURN_DEGREES
"""The camera has arrived once it is within one step's move and one step's turn of the goal, with room for rounding."""
CANDIDATES, ROUNDS = 64, 2
COMMANDS = [9 * move + turn for move in room.MOVES for turn in room.TURNS][1:]

Pose = tuple[float, float, float]
sim = Simulator.from_pretrained(sys.argv[1] if sys.argv[1:] else sys.exit(__doc__))
rng = np.random.default_rng(0)


def look(pose: Pose) -> np.ndarray:
    return room.render(np.array([pose[:2]]), np.array([pose[2]]), *sim.size)[0]


def act(pose: Pose, command: int) -> Pose:
    """The true room. A wall stops the camera."""
    path = room.camera_path(pose, [command])
    return (*path.position[-1].clip(-room.REACH, room.REACH), path.yaw[-1])


def is_near(pose: Pose, goal: Pose) -> bool:
    turn = math.remainder(pose[2] - goal[2], math.tau)
    return math.dist(pose[:2], goal[:2]) < NEAR and abs(math.degrees(turn)) < NEAR_DEGREES


def mutated(plan: np.ndarray) -> np.ndarray:
    """The plan with a random stretch of it replaced by one command."""
    start, stop = sorted(rng.choice(len(plan) + 1, 2, replace=False))
    return np.concatenate([plan[:start], np.full(stop - start, rng.choice(COMMANDS)), plan[stop:]])


def replan(plan: np.ndarray, picture: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Imagine many plans at once, and keep the one that comes nearest to the goal picture soonest."""
    sim.reset(picture)
    plans = [plan, *(np.full(GOAL_STEPS, command) for command in COMMANDS)]
    for _ in range(ROUNDS):
        plans += [mutated(plans[rng.integers(len(plans))]) for _ in range(CANDIDATES - len(plans))]
        rows = np.repeat(plans, room.STEP_FRAMES, axis=1)  # One command for each video frame.
        futures = sim.imagine(rows=rows)[:, room.STEP_FRAMES - 1 :: room.STEP_FRAMES]
        errors = np.square(futures - goal.astype(np.float32)).mean(axis=(2, 3, 4))
        costs = (errors * (1 + 0.1 * np.arange(GOAL_STEPS))).min(axis=1)
        plans = [plans[index] for index in costs.argsort()[:4]]
    return plans[0]


def wander(plan: np.ndarray, picture: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Random commands, each held for four steps on average, like those that led to the goals."""
    return plan if rng.random() < 0.75 else np.full(GOAL_STEPS, rng.choice(COMMANDS))


def arrives(policy: Callable[..., np.ndarray], pose: Pose, goal: Pose) -> bool:
    plan = np.full(GOAL_STEPS, rng.choice(COMMANDS))
    for _ in range(MOST_STEPS):
        plan = policy(plan, look(pose), look(goal))
        pose, plan = act(pose, int(plan[0])), np.append(plan[1:], plan[-1])
        if is_near(pose, goal):
            return True
    return False


tasks, seeds = [], iter(range(10**6, 10**7))  # The demo trains on the paths of the first 2,000 seeds.
while len(tasks) < int(sys.argv[2] if sys.argv[2:] else 40):
    path = room.random_walk(np.random.default_rng(next(seeds)), GOAL_STEPS)
    start, goal = ((*path.position[frame], path.yaw[frame]) for frame in (0, -1))
    tasks += [] if is_near(start, goal) else [(start, goal)]
arrivals = {policy.__name__: sum(arrives(policy, *task) for task in tasks) for policy in (replan, wander)}
print(f"Of {len(tasks)} goals, planning reaches {arrivals['replan']} and random actions reach {arrivals['wander']}.")
