"""Loading a `VideoVAE`'s initial weights from another run or from Wan's files, and exporting its weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..core.errors import warn
from ..core.io.checkpoint import check_header, check_tensors, write_diffusers_export, write_export
from ..core.io.pretrained import rename
from .wan import NAMES, WanAutoencoder, diffusers_config
from .wan_weights import WanWeights, read_vae

_TRAINING_ONLY = {
    "disc_weight": 0.0,
    "lecam_weight": 0.0,
    "learn_logvar": False,
    "activation_checkpointing": False,
    "discriminator": None,
    "ema_decay": None,
    "init_from": None,
}


def _part(state: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    return {key.removeprefix(f"{name}."): tensor for key, tensor in state.items() if key.startswith(f"{name}.")}


def _weights_in_use(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    average = _part(state, "ema")
    if average:
        return average
    return _part(state, "network")


def _shapes(state: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in state.items()}


class StartingVAE(NamedTuple):
    """The weights that `init_from` names, keyed as in a `VideoVAE`. `wan_config` is set if they are Wan's VAE."""

    name: str | Path
    state: Mapping[str, Tensor]
    wan_config: Mapping[str, Any] | None

    @classmethod
    def read(cls, name: str | Path) -> Self:
        found = read_vae(name)
        if isinstance(found, WanWeights):
            state = {f"network.{rename(key, NAMES)}": tensor for key, tensor in found.tensors.items()}
            return cls(name, state, found.config)
        check_header(found, "video_vae", name)
        network = found["hyper_parameters"]["network"]
        wan_config = None
        if network["class_path"] == WanAutoencoder.wrapped_class_path:
            wan_config = network["init_args"]
        return cls(name, found["state_dict"], wan_config)

    def empty_wan(self) -> nn.Module:
        from diffusers import AutoencoderKLWan

        with torch.device("meta"):
            vae = AutoencoderKLWan.from_config(dict(self.wan_config or {}))
        return vae.to_empty(device="cpu")

    def load_autoencoder(self, network: nn.Module) -> None:
        """Load the autoencoder's weights into `network`, taking the EMA if there is one."""
        weights = _weights_in_use(self.state)
        check_tensors(weights, network.state_dict(), self.name)
        network.load_state_dict(weights)

    def load_part(self, key: str, part: nn.Module | None) -> None:
        """Load a part that only training uses, if both runs have it."""
        weights = _part(self.state, key)
        if part is None or not weights or not part.state_dict():
            return
        if _shapes(weights) == _shapes(part.state_dict()):
            part.load_state_dict(weights)
        else:
            warn(f"{self.name} has another kind of {key}, so this one starts untrained.")


def export_autoencoder(checkpoint: Mapping[str, Any], folder: Path) -> None:
    """Write the autoencoder alone. Wan's becomes a folder that diffusers loads."""
    settings = checkpoint["hyper_parameters"] | _TRAINING_ONLY
    weights = {f"network.{key}": tensor for key, tensor in _weights_in_use(checkpoint["state_dict"]).items()}
    if settings["network"]["class_path"] != WanAutoencoder.wrapped_class_path:
        write_export(folder, checkpoint, weights, settings)
        return

    def diffusers_name(key: str) -> str:
        return rename(key.removeprefix("network."), NAMES, back=True)

    config = diffusers_config(settings["network"]["init_args"])
    write_diffusers_export(folder, checkpoint, weights, settings, config, diffusers_name)
