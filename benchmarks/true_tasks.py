"""The true simulators that `ranking.py` compares ours with: Push-T, and Meta-World's push.

They need `pip install '.[benchmarks]'`, and on Linux without a display Debian's libosmesa6.
"""

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Protocol

import numpy as np

from litloom.datamodules.objects import table

CAMERA = "observation.image"
STATE = "observation.state"
SIDE = 96
Observation = dict[str, np.ndarray]


def require_simulators() -> None:
    if not all(importlib.util.find_spec(name) for name in ("gym_pusht", "metaworld")):
        sys.exit("This needs the true simulators: pip install '.[benchmarks]', and on Linux apt install libosmesa6.")


class Task(Protocol):
    """A task whose score is an episode's best reward, or whether it ever succeeded."""

    fps: int
    steps: int
    action_dim: int
    scores_success: bool

    def reset(self, seed: int) -> None: ...

    def observe(self) -> Observation: ...

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        """Return the reward, and whether the task is now done."""

    def close(self) -> None: ...


class PushT:
    """A round pusher moves a T onto its outline (Chi et al., 2023). An action is the pusher's target."""

    fps = 10
    steps = 200
    action_dim = 2
    scores_success = False

    def __init__(self) -> None:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        from gym_pusht.envs import PushTEnv

        self.env = PushTEnv(obs_type="state")  # It then draws only the pictures that are asked for.

    def reset(self, seed: int) -> None:
        self.env.reset(seed=seed)

    def observe(self) -> Observation:
        return {CAMERA: self.env._render(), STATE: np.array(self.env.agent.position, np.float32)}

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        _, reward, _, _, info = self.env.step(np.clip(action, 0, 512))
        return float(reward), bool(info["is_success"])

    def close(self) -> None:
        self.env.close()


class MetaWorldPush:
    """A gripper brings a puck to a goal (Yu et al., 2019). An action is the hand's velocity and the grip's effort."""

    fps = 20
    steps = 24
    action_dim = 4
    scores_success = True
    repeats = 4

    def __init__(self) -> None:
        if sys.platform == "linux":
            os.environ.setdefault("MUJOCO_GL", "osmesa")
        import mujoco
        from metaworld.envs import SawyerPushEnvV3

        self.env = SawyerPushEnvV3()
        self.env._set_task_called = True
        self.env._partially_observable = False
        self.env._freeze_rand_vec = False
        self.env.seeded_rand_vec = True
        self.renderer = mujoco.Renderer(self.env.model, SIDE, SIDE)
        self.renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
        self.renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        self.camera = mujoco.MjvCamera()
        self.camera.distance = 0.55
        self.camera.azimuth = -125
        self.camera.elevation = -38
        self.camera.lookat[:] = 0, 0.72, 0.05
        self._forward = mujoco.mj_forward

    def reset(self, seed: int) -> None:
        self.env.seed(seed)
        self.numbers, _ = self.env.reset()
        self._forward(self.env.model, self.env.data)  # Until then the goal is drawn where it last was.

    def observe(self) -> Observation:
        self.renderer.update_scene(self.env.data, self.camera)
        return {CAMERA: self.renderer.render(), STATE: self.numbers[:4].astype(np.float32)}

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        for _ in range(self.repeats):
            self.numbers, reward, _, _, info = self.env.step(np.clip(action, -1, 1))
        return float(reward), bool(info["success"])

    def close(self) -> None:
        self.renderer.close()

    def expert(self, rng: np.random.Generator, clumsiness: float) -> Callable[[], np.ndarray]:
        """Return the scripted expert for one episode. A clumsy one misjudges where things are, and trembles."""
        from metaworld.policies import SawyerPushV3Policy

        script = SawyerPushV3Policy()
        puck_error = clumsiness * rng.normal(0, 0.02, 2)
        goal_error = clumsiness * rng.normal(0, 0.03, 2)

        def act() -> np.ndarray:
            seen = self.numbers.copy()
            seen[-3:] = self.env._target_pos
            seen[4:6] += puck_error
            seen[-3:-1] += goal_error
            action = script.get_action(seen) + clumsiness * rng.normal(0, 0.2, 4)
            return action.clip(-1, 1).astype(np.float32)

        return act


class BuiltInTable:
    """Stands in for both at the tiny size, so that the tests need neither simulator."""

    fps = round(table.FPS)
    steps = table.ROWS - 1
    action_dim = 2
    scores_success = False

    def reset(self, seed: int) -> None:
        self.table = table.Table.at_random(np.random.default_rng(seed))

    def observe(self) -> Observation:
        return {CAMERA: self.table.picture(), STATE: self.table.hand.astype(np.float32)}

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        self.table = self.table.after(action)
        return self.table.reward, self.table.succeeds

    def close(self) -> None:
        pass

    def expert(self, rng: np.random.Generator, clumsiness: float) -> Callable[[], np.ndarray]:
        target = self.table.goal + clumsiness * rng.normal(0, 6, 2)
        return lambda: self.table.push_towards(target).astype(np.float32)


def true_score(task: Task, policy: Callable[[Observation], np.ndarray], seed: int) -> float:
    """Run one episode of a policy that returns chunks of actions [k,A]."""
    task.reset(seed)
    chunk: list[np.ndarray] = []
    best = 0.0
    for _ in range(task.steps):
        if not chunk:
            chunk = list(policy(task.observe()))
        reward, success = task.step(chunk.pop(0))
        best = max(best, float(success) if task.scores_success else reward)
        if success:
            break
    return best
