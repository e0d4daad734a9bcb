"""Plan towards a goal picture, act in the true room, and plan again: python plan_to_goal.py MODEL [GOALS]

MODEL is the `model` folder of `litloom demo` on the built-in room. The planner sees only pictures. Poses move the true
camera, and say whether it has arrived.
"""

import math
import sys
from collections.abc import Callable
from itertools import product

import numpy as np

from litloom.datamodules.sources import room
from litloom.lit_models import Simulator

GOAL_STEPS = 8
MOST_STEPS = 16
# The camera has arrived once it is within one step's move and one step's turn of the goal, with room for rounding.
NEAR = 1.5 * room.MOVE
NEAR_DEGREES = 1.5 * room.TURN_DEGREES
CANDIDATES = 64
KEPT_PLANS = 4
ROUNDS = 2
COMMANDS = [9 * move + turn for move, turn in product(room.MOVES, room.TURNS)]
COMMANDS.remove(0)  # Standing still.

Pose = tuple[float, float, float]
"""The camera's x, z and yaw."""

if len(sys.argv) < 2:
    sys.exit(__doc__)
goal_count = int(sys.argv[2]) if len(sys.argv) > 2 else 40
sim = Simulator.from_pretrained(sys.argv[1])
rng = np.random.default_rng(0)


def look(pose: Pose) -> np.ndarray:
    x, z, yaw = pose
    height, width = sim.size
    (picture,) = room.render(np.array([[x, z]]), np.array([yaw]), height, width)
    return picture


def act(pose: Pose, command: int) -> Pose:
    """The true room. A wall stops the camera."""
    path = room.camera_path(pose, [command])
    x, z = path.position[-1].clip(-room.REACH, room.REACH)
    return x, z, path.yaw[-1]


def is_near(pose: Pose, goal: Pose) -> bool:
    *position, yaw = pose
    *goal_position, goal_yaw = goal
    turn = math.remainder(yaw - goal_yaw, math.tau)
    return math.dist(position, goal_position) < NEAR and abs(math.degrees(turn)) < NEAR_DEGREES


def random_plan() -> np.ndarray:
    return np.full(GOAL_STEPS, rng.choice(COMMANDS))


def mutated(plan: np.ndarray) -> np.ndarray:
    """The plan with a random stretch of it replaced by one command."""
    start, stop = sorted(rng.choice(len(plan) + 1, 2, replace=False))
    changed = plan.copy()
    changed[start:stop] = rng.choice(COMMANDS)
    return changed


def replan(plan: np.ndarray, picture: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Imagine many plans at once, and keep the one that comes nearest to the goal picture soonest."""
    sim.reset(picture)
    plans = [plan]
    plans += [np.full(GOAL_STEPS, command) for command in COMMANDS]
    delay_penalty = 1 + 0.1 * np.arange(GOAL_STEPS)
    for _ in range(ROUNDS):
        parents = list(plans)
        while len(plans) < CANDIDATES:
            parent = parents[rng.integers(len(parents))]
            plans.append(mutated(parent))
        rows = np.repeat(plans, room.STEP_FRAMES, axis=1)  # One command for each video frame.
        futures = sim.imagine(rows=rows)
        after_each_step = futures[:, room.STEP_FRAMES - 1 :: room.STEP_FRAMES]
        errors = np.square(after_each_step - goal.astype(np.float32)).mean(axis=(2, 3, 4))
        costs = (errors * delay_penalty).min(axis=1)
        plans = [plans[index] for index in costs.argsort()[:KEPT_PLANS]]
    return plans[0]


def wander(plan: np.ndarray, picture: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Random commands, each held for four steps on average, like those that led to the goals."""
    if rng.random() < 0.75:
        return plan
    return random_plan()


def arrives(policy: Callable[..., np.ndarray], pose: Pose, goal: Pose) -> bool:
    plan = random_plan()
    for _ in range(MOST_STEPS):
        plan = policy(plan, look(pose), look(goal))
        pose = act(pose, int(plan[0]))
        if is_near(pose, goal):
            return True
        plan = np.append(plan[1:], plan[-1])
    return False


tasks = []
seed = 10**6  # The demo trains on the paths of the first 2,000 seeds.
while len(tasks) < goal_count:
    path = room.random_walk(np.random.default_rng(seed), GOAL_STEPS)
    start = (*path.position[0], path.yaw[0])
    goal = (*path.position[-1], path.yaw[-1])
    if not is_near(start, goal):
        tasks.append((start, goal))
    seed += 1
by_planning = sum(arrives(replan, start, goal) for start, goal in tasks)
by_chance = sum(arrives(wander, start, goal) for start, goal in tasks)
print(f"Of {len(tasks)} goals, planning reaches {by_planning} and random actions reach {by_chance}.")
