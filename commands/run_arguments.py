"""What must be settled before LightningCLI parses: presets, the run's folder, and what a checkpoint supplies."""

import difflib
import json
import re
import uuid
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch.utilities import rank_zero_only

from ..callbacks.run_folder import CONFIG_KEY, WANDB_KEY
from ..configs import presets
from ..datamodules.text_files import read_text
from ..lit_models.core.checkpoint import KEY, check_header, read_checkpoint
from ..lit_models.core.errors import UserError
from ..lit_models.ppo.environments import from_checkpoint

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_VALUES = 100_000
_SCHEDULE_KEYS = (
    "max_steps",
    "max_epochs",
    "val_check_interval",
    "check_val_every_n_epoch",
    "log_every_n_steps",
    "limit_train_batches",
    "limit_val_batches",
    "precision",
)
"""The trainer's settings that a resumed run inherits. Hardware, loggers and callbacks are the command line's."""


@dataclass
class RunArguments:
    """A command line, ready for LightningCLI.

    Attributes:
        args: The arguments, with presets as paths and the checkpoint's settings in front, where any flag beats them.
        folder: The run's folder.
        ckpt_path: The checkpoint to load, with `last` and `best` resolved.
        checkpoint: Its content.
        wandb_id: The W&B run that this continues. A checkpoint that is taken to another folder starts a new one.
    """

    args: list[str]
    folder: Path
    ckpt_path: Path | None
    checkpoint: dict[str, Any] | None
    wandb_id: str | None


def config_path(name: str) -> Path:
    """A config file, or else the preset of that name."""
    known = presets()
    if Path(name).is_file():
        return Path(name)
    if (preset := name.removeprefix("configs/").removesuffix(".yaml")) in known:
        return known[preset]
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The presets are: {', '.join(known)}."
    raise UserError(f"--config {name} is neither a file nor a preset. {hint}")


class _CountingLoader(yaml.SafeLoader):
    """Stops at the limit, since parsing a megabyte of short values takes half a minute."""

    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.values += index is not None  # A key has no index.
        if self.values > MAX_CONFIG_VALUES:
            raise OverflowError
        return super().compose_node(parent, index)


def read_config(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_CONFIG_BYTES)
    try:
        _check_nodes(yaml.compose(text, _CountingLoader), path)
        config = yaml.safe_load(text)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise UserError(f"{place}: not valid YAML ({getattr(error, 'problem', error)}). Correct it.") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be a config.") from error
    except OverflowError as error:
        raise UserError(f"{path} has more than {MAX_CONFIG_VALUES:,} values, the limit for a config.") from error
    except UserError:
        raise
    except ValueError as error:  # YAML takes 2024-13-01 for a date, and then fails to make one.
        raise UserError(f"{path}: a date or a number is not valid ({error}). Correct it, or quote it.") from error
    if not isinstance(config, dict):
        raise UserError(f"{path} is not a config: it must map keys such as model, data and trainer to their settings.")
    return config


def _check_nodes(root: yaml.Node | None, path: Path) -> None:
    """Refuse a key given twice, of which YAML would silently drop one, and aliases that expand without end."""
    nodes = [root]
    for node in nodes:
        if len(nodes) > MAX_CONFIG_VALUES:
            raise UserError(f"{path} expands to more than {MAX_CONFIG_VALUES:,} values, the limit for a config.")
        if isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        raise UserError(
                            f"{path}, line {key.start_mark.line + 1}: {key.value} is given twice. Merge the two."
                        )
                    seen.add(key.value)
                nodes.append(value)


def prepare(command: str, args: list[str]) -> RunArguments:
    args, given = _resolve_configs(args)
    root, wanted = given.get("root"), given.get("ckpt_path")
    if root is not None and "://" in root:
        raise UserError(f"--trainer.default_root_dir {root}: the run's folder must be on a local or mounted disk.")
    folder = None if root is None else Path(root).expanduser()
    if folder is not None and folder.is_file():
        raise UserError(f"--trainer.default_root_dir {folder} is a file. Give a folder.")
    path = _find_checkpoint(command, wanted, folder)
    checkpoint = None if path is None else read_checkpoint(path, checksum=getattr(rank_zero_only, "rank", 0) == 0)

    home = path.absolute().parent.parent if path is not None and path.absolute().parent.name == "checkpoints" else None
    if folder is None and path is not None and (command != "fit" or path.name == "last.ckpt"):
        folder = home
    folder = folder or Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}")
    at_home = home is not None and home.resolve() == folder.resolve()
    if command == "fit" and not at_home and any(folder.glob("checkpoints/*.ckpt")) and not given["prints"]:
        raise UserError(
            f"{folder} already holds checkpoints. Resume that run with --ckpt_path last, "
            "or choose another --trainer.default_root_dir."
        )
    if checkpoint is not None:
        if KEY in checkpoint:
            check_header(checkpoint, checkpoint[KEY].get("pipeline"), path)
        args = ["--config", json.dumps(_inherited(command, checkpoint, given), ensure_ascii=False), *args]
        if "sized_by" in checkpoint.get(KEY, {}).get("origin", {}):
            # A pretrained model's sizes beat the config's when the run began, so they do again.
            args += ["--model.network", json.dumps(checkpoint["hyper_parameters"]["network"])]
    if given.get("max_steps", "").isdecimal() and "max_epochs" not in given:
        args += ["--trainer.max_epochs", "-1"]  # The flag overrides a config's length, however that is counted.
    return RunArguments(args, folder, path, checkpoint, checkpoint.get(WANDB_KEY) if checkpoint and at_home else None)


