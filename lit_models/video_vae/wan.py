"""diffusers' `AutoencoderKLWan` (arXiv 2503.20314) as a network that `VideoVAE` can train.

diffusers runs it one latent frame at a time through a mutable cache, and clamps the pixels. Here training makes one
pass over the whole clip with the same result. That allows activation checkpointing and sharding, and saturated pixels
keep their gradient.
"""

from collections import UserList
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import UserError
from ..core.io.pretrained import rename
from ..core.lightning.internals import has_forward_hook
from ..core.networks import drop_unknown_config_keys
from ..core.training.blocks import BlockState
from .stream import Stream
from .wan_weights import WanWeights

NAMES = {
    "^encoder": "^encoder.body",
    "^quant_conv": "^encoder.quant_conv",
    "^decoder": "^decoder.body",
    "^post_quant_conv": "^decoder.post_quant_conv",
}
"""From diffusers' names to those of `WanAutoencoder`."""


def to_patches(video: Tensor, size: int) -> Tensor:
    """Patchify as Wan does. Channels are ordered by colour, column and row, which differs from `pixel_unshuffle`."""
    return video.unflatten(3, (-1, size)).unflatten(5, (-1, size)).permute(0, 1, 6, 4, 2, 3, 5).flatten(1, 3)


def from_patches(patches: Tensor, size: int) -> Tensor:
    return patches.unflatten(1, (-1, size, size)).permute(0, 1, 4, 5, 3, 6, 2).flatten(5, 6).flatten(3, 4)


def _skip_time_conv(layer: Any, x: Tensor) -> Tensor:
    """A single image skips `time_conv`, but FSDP2 needs a gradient for it on every rank, so add a zero term."""
    return x + 0 * (layer.time_conv.weight.sum() + layer.time_conv.bias.sum()).to(x.dtype)


def _halve_time(layer: Any, args: Any, kwargs: Mapping[str, Any], x: Tensor) -> Tensor:
    """A forward hook that downsamples time, which diffusers' layer silently skips when it has no cache."""
    if kwargs.get("feat_cache") is not None:
        return x
    if x.shape[2] == 1:
        return _skip_time_conv(layer, x)
    return torch.cat([x[:, :, :1], layer.time_conv(x)], dim=2)


def _double_time(layer: Any, args: tuple[Tensor], kwargs: dict[str, Any]) -> tuple[tuple[Tensor], dict[str, Any]]:
    (x,) = args
    if kwargs.get("feat_cache") is not None:
        return args, kwargs
    if x.shape[2] == 1:
        return (_skip_time_conv(layer, x),), kwargs
    later = layer.time_conv(x[:, :, 1:]).unflatten(1, (2, -1)).permute(0, 2, 3, 1, 4, 5).flatten(2, 3)
    return (torch.cat([x[:, :, :1].to(later.dtype), later], dim=2),), kwargs


class _Cache(UserList, BlockState):
    """A list that FSDP2 passes on by reference. It would copy a plain list."""


def _run(body: nn.Module, x: Tensor, stream: Stream, **first_piece: bool) -> Tensor:
    """Run the encoder or decoder on a piece of a clip. diffusers' cache needs the first frame in a call of its own."""
    if stream.whole:
        return body(x, **first_piece)
    cache = stream.state(body, lambda: _Cache([None] * len(list(body.modules()))))
    if not stream.begins(body):
        return body(x, cache, _Cache([0]))
    first = body(x[:, :, :1], cache, _Cache([0]), **first_piece)
    if x.shape[2] == 1:
        return first
    return torch.cat([first, body(x[:, :, 1:], cache, _Cache([0]))], dim=2)


class WanEncoder(nn.Module):
    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.body = vae.encoder
        self.quant_conv = vae.quant_conv
        self.patch = vae.config.patch_size or 1

    def forward(self, video: Tensor, stream: Stream) -> Tensor:
        return self.quant_conv(_run(self.body, to_patches(video, self.patch), stream))


class WanDecoder(nn.Module):
    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.post_quant_conv = vae.post_quant_conv
        self.body = vae.decoder
        self.patch = vae.config.patch_size or 1

    @property
    def last_layer(self) -> nn.Module:
        return self.body.conv_out

    def forward(self, latents: Tensor, stream: Stream) -> Tensor:
        patches = _run(self.body, self.post_quant_conv(latents), stream, first_chunk=True)
        return from_patches(patches, self.patch).clone()


class WanAutoencoder(nn.Module):
    """Adapts an `AutoencoderKLWan` to `VideoVAE`. The layers are shared, so the original is trained in place."""

    wrapped_class_path = "diffusers.AutoencoderKLWan"

    def __init__(self, vae: Any) -> None:
        super().__init__()
        description = {"class_path": self.wrapped_class_path, "init_args": dict(vae.config)}
        self.init_args = drop_unknown_config_keys(description)["init_args"]
        self.encoder = WanEncoder(vae)
        self.decoder = WanDecoder(vae)
        self.time_stride = 2 ** sum(vae.config.temperal_downsample)
        self.space_stride = self.encoder.patch * 2 ** (len(vae.config.dim_mult) - 1)
        if self.time_stride != 4:
            raise UserError(
                f"temperal_downsample is {vae.config.temperal_downsample}. diffusers runs Wan's VAE correctly only "
                "where two of them are true."
            )
        for layer in self.modules():
            mode = getattr(layer, "mode", None)
            if mode == "downsample3d" and not has_forward_hook(layer, _halve_time):
                layer.register_forward_hook(_halve_time, with_kwargs=True)
            elif mode == "upsample3d" and not has_forward_hook(layer, _double_time):
                layer.register_forward_pre_hook(_double_time, with_kwargs=True)

    def in_diffusers(self) -> WanWeights:
        weights = {rename(key, NAMES, back=True): tensor for key, tensor in self.state_dict().items()}
        return WanWeights(diffusers_config(self.init_args), weights)


def diffusers_config(init_args: Mapping[str, Any]) -> dict[str, Any]:
    """Build the config. diffusers defaults to Wan2.1's 16-channel statistics, so use 0 and 1 if those do not fit."""
    config = {"_class_name": "AutoencoderKLWan", **init_args}
    if len(config["latents_mean"]) != config["z_dim"]:
        config["latents_mean"] = [0.0] * config["z_dim"]
        config["latents_std"] = [1.0] * config["z_dim"]
    return config


def adapted(network: nn.Module) -> nn.Module:
    """Wrap an `AutoencoderKLWan` in `VideoVAE`'s interface. Any other network is returned unchanged."""
    is_wan = any(cls.__name__ == "AutoencoderKLWan" for cls in type(network).__mro__)
    if not is_wan:
        return network
    return WanAutoencoder(network)
