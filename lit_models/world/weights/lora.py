"""LoRA (Hu et al., 2022, arXiv 2106.09685): adding it to a network, and merging it into a checkpoint's weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

NEW_BRANCHES = ("action_embedder", "to_out_prope")
"""The layers that Wan lacks. Their outputs start at zero, and they are fully trained even under LoRA."""


def add_lora(network: nn.Module, targets: str, rank: int, alpha: float) -> None:
    """Freeze the network, and give LoRA to the linear layers whose names match `targets`."""
    from peft import LoraConfig, inject_adapter_in_model

    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets), network)  # type: ignore[arg-type]
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Linear) and ".lora_" in name:
            if layer.weight.is_meta:  # peft puts the adapters on the base layer's device.
                layer.to_empty(device="cpu")
            layer.reset_parameters()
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
    averaged = {}
    for key, tensor in state.items():
        if not key.startswith("ema."):
            averaged[key] = state.get(f"ema.{key.removeprefix('network.')}", tensor)
    merged = {base_name(key): tensor for key, tensor in averaged.items() if ".lora_" not in key}
    for key, down in averaged.items():
        if ".lora_A." in key:
            layer, _, _ = key.partition(".lora_A.")
            up = averaged[key.replace(".lora_A.", ".lora_B.")]
            rank = len(down)
            alpha = settings["lora_alpha"] or rank
            merged[f"{layer}.weight"] = torch.addmm(merged[f"{layer}.weight"], up, down, alpha=alpha / rank)
    return merged