def _resolve_configs(args: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Replace presets by their paths, and find the last value given for the folder and for the checkpoint."""
    flat = [part for arg in args for part in (arg.split("=", 1) if arg.startswith(("--config=", "-c=")) else [arg])]
    flat = [re.sub(r"^--ckpt(?=$|=)", "--ckpt_path", arg) for arg in flat]  # As the other commands spell it.
    given: dict[str, Any] = {
        "prints": any(arg.startswith("--print_config") or arg.endswith(("help", "-h")) for arg in args)
    }
    for position, arg in enumerate(flat):
        flag, equals, value = arg.partition("=")
        if not equals:
            value = flat[position + 1] if position + 1 < len(flat) else ""
        if flag in ("-c", "--config") and value:
            flat[position + 1] = str(path := config_path(value))
            config = read_config(path)
            for part in ("model", "data"):
                if isinstance(config.get(part), dict) and flat[-1] == f"--{part}.help":
                    given["help"] = config[part].get("class_path") or given.get("help")
            trainer = config["trainer"] if isinstance(config.get("trainer"), dict) else {}
            root = config.get("trainer.default_root_dir") or trainer.get("default_root_dir")
            given |= {
                key: str(found) for key, found in (("root", root), ("ckpt_path", config.get("ckpt_path"))) if found
            }
        elif flag in ("--data.path", "--data.init_args.path"):
            given["path"] = str(Path(value).expanduser().absolute())
        elif flag in ("--data.val_path", "--trainer.max_steps", "--trainer.max_epochs"):
            given[flag.rpartition(".")[2]] = value
        elif flag in ("--ckpt_path", "--trainer.default_root_dir"):
            given["ckpt_path" if flag == "--ckpt_path" else "root"] = None if value in ("null", "") else value
    return [*flat, str(given["help"])] if given.get("help") else flat, given


def _find_checkpoint(command: str, wanted: str | None, folder: Path | None) -> Path | None:
    if wanted not in ("last", "best"):
        return None if wanted is None else Path(wanted).expanduser()
    if folder is None:
        raise UserError(f"--ckpt_path {wanted} needs the run's folder. Add --trainer.default_root_dir.")
    path = folder / "checkpoints" / f"{wanted}.ckpt"
    if command == "fit" and wanted == "last" and not path.exists():
        # A run that was killed between its first two saves has only the best.
        return max(folder.glob("checkpoints/[!.]*.ckpt"), key=lambda other: other.stat().st_mtime, default=None)
    return path


def _inherited(command: str, checkpoint: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The settings that a checkpoint brings: its model, its data and its seed, and for `fit` its schedule."""
    saved = checkpoint.get(CONFIG_KEY, {})
    config = {key: saved[key] for key in ("seed_everything", "model", "data") if saved.get(key) is not None}
    if command == "fit" and saved:
        config["checkpoint"] = saved["checkpoint"]
        config["trainer"] = {key: saved["trainer"][key] for key in _SCHEDULE_KEYS}
    if header := checkpoint.get(KEY):
        config["seed_everything"] = header["seed"]
        config["model"] = {"class_path": header["class_path"], "init_args": checkpoint["hyper_parameters"]}
        if (header["data_class_path"] or "").startswith("litloom."):
            init_args = checkpoint["datamodule_hyper_parameters"]
            init_args = {key: value for key, value in init_args.items() if not key.startswith("_")}
            # The run's other files would be scored in place of the ones that are asked for.
            if command != "fit" and given.get("path") not in (None, init_args.get("path")):
                init_args |= {key: None for key in init_args if key.endswith("_path")}
            elif command != "fit" and "val_path" in given and "test_path" in init_args:
                init_args["test_path"] = None
            config["data"] = {"class_path": header["data_class_path"], "init_args": init_args}
    for part, key in (("model", "env"), ("data", "path")):
        settings = config.get(part, {}).get("init_args", {})
        if key in settings and (key == "env" or "env_kwargs" in settings or "Gym" in config[part]["class_path"]):
            config[part] = config[part] | {"init_args": settings | {key: from_checkpoint(settings[key])}}
    return config
