"""The settings that a training command inherits from its checkpoint."""

import pkgutil
from pathlib import Path
from typing import Any

from ... import lit_models
from ...callbacks.run_folder import CONFIG_KEY
from ...datamodules.base import BaseDataModule
from ...lit_models.core.errors import UserError
from ...lit_models.core.io.checkpoint import KEY
from ...lit_models.core.io.export_paths import is_hidden
from ...lit_models.core.io.saving import constructor_arguments
from ...lit_models.core.module import TrainingModule
from ...lit_models.world.weights.bundle import stored_origin
from .arguments import Argument, effective_settings, without_configs

_SCHEDULE_KEYS = (
    "max_steps",
    "max_epochs",
    "val_check_interval",
    "check_val_every_n_epoch",
    "log_every_n_steps",
    "limit_train_batches",
    "limit_val_batches",
    "overfit_batches",
    "precision",
)
"""The trainer settings that a resumed run inherits. Hardware, loggers and callbacks come from the command line."""


def inherited_settings(command: str, checkpoint: dict[str, Any], arguments: list[Argument]) -> dict[str, Any]:
    """Return the settings inherited from a checkpoint: model, data, seed and precision, and for `fit` the schedule."""
    saved = checkpoint.get(CONFIG_KEY, {})
    config = {key: saved[key] for key in ("seed_everything", "model", "data") if saved.get(key) is not None}
    if command == "fit" and saved:
        config["checkpoint"] = saved["checkpoint"]
        config["trainer"] = {key: saved["trainer"][key] for key in _SCHEDULE_KEYS}
    else:
        precision = _trained_precision(checkpoint)
        if precision:
            config["trainer"] = {"precision": precision}
    header = checkpoint.get(KEY)
    if not header:
        return config

    try:
        model_arguments = constructor_arguments(pkgutil.resolve_name(header["class_path"]), checkpoint)
    except (ImportError, AttributeError):  # The parser names the class, unless a flag gives another.
        model_arguments = checkpoint["hyper_parameters"]
    config["seed_everything"] = header["seed"]
    config["model"] = {"class_path": header["class_path"], "init_args": model_arguments}
    data_class_path = header["data_class_path"]
    if data_class_path and data_class_path.startswith("litloom."):
        data_arguments = _data_arguments(command, checkpoint["datamodule_hyper_parameters"], arguments)
        data_arguments = _without_hidden_paths(data_arguments, checkpoint, arguments)
        config["data"] = {"class_path": data_class_path, "init_args": data_arguments}
    return config


def _trained_precision(checkpoint: dict[str, Any]) -> str | None:
    """Return the precision that the checkpoint was trained in, or None for Lightning's default."""
    if CONFIG_KEY in checkpoint:
        return checkpoint[CONFIG_KEY]["trainer"]["precision"]
    if KEY not in checkpoint:
        return None
    precision = checkpoint[KEY]["precision"]
    if precision == "32-true":
        return None
    return precision


def check_inherited(config: Any, arguments: list[Argument]) -> None:
    """Let the model and data classes refuse unsafe arguments that come from the checkpoint and not from the user."""
    for part in ("model", "data"):
        section = config.get(part)
        if section is None:
            continue
        cls = pkgutil.resolve_name(section.class_path)  # It may also be a function that returns the object.
        if isinstance(cls, type) and issubclass(cls, TrainingModule | BaseDataModule):
            values = {}
            if section.get("init_args"):
                values = vars(section.init_args)
            cls.check_stored_arguments(_not_given(values, part, arguments))


def _not_given(values: dict[str, Any], prefix: str, arguments: list[Argument]) -> dict[str, Any]:
    """Return the values, at any depth, that no flag or config sets."""
    inherited = {}
    for key, value in values.items():
        name = f"{prefix}.{key}"
        if effective_settings(arguments, name):
            continue
        if isinstance(value, dict):
            inherited[key] = _not_given(value, name, arguments)
        else:
            inherited[key] = value
    return inherited


def _data_arguments(command: str, saved: dict[str, Any], arguments: list[Argument]) -> dict[str, Any]:
    """Return the saved data arguments, without any paths that would be evaluated instead of the requested data."""
    init_args = {key: value for key, value in saved.items() if not key.startswith("_")}
    if command == "fit":
        return init_args
    given = effective_settings(without_configs(arguments), "data.path", "data.val_path")
    if "data.path" in given:
        path = Path(str(given["data.path"].value)).expanduser().absolute()
        if str(path) != saved.get("path"):
            for key in init_args:
                if key.endswith("_path"):
                    init_args[key] = None
    if "data.val_path" in given and "test_path" in init_args:
        init_args["test_path"] = None
    return init_args


def _without_hidden_paths(
    saved: dict[str, Any], checkpoint: dict[str, Any], arguments: list[Argument]
) -> dict[str, Any]:
    """An export does not record where its data is, so the user must say. No path would mean the built-in data."""
    hidden = [key for key, value in saved.items() if key.endswith("path") and _holds_hidden_path(value)]
    given = effective_settings(arguments, "data.path", "data.val_path", "data.test_path", "data.image_path")
    init_args = saved | dict.fromkeys(hidden)
    if not hidden or given or _names_another_model(checkpoint, arguments):
        return init_args
    if checkpoint[KEY]["pipeline"] == "world":
        cache = stored_origin(checkpoint).cache
        if cache and not is_hidden(cache):
            init_args["path"] = cache
            return init_args
    raise UserError(f"An export does not record where its data is. Give it with --data.{hidden[0]}.")


def _names_another_model(checkpoint: dict[str, Any], arguments: list[Argument]) -> bool:
    """Return whether a flag or a config chooses a class of another pipeline, which is the mistake to report."""
    setting = effective_settings(arguments, "model").get("model")
    if setting is None:
        return False
    _, _, class_name = str(setting.value).rpartition(".")
    cls = getattr(lit_models, class_name, None)
    pipeline = getattr(cls, "pipeline", None)
    return pipeline not in (None, checkpoint[KEY]["pipeline"])


def _holds_hidden_path(value: Any) -> bool:
    if isinstance(value, dict):
        return any(is_hidden(path) for path in value.values())
    return is_hidden(value)
