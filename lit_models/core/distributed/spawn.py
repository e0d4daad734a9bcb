"""Passing a module's state from the workers of `ddp_spawn` and `ddp_notebook` back to the parent process.

Lightning returns only a state dict, and loads it with `strict=False`. That would drop every layer built during setup,
such as an agent or an action embedding, so the rest of the checkpoint is packed into the state dict.
"""

import io
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import UserError

WORKER_STATE_KEY = "litloom_handover"


def pack(module: Any) -> torch.Tensor:
    """Serialise the module's checkpoint, without its weights, into a byte tensor. All ranks must call this."""
    checkpoint: dict[str, Any] = {}
    module.on_save_checkpoint(checkpoint)
    file = io.BytesIO()
    torch.save(checkpoint, file)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def unpack(module: Any, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Rebuild the worker's layers and state in the module, and return the weights."""
    weights = {key: tensor for key, tensor in state.items() if key != WORKER_STATE_KEY}
    file = io.BytesIO(state[WORKER_STATE_KEY].numpy().tobytes())
    checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    checkpoint["state_dict"] = weights
    try:
        module.on_load_checkpoint(checkpoint)
    except UserError:  # `init_from` has replaced a network by one of other sizes.
        trainer = module.trainer
        rebuilt = type(module).from_content(checkpoint, "The workers' result")
        vars(module).update(vars(rebuilt))
        module.train()
        module.trainer = trainer
    return weights
