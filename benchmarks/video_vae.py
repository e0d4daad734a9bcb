"""The loader against decoding the whole file for each clip; and the memory of `litloom predict` on a long video."""

import json
import tempfile
from itertools import islice
from pathlib import Path

import av
import numpy as np
import torch
from measure import DEMOS, DEVICE, peak_bytes, real_or_tiny, rounded, sample, seconds

from litloom.cli import main as litloom
from litloom.datamodules import VideoDataModule
from litloom.datamodules.formats.video_files import index_video, read_frames, write_video
from litloom.datamodules.video_vae import module as video
from litloom.datamodules.video_vae.clips import resize_to_cover

FRAMES = 17
SIDE = real_or_tiny(256, 32)
CLIPS = real_or_tiny(40, 2)
PREDICTED_HEIGHT = real_or_tiny(360, 32)
PREDICTED_WIDTH = real_or_tiny(640, 48)


def whole_file_clip(path: Path, rng: np.random.Generator) -> torch.Tensor:
    """Our rewriting of the published loader. To be generous, only the chosen frames are resized."""
    with av.open(str(path)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    start = rng.integers(len(frames) - FRAMES + 1)
    resized = [resize_to_cover(frame, SIDE, SIDE) for frame in frames[start : start + FRAMES]]
    return torch.stack(resized, dim=1) / 127.5 - 1


def loader_figures(path: Path) -> dict[str, float]:
    video.MEMORY_BYTES = 0  # Decode every clip, as for a set that is too large to keep.
    data = VideoDataModule(path, clip_frames=FRAMES, height=SIDE, batch_size=1, val_fraction=0, num_workers=0)
    loader = data.train_dataloader()
    rng = np.random.default_rng(0)
    ours = seconds(lambda: list(islice(loader, CLIPS))) / CLIPS
    theirs = seconds(lambda: whole_file_clip(path, rng), repeats=3)
    return {"clip_seconds": ours, "whole_file_clip_seconds": theirs, "loader_speedup": theirs / ours}


def predicting_peak_bytes(path: Path, frames: int, work: Path) -> int:
    write_video(work / "in.mp4", read_frames(path, 0, frames), index_video(path).fps)
    command = "predict", "--ckpt_path", work / "checkpoints/last.ckpt", "--data.path", work / "in.mp4"
    peak = peak_bytes(litloom, (*command, "--data.height", PREDICTED_HEIGHT, "--data.width", PREDICTED_WIDTH))
    assert index_video(work / "predictions/000000_in.mp4").frames == frames
    return peak


def memory_figures(path: Path, work: Path) -> dict[str, float]:
    litloom(["fit", *DEMOS["video_vae"], "--trainer.max_steps", 1, "--trainer.default_root_dir", work])
    frames = index_video(path).frames
    short = predicting_peak_bytes(path, frames // 10, work)
    long = predicting_peak_bytes(path, frames, work)
    return {"peak_mib": long / 2**20, "memory_growth": long / short}


def main(work: Path) -> None:
    source = sample("video/intel_bottle-detection.mp4")
    figures = {"device": DEVICE.type, **memory_figures(source, work), **loader_figures(source)}
    print(json.dumps(rounded(figures)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
