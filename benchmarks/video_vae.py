"""The loader against decoding the whole file for each clip; and the memory of `litloom predict` on a long video."""

import json
import tempfile
from itertools import islice
from pathlib import Path

import av
import numpy as np
import torch
from measure import DEVICE, peak_bytes, sample, seconds

from litloom.cli import main as litloom
from litloom.datamodules import VideoDataModule
from litloom.datamodules.formats.video_files import index_video, read_frames, write_video
from litloom.datamodules.video_vae import module as video
from litloom.datamodules.video_vae.clips import resize_to_cover

FRAMES, SIDE, CLIPS = 17, 256, 40


def whole_file_clip(path: Path, rng: np.random.Generator) -> torch.Tensor:
    """Our rewriting of the published loader. To be generous, only the chosen frames are resized."""
    with av.open(str(path)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    start = rng.integers(len(frames) - FRAMES + 1)
    return (
        torch.stack([resize_to_cover(frame, SIDE, SIDE) for frame in frames[start : start + FRAMES]], dim=1) / 127.5 - 1
    )


def loader_figures(path: Path) -> dict[str, float]:
    video.MEMORY_BYTES = 0  # Decode every clip, as for a set that is too large to keep.
    data = VideoDataModule(path, clip_frames=FRAMES, height=SIDE, batch_size=1, val_fraction=0, num_workers=0)
    loader, rng = data.train_dataloader(), np.random.default_rng(0)
    ours = seconds(lambda: list(islice(loader, CLIPS))) / CLIPS
    theirs = seconds(lambda: whole_file_clip(path, rng), repeats=3)
    return {"clip_seconds": ours, "whole_file_clip_seconds": theirs, "loader_speedup": theirs / ours}


def memory_figures(path: Path, work: Path) -> dict[str, float]:
    litloom(["fit", "--config", "video_vae/demo", "--trainer.max_steps", 1, "--trainer.default_root_dir", work])
    index, peaks = index_video(path), []
    for frames in (index.frames // 10, index.frames):
        write_video(work / "in.mp4", read_frames(path, 0, frames), index.fps)
        command = "predict", "--ckpt_path", work / "checkpoints/last.ckpt", "--data.path", work / "in.mp4"
        peaks.append(peak_bytes(litloom, (*command, "--data.height", 360, "--data.width", 640)))
        assert index_video(work / "predictions/000000_in.mp4").frames == frames
    return {"peak_mib": peaks[1] / 2**20, "memory_growth": peaks[1] / peaks[0]}


if __name__ == "__main__":
    source = sample("video/intel_bottle-detection.mp4")
    with tempfile.TemporaryDirectory() as folder:
        figures = memory_figures(source, Path(folder)) | loader_figures(source)
    print(json.dumps({"device": DEVICE.type} | {key: float(f"{value:.4g}") for key, value in figures.items()}))
