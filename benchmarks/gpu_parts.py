"""The measurements of gpu_check.py, which runs each as a process: gpu_parts.py PART BATCH."""

import gc
import json
import math
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import world_setup
from lightning.pytorch import Callback, Trainer
from measure import DEVICE, QUIET_TRAINER, real_or_tiny, rounded, seconds, synchronize
from torch.utils.data import DataLoader
from world_setup import GRID

from litloom.lit_models import LatentEncoder, WorldModel
from litloom.lit_models.core.training.blocks import checkpoint_activations, compile_blocks
from litloom.lit_models.encoding.wan import WanCodec
from litloom.lit_models.video_vae.wan_weights import WAN22
from litloom.lit_models.world.batch import InputSpec
from litloom.lit_models.world.data.summary import DataSummary
from litloom.lit_models.world.inference.decoding import FrameDecoder

SMALL_NETWORK = {"num_layers": 2, "num_attention_heads": 1, "attention_head_dim": 16, "ffn_dim": 16, "text_dim": 8}
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}
"""Dense bf16, from NVIDIA's data sheets."""


def report(name: str, measure: Callable[[], dict]) -> None:
    """Print each result at once, since a later one may end the process."""
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        found = measure()
        found["peak_gib"] = None
        if DEVICE.type == "cuda":
            found["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    except Exception:
        found = {"error": traceback.format_exc()[-1500:]}
    print(json.dumps({name: rounded(found)}), flush=True)


def warm_seconds(work: Callable[[], object]) -> float:
    seconds(work)
    return seconds(work)


def world(lora_rank: int | None = None) -> tuple[WorldModel, int, int]:
    """The model, its clips' length and its text's width. Without LoRA the blocks are in bf16, as FSDP2 gathers them."""
    dtype = torch.float32 if lora_rank else torch.bfloat16
    sizes = real_or_tiny({}, SMALL_NETWORK)
    with torch.device("meta"):
        model, data = world_setup.full_preset(sizes, lora_rank=lora_rank)
        text_dim = model.network.init_args["text_dim"]
        model.network.adapt(InputSpec(48, action_labels=True, cameras=True))
    model.network.blocks.to(dtype)
    for parameter in model.network.to_empty(device=DEVICE).parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    model.to(DEVICE).adapt(DataSummary(InputSpec(48, action_labels=True, cameras=True, text_dim=text_dim)))
    model.network.blocks.to(DEVICE, dtype)
    frames = real_or_tiny(data["clip_frames"], 8)
    return model, frames, text_dim


def vae() -> WanCodec:
    from diffusers import AutoencoderKLWan

    with DEVICE:
        network = AutoencoderKLWan(**WAN22, base_dim=real_or_tiny(160, 2), decoder_base_dim=real_or_tiny(256, 2))
    return WanCodec(network.config, network.cpu().state_dict(), "random")


def peak_tflops() -> dict[str, float | str]:
    """The data sheet's, or for another device what a large matrix product reaches."""
    if DEVICE.type == "cuda":
        for model, listed in PEAK_TFLOPS.items():
            if model in torch.cuda.get_device_name():
                return {"peak_tflops": listed, "peak_is": "the data sheet's"}
    side = real_or_tiny(8192, 256)
    matrix = torch.randn(side, side, device=DEVICE, dtype=torch.bfloat16)
    taken = warm_seconds(lambda: matrix @ matrix)
    return {"peak_tflops": 2 * side**3 / taken / 1e12, "peak_is": "measured"}


def needed_flops(model: WorldModel, frames: int) -> float:
    """One clip's, forward and backward, with each frame once clean and once noisy. Recomputing is not counted."""
    network = model.network
    chunking = model.chunking
    height, width = GRID
    frame_tokens = height * width // network.patch_size**2
    chunk_tokens = chunking.size * frame_tokens

    matrix_flops = 0
    for name, parameter in network.blocks[0].named_parameters():
        reads_text = "attn2.to_k" in name or "attn2.to_v" in name
        if parameter.ndim == 2 and not reads_text:
            matrix_flops += 2 * parameter.numel()

    noisy_chunks = range(frames // chunking.size)
    clean_chunks = noisy_chunks[:-1]
    block_flops = 0
    for number in (*clean_chunks, *noisy_chunks):
        keys = (1 + min(number, chunking.window)) * chunk_tokens
        attention_flops = 8 * network.width * keys
        block_flops += chunk_tokens * (matrix_flops + attention_flops)
    return 3 * len(network.blocks) * block_flops


def train(size: int, compiled: bool = False) -> None:
    """Forward and backward passes. The optimiser's state fits only when it is sharded, so its step is left out."""
    model, frames, text_dim = world()
    peak = peak_tflops()
    checkpoint_activations(model.network)
    if compiled:
        if DEVICE.type == "cpu":  # Inductor's C++ does not compile where two bf16 biases share a gradient.
            model.network.float()
        compile_blocks(model.network)
    print(json.dumps({"batch": size, "latent_frames": frames} | peak), flush=True)

    # Only a compiled step has to be warmed up at its full size.
    warm_up_size = size if compiled else 1
    warm_ups = world_setup.steps(model, world_setup.clip(frames, warm_up_size, GRID, text_dim), bf16=True)
    steps = world_setup.steps(model, world_setup.clip(frames, size, GRID, text_dim), bf16=True)

    def measure(name: str) -> dict:
        model.zero_grad()
        warm_ups[name]()
        taken = seconds(steps[name])
        if not all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None):
            raise FloatingPointError("a gradient is not finite")
        share = size * needed_flops(model, frames) / taken / 1e12 / peak["peak_tflops"]
        return {"seconds": taken, "share_of_peak_flops": share}

    for name in steps:
        report(name, partial(measure, name))


def lora(size: int) -> None:
    model, frames, text_dim = world(lora_rank=32)
    checkpoint_activations(model.network)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    step = world_setup.steps(model, world_setup.clip(frames, size, GRID, text_dim), bf16=True)["layerwise"]

    def update() -> None:
        step()
        optimizer.step()
        optimizer.zero_grad()

    report("update", lambda: {"seconds": warm_seconds(update)})


class UpdateTimer(Callback):
    """Keeps each update's seconds and logged values."""

    def __init__(self) -> None:
        self.updates: list[dict[str, float]] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        synchronize()
        logged = {key: value.item() for key, value in trainer.callback_metrics.items()}
        self.updates.append({"seconds": time.perf_counter() - self.start, **logged})


def distill(size: int) -> None:
    """Whole updates of `distill/full` with LoRA: two of the first stage, one of the critic, and one of both."""
    schedule = {"consistency_steps": 2, "critic_updates": 2}
    model, data = world_setup.full_distiller(real_or_tiny({}, SMALL_NETWORK), lora_rank=32, **schedule)
    inputs = InputSpec(48, action_labels=True, cameras=True, text_dim=model.network.init_args["text_dim"])
    with torch.device("meta"):
        model.network.adapt(inputs)
    for parameter in model.network.to_empty(device=DEVICE).parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    model.adapt(DataSummary(inputs))
    batch = world_setup.clip(real_or_tiny(data["clip_frames"], 8), size, GRID, inputs.text_dim, "cpu")
    timer = UpdateTimer()
    trainer = Trainer(
        accelerator=DEVICE.type,
        devices=1,
        precision="bf16-mixed",
        max_steps=4,
        callbacks=[timer],
        enable_model_summary=False,
        **QUIET_TRAINER,
    )

    def measure() -> dict:
        trainer.fit(model, DataLoader([batch] * 4, batch_size=None))
        _, consistency, critic, both = timer.updates
        if not all(math.isfinite(value) for update in timer.updates for value in update.values()):
            raise FloatingPointError("a loss or a gradient is not finite")
        return {
            "consistency_seconds": consistency["seconds"],
            "critic_seconds": critic["seconds"],
            "critic_and_student_seconds": both["seconds"],
        }

    report("updates", measure)


@torch.inference_mode()
def cache(_: int) -> None:
    """The encoder alone, on frames that are already decoded, in the batches that `litloom cache` makes."""
    codec = vae()
    height, width = GRID
    frames = torch.rand(real_or_tiny(65, 17), 3, 16 * height, 16 * width, device=DEVICE) * 2 - 1
    starts = [0, *range(17, len(frames), 16)]

    def measure(mode: str, precision: str) -> dict:
        encoder = LatentEncoder(codec, precision).to(DEVICE)

        def encode() -> None:
            for start, some in zip(starts, frames.tensor_split(starts[1:]), strict=True):
                batch = {"frames": some, "mode": mode, "start": start}
                encoder.predict_step(batch, 0).cpu()
                if mode == "clip":
                    encoder.lone_latents(batch).cpu()

        return {"frames_per_second": len(frames) / warm_seconds(encode)}

    for mode in ("clip", "frames"):
        for precision in ("32", "bf16"):
            report(f"{mode}_{precision}", partial(measure, mode, precision))


@torch.no_grad()
def rollout(_: int) -> None:
    """Two chunks with the preset's steps and guidance in bf16, decoded by the VAE."""
    model, _, text_dim = world()
    codec = vae().to(DEVICE)
    batch = world_setup.clip(8, 1, GRID, text_dim)

    def pictures(steps: int | None) -> int:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            chunks = model.eval().rollout(batch["video"][:, :1], 8, batch, steps)
            latents = torch.cat(list(chunks), dim=1)
        return FrameDecoder(codec, causal=True)(latents).shape[1] - 1

    def measure(steps: int) -> dict:
        count = pictures(1)  # This also warms up.
        return {"frames_per_second": count / seconds(partial(pictures, steps))}

    for steps in (4, model.options.sampling_steps):
        report(f"steps_{steps}", partial(measure, steps))


PARTS = {
    "train": train,
    "train_compiled": partial(train, compiled=True),
    "lora": lora,
    "distill": distill,
    "cache": cache,
    "rollout": rollout,
}

if __name__ == "__main__":
    part, batch_size = sys.argv[1:]
    PARTS[part](int(batch_size))
