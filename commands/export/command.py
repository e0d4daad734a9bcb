"""Write a checkpoint's weights as safetensors with a JSON config, for `from_pretrained` and any --ckpt flag."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ...callbacks.score_record import ScoreRecord
from ...lit_models import (
    KNNLM,
    PPO,
    InterventionPolicy,
    MemoryLM,
    ObjectModel,
    RewardModel,
    RiskDetector,
    StateModel,
    VideoVAE,
    WorldModel,
)
from ...lit_models.core.errors import IMPORT_HINT, UserError, warn
from ...lit_models.core.io.checkpoint import KEY, check_header, fingerprint, read_checkpoint
from ...lit_models.core.module import TrainingModule
from ...lit_models.core.quoting import command_line
from ..calling import command
from ..flag_values import device_flag, optional_text
from .card.writing import CARD_FILE, has_edited_card, write_card
from .footage import describe_footage
from .scores import find_scores, store_scores, unless_other_vae
from .world import describe_parts, export_world

PIPELINES: dict[str, type[TrainingModule]] = {
    module.pipeline: module
    for module in (
        InterventionPolicy,
        PPO,
        RiskDetector,
        KNNLM,
        MemoryLM,
        ObjectModel,
        RewardModel,
        StateModel,
        VideoVAE,
        WorldModel,
    )
}


def _own_class(path: str, name: str | Path) -> type[TrainingModule]:
    """Import a user-defined `TrainingModule` subclass, whose `export` method writes the files."""
    try:
        cls = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{name} is a {path}, which cannot be imported. {IMPORT_HINT}") from error
    if not (isinstance(cls, type) and issubclass(cls, TrainingModule)):
        raise UserError(f"{name} is a {path}, which is not a TrainingModule.")
    return cls


@command
def export(
    *,
    ckpt: str | Path,
    out: str | Path,
    cache: str | Path | None = None,
    vae: str | Path | None = None,
    device: str | torch.device | None = None,
    footage: bool = False,
    scores: str | Path | None = None,
    state_model: str | Path | None = None,
    object_model: str | Path | None = None,
    reward_model: str | Path | None = None,
) -> Path:
    """Write a checkpoint's weights as safetensors with a JSON config, for `from_pretrained` and any --ckpt flag.

    Its README.md is a model card, which has scores if `litloom test` measured them on these very weights. A world
    model's export also holds its VAE and the embeddings of its tasks, so that it runs on its own.

    Args:
        ckpt: The checkpoint. Its EMA weights are used if it has any, and LoRA is merged.
        out: A new or empty folder.
        device: The device to compute on, such as cpu, cuda:1 or mps. Default: cuda if available, or else cpu.
        footage: Add the first frames, the actions and the videos of up to 8 of your episodes, for a world model to
            start from, and the training frames from which it draws sharp pictures. Default: none, since an export is
            what people hand on.
        scores: The folder that `litloom test` wrote to, for the scores on the model card. Default: the checkpoint's
            own run, or the export that is exported again.
        state_model: A StateModel's checkpoint, with which a world model's export also predicts the robot's state.
            Default: none, or that of the export that is exported again.
        object_model: An ObjectModel's checkpoint, which then runs every episode that starts with a state. It needs a
            state model. Default: none, or with `footage` that of the export that is exported again.
        reward_model: A RewardModel's checkpoint, which judges what no object model does. Default: none, or that of
            the export that is exported again.

    Args: Files that have moved since a world model was trained
        cache: The cache to take start frames and task embeddings from.
        vae: The VAE that made the cache.

    Returns:
        The export's folder.
    """
    out = Path(out)
    if out.is_file() or any(out.glob("[!.]*")):
        raise UserError(f"{out} is not empty. Give a new folder.")
    checkpoint = read_checkpoint(ckpt)
    header = checkpoint.get(KEY, {})
    check_header(checkpoint, header.get("pipeline", WorldModel.pipeline), ckpt)
    module = PIPELINES.get(header["pipeline"])
    if module is None:
        module = _own_class(header["class_path"], ckpt)
    if module is not WorldModel and (cache or vae or footage or state_model or object_model or reward_model):
        raise UserError(
            "--cache, --vae, --footage, --state-model, --object-model and --reward-model are for a world model, and "
            f"{ckpt} is of the {module.pipeline} pipeline."
        )
    chosen_device = device_flag(device)  # Even where nothing runs on it, every command refuses one that does not exist.
    record = find_scores(checkpoint, Path(ckpt), scores)

    if module is WorldModel:
        codec = export_world(
            checkpoint,
            out,
            cache=optional_text(cache),
            vae=optional_text(vae),
            state_model=optional_text(state_model),
            object_model=optional_text(object_model),
            reward_model=optional_text(reward_model),
            footage=footage,
            device=chosen_device,
        )
        record = unless_other_vae(record, codec)
        print(f"Wrote {out}, with {describe_parts(out)}. {describe_footage(out)}")
        if not footage:
            print("--footage adds a few episodes to start from, and the frames for drawing sharp pictures.")
    else:
        module.export(checkpoint, out)
        print(f"Wrote {out}")
    if module in PIPELINES.values() or _holds_same_weights(out, checkpoint):
        _add_card(out, record, Path(ckpt))
    return out


def _holds_same_weights(folder: Path, checkpoint: Mapping[str, Any]) -> bool:
    """The `export` of a user's class may write anything, and a card can describe only a plain copy of the weights."""
    try:
        exported = read_checkpoint(folder, checksum=False)
    except UserError:
        return False
    return fingerprint(exported["state_dict"]) == fingerprint(checkpoint["state_dict"])


def _add_card(folder: Path, record: ScoreRecord | None, ckpt: Path) -> None:
    if record is not None:
        store_scores(record, folder)
    write_card(folder)
    if record is None:
        testing = command_line("litloom", "test", "--ckpt_path", ckpt)
        print(
            f"Its model card has no scores. For them, export again with --scores and the folder of this test: {testing}"
        )
    if has_edited_card(ckpt):
        warn(
            f"{ckpt / CARD_FILE} is not the card that litloom writes for it. {folder} has a new card, which describes "
            "its own files, so copy over any text of yours that you want to hand on."
        )
