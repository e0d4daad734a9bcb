"""Sharded checkpoints: a folder with one file of tensor shards for each rank, and an index with everything else.

`torch.distributed.checkpoint` is not used because it writes in place and pickles its index. A killed job can corrupt
such a checkpoint, and loading one can run code.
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

from ..errors import UserError
from ..lightning.internals import changes_its_input, map_tensors, wrapper_tensor
from .atomic import save_torch_file

INDEX = "index.pt"
"""The checkpoint with a meta tensor in place of each sharded tensor, and the ranks' file names under `shards`."""


class ShardedOnDisk(Tensor):
    """A tensor whose memory-mapped shards are concatenated at each use, so only one full tensor is ever in memory."""

    shards: list[Tensor]

    def __new__(cls, shards: list[Tensor]) -> Self:
        rows = sum(len(shard) for shard in shards)
        shape = (rows, *shards[0].shape[1:])
        joined = wrapper_tensor(cls, shape, shards[0].dtype)
        joined.shards = shards
        return joined

    def to(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """Return a real, mutable tensor, because an optimiser keeps the result as its state."""
        return self.clone().to(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy()

    def tolist(self) -> Any:
        return self.clone().tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if changes_its_input(func) and isinstance(args[0], cls):
            raise RuntimeError("A sharded checkpoint's tensor cannot be changed. Clone it first.")
        args, kwargs = map_tensors(cls, lambda joined: torch.cat(joined.shards), (args, kwargs or {}))
        return func(*args, **kwargs)


def read_folder(folder: Path, read: Callable[[Path], Any]) -> dict[str, Any]:
    """Read a sharded checkpoint into the form that a single process would have saved."""
    index = read(folder / INDEX)
    names = index.pop("shards")
    try:
        by_rank = [read(folder / Path(name).name) for name in names]
    except UserError:
        if read(folder / INDEX)["shards"] == names:
            raise
        return read_folder(folder, read)  # The run saved a newer checkpoint while this one was read.
    by_tensor = zip(*by_rank, strict=True)

    def join(tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return ShardedOnDisk(list(next(by_tensor)))
        return tensor

    return apply_to_collection(index, Tensor, join)


def write_folder(checkpoint: dict[str, Any], path: Path) -> None:
    """Write a sharded checkpoint from all ranks. New shards go beside the old ones until the index is replaced."""
    own: list[Tensor] = []
    shards = dist.get_world_size()  # If the shards are replicated, only the first replica writes.

    def take(tensor: DTensor) -> Tensor:
        nonlocal shards
        shards = tensor.device_mesh.shape[-1]
        own.append(tensor.to_local().detach())
        return torch.empty(0, device="meta")

    index = apply_to_collection(checkpoint, DTensor, take)
    rank = dist.get_rank()
    save_id, folder = _agree_on_destination(path)
    names = [f"{save_id}-rank-{number}.pt" for number in range(shards)]

    def write_shard() -> None:
        if rank < shards:
            save_torch_file(own, folder / names[rank])

    def write_index() -> None:
        if rank == 0:
            save_torch_file(index | {"shards": names}, folder / INDEX)

    try:
        _on_all_ranks(write_shard)
        _on_all_ranks(write_index)
    except OSError:
        if rank < shards:
            (folder / names[rank]).unlink(missing_ok=True)
        raise
    if rank == 0:
        remove_stale_shards(folder)
        if folder != path:
            _put_in_place(folder, path)


def _agree_on_destination(path: Path) -> tuple[str, Path]:
    """Return rank 0's id for this save, and its folder, which is hidden until it is complete unless it exists."""
    if path.is_dir():
        folder = path
    else:
        folder = path.with_name(f".{path.name}.partial")
    choice = [uuid.uuid4().hex[:8], str(folder)]
    dist.broadcast_object_list(choice)
    save_id, folder_name = choice
    return save_id, Path(folder_name)


def write_file(checkpoint: dict[str, Any], path: Path) -> None:
    """Write a single-file checkpoint, replacing any sharded checkpoint at that path."""
    if (path / INDEX).is_file():
        beside = path.with_stem(f"{path.stem}-next")
        save_torch_file(checkpoint, beside)
        _put_in_place(beside, path)
    else:
        save_torch_file(checkpoint, path)


def remove_stale_shards(folder: Path) -> None:
    """Delete the shards of earlier saves and of interrupted ones."""
    names = torch.load(folder / INDEX, "cpu", weights_only=True, mmap=True)["shards"]
    for file in (*folder.glob("*-rank-*.pt"), *folder.glob(".*.partial")):
        if file.name not in names:
            file.unlink(missing_ok=True)


def remove(path: Path) -> None:
    """Delete a checkpoint file or folder. A folder is renamed first, so that no partial one is left under its name."""
    if path.is_dir():
        hidden = path.rename(path.with_name(f".{uuid.uuid4().hex}.partial"))
        shutil.rmtree(hidden, ignore_errors=True)  # NFS keeps a file for as long as it is mapped.
    else:
        path.unlink(missing_ok=True)


def _on_all_ranks(write: Callable[[], None]) -> None:
    """Run `write` on every rank. If it fails on one, for example on a full disk, raise the error on all."""
    errors: list[OSError | None] = [None] * dist.get_world_size()
    try:
        write()
        dist.all_gather_object(errors, None)
    except OSError as error:
        dist.all_gather_object(errors, OSError(error.errno, error.strerror, error.filename))
    for failure in errors:
        if failure is not None:
            raise failure


def _put_in_place(new: Path, path: Path) -> None:
    """Replace `path`. A file and a folder cannot swap atomically, so the old one is first renamed.

    `--ckpt_path last` still finds it under its temporary name.
    """
    aside = path.with_stem(f"{path.stem}-previous")
    if path.exists():
        remove(aside)
        path.rename(aside)
    new.rename(path)
    remove(aside)
