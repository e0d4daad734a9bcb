"""Reading a command's signature and docstring from its source file, since importing that file would import torch."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_SECTION = re.compile(r"Args:(?P<title>.*)")
_ENTRY = re.compile(r"    (?P<name>\w+): (?P<text>.*)")


@dataclass(frozen=True)
class Parameter:
    """A parameter of a command's function.

    Attributes:
        name: Its name in Python.
        types: The members of its annotation as they are written, such as `["str", "Path", "None"]`.
        is_positional: Whether it comes before the signature's `*`.
        is_required: Whether it lacks a default.
        default: Its default, which must be a literal.
        description: Its entry in the docstring.
        group: The title of the `Args:` section that holds the entry, or "".
    """

    name: str
    types: list[str]
    is_positional: bool
    is_required: bool
    default: Any
    description: str
    group: str


@dataclass(frozen=True)
class Signature:
    """`summary` is the first paragraph of the docstring."""

    summary: str
    parameters: list[Parameter]


def read_signature(file: Path, function_name: str) -> Signature:
    module = ast.parse(file.read_text(encoding="utf-8"))
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    function = functions[function_name]
    docstring = ast.get_docstring(function) or ""
    descriptions, groups = _entries(docstring)

    positional = function.args.args
    nodes = [*positional, *function.args.kwonlyargs]
    defaults = [*function.args.defaults, *function.args.kw_defaults]
    parameters = []
    for node, default in zip(nodes, defaults, strict=True):  # A positional parameter must have a default.
        assert node.annotation is not None
        value = None
        if default is not None:
            value = ast.literal_eval(default)
        parameter = Parameter(
            name=node.arg,
            types=_union_members(node.annotation),
            is_positional=node in positional,
            is_required=default is None,
            default=value,
            description=descriptions[node.arg],
            group=groups[node.arg],
        )
        parameters.append(parameter)
    summary, _, _ = docstring.partition("\n\n")
    return Signature(summary, parameters)


def _union_members(annotation: ast.expr) -> list[str]:
    if isinstance(annotation, ast.BinOp):
        return _union_members(annotation.left) + _union_members(annotation.right)
    return [ast.unparse(annotation)]


def _entries(docstring: str) -> tuple[dict[str, str], dict[str, str]]:
    """Return each parameter's description, and the title of its section, from a docstring in Google's style."""
    descriptions: dict[str, str] = {}
    groups = {}
    for paragraph in docstring.split("\n\n"):
        heading, *lines = paragraph.splitlines()
        section = _SECTION.fullmatch(heading)
        if section is None:
            continue
        name = ""
        for line in lines:
            entry = _ENTRY.fullmatch(line)
            if entry is None:
                descriptions[name] += " " + line.strip()
            else:
                name = entry["name"]
                descriptions[name] = entry["text"]
                groups[name] = section["title"].strip()
    return descriptions, groups
