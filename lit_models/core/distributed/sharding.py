"""FSDP2: sharding a network, and a strategy whose checkpoints load on any number of devices."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from ..errors import UserError, require_at_least
from ..io.checkpoint import AtomicCheckpointIO
from ..io.shard_files import write_folder
from ..lightning.internals import set_data_parallel_size
from ..protocols import GathersInBf16, HasForwardMethods
from ..training.blocks import repeated_blocks
from .gathering import UNSHARDED_BYTES
from .tensors import gather, shard_like


def data_parallel_mesh(strategy: Strategy) -> DeviceMesh:
    """Return the data-parallel device mesh: one-dimensional, or [replicas,shards] for hybrid sharding."""
    mesh = strategy.device_mesh  # type: ignore[attr-defined]
    if mesh["tensor_parallel"].size() > 1:
        raise UserError(
            "This mesh is tensor parallel, so nothing would be sharded or synchronised. Use --trainer.strategy fsdp, "
            "or ModelParallelStrategy(data_parallel_size=<all ranks>, tensor_parallel_size=1)."
        )
    if isinstance(strategy, FSDP2Strategy) and strategy.hybrid_mesh is not None:
        return strategy.hybrid_mesh
    return mesh["data_parallel"]


def shard(networks: Iterable[Any], mesh: DeviceMesh, bf16: bool = False) -> None:
    """Shard each network's repeated blocks, then the rest of it.

    With `bf16`, a network that sets `gathers_in_bf16` all-gathers its blocks in bf16. Gradients are reduced in float32.
    """
    for network in networks:
        if isinstance(network, FSDPModule):
            continue
        blocks = [block for block in repeated_blocks(network) if not isinstance(block, FSDPModule)]
        policy = MixedPrecisionPolicy()
        UNSHARDED_BYTES[network] = sum(parameter.nbytes for parameter in network.parameters())
        if bf16 and _gathers_in_bf16(network):
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
            for block in blocks:
                UNSHARDED_BYTES[network] -= sum(2 * parameter.numel() for parameter in block.parameters())
        for block in blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        fully_shard(network, mesh=mesh, reshard_after_forward=True)
        for name in _forward_methods(network):
            register_fsdp_forward_method(network, name)


def _gathers_in_bf16(network: object) -> bool:
    return isinstance(network, GathersInBf16) and network.gathers_in_bf16


def _forward_methods(network: object) -> Sequence[str]:
    return network.forward_methods if isinstance(network, HasForwardMethods) else ()


def shard_for(trainer: Trainer, networks: Iterable[Any]) -> None:
    shard(networks, data_parallel_mesh(trainer.strategy), bf16=trainer.precision == "bf16-mixed")


def load_sharded(module: torch.nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Replace the module's tensors, which may be on the meta device, with copies of this rank's shards of `weights`."""
    ours = module.state_dict()
    parts = {}
    for key, tensor in weights.items():
        part = shard_like(tensor, ours[key])
        parts[key] = part.to(ours[key].dtype, copy=True)
    module.load_state_dict(parts, strict=False, assign=True)


class FSDP2Strategy(ModelParallelStrategy):
    """Shards parameters, gradients and optimiser state with FSDP2. Select it with `--trainer.strategy fsdp`.

    Its checkpoints load on any number of devices, so a run can move between one device, DDP and FSDP2.

    Args:
        sharded: If true, a checkpoint is a folder in which each rank writes its own shard. Otherwise it is an ordinary
            single file, and rank 0 needs enough host memory for the whole state.
        shard_over: Shard over `all` ranks, within each `node`, or within groups of this many ranks. The shards are
            replicated across nodes or groups (hybrid sharding).
        keep_gathered: All-gather the weights only once per batch, however many passes the batch takes. Each rank then
            holds the full weights.
        reduce_once: Reduce the gradients only once per update, however many batches and passes the update takes. Each
            rank then holds the full gradients, in float32.
    """

    def __init__(
        self,
        sharded: bool = False,
        shard_over: int | Literal["all", "node"] = "all",
        keep_gathered: bool = False,
        reduce_once: bool = False,
    ) -> None:
        super().__init__(tensor_parallel_size=1, save_distributed_checkpoint=False)
        if shard_over not in ("all", "node"):
            require_at_least(1, shard_over=shard_over)  # type: ignore[arg-type]
        self.sharded = sharded
        self.shard_over = shard_over
        self.keep_gathered = keep_gathered
        self.reduce_once = reduce_once
        self.hybrid_mesh: DeviceMesh | None = None
        self.checkpoint_io = AtomicCheckpointIO()

    def setup_environment(self) -> None:
        ranks = self.num_nodes * self.num_processes
        if self.shard_over == "all":
            size = ranks
        elif self.shard_over == "node":
            size = self.num_processes
        else:
            size = int(self.shard_over)
        if ranks % size:
            raise UserError(f"shard_over is {size}, which does not divide the {ranks} rank(s).")
        set_data_parallel_size(self, ranks)
        super().setup_environment()
        if size < ranks and self.hybrid_mesh is None:
            names = "replicate", "shard"
            self.hybrid_mesh = init_device_mesh(self.root_device.type, (ranks // size, size), mesh_dim_names=names)

    def setup(self, trainer: Trainer) -> None:
        # Weights that were first all-gathered in inference mode could not be trained afterwards.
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
            if self.is_global_zero:
                return whole.cpu()
            return None

        if self.sharded:
            return state
        return apply_to_collection(state, Tensor, collect)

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
