"""Wan's VAE as a `Codec`. It runs diffusers' network, and loads the encoder or the decoder only when it is used."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import UserError
from ..core.io.checkpoint import DIFFUSERS_WEIGHTS, check_tensors, fingerprint, write_json, write_safetensors
from ..core.io.hub_names import is_hub_name
from ..core.io.pretrained import rename
from ..video_vae import ORIGINAL_NAMES, from_patches, to_patches
from .codec import Codec
from .wan_fold import fold_encoder

PARTS = {"encoder": ("encoder", "quant_conv"), "decoder": ("post_quant_conv", "decoder")}
CPU_FRAMES = 4
"""How many frames a CPU encodes at once. Larger batches overflow the CPU's caches and take more memory."""


class WanCodec(Codec):
    """Wan's frozen VAE. Latents are the posterior mean, standardised by channel as Wan's transformers expect.

    Args:
        config: The config of the `AutoencoderKLWan`.
        weights: The memory-mapped weights, under diffusers' names.
        name: The path or Hub name of the weights.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Tensor], name: str) -> None:
        super().__init__()
        self.config = dict(config)
        self.weights = weights
        self.name = name
        skeleton = self._meta_network("encoder")
        self.patch = skeleton.config.patch_size or 1
        self.time_stride = 2 ** sum(skeleton.config.temperal_downsample)
        self.space_stride = self.patch * 2 ** (len(skeleton.config.dim_mult) - 1)
        self.register_buffer("mean", torch.tensor(config["latents_mean"], dtype=torch.float32).view(-1, 1, 1, 1))
        self.register_buffer("std", torch.tensor(config["latents_std"], dtype=torch.float32).view(-1, 1, 1, 1))
        self.loaded = nn.ModuleDict()

    def _tensors(self, part: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {key: tensor for key, tensor in weights.items() if key.partition(".")[0] in PARTS[part]}

    def _meta_network(self, part: str) -> Any:
        """Build the VAE with only its encoder or only its decoder, whose weights stay memory-mapped."""
        from diffusers import AutoencoderKLWan

        with torch.device("meta"):
            vae = AutoencoderKLWan.from_config(self.config)
        weights = self._tensors(part, self.weights)
        names_in_file = ORIGINAL_NAMES if Path(self.name).is_file() else {}
        alias = partial(rename, table=names_in_file, back=True)
        check_tensors(weights, self._tensors(part, vae.state_dict()), self.name, "Download it again.", alias)
        (unused,) = PARTS.keys() - {part}
        for name in PARTS[unused]:
            delattr(vae, name)
        vae.load_state_dict(weights, assign=True)
        return vae.requires_grad_(False).eval()

    def _network(self, use: str) -> Any:
        key = f"{use} {self.dtype}".replace(".", " ")
        if key not in self.loaded:
            if use == "fold":
                network = fold_encoder(nn.Module.float(self._meta_network("encoder")))
            else:
                network = self._meta_network(use)
            self.loaded[key] = nn.Module.to(network, self.mean.device, self.dtype)
        return self.loaded[key]

    def fingerprint(self) -> str:
        return fingerprint({**self._tensors("encoder", self.weights), "mean": self.mean, "std": self.std})

    def fingerprint_with_decoder(self) -> str:
        return fingerprint({**self.weights, "mean": self.mean, "std": self.std})

    def channels(self) -> int:
        return len(self.mean)

    def encode_frames(self, frames: Tensor) -> Tensor:
        patches = to_patches(frames[:, :, None].to(self.dtype), self.patch)[:, :, 0]
        patches = patches.contiguous(memory_format=torch.channels_last)
        network = self._network("fold")
        batch_size = CPU_FRAMES if frames.is_cpu else len(frames)
        mean = torch.cat([network(batch) for batch in patches.split(batch_size)])
        return (mean.float() - self.mean[:, 0]) / self.std[:, 0]

    def encode_piece(self, video: Tensor, state: dict[str, Any]) -> Tensor:
        if self.time_stride != 4:
            raise UserError(
                f"{self.name} shrinks time {self.time_stride}×, and Wan's clips need 4×. Use --mode frames."
            )
        vae = self._network("encoder")
        first_step_frames = 4 if state else 1
        memory = state.setdefault("memory", [None] * len(list(vae.modules())))
        patches = to_patches(video.to(self.dtype), self.patch)
        steps = patches.tensor_split(list(range(first_step_frames, video.shape[2], 4)), dim=2)
        encoded = [vae.encoder(step, memory, [0]) for step in steps]
        moments = vae.quant_conv(torch.cat(encoded, dim=2))
        return (moments[:, : len(self.mean)].float() - self.mean) / self.std

    def decode_piece(self, latents: Tensor, state: dict[str, Any]) -> Tensor:
        vae = self._network("decoder")
        first = not state
        frames = []
        memory = state.setdefault("memory", [None] * len(list(vae.modules())))
        for position, latent in enumerate(latents.split(1, dim=2)):
            latent = vae.post_quant_conv((latent * self.std + self.mean).to(self.dtype))
            patches = vae.decoder(latent, memory, [0], first_chunk=first and position == 0)
            frames.append(from_patches(patches, self.patch).float().clamp(-1, 1))
        return torch.cat(frames, dim=2)

    def export(self, folder: Path) -> bool:
        if is_hub_name(self.name):
            return False
        write_safetensors(folder / DIFFUSERS_WEIGHTS, self.weights)
        write_json(folder / "config.json", self.config | {"_class_name": "AutoencoderKLWan"})
        return True
