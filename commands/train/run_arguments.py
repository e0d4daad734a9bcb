"""Parsing a training command: finding its checkpoint, and merging the saved settings with the user's."""

import json
import pkgutil
import uuid
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from ... import lit_models
from ...callbacks.run_folder import CONFIG_KEY
from ...datamodules.base import BaseDataModule
from ...lit_models.core.errors import UserError, warn
from ...lit_models.core.io.checkpoint import KEY, check_header, read_checkpoint
from ...lit_models.core.io.export_paths import is_hidden
from ...lit_models.core.io.saving import constructor_arguments
from ...lit_models.core.module import TrainingModule
from ...lit_models.core.networks import drop_unknown_config_keys
from ...lit_models.world.weights.bundle import stored_origin
from ..flag_values import trainer_flags
from ..flags import expand_home
from ..own_modules import find_in_working_folder
from .arguments import Argument, effective_settings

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
_LENGTHS = ("trainer.max_steps", "trainer.max_epochs")
_PLACES = ("ckpt_path", "trainer.default_root_dir")

Parse = Callable[[list[Argument]], Any]


@dataclass
class Run:
    """A parsed command line.

    Attributes:
        config: All settings. The checkpoint's are applied first, so any config or flag overrides them.
        arguments: The flags and configs that the user gave.
        folder: The run's folder.
        ckpt_path: The checkpoint to load, with `last` and `best` resolved.
        checkpoint: The loaded checkpoint.
        is_in_run_folder: Whether the checkpoint is in this run folder's `checkpoints/`.
    """

    config: Any
    arguments: list[Argument]
    folder: Path
    ckpt_path: Path | None
    checkpoint: dict[str, Any] | None
    is_in_run_folder: bool

    def warn_of_changes_by_configs(self, settings: dict[str, Any]) -> None:
        """Warn if a --config changes a resumed run's settings. `settings` are this command's, as plain data."""
        saved = (self.checkpoint or {}).get(CONFIG_KEY, {})
        changes = []
        flags = [argument for argument in self.arguments if argument.flag != "--config"]
        for part in ("model", "data"):
            before, now = ((config.get(part) or {}).get("init_args") or {} for config in (saved, settings))
            for key in (key for key in before if key in now and before[key] != now[key]):
                name = f"{part}.{key}"
                plain = not isinstance(now[key], dict)
                if plain and effective_settings(self.arguments, name) and not effective_settings(flags, name):
                    changes.append(f"{name} from {before[key]} to {now[key]}")
        if changes:
            warn(f"--config changes the resumed run's {', '.join(changes)}. To keep them, resume without it.")

    def require_free_folder(self) -> None:
        if not self.is_in_run_folder and any(self.folder.glob("checkpoints/*.ckpt")):
            raise UserError(
                f"{self.folder} already holds checkpoints. Resume that run with --ckpt_path last, "
                "or choose another --trainer.default_root_dir."
            )


def parse_run(command: str, arguments: list[Argument], parse: Parse) -> Run:
    """Parse twice. The first pass only locates the checkpoint, which may supply the model's class for the second."""
    _find_own_modules(arguments)
    settings = (setting for argument in arguments for setting in argument.settings if setting.name in _PLACES)
    places = parse([Argument(setting.as_flag(), None, [setting]) for setting in settings])
    path = _find_checkpoint(command, places.ckpt_path or None, _folder(places))
    if path is None:
        checkpoint = None
    else:
        checkpoint = read_checkpoint(path, checksum=getattr(rank_zero_only, "rank", 0) == 0)

    before = []
    after = []
    if checkpoint is not None:
        if KEY in checkpoint:
            check_header(checkpoint, checkpoint[KEY].get("pipeline"), path)
        before = [Argument.of_config(_inherited(command, checkpoint, arguments), f"{path}: ")]
        if "sized_by" in checkpoint.get(KEY, {}).get("origin", {}):
            # A pretrained model's sizes overrode the config's when the run began, so they must do so again.
            network = drop_unknown_config_keys(checkpoint["hyper_parameters"]["network"])
            after = [Argument("--model.network", json.dumps(network), [])]
    # The parser would print the config before it refuses an unknown flag.
    printing = [argument for argument in arguments if argument.flag == "--print_config"]
    whole = [*before, *(argument for argument in arguments if argument not in printing), *after]
    config = parse(whole)

    if checkpoint is not None:
        _check_inherited(config, arguments)
    # Giving only one of max_steps and max_epochs disables the other, which an earlier source may have set.
    lengths = effective_settings(arguments, *_LENGTHS)
    if len(lengths) == 1:
        (given,) = lengths
        if (config[given] or -1) >= 0:
            unused = "trainer.max_epochs" if given == "trainer.max_steps" else "trainer.max_steps"
            config[unused] = -1
            whole.append(Argument(f"--{unused}", "-1", []))
    for key, value in _device_settings(config, arguments).items():
        config[f"trainer.{key}"] = value
        whole.append(Argument(f"--trainer.{key}", str(value), []))
    if printing:
        parse([*whole, Argument("--device", "null", []), *printing])
    folder = _folder(config)
    if path is not None and path.absolute().parent.name == "checkpoints":
        home = path.absolute().parent.parent
    else:
        home = None
    if folder is None and path is not None and (command != "fit" or path.name == "last.ckpt"):
        folder = home
    folder = folder or Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}")
    # On a disk that ignores letter case, two spellings name one folder.
    is_in_run_folder = home is not None and folder.exists() and home.samefile(folder)
    return Run(config, arguments, folder, path, checkpoint, is_in_run_folder)


