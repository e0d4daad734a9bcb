"""Reading and writing checkpoints: safe, versioned and strict."""

import hashlib
import json
import os
import pickle
import sys
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import CheckpointIO
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..distributed.spawn import WORKER_STATE_KEY
from ..errors import UserError
from .atomic import atomic_write, close_on_windows
from .export_paths import without_paths
from .shard_files import INDEX, read_folder, remove, write_file

FORMAT_VERSION = 1
KEY = "litloom"
"""The checkpoint key under which the format version, the pipeline and the module's own state are stored."""
FOLDER_KEY = "export_folder"
"""The key under which `read_checkpoint` records an export's folder, so that its other files can be found."""
CHECKSUMS_KEY = "checksums"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
SIDECAR = "litloom.json"
CHECKED_WHOLE_BYTES = 2**30


def require_real_file(path: Path) -> None:
    """Raise `UserError` if the file is missing or is only a Git LFS pointer."""
    if not path.is_file():
        raise UserError(f"{path} is a folder. Give a file." if path.is_dir() else f"{path} does not exist.")
    with path.open("rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def read_torch_file(path: Path, checksum: bool = True) -> Any:
    """Memory-map what `torch.save` wrote, without running any code in it.

    On Windows the file is read instead, since a mapped file could not be replaced by the run's next save.

    Args:
        path: The file.
        checksum: Check the whole file against its CRCs first, which `torch.load` does not do.
    """
    require_real_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if checksum and (entry := archive.testzip()):
                raise zipfile.BadZipFile(f"{entry} fails its checksum")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=sys.platform != "win32")
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds pickled Python objects, which could run code, so it is not loaded. "
            "Save it again with only tensors and plain values."
        ) from error
    except Exception as error:  # A damaged archive fails in zipfile, zlib or torch, each with errors of its own.
        raise UserError(f"{path} is damaged or is not a checkpoint ({error}). Use another copy.") from error


def read_safetensors(path: Path) -> dict[str, Tensor]:
    require_real_file(path)
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Use another copy.") from error
    if sys.platform == "win32":  # The tensors map the file, which could then be neither replaced nor deleted.
        return {key: tensor.clone() for key, tensor in tensors.items()}
    return tensors


def read_model_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    path = folder / name
    if not path.is_file():
        raise UserError(
            f"{folder} has no config.json. Give a model's own folder, or a file such as checkpoints/last.ckpt."
        )
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Use another copy.") from error


def is_litloom_checkpoint(name: str | Path) -> bool:
    """Return whether `name` is a litloom checkpoint or export, and not another library's folder or a Hub name."""
    path = Path(name).expanduser()
    if path.is_dir():
        return (path / INDEX).is_file() or ((path / "config.json").is_file() and KEY in read_model_config(path))
    return path.exists() or path.suffix == ".ckpt"


def _export_config(folder: Path, checkpoint: Mapping[str, Any], settings: Any) -> dict[str, Any]:
    """Describe the export whose tensors are already in `folder`."""
    config = {key: checkpoint[key] for key in (KEY, "pytorch-lightning_version", "global_step") if key in checkpoint}
    data = checkpoint.get("datamodule_hyper_parameters")
    if data is not None:
        config["datamodule_hyper_parameters"] = {key: value for key, value in data.items() if not key.startswith("_")}
    config = without_paths(to_plain_data(config | {"hyper_parameters": settings}))
    return config | {CHECKSUMS_KEY: {path.name: _sha256(path) for path in sorted(folder.glob("[!.]*.safetensors"))}}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_export(folder: Path, config: Mapping[str, Any]) -> None:
    """Refuse an export whose tensors are not those that were written. Versions 0.1 and 0.2 recorded no checksums."""
    recorded = config.get(CHECKSUMS_KEY, {})
    for path in sorted(folder.glob("*.safetensors")):
        require_real_file(path)
        if path.name in recorded and _sha256(path) != recorded[path.name]:
            raise UserError(
                f"{path} is damaged, or belongs to another export: it fails its checksum. Copy or export it again. "
                f"If you changed it on purpose, remove it from {CHECKSUMS_KEY} in the export's config."
            )


def write_safetensors(path: Path, weights: Mapping[str, Tensor], copy: bool = True) -> None:
    """Write atomically. safetensors refuses tensors that share memory, so set `copy` to false only if none do."""
    with atomic_write(path) as file:
        mode = os.fstat(file.fileno()).st_mode
        tensors = {key: tensor.contiguous().clone() if copy else tensor for key, tensor in weights.items()}
        close_on_windows(file)
        save_file(tensors, file.name, {"format": "pt"})
        # safetensors replaces the file with one that only its owner can read, so the permissions are restored.
        with Path(file.name).open("r+b") as written:
            os.fsync(written.fileno())
        Path(file.name).chmod(mode)


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(to_plain_data(value), indent=2).encode() + b"\n")


def write_export(folder: Path, checkpoint: Mapping[str, Any], weights: Mapping[str, Tensor], settings: Any) -> None:
    """Write an export. The config is written last, so a folder that has one is complete."""
    write_safetensors(folder / "model.safetensors", weights)
    write_json(folder / "config.json", _export_config(folder, checkpoint, settings))


