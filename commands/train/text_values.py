"""Keeping the paths and names of a training command as text. LightningCLI would read `a: b` or `#1` as YAML."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from jsonargparse import get_loader, set_loader

from ..flags import expand_home

_PATHS = ("path", "dirpath", "init_from", "teacher", "vae", "text_encoder", "tokenizer", "detector", "model_name")
_NAMES = ("view", "views", "action_keys", "state_keys", "monitor", "crisis_action", "name", "project", "filename")


def _last_part(setting: str) -> str:
    _, _, name = setting.rpartition(".")
    return name


def _is_path(setting: str) -> bool:
    name = _last_part(setting)
    return name != "class_path" and (name in _PATHS or name.endswith(("_path", "_dir")))


def _exists(text: str) -> bool:
    # `Path.exists` raises for a text that is too long to be a path.
    return os.path.exists(text)  # noqa: PTH110


def is_text(setting: str, value: object) -> bool:
    """Return whether the value is one path or name. It is a list or a mapping if it has brackets and names no file."""
    if not isinstance(value, str):
        return False
    if not _is_path(setting) and _last_part(setting) not in _NAMES:
        return False
    stripped = value.strip()
    is_like_list = stripped.startswith("[") and stripped.endswith("]")
    is_like_mapping = stripped.startswith("{") and stripped.endswith("}")
    if not is_like_list and not is_like_mapping:
        return True
    return setting.endswith("_dir") or _exists(value)


def flag_text(setting: str, value: str) -> str:
    """Expand `~` in a flag's path. `null` unsets the setting, as everywhere in LightningCLI, unless it names a file."""
    if not _is_path(setting):
        return value
    if value == "null" and _exists(value):
        return f"./{value}"
    return expand_home(value)


@contextmanager
def kept_as_text(texts: Collection[str]) -> Iterator[None]:
    """Make jsonargparse leave these texts as they are. Quotes would not do, since it parses a value several times."""
    load_yaml = get_loader("yaml")

    def load(text: str) -> Any:
        if text in texts:
            return text
        return load_yaml(text)

    set_loader("yaml", load, exceptions=(yaml.YAMLError,))
    try:
        yield
    finally:
        set_loader("yaml", load_yaml, exceptions=(yaml.YAMLError,))
