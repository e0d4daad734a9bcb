"""A module's settings in a checkpoint, as plain data that a weights-only load accepts, and the checks on loading."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ..errors import UserError, warn
from ..lightning.internals import weight_averages
from ..networks import class_path, describe_network, drop_unknown_config_keys
from ..protocols import HasStoredFiles
from .checkpoint import check_header, check_tensors, read_checkpoint
from .checkpoint_format import FORMAT_VERSION, KEY, to_plain_data
from .migrations import migrate

if TYPE_CHECKING:
    from ..module import TrainingModule


def settings_of(module: "TrainingModule") -> dict[str, Any]:
    """Return the constructor's arguments, with a description of each network that the other arguments do not imply."""
    settings = {key: value for key, value in module.hparams.items() if not key.startswith("_")}
    for name in module.network_arguments:
        network = getattr(module, name)
        if network is None or isinstance(network, module.default_networks):
            settings[name] = None
        else:
            settings[name] = describe_network(network)
    return to_plain_data(settings)


def header_of(module: "TrainingModule") -> dict[str, Any]:
    """Return the module's class, pipeline and format version, and the Hugging Face files needed to rebuild it."""
    files: dict[str, str] = {}
    for part in module.modules():
        if isinstance(part, HasStoredFiles):
            files.update(part.stored_files)
    return {
        "format_version": FORMAT_VERSION,
        "pipeline": module.pipeline,
        "class_path": class_path(type(module)),
        "files": files,
    }


def read_if_local(path: object) -> dict[str, Any] | None:
    """The checkpoint that Lightning is about to load, if it is a file on this machine."""
    if not (isinstance(path, str | Path) and Path(path).exists()):
        return None
    if Path(path).is_dir():
        raise UserError(f"{path} is a folder, which Lightning cannot read. Use from_pretrained.")
    return read_checkpoint(path, checksum=False)


def check_loadable(module: "TrainingModule", checkpoint: dict[str, Any]) -> None:
    """Refuse a checkpoint whose weights would mean something else in this module, and warn of an inexact resume.

    The checkpoint is first migrated in place, because Lightning may have read it without `read_checkpoint`.
    """
    migrate(checkpoint)
    check_header(checkpoint, module.pipeline)
    resumes = module.stage == "fit" and not module.trainer.state.finished
    if resumes and "current_model_state" in checkpoint and not weight_averages(module.trainer):
        raise UserError(
            "The checkpoint was trained with WeightAveraging, and its weights are the average. Give that callback "
            "again to resume, or start a new run with init_from."
        )
    saved = checkpoint["hyper_parameters"]
    ours = module.settings()
    for name in (*module.network_arguments, *module.fixed_arguments):
        if name in saved and not isinstance(saved[name], nn.Module):
            _refuse_change(name, saved[name], ours[name])
    if "state_dict" in checkpoint and module.strict_loading:
        check_tensors(checkpoint["state_dict"], module.state_dict(), "The checkpoint")
    if resumes and module.trainer.is_global_zero:
        header = checkpoint[KEY]
        ranks = module.trainer.world_size
        if header["world_size"] != ranks:
            warn(f"Resuming on {ranks} rank(s) a run that had {header['world_size']}.")
        if header["pending_batches"]:
            warn(f"The checkpoint fell inside an accumulation; {header['pending_batches']} batch(es) are lost.")


def constructor_arguments(cls: type, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the saved arguments that `cls` accepts. Any others must belong to its base classes, and are dropped."""
    saved = {key: drop_unknown_config_keys(value) for key, value in checkpoint["hyper_parameters"].items()}
    header = checkpoint[KEY]
    own = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in own.values()):
        if header["class_path"] != class_path(cls):
            return saved
        return {key: value for key, value in saved.items() if key in own or key in header["keywords"]}
    known: set[str] = set()
    for base in cls.__mro__:
        known.update(inspect.signature(base.__init__).parameters)  # type: ignore[misc]
    foreign = [key for key in saved if key not in known]
    if foreign:
        raise UserError(
            f"The checkpoint is a {header['class_path']}, and {cls.__name__} does not take its {', '.join(foreign)}. "
            "Load it with that class, or upgrade litloom."
        )
    return {key: value for key, value in saved.items() if key in own}


def fix_epoch_progress(loop: dict[str, Any], inside: bool) -> None:
    """Keep Lightning from resuming with a spurious epoch of one batch, which would also split an accumulation.

    Lightning does this when the checkpoint was saved after the last epoch, or when an earlier resume at the end of an
    epoch left that epoch not counted as started.
    """
    for counts in loop["epoch_progress"].values():
        started = counts["processed"]
        if inside:
            started += 1
        counts["ready"] = started
        counts["started"] = started
    epochs = loop["epoch_progress"]["total"]
    batches = loop["epoch_loop.batch_progress"]
    if batches["is_last_batch"] and epochs["completed"] == epochs["ready"]:
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)


def is_same_setting(saved: Any, given: Any) -> bool:
    """Compare two values. A path may have been saved with its `~`, which the command line expands."""
    if isinstance(saved, str) and isinstance(given, str) and saved.startswith("~/"):
        return Path(saved).expanduser() == Path(given) or saved == given
    return saved == given


def _refuse_change(name: str, saved: Any, given: Any) -> None:
    """Raise `UserError` if a setting differs from the checkpoint's. Networks are compared argument by argument."""
    if isinstance(saved, dict) and isinstance(given, dict):
        for key in sorted(saved.keys() & given.keys()):
            if key != "init_args":
                _refuse_change(f"{name}.{key}", saved[key], given[key])
            elif saved[key] is not None and given[key] is not None:
                _refuse_change(name, saved[key], given[key])
    elif not is_same_setting(saved, given):
        raise UserError(
            f"model.{name} is {_shown(given)}, but the checkpoint was trained with {_shown(saved)}. "
            "Leave the setting out, or start a new run."
        )


def _shown(setting: Any) -> Any:
    """A message names a network by its class."""
    if isinstance(setting, dict):
        return setting["class_path"]
    return setting
