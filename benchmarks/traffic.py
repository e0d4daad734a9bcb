"""What one FSDP2 update of `world/full` moves between 8 ranks, and how many operators it dispatches.

One process plays the first rank, with torch's fake process group. The depth, the clip and the recipe are the preset's.
The network is an eighth as wide and a frame is one token, which changes no count.
"""

import json
import os
import warnings
from collections import Counter

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from measure import QUIET_TRAINER, real_or_tiny
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from world_setup import clip, full_preset

from litloom.commands.reporting import reporting_errors
from litloom.lit_models import FSDP2Strategy

RANKS = 8
COLLECTIVES = {"c10d::_allgather_base_": "gathers", "c10d::_reduce_scatter_base_": "reductions"}
SIZES = real_or_tiny(
    {"num_attention_heads": 3, "ffn_dim": 1792, "text_dim": 512},
    {"num_attention_heads": 1, "ffn_dim": 32, "text_dim": 8, "num_layers": 2},
)


class Count(TorchDispatchMode, Callback):
    """A collective's bytes are those of the whole tensor. Each rank sends and receives 7/8 of them."""

    def __init__(self) -> None:
        super().__init__()
        self.operators = 0
        self.bytes = 0
        self.calls = {"gathers": Counter(), "reductions": Counter()}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if kwargs is None:
            kwargs = {}
        result = func(*args, **kwargs)
        name = func.name()
        if name in COLLECTIVES:
            whole = max(args[:2], key=torch.numel)
            self.calls[COLLECTIVES[name]][whole.numel()] += 1
            self.bytes += whole.nbytes
        elif name == "c10d::allgather_":
            (shards,) = args[0]
            self.bytes += sum(shard.nbytes for shard in shards)
        if func.namespace == "aten" and not func.is_view:
            self.operators += 1
        return result

    def on_train_batch_start(self, *_) -> None:
        self.__enter__()

    def on_train_batch_end(self, trainer, module, *_) -> None:
        self.__exit__(None, None, None)
        assert not module.bad_updates, "the optimiser's step was skipped, and so not counted"


def update(held: bool = False, **changes) -> dict[str, float]:
    model, data = full_preset(SIZES, **changes)
    frames = real_or_tiny(data["clip_frames"], 8)
    batch = clip(frames, grid=(2, 2), text_dim=SIZES["text_dim"], device="cpu")
    count = Count()
    quiet = {**QUIET_TRAINER, "enable_model_summary": False, "limit_val_batches": 0}
    strategy = FSDP2Strategy(keep_gathered=held, reduce_once=held)
    ranks = {"accelerator": "cpu", "devices": RANKS, "strategy": strategy, "use_distributed_sampler": False}
    with reporting_errors():
        warnings.filterwarnings("ignore", ".*no `val_dataloader`")
        trainer = Trainer(max_steps=1, precision="bf16-mixed", callbacks=[count], **ranks, **quiet)
        trainer.fit(model, DataLoader([batch], batch_size=None))
    figures = {}
    for kind, calls_by_size in count.calls.items():
        # The blocks are all of one size, which is the commonest.
        figures[kind] = max(calls_by_size.values()) / len(model.network.blocks)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    figures["bytes_per_parameter"] = count.bytes / parameters
    figures["operators"] = count.operators
    return figures


def main() -> None:
    os.environ.update(LOCAL_RANK="0", WORLD_SIZE=str(RANKS))
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    figures = update()
    chunked = update(layerwise=False)
    muon = update(muon_lr=1e-5)
    figures["operator_ratio"] = figures["operators"] / chunked["operators"]
    figures["muon_bytes_per_parameter"] = muon["bytes_per_parameter"] - figures["bytes_per_parameter"]
    others = {"chunked": chunked, "chunked_held": update(held=True, layerwise=False), "lora": update(lora_rank=4)}
    for name, own in others.items():
        for key, value in own.items():
            figures[f"{name}_{key}"] = value
    figures = {key: round(value, 3) for key, value in figures.items()}
    print(json.dumps({"ranks": RANKS, **figures}))


if __name__ == "__main__":
    main()
