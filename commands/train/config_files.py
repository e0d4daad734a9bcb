"""Resolving config names to files, and reading YAML configs with limits on their size."""

import difflib
from pathlib import Path
from typing import Any

import yaml

from ...configs import presets
from ...datamodules.formats.text_files import read_text
from ...lit_models.core.errors import UserError

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_VALUES = 100_000


def config_path(name: str) -> Path:
    """A config file, or else the preset of that name."""
    known = presets()
    if Path(name).is_file():
        return Path(name)
    preset = name.removeprefix("configs/").removesuffix(".yaml")
    if preset in known:
        return known[preset]
    close = difflib.get_close_matches(name, known, n=1)
    if close:
        hint = f"Did you mean {close[0]}?"
    else:
        hint = f"The presets are: {', '.join(known)}."
    raise UserError(f"--config {name} is neither a file nor a preset. {hint}")


class _CountingLoader(yaml.SafeLoader):
    """A YAML loader that stops at `MAX_CONFIG_VALUES`, since parsing a megabyte of short values takes half a minute."""

    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if index is not None:  # A key has no index.
            self.values += 1
        if self.values > MAX_CONFIG_VALUES:
            raise OverflowError
        return super().compose_node(parent, index)


def read_config(path: Path) -> dict[str, tuple[Any, list[int]]]:
    """Return each leaf value under its dotted key, with the line number of each component of the key."""
    text = read_text(path, MAX_CONFIG_BYTES)
    try:
        root = yaml.compose(text, _CountingLoader)
        _check_nodes(root, path)
        config = yaml.safe_load(text)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = str(path)
        if mark:
            place += f", line {mark.line + 1}"
        problem = getattr(error, "problem", error)
        raise UserError(f"{place}: not valid YAML ({problem}). Correct it.") from error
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
    return {key: (value, _lines(root, key)) for key, value in flatten(config).items()}


def flatten(value: Any, key: str = "") -> dict[str, Any]:
    """Return the leaves of nested mappings under their dotted keys, each of which begins with `key`."""
    if not isinstance(value, dict) or not value:
        if key:
            return {key: value}
        return {}
    leaves = {}
    for name, part in value.items():
        dotted_key = f"{key}.{name}" if key else str(name)
        leaves.update(flatten(part, dotted_key))
    return leaves


def _lines(node: Any, key: str) -> list[int]:
    """Return the line number of each component of a dotted key. A file may write several as one key, as in `a.b: 1`."""
    if isinstance(node, yaml.MappingNode):
        for name_node, value_node in node.value:
            name = name_node.value
            if key == name:
                return _repeated_line(name_node, name)
            if key.startswith(f"{name}."):
                return _repeated_line(name_node, name) + _lines(value_node, key.removeprefix(f"{name}."))
    return _repeated_line(node, key)


def _repeated_line(node: Any, key: str) -> list[int]:
    line = node.start_mark.line + 1
    return [line for _ in key.split(".")]


def _check_nodes(root: yaml.Node | None, path: Path) -> None:
    """Refuse duplicate keys, of which YAML would silently drop one, and aliases that expand beyond the limit."""
    nodes = [root]
    for node in nodes:  # The list grows, as the queue of a breadth-first search.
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
