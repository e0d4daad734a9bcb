"""Turning autocast on and off."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Disable autocast. Lightning keeps it on for a whole manual step, even in backward passes and optimisers."""
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Enable autocast to `dtype`. With None, leave the current autocast state unchanged."""
    if dtype is None:
        return nullcontext()
    return torch.autocast(device.type, dtype)


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
