"""Caching against the plain way: the full-width Wan2.2 encoder with random weights, three real cameras, 160×320."""

import json
import shutil
import tempfile
from collections import deque
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from lightning.pytorch import Trainer
from measure import DEVICE, QUIET_TRAINER, peak_bytes, real_or_tiny, rounded, sample, seconds
from torchvision.transforms.v2.functional import resize

from litloom.callbacks import CacheWriter
from litloom.cli import main as litloom
from litloom.commands.reporting import reporting_errors
from litloom.datamodules import EpisodeDataModule
from litloom.lit_models import LatentEncoder
from litloom.lit_models.video_vae.wan_weights import WAN22

VIEWS = ["video.base_view", "video.ego_view", "video.base_view_2"]
EPISODE = 2
FRAMES = real_or_tiny(32, 2)
SHORT_FRAMES = real_or_tiny(16, 2)
BATCH = 16
VAE_WIDTH = real_or_tiny(160, 2)
VIDEO = "videos/chunk-000/{}/episode_000002.mp4"
ROWS = "data/chunk-000/episode_000002.parquet"


def shorten(source: Path, root: Path, frames: int) -> Path:
    """A copy of the data set with the episode's first frames, packet for packet."""
    shutil.copytree(source / "meta", root / "meta", copy_function=shutil.copyfile)
    (root / "meta").chmod(0o755)
    (root / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": EPISODE, "length": frames}))
    videos = [VIDEO.format(view) for view in VIEWS]
    for name in (ROWS, *videos):
        (root / name).parent.mkdir(parents=True)
    pq.write_table(pq.read_table(source / ROWS).slice(0, frames), root / ROWS)
    for name in videos:
        with av.open(str(source / name)) as old, av.open(str(root / name), "w") as new:
            stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
            for packet in islice(old.demux(video=0), frames):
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
    top = torch.cat([head, right], 3)
    bottom = torch.cat([left, torch.zeros_like(left)], 3)
    canvas = torch.cat([top, bottom], 2)
    video = F.interpolate(canvas / 127.5 - 1, (160, 320), mode="bilinear")
    latents = []
    for batch in video.split(BATCH):
        posterior = vae.encode(batch[:, :, None].to(DEVICE, vae.dtype)).latent_dist
        latents.append(posterior.mode()[:, :, 0].float().cpu())
    mean = torch.tensor(WAN22["latents_mean"]).view(-1, 1, 1)
    std = torch.tensor(WAN22["latents_std"]).view(-1, 1, 1)
    return ((torch.cat(latents) - mean) / std).half().numpy()


def ours(vae: Path, root: Path, out: Path, precision: str) -> tuple[float, np.ndarray]:
    """As for the plain way, the clock starts with the weights loaded."""
    encoder = LatentEncoder(vae, precision).to(DEVICE)
    encoder.codec.encode_frames(torch.zeros(1, 3, 160, 320, device=DEVICE))
    with reporting_errors():
        trainer = Trainer(devices=1, callbacks=[CacheWriter(out)], **QUIET_TRAINER)
        data = EpisodeDataModule(root, VIEWS, batch_size=BATCH)
        taken = seconds(lambda: trainer.predict(encoder, datamodule=data, return_predictions=False))
    return taken, np.load(out / f"latents/episode_{EPISODE:06d}.npy")


def has_bf16() -> bool:
    if DEVICE.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return Path("/proc/cpuinfo").exists() and "bf16" in Path("/proc/cpuinfo").read_text()


def speed_figures(vae: AutoencoderKLWan, root: Path, work: Path) -> dict[str, float | None]:
    """Each precision is timed against the plain way in the same one. Errors are from the plain way in float32."""
    precisions = [("32", "", torch.float32)]
    if has_bf16():
        precisions.append(("bf16", "_bf16", torch.bfloat16))
    figures = {"speedup_bf16": None}
    plain_latents = []
    for precision, suffix, dtype in precisions:
        torch.nn.Module.to(vae, DEVICE, dtype)
        with torch.inference_mode():
            vae.encode(torch.zeros(1, 3, 1, 160, 320, device=DEVICE, dtype=dtype))
        baseline = seconds(lambda: plain_latents.append(plain(vae, root).astype(np.float32)))
        taken, latents = ours(work / "vae", root, work / precision, precision)
        reference = plain_latents[0]
        figures[f"plain_fps{suffix}"] = FRAMES / baseline
        figures[f"fps{suffix}"] = FRAMES / taken
        figures[f"speedup{suffix}"] = baseline / taken
        figures[f"error{suffix}"] = float(np.linalg.norm(latents - reference) / np.linalg.norm(reference))
    return figures


def decode_fps(source: Path) -> float:
    data = EpisodeDataModule(source, VIEWS, [EPISODE], batch_size=BATCH)
    frames = data.used_frames(EPISODE)
    return frames / seconds(lambda: deque(data.predict_dataloader(), maxlen=0))


def caching_peak_bytes(source: Path, frames: int, work: Path) -> int:
    root = shorten(source, work / f"set{frames}", frames)
    where = "--dataset-root", root, "--out", work / f"cache{frames}"
    command = "cache", "--what", "latents", *where, "--vae", work / "vae", "--views", ",".join(VIEWS)
    return peak_bytes(litloom, command)


def main(work: Path) -> None:
    source = sample("lerobot/internvla_v21_av1_3cam")
    torch.manual_seed(0)
    vae = AutoencoderKLWan(**WAN22, base_dim=VAE_WIDTH, decoder_base_dim=8).eval()  # Neither way runs the decoder.
    vae.save_pretrained(work / "vae")
    root = shorten(source, work / "set", FRAMES)
    figures = {"device": DEVICE.type, **speed_figures(vae, root, work)}
    figures["decode_fps"] = decode_fps(source)
    short = caching_peak_bytes(source, SHORT_FRAMES, work)
    long = caching_peak_bytes(source, 10 * SHORT_FRAMES, work)
    figures["peak_mib"] = long / 2**20
    figures["memory_growth"] = long / short
    print(json.dumps(rounded(figures)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
