"""Converting the arguments that several commands share, such as a list of episodes or a device."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..datamodules.episode_lists import format_episodes, parse_episodes
from ..lit_models.core.devices import default_device, trainer_arguments
from ..lit_models.core.errors import UserError
from .flags import PRECISIONS

_DTYPES = {"32": None, "bf16": torch.bfloat16, "16": torch.float16}


def optional_path(path: str | Path | None) -> Path | None:
    if path is None:
        return None
    return Path(path)


def optional_text(path: str | Path | None) -> str | None:
    if path is None:
        return None
    return str(path)


def episodes_flag(episodes: str | Sequence[int] | None) -> list[int] | None:
    if episodes is None:
        return None
    if not isinstance(episodes, str):  # Numbers are held to the same rules as their text.
        episodes = format_episodes(episodes)
    try:
        return parse_episodes(episodes)
    except UserError as error:
        raise UserError(f"--episodes: {error}.") from error


def device_flag(name: str | torch.device | None) -> torch.device:
    """Return the device that --device names, or the default one, exactly as a tensor on it reports it."""
    try:
        tensor = torch.zeros(1, device=name or default_device())
        tensor.cpu()  # The meta device holds no values.
    except (RuntimeError, AssertionError, ImportError) as error:
        if "out of memory" in str(error):
            raise
        raise _no_such_device(name) from error
    return tensor.device


def trainer_flags(name: str | torch.device | None, devices: Any = 1, devices_flag: str = "--devices") -> dict[str, Any]:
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
        arguments["devices"] = devices
        return arguments
    if devices not in (1, "1", [device.index], f"{device.index},"):
        raise UserError(
            f"--device {name} names one device, which conflicts with {devices_flag} {devices}. "
            f"To run on those devices, use --device {device.type}."
        )
    return arguments


def _no_such_device(name: str | torch.device | None) -> UserError:
    known = ["cpu"]
    for index in range(torch.cuda.device_count()):
        known.append(f"cuda:{index}")
    if torch.backends.mps.is_available():
        known.append("mps")
    return UserError(f"--device: {name} is not a device of this machine, which has: {', '.join(known)}.")


def dtype_flag(precision: str) -> torch.dtype | None:
    """None leaves the weights in float32."""
    return _DTYPES[PRECISIONS[precision]]
