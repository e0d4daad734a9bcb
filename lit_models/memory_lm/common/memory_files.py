"""Helpers that `KNNLM` and `MemoryLM` share for saving their memories."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import UserError
from ...core.io.checkpoint import fingerprint


def weights_digest(network: nn.Module) -> Tensor:
    """Hash the network's weights. Saved keys are valid only for the weights that produced them."""
    digest = bytes.fromhex(fingerprint(dict(network.named_parameters())))
    return torch.tensor(list(digest), dtype=torch.uint8)


def memory_path(path: str | Path) -> Path:
    """Return the file that saving to `path` writes, with `~` expanded and links followed."""
    file = Path(path).expanduser().resolve()
    if ".ckpt" in (Path(path).suffix, file.suffix):
        raise UserError(f"{path} would be taken for a checkpoint. Name it *.safetensors.")
    if file.is_dir():
        raise UserError(f"{path} is a folder. Name a file, such as memory.safetensors.")
    return file


def json_tensor(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def json_value(tensor: Tensor) -> Any:
    """The inverse of `json_tensor`."""
    return json.loads(tensor.numpy().tobytes())


def damaged(path: Path) -> UserError:
    return UserError(f"{path} is not a memory that --save-memory wrote, or is damaged. Documents go to --remember.")
