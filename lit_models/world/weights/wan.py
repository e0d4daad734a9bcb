"""Reading Wan's transformer, from diffusers' folder or from Wan's original repository."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...core.errors import UserError
from ...core.io.checkpoint import read_model_config
from ...core.io.pretrained import WAN_REPOSITORY, model_kind, read_weights, rename

WAN_TEXT_TOKENS = 512
WAN_TEXT_DIM = 4096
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
    text_dim = WAN_TEXT_DIM
    text_layer = tensors.get("condition_embedder.text_embedder.linear_1.weight")
    if text_layer is not None:  # The config omits the text width.
        text_dim = text_layer.shape[-1]
    qk_norm = "rms_norm_across_heads" if config.get("qk_norm", True) else False
    in_diffusers_terms = {
        "patch_size": [1, 2, 2],
        "text_dim": text_dim,
        **config,
        "_class_name": "WanTransformer3DModel",
        "num_attention_heads": config["num_heads"],
        "attention_head_dim": config["dim"] // config["num_heads"],
        "in_channels": config["in_dim"],
        "out_channels": config.get("out_dim"),
        "qk_norm": qk_norm,
    }
    arguments = wan_arguments(in_diffusers_terms, folder)
    arguments["text_tokens"] = config.get("text_len", WAN_TEXT_TOKENS)
    return arguments, tensors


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
    needed = {
        "image_dim": None,
        "patch_size": [1, patch, patch],
        "out_channels": config["in_channels"],
        "eps": 1e-6,
        "cross_attn_norm": True,
        "qk_norm": "rms_norm_across_heads",
    }
    for key, value in needed.items():
        if config.get(key) not in (None, value):
            raise UserError(f"{folder} has {key} {config[key]}, and only {value} loads. Use a T2V or TI2V model.")
    return {key: config[key] for key in sizes} | {"patch_size": patch, "text_tokens": WAN_TEXT_TOKENS}