def _device_settings(config: Any, arguments: list[Argument]) -> dict[str, Any]:
    """Return the trainer's settings for --device. It overrides a config's one device, and refuses other conflicts."""
    if not config.device:
        return {}
    flags = [argument for argument in arguments if argument.flag != "--config"]
    devices = config.trainer.devices
    if isinstance(devices, list) and len(devices) == 1 and not effective_settings(flags, "trainer.devices"):
        devices = 1
    given = effective_settings(arguments, "trainer.devices").get("trainer.devices")
    if given is None or given.place == "--":
        source = "--trainer.devices"
    else:
        source = f"{given.place}trainer.devices"
    settings = trainer_flags(config.device, devices, source)
    agreeing = ["auto", settings["accelerator"]]
    if settings["accelerator"] in ("cuda", "mps"):
        agreeing.append("gpu")
    if effective_settings(flags, "trainer.accelerator") and config.trainer.accelerator not in agreeing:
        raise UserError(
            f"--device {config.device} conflicts with --trainer.accelerator {config.trainer.accelerator}. "
            "Leave one of them out."
        )
    return settings


def _find_own_modules(arguments: list[Argument]) -> None:
    """Make `myenv:make` or `mine.Model` importable from the working folder, if the user (not a checkpoint) names it."""
    for setting in (setting for argument in arguments for setting in argument.settings):
        find_in_working_folder(str(setting.value))


def _folder(config: Any) -> Path | None:
    root = config.trainer.default_root_dir
    if not root:
        return None
    if "://" in str(root):
        raise UserError(f"--trainer.default_root_dir {root}: the run's folder must be on a local or mounted disk.")
    folder = Path(expand_home(str(root)))
    if folder.is_file():
        raise UserError(f"--trainer.default_root_dir {folder} is a file. Give a folder.")
    return folder


def _find_checkpoint(command: str, wanted: str | None, folder: Path | None) -> Path | None:
    if wanted not in ("last", "best"):
        if wanted is None:
            return None
        return Path(expand_home(wanted))
    if folder is None:
        raise UserError(f"--ckpt_path {wanted} needs the run's folder. Add --trainer.default_root_dir.")
    path = folder / "checkpoints" / f"{wanted}.ckpt"
    if command == "fit" and wanted == "last" and not path.exists():
        # A run that was killed between its first two saves has only best.ckpt.
        return max(folder.glob("checkpoints/[!.]*.ckpt"), key=lambda other: other.stat().st_mtime, default=None)
    return path


