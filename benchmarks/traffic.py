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
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from world_setup import clip, full_preset

from litloom.commands.reporting import reporting_errors
from litloom.lit_models import FSDP2Strategy

RANKS = 8
SIZES = {"num_attention_heads": 3, "ffn_dim": 1792, "text_dim": 512}


class Count(TorchDispatchMode, Callback):
    """A collective's bytes are those of the whole tensor. Each rank sends and receives 7/8 of them."""

    def __init__(self) -> None:
        super().__init__()
        self.operators, self.bytes, self.calls = 0, 0, {"gathers": Counter(), "reductions": Counter()}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.name()
        if name in ("c10d::_allgather_base_", "c10d::_reduce_scatter_base_"):
            whole = max(args[:2], key=torch.numel)
            self.calls["gathers" if "gather" in name else "reductions"][whole.numel()] += 1
            self.bytes += whole.nbytes
        elif name == "_c10d_functional::all_gather_into_tensor":
            self.bytes += result.nbytes
        self.operators += func.namespace == "aten" and not func.is_view
        return result

    def on_train_batch_start(self, *_) -> None:
        self.__enter__()

    def on_train_batch_end(self, trainer, module, *_) -> None:
        self.__exit__(None, None, None)
        assert not module.bad_updates, "the optimiser's step was skipped, and so not counted"


def update(held: bool = False, **changes) -> dict[str, float]:
    model, data = full_preset(SIZES, **changes)
    batch, count = clip(data["clip_frames"], grid=(2, 2), text_dim=SIZES["text_dim"], device="cpu"), Count()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    strategy = FSDP2Strategy(keep_gathered=held, reduce_once=held)
    ranks = {"accelerator": "cpu", "devices": RANKS, "strategy": strategy, "use_distributed_sampler": False}
    with reporting_errors():
        warnings.filterwarnings("ignore", ".*no `val_dataloader`")
        trainer = Trainer(
            max_steps=1, precision="bf16-mixed", callbacks=[count], enable_model_summary=False, **ranks, **quiet
        )
        trainer.fit(model, DataLoader([batch], batch_size=None))
    # The blocks are all of one size, which is the commonest.
    each = {kind: calls.most_common(1)[0][1] / len(model.network.blocks) for kind, calls in count.calls.items()}
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return each | {"bytes_per_parameter": count.bytes / parameters, "operators": count.operators}


if __name__ == "__main__":
    os.environ.update(LOCAL_RANK="0", WORLD_SIZE=str(RANKS))
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    figures, chunked = update(), update(layerwise=False)
    figures["operator_ratio"] = figures["operators"] / chunked["operators"]
    figures["muon_bytes_per_parameter"] = update(muon_lr=1e-5)["bytes_per_parameter"] - figures["bytes_per_parameter"]
    others = {"chunked": chunked, "chunked_held": update(held=True, layerwise=False), "lora": update(lora_rank=4)}
    figures |= {f"{name}_{key}": value for name, own in others.items() for key, value in own.items()}
    print(json.dumps({"ranks": RANKS} | {key: round(value, 3) for key, value in figures.items()}))
