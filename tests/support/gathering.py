"""What each of four ranks runs to check `gather`."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from litloom.lit_models.core.distributed.tensors import gather


def gather_every_shape(_):
    dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]))
    for sizes, placements in ((4,), [Shard(0)]), ((2, 2), [Replicate(), Shard(0)]):
        mesh = init_device_mesh("cpu", sizes)
        for shape in (1,), (5,), (8, 3), (1, 4, 2), (7, 2, 3), (0, 3):
            for dtype in torch.float32, torch.bfloat16:
                whole = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
                sharded = distribute_tensor(whole, mesh, placements, src_data_rank=None)
                torch.testing.assert_close(gather(sharded), whole, rtol=0, atol=0)
    dist.barrier()
