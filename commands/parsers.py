"""Deriving a command's flags and `--help` from the signature and the docstring of its function."""

import argparse
import ast
import re
from pathlib import Path
from typing import Any, get_args

from .flags import PRECISIONS, Parser, Precision, VAEPrecision, expand_home, flag_of
from .signatures import Parameter, read_signature

_OTHER_SPELLINGS = {"ckpt": ["--ckpt_path"]}
_EXCLUSIVE = {"rollout": ("episode", "image")}
"""The parameters of a command of which at most one may be given."""
_PRECISION_TYPES = {"Precision": Precision, "VAEPrecision": VAEPrecision}


def build_parser(command: str, module: str) -> Parser:
    """Return the parser for the function `command` in `commands.<module>`, without importing that module.

    A flag that is not given is left out of the result, so the function's own default applies.
    """
    file = Path(__file__).parent.joinpath(*module.split(".")).with_suffix(".py")
    signature = read_signature(file, command)
    names = {parameter.name for parameter in signature.parameters}
    parser = Parser(command, signature.summary)

    groups: dict[str, Any] = {"": parser}
    exclusive = _EXCLUSIVE.get(command, ())
    if exclusive:
        exclusive_group = parser.add_mutually_exclusive_group()
    for parameter in signature.parameters:
        if parameter.group not in groups:
            groups[parameter.group] = parser.add_argument_group(parameter.group)
        group = groups[parameter.group]
        if parameter.name in exclusive:
            group = exclusive_group

        options = _value_options(parameter)
        options["help"] = _help(parameter, names)
        if parameter.is_positional:
            group.add_argument(parameter.name, nargs="?", default=parameter.default, **options)
        else:
            flags = [flag_of(parameter.name), *_OTHER_SPELLINGS.get(parameter.name, [])]
            group.add_argument(*flags, required=parameter.is_required, default=argparse.SUPPRESS, **options)
    return parser


def _value_options(parameter: Parameter) -> dict[str, Any]:
    """Return the arguments of `add_argument` that say how to read the flag's value."""
    if "Path" in parameter.types:
        return {"type": expand_home}
    if "str" in parameter.types:  # The function parses the text itself, as it does for `episodes="0-9"`.
        return {}
    annotation = parameter.types[0]
    if annotation == "bool":
        return {"action": "store_true"}
    if annotation == "int":
        return {"type": int}
    if annotation == "float":
        return {"type": float}
    if annotation == "Sequence[str | Path]":
        return {"nargs": "+", "action": "extend", "type": expand_home, "metavar": "FILE"}
    if annotation == "Sequence[str | Callable[..., Any]]":
        return {"action": "append", "metavar": "POLICY"}
    if annotation == "Sequence[str]":
        return {"action": "append", "metavar": "NAME"}
    if annotation.startswith("Literal["):
        return {"choices": ast.literal_eval(annotation.removeprefix("Literal"))}
    if annotation in _PRECISION_TYPES:
        spellings = get_args(_PRECISION_TYPES[annotation])
        canonical = [spelling for spelling in spellings if PRECISIONS[spelling] == spelling]
        return {"choices": spellings, "metavar": "{" + ",".join(canonical) + "}"}
    raise TypeError(f"No flag can give {parameter.name}, whose type is {annotation}.")


def _help(parameter: Parameter, names: set[str]) -> str:
    """Return the parameter's description, with the other parameters written as flags, and with its default."""

    def as_flag(quoted: re.Match[str]) -> str:
        if quoted["name"] in names:
            return flag_of(quoted["name"])
        return quoted.group()

    text = re.sub(r"`(?P<name>\w+)`", as_flag, parameter.description)
    has_plain_default = parameter.default is not False and parameter.default not in (None, ())
    if has_plain_default:
        text += f" Default: {parameter.default}."
    return text.replace("%", "%%")  # argparse takes the text as a format string.
