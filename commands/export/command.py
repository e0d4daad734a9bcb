"""Write a checkpoint's weights as safetensors with a JSON config, for `from_pretrained` and any --ckpt flag."""

import pkgutil
from argparse import Namespace

from ...lit_models import PPO, InterventionPolicy, MemoryLM, RiskDetector, VideoVAE, WorldModel
from ...lit_models.core.errors import IMPORT_HINT, UserError
from ...lit_models.core.io.checkpoint import KEY, check_header, read_checkpoint
from ...lit_models.core.module import TrainingModule
from ..flag_values import device_flag
from .world import export_world

PIPELINES = {
    module.pipeline: module for module in (InterventionPolicy, PPO, RiskDetector, MemoryLM, VideoVAE, WorldModel)
}


def _own_class(path: str, name: str) -> type[TrainingModule]:
    """Import a user-defined `TrainingModule` subclass, whose `export` method writes the files."""
    try:
        cls = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{name} is a {path}, which cannot be imported. {IMPORT_HINT}") from error
    if not (isinstance(cls, type) and issubclass(cls, TrainingModule)):
        raise UserError(f"{name} is a {path}, which is not a TrainingModule.")
    return cls


def run(flags: Namespace) -> None:
    if flags.out.is_file() or any(flags.out.glob("[!.]*")):
        raise UserError(f"{flags.out} is not empty. Give a new folder.")
    checkpoint = read_checkpoint(flags.ckpt)
    header = checkpoint.get(KEY, {})
    check_header(checkpoint, header.get("pipeline", WorldModel.pipeline), flags.ckpt)
    module = PIPELINES.get(header["pipeline"]) or _own_class(header["class_path"], flags.ckpt)
    if module is WorldModel:
        contents = export_world(checkpoint, flags.out, flags.cache, flags.vae, flags.footage, device_flag(flags.device))
        print(f"Wrote {flags.out}, which holds {contents}")
    elif flags.cache or flags.vae or flags.footage:
        raise UserError(
            f"--cache, --vae and --footage are for a world model, and {flags.ckpt} is a {module.pipeline} checkpoint."
        )
    else:
        device_flag(flags.device)
        module.export(checkpoint, flags.out)
        print(f"Wrote {flags.out}")
