"""What the saved memories of both kinds share."""

from pathlib import Path

import torch
from torch import Tensor, nn

from ..core.checkpoint import fingerprint
from ..core.errors import UserError


def weights_digest(network: nn.Module) -> Tensor:
    """Keys mean something only to the weights that made them."""
    return torch.tensor(list(bytes.fromhex(fingerprint(dict(network.named_parameters())))), dtype=torch.uint8)


def memory_path(path: str | Path) -> Path:
    if Path(path).suffix == ".ckpt":
        raise UserError(f"{path} would be taken for a checkpoint. Name it *.safetensors.")
    return Path(path).expanduser()
