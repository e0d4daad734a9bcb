"""Converting the flags that flags.py leaves as text."""

import torch

from ..datamodules.episode_lists import parse_episodes
from ..lit_models.core.errors import UserError
from .flags import PRECISIONS


def episodes_flag(text: str | None) -> list[int] | None:
    try:
        return None if text is None else parse_episodes(text)
    except UserError as error:
        raise UserError(f"--episodes: {error}.") from error


def device_flag(name: str | None) -> torch.device:
    try:
        return torch.zeros(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--device: {name} is not a device of this machine. Try cpu or cuda.") from error


def dtype_flag(precision: str) -> torch.dtype | None:
    """None leaves the weights in float32."""
    return {"32": None, "bf16": torch.bfloat16, "16": torch.float16}[PRECISIONS[precision]]
