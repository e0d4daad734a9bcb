"""Finding and reading third-party weights: a file, a diffusers or transformers folder, or a Hub name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import UserError
from .checkpoint import read_model_config, read_safetensors, read_torch_file
from .export_paths import is_hidden
from .hub_downloads import progress_bars
from .hub_names import WEIGHT_SUFFIXES, is_hub_name

_WRAPPERS = ("state_dict", "model", "module")
WAN_REPOSITORY = "WanModel"
"""The class name in the root config.json of Wan's original repositories, which describes the transformer."""
_WAN_PARTS = {"vae": "Wan*_VAE.pth", "text_encoder": "models_t5_*.pth", "tokenizer": "google/umt5-xxl"}


def recorded_name(name: str | Path) -> str:
    """Return the Hub name or absolute path under which a cache or a checkpoint records these weights."""
    if is_hub_name(name):
        return str(name)
    return str(Path(name).expanduser().resolve())


def locate(name: str | Path, subfolder: str, weights: bool = True) -> Path:
    """Resolve `name` to a local file or folder, downloading if needed. For a whole pipeline, return its `subfolder`."""
    if is_hub_name(name):
        return _download(str(name), subfolder, weights)
    if is_hidden(name):
        raise UserError("An export does not record where the files that it was made from are.")
    path = Path(name).expanduser()
    if not path.exists():
        raise UserError(f"{name} does not exist. Give a file, a folder or a Hugging Face name such as owner/model.")
    if subfolder and (path / subfolder).is_dir():
        return path / subfolder
    return _wan_part(path, subfolder)


def _is_wan_repository(folder: Path) -> bool:
    return (folder / "config.json").is_file() and model_kind(read_model_config(folder)) == WAN_REPOSITORY


def _wan_part(folder: Path, part: str) -> Path:
    """Find a component in one of Wan's original repositories, even a partial copy. Other paths are unchanged."""
    if part not in _WAN_PARTS or not folder.is_dir():
        return folder
    if (folder / "config.json").is_file() and not _is_wan_repository(folder):
        return folder
    found = sorted(folder.glob(_WAN_PARTS[part]))
    if len(found) > 1:
        raise UserError(f"{folder} holds {' and '.join(path.name for path in found)}. Name the file.")
    if not found and _is_wan_repository(folder):
        raise UserError(f"{folder} is Wan's repository without its {_WAN_PARTS[part]}. Download that.")
    if found:
        return found[0]
    return folder


def _fetch(name: str, *patterns: str) -> Path:
    """Download the files that match the patterns. Only weights get a progress bar, and only on a terminal."""
    from huggingface_hub import snapshot_download

    # In Hugging Face's patterns * also matches /, so subfolders are excluded to fetch only the root's files.
    ignored = None if "/" in patterns[0] else "*/*"
    has_weights = any(pattern.endswith(WEIGHT_SUFFIXES) for pattern in patterns)
    with progress_bars(shown=has_weights):
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=ignored))


def _download(name: str, subfolder: str, weights: bool) -> Path:
    try:
        root = _fetch(name, "model_index.json", "config.json")
        if subfolder in _WAN_PARTS and _is_wan_repository(root):
            pattern = _WAN_PARTS[subfolder]
            if subfolder == "tokenizer":
                pattern += "/*"
            return _wan_part(_fetch(name, pattern), subfolder)
        prefix = ""
        if (root / "model_index.json").exists():
            prefix = f"{subfolder}/"
        patterns = [f"{prefix}*.json", f"{prefix}*.model", f"{prefix}*.txt"]
        if weights:
            patterns.append(f"{prefix}*.safetensors")
        folder = _fetch(name, *patterns) / prefix
        if weights and not any(folder.glob("*.safetensors")):
            _fetch(name, f"{prefix}*pytorch_model*.bin")
    except Exception as error:  # Which errors there are depends on the client's version and its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is not on the disk, and did not download from Hugging Face ({reason}).") from error
    return folder


def model_kind(config: Mapping[str, Any]) -> str | None:
    """Return the class name in a diffusers config, or the model type in a transformers config."""
    return config.get("_class_name", config.get("model_type"))


def unwrap(content: Any, name: object) -> dict[str, Tensor]:
    """The tensors of a weights file, however a training script nested and prefixed them."""
    while isinstance(content, Mapping):
        wrappers = [key for key in _WRAPPERS if key in content]
        if not wrappers:
            break
        content = content[wrappers[0]]
    if not isinstance(content, Mapping) or not any(isinstance(value, Tensor) for value in content.values()):
        raise UserError(f"{name} holds no weights.")
    return {re.sub(r"^(module\.)+", "", key): value for key, value in content.items() if isinstance(value, Tensor)}


def read_weights(path: Path) -> dict[str, Tensor]:
    """Memory-map a weights file, or all of a folder's. A tensor that is never used is never loaded."""
    if path.is_dir():
        weights = {}
        for file in _weights_files(path):
            weights.update(read_weights(file))
        return weights
    if path.suffix == ".safetensors":
        return unwrap(read_safetensors(path), path)
    return unwrap(read_torch_file(path), path)


def _weights_files(folder: Path) -> list[Path]:
    files = sorted(folder.glob("[!.]*.safetensors"))
    if not files:
        files = sorted(folder.glob("*pytorch_model*.bin"))
    if not files:
        raise UserError(f"{folder} holds no weights (*.safetensors). Download them.")
    # A name with a second dot, such as model.fp16.safetensors, is another copy of the same weights.
    main_copy = [file for file in files if "." not in file.stem]
    if main_copy:
        return main_copy
    return files


def rename(key: str, table: Mapping[str, str], back: bool = False) -> str:
    """Replace whole dotted parts of a tensor's name, left to right, by a table or its inverse.

    In the table # stands for a number that is kept, and ^ for the name's start. Earlier rows win.
    """
    rows = list(table.items())
    if back:
        rows = [(new, old) for old, new in rows]
    rest = f"^{key}."
    parts = []
    while rest:
        part, rest = _rename_start(rest, rows)
        parts.append(part)
    return ".".join(parts).replace("^", "")


def _rename_start(name: str, rows: list[tuple[str, str]]) -> tuple[str, str]:
    """Return the renamed start of `name`, or its first part if no row matches, and what follows it."""
    for old, new in rows:
        pattern = re.escape(f"{old}.").replace(r"\#", r"(\d+)")
        if old.startswith("^"):
            match = re.match(pattern, name)
        else:
            match = re.match(pattern, name.lstrip("^"))
        if match:
            renamed = new.replace("#", "{}").format(*match.groups())
            return renamed, match.string[match.end() :]
    part, _, rest = name.partition(".")
    return part, rest


def file_stamp(name: str | Path) -> list[int] | None:
    """Return the files' total size and latest modification time, to detect changes without reading them."""
    path = Path(name).expanduser()
    if path.is_file():
        files = [path]
    else:
        files = sorted(file for file in path.glob("**/[!.]*") if file.is_file())
    statuses = [file.stat() for file in files]
    if not statuses:
        return None
    return [sum(status.st_size for status in statuses), max(status.st_mtime_ns for status in statuses)]
