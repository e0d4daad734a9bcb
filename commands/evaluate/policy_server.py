"""Runs one policy in a process of its own, and answers each line of JSON on its input with one on its output.

It is run by its path and imports nothing of litloom, so that it also works in LeRobot's own environment.
"""

import base64
import importlib
import importlib.util
import inspect
import json
import os
import pickle
import random
import sys
import traceback
from pathlib import Path
from typing import Any

import numpy as np


def encode(message: Any) -> bytes:
    return json.dumps(message, default=_from_array).encode() + b"\n"


def decode(line: bytes) -> Any:
    return json.loads(line, object_hook=_to_array)


def _from_array(array: np.ndarray) -> dict[str, Any]:
    return {"dtype": array.dtype.str, "shape": array.shape, "bytes": base64.b64encode(array.tobytes()).decode()}


def _to_array(entry: dict[str, Any]) -> Any:
    if entry.keys() != {"dtype", "shape", "bytes"}:
        return entry
    return np.frombuffer(base64.b64decode(entry["bytes"]), entry["dtype"]).reshape(entry["shape"]).copy()


def take_standard_streams() -> tuple[Any, Any]:
    """Return the pipes to the other process. From here on, what is printed goes to stderr, and there is no input."""
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return requests, replies


def load_attribute(source: str, name: str) -> Any:
    """Return an attribute of a module, which is given by its name or by its file."""
    if source.endswith(".py"):
        path = Path(source).resolve()
        sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec is not None
        assert spec.loader is not None
        found: Any = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(path.stem, found)
        spec.loader.exec_module(found)
    else:
        found = importlib.import_module(source)
    for part in name.split("."):
        found = getattr(found, part)
    return found


class LeRobotPolicy:
    """A LeRobot checkpoint with its own processors, called as `lerobot-eval` calls them."""

    def __init__(self, folder: str) -> None:
        import torch
        from lerobot import processor
        from lerobot.configs.policies import PreTrainedConfig
        from lerobot.policies.factory import get_policy_class, make_pre_post_processors
        from lerobot.utils.import_utils import register_third_party_plugins

        if Path(folder, "adapter_config.json").exists():
            raise ValueError("this is a PEFT adapter. Merge it into its base policy, or load it in a function")
        register_third_party_plugins()
        config = PreTrainedConfig.from_pretrained(folder)
        self.torch = torch
        self.processor = processor
        self.inputs = {key for key in config.input_features if "empty_camera" not in key}
        self.policy = get_policy_class(config.type).from_pretrained(folder, config=config).eval()
        on_device = {"device_processor": {"device": str(config.device)}}
        self.before, self.after = make_pre_post_processors(
            policy_cfg=config, pretrained_path=folder, preprocessor_overrides=on_device
        )
        processor.bind_relative_anchor(self.policy, self.before)

    def reset(self) -> None:
        for part in (self.policy, self.before, self.after):
            part.reset()

    def __call__(self, observation: dict[str, Any]) -> Any:
        batch: dict[str, Any] = {"task": [observation.pop("task")]}
        for key, values in observation.items():
            tensor = self.torch.from_numpy(values)[None]
            batch[key] = tensor.permute(0, 3, 1, 2) / 255 if values.dtype == np.uint8 else tensor
        batch = self.before(batch)
        if missing := self.inputs - batch.keys():  # Some policies would act without a camera, and say nothing.
            raise KeyError(f"the policy reads {', '.join(sorted(missing))}, which this model does not simulate")
        with self.torch.inference_mode():
            output = self.processor.policy_output_to_transition(self.policy.select_action(batch))
            return self.after(self.processor.transition_to_policy_action(output))[0]


def _load(request: dict[str, Any]) -> Any:
    if "lerobot" in request:
        sys.path.pop(0)
        return LeRobotPolicy(request["lerobot"])
    sys.path[:] = request["import_path"]
    if "pickled" in request:
        return pickle.loads(base64.b64decode(request["pickled"]))  # The process that started this one made it.
    policy = load_attribute(request["source"], request["name"])
    if request["argument"] is not None:
        policy = policy(request["argument"])
    elif inspect.isclass(policy):
        policy = policy()
    if not callable(policy):
        raise TypeError(f"a policy must be callable, and this is {type(policy).__name__}")
    return policy


def _reset(policy: Any, seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
    owner = getattr(policy, "__self__", policy)  # A method's memory lies in its object.
    if hasattr(owner, "reset"):
        owner.reset()


def _as_array(action: Any) -> np.ndarray:
    if hasattr(action, "detach"):
        action = action.detach().float().cpu().numpy()
    array = np.asarray(action)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"a policy must return numbers, and this returned {type(action).__name__}")
    return array.astype(np.float64)


def main() -> None:
    requests, replies = take_standard_streams()
    policy = None
    for line in requests:
        request = decode(line)
        reply: dict[str, Any] = {}
        try:
            if "load" in request:
                policy = _load(request["load"])
            elif "seed" in request:
                _reset(policy, request["seed"])
            else:
                assert policy is not None
                reply["action"] = _as_array(policy(request["observation"]))
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        replies.write(encode(reply))
        replies.flush()


if __name__ == "__main__":
    main()
