"""Reading Wan's VAE weights (arXiv 2503.20314), in the original or the diffusers layout, under diffusers' names."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..core.errors import UserError
from ..core.io.checkpoint import (
    KEY,
    SIDECAR,
    check_export,
    is_litloom_checkpoint,
    read_checkpoint,
    read_model_config,
    read_torch_file,
)
from ..core.io.hub_names import is_hub_name
from ..core.io.pretrained import locate, model_kind, read_weights, rename, unwrap
from ..core.networks import drop_unknown_config_keys

# fmt: off
WAN22_MEAN = [
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
    0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
    -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
    -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
]
WAN22_STD = [
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
    0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
    0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
    0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
]
# fmt: on
WAN22 = {
    "z_dim": 48,
    "dim_mult": [1, 2, 4, 4],
    "temperal_downsample": [False, True, True],
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_temporal": 4,
    "scale_factor_spatial": 16,
    "latents_mean": WAN22_MEAN,
    "latents_std": WAN22_STD,
}
"""`AutoencoderKLWan`'s arguments for Wan2.2, except its widths. Wan2.2_VAE.pth stores no config."""

# diffusers' own `from_single_file` leaves two thirds of the original file's tensors unmapped.
ORIGINAL_NAMES = {
    "^conv1": "^quant_conv",
    "^conv2": "^post_quant_conv",
    "encoder.conv1": "encoder.conv_in",
    "decoder.conv1": "decoder.conv_in",
    "head.0": "norm_out",
    "head.2": "conv_out",
    "middle.0": "mid_block.resnets.0",
    "middle.1": "mid_block.attentions.0",
    "middle.2": "mid_block.resnets.1",
    "downsamples.#.downsamples.2": "down_blocks.#.downsampler",
    "downsamples.#.downsamples.#": "down_blocks.#.resnets.#",
    "upsamples.#.upsamples.3": "up_blocks.#.upsampler",
    "upsamples.#.upsamples.#": "up_blocks.#.resnets.#",
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "conv_shortcut",
}


class WanWeights(NamedTuple):
    """`AutoencoderKLWan`'s config, and its tensors by diffusers' names."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]


def is_wan_vae(weights: Mapping[str, Tensor]) -> bool:
    return any(key.startswith(("encoder.downsamples.", "encoder.down_blocks.")) for key in weights)


def from_file(weights: Mapping[str, Tensor], path: Path) -> WanWeights:
    """The config and the renamed tensors of a Wan2.2 VAE of any width."""
    first = weights.get("encoder.conv1.weight", weights.get("encoder.conv_in.weight"))
    if first is not None and first.shape[1:2] == (3,):
        raise UserError(f"{path} is Wan2.1's VAE, which loads only from its diffusers folder. Give that, or Wan2.2's.")
    renamed = {rename(key, ORIGINAL_NAMES): tensor for key, tensor in weights.items()}

    def width(block: str) -> int:
        """Take the most common size, so that one misshapen tensor is reported as an error and does not set it."""
        sizes = Counter(len(t) for key, t in renamed.items() if key.startswith(block) and t.ndim)
        if not sizes:
            return 160
        return max(sizes, key=sizes.__getitem__)

    widths = {"base_dim": width("encoder.down_blocks.0."), "decoder_base_dim": width("decoder.up_blocks.3.")}
    return WanWeights(WAN22 | widths, renamed)


def folder_config(folder: Path) -> dict[str, Any]:
    """Read a diffusers folder's config. Missing latent statistics get Wan2.2's values, not the default Wan2.1's."""
    config = read_model_config(folder)
    kind = model_kind(config) or "AutoencoderKLWan"
    if kind != "AutoencoderKLWan":
        raise UserError(f"{folder} holds a {kind} model. Give Wan's VAE (AutoencoderKLWan), or a VideoVAE.")
    channels = config.get("z_dim", 16)
    if any(len(config.get(key) or ()) != channels for key in ("latents_mean", "latents_std")):
        if channels != WAN22["z_dim"]:
            raise UserError(f"{folder}/config.json needs latents_mean and latents_std, with {channels} values each.")
        config["latents_mean"] = WAN22_MEAN
        config["latents_std"] = WAN22_STD
    return drop_unknown_config_keys({"class_path": "diffusers.AutoencoderKLWan", "init_args": config})["init_args"]


def read_vae(name: str | Path) -> dict[str, Any] | WanWeights:
    """One of our checkpoints or exports, or else Wan's VAE from a file, a diffusers folder or a Hub name."""
    path = locate(name, "vae")
    if path.is_dir():
        if is_litloom_checkpoint(path):
            return read_checkpoint(path)
        if (path / SIDECAR).is_file():
            check_export(path, read_model_config(path, SIDECAR))
        return WanWeights(folder_config(path), read_weights(path))
    if path.suffix == ".safetensors":
        content = read_weights(path)
    else:
        content = read_torch_file(path)
    if isinstance(content, dict) and KEY in content:
        return content
    weights = unwrap(content, path)
    if not is_wan_vae(weights):
        raise UserError(f"{path} is neither a VideoVAE checkpoint nor Wan's VAE. Give one of those.")
    return from_file(weights, path)


def read_if_ours(name: str | Path) -> dict[str, Any] | None:
    """Open a VAE that litloom trained, without reading its weights. Return None for any other, or one not on disk."""
    if is_hub_name(name):
        return None
    with suppress(UserError):
        checkpoint = read_checkpoint(locate(name, "vae"), checksum=False)
        if checkpoint.get(KEY, {}).get("pipeline") == "video_vae":
            return checkpoint
    return None
