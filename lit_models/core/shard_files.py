"""A checkpoint as a folder: each rank's part of the sharded tensors in a file of its own, and an index of the rest.

`torch.distributed.checkpoint` writes in place and keeps its index as a pickle, so it is neither safe from a kill nor
safe to open.
"""

import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from .atomic import save_torch_file

INDEX = "index.pt"
"""The checkpoint with an empty meta tensor for each sharded one, and under `shards` the names of the ranks' files."""


class Joined(Tensor):
    """The concatenation of memory-mapped shards, made anew for each use so that no more than one is ever in memory."""

    shards: list[Tensor]

    def __new__(cls, shards: list[Tensor]) -> Self:
        shape = sum(map(len, shards)), *shards[0].shape[1:]
        joined: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=shards[0].dtype)
        joined.shards = shards
        return joined

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy()

    def tolist(self) -> Any:
        return self.clone().tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda joined: torch.cat(joined.shards), (args, kwargs or {}))
        return func(*args, **kwargs)


def read_folder(folder: Path, read: Callable[[Path], Any]) -> dict[str, Any]:
    """The checkpoint as one process would have written it."""
    index = read(folder / INDEX)
    shards = zip(*(read(folder / Path(name).name) for name in index.pop("shards")), strict=True)
    return apply_to_collection(index, Tensor, lambda tensor: Joined(list(next(shards))) if tensor.is_meta else tensor)


def write_folder(checkpoint: dict[str, Any], path: Path) -> None:
    """Every rank calls this. The new files go beside the old ones, and replacing the index is what switches over."""
    own: list[Tensor] = []

    def take(tensor: DTensor) -> Tensor:
        own.append(tensor.to_local().detach())
        return torch.empty(0, device="meta")

    index, rank = apply_to_collection(checkpoint, DTensor, take), dist.get_rank()
    choice = [uuid.uuid4().hex[:8], path if path.is_dir() else path.with_name(f".{path.name}.partial")]
    dist.broadcast_object_list(choice)
    folder, names = Path(str(choice[1])), [f"{choice[0]}-rank-{number}.pt" for number in range(dist.get_world_size())]
    try:
        _on_all_ranks(lambda: save_torch_file(own, folder / names[rank]))
        _on_all_ranks(lambda: None if rank else save_torch_file(index | {"shards": names}, folder / INDEX))
    except OSError:
        (folder / names[rank]).unlink(missing_ok=True)
        raise
    if rank == 0:
        _keep_only(folder, names)
        if folder != path:
            _put_in_place(folder, path)


def write_into_folder(checkpoint: dict[str, Any], folder: Path) -> None:
    """Replace a sharded checkpoint by a whole one. No file can take a folder's place in one step."""
    save_torch_file(checkpoint | {"shards": []}, folder / INDEX)
    _keep_only(folder, [])


def remove(path: Path) -> None:
    """Delete a checkpoint of either kind, such that no part of a folder is left under its name."""
    if path.is_dir():
        hidden = path.rename(path.with_name(f".{uuid.uuid4().hex}.partial"))
        shutil.rmtree(hidden, ignore_errors=True)  # NFS keeps a file for as long as it is mapped.
    else:
        path.unlink(missing_ok=True)


def _on_all_ranks(write: Callable[[], None]) -> None:
    """A disk that is full for one rank fails the save on all."""
    errors: list[OSError | None] = [None] * dist.get_world_size()
    try:
        write()
        dist.all_gather_object(errors, None)
    except OSError as error:
        dist.all_gather_object(errors, OSError(error.errno, error.strerror, error.filename))
    for failure in filter(None, errors):
        raise failure


def _keep_only(folder: Path, names: list[str]) -> None:
    for file in (*folder.glob("*-rank-*.pt"), *folder.glob(".*.partial")):
        if file.name not in names:
            file.unlink(missing_ok=True)


def _put_in_place(folder: Path, path: Path) -> None:
    """A single file in the way steps aside under a name that `--ckpt_path last` would find."""
    aside = path.with_stem(f"{path.stem}-previous")
    if path.exists():
        path.replace(aside)
    folder.rename(path)
    aside.unlink(missing_ok=True)
