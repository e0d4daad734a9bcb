"""Converting the flags that flags.py leaves as text."""

from typing import Any

import torch

from ..datamodules.episode_lists import parse_episodes
from ..lit_models.core.devices import default_device, trainer_arguments
from ..lit_models.core.errors import UserError
from .flags import PRECISIONS


def episodes_flag(text: str | None) -> list[int] | None:
    try:
        if text is None:
            return None
        return parse_episodes(text)
    except UserError as error:
        raise UserError(f"--episodes: {error}.") from error


def device_flag(name: str | None) -> torch.device:
    """Return the device that --device names, or the default one, exactly as a tensor on it reports it."""
    try:
        tensor = torch.zeros(1, device=name or default_device())
        tensor.cpu()  # The meta device holds no values.
    except (RuntimeError, AssertionError, ImportError) as error:
        if "out of memory" in str(error):
            raise
        raise _no_such_device(name) from error
    return tensor.device


def trainer_flags(name: str | None, devices: Any = 1, devices_flag: str = "--devices") -> dict[str, Any]:
    """Return a `Trainer`'s `accelerator` and `devices`, from --device and from the flag that counts or lists devices.

    Unlike `device_flag`, this allocates nothing, since every rank would then hold memory on the first GPU.
    """
    try:
        device = torch.device(name or default_device())
    except RuntimeError as error:
        raise _no_such_device(name) from error
    if device.type != "cuda":
        device_flag(name)
    elif (device.index or 0) >= torch.cuda.device_count():
        raise _no_such_device(name)
    arguments = trainer_arguments(device)
    if arguments["devices"] == 1:
        return arguments | {"devices": devices}
    if devices not in (1, "1", [device.index], f"{device.index},"):
        raise UserError(
            f"--device {name} names one device, which conflicts with {devices_flag} {devices}. "
            f"To run on those devices, use --device {device.type}."
        )
    return arguments


def _no_such_device(name: str | None) -> UserError:
    count = torch.cuda.device_count()
    known = ["cpu", *(f"cuda:{index}" for index in range(count))]
    if torch.backends.mps.is_available():
        known.append("mps")
    return UserError(f"--device: {name} is not a device of this machine, which has: {', '.join(known)}.")


def dtype_flag(precision: str) -> torch.dtype | None:
    """None leaves the weights in float32."""
    return {"32": None, "bf16": torch.bfloat16, "16": torch.float16}[PRECISIONS[precision]]
