"""The teacher of a distillation: reading it, checking it, and the settings that its student takes over."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch

from ...core.errors import UserError, warn
from ...core.io.checkpoint import KEY, check_header, is_litloom_checkpoint, read_checkpoint, read_weights_of
from ...core.io.hub_downloads import local_export
from ...core.networks import class_path
from ...core.quoting import quote
from ...core.randomness import seeded
from ..data.summary import DataSummary
from ..module import WorldModel
from ..networks.interface import WorldNetwork
from ..networks.transformer.network import WorldTransformer
from ..weights.bundle import bundled_object_model, bundled_reward_model, bundled_state_model, export_folder
from ..weights.starting import read_if_ours
from ..weights.student import student_of

BUILT_IN = "builtin"
TOY_CLIPS = 8
TOY_UPDATES = 20

INHERITED = (
    "chunk_latent_num",
    "memory_window_size",
    "select_window_out_flag",
    "memory_selection",
    "recent_chunks",
    "overlap_radius",
    "max_memory_frames",
    "memory_noise",
    "lone_first_frame",
    "clean_timestep",
    "prediction",
    "caption_dropout",
    "max_text_tokens",
    "latent_mode",
    "features",
    "keep_detail",
    "layerwise",
    "patch_loss_share",
    "huber_delta",
    "cauchy_delta",
)
"""The teacher's settings that the student keeps. The last three make the critic learn as the teacher did."""
OVERRIDABLE = ("sampling_shift", "vae", "text_encoder", "tokenizer")
"""The student keeps these too, unless the distiller is given others."""


@runtime_checkable
class HasFirstClips(Protocol):
    """A data module that the toy teacher can be trained on."""

    summary: DataSummary

    def first_clips(self, count: int) -> dict[str, Any]: ...


def read_teacher(name: str | Path, checksum: bool) -> dict[str, Any]:
    path = local_export(name)
    if not is_litloom_checkpoint(path):
        raise UserError(f"The teacher {name} is no checkpoint or export. Give a world model's checkpoints/last.ckpt.")
    checkpoint = read_weights_of(path) if checksum else read_checkpoint(path, checksum=False)
    check_header(checkpoint, WorldModel.pipeline, name)
    return student_of(checkpoint)


def warn_of_what_is_not_kept(name: object, checkpoint: Mapping[str, Any]) -> None:
    """The student is a plain `WorldModel` with the teacher's network."""
    teacher_class = checkpoint[KEY]["class_path"]
    if teacher_class != class_path(WorldModel):
        warn(f"The teacher {name} is a {teacher_class}. Its network is distilled, and nothing else of that class.")
    export = export_folder(checkpoint)
    for kind, folder in (
        ("state", bundled_state_model(export)),
        ("object", bundled_object_model(export)),
        ("reward", bundled_reward_model(export)),
    ):
        if folder is not None:
            warn(f"To keep the teacher's {kind} model, export the student with --{kind}-model {quote(str(folder))}")


def require_flow_matching(name: object, network: WorldNetwork, settings: Mapping[str, Any]) -> None:
    if not network.samples or settings["sigma_distribution"] == "pure_noise":
        raise UserError(f"The teacher {name} predicts each chunk in one step already, so there is nothing to distil.")
    if settings.get("sampling_method") == "consistency":
        raise UserError(
            f"The teacher {name} is itself a distilled model. Give its own teacher, and to go on from this student, "
            "give the distiller's checkpoint as init_from."
        )


def toy_teacher(data: object) -> dict[str, Any]:
    """Train a small model for a moment on a few clips, and return its checkpoint. It serves only for a smoke test."""
    if not isinstance(data, HasFirstClips):
        raise UserError("The built-in teacher needs a LatentDataModule. With other data, give your own teacher.")
    batch: Any = data.first_clips(TOY_CLIPS)
    is_steered = data.summary.inputs.has_actions
    with seeded(0, torch.device("cpu")), torch.inference_mode(False), torch.enable_grad():
        model = WorldModel(
            WorldTransformer(num_attention_heads=2, ffn_dim=64, patch_size=4),
            chunk_latent_num=2,
            memory_window_size=2,
            layerwise=True,
            prediction="clean",
            action_dropout=0.2 if is_steered else 0,
            guidance=2 if is_steered else 1,
        )
        model.adapt(data.summary)
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
        for _ in range(TOY_UPDATES):
            optimizer.zero_grad()
            model.loss(batch).backward()
            optimizer.step()
    checkpoint = {"state_dict": model.state_dict()}
    model.on_save_checkpoint(checkpoint)
    return checkpoint


def read_if_trained(name: str | Path) -> dict[str, Any] | None:
    """Open a teacher or an earlier distiller for its split of the episodes. The toy teacher has none."""
    if name == BUILT_IN:
        return None
    return read_if_ours(local_export(name))
