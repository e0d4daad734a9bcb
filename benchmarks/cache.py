"""Caching against the plain way: the full-width Wan2.2 encoder with random weights, three real cameras, 160×320."""

import json
import shutil
import tempfile
from collections import deque
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from lightning.pytorch import Trainer
from measure import DEVICE, peak_bytes, sample, seconds
from torchvision.transforms.v2.functional import resize

from litloom.callbacks import CacheWriter
from litloom.cli import main as litloom
from litloom.commands.reporting import reporting_errors
from litloom.datamodules import EpisodeDataModule
from litloom.lit_models import LatentEncoder
from litloom.lit_models.video_vae.wan_weights import WAN22

VIEWS = ["video.base_view", "video.ego_view", "video.base_view_2"]
EPISODE, FRAMES, SHORT_FRAMES, BATCH = 2, 32, 16, 16
VIDEO, ROWS = "videos/chunk-000/{}/episode_000002.mp4", "data/chunk-000/episode_000002.parquet"


def shorten(source: Path, root: Path, frames: int) -> Path:
    """A copy of the data set with the episode's first frames, packet for packet."""
    shutil.copytree(source / "meta", root / "meta", copy_function=shutil.copyfile)
    (root / "meta").chmod(0o755)
    (root / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": EPISODE, "length": frames}))
    for name in (ROWS, *map(VIDEO.format, VIEWS)):
        (root / name).parent.mkdir(parents=True)
    pq.write_table(pq.read_table(source / ROWS).slice(0, frames), root / ROWS)
    for name in map(VIDEO.format, VIEWS):
        with av.open(str(source / name)) as old, av.open(str(root / name), "w") as new:
            stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
            for _, packet in zip(range(frames), old.demux(video=0), strict=False):
                packet.stream = stream
                new.mux(packet)
    return root


@torch.inference_mode()
def plain(vae: AutoencoderKLWan, root: Path) -> np.ndarray:
    """Decode the whole episode, resize, and call diffusers' `encode` on batches of lone frames."""
    views = []
    for view in VIEWS:
        with av.open(str(root / VIDEO.format(view))) as container:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        views.append(resize(torch.from_numpy(frames).permute(0, 3, 1, 2), [160, 320], antialias=True))
    head, left, right = views
    canvas = torch.cat([torch.cat([head, right], 3), torch.cat([left, torch.zeros_like(left)], 3)], 2)
    video = F.interpolate(canvas / 127.5 - 1, (160, 320), mode="bilinear")
    means = [
        vae.encode(batch[:, :, None].to(DEVICE, vae.dtype)).latent_dist.mode()[:, :, 0].float().cpu()
        for batch in video.split(BATCH)
    ]
    mean, std = (torch.tensor(WAN22[key]).view(-1, 1, 1) for key in ("latents_mean", "latents_std"))
    return ((torch.cat(means) - mean) / std).half().numpy()


def ours(vae: Path, root: Path, out: Path, precision: str) -> tuple[float, np.ndarray]:
    """As for the plain way, the clock starts with the weights loaded."""
    encoder = LatentEncoder(vae, precision).to(DEVICE)
    encoder.codec.encode_frames(torch.zeros(1, 3, 160, 320, device=DEVICE))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with reporting_errors():
        trainer = Trainer(devices=1, callbacks=[CacheWriter(out)], **quiet)
        data = EpisodeDataModule(root, VIEWS, batch_size=BATCH)
        taken = seconds(lambda: trainer.predict(encoder, datamodule=data, return_predictions=False))
    return taken, np.load(out / f"latents/episode_{EPISODE:06d}.npy")


def has_bf16() -> bool:
    if DEVICE.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return Path("/proc/cpuinfo").exists() and "bf16" in Path("/proc/cpuinfo").read_text()


def main(work: Path) -> None:
    source = sample("lerobot/internvla_v21_av1_3cam")
    torch.manual_seed(0)
    vae = AutoencoderKLWan(**WAN22, base_dim=160, decoder_base_dim=8).eval()  # Neither way runs the decoder.
    vae.save_pretrained(work / "vae")
    root, results = shorten(source, work / "set", FRAMES), []
    figures = {"device": DEVICE.type, "speedup_bf16": None}
    for precision, suffix, dtype in [("32", "", torch.float32), ("bf16", "_bf16", torch.bfloat16)][: 1 + has_bf16()]:
        torch.nn.Module.to(vae, DEVICE, dtype)  # Each precision is compared with the plain way in the same one.
        with torch.inference_mode():
            vae.encode(torch.zeros(1, 3, 1, 160, 320, device=DEVICE, dtype=dtype))
        baseline = seconds(lambda: results.append(plain(vae, root).astype(np.float32)))
        taken, latents = ours(work / "vae", root, work / precision, precision)
        error = float(np.linalg.norm(latents - results[0]) / np.linalg.norm(results[0]))
        figures |= {f"plain_fps{suffix}": FRAMES / baseline, f"fps{suffix}": FRAMES / taken}
        figures |= {f"speedup{suffix}": baseline / taken, f"error{suffix}": error}

    whole = EpisodeDataModule(source, VIEWS, [EPISODE], batch_size=BATCH)
    figures["decode_fps"] = whole.used_frames(EPISODE) / seconds(lambda: deque(whole.predict_dataloader(), maxlen=0))
    peaks = []
    for frames in (SHORT_FRAMES, 10 * SHORT_FRAMES):
        where = "--dataset-root", shorten(source, work / f"set{frames}", frames), "--out", work / f"cache{frames}"
        command = "cache", "--what", "latents", *where, "--vae", work / "vae", "--views", ",".join(VIEWS)
        peaks.append(peak_bytes(litloom, command))
    figures |= {"peak_mib": peaks[1] / 2**20, "memory_growth": peaks[1] / peaks[0]}
    print(json.dumps({key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in figures.items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
