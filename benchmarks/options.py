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
from measure import DEMOS, DEVICE, NO_VALIDATION, real_or_tiny, seconds
from torch._dynamo.utils import counters

from litloom.cli import main as litloom
from litloom.lit_models.core import optimizer
from litloom.lit_models.core.training.blocks import compile_blocks

BATCHES = real_or_tiny(4, 1)
SECONDS = real_or_tiny(8, 1e-6)
PUBLISHED_VAE = {"class_path": "CausalAutoencoder", "init_args": {"widths": [32, 64, 64], "groups": 8}}
RUNS = {name: DEMOS[name] for name in ("video_vae", "world", "memory_lm", "detector")}
RUNS["causal_vae"] = *DEMOS["video_vae"], "--model.network", json.dumps(PUBLISHED_VAE), "--data.batch_size", 1


class Capture(Callback):
    def on_train_start(self, trainer, module) -> None:
        Capture.batches = []
        Capture.loops = {name: Loop(module) for name in ("plain", *OPTIONS)}

    def on_train_batch_start(self, trainer, module, batch, batch_idx) -> None:
        Capture.batches.append(batch)


def compiled(loop: Loop):
    if loop.module.pipeline == "video_vae":
        compile_blocks(loop.network.encoder)
        compile_blocks(loop.network.decoder)
    else:
        compile_blocks(loop.network)
    return nullcontext


def bf16(loop: Loop):
    return lambda: torch.autocast(DEVICE.type, torch.bfloat16)


def unfused(loop: Loop):
    fused = optimizer.adamw

    def adamw(*args, **kwargs):
        kwargs.update(fused=False, foreach=False)
        return fused(*args, **kwargs)

    return lambda: patch.object(optimizer, "adamw", adamw)


def channels_last(loop: Loop):
    if loop.module.pipeline != "video_vae":
        return None
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    for parameter in loop.network.parameters():
        if parameter.ndim not in layouts:
            continue
        layout = layouts[parameter.ndim]
        moments = [tensor for tensor in loop.optimizer.state[parameter].values() if tensor.ndim > 0]
        for tensor in (parameter, *moments):
            tensor.data = tensor.data.contiguous(memory_format=layout)
    return nullcontext


OPTIONS = {option.__name__: option for option in (compiled, bf16, unfused, channels_last)}
"""Each changes a loop, and returns what makes the context that its steps run in, or None if it does not apply."""


def speedup(context, loop: Loop, plain: Loop, warm_up: int) -> tuple[float, float]:
    """The median over turns that the two take on the same batches, and how long the first passes took."""

    def turn(batch) -> tuple[float, float]:
        step = loop.prepare(batch)
        with context():
            ours = seconds(step)
        return ours, seconds(plain.prepare(batch))

    first = 0.0
    for batch in Capture.batches[:warm_up]:
        ours, _ = turn(batch)
        first += ours
    ratios = []
    elapsed = 0.0
    while elapsed < SECONDS:
        ours, theirs = turn(Capture.batches[len(ratios) % BATCHES])
        ratios.append(theirs / ours)
        elapsed += ours + theirs
    return round(statistics.median(ratios), 2), round(first)


def measure(name: str, work: Path) -> dict[str, float]:
    short = "--trainer.max_steps", BATCHES, *NO_VALIDATION
    own = "--trainer.default_root_dir", work / name, "--trainer.callbacks+", "__main__.Capture"
    litloom(["fit", *RUNS[name], *short, *own])
    plain = Capture.loops["plain"]
    figures = {}
    for option, turn_on in OPTIONS.items():
        if name == "causal_vae" and option in ("compiled", "bf16") and DEVICE.type == "cpu":
            continue  # Either would take a CPU longer than all the rest.
        loop = Capture.loops[option]
        context = turn_on(loop)
        if context is None:
            continue
        if option == "compiled":
            figures[option], figures["compiling_seconds"] = speedup(context, loop, plain, warm_up=BATCHES)
        else:
            figures[option], _ = speedup(context, loop, plain, warm_up=1)
    figures["fused"] = round(1 / figures.pop("unfused"), 2)
    return figures


def main(work: Path) -> None:
    figures = {}
    for name in RUNS:
        figures[name] = measure(name, work)
        print(name, figures[name], flush=True)
    graph_breaks = sum(counters["graph_break"].values())
    print(json.dumps({"device": DEVICE.type, "graph_breaks": graph_breaks, **figures}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
