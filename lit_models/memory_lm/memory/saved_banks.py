"""Writing a `MemoryLM`'s remembered banks to a file, and reading banks from such a file or from a checkpoint."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...core.errors import UserError
from ...core.io.checkpoint import (
    check_header,
    check_tensors,
    fingerprint,
    read_checkpoint,
    read_safetensors,
    require_real_file,
    write_safetensors,
)
from ..common.documents import Files
from ..common.memory_files import damaged, json_tensor, json_value, weights_digest
from .long_term import LongTermMemory
from .network import MemoryNetwork

FORMAT_VERSION = 2


class Remembered(NamedTuple):
    """A document in the banks: the id that its entries have, its files, and the special tokens that it spells."""

    number: int
    files: Files
    special_tokens: list[str]


class _SavedBanks(NamedTuple):
    """The state dict of the banks' used slots, the number of slots that they had in all, and their documents."""

    tensors: dict[str, Tensor]
    slots: int
    documents: dict[str, Remembered]


def save_banks(
    path: Path, network: MemoryNetwork, banks: list[LongTermMemory], documents: dict[str, Remembered]
) -> None:
    """Write the banks up to their last used slot, with a hash of the network's weights."""
    used = 1
    for bank in banks:
        slot_numbers = torch.arange(1, len(bank.credit) + 1, device=bank.credit.device)
        used = max(used, int((bank.occupied * slot_numbers).max()))
    tensors = {}
    for key, tensor in nn.ModuleList(banks).state_dict().items():
        if not key.endswith("clock"):
            tensor = tensor[:used]
        tensors[key] = tensor.cpu().clone()
    tensors["format_version"] = torch.tensor(FORMAT_VERSION)
    tensors["weights"] = weights_digest(network)
    tensors["slots"] = torch.tensor(len(banks[0].credit))
    tensors["documents"] = json_tensor(documents)
    write_safetensors(path, tensors)


def load_banks(
    path: Path, network: MemoryNetwork, slots: int | None
) -> tuple[list[LongTermMemory], dict[str, Remembered]]:
    """Return banks of `slots` slots, by default as many as they had, and their documents by digest."""
    if path.is_dir() or path.suffix == ".ckpt":
        saved = _from_checkpoint(network, path)
    else:
        saved = _from_file(network, path)
    if slots is None:
        slots = saved.slots
    used = len(saved.tensors["0.credit"])
    if slots < used:
        raise UserError(f"{path} uses {used:,} slots, so it does not fit {slots:,}. Raise reading_slots (--slots).")
    expected = nn.ModuleList(network.empty_banks(used)).state_dict()
    check_tensors(saved.tensors, expected, path, "Use another copy.")
    banks = network.empty_banks(slots)
    for key, buffer in nn.ModuleList(banks).state_dict().items():
        tensor = saved.tensors[key]
        buffer[: len(tensor)] = tensor
    return banks, saved.documents


def _from_checkpoint(network: MemoryNetwork, path: Path) -> _SavedBanks:
    """Take the training banks. A checkpoint lists no documents."""
    checkpoint = read_checkpoint(path)
    check_header(checkpoint, "memory_lm", path)
    state = {key: tensor for key, tensor in checkpoint["state_dict"].items() if key.startswith("network.")}
    check_tensors(state, network.state_dict(prefix="network."), path)
    parameters = dict(network.named_parameters())
    saved_parameters = {key: state[f"network.{key}"] for key in parameters}
    if fingerprint(saved_parameters) != fingerprint(parameters):
        raise _other_weights(path)
    names = {module: name for name, module in network.named_modules(prefix="network")}
    tensors = {}
    for number, bank in enumerate(network.banks):
        for key in bank.state_dict():
            tensors[f"{number}.{key}"] = state[f"{names[bank]}.{key}"]
    return _SavedBanks(tensors, len(tensors["0.credit"]), {})


def _from_file(network: MemoryNetwork, path: Path) -> _SavedBanks:
    require_real_file(path)
    try:
        tensors = read_safetensors(path)
    except UserError as error:
        raise damaged(path) from error
    if "datastore_version" in tensors:
        raise UserError(f"{path} is the memory of a KNNLM. Give the model that it was made with.")
    if not {"format_version", "weights", "slots", "0.credit"} <= tensors.keys():
        raise damaged(path)
    version = int(tensors.pop("format_version"))
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, which is newer than this litloom. Upgrade it.")
    if not torch.equal(tensors.pop("weights"), weights_digest(network)):
        raise _other_weights(path)
    slots = int(tensors.pop("slots"))
    documents = {}
    if "documents" in tensors:  # Format 1 lists none.
        try:
            listed = json_value(tensors.pop("documents"))
            documents = {digest: Remembered(*values) for digest, values in listed.items()}
        except (ValueError, TypeError, AttributeError) as error:
            raise damaged(path) from error
    return _SavedBanks(tensors, slots, documents)


def _other_weights(path: Path) -> UserError:
    return UserError(f"{path} was made with other weights, so its keys mean nothing here. Read the text again.")
