"""What compiling, bf16, the fused optimiser and channels-last gain on each `demo` preset's update, over float32."""

import json
import statistics
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from bare import Loop
from lightning.pytorch import Callback
from measure import DEMOS, DEVICE, seconds
from torch._dynamo.utils import counters

from litloom.cli import main as litloom
from litloom.lit_models.core import optimizer
from litloom.lit_models.core.training.blocks import compile_blocks

BATCHES, SECONDS = 4, 8
PUBLISHED_VAE = {"class_path": "CausalAutoencoder", "init_args": {"widths": [32, 64, 64], "groups": 8}}
RUNS = {name: DEMOS[name] for name in ("video_vae", "world", "memory_lm", "detector")}
RUNS["causal_vae"] = *DEMOS["video_vae"], "--model.network", json.dumps(PUBLISHED_VAE), "--data.batch_size", 1


class Capture(Callback):
    def on_train_start(self, trainer, module) -> None:
        Capture.batches, Capture.loops = [], {name: Loop(module) for name in ("plain", *OPTIONS)}

    def on_train_batch_start(self, trainer, module, batch, batch_idx) -> None:
        Capture.batches.append(batch)


def compiled(loop: Loop):
    for network in (
        (loop.network.encoder, loop.network.decoder) if loop.module.pipeline == "video_vae" else [loop.network]
    ):
        compile_blocks(network)
    return nullcontext


def bf16(loop: Loop):
    return lambda: torch.autocast(DEVICE.type, torch.bfloat16)


def unfused(loop: Loop):
    fused = optimizer.adamw
    return lambda: patch.object(optimizer, "adamw", lambda *a, **k: fused(*a, **k | {"fused": False, "foreach": False}))


def channels_last(loop: Loop):
    if loop.module.pipeline != "video_vae":
        return None
    for parameter in (p for p in loop.network.parameters() if p.ndim > 3):
        layout = torch.channels_last if parameter.ndim == 4 else torch.channels_last_3d
        for tensor in (parameter, *(t for t in loop.optimizer.state[parameter].values() if t.ndim)):
            tensor.data = tensor.data.contiguous(memory_format=layout)
    return nullcontext


OPTIONS = {option.__name__: option for option in (compiled, bf16, unfused, channels_last)}


def speedup(context, loop: Loop, plain: Loop, warm_up: int) -> tuple[float, float]:
    """The median over turns that the two take on the same batches, and how long the first passes took."""

    def turn(batch) -> tuple[float, float]:
        step = loop.prepare(batch)
        with context():
            ours = seconds(step)
        return ours, seconds(plain.prepare(batch))

    first, turns = sum(turn(batch)[0] for batch in Capture.batches[:warm_up]), []
    while sum(map(sum, turns)) < SECONDS:
        turns.append(turn(Capture.batches[len(turns) % BATCHES]))
    return round(statistics.median(theirs / ours for ours, theirs in turns), 2), round(first)


def main(work: Path) -> None:
    figures = {}
    for name, flags in RUNS.items():
        short = "--trainer.max_steps", BATCHES, "--trainer.limit_val_batches", 0
        litloom(
            [
                "fit",
                *flags,
                *short,
                "--trainer.default_root_dir",
                work / name,
                "--trainer.callbacks+",
                "__main__.Capture",
            ]
        )
        figures[name] = own = {}
        for option, turn_on in OPTIONS.items():
            if name == "causal_vae" and option in ("compiled", "bf16") and DEVICE.type == "cpu":
                continue  # Either would take a CPU longer than all the rest.
            if context := turn_on(Capture.loops[option]):
                warm_up = BATCHES if option == "compiled" else 1
                own[option], first = speedup(context, Capture.loops[option], Capture.loops["plain"], warm_up)
                own |= {"compiling_seconds": first} if option == "compiled" else {}
        own["fused"] = round(1 / own.pop("unfused"), 2)
        print(name, own, flush=True)
    print(json.dumps({"device": DEVICE.type, "graph_breaks": sum(counters["graph_break"].values()), **figures}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
