"""Splitting a training command line into its flags and configs, in order, with the settings that each one gives.

argparse splits the command line. LightningCLI's parser then receives each argument as an unambiguous `--flag=value`,
and determines every value. The settings here only record where each value came from, for precedence and error messages.
"""

import argparse
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import yaml

from ...lit_models.core.errors import UserError
from ..flags import Parser, expand_home
from .config_files import config_path, flatten, read_config
from .text_values import flag_text, is_text

SECTIONS = ("trainer", "model", "data", "checkpoint")
_ALIASES = {"-c": "--config", "--ckpt": "--ckpt_path", "-h": "--help"}
_UNWRITTEN = ("init_args", "class_path")


class Setting(NamedTuple):
    """A value under its dotted `key`. `place` is the config file and line that gave it, or "--" for a flag.

    `section_places` are the locations of the enclosing sections in that file, outermost first.
    """

    key: str
    value: Any
    place: str
    section_places: Sequence[str] = ()

    @property
    def name(self) -> str:
        """The key as users write it, without `init_args` and `class_path`."""
        return ".".join(part for part in self.key.split(".") if part not in _UNWRITTEN)

    def place_of(self, depth: int) -> str:
        """Return the location of component number `depth` of `name`."""
        parts = zip(self.key.split("."), self.section_places, strict=False)
        places = [place for part, place in parts if part not in _UNWRITTEN]
        if depth < len(places):
            return places[depth]
        return self.place

    def as_flag(self) -> str:
        if isinstance(self.value, str):
            text = self.value
        else:
            text = json.dumps(self.value, default=str, ensure_ascii=False)
        return f"--{self.key.removesuffix('.class_path')}={text}"


class Argument(NamedTuple):
    flag: str
    value: str | None
    settings: list[Setting]

    @property
    def text(self) -> str:
        if self.value is None:
            return self.flag
        return f"{self.flag}={self.value}"

    @classmethod
    def of_config(cls, config: dict[str, Any], place: str) -> "Argument":
        settings = [Setting(key, value, place) for key, value in flatten(config).items()]
        return cls("--config", json.dumps(config, ensure_ascii=False), settings)


def split_arguments(command: str, args: Sequence[str]) -> list[Argument]:
    """Split `args` into `Argument`s, resolving preset names to paths and reading every config file."""
    found: list[Argument] = []

    class Record(argparse.Action):
        def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
            assert flag is not None
            found.append(read_argument(_ALIASES.get(flag, flag), value))

    parser = Parser(command, None, add_help=False)
    flags = {"-c", "-h"}
    for arg in args:
        flag, _, _ = arg.partition("=")
        if flag.startswith("--") and flag != "--":
            flags.add(flag)
    for flag in flags:
        if flag in ("-h", "--help", "--print_config") or flag.endswith(".help"):
            parser.add_argument(flag, action=Record, nargs="?", dest="unused")
        else:
            parser.add_argument(flag, action=Record, dest="unused")
    parser.parse_args(args)
    return found


def training_flags(keywords: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the flags, with their values as text, that mean the same as these keyword arguments of `fit`."""
    values: list[tuple[str, Any]] = []
    for name, value in keywords.items():
        if value is None:
            continue
        if isinstance(value, Mapping):
            settings = dict(value)
            if "class_path" in settings:  # A class comes before its arguments.
                values.append((f"--{name}", settings.pop("class_path")))
            for key, setting in settings.items():
                values.append((f"--{name}.{key}", setting))
        elif name == "config" and isinstance(value, list):
            for config in value:
                values.append(("--config", config))
        else:
            values.append((f"--{name}", value))
    return [(flag, _as_text(flag, value)) for flag, value in values]


def _as_text(flag: str, value: Any) -> str:
    def as_plain_data(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return expand_home(os.fspath(item))
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, Sequence) and not isinstance(item, bytes):
            return list(item)
        raise UserError(
            f"{flag} holds an object of type {type(item).__name__}, and takes only plain data. "
            'Describe an object as a config does: {"class_path": ..., "init_args": {...}}.'
        )

    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str | torch.device):
        return str(value)
    return json.dumps(value, default=as_plain_data, ensure_ascii=False)


def read_argument(flag: str, value: str | None) -> Argument:
    """Return a flag with the settings that it gives. If it names a config, that file is read."""
    key = flag.removeprefix("--")
    if key == "help":
        return Argument(flag, None, [])
    if value is None or key == "print_config" or key.endswith(".help"):
        return Argument(flag, value, [])

    if key == "config":
        path = config_path(expand_home(value))
        return Argument(flag, str(path), _config_settings(path))
    if key in SECTIONS and value.endswith((".yaml", ".yml", ".json")):
        value = expand_home(value)
        path = Path(value)
        if path.is_file():
            return Argument(flag, str(path), _config_settings(path, section=key))

    value = flag_text(key, value)
    given: Any = value
    if not is_text(key, value) and value.startswith("{") and "*" not in value:
        with suppress(yaml.YAMLError, ValueError, RecursionError):  # LightningCLI's parser reports the error.
            given = yaml.safe_load(value)
    settings = [Setting(name, leaf, "--") for name, leaf in flatten(given, key).items()]
    return Argument(flag, value, settings)


def _config_settings(path: Path, section: str | None = None) -> list[Setting]:
    """Return the settings of a config file. With `section`, the file holds only that section's."""
    settings = []
    for key, (value, lines) in read_config(path).items():
        if section is not None:
            key = f"{section}.{key}"
            lines = [lines[0], *lines]
        places = [f"{path}, line {line}: " for line in lines]
        settings.append(Setting(key, value, place=places[-1], section_places=places[:-1]))
    return settings


def all_settings(arguments: Iterable[Argument]) -> list[Setting]:
    settings = []
    for argument in arguments:
        settings += argument.settings
    return settings


def without_configs(arguments: Iterable[Argument]) -> list[Argument]:
    return [argument for argument in arguments if argument.flag != "--config"]


def texts_of(arguments: Iterable[Argument]) -> set[str]:
    """Return the values that are paths or names."""
    return {setting.value for setting in all_settings(arguments) if is_text(setting.name, setting.value)}


def effective_settings(arguments: Iterable[Argument], *names: str) -> dict[str, Setting]:
    """Return the named settings that flags give, or if there are none, those of the last config that gives any."""
    by_flags: dict[str, Setting] = {}
    by_config: dict[str, Setting] = {}
    for argument in arguments:
        own = {setting.name: setting for setting in argument.settings if setting.name in names}
        if argument.flag != "--config":
            by_flags.update(own)
        elif own:
            by_config = own
    if by_flags:
        return by_flags
    return by_config
