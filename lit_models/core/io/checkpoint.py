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
from ..distributed.tensors import gather
from ..errors import UserError, warn
from .atomic import atomic_write, close_on_windows
from .checkpoint_format import CHECKSUMS_KEY, FOLDER_KEY, FORMAT_VERSION, KEY, to_plain_data
from .export_paths import without_paths
from .migrations import migrate
from .shard_files import INDEX, read_folder, remove, write_file

DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
SIDECAR = "litloom.json"
CHECKED_WHOLE_BYTES = 2**30
_HOSTED_HINT = "If the model was a part of your own module, save it with its save_checkpoint method."


def require_real_file(path: Path) -> None:
    """Raise `UserError` if the file is missing or is only a Git LFS pointer."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give a file.")
    if not path.is_file():
        raise UserError(f"{path} does not exist.")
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
            if checksum:
                _check_crcs(archive)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=sys.platform != "win32")
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds pickled Python objects, which could run code, so it is not loaded. "
            "Save it again with only tensors and plain values."
        ) from error
    except Exception as error:  # A damaged archive fails in zipfile, zlib or torch, each with errors of its own.
        raise UserError(f"{path} is damaged or is not a checkpoint ({error}). Use another copy.") from error


def _check_crcs(archive: zipfile.ZipFile) -> None:
    damaged_entry = archive.testzip()
    if damaged_entry:
        raise zipfile.BadZipFile(f"{damaged_entry} fails its checksum")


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
    if not path.is_dir():
        return path.exists() or path.suffix == ".ckpt"
    if (path / INDEX).is_file():
        return True
    return (path / "config.json").is_file() and KEY in read_model_config(path)


def _export_config(folder: Path, checkpoint: Mapping[str, Any], settings: Any) -> dict[str, Any]:
    """Describe the export whose tensors are already in `folder`."""
    config = {key: checkpoint[key] for key in (KEY, "pytorch-lightning_version", "global_step") if key in checkpoint}
    data = checkpoint.get("datamodule_hyper_parameters")
    if data is not None:
        config["datamodule_hyper_parameters"] = {key: value for key, value in data.items() if not key.startswith("_")}
    config["hyper_parameters"] = settings
    config = without_paths(to_plain_data(config))
    files = sorted(folder.glob("[!.]*.safetensors"))
    config[CHECKSUMS_KEY] = {path.name: _sha256(path) for path in files}
    return config


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_export(folder: Path, config: Mapping[str, Any]) -> None:
    """Refuse an export whose tensors are not those that were written. A file without a checksum is accepted."""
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
        if copy:
            tensors = {key: tensor.contiguous().clone() for key, tensor in weights.items()}
        else:
            tensors = dict(weights)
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
    _warn_of_unbuildable_networks(settings)
    write_safetensors(folder / "model.safetensors", weights)
    write_json(folder / "config.json", _export_config(folder, checkpoint, settings))


def _warn_of_unbuildable_networks(settings: Mapping[str, Any]) -> None:
    for network in settings.values():
        if not isinstance(network, Mapping) or "class_path" not in network:
            continue
        name = network["class_path"]
        if network.get("init_args", {}) is None:
            warn(f"from_pretrained cannot build {name}, since it did not keep its arguments in self.init_args.")
        elif name.startswith("__main__."):
            warn(f"Only a script that defines {name} can open the export. Keep the class in a module of its own.")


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
    sidecar = _export_config(folder, checkpoint, settings)
    sidecar["names"] = {rename(key): key for key in weights}
    write_json(folder / SIDECAR, sidecar)
    write_json(folder / "config.json", config)


def read_checkpoint(path: str | Path, *, checksum: bool = True) -> dict[str, Any]:
    """Read a checkpoint file, a sharded checkpoint or an export of any release, as a Lightning checkpoint of today."""
    path = Path(path).expanduser()
    if (path / INDEX).is_file():
        checkpoint = read_folder(path, lambda file: read_torch_file(file, checksum))
    elif path.is_dir():
        checkpoint = _read_export(path, checksum)
    else:
        checkpoint = read_torch_file(path, checksum)
        if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("state_dict"), dict):
            raise UserError(f"{path} is not a Lightning checkpoint: it has no state_dict. Give one that `fit` wrote.")
    migrate(checkpoint)
    return checkpoint


def _read_export(folder: Path, checksum: bool) -> dict[str, Any]:
    if (folder / SIDECAR).is_file():
        config = read_model_config(folder, SIDECAR)
        weights_file = folder / DIFFUSERS_WEIGHTS
    else:
        config = read_model_config(folder)
        weights_file = folder / "model.safetensors"
    if KEY not in config:
        raise UserError(f"{folder} was not written by `litloom export`. Give a checkpoint or an export.")
    if checksum:
        check_export(folder, config)
    names = config.pop("names", {})
    config["state_dict"] = {names.get(key, key): tensor for key, tensor in read_safetensors(weights_file).items()}
    config[FOLDER_KEY] = str(folder.resolve())
    return config


def read_weights_of(path: str | Path) -> dict[str, Any]:
    """Like `read_checkpoint`, but a large checkpoint's optimiser state (most of it) is neither read nor checked."""
    path = Path(path).expanduser()
    if (path / INDEX).is_file():
        files = list(path.glob("*.pt"))
    else:
        files = [path]
    files = [file for file in files if file.is_file()]
    if sum(file.stat().st_size for file in files) < CHECKED_WHOLE_BYTES:
        return read_checkpoint(path)
    checkpoint = read_checkpoint(path, checksum=False)
    try:
        _check_weights_crcs(checkpoint["state_dict"], files)
    except zipfile.BadZipFile as error:
        raise UserError(f"{path} is damaged ({error}). Use another copy.") from error
    return checkpoint


