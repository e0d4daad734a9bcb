"""What a `WorldModel`'s checkpoint records about its data: the inputs, their origin, and the split of the episodes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...core.errors import UserError
from ...core.io.checkpoint import KEY
from .. import building
from ..batch import InputSpec
from ..data.origin import DataMetadata
from ..data.summary import DataSummary, HasSummary
from .bundle import bundled_vae, export_folder, read_tasks, stored_origin
from .student import DISTILLATION_KEY

if TYPE_CHECKING:
    from ..module import WorldModel


def begin_training(model: "WorldModel") -> None:
    """Bring the record up to date with the trainer's data, whose split a checkpoint may have changed."""
    data = model.trainer.datamodule  # type: ignore[attr-defined]
    model.episode_history.begin_training(data)
    if isinstance(data, HasSummary) and data.summary is not None:
        model.origin = model.origin.updated(data.summary.origin)
        building.follow_rest_action(model, data.summary.inputs)


def save(model: "WorldModel", checkpoint: dict[str, Any]) -> None:
    model.record_seen_inputs()
    header = checkpoint[KEY]
    header["inputs"] = model.normalizer.inputs.to_dict()
    header["origin"] = model.origin.to_dict()
    header["episode_split"] = model.episode_history.record()


def prepare_to_load(model: "WorldModel", checkpoint: Mapping[str, Any]) -> None:
    """Size a model that has met no data to the checkpoint's inputs, and refuse a checkpoint that cannot fit."""
    header = checkpoint.get(KEY, {})
    if DISTILLATION_KEY in header and not model.distills:
        raise UserError("This is a WorldDistiller's checkpoint. WorldModel.from_pretrained loads its student.")
    if model.normalizer is None and "inputs" in header:
        origin = DataMetadata(datasets=header["origin"].get("datasets"))
        model.adapt(DataSummary(InputSpec.from_dict(header["inputs"]), {}, origin))
    if "origin" in header:
        stored_origin(checkpoint).require_same_datasets(model.origin)
    if "inputs" in header:
        had_ema = bool(checkpoint[model.CHECKPOINT_HYPER_PARAMS_KEY].get("ema_decay"))
        if had_ema != bool(model.options.ema_decay):
            raise UserError("ema_decay cannot be turned on or off in a trained model. Start a new run with init_from.")


def load(model: "WorldModel", checkpoint: dict[str, Any]) -> None:
    """Take over the checkpoint's record, and the VAE and the tasks that an export brings."""
    trained = stored_origin(checkpoint)
    model.episode_history.load(checkpoint)
    model.origin.require_compatible(trained)
    model.origin = trained.updated(model.origin)
    model.encoders.bundled_vae = bundled_vae(checkpoint)
    model.encoders.tasks = read_tasks(export_folder(checkpoint))
