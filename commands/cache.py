"""Encode a data set's frames, controls and task texts into a cache, which `fit --config world/...` trains on."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only

from ..callbacks.cache_writer import CacheWriter
from ..datamodules.encoding.cache import Cache, time_stride
from ..datamodules.encoding.cache_plan import plan_latents, plan_text
from ..datamodules.encoding.module import EpisodeDataModule
from ..datamodules.encoding.reconstruction import reconstruction_psnr
from ..datamodules.episode_lists import as_names
from ..datamodules.sources.hub import local_dataset
from ..lit_models import LatentEncoder, TextEncoder
from ..lit_models.core.errors import UserError, warn
from ..lit_models.core.io.pretrained import file_stamp, recorded_name
from ..lit_models.encoding import Codec
from ..lit_models.encoding.text_encoder import default_tokenizer
from .calling import command
from .flag_values import episodes_flag, optional_text, trainer_flags
from .flags import PRECISIONS, VAEPrecision, flag_of

PSNR_DROP_WARNING_DB = 3.0
"""Warn if the VAE's PSNR is this far below its validation PSNR. 3 dB is twice the squared error."""
say = rank_zero_only(print)


@command
def cache(
    *,
    what: Literal["latents", "text"],
    dataset_root: str | Path | None = None,
    out: str | Path,
    batch: int = 16,
    devices: str | int | Sequence[int] = "1",
    vae: str | Path | None = None,
    views: str | Sequence[str] | None = None,
    episodes: str | Sequence[int] | None = None,
    action_key: str | Sequence[str] | None = None,
    mode: Literal["frames", "clip"] = "frames",
    height: int = 160,
    width: int = 320,
    precision: VAEPrecision = "32",
    shard: int = 0,
    num_shards: int = 1,
    text_encoder: str | Path | None = None,
    tokenizer: str | Path | None = None,
    max_text_tokens: int | None = None,
    cut_to_shortest: bool = False,
    decoder: Literal["pyav", "decord"] = "pyav",
    rooms: bool = False,
    device: str | torch.device | None = None,
    layout: Literal["composite", "separate"] = "composite",
) -> Path:
    """Encode a data set's frames, controls and task texts into a cache, which `fit --config world/...` trains on.

    Args:
        what: Encode the frames (with their actions and poses), or the task texts.
        dataset_root: A LeRobot data set or its Hub name, a video, a folder of videos or of posed scenes, or a
            manifest. Default: the
            built-in room.
        out: The cache's folder. A second run adds only what is new or changed.
        batch: The number of frames or texts to encode at once.
        devices: The number of devices, a list such as 0,2, or auto.
        device: The device to compute on, such as cpu, cuda:1 or mps. Default: cuda if available, or else cpu.

    Args: For latents
        vae: A VideoVAE checkpoint, or Wan's VAE as a .pth file, a folder or a Hub name. Default: the cache's VAE.
        views: One camera, or up to four, comma-separated.
        layout: Tile several cameras into one frame, or encode each separately at the full height and width.
        episodes: The episodes to use, such as 0,3,10-19. Default: all.
        action_key: The action columns, comma-separated. Default: action or actions, or else all action.*.
        mode: Encode each frame independently, or each episode as a causal clip.
        height: The height that frames are resized to.
        width: The width that frames are resized to.
        precision: The precision that the VAE runs in.
        shard: This job's index, from 0 to `num_shards` minus 1.
        num_shards: How many jobs share the episodes.
        cut_to_shortest: Drop the last rows of an episode whose video ends early, instead of refusing it.
        decoder: The video decoding library.
        rooms: Without `dataset_root`, render each episode in a different built-in room.

    Args: For text
        text_encoder: umT5's .pth file, or a T5 model's folder or Hub name. Default: the cache's encoder.
        tokenizer: The tokenizer's folder or Hub name. Default: the text encoder's own.
        max_text_tokens: Pad or truncate texts to this length. Default: truncate nothing.

    Returns:
        The cache's folder.
    """
    if dataset_root is not None and what == "text":
        dataset_root = local_dataset(dataset_root, episodes=[])
    elif dataset_root is not None:
        dataset_root = local_dataset(dataset_root, as_names(views), episodes_flag(episodes))
    data = EpisodeDataModule(
        dataset_root,
        views=_names(views),
        episodes=episodes_flag(episodes),
        height=height,
        width=width,
        mode=mode,
        batch_size=batch,
        action_keys=_names(action_key),
        shard=shard,
        num_shards=num_shards,
        cut_to_shortest=cut_to_shortest,
        decoder=decoder,
        rooms=rooms,
        layout=layout,
    )
    writer = CacheWriter(out)
    trainer = _trainer(writer, device, devices)
    # Only the first process checks for work here. The ranks that it launches must always join it in `predict`.
    checks_for_work = _is_first_process(trainer)
    encoder: LatentEncoder | TextEncoder | None
    try:
        if what == "latents":
            encoder = _latent_encoder(data, writer.cache, optional_text(vae), precision, checks_for_work)
        elif PRECISIONS[precision] != "32":
            raise UserError("--precision is the VAE's. A text encoder runs in the type that its weights are stored in.")
        else:
            encoder = _text_encoder(
                data,
                writer.cache,
                optional_text(text_encoder),
                optional_text(tokenizer),
                max_text_tokens,
                checks_for_work,
            )
        if encoder is not None:
            trainer.predict(encoder, datamodule=data, return_predictions=False)
    finally:
        writer.cache.leave()

    if what == "latents":
        unit = "episode"
        total = len(data.episodes)
    else:
        unit = "task"
        total = len(data.source.tasks())
    kept = max(0, total - len(writer.written))
    say(f"Encoded {len(writer.written)} {unit}(s) into {out}, and kept {kept} that were current.")
    if writer.written and isinstance(encoder, LatentEncoder) and trainer.is_global_zero:
        _report_reconstruction(encoder.codec, writer.cache, writer.written, trainer.strategy.root_device)
    return Path(out)


