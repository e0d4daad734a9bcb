"""Write a checkpoint's weights as safetensors with a JSON config, for `from_pretrained` and any --ckpt flag."""

from pathlib import Path

from ..lit_models import PPO, InterventionPolicy, MemoryLM, RiskDetector, VideoVAE, WorldModel
from ..lit_models.core.checkpoint import KEY, check_header, read_checkpoint
from ..lit_models.core.errors import UserError
from .reporting import Parser
from .world_export import export_world

PIPELINES = {
    module.pipeline: module for module in (InterventionPolicy, PPO, RiskDetector, MemoryLM, VideoVAE, WorldModel)
}


def parser() -> Parser:
    flags = Parser("export", __doc__)
    flags.add_argument(
        "--ckpt", "--ckpt_path", required=True, help="the checkpoint; averaged weights are taken, and LoRA is merged"
    )
    flags.add_argument("--out", required=True, type=Path, help="a new or empty folder")
    add = flags.add_argument_group("what has moved since a world model's training").add_argument
    add("--cache", help="the cache, for the starting pictures and the tasks' embeddings")
    add("--vae", help="the cache's VAE")
    return flags


def run(command: str, args: list[str]) -> None:
    flags = parser().parse_args(args)
    if flags.out.is_file() or any(flags.out.glob("[!.]*")):
        raise UserError(f"{flags.out} is not empty. Give a new folder.")
    checkpoint = read_checkpoint(flags.ckpt)
    module = PIPELINES.get(checkpoint.get(KEY, {}).get("pipeline"), WorldModel)
    check_header(checkpoint, module.pipeline, flags.ckpt)
    if module is WorldModel:
        export_world(checkpoint, flags.out, flags.cache, flags.vae)
    elif flags.cache or flags.vae:
        raise UserError(f"--cache and --vae are for a world model, and {flags.ckpt} is a {module.pipeline} checkpoint.")
    else:
        module.export(checkpoint, flags.out)
    print(f"Wrote {flags.out}")
