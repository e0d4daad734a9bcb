"""Loading a world model for sampling: only its weights are read, and they go straight to the device."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...core.io.checkpoint import check_header, read_weights_of
from ...core.io.saving import constructor_arguments
from ...core.networks import build_network, class_path
from ...core.randomness import seeded
from ..module import WorldModel
from ..networks.transformer.network import WorldTransformer


def load_for_sampling(
    path: str | Path, device: torch.device | str, dtype: torch.dtype | None, dataset: str | None
) -> tuple[WorldModel, dict[str, Any]]:
    """Return the model and its checkpoint. For a model of several data sets, `dataset` selects one.

    A transformer is built on the meta device. Its blocks' linear layers are stored in `dtype`, to which autocast would
    cast them at every use anyway. If there is an EMA, the network shares its tensors, since sampling uses only the EMA.
    """
    checkpoint = read_weights_of(path)
    check_header(checkpoint, WorldModel.pipeline, path)
    arguments = constructor_arguments(WorldModel, checkpoint)
    if (arguments.get("network") or {}).get("class_path") != class_path(WorldTransformer):
        return WorldModel.from_content(checkpoint, path).for_dataset(dataset).to(device), checkpoint
    with seeded(0, torch.device("cpu")):
        with torch.device("meta"):
            arguments["network"] = build_network(arguments["network"], "network")
        model = WorldModel(**arguments)
        model.on_load_checkpoint(checkpoint)
    model.origin.of_dataset(dataset)  # A wrong name is refused before the weights move.
    stored = model.queued_weights or checkpoint["state_dict"]
    model.queued_weights = {}
    state = {}
    layers = model.network.blocks.named_modules(prefix="network.blocks")
    if dtype:
        rounded = {name for name, layer in layers if isinstance(layer, nn.Linear)}
    else:
        rounded = set()
    for key, own in model.state_dict().items():
        if not key.startswith("ema."):
            average = f"ema.{key.removeprefix('network.')}"
            kind = dtype if key.rpartition(".")[0] in rounded else own.dtype
            state[key] = stored.get(average, stored[key]).to(device, kind, copy=True)
            state |= {average: state[key]} if average in stored else {}
    model.load_state_dict(state, assign=True)
    return model.to(device).for_dataset(dataset).to(device).eval(), checkpoint
