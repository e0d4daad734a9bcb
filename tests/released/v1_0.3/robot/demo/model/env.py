"""This export as an environment for LeRobot. litloom copies the file into the export, as env.py.

    export LITLOOM_PYTHON=/path/to/litloom/.venv/bin/python
    lerobot-eval --env.type=envhub --env.hub_path=THIS_FOLDER --env.trust_remote_code=true --policy.path=POLICY

Each of LeRobot's workers loads the model, so add --eval.use_async_envs=false to load it only once.

LeRobot and litloom need different versions of some packages. This file therefore needs only numpy and gymnasium, and
the model runs in a second process, in the Python that LITLOOM_PYTHON names.
"""

import base64
import itertools
import json
import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

FOLDER = Path(__file__).absolute().parent


def _from_array(array: np.ndarray) -> dict[str, Any]:
    return {"dtype": array.dtype.str, "shape": array.shape, "bytes": base64.b64encode(array.tobytes()).decode()}


def _to_array(entry: dict[str, Any]) -> Any:
    if entry.keys() != {"dtype", "shape", "bytes"}:
        return entry
    return np.frombuffer(base64.b64decode(entry["bytes"]), entry["dtype"]).reshape(entry["shape"]).copy()


class ModelServer:
    """The process that holds the model. It ends when this one does."""

    def __init__(self) -> None:
        self.python = os.environ.get("LITLOOM_PYTHON", sys.executable)
        command = [self.python, "-P", "-m", "litloom.commands.evaluate.env_server", str(FOLDER)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.numbers = itertools.count()
        self.lock = threading.Lock()

    def ask(self, **request: Any) -> Any:
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        with self.lock:
            try:
                self.process.stdin.write(json.dumps(request, default=_from_array).encode() + b"\n")
                self.process.stdin.flush()
                line = self.process.stdout.readline()
            except OSError:
                line = b""
        if not line:
            raise RuntimeError(f"litloom stopped in {self.python}. LITLOOM_PYTHON must name a Python that has it.")
        reply = json.loads(line, object_hook=_to_array)
        if "error" in reply:
            raise ValueError(reply["error"])
        return reply["result"]


class _Servers(dict[int, ModelServer]):
    """One server for each process, by its id. LeRobot pickles this file's globals for its workers."""

    def __reduce__(self) -> Any:
        return dict, ()


SERVERS: dict[int, ModelServer] = _Servers()


def _space(described: dict[str, Any]) -> gymnasium.Space[Any]:
    if "parts" in described:
        return gymnasium.spaces.Dict({key: _space(part) for key, part in described["parts"].items()})
    return gymnasium.spaces.Box(described["low"], described["high"], dtype=described["low"].dtype)


class RemoteEnv(gymnasium.Env[Any, np.ndarray]):
    """A litloom `RobotEnv` in the server. `success` names a function of an observation, as FILE.py:NAME."""

    def __init__(self, max_episode_steps: int | None = None, success: str | None = None) -> None:
        if os.getpid() not in SERVERS:
            SERVERS[os.getpid()] = ModelServer()
        server = SERVERS[os.getpid()]
        self._ask = partial(server.ask, env=next(server.numbers))
        opened = self._ask(call="open", max_episode_steps=max_episode_steps, success=success)
        self.observation_space = _space(opened["observation_space"])
        self.action_space = _space(opened["action_space"])
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": opened["fps"]}
        self.render_mode = "rgb_array"
        self._max_episode_steps = opened["max_episode_steps"]
        self.task = self.task_description = opened["task"]
        self._is_open = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observation, info, task = self._ask(call="reset", seed=None if seed is None else int(seed), options=options)
        self.task = self.task_description = task
        return observation, info

    def step(self, action: np.ndarray) -> Any:
        return tuple(self._ask(call="step", action=np.asarray(action, np.float32)))

    def render(self) -> Any:
        return self._ask(call="render")

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._ask(call="close")


def make_env(
    n_envs: int = 1, use_async_envs: bool = False, max_episode_steps: int | None = None, success: str | None = None
) -> gymnasium.vector.VectorEnv:
    """LeRobot makes its own vector from these factories, in workers or not."""
    return gymnasium.vector.SyncVectorEnv([partial(RemoteEnv, max_episode_steps, success)] * n_envs)


def sim_settings(task: str, **options: Any) -> dict[str, Any]:
    env = RemoteEnv(**options)
    env.close()
    return {"fps": round(env.metadata["render_fps"])}
