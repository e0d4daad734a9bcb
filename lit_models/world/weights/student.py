"""The ordinary world model inside a `WorldDistiller`'s checkpoint."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...core.io.checkpoint import KEY
from .lora import final_weights

DISTILLATION_KEY = "distillation"
"""The entry of a distiller's header, which holds the `teacher`'s settings and the distiller's `own_arguments`."""


def student_of(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `WorldModel`'s checkpoint that holds only the student. Any other checkpoint comes back as it is."""
    header = dict(checkpoint.get(KEY, {}))
    record = header.pop(DISTILLATION_KEY, None)
    if record is None:
        return dict(checkpoint)
    stored = checkpoint["hyper_parameters"]
    settings = {key: value for key, value in stored.items() if key not in record["own_arguments"]}
    settings.update(lora_rank=None, lora_alpha=None, ema_decay=None)
    settings["init_from"] = stored["teacher"]
    header["class_path"] = "litloom.lit_models.WorldModel"
    header["keywords"] = list(settings)

    student = {key: value for key, value in checkpoint.items() if key != "optimizer_states"}
    student[KEY] = header
    student["hyper_parameters"] = settings
    student["state_dict"] = final_weights(_student_tensors(checkpoint["state_dict"], stored), stored)
    return student


def _student_tensors(state: Mapping[str, Tensor], settings: Mapping[str, Any]) -> dict[str, Tensor]:
    """Leave out the teacher and the critic. Of the LoRA adapters, keep the one that sampling uses."""
    adapter = "ema" if settings["ema_decay"] else "student"
    tensors = {}
    for key, tensor in state.items():
        is_other_network = key.startswith(("teacher.", "critic."))
        is_other_adapter = ".lora_" in key and not key.endswith(f".{adapter}.weight")
        if not is_other_network and not is_other_adapter:
            tensors[key] = tensor
    return tensors
