"""The networks, the clips and the training steps that the world model's benchmarks share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import yaml
from lightning.pytorch.cli import LightningArgumentParser
from measure import DEVICE, real_or_tiny

from litloom.configs import presets
from litloom.lit_models import WorldDistiller, WorldModel, WorldTransformer
from litloom.lit_models.core.precision import no_autocast
from litloom.lit_models.world.batch import InputSpec
from litloom.lit_models.world.data.summary import DataSummary
from litloom.lit_models.world.distillation.building import take_settings
from litloom.lit_models.world.geometry.cameras import Steps, parse_pose_string, poses_from_labels
from litloom.lit_models.world.objectives.passes import ClipPass

GRID = real_or_tiny((10, 20), (2, 4))
LAYERS = real_or_tiny(4, 1)


def clip(frames: int, batch: int = 1, grid: tuple[int, int] = GRID, text_dim: int = 0, device: Any = DEVICE) -> dict:
    """Wan2.2's latents at the cache's default size, 48×10×20 or 50 tokens a frame, with labels and cameras."""
    labels = parse_pose_string(f"w+right-{frames - 1}")
    sample = {
        "video": torch.randn(frames, 48, *grid),
        "action": torch.from_numpy(labels),
        "w2c": torch.from_numpy(poses_from_labels(labels, Steps())).float(),
        "intrinsic": torch.tensor([[0.6, 0, 0.5], [0, 0.6, 0.5], [0, 0, 1]]).expand(frames, 3, 3),
        "i2v_mask": torch.arange(frames) > 0,
    }
    if text_dim:
        sample["text"] = torch.randn(64, text_dim)
        sample["text_mask"] = torch.ones(64, dtype=torch.bool)
    return {key: torch.stack([value] * batch).to(device) for key, value in sample.items()}


def model() -> WorldModel:
    """Width 192 and four layers, with the published chunks of 4 and window of 8."""
    torch.manual_seed(0)
    world = WorldModel(WorldTransformer(num_layers=LAYERS, num_attention_heads=4, attention_head_dim=48, ffn_dim=768))
    world.adapt(DataSummary(InputSpec.of(clip(2))))
    for parameter in world.parameters():
        parameter.data.add_(0.02 * torch.randn_like(parameter))
    return world.to(DEVICE)


def full_preset(sizes: dict[str, int], **changes: Any) -> tuple[WorldModel, dict[str, Any]]:
    """`world/full` on random weights, with other `sizes` of its network, and its data's settings."""
    config = yaml.safe_load(presets()["world/full"].read_text())
    settings = config["model"]["init_args"]
    settings["network"]["init_args"] |= sizes
    parser = LightningArgumentParser()
    parser.add_class_arguments(WorldModel)
    arguments = dict(parser.instantiate(parser.parse_object(settings)))
    arguments.update(changes)
    world = WorldModel(**arguments)
    world._init_from = None  # Nothing is downloaded.
    return world, config["data"]["init_args"]


def full_distiller(sizes: dict[str, int], **changes: Any) -> tuple[WorldDistiller, dict[str, Any]]:
    """`distill/full` for a teacher of `world/full`, and its data's settings. The network is on the meta device."""
    config = yaml.safe_load(presets()["distill/full"].read_text())
    with torch.device("meta"):
        teacher, _ = full_preset(sizes)
    distiller = WorldDistiller(**config["model"]["init_args"] | changes)
    take_settings(distiller, teacher.settings(), on_meta_device=True)
    return distiller, config["data"]["init_args"]


def uncached(world: WorldModel, clean, noisy, timestep, controls, chunk: slice) -> torch.Tensor:
    """Our rewriting of the published loop: one pass over a noisy chunk and its whole window of clean frames."""
    size = world.chunking.size
    first = max(0, chunk.start - size * world.chunking.window)
    latents = torch.cat([clean[:, first : chunk.start], noisy], dim=1)
    timesteps = torch.nn.functional.pad(timestep, (chunk.start - first, 0))
    chunks = [size] * (latents.shape[1] // size)
    return world.network(latents, timesteps, controls.frames(slice(first, chunk.stop)), chunks=chunks)[:, -size:]


def steps(world: WorldModel, batch: dict, bf16: bool = False) -> dict[str, Callable[[], None]]:
    """The forward and backward passes of one batch, at the same noise, in each of the three ways."""

    def draw(*shapes: Any) -> list[torch.Tensor]:
        """Give every sample the same noise level."""
        draws = [torch.randn(shape, device=batch["video"].device) for shape in shapes]
        draws[0].zero_()
        return draws

    criterion = world.criterion.for_evaluation()
    noised = criterion.noised(batch, world.normalizer, draw)
    clean = noised.clean

    def backward(loss: torch.Tensor) -> None:
        with no_autocast(clean.device):
            loss.backward()

    def published() -> None:
        for chunk in world.chunking.cut(clean.shape[1]):
            x = clean[:, chunk]
            epsilon = noised.noise[:, chunk]
            sigma = noised.sigma[:, chunk]
            noisy = torch.lerp(x, epsilon, sigma[..., None, None, None])
            output = uncached(world, clean, noisy, 1000 * sigma, noised.context.controls, chunk)
            errors = (output - (epsilon - x)).square().mean(dim=(2, 3, 4))
            backward((errors * noised.generate[:, chunk]).sum())

    def ours(layerwise: bool) -> None:
        for errors in ClipPass(criterion, world.network, noised, layerwise).errors_in_parts():
            backward(errors.sum())

    def in_precision(step: Callable[[], object]) -> Callable[[], None]:
        def run() -> None:
            with torch.autocast(clean.device.type, torch.bfloat16, enabled=bf16):
                step()

        return run

    ways = {"layerwise": partial(ours, True), "chunked": partial(ours, False), "published": published}
    return {name: in_precision(step) for name, step in ways.items()}
