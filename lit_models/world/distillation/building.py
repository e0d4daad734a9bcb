"""Giving a `WorldDistiller` its teacher's settings, layers and weights."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ...core.errors import UserError
from ...core.io.checkpoint import KEY, check_header, check_tensors, read_weights_of
from ...core.networks import build_network
from ..batch import InputSpec
from ..data.origin import DataMetadata
from ..data.summary import DataSummary, HasSummary
from ..networks.interface import builds_on_meta
from ..networks.kv_cached import as_world_network
from ..weights.bundle import bundled_vae, export_folder, read_tasks, stored_origin
from ..weights.lora import base_name, final_weights
from ..weights.student import DISTILLATION_KEY
from .teacher import (
    BUILT_IN,
    INHERITED,
    OVERRIDABLE,
    read_teacher,
    require_flow_matching,
    toy_teacher,
    warn_of_what_is_not_kept,
)

if TYPE_CHECKING:
    from .module import WorldDistiller


def read_teacher_settings(model: "WorldDistiller") -> None:
    """Take the teacher's settings ahead of its weights, since a data module asks the model what clips it needs."""
    name = model.options.teacher
    if not model.teacher_settings and name not in (None, BUILT_IN):
        take_settings(model, read_teacher(name, checksum=False)["hyper_parameters"], on_meta_device=True)


def start_from_teacher(model: "WorldDistiller", init_from: str | Path | None) -> None:
    """Build all networks, and queue their weights to be loaded after sharding."""
    checkpoint = _teachers_checkpoint(model)
    settings = checkpoint["hyper_parameters"]
    take_settings(model, settings, on_meta_device=True)
    if model.global_rank == 0:
        warn_of_what_is_not_kept(model.options.teacher, checkpoint)
    origin = replace(stored_origin(checkpoint), sized_by=None)
    inputs = InputSpec.from_dict(checkpoint[KEY]["inputs"])
    model.adapt(DataSummary(inputs, {}, DataMetadata(datasets=origin.datasets)))
    model.origin = origin
    model.encoders.bundled_vae = bundled_vae(checkpoint)
    model.encoders.tasks = read_tasks(export_folder(checkpoint))

    teacher = final_weights(checkpoint["state_dict"], settings)
    own = model.state_dict()
    expected = {base_name(key): own[key] for key in own if key.startswith(("network.", "normalizer."))}
    check_tensors(teacher, {key: expected[key] for key in expected if ".lora_" not in key}, model.options.teacher)
    model.queued_weights = model.networks.starting_weights(teacher)
    if init_from is not None:
        earlier = _earlier_weights(model, init_from)
        _require_same_teacher(model, earlier, init_from)
        model.queued_weights |= model.networks.continued_weights(earlier)


def take_settings(model: "WorldDistiller", teacher: Mapping[str, Any], on_meta_device: bool) -> None:
    """Make the student a model like the teacher with these settings. It has no weights yet."""
    description = teacher["network"]
    is_meta = on_meta_device and builds_on_meta(description)
    with torch.device("meta") if is_meta else nullcontext():
        network = build_network(description, "network")
    require_flow_matching(model.options.teacher, as_world_network(network), teacher)
    model.teacher_settings = dict(teacher)
    model.hparams.update({key: teacher[key] for key in INHERITED if key in teacher})
    for key in OVERRIDABLE:
        if model.hparams[key] is None:
            model.hparams[key] = teacher.get(key)
    model.take_network(network)


def _teachers_checkpoint(model: "WorldDistiller") -> dict[str, Any]:
    name = model.options.teacher
    if name is None:
        raise UserError("A distiller needs a trained world model. Give its checkpoint or export as --model.teacher.")
    if name != BUILT_IN:
        return read_teacher(name, checksum=True)
    data = None
    if model.stage is not None:
        data = model.trainer.datamodule  # type: ignore[attr-defined]
    checkpoint = toy_teacher(data)
    return model.trainer.strategy.broadcast(checkpoint)


def _earlier_weights(model: "WorldDistiller", name: str | Path) -> dict[str, Any]:
    checkpoint = read_weights_of(name)
    check_header(checkpoint, model.pipeline, name)
    if DISTILLATION_KEY not in checkpoint[KEY]:
        raise UserError(f"init_from takes an earlier distiller's checkpoint, and {name} is none. See --model.teacher.")
    for key in ("lora_rank", "lora_alpha"):
        saved = checkpoint["hyper_parameters"][key]
        if saved != model.hparams[key]:
            raise UserError(f"{name} was trained with {key}: {saved}. Give the same.")
    earlier = checkpoint["state_dict"]
    check_tensors(_without_ema(earlier), _without_ema(model.state_dict()), name, "Give the teacher that it had.")
    return earlier


def _require_same_teacher(model: "WorldDistiller", earlier: Mapping[str, Any], name: str | Path) -> None:
    """Another teacher would not fit the adapters, and may have trained on what the earlier run held out."""
    owner = "network." if model.networks.shares_backbone else "teacher."
    for key, tensor in model.queued_weights.items():
        if key.startswith(owner) and not torch.equal(tensor.float(), earlier[key].float()):
            raise UserError(f"{name} had another teacher than {model.options.teacher}. Give the one that it had.")


def require_teachers_data(model: "WorldDistiller") -> None:
    data = model.trainer.datamodule  # type: ignore[attr-defined]
    if isinstance(data, HasSummary) and data.summary is not None:
        remedy = "Give the data that the teacher was trained on, as --data.path."
        model.origin.require_compatible(data.summary.origin, remedy)


def require_same_stages(model: "WorldDistiller", checkpoint: Mapping[str, Any]) -> None:
    saved = checkpoint["hyper_parameters"]["consistency_steps"]
    given = model.options.consistency_steps
    done = checkpoint.get("global_step", 0)
    if given != saved and min(given, saved) < done:
        raise UserError(
            f"consistency_steps {given} cannot take effect, since the run had {saved} and is at update {done}. Leave "
            "it out, or start a new run with init_from."
        )


def _without_ema(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tensor for key, tensor in state.items() if "ema" not in key.split(".")}
