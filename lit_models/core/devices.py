"""Copying tensors to a device."""

import torch
from torch import Tensor

BLOCKING = ("cpu", "mps")


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy asynchronously, except to the CPU and to Apple's MPS, which might read the source after it is freed."""
    return tensor.to(device, non_blocking=device.type not in BLOCKING)
