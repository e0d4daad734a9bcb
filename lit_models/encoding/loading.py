"""Loading a VAE by the name that `--vae` takes and a cache records."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.errors import UserError
from ..core.io.episode_history import Record, recorded_split
from ..core.io.export_paths import is_hidden
from ..core.io.pretrained import recorded_name
from ..video_vae import VideoVAE, WanAutoencoder, WanWeights, read_if_ours, read_vae
from .codec import Codec, PoolingCodec, TrainedCodec
from .wan import WanCodec


def load_codec(name: str | Path) -> Codec:
    if name == PoolingCodec.name:
        return PoolingCodec()
    found = read_vae(name)
    if isinstance(found, WanWeights):
        codec = WanCodec(found.config, found.tensors, recorded_name(name))
        codec.episode_split = recorded_vae_split(name)
        return codec
    vae = VideoVAE.from_content(found, name).requires_grad_(False)
    # Use `WanCodec`, so that the latents and the fingerprint match those of the export.
    if isinstance(vae.autoencoder, WanAutoencoder):
        weights = vae.autoencoder.in_diffusers()
        codec = WanCodec(weights.config, weights.tensors, recorded_name(name))
        codec.validation_psnr = vae.validation_psnr
        codec.episode_split = vae.episode_history.record()
        return codec
    return TrainedCodec(vae, recorded_name(name)).eval()


def recorded_vae_split(name: str | Path) -> Record | None:
    """Return the record of the episodes that a VAE has seen, if litloom trained it and it is on the disk."""
    checkpoint = read_if_ours(name)
    if checkpoint is None:
        return None
    return recorded_split(checkpoint)


def load_recorded_codec(record: Mapping[str, Any], channels: int, moved_to: str | Path | None, flag: str) -> Codec:
    """Load the VAE that a cache or a checkpoint names, and refuse one that has changed since."""
    name = moved_to or record.get("name")
    if name is None:
        raise UserError(f"The cache does not record its VAE. Name it with {flag}.")
    if is_hidden(name):
        raise UserError(f"The export holds no VAE. Name the one that made its cache with {flag}.")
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
