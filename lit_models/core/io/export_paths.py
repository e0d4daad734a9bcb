"""Keeping the paths of the machine that made an export, and so its user's name, out of the export's config."""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from ..errors import warn
from .checkpoint_format import KEY
from .hub_names import is_hub_name

_PLACEHOLDER = re.compile(r"<path \d+>")
_DATA_KEYS = frozenset({"path", "cache", "dataset_root"})
_MODEL_KEYS = frozenset({"name", "model_name", "tokenizer", "text_encoder", "vae", "detector", "detector_name"})
"""Settings whose value is a Hub name or a path."""
_ANCESTOR_KEYS = frozenset({"init_from", "sized_by"})
"""These are never opened again, and a relative path among them could pass for a Hub name."""
_TEXT_KEYS = frozenset({"tasks", "views", "action_keys", "action_names", "class_path", "data_class_path"})
"""Settings that may look like paths and are not, such as cameras that are named after ROS topics."""


def is_hidden(value: object) -> bool:
    """Return whether this stands for a path that an export does not record."""
    return isinstance(value, str) and _PLACEHOLDER.fullmatch(value) is not None


def without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return an export's config, as plain data, with a placeholder such as `<path 1>` for each path."""
    hider = _PathHider()
    is_foreign = not config[KEY]["class_path"].startswith("litloom.")
    hidden = {}
    for key, value in config.items():
        are_foreign_arguments = is_foreign and key == "hyper_parameters"
        hidden[key] = hider.hide(value, key, are_foreign_arguments)
    if hider.kept:
        warn(f"The export names {', '.join(sorted(hider.kept))}, since a class of your own may need it to be built.")
    return hidden


class _PathHider:
    """Gives each path one placeholder wherever it occurs, because a model finds its stored files by that name."""

    def __init__(self) -> None:
        self.placeholders: dict[str, str] = {}
        self.kept: set[str] = set()

    def hide(self, value: Any, key: str, is_foreign: bool) -> Any:
        """Hide the paths in the value of a setting. `is_foreign` marks the arguments of a class that is not ours."""
        if key in _TEXT_KEYS:
            return value
        if key == "cache_dir":
            return None
        if key == "files" and isinstance(value, dict) and not is_foreign:
            return dict(self._stored_file(name, text) for name, text in value.items())
        if key == "path" and isinstance(value, dict):  # Several caches, by name.
            return {name: self.hide(one, key, is_foreign) for name, one in value.items()}
        if isinstance(value, dict):
            if "init_args" in value:
                is_foreign = not str(value.get("class_path")).startswith("litloom.")
            # A file's stamp is its size and its modification time, which mean nothing elsewhere.
            return {name: self.hide(one, name, is_foreign) for name, one in value.items() if name != "stamp"}
        if isinstance(value, list):
            return [self.hide(one, key, is_foreign) for one in value]
        if isinstance(value, str) and value:
            return self._text(value, key, is_foreign)
        return value

    def _text(self, text: str, key: str, is_foreign: bool) -> str:
        if key in _ANCESTOR_KEYS:
            return self._placeholder(text)
        if key in _MODEL_KEYS:
            return self._model_name(text)
        is_absolute = PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute() or text.startswith("~/")
        if is_foreign and is_absolute:
            self.kept.add(text)
            return text
        # A data module stores its paths as absolute ones. Its `path` may also be an environment's id.
        is_path = is_absolute and (key in _DATA_KEYS or key.endswith("_path") or Path(text).expanduser().exists())
        if is_path or is_hidden(text):
            return self._placeholder(text)
        return text

    def _model_name(self, name: str) -> str:
        has_folders = "/" in name or "\\" in name
        if is_hidden(name) or (has_folders and not is_hub_name(name)):
            return self._placeholder(name)
        return name

    def _stored_file(self, key: str, text: str) -> tuple[str, str]:
        """Hide the model's name in the key of a Hugging Face file, and where transformers says it was loaded from."""
        name, _, file = key.rpartition("/")
        if file == "config.json":
            text = json.dumps(json.loads(text) | {"_name_or_path": ""})
        return f"{self._model_name(name)}/{file}", text

    def _placeholder(self, path: str) -> str:
        return self.placeholders.setdefault(path, f"<path {len(self.placeholders) + 1}>")