def _inherited(command: str, checkpoint: dict[str, Any], arguments: list[Argument]) -> dict[str, Any]:
    """Return the settings inherited from a checkpoint: model, data, seed and precision, and for `fit` the schedule."""
    saved = checkpoint.get(CONFIG_KEY, {})
    config = {key: saved[key] for key in ("seed_everything", "model", "data") if saved.get(key) is not None}
    if command == "fit" and saved:
        config["checkpoint"] = saved["checkpoint"]
        config["trainer"] = {key: saved["trainer"][key] for key in _SCHEDULE_KEYS}
    elif precision := _trained_precision(checkpoint):
        config["trainer"] = {"precision": precision}
    if header := checkpoint.get(KEY):
        try:
            init_args = constructor_arguments(pkgutil.resolve_name(header["class_path"]), checkpoint)
        except (ImportError, AttributeError):  # The parser names the class, unless a flag gives another.
            init_args = checkpoint["hyper_parameters"]
        config["seed_everything"] = header["seed"]
        config["model"] = {"class_path": header["class_path"], "init_args": init_args}
        if (header["data_class_path"] or "").startswith("litloom."):
            init_args = _data_arguments(command, checkpoint["datamodule_hyper_parameters"], arguments)
            init_args = _without_hidden_paths(init_args, checkpoint, arguments)
            config["data"] = {"class_path": header["data_class_path"], "init_args": init_args}
    return config


def _trained_precision(checkpoint: dict[str, Any]) -> str | None:
    """Return the precision that the checkpoint was trained in, or None for Lightning's default."""
    if CONFIG_KEY in checkpoint:
        return checkpoint[CONFIG_KEY]["trainer"]["precision"]
    precision = checkpoint.get(KEY, {}).get("precision")
    if precision == "32-true":
        return None
    return precision


def _check_inherited(config: Any, arguments: list[Argument]) -> None:
    """Let the model and data classes refuse unsafe arguments that come from the checkpoint and not from the user."""
    for part in ("model", "data"):
        section = config.get(part)
        if section is None:
            continue
        cls = pkgutil.resolve_name(section.class_path)  # It may also be a function that returns the object.
        if isinstance(cls, type) and issubclass(cls, TrainingModule | BaseDataModule):
            values = vars(section.get("init_args") or Namespace())
            cls.check_stored_arguments(_not_given(values, part, arguments))


def _not_given(values: dict[str, Any], prefix: str, arguments: list[Argument]) -> dict[str, Any]:
    """Return the values, at any depth, that no flag or config sets."""
    inherited = {}
    for key, value in values.items():
        name = f"{prefix}.{key}"
        if not effective_settings(arguments, name):
            if isinstance(value, dict):
                inherited[key] = _not_given(value, name, arguments)
            else:
                inherited[key] = value
    return inherited


def _data_arguments(command: str, saved: dict[str, Any], arguments: list[Argument]) -> dict[str, Any]:
    """Return the saved data arguments, without any paths that would be evaluated instead of the requested data."""
    init_args = {key: value for key, value in saved.items() if not key.startswith("_")}
    flags = [argument for argument in arguments if argument.flag != "--config"]
    given = {} if command == "fit" else effective_settings(flags, "data.path", "data.val_path")
    if "data.path" in given and str(Path(str(given["data.path"].value)).expanduser().absolute()) != saved.get("path"):
        return init_args | {key: None for key in init_args if key.endswith("_path")}
    return init_args | ({"test_path": None} if "data.val_path" in given and "test_path" in init_args else {})


def _without_hidden_paths(
    saved: dict[str, Any], checkpoint: dict[str, Any], arguments: list[Argument]
) -> dict[str, Any]:
    """An export does not record where its data is, so the user must say. No path would mean the built-in data."""
    hidden = [key for key, value in saved.items() if key.endswith("path") and _holds_hidden_path(value)]
    given = effective_settings(arguments, "data.path", "data.val_path", "data.test_path", "data.image_path")
    init_args = saved | dict.fromkeys(hidden)
    if not hidden or given or _names_another_model(checkpoint, arguments):
        return init_args
    if checkpoint[KEY]["pipeline"] == "world" and (cache := stored_origin(checkpoint).cache) and not is_hidden(cache):
        return init_args | {"path": cache}
    raise UserError(f"An export does not record where its data is. Give it with --data.{hidden[0]}.")


def _names_another_model(checkpoint: dict[str, Any], arguments: list[Argument]) -> bool:
    """Return whether a flag or a config chooses a class of another pipeline, which is the mistake to report."""
    setting = effective_settings(arguments, "model").get("model")
    if setting is None:
        named = None
    else:
        named = getattr(lit_models, str(setting.value).rpartition(".")[2], None)
    return getattr(named, "pipeline", None) not in (None, checkpoint[KEY]["pipeline"])


def _holds_hidden_path(value: Any) -> bool:
    values = value.values() if isinstance(value, dict) else [value]
    return any(map(is_hidden, values))
