"""Encode a data set's frames, controls and task texts into a cache, which `fit --config world/...` trains on."""

from argparse import Namespace
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only

from ..callbacks.cache_writer import CacheWriter
from ..datamodules.encoding.cache import Cache, time_stride
from ..datamodules.encoding.cache_plan import plan_latents, plan_text
from ..datamodules.encoding.module import EpisodeDataModule
from ..datamodules.encoding.reconstruction import reconstruction_psnr
from ..lit_models import LatentEncoder, TextEncoder
from ..lit_models.core.errors import UserError, warn
from ..lit_models.core.io.pretrained import file_stamp, recorded_name
from ..lit_models.encoding import Codec
from ..lit_models.encoding.text_encoder import default_tokenizer
from .flag_values import episodes_flag, trainer_flags
from .flags import PRECISIONS

PSNR_DROP_WARNING_DB = 3.0
"""Warn if the VAE's PSNR is this far below its validation PSNR. 3 dB is twice the squared error."""
say = rank_zero_only(print)


def run(flags: Namespace) -> None:
    flags.episodes = episodes_flag(flags.episodes)
    data = EpisodeDataModule(
        flags.dataset_root,
        views=flags.views,
        episodes=flags.episodes,
        height=flags.height,
        width=flags.width,
        mode=flags.mode,
        batch_size=flags.batch,
        action_keys=flags.action_key,
        shard=flags.shard,
        num_shards=flags.num_shards,
        cut_to_shortest=flags.cut_to_shortest,
        decoder=flags.decoder,
        rooms=flags.rooms,
    )
    writer = CacheWriter(flags.out)
    try:
        quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        quiet |= trainer_flags(flags.device, flags.devices)
        trainer = Trainer(callbacks=[writer], **quiet)
        if trainer.num_devices > 1:  # The ranks synchronise only at the end, where one may wait for hours.
            trainer = Trainer(strategy=DDPStrategy(timeout=timedelta(7)), callbacks=[writer], **quiet)
    except UserError:
        raise
    except (ValueError, TypeError) as error:
        raise UserError(f"--devices {flags.devices}: {error}") from error
    # Only the first process checks for work here. The ranks that it launches must always join it in `predict`.
    first = trainer.world_size == 1 or not trainer.strategy.cluster_environment.creates_processes_externally  # type: ignore[attr-defined]
    try:
        encoder = (_latent_encoder if flags.what == "latents" else _text_encoder)(flags, data, writer.cache, first)
        if encoder is not None:
            trainer.predict(encoder, datamodule=data, return_predictions=False)
    finally:
        writer.cache.leave()
    if flags.what == "latents":
        unit = "episode"
        total = len(data.episodes)
    else:
        unit = "task"
        total = len(data.source.tasks())
    kept = max(0, total - len(writer.written))
    say(f"Encoded {len(writer.written)} {unit}(s) into {flags.out}, and kept {kept} that were current.")
    if writer.written and isinstance(encoder, LatentEncoder) and trainer.is_global_zero:
        _report_reconstruction(encoder.codec, writer.cache, writer.written, trainer.strategy.root_device)


def _report_reconstruction(codec: Codec, cache: Cache, episodes: list[int], device: torch.device) -> None:
    """Print the VAE's reconstruction PSNR on the cache, which bounds the quality that a world model can reach."""
    try:
        score, frames = reconstruction_psnr(codec, cache, episodes, device)
    except UserError as error:
        warn(f"The reconstruction is not scored. {error}")
        return
    own = codec.validation_psnr
    beside = "" if own is None else f", and {own:.1f} dB on its own validation data"
    print(f"The VAE reconstructs {frames} of these frames at {score:.1f} dB PSNR{beside}.")
    if own is not None and score < own - PSNR_DROP_WARNING_DB:
        warn(
            f"The VAE scores {own - score:.1f} dB less on these pictures than on its own, and that will bound the "
            "world model. Train it on them: --config video_vae/robot, or --data.as_cached true, with this "
            "--data.views, --data.height and --data.width."
        )


def _choose(saved: dict[str, Any], key: str, given: str | None) -> tuple[str, bool]:
    """Return the encoder's name (by default the cache's), and whether its files match those that the cache recorded."""
    record = saved.get(key, {})
    name = given or record.get("name")
    if not name:
        raise UserError(f"Name the encoder with --{key.replace('_', '-')}.")
    return name, recorded_name(name) == record.get("name") and file_stamp(name) in (None, record.get("stamp"))


def _latent_encoder(flags: Namespace, data: EpisodeDataModule, cache: Cache, plan: bool) -> LatentEncoder | None:
    """Return the encoder, or None if there is nothing to encode. The cache's own VAE is then not even loaded."""
    columns = data.settings().get("action_keys")
    actions = "" if columns is None else f" Actions: {', '.join(columns) or 'none'}."
    say(f"Episodes: {len(data.episodes)}. Views: {', '.join(data.views)}.{actions}")
    saved = cache.header().get("latents", {})
    precision = PRECISIONS[flags.precision]
    name, known = _choose(saved, "vae", flags.vae)
    is_verified = saved.get("vae", {}).get("fingerprint") is not None
    encoder = None if known and plan and is_verified else LatentEncoder(name, precision)  # type: ignore[arg-type]
    if plan:
        if encoder:
            settings = encoder.settings()
        else:
            settings = {"vae": saved["vae"], "precision": precision}
        data.time_stride = time_stride(data.settings() | settings)
        if not plan_latents(cache, data, settings, encoder and encoder.codec.encode_frames):
            return None
    return encoder or LatentEncoder(name, precision)  # type: ignore[arg-type]


def _text_encoder(flags: Namespace, data: EpisodeDataModule, cache: Cache, plan: bool) -> TextEncoder | None:
    if PRECISIONS[flags.precision] != "32":
        raise UserError("--precision is the VAE's. A text encoder runs in the type that its weights are stored in.")
    data.source.tasks()  # Report a bad task list before loading a large model.
    saved = cache.header().get("text", {})
    name, known = _choose(saved, "text_encoder", flags.text_encoder)
    tokenizer, same = _choose(saved, "tokenizer", flags.tokenizer or (None if known else str(default_tokenizer(name))))
    if plan and known and same and not plan_text(cache, data, saved | {"max_text_tokens": flags.max_text_tokens}):
        return None
    return TextEncoder(name, tokenizer, flags.max_text_tokens)
