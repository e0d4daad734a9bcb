"""From the workers of `ddp_spawn` and `ddp_notebook` back to the process that started them.

Lightning brings back only a state dict, and loads it leniently. That would drop every layer that was built during
set-up, such as an agent or an action embedding. So the rest of a checkpoint travels inside the state dict.
"""

import io
from collections.abc import Mapping
from typing import Any

import torch

from .errors import UserError

WORKER_STATE_KEY = "litloom_handover"


def pack(module: Any) -> torch.Tensor:
    """All ranks must call this."""
    checkpoint: dict[str, Any] = {}
    module.on_save_checkpoint(checkpoint)
    torch.save(checkpoint, file := io.BytesIO())
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def unpack(module: Any, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Give the module the worker's shape and state, and return the weights."""
    weights = {key: tensor for key, tensor in state.items() if key != WORKER_STATE_KEY}
    checkpoint = torch.load(
        io.BytesIO(state[WORKER_STATE_KEY].numpy().tobytes()), map_location="cpu", weights_only=True
    )
    checkpoint["state_dict"] = weights
    try:
        module.on_load_checkpoint(checkpoint)
    except UserError:  # `init_from` has replaced a network by one of other sizes.
        trainer = module.trainer
        vars(module).update(vars(type(module).from_content(checkpoint, "The workers' result")))
        module.train().trainer = trainer
    return weights
