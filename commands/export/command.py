"""Write a checkpoint's weights as safetensors with a JSON config, for `from_pretrained` and any --ckpt flag."""

import pkgutil
from pathlib import Path

import torch

from ...lit_models import KNNLM, PPO, InterventionPolicy, MemoryLM, RiskDetector, VideoVAE, WorldModel
from ...lit_models.core.errors import IMPORT_HINT, UserError
from ...lit_models.core.io.checkpoint import KEY, check_header, read_checkpoint
from ...lit_models.core.module import TrainingModule
from ..calling import command
from ..flag_values import device_flag, optional_text
from .world import export_world

PIPELINES: dict[str, type[TrainingModule]] = {
    module.pipeline: module for module in (InterventionPolicy, PPO, RiskDetector, KNNLM, MemoryLM, VideoVAE, WorldModel)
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
) -> Path:
    """Write a checkpoint's weights as safetensors with a JSON config, for `from_pretrained` and any --ckpt flag.

    A world model's export also holds its VAE and the embeddings of its tasks, so that it runs on its own.

    Args:
        ckpt: The checkpoint. Its EMA weights are used if it has any, and LoRA is merged.
        out: A new or empty folder.
        device: The device to compute on, such as cpu, cuda:1 or mps. Default: cuda if available, or else cpu.
        footage: Add the first frames, the actions and the videos of up to 8 of your episodes, for a world model to
            start from. Default: none, since an export is what people hand on.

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

    if module is WorldModel:
        contents = export_world(checkpoint, out, optional_text(cache), optional_text(vae), footage, device_flag(device))
        print(f"Wrote {out}, which holds {contents}")
        return out
    if cache or vae or footage:
        raise UserError(
            f"--cache, --vae and --footage are for a world model, and {ckpt} is a {module.pipeline} checkpoint."
        )
    device_flag(device)  # Nothing runs on it, but a device that does not exist is refused by every command.
    module.export(checkpoint, out)
    print(f"Wrote {out}")
    return out
