"""Splitting a training command line into its flags and configs, in order, with the settings that each one gives.

argparse splits the command line. LightningCLI's parser then receives each argument as an unambiguous `--flag=value`,
and determines every value. The settings here only record where each value came from, for precedence and error messages.
"""

import argparse
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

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
            found.append(_argument(_ALIASES.get(str(flag), str(flag)), value))

    parser = Parser(command, None, add_help=False)
    flags = {arg.partition("=")[0] for arg in args if arg.startswith("--") and len(arg) > 2}
    for flag in flags - {"--"} | {"-c", "-h"}:
        optional = flag in ("-h", "--help", "--print_config") or flag.endswith(".help")
        parser.add_argument(flag, action=Record, nargs="?" if optional else None, dest="unused")
    parser.parse_args(args)
    return found


def _argument(flag: str, value: str | None) -> Argument:
    key = flag.removeprefix("--")
    if value is None or key in ("help", "print_config") or key.endswith(".help"):
        return Argument(flag, None if key == "help" else value, [])
    names_a_config = key == "config" or (key in SECTIONS and value.endswith((".yaml", ".yml", ".json")))
    value = expand_home(value) if names_a_config else flag_text(key, value)
    if is_text(key, value):
        return Argument(flag, value, [Setting(key, value, "--")])
    if key == "config" or (names_a_config and Path(value).is_file()):
        path = config_path(value)
        prefix = "" if key == "config" else f"{key}."
        settings = []
        for name, (leaf, lines) in read_config(path).items():
            *sections, place = (f"{path}, line {line}: " for line in lines[:1] * bool(prefix) + lines)
            settings.append(Setting(prefix + name, leaf, place, sections))
        return Argument(flag, str(path), settings)
    given: Any = value
    with suppress(yaml.YAMLError, ValueError, RecursionError):  # LightningCLI's parser reports the error.
        if value.startswith("{") and "*" not in value:
            given = yaml.safe_load(value)
        else:
            given = value
    return Argument(flag, value, [Setting(name, leaf, "--") for name, leaf in flatten(given, key).items()])


def texts_of(arguments: Iterable[Argument]) -> set[str]:
    """Return the values that are paths or names."""
    settings = (setting for argument in arguments for setting in argument.settings)
    return {setting.value for setting in settings if is_text(setting.name, setting.value)}


def effective_settings(arguments: Iterable[Argument], *names: str) -> dict[str, Setting]:
    """Return the named settings that flags give, or if there are none, those of the last config that gives any."""
    by_flags: dict[str, Setting] = {}
    by_config: dict[str, Setting] = {}
    for argument in arguments:
        own = {setting.name: setting for setting in argument.settings if setting.name in names}
        if argument.flag == "--config":
            by_config = own or by_config
        else:
            by_flags |= own
    return by_flags or by_config
