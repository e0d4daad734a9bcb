"""Where the world model's weights come from and go to: Wan's transformer, and LoRA."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core.checkpoint import read_model_config
from ..core.errors import UserError
from ..core.pretrained import model_kind

NEW_BRANCHES = ("action_embedder", "to_out_prope")
"""The layers that Wan lacks. They add nothing at first, and train in full under LoRA."""
WAN_TEXT_TOKENS = 512
_LORA_TARGETS = r"blocks\.\d+\.(attn\d\.(to_[qkv]|to_out\.0)|ffn\.net\.(0\.proj|2))"


def wan_arguments(folder: Path) -> dict[str, Any]:
    """`WorldTransformer`'s arguments for the folder of a diffusers `WanTransformer3DModel`."""
    config = read_model_config(folder)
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
            # peft leaves them where the base layer is, which may be the meta device.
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
    """A checkpoint's state as sampling uses it: the averaged network if there is one, with LoRA merged."""
    state = {key: state.get(f"ema.{key.removeprefix('network.')}", tensor) for key, tensor in state.items()}
    merged = {
        base_name(key): tensor for key, tensor in state.items() if ".lora_" not in key and not key.startswith("ema.")
    }
    for key, down in state.items():
        if ".lora_A." in key and key.startswith("network."):
            weight, up = f"{key.partition('.lora_A.')[0]}.weight", state[key.replace(".lora_A.", ".lora_B.")]
            merged[weight] = torch.addmm(
                merged[weight], up, down, alpha=(settings["lora_alpha"] or len(down)) / len(down)
            )
    return merged
