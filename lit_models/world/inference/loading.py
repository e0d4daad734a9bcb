"""Loading a world model for sampling: only its weights are read, and they go straight to the device."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...core.io.checkpoint import check_header, read_weights_of
from ...core.io.hub_downloads import local_export
from ...core.io.saving import constructor_arguments
from ...core.networks import build_network
from ...core.randomness import seeded
from ...core.training.blocks import repeated_blocks
from ..module import WorldModel
from ..networks.interface import builds_on_meta
from ..weights.student import student_of


def load_for_sampling(
    path: str | Path, device: torch.device | str, dtype: torch.dtype | None, dataset: str | None
) -> tuple[WorldModel, dict[str, Any]]:
    """Return the model and its checkpoint. For a model of several data sets, `dataset` selects one.

    A network that `builds_on_meta` is never initialised. Its blocks' linear layers are stored in `dtype`, to which
    autocast would cast them at every use anyway. If there is an EMA, the network shares its tensors, since sampling
    uses only the EMA.
    """
    checkpoint = read_weights_of(local_export(path))
    check_header(checkpoint, WorldModel.pipeline, path)
    checkpoint = student_of(checkpoint)
    arguments = constructor_arguments(WorldModel, checkpoint)
    if not builds_on_meta(arguments["network"]):
        return WorldModel.from_content(checkpoint, path).for_dataset(dataset).to(device), checkpoint
    with seeded(0, torch.device("cpu")):
        with torch.device("meta"):
            arguments["network"] = build_network(arguments["network"], "network")
        model = WorldModel(**arguments)
        model.on_load_checkpoint(checkpoint)
    model.origin.of_dataset(dataset)  # A wrong name is refused before the weights move.
    stored = model.queued_weights or checkpoint["state_dict"]
    model.queued_weights = {}
    rounded = _linear_weights_of_blocks(model.network)
    state = {}
    for key, own in model.state_dict(keep_vars=True).items():
        if key.startswith("ema."):
            continue
        average = f"ema.{key.removeprefix('network.')}"
        own_dtype = own.dtype
        if dtype is not None and own in rounded:
            own_dtype = dtype
        state[key] = stored.get(average, stored[key]).to(device, own_dtype, copy=True)
        if average in stored:
            state[average] = state[key]
    model.load_state_dict(state, assign=True)
    return model.to(device).for_dataset(dataset).to(device).eval(), checkpoint


def _linear_weights_of_blocks(network: nn.Module) -> set[nn.Parameter]:
    weights: set[nn.Parameter] = set()
    for block in repeated_blocks(network):
        for layer in block.modules():
            if isinstance(layer, nn.Linear):
                weights.update(layer.parameters())
    return weights
