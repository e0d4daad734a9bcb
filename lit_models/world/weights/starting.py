"""Loading and exporting the world model's weights: earlier runs, Wan's transformer, and LoRA."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...core.errors import UserError, warn
from ...core.io.checkpoint import (
    KEY,
    check_header,
    check_tensors,
    is_litloom_checkpoint,
    read_checkpoint,
    read_model_config,
)
from ...core.io.pretrained import WAN_REPOSITORY, locate, model_kind, read_weights, rename
from ...core.networks import class_path
from ..batch import InputSpec
from ..data.datasets import ActionLayout
from ..data.origin import DataMetadata
from ..networks.transformer.network import WorldTransformer
from .bundle import stored_origin
from .mode_advice import clip_mode_message

NEW_BRANCHES = ("action_embedder", "to_out_prope")
"""The layers that Wan lacks. Their outputs start at zero, and they are fully trained even under LoRA."""
WAN_TEXT_TOKENS = 512
_STEERING = ("action_dim", "action_labels", "prope")
_LORA_TARGETS = r"blocks\.\d+\.(attn\d\.(to_[qkv]|to_out\.0)|ffn\.net\.(0\.proj|2))"
_ORIGINAL_NAMES = {
    "^time_embedding.0": "^condition_embedder.time_embedder.linear_1",
    "^time_embedding.2": "^condition_embedder.time_embedder.linear_2",
    "^text_embedding.0": "^condition_embedder.text_embedder.linear_1",
    "^text_embedding.2": "^condition_embedder.text_embedder.linear_2",
    "^time_projection.1": "^condition_embedder.time_proj",
    "^head.modulation": "^scale_shift_table",
    "^head.head": "^proj_out",
    "modulation": "scale_shift_table",
    "self_attn": "attn1",
    "cross_attn": "attn2",
    **{name: f"to_{name}" for name in "qkv"},
    "o": "to_out.0",
    "norm3": "norm2",
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
}


def read_wan(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """`WorldTransformer`'s arguments and tensors, from diffusers' folder or from Wan's original repository."""
    config: Any = read_model_config(folder)
    if model_kind(config) != WAN_REPOSITORY:
        return wan_arguments(config, folder), read_weights(folder)
    tensors = {rename(key, _ORIGINAL_NAMES): tensor for key, tensor in read_weights(folder).items()}
    if missing := [key for key in ("dim", "num_heads", "in_dim") if not config.get(key)]:
        raise UserError(f"{folder}/config.json lacks {', '.join(missing)}. Download it again.")
    if config.get("model_type", "t2v") not in ("t2v", "ti2v"):
        raise UserError(f"{folder} has model_type {config['model_type']}. Use a T2V or TI2V model.")
    text = tensors.get("condition_embedder.text_embedder.linear_1.weight")  # The config omits the text width.
    config = {"patch_size": [1, 2, 2], "text_dim": 4096 if text is None else text.shape[-1]} | config
    config |= {"num_attention_heads": config["num_heads"], "attention_head_dim": config["dim"] // config["num_heads"]}
    config |= {"in_channels": config["in_dim"], "out_channels": config.get("out_dim")}
    config |= {"_class_name": "WanTransformer3DModel", "qk_norm": None if config.get("qk_norm", True) else False}
    return wan_arguments(config, folder) | {"text_tokens": config.get("text_len", WAN_TEXT_TOKENS)}, tensors


def wan_arguments(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """`WorldTransformer`'s arguments for the config of a diffusers `WanTransformer3DModel`."""
    if config.get("_class_name") != "WanTransformer3DModel":
        raise UserError(f"{folder} holds a {model_kind(config)} model. Give a WanTransformer3DModel, or a checkpoint.")
    sizes = (
        "num_layers",
        "num_attention_heads",
        "attention_head_dim",
        "ffn_dim",
        "freq_dim",
        "in_channels",
        "text_dim",
    )
    if missing := [key for key in (*sizes, "patch_size") if key not in config]:
        raise UserError(f"{folder}/config.json lacks {', '.join(missing)}. Download it again.")
    patch = config["patch_size"][-1]
    needed = {"image_dim": None, "patch_size": [1, patch, patch], "out_channels": config["in_channels"]}
    for key, value in (needed | {"eps": 1e-6, "cross_attn_norm": True, "qk_norm": "rms_norm_across_heads"}).items():
        if config.get(key) not in (None, value):
            raise UserError(f"{folder} has {key} {config[key]}, and only {value} loads. Use a T2V or TI2V model.")
    return {key: config[key] for key in sizes} | {"patch_size": patch, "text_tokens": WAN_TEXT_TOKENS}


def add_lora(network: nn.Module, rank: int, alpha: float) -> None:
    """Freeze the network, and give each block's attention and feed-forward layers LoRA (Hu et al., 2022)."""
    from peft import LoraConfig, inject_adapter_in_model

    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=alpha, target_modules=_LORA_TARGETS), network)  # type: ignore[arg-type]
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Linear) and ".lora_" in name:
            # peft puts the adapters on the base layer's device, which may be the meta device.
            layer.to_empty(device="cpu" if layer.weight.is_meta else layer.weight.device).reset_parameters()
            if ".lora_B" in name:
                nn.init.zeros_(layer.weight)
    for name, parameter in network.named_parameters():
        if any(branch in name for branch in NEW_BRANCHES):
            parameter.requires_grad_()


def base_name(key: str) -> str:
    """A tensor's name without LoRA's wrapping."""
    return key.replace(".base_layer.", ".")


