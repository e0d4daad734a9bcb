"""Helpers that `KNNLM` and `MemoryLM` share for saving their memories."""

from pathlib import Path

import torch
from torch import Tensor, nn

from ..core.checkpoint import fingerprint
from ..core.errors import UserError


def weights_digest(network: nn.Module) -> Tensor:
    """Hash the network's weights. Saved keys are valid only for the weights that produced them."""
    return torch.tensor(list(bytes.fromhex(fingerprint(dict(network.named_parameters())))), dtype=torch.uint8)


def memory_path(path: str | Path) -> Path:
    if Path(path).suffix == ".ckpt":
        raise UserError(f"{path} would be taken for a checkpoint. Name it *.safetensors.")
    return Path(path).expanduser()
