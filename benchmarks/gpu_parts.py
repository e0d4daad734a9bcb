"""The measurements of gpu_check.py, which runs each as a process: gpu_parts.py PART BATCH [tiny]."""

import gc
import json
import sys
import traceback
from collections.abc import Callable
from functools import partial

import torch
import world_setup
from measure import DEVICE, seconds

from litloom.lit_models import LatentEncoder, WorldModel
from litloom.lit_models.core.training.blocks import checkpoint_activations, compile_blocks
from litloom.lit_models.encoding.wan import WanCodec
from litloom.lit_models.video_vae.wan_weights import WAN22
from litloom.lit_models.world.batch import InputSpec
from litloom.lit_models.world.data.summary import DataSummary
from litloom.lit_models.world.inference.decoding import FrameDecoder

TINY = "tiny" in sys.argv[3:]
GRID = (2, 4) if TINY else (10, 20)
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}
"""Dense bf16, from NVIDIA's data sheets."""


def report(name: str, measure: Callable[[], dict]) -> None:
    """Print each result at once, since a later one may end the process."""
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        found = measure() | {"peak_gib": torch.cuda.max_memory_allocated() / 2**30 if DEVICE.type == "cuda" else None}
    except Exception:
        found = {"error": traceback.format_exc()[-1500:]}
    print(
        json.dumps({name: {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in found.items()}}), flush=True
    )


def warm_seconds(work: Callable[[], object]) -> float:
    seconds(work)
    return seconds(work)


def world(lora_rank: int | None = None) -> tuple[WorldModel, int, int]:
    """The model, its clips' length and its text's width. Without LoRA the blocks are in bf16, as FSDP2 gathers them."""
    dtype = torch.float32 if lora_rank else torch.bfloat16
    sizes = {"num_layers": 2, "num_attention_heads": 1, "attention_head_dim": 16, "ffn_dim": 16, "text_dim": 8}
    with torch.device("meta"):
        model, data = world_setup.full_preset(sizes if TINY else {}, lora_rank=lora_rank)
        text_dim = model.network.init_args["text_dim"]
        model.network.adapt(InputSpec(48, action_labels=True, cameras=True))
    model.network.blocks.to(dtype)
    for parameter in model.network.to_empty(device=DEVICE).parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    model.to(DEVICE).adapt(DataSummary(InputSpec(48, action_labels=True, cameras=True, text_dim=text_dim)))
    model.network.blocks.to(DEVICE, dtype)
    return model, 8 if TINY else data["clip_frames"], text_dim


def vae() -> WanCodec:
    from diffusers import AutoencoderKLWan

    with DEVICE:
        network = AutoencoderKLWan(**WAN22, base_dim=2 if TINY else 160, decoder_base_dim=2 if TINY else 256)
    return WanCodec(network.config, network.cpu().state_dict(), "random")


def peak_tflops() -> dict[str, float | str]:
    """The data sheet's, or for another device what a large matrix product reaches."""
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else ""
    if listed := next((value for model, value in PEAK_TFLOPS.items() if model in name), None):
        return {"peak_tflops": listed, "peak_is": "the data sheet's"}
    matrix = torch.randn(side := 256 if TINY else 8192, side, device=DEVICE, dtype=torch.bfloat16)
    return {"peak_tflops": 2 * side**3 / warm_seconds(lambda: matrix @ matrix) / 1e12, "peak_is": "measured"}


def needed_flops(model: WorldModel, frames: int) -> float:
    """One clip's, forward and backward, with each frame once clean and once noisy. Recomputing is not counted."""
    network, chunking, tokens = model.network, model.chunking, GRID[0] * GRID[1] // model.network.patch_size**2
    matrices = (
        p
        for name, p in network.blocks[0].named_parameters()
        if p.ndim == 2 and "attn2.to_k" not in name and "attn2.to_v" not in name
    )
    per_token, chunks = 2 * sum(p.numel() for p in matrices), range(frames // chunking.size)
    keys = [(1 + min(number, chunking.window)) * chunking.size * tokens for number in (*chunks[:-1], *chunks)]
    return 3 * len(network.blocks) * chunking.size * tokens * sum(per_token + 8 * network.width * n for n in keys)


def train(size: int, compiled: bool = False) -> None:
    """Forward and backward passes. The optimiser's state fits only when it is sharded, so its step is left out."""
    (model, frames, text_dim), peak = world(), peak_tflops()
    checkpoint_activations(model.network)
    if compiled:
        if DEVICE.type == "cpu":  # Inductor's C++ does not compile where two bf16 biases share a gradient.
            model.network.float()
        compile_blocks(model.network)
    print(json.dumps({"batch": size, "latent_frames": frames} | peak), flush=True)

    # Only a compiled step has to be warmed up at its full size.
    clips = (world_setup.clip(frames, count, GRID, text_dim) for count in (size if compiled else 1, size))
    warm_ups, steps = (world_setup.steps(model, clip, bf16=True) for clip in clips)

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
    report("update", lambda: {"seconds": warm_seconds(lambda: (step(), optimizer.step(), optimizer.zero_grad()))})


@torch.inference_mode()
def cache(_: int) -> None:
    """The encoder alone, on frames that are already decoded, in the batches that `litloom cache` makes."""
    codec, frames = vae(), torch.rand(17 if TINY else 65, 3, 16 * GRID[0], 16 * GRID[1], device=DEVICE) * 2 - 1

    def measure(mode: str, precision: str) -> dict:
        encoder, starts = LatentEncoder(codec, precision).to(DEVICE), [0, *range(17, len(frames), 16)]

        def encode() -> None:
            for start, some in zip(starts, frames.tensor_split(starts[1:]), strict=True):
                encoder.predict_step(batch := {"frames": some, "mode": mode, "start": start}, 0).cpu()
                if mode == "clip":
                    encoder.lone_latents(batch).cpu()

        return {"frames_per_second": len(frames) / warm_seconds(encode)}

    for mode in ("clip", "frames"):
        for precision in ("32", "bf16"):
            report(f"{mode}_{precision}", partial(measure, mode, precision))


@torch.no_grad()
def rollout(_: int) -> None:
    """Two chunks with the preset's steps and guidance in bf16, decoded by the VAE."""
    (model, _, text_dim), codec = world(), vae().to(DEVICE)
    batch = world_setup.clip(8, 1, GRID, text_dim)

    def pictures(steps: int | None) -> int:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            latents = torch.cat(list(model.eval().rollout(batch["video"][:, :1], 8, batch, steps)), dim=1)
        return FrameDecoder(codec, causal=True)(latents).shape[1] - 1

    def measure(steps: int) -> dict:
        return {"frames_per_second": pictures(1) / seconds(partial(pictures, steps))}

    for steps in (4, model.options.sampling_steps):
        report(f"steps_{steps}", partial(measure, steps))


if __name__ == "__main__":
    parts = {"train": train, "train_compiled": partial(train, compiled=True), "cache": cache, "rollout": rollout}
    (parts | {"lora": lora})[sys.argv[1]](int(sys.argv[2]))
