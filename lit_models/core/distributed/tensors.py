"""Converting between a whole tensor and its FSDP2 shards."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard, distribute_tensor


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.to_local()


def gather(tensor: Tensor) -> Tensor:
    """All-gather a sharded tensor, which every rank must call. A plain tensor is returned unchanged."""
    if not isinstance(tensor, DTensor):
        return tensor
    *outer, inner = tensor.placements
    is_sharded_by_rows = inner == Shard(0) and all(placement.is_replicate() for placement in outer)
    if tensor.device.type == "cpu" and is_sharded_by_rows:
        return _gather_over_gloo(tensor)
    return tensor.full_tensor()


def _gather_over_gloo(tensor: DTensor) -> Tensor:
    """`full_tensor` now and then corrupts the heap under gloo, as of torch 2.14.

    Gloo's two threads each store the name of their latest collective in one string, without a lock. The name of the
    coalesced all-gather that `full_tensor` uses is long enough to be on the heap, and that of a plain one is not.
    """
    mesh = tensor.device_mesh
    group = mesh.get_group(mesh.ndim - 1)
    rows = math.ceil(len(tensor) / group.size())
    own = tensor.to_local().detach().flatten()
    padded = own.new_zeros(rows * math.prod(tensor.shape[1:]))
    padded[: len(own)] = own
    shards = [torch.empty_like(padded) for _ in range(group.size())]
    dist.all_gather(shards, padded, group=group)
    return torch.cat(shards)[: tensor.numel()].view(tensor.shape)


def shard_like(tensor: Tensor, like: Tensor) -> Tensor:
    """Shard a full tensor that every rank holds in the same way as `like`, without communication."""
    if isinstance(like, DTensor) and not isinstance(tensor, DTensor):
        return distribute_tensor(tensor.detach(), like.device_mesh, like.placements, src_data_rank=None)
    return tensor
