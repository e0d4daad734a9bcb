"""Serves an export's `RobotEnv`s to its env.py, which runs in another Python. Each line of JSON gets one in reply."""

import sys
from typing import Any

import torch
from gymnasium import spaces

from ...lit_models import RobotEnv, Simulator
from ...lit_models.core.errors import UserError
from .judging import Judging, load_function
from .policy_server import decode, encode, take_standard_streams


def _described(space: spaces.Space[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"parts": {key: _described(part) for key, part in space.items()}}
    assert isinstance(space, spaces.Box)
    return {"low": space.low, "high": space.high}


def _say_if_it_cannot_judge(sim: Simulator, success: str | None) -> None:
    assert sim.export is not None
    judging = Judging.of(sim, sim.export, success)
    if judging.warning:
        print(f"litloom: {judging.warning}", file=sys.stderr)


def _answer(sim: Simulator, envs: dict[int, RobotEnv], request: dict[str, Any]) -> Any:
    number = request["env"]
    if request["call"] == "open":
        success = None if request["success"] is None else load_function(request["success"])
        env = RobotEnv(sim, success=success, max_episode_steps=request["max_episode_steps"], render_mode="rgb_array")
        envs[number] = env
        if number == 0:
            _say_if_it_cannot_judge(sim, request["success"])
        return {
            "observation_space": _described(env.observation_space),
            "action_space": _described(env.action_space),
            "fps": sim.rows_per_second,
            "max_episode_steps": env._max_episode_steps,
            "task": env.task_description,
        }
    if request["call"] == "close":
        del envs[number]
        return None
    env = envs[number]
    if request["call"] == "reset":
        return [*env.reset(seed=request["seed"], options=request["options"]), env.task_description]
    if request["call"] == "step":
        return env.step(request["action"])
    return env.render()


def main(folder: str) -> None:
    requests, replies = take_standard_streams()
    sim = Simulator.from_pretrained(folder)
    if sim.object_model is not None:
        torch.set_num_threads(1)
    envs: dict[int, RobotEnv] = {}
    for line in requests:
        try:
            reply = {"result": _answer(sim, envs, decode(line))}
        except UserError as error:
            reply = {"error": str(error)}
        replies.write(encode(reply))
        replies.flush()


if __name__ == "__main__":
    main(sys.argv[1])
