"""One-sentence messages for parser errors. The bad setting is found by parsing again, not from the parser's message."""

import difflib
import inspect
import os
import pkgutil
import types
import typing
from argparse import ArgumentError
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from ...callbacks.checkpointer import Checkpointer
from ...lit_models.core.errors import IMPORT_HINT
from .arguments import Argument, Setting

_GROUPS = {"trainer": Trainer, "checkpoint": Checkpointer}
_PLAIN = {"seed_everything": bool | int, "ckpt_path": str | None, "verbose": bool, "device": str | None}
_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    os.PathLike: "a path",
    dict: "a mapping",
    type(None): "null",
}


def explain(parser: LightningArgumentParser, arguments: Sequence[Argument], error: ArgumentError) -> str:
    """Name the bad setting, where it was given and what to give instead, or else return the parser's own message."""
    arguments = [argument for argument in arguments if argument.settings]
    texts = [argument.text for argument in arguments]
    culprit = _first_refused(parser, [], texts)
    if culprit is None:
        return str(error)
    accepted = texts[:culprit]
    settings = _classes_first(arguments[culprit].settings)
    flags = [setting.as_flag() for setting in settings]
    place = _first_refused(parser, accepted, flags)
    if place is None:
        return str(error)
    setting = settings[place]
    config = parser.parse_args([*accepted, *flags[:place]])
    fault = _fault(setting, config)
    if fault is None:
        return f"{setting.place}{setting.name} is not valid. {error}"
    return fault


def _classes_first(settings: Sequence[Setting]) -> list[Setting]:
    """The parser must know a class before it is given that class's arguments."""
    classes = [setting for setting in settings if setting.key.endswith("class_path")]
    others = [setting for setting in settings if not setting.key.endswith("class_path")]
    return classes + others


def _first_refused(parser: LightningArgumentParser, before: list[str], flags: list[str]) -> int | None:
    """Return the index of the first flag that the parser refuses, by bisection, or None if it takes them all."""

    def refused(last: int) -> bool:
        try:
            parser.parse_args([*before, *flags[: last + 1]])
        except ArgumentError:
            return True
        return False

    first = bisect_left(range(len(flags)), True, key=refused)
    if first < len(flags):
        return first
    return None


def _fault(setting: Setting, config: Any) -> str | None:
    """Describe what is wrong with `setting`, following its key through the classes that the earlier `config` chose."""
    parts = setting.name.split(".")
    owner = None
    node = config
    choices: dict[str, Any] = _PLAIN | _GROUPS | {"model": object, "data": object}
    for depth, part in enumerate(parts):
        key = ".".join(parts[: depth + 1])
        name = part.rstrip("+")  # `callbacks+` appends to the list.
        if name not in choices:
            if namesakes := _settings_named(name, config):
                remedy = f"Did you mean {' or '.join(namesakes)}?"
            else:
                remedy = _remedy_for_unknown(parts[:depth], part, owner, list(choices))
            return f"{setting.place_of(depth)}{setting.name} is not a setting. {remedy}"
        wanted = choices[name]
        node = node.get(part)
        if depth == len(parts) - 1:
            break
        if depth == 0 and part in _GROUPS:
            owner = wanted
        elif hasattr(node, "class_path"):
            owner = pkgutil.resolve_name(node.class_path)
            node = node.get("init_args") or {}
        elif _is_class(wanted):
            return f"{setting.place_of(depth)}{key} names no class. Give its class_path, or a preset before this."
        else:
            return None
        choices = _parameters(owner)
    if not _is_class(wanted):
        return f"{setting.place}{key} is not valid. It is {setting.value!r:.80}, and must be {_in_words(wanted)}."
    is_like_class_path = isinstance(setting.value, str) and setting.value.replace(".", "").isidentifier()
    if is_like_class_path and not _exists(setting.value):
        hint = IMPORT_HINT if "." in setting.value else "Give its full import path."
        return f"{setting.place}{key} is not valid. There is no such class as {setting.value}. {hint}"
    return None


def _settings_named(name: str, config: Any) -> list[str]:
    """Return the full keys of the settings of this name, for a flag that lacks its group or has the wrong one."""
    classes: dict[str, type] = {}
    for group in ("model", "data"):
        if hasattr(config.get(group), "class_path"):
            classes[group] = pkgutil.resolve_name(config[group].class_path)
    return [f"{group}.{name}" for group, cls in (classes | _GROUPS).items() if name in _parameters(cls)]


def _remedy_for_unknown(parents: list[str], name: str, owner: type | None, choices: list[str]) -> str:
    close = difflib.get_close_matches(name, choices, n=1)
    if close:
        suggestion = ".".join([*parents, close[0]])
        return f"Did you mean {suggestion}?"
    if owner is None:
        return f"A config takes: {', '.join(choices)}."
    return f"{owner.__name__} takes: {', '.join(choices)}."


def _exists(class_path: str) -> bool:
    """Return whether the class can be imported. An error inside the user's module propagates with its traceback."""
    module, _, name = class_path.rpartition(".")
    if not module:
        return False
    try:
        return hasattr(__import__(module, fromlist=[name]), name)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return False


def _parameters(cls: type) -> dict[str, Any]:
    """Each argument's type, with those that `**kwargs` hands on to a base class."""
    found: dict[str, Any] = {}
    for base in cls.__mro__:
        if base is object or "__init__" not in vars(base):
            continue
        _, *parameters = inspect.signature(base.__init__).parameters.values()  # type: ignore[misc]
        own = {}
        for parameter in parameters:
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                own[parameter.name] = parameter.annotation
        found = own | found  # A subclass's annotation wins.
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            break
    return found


def _is_class(wanted: Any) -> bool:
    """Whether a config gives the value as a `class_path`."""
    if typing.get_origin(wanted) is typing.Literal:
        return False
    parts = typing.get_args(wanted)
    if parts:
        return any(map(_is_class, parts))
    return isinstance(wanted, type) and wanted not in _WORDS and wanted.__module__ not in ("typing", "datetime")


def _in_words(wanted: Any) -> str:
    origin = typing.get_origin(wanted)
    parts = typing.get_args(wanted)
    if origin is typing.Literal:
        return f"one of {', '.join(map(repr, parts))}"
    if origin in (typing.Union, types.UnionType):
        return ", or ".join(dict.fromkeys(map(_in_words, parts)))
    if origin in (list, tuple, Sequence):
        each = _in_words(parts[0])
        if origin is tuple and ... not in parts:
            return f"a list of {len(parts)} values, each {each}"
        return f"a list of values, each {each}"
    return _WORDS.get(origin or wanted, str(wanted))
