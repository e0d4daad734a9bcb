"""Choosing a device, and copying tensors to it."""

from typing import Any

import torch
from torch import Tensor

BLOCKING = ("cpu", "mps")


def default_device() -> torch.device:
    """Return CUDA if it is available, and otherwise the CPU. Apple's MPS is untested, so it is used only on request."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("cpu")


def trainer_arguments(device: torch.device) -> dict[str, Any]:
    """Return the `accelerator` and `devices` with which a `Trainer` runs on this one device."""
    if device.type == "cpu" or device.index is None:
        return {"accelerator": device.type, "devices": 1}
    return {"accelerator": device.type, "devices": [device.index]}


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy asynchronously, except to the CPU and to Apple's MPS, which might read the source after it is freed."""
    return tensor.to(device, non_blocking=device.type not in BLOCKING)
