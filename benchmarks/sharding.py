"""The bytes of parameters, gradients and optimiser state on each of two FSDP2 ranks, over DDP's."""

import json
import os
import socket
import tempfile
from pathlib import Path

import torch
from lightning.pytorch import Callback
from measure import DEMOS, NO_VALIDATION

from litloom.cli import main as litloom
from litloom.lit_models.core.distributed.tensors import local_shard

PIPELINES = "video_vae", "world", "memory_lm", "detector"
ACCELERATOR = "cuda" if torch.cuda.device_count() >= 2 else "cpu"


class Weigh(Callback):
    """Just before the optimiser steps, when all three exist. Storages are counted, so padding is too."""

    def on_before_optimizer_step(self, trainer, module, optimizer) -> None:
        tensors = list(module.parameters())
        tensors += [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
        for state in optimizer.state.values():
            tensors += state.values()
        storages = {}
        for tensor in tensors:
            storage = local_shard(tensor).untyped_storage()
            storages[storage.data_ptr()] = storage.nbytes()
        Path(trainer.default_root_dir, f"bytes-{trainer.global_rank}").write_text(str(sum(storages.values())))


def rank(number: int, port: int, work: Path) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2", LOCAL_RANK=str(number))
    torch.set_num_threads(1)
    for name in PIPELINES:
        for strategy in ("ddp", "fsdp"):
            where = "--trainer.accelerator", ACCELERATOR, "--trainer.devices", 2, "--trainer.strategy", strategy
            short = "--trainer.max_steps", 2, *NO_VALIDATION, "--trainer.enable_checkpointing", False
            own = "--trainer.default_root_dir", work / name / strategy, "--trainer.callbacks+", "sharding.Weigh"
            litloom(["fit", *DEMOS[name], *where, *short, *own])


def main(work: Path) -> None:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torch.multiprocessing.spawn(rank, (port, work), nprocs=2)

    def most(name: str, strategy: str) -> int:
        return max(int(path.read_text()) for path in (work / name / strategy).glob("bytes-*"))

    ratios = {name: round(most(name, "fsdp") / most(name, "ddp"), 4) for name in PIPELINES}
    print(json.dumps({"device": ACCELERATOR, "state_ratio": max(ratios.values()), "ratios": ratios}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
