"""Parsing a training command: finding its checkpoint, and merging the saved settings with the user's."""

import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from ...callbacks.run_folder import CONFIG_KEY
from ...lit_models.core.errors import UserError, warn
from ...lit_models.core.io.checkpoint import KEY, check_header, read_checkpoint
from ...lit_models.core.networks import drop_unknown_config_keys
from ..flag_values import trainer_flags
from ..flags import expand_home
from ..own_modules import find_in_working_folder
from .arguments import Argument, all_settings, effective_settings, without_configs
from .inheritance import check_inherited, inherited_settings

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
        if self.checkpoint is None:
            return
        saved = self.checkpoint.get(CONFIG_KEY, {})
        flags = without_configs(self.arguments)
        changes = []
        for section in ("model", "data"):
            current = _init_args(settings, section)
            for key, before in _init_args(saved, section).items():
                now = current.get(key, before)
                if now == before or isinstance(now, dict):
                    continue
                name = f"{section}.{key}"
                if effective_settings(self.arguments, name) and not effective_settings(flags, name):
                    changes.append(f"{name} from {before} to {now}")
        if changes:
            warn(f"--config changes the resumed run's {', '.join(changes)}. To keep them, resume without it.")

    def require_free_folder(self) -> None:
        if not self.is_in_run_folder and any(self.folder.glob("checkpoints/*.ckpt")):
            raise UserError(
                f"{self.folder} already holds checkpoints. Resume that run with --ckpt_path last, "
                "or choose another --trainer.default_root_dir."
            )


def _init_args(settings: dict[str, Any], section: str) -> dict[str, Any]:
    if not settings.get(section):
        return {}
    return settings[section].get("init_args") or {}


def parse_run(command: str, arguments: list[Argument], parse: Parse) -> Run:
    """Parse twice. The first pass only locates the checkpoint, which may supply the model's class for the second."""
    for setting in all_settings(arguments):  # Only what the user names is looked for, and never what a checkpoint does.
        find_in_working_folder(str(setting.value))
    path = _find_checkpoint(command, arguments, parse)

    # The parser would print the config before it refuses an unknown flag.
    printing = [argument for argument in arguments if argument.flag == "--print_config"]
    merged = [argument for argument in arguments if argument.flag != "--print_config"]
    checkpoint = None
    if path is not None:
        is_first_rank = getattr(rank_zero_only, "rank", 0) == 0
        checkpoint = read_checkpoint(path, checksum=is_first_rank)
        if KEY in checkpoint:
            check_header(checkpoint, checkpoint[KEY].get("pipeline"), path)
        inherited = inherited_settings(command, checkpoint, arguments)
        merged.insert(0, Argument.of_config(inherited, f"{path}: "))
        if "sized_by" in checkpoint.get(KEY, {}).get("origin", {}):
            # A pretrained model's sizes overrode the config's when the run began, so they must do so again.
            network = drop_unknown_config_keys(checkpoint["hyper_parameters"]["network"])
            merged.append(Argument("--model.network", json.dumps(network), []))
    config = parse(merged)
    if checkpoint is not None:
        check_inherited(config, arguments)

    trainer_settings = _unused_limit(config, arguments) | _device_settings(config, arguments)
    for key, value in trainer_settings.items():
        config[f"trainer.{key}"] = value
        merged.append(Argument(f"--trainer.{key}", str(value), []))
    if printing:
        parse([*merged, Argument("--device", "null", []), *printing])

    checkpoint_home = _run_folder_of(path)
    folder = _folder(config)
    if folder is None and path is not None and (command != "fit" or path.name == "last.ckpt"):
        folder = checkpoint_home
    if folder is None:
        folder = Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}")
    # On a disk that ignores letter case, two spellings name one folder.
    is_in_run_folder = checkpoint_home is not None and folder.exists() and checkpoint_home.samefile(folder)
    return Run(config, arguments, folder, path, checkpoint, is_in_run_folder)


def _run_folder_of(ckpt_path: Path | None) -> Path | None:
    """Return the folder of the run that saved this checkpoint, if it still lies there."""
    if ckpt_path is None:
        return None
    parent = ckpt_path.absolute().parent
    if parent.name != "checkpoints":
        return None
    return parent.parent


def _unused_limit(config: Any, arguments: list[Argument]) -> dict[str, Any]:
    """Giving only one of max_steps and max_epochs disables the other, which an earlier source may have set."""
    limits = effective_settings(arguments, *_LENGTHS)
    if len(limits) != 1:
        return {}
    (given,) = limits
    if not config[given] or config[given] < 0:
        return {}
    if given == "trainer.max_steps":
        return {"max_epochs": -1}
    return {"max_steps": -1}


def _device_settings(config: Any, arguments: list[Argument]) -> dict[str, Any]:
    """Return the trainer's settings for --device. It overrides a config's one device, and refuses other conflicts."""
    if not config.device:
        return {}
    flags = without_configs(arguments)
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


def _find_checkpoint(command: str, arguments: list[Argument], parse: Parse) -> Path | None:
    places = [setting for setting in all_settings(arguments) if setting.name in _PLACES]
    config = parse([Argument(setting.as_flag(), None, [setting]) for setting in places])
    folder = _folder(config)
    wanted = config.ckpt_path
    if not wanted:
        return None
    if wanted not in ("last", "best"):
        return Path(expand_home(wanted))
    if folder is None:
        raise UserError(f"--ckpt_path {wanted} needs the run's folder. Add --trainer.default_root_dir.")
    path = folder / "checkpoints" / f"{wanted}.ckpt"
    if command == "fit" and wanted == "last" and not path.exists():
        # A run that was killed between its first two saves has only best.ckpt.
        others = folder.glob("checkpoints/[!.]*.ckpt")
        return max(others, key=lambda other: other.stat().st_mtime, default=None)
    return path