def write_diffusers_export(
    folder: Path,
    checkpoint: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    settings: Any,
    config: Mapping[str, Any],
    rename: Callable[[str], str],
) -> None:
    """Write a diffusers model folder, plus a `litloom.json` that lets it be loaded as a checkpoint."""
    write_safetensors(folder / DIFFUSERS_WEIGHTS, {rename(key): tensor for key, tensor in weights.items()})
    names = {rename(key): key for key in weights}
    write_json(folder / SIDECAR, _export_config(folder, checkpoint, settings) | {"names": names})
    write_json(folder / "config.json", config)


def read_checkpoint(path: str | Path, *, checksum: bool = True) -> dict[str, Any]:
    """Read a checkpoint file, a sharded checkpoint or an export, and return it as a Lightning checkpoint dict."""
    path = Path(path).expanduser()
    if (path / INDEX).is_file():
        return read_folder(path, lambda file: read_torch_file(file, checksum))
    if path.is_dir():
        in_diffusers = (path / SIDECAR).is_file()
        config = read_model_config(path, SIDECAR if in_diffusers else "config.json")
        if KEY not in config:
            raise UserError(f"{path} was not written by `litloom export`. Give a checkpoint or an export.")
        if checksum:
            check_export(path, config)
        weights = read_safetensors(path / (DIFFUSERS_WEIGHTS if in_diffusers else "model.safetensors"))
        names = config.pop("names", {})
        state = {names.get(key, key): tensor for key, tensor in weights.items()}
        return config | {"state_dict": state, FOLDER_KEY: str(path.resolve())}
    checkpoint = read_torch_file(path, checksum)
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("state_dict"), dict):
        raise UserError(f"{path} is not a Lightning checkpoint: it has no state_dict. Give one that `fit` wrote.")
    return checkpoint


def read_weights_of(path: str | Path) -> dict[str, Any]:
    """Like `read_checkpoint`, but a large checkpoint's optimiser state (most of it) is neither read nor checked."""
    path = Path(path).expanduser()
    files = [file for file in ([*path.glob("*.pt")] if (path / INDEX).is_file() else [path]) if file.is_file()]
    if sum(file.stat().st_size for file in files) < CHECKED_WHOLE_BYTES:
        return read_checkpoint(path)
    checkpoint = read_checkpoint(path, checksum=False)
    recorded = set()
    try:
        for file in files:
            with zipfile.ZipFile(file) as archive:
                recorded |= {(entry.file_size, entry.CRC) for entry in archive.infolist()}
                archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        for key, tensor in checkpoint["state_dict"].items():
            for part in getattr(tensor, "shards", [tensor]):
                data = torch.empty(0, dtype=torch.uint8).set_(part.untyped_storage()).numpy()
                if (len(data), zlib.crc32(data.data)) not in recorded:
                    raise zipfile.BadZipFile(f"{key} fails its checksum")
    except zipfile.BadZipFile as error:
        raise UserError(f"{path} is damaged ({error}). Use another copy.") from error
    return checkpoint


def check_header(checkpoint: Mapping[str, Any], pipeline: str, name: object = "The checkpoint") -> None:
    """Refuse a checkpoint of another pipeline, or of a format newer than this code."""
    header = checkpoint.get(KEY)
    if header is None:
        raise UserError(f"{name} was not written by a litloom module. Give a {pipeline} checkpoint.")
    if header["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{name} has format version {header['format_version']}, and this litloom reads up to {FORMAT_VERSION}. "
            "Upgrade litloom."
        )
    if header["pipeline"] != pipeline:
        raise UserError(f"{name} is a {header['pipeline']} checkpoint. Give a {pipeline} checkpoint.")


def check_tensors(
    found: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    name: object,
    remedy: str = "Use the network and the kind of data that it was trained with.",
    alias: Callable[[str], str] = str,
) -> None:
    """Refuse weights with a missing, misshapen or extra tensor. `alias` maps a key to its name in the source file."""

    def named(key: str) -> str:
        if alias(key) == key:
            return key
        return f"{alias(key)} or {key}"

    faults = [f"{named(key)} is missing" for key in expected if key not in found]
    faults += [
        f"{named(key)} is {list(found[key].shape)}, not {list(tensor.shape)}"
        for key, tensor in expected.items()
        if key in found and found[key].shape != tensor.shape
    ]
    faults += [f"{named(key)} has no place in it" for key in found if key not in expected]
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UserError(f"{name} does not fit the network: {'; '.join(faults[:3])}{more}. {remedy}")


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """Hash the tensors' names, shapes and values, independently of their file format, dtype and device."""
    digest = hashlib.sha256()
    for key, tensor in sorted(weights.items()):
        digest.update(f"{key}{tuple(tensor.shape)}".encode())
        for part in tensor.detach().reshape(-1).split(2**22):
            digest.update(part.float().cpu().numpy().data)
    return digest.hexdigest()[:32]


def to_plain_data(value: Any) -> Any:
    """Convert to JSON types, which a weights-only load accepts. Paths become strings, and arrays become lists."""
    return json.loads(json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item)))


class AtomicCheckpointIO(CheckpointIO):
    """Writes beside the target and then renames. Lightning's own writer buffers in memory and then in TMPDIR."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        write_file(checkpoint, Path(path))

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if Path(path).is_file() and WORKER_STATE_KEY in (content := read_torch_file(Path(path), checksum=False)):
            return content
        return read_checkpoint(path, checksum=False)

    def remove_checkpoint(self, path: str | Path) -> None:
        remove(Path(path))
