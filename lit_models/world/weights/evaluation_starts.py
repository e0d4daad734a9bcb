"""The first observations of held-out episodes, which an export keeps for policies to start from."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ...core.io.checkpoint import read_safetensors, write_safetensors
from .bundle import json_tensor

FILE = "evaluation_starts.safetensors"


@dataclass(frozen=True)
class EvaluationStart:
    """The beginning of a recorded episode, as a policy would have seen it.

    Attributes:
        observation: Each camera's picture at its own size, and "observation.state" if the model has a state.
        action: The first recorded action.
        task: The task's text, or "".
        episode: The episode's index in its data set.
        rows: The length of the episode.
    """

    observation: dict[str, np.ndarray]
    action: np.ndarray | None = None
    task: str = ""
    episode: int | None = None
    rows: int | None = None


def write_evaluation_starts(folder: Path, starts: list[EvaluationStart]) -> None:
    listed = [
        {"keys": list(start.observation), "task": start.task, "episode": start.episode, "rows": start.rows}
        for start in starts
    ]
    tensors = {"starts": json_tensor(listed)}
    for number, start in enumerate(starts):
        tensors[f"{number}.action"] = torch.tensor(start.action)
        for key, values in start.observation.items():
            tensors[f"{number}.observation.{key}"] = torch.tensor(values)
    write_safetensors(folder / FILE, tensors)


def read_evaluation_starts(folder: Path | None) -> list[EvaluationStart]:
    if folder is None or not (folder / FILE).exists():
        return []
    arrays = {key: tensor.numpy().copy() for key, tensor in read_safetensors(folder / FILE).items()}
    starts = []
    for number, listed in enumerate(json.loads(arrays["starts"].tobytes())):
        observation = {key: arrays[f"{number}.observation.{key}"] for key in listed.pop("keys")}
        starts.append(EvaluationStart(observation, arrays[f"{number}.action"], **listed))
    return starts