def _check_weights_crcs(weights: Mapping[str, Tensor], files: list[Path]) -> None:
    """Raise `BadZipFile` unless each tensor's storage has the size and the CRC of some entry of these archives."""
    recorded: set[tuple[int, int]] = set()
    for file in files:
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                recorded.add((entry.file_size, entry.CRC))
                if entry.filename.endswith("data.pkl"):
                    archive.read(entry)  # Reading checks the CRC of all that is not a tensor.
    for key, tensor in weights.items():
        for part in getattr(tensor, "shards", [tensor]):
            data = torch.empty(0, dtype=torch.uint8).set_(part.untyped_storage()).numpy()
            if (len(data), zlib.crc32(data.data)) not in recorded:
                raise zipfile.BadZipFile(f"{key} fails its checksum")


def check_header(checkpoint: Mapping[str, Any], pipeline: str, name: object = "The checkpoint") -> None:
    """Refuse a checkpoint of another pipeline, or of a format newer than this code."""
    header = checkpoint.get(KEY)
    if header is None:
        raise UserError(f"{name} was not written by a litloom module. Give a checkpoint of {pipeline}. {_HOSTED_HINT}")
    if header["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{name} has format version {header['format_version']}, and this litloom reads up to {FORMAT_VERSION}. "
            "Upgrade litloom."
        )
    if header["pipeline"] != pipeline:
        raise UserError(f"{name} is of the {header['pipeline']} pipeline. Give a checkpoint of {pipeline}.")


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
    for key, tensor in expected.items():
        if key in found and found[key].shape != tensor.shape:
            faults.append(f"{named(key)} is {list(found[key].shape)}, not {list(tensor.shape)}")
    faults += [f"{named(key)} has no place in it" for key in found if key not in expected]
    if len(faults) > 3:
        faults = [*faults[:3], f"and {len(faults) - 3} more"]
    if faults:
        raise UserError(f"{name} does not fit the network: {'; '.join(faults)}. {remedy}")


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """Hash the tensors' names, shapes and values, independently of their file format, dtype and device.

    Sharded tensors are gathered one at a time, so for those every rank must call this.
    """
    digest = hashlib.sha256()
    for key, tensor in sorted(weights.items()):
        digest.update(f"{key}{tuple(tensor.shape)}".encode())
        whole = gather(tensor.detach())
        for part in whole.reshape(-1).split(2**22):
            digest.update(part.float().cpu().numpy().data)
    return digest.hexdigest()[:32]


class AtomicCheckpointIO(CheckpointIO):
    """Writes beside the target and then renames. Lightning's own writer buffers in memory and then in TMPDIR."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        write_file(checkpoint, Path(path))

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if Path(path).is_file():
            content = read_torch_file(Path(path), checksum=False)
            if WORKER_STATE_KEY in content:
                return content
        return read_checkpoint(path, checksum=False)

    def remove_checkpoint(self, path: str | Path) -> None:
        remove(Path(path))
