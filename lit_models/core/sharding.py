"""FSDP2: sharding a network, and a strategy whose checkpoints open anywhere."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from .blocks import repeated_blocks
from .checkpoint import AtomicCheckpointIO
from .errors import UserError
from .internals import set_data_parallel_size
from .shard_files import write_folder


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gather(tensor: Tensor) -> Tensor:
    """The whole tensor. For a sharded one, every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(tensor: Tensor, like: Tensor) -> Tensor:
    """Cut a whole tensor that every rank holds as `like` is cut, without communication."""
    if isinstance(like, DTensor) and not isinstance(tensor, DTensor):
        return distribute_tensor(tensor.detach(), like.device_mesh, like.placements, src_data_rank=None)
    return tensor


def shard(networks: Iterable[nn.Module], mesh: DeviceMesh) -> None:
    """Shard each network's repeated blocks, then the rest of it."""
    if mesh["tensor_parallel"].size() > 1:
        raise UserError(
            "This mesh is tensor parallel, so nothing would be sharded or synchronised. Use --trainer.strategy fsdp, "
            "or ModelParallelStrategy(data_parallel_size=<all ranks>, tensor_parallel_size=1)."
        )
    for network in networks:
        for unit in (*repeated_blocks(network), network):
            if not isinstance(unit, FSDPModule):
                fully_shard(unit, mesh=mesh["data_parallel"], reshard_after_forward=True)


class FSDP2Strategy(ModelParallelStrategy):
    """Shards parameters, gradients and optimiser state over all ranks; `--trainer.strategy fsdp`.

    Its checkpoints open on any number of devices, so a run can move between one device, DDP and FSDP2.

    Args:
        sharded: Each rank writes its own part of a checkpoint, which is then a folder. Otherwise it is the
            single file that one process would write, for which rank 0 needs host memory for the whole state.
    """

    def __init__(self, sharded: bool = False) -> None:
        super().__init__(tensor_parallel_size=1, save_distributed_checkpoint=False)
        self.sharded = sharded
        self.checkpoint_io = AtomicCheckpointIO()

    def setup_environment(self) -> None:
        set_data_parallel_size(self, self.num_nodes * self.num_processes)
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        # Weights that were first gathered in inference mode could not be trained afterwards.
        trainer.fit_loop.epoch_loop.val_loop.inference_mode = False
        super().setup(trainer)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return self._to_rank_zero(self.lightning_module.state_dict())

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return self._to_rank_zero(optimizer.state_dict())

    def _to_rank_zero(self, state: dict[str, Any]) -> dict[str, Any]:
        def collect(tensor: Tensor) -> Tensor | None:
            whole = gather(tensor)
            return whole.cpu() if self.is_global_zero else None

        return state if self.sharded else apply_to_collection(state, Tensor, collect)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if self.sharded:
            write_folder(checkpoint, Path(self.broadcast(filepath)))
        else:
            Strategy.save_checkpoint(self, checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        return Strategy.load_checkpoint(self, checkpoint_path, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        ours = self.lightning_module.state_dict()
        state = {key: shard_like(tensor, ours.get(key, tensor)) for key, tensor in checkpoint["state_dict"].items()}
        self.lightning_module.load_state_dict(state, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(state)
            for parameter, moments in optimizer.state.items():
                for name, moment in moments.items():
                    if isinstance(moment, Tensor) and moment.shape == parameter.shape:
                        moments[name] = shard_like(moment, parameter)
