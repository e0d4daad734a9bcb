"""Finding and reading third-party weights: a file, a diffusers or transformers folder, or a Hub name."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import UserError
from .checkpoint import read_model_config, read_safetensors, read_torch_file
from .export_paths import is_hidden
from .hub_names import WEIGHT_SUFFIXES
from .hub_names import is_hub_name as is_hub_name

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


def _download(name: str, subfolder: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class _Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    def fetch(*patterns: str) -> Path:
        # In Hugging Face's patterns * also matches /, so subfolders are excluded to fetch only the root's files.
        elsewhere = None if "/" in patterns[0] else "*/*"
        if any(p.endswith(WEIGHT_SUFFIXES) for p in patterns) and sys.stderr.isatty():
            quiet = None
        else:
            quiet = _Silent
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=elsewhere, tqdm_class=quiet))

    try:
        root = fetch("model_index.json", "config.json")
        if subfolder in _WAN_PARTS and _is_wan_repository(root):
            pattern = _WAN_PARTS[subfolder]
            if subfolder == "tokenizer":
                pattern += "/*"
            return _wan_part(fetch(pattern), subfolder)
        prefix = f"{subfolder}/" if (root / "model_index.json").exists() else ""
        folder = (
            fetch(f"{prefix}*.json", f"{prefix}*.model", f"{prefix}*.txt", *[f"{prefix}*.safetensors"] * weights)
            / prefix
        )
        if weights and not any(folder.glob("*.safetensors")):
            fetch(f"{prefix}*pytorch_model*.bin")
    except Exception as error:  # Which errors there are depends on the client's version and its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is not on the disk, and did not download from Hugging Face ({reason}).") from error
    return folder


def model_kind(config: Mapping[str, Any]) -> str | None:
    """Return the class name in a diffusers config, or the model type in a transformers config."""
    return config.get("_class_name", config.get("model_type"))


def unwrap(content: Any, name: object) -> dict[str, Tensor]:
    """The tensors of a weights file, however a training script nested and prefixed them."""
    while isinstance(content, Mapping) and (key := next((k for k in _WRAPPERS if k in content), None)):
        content = content[key]
    if not isinstance(content, Mapping) or not any(isinstance(value, Tensor) for value in content.values()):
        raise UserError(f"{name} holds no weights.")
    return {re.sub(r"^(module\.)+", "", key): value for key, value in content.items() if isinstance(value, Tensor)}


def read_weights(path: Path) -> dict[str, Tensor]:
    """Memory-map a weights file, or all of a folder's. A tensor that is never used is never loaded."""
    if path.is_dir():
        # A name with a second dot, such as model.fp16.safetensors, is another copy of the same weights.
        found = (sorted(path.glob(pattern)) for pattern in ("[!.]*.safetensors", "*pytorch_model*.bin"))
        files = next(filter(None, found), None)
        if files is None:
            raise UserError(f"{path} holds no weights (*.safetensors). Download them.")
        files = [file for file in files if "." not in file.stem] or files
        return {key: tensor for file in files for key, tensor in read_weights(file).items()}
    return unwrap(read_safetensors(path) if path.suffix == ".safetensors" else read_torch_file(path), path)


def rename(key: str, table: Mapping[str, str], back: bool = False) -> str:
    """Replace whole dotted parts of a tensor's name, left to right, by a table or its inverse.

    In the table # stands for a number that is kept, and ^ for the name's start. Earlier rows win.
    """
    rows = [row[::-1] if back else row for row in table.items()]
    rest = f"^{key}."
    done = ""
    while rest:
        for old, new in rows:
            if match := re.match(
                re.escape(f"{old}.").replace(r"\#", r"(\d+)"), rest if old[0] == "^" else rest.lstrip("^")
            ):
                rest = match.string[match.end() :]
                done = done + new.replace("#", "{}").format(*match.groups()) + "."
                break
        else:
            part, _, rest = rest.partition(".")
            done += f"{part}."
    return done.replace("^", "")[:-1]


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
    return [sum(s.st_size for s in statuses), max(s.st_mtime_ns for s in statuses)]
