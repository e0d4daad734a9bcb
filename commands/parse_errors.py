"""jsonargparse's account of a bad setting, which lists every type that it tried, as one sentence."""

import difflib
import inspect
import itertools
import pkgutil
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..datamodules.text_files import read_text

_UNKNOWN = re.compile(
    r"Option '([^']+)' is not accepted|does not accept option '([^']+)'|unrecognized arguments: (\S+)"
)


def explain(message: str, command: str, args: Sequence[str], options: Iterable[str]) -> str:
    """Name the setting, where it was given, and what to give instead.

    Args:
        message: The parser's.
        command: The subcommand.
        args: Its arguments, with each config as a path.
        options: The parser's own keys, such as `trainer.max_steps`.
    """
    if re.search(r"required: \S*model", message):
        return f"No model is configured. Name a config or a checkpoint, as in `litloom {command} --config world/tiny`."
    keys = re.findall(r'Parser key "([^"]+)"', message)
    classes = re.findall(r"given class_path '([^']+)'", message)
    # Without a class the parser tries Lightning's base class, or trips over the None.
    unnamed = classes and classes[-1].endswith(("LightningModule", "LightningDataModule"))
    if keys and (unnamed or ("'class_path': None" in message and "NoneType' is not iterable" in message)):
        key = ".".join(keys)
        return f"{_place(key.split('.'), args)}{key} names no class. Give its class_path, or a preset before this."
    if unknown := _UNKNOWN.search(message):
        name = next(filter(None, unknown.groups())).lstrip("-").partition("=")[0]
        choices = list(inspect.signature(pkgutil.resolve_name(classes[-1])).parameters) if classes else list(options)
        close = difflib.get_close_matches(name, choices, n=1)
        close = close or difflib.get_close_matches(name.split(".")[0], [c for c in choices if "." not in c], n=1)
        remedy = f"Did you mean {'.'.join([*keys, close[0]])}?" if close else f"See `litloom {command} --help`."
        if classes and not close:
            remedy = f"{classes[-1].rpartition('.')[2]} takes: {', '.join(choices)}."
        return f"{_place([*keys, *name.split('.')], args)}{'.'.join([*keys, name])} is not a setting. {remedy}"
    if not keys:
        return f"{message.rstrip('.')}. See `litloom {command} --help`."
    detail = message[message.rindex("Parser key") :].splitlines()[1:]
    reasons = [line.strip(" -") for line in detail if line.strip()]
    chatter = (
        "Does not validate",
        "Subtypes",
        "Errors",
        "Given value",
        "Expected a <class 'NoneType'>",
        "Expected a path",
    )
    given = [line.replace("Given value", "Got value") for line in reasons if line.startswith("Given value:")]
    reasons = [line for line in reasons if not line.startswith(chatter)]
    text = "; ".join(reasons if any("Got value" in line for line in reasons) else reasons + given[:1])
    text = re.sub(r"<class '([\w.]+)'>", r"\1", text).replace("a typing.Literal", "one of ").replace("typing.", "")
    text = re.sub(r"; Got value: \{'class_path'.*", "", text)  # That would be the whole section.
    text = text.replace("Expected a dot import path string", "There is no such class; give its full import path")
    return f"{_place('.'.join(keys).split('.'), args)}{'.'.join(keys)} is not valid. {text.rstrip('.')}."


def _place(parts: list[str], args: Sequence[str]) -> str:
    """The config and line that hold the key's innermost part, unless it was a flag."""
    if any(arg.startswith("--") and arg[2:].partition("=")[0].split(".")[-1] == parts[-1] for arg in args):
        return "--"
    configs = [
        Path(value) for flag, value in itertools.pairwise(args) if flag in ("-c", "--config") and value[:1] not in "{"
    ]
    for path in reversed(configs):
        for number, line in enumerate(read_text(path).split("\n"), 1):
            if re.search(rf"\b{re.escape(parts[-1])}\"?\s*:", line.partition("#")[0]):
                return f"{path}, line {number}: "
    return ""