def _names(names: str | Sequence[str] | None) -> str | list[str] | None:
    if names is None or isinstance(names, str):
        return names
    return list(names)


def _trainer(writer: CacheWriter, device: str | torch.device | None, devices: str | int | Sequence[int]) -> Trainer:
    settings: dict[str, Any] = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
    }
    try:
        settings.update(trainer_flags(device, devices))
        trainer = Trainer(callbacks=[writer], **settings)
        if trainer.num_devices > 1:  # The ranks synchronise only at the end, where one may wait for hours.
            trainer = Trainer(strategy=DDPStrategy(timeout=timedelta(days=7)), callbacks=[writer], **settings)
    except UserError:
        raise
    except (ValueError, TypeError) as error:
        raise UserError(f"--devices {devices}: {error}") from error
    return trainer


def _is_first_process(trainer: Trainer) -> bool:
    if trainer.world_size == 1:
        return True
    return not trainer.strategy.cluster_environment.creates_processes_externally  # type: ignore[attr-defined]


def _report_reconstruction(codec: Codec, cache: Cache, episodes: list[int], device: torch.device) -> None:
    """Print the VAE's reconstruction PSNR on the cache, which bounds the quality that a world model can reach."""
    try:
        score, frames = reconstruction_psnr(codec, cache, episodes, device)
    except UserError as error:
        warn(f"The reconstruction is not scored. {error}")
        return
    validation_score = codec.validation_psnr
    report = f"The VAE reconstructs {frames} of these frames at {score:.1f} dB PSNR"
    if validation_score is None:
        print(f"{report}.")
        return
    print(f"{report}, and {validation_score:.1f} dB on its own validation data.")
    drop = validation_score - score
    if drop > PSNR_DROP_WARNING_DB:
        warn(
            f"The VAE scores {drop:.1f} dB less on these pictures than on its own, and that will bound the "
            "world model. Train it on them: --config video_vae/robot, or --data.as_cached true, with this "
            "--data.views, --data.layout, --data.height and --data.width."
        )


def _choose(saved: dict[str, Any], key: str, given: str | None) -> tuple[str, bool]:
    """Return the encoder's name (by default the cache's), and whether its files match those that the cache recorded."""
    record = saved.get(key, {})
    name = given or record.get("name")
    if not name:
        raise UserError(f"Name the encoder with {flag_of(key)}.")
    is_unchanged = recorded_name(name) == record.get("name") and file_stamp(name) in (None, record.get("stamp"))
    return name, is_unchanged


def _describe(data: EpisodeDataModule) -> str:
    text = f"Episodes: {len(data.episodes)}. Views: {', '.join(data.views)}."
    columns = data.settings().get("action_keys")
    if columns is None:
        return text
    if not columns:
        return f"{text} Actions: none."
    return f"{text} Actions: {', '.join(columns)}."


def _latent_encoder(
    data: EpisodeDataModule, cache: Cache, vae: str | None, precision: VAEPrecision, checks_for_work: bool
) -> LatentEncoder | None:
    """Return the encoder, or None if there is nothing to encode. The cache's own VAE is then not even loaded."""
    say(_describe(data))
    saved = cache.header().get("latents", {})
    name, is_unchanged = _choose(saved, "vae", vae)
    canonical_precision = PRECISIONS[precision]
    assert canonical_precision != "16"
    if not checks_for_work:
        return LatentEncoder(name, canonical_precision)

    has_fingerprint = saved.get("vae", {}).get("fingerprint") is not None
    if is_unchanged and has_fingerprint:
        encoder = None
        encode_frames = None
        settings = {"vae": saved["vae"], "precision": canonical_precision}
    else:
        encoder = LatentEncoder(name, canonical_precision)
        encode_frames = encoder.codec.encode_frames
        settings = encoder.settings()
    data.time_stride = time_stride(data.settings() | settings)
    if not plan_latents(cache, data, settings, encode_frames):
        return None
    if encoder is None:
        encoder = LatentEncoder(name, canonical_precision)
    return encoder


def _text_encoder(
    data: EpisodeDataModule,
    cache: Cache,
    text_encoder: str | None,
    tokenizer: str | None,
    max_text_tokens: int | None,
    checks_for_work: bool,
) -> TextEncoder | None:
    """Return the encoder, or None if there is nothing to encode."""
    data.source.tasks()  # Report a bad task list before loading a large model.
    saved = cache.header().get("text", {})
    name, is_same_encoder = _choose(saved, "text_encoder", text_encoder)
    if not tokenizer and not is_same_encoder:
        tokenizer = str(default_tokenizer(name))
    tokenizer, is_same_tokenizer = _choose(saved, "tokenizer", tokenizer)
    if checks_for_work and is_same_encoder and is_same_tokenizer:
        settings = saved | {"max_text_tokens": max_text_tokens}
        if not plan_text(cache, data, settings):
            return None
    return TextEncoder(name, tokenizer, max_text_tokens)
