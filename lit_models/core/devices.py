"""Copies to a device."""

import torch
from torch import Tensor

BLOCKING = ("cpu", "mps")


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting, except to Apple's MPS, which might read the source after it has been freed."""
    return tensor.to(device, non_blocking=device.type not in BLOCKING)