def final_weights(state: Mapping[str, Tensor], settings: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return a checkpoint's weights as sampling uses them: the EMA if there is one, with LoRA merged."""
    state = {key: state.get(f"ema.{key.removeprefix('network.')}", tensor) for key, tensor in state.items()}
    merged = {
        base_name(key): tensor for key, tensor in state.items() if ".lora_" not in key and not key.startswith("ema.")
    }
    for key, down in state.items():
        if ".lora_A." in key and key.startswith("network."):
            weight = f"{key.partition('.lora_A.')[0]}.weight"
            up = state[key.replace(".lora_A.", ".lora_B.")]
            merged[weight] = torch.addmm(
                merged[weight], up, down, alpha=(settings["lora_alpha"] or len(down)) / len(down)
            )
    return merged


def read_if_ours(name: str | Path) -> dict[str, Any] | None:
    """Open one of our world models without reading its weights, or return None for Wan's."""
    if not is_litloom_checkpoint(name):
        return None
    checkpoint = read_checkpoint(name, checksum=False)
    check_header(checkpoint, "world", name)
    return checkpoint


@dataclass(frozen=True)
class StartingWeights:
    """What `init_from` names: one of our checkpoints or exports, or Wan's transformer.

    Attributes:
        name: The path or Hub name of the weights.
        tensors: The memory-mapped weights, keyed as in a `WorldModel`'s state dict.
        sizes: The arguments of the `WorldTransformer` that they fit. Empty for another network.
        prediction: What they were trained to output.
        origin: The frozen encoders that they were trained with, and the mode of their latents.
        datasets: Each data set's inputs by its name, if they had several. None if they take no actions yet.
    """

    name: str | Path
    tensors: dict[str, Tensor]
    sizes: dict[str, Any]
    prediction: str
    origin: DataMetadata
    datasets: Mapping[str, InputSpec] | None = None

    @classmethod
    def read(cls, name: str | Path) -> Self:
        if not is_litloom_checkpoint(name):
            sizes, weights = read_wan(locate(name, "transformer"))
            tensors = {f"network.{key}": tensor for key, tensor in weights.items()}
            # Wan's latents are already standardised.
            tensors |= {"normalizer.latent_mean": torch.zeros(()), "normalizer.latent_std": torch.ones(())}
            return cls(name, tensors, sizes, "velocity", DataMetadata(own_mode="clip"))
        checkpoint = read_checkpoint(name)
        check_header(checkpoint, "world", name)
        settings = checkpoint["hyper_parameters"]
        origin = stored_origin(checkpoint)
        sizes = {}
        if settings["network"]["class_path"] == class_path(WorldTransformer):
            # Action and camera inputs that the checkpoint lacks are taken from the new data.
            init_args = settings["network"]["init_args"]
            sizes = {key: value for key, value in init_args.items() if value or key not in _STEERING}
        tensors = final_weights(checkpoint["state_dict"], settings)
        inputs = InputSpec(**checkpoint[KEY]["inputs"])
        encoders = DataMetadata(vae=origin.vae, text=origin.text)
        encoders = replace(encoders, own_mode=origin.mode or origin.own_mode)
        datasets = ActionLayout.of(origin).sets if inputs.action_dim or inputs.action_labels else None
        return cls(name, tensors, sizes, settings["prediction"], encoders, datasets)

    def require_own_datasets(self, data: DataMetadata) -> None:
        """Refuse other data sets, because the action layer and the statistics have fixed columns for each one."""
        if self.datasets is not None and data.mode is not None and self.datasets != ActionLayout.of(data).sets:
            ours, theirs = (f"[{', '.join(s)}]" if s else "a single cache" for s in (self.datasets, data.datasets))
            raise UserError(
                f"{self.name} learnt the actions of {ours}, and the data is {theirs}. Give path the same data sets, "
                "with the same names and strides, or start from weights that take no actions yet."
            )

    def require_own_mode(self, data: DataMetadata) -> None:
        """Refuse a cache of single frames for Wan's weights, or for weights that were tuned from them on clips."""
        if data.mode == "frames" and self.origin.own_mode == "clip" and self.sizes.get("text_tokens"):
            raise UserError(clip_mode_message(self.name, data))

    def warn_if_unsuited(self, prediction: str) -> None:
        if self.prediction != prediction:
            warn(f"{self.name} has prediction: {self.prediction}, and has to unlearn that for {prediction}.")

    def resized(self, network: WorldTransformer) -> WorldTransformer:
        """Build a network of these weights' sizes on the meta device. It is filled once it has been sharded."""
        given = network.init_args
        new = {key: given[key] for key in _STEERING if key not in self.sizes}
        arguments: dict[str, Any] = given | dict.fromkeys(new) | self.sizes
        with torch.device("meta"):
            network = WorldTransformer(**arguments)
        network.init_args.update(new)
        return network

    def sizes_unlike(self, network: WorldTransformer) -> list[str]:
        return [f"{key} {value}" for key, value in self.sizes.items() if network.init_args[key] not in (None, value)]

    def fitted_to(self, network: nn.Module) -> dict[str, Tensor]:
        """The tensors by the network's own names. Only LoRA and new action or camera layers may be absent."""
        state = {f"network.{key}": tensor for key, tensor in network.state_dict().items()}
        optional = (".lora_", *NEW_BRANCHES)
        keys = [key for key in state if base_name(key) in self.tensors or not any(part in key for part in optional)]
        own = {key: tensor for key, tensor in self.tensors.items() if key.startswith("network.")}
        check_tensors(own, {base_name(key): state[key] for key in keys}, self.name)
        return {key.removeprefix("network."): self.tensors[base_name(key)] for key in keys}

    def restore_scales(self, normalizer: nn.Module) -> None:
        """Restore the latent and action statistics that the weights expect. The camera scale follows the new data."""
        for key, buffer in normalizer.named_buffers():
            if key.startswith(("latent", "action")) and f"normalizer.{key}" in self.tensors:
                buffer.copy_(self.tensors[f"normalizer.{key}"])
