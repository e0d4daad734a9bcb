"""Loading a VAE by the name that `--vae` takes and a cache records."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.checkpoint import KEY, is_ours, read_torch_file
from ..core.errors import UserError
from ..core.pretrained import locate, read_weights, recorded_name, unwrap
from ..video_vae import VideoVAE
from . import wan_weights
from .codec import Codec, PoolingCodec, TrainedCodec
from .wan import WanCodec


def load_codec(name: str | Path) -> Codec:
    if name == PoolingCodec.name:
        return PoolingCodec()
    path = locate(name, "vae")
    if path.is_dir() and is_ours(path):
        return TrainedCodec(VideoVAE.from_pretrained(path), recorded_name(name)).requires_grad_(False)
    if path.is_dir():
        return WanCodec(wan_weights.folder_config(path), read_weights(path), recorded_name(name))
    content = read_weights(path) if path.suffix == ".safetensors" else read_torch_file(path)
    if isinstance(content, dict) and KEY in content:
        return TrainedCodec(VideoVAE._from_content(content, path), recorded_name(name)).requires_grad_(False).eval()
    weights = unwrap(content, path)
    if not wan_weights.is_wan_vae(weights):
        raise UserError(f"{path} is neither a VideoVAE checkpoint nor Wan's VAE. Give one of those.")
    return WanCodec(*wan_weights.from_file(weights, path), recorded_name(name))


def load_recorded_codec(record: Mapping[str, Any], channels: int, moved_to: str | Path | None, flag: str) -> Codec:
    """Load the VAE that a cache or a checkpoint names, and refuse one that has changed since."""
    name = moved_to or record.get("name")
    if name is None:
        raise UserError(f"The cache does not record its VAE. Name it with {flag}.")
    try:
        codec = load_codec(name)
    except UserError as error:
        if moved_to is not None:
            raise
        raise UserError(f"{error} It is the VAE that made the cache; if it has moved, pass {flag}.") from error
    if record.get("fingerprint") is None:
        if codec.channels() != channels:
            raise UserError(
                f"{name} makes latents of {codec.channels()} channels, not {channels}. Give the cache's with {flag}."
            )
    elif record["fingerprint"] != codec.fingerprint():
        raise UserError(
            f"{name} is not the VAE that made the cache: its encoder's fingerprint is {codec.fingerprint()}, not "
            f"{record['fingerprint']}. Pass the original with {flag}, or cache and train again with this one."
        )
    return codec
