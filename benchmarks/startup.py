"""The time from a cache on disk to its first training batch, at 10,000 episodes and at 100,000.

The cache's data set is in reach, so each start compares every episode with its source and splits them by fingerprint.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measure import real_or_tiny, rounded, seconds

from litloom.cli import main as litloom
from litloom.datamodules import LatentDataModule
from litloom.datamodules.encoding.cache import Cache
from litloom.datamodules.fingerprints import short_hash
from litloom.datamodules.formats.video_files import write_video
from litloom.datamodules.sources import open_source

SMALL = real_or_tiny(10_000, 10)
LARGE = 10 * SMALL
LATENTS = 20
CAMERA = "observation.images.top"


def files(root: Path, episode: int) -> tuple[Path, Path]:
    chunk = f"chunk-{episode // 1000:03d}"
    name = f"episode_{episode:06d}"
    return root / "data" / chunk / f"{name}.parquet", root / "videos" / chunk / CAMERA / f"{name}.mp4"


def list_episodes(root: Path, count: int) -> None:
    rows = (json.dumps({"episode_index": episode, "tasks": ["move"], "length": LATENTS}) for episode in range(count))
    (root / "meta/episodes.jsonl").write_text("\n".join(rows), encoding="utf-8")


def begin(root: Path, cache: Cache) -> None:
    """Write a LeRobot data set of one episode, and cache it."""
    rng = np.random.default_rng(0)
    table, video = files(root, 0)
    for folder in (table.parent, video.parent, root / "meta"):
        folder.mkdir(parents=True)
    pq.write_table(pa.table({"action": rng.normal(size=(LATENTS, 7)).tolist(), "task_index": [0] * LATENTS}), table)
    write_video(video, rng.integers(256, size=(LATENTS, 16, 16, 3), dtype=np.uint8), 10)
    info = {
        "codebase_version": "v2.1",
        "fps": 10,
        "features": {CAMERA: {"dtype": "video"}, "action": {"dtype": "float32", "shape": [7]}},
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    }
    (root / "meta/info.json").write_text(json.dumps(info), encoding="utf-8")
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "move"}), encoding="utf-8")
    list_episodes(root, 1)
    picture = ["--vae", "pooling", "--height", 16, "--width", 16]
    litloom(["cache", "--what", "latents", "--dataset-root", root, "--out", cache.root, *picture])


def grow(root: Path, cache: Cache, episodes: range) -> None:
    """Add copies of the first episode, with records as of different ones. A start reads no episode's values."""
    for episode in episodes:
        for first, path in zip(files(root, 0), files(root, episode), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(first, path)
        shutil.copyfile(cache.latents_path(0), cache.latents_path(episode))
    list_episodes(root, episodes.stop)

    source = open_source(root)
    first = cache.record(0)
    archive = cache.controls_path(0).read_bytes()
    # The record is the zip file's comment, which ends the file and follows its own length in two bytes.
    without_comment = archive[: -len(json.dumps(first)) - 2]
    for episode in episodes:
        digest = short_hash(f"0 {episode}".encode())
        numbers = range(1, 1 + len(first["fingerprints"]))
        fingerprints = [short_hash(f"{number} {episode}".encode()) for number in numbers]
        own = {"stamp": source.stamp(episode, [CAMERA]), "fingerprints": fingerprints, "digest": digest}
        comment = json.dumps(first | own).encode()
        cache.controls_path(episode).write_bytes(without_comment + len(comment).to_bytes(2, "little") + comment)
    os.sync()


def first_start(cache: Cache) -> float:
    """Nothing is kept between starts, so each is a first one, though the files are in the system's page cache."""

    def first_batch() -> None:
        loader = LatentDataModule(cache.root, batch_size=16).train_dataloader()
        next(iter(loader))

    return seconds(first_batch, repeats=2)


def open_every_episode(cache: Cache, episodes: int) -> None:
    for episode in range(episodes):
        np.load(cache.latents_path(episode), mmap_mode="r")
        with np.load(cache.controls_path(episode)) as controls:
            controls["action"]


def main(folder: Path) -> None:
    root = folder / "robot"
    cache = Cache(folder / "cache")
    begin(root, cache)
    grow(root, cache, range(1, SMALL))
    small = first_start(cache)
    grow(root, cache, range(SMALL, LARGE))
    large = first_start(cache)
    plain = seconds(lambda: open_every_episode(cache, LARGE))
    figures = {"seconds": large, "startup_growth": large / small, "over_opening_every_episode": large / plain}
    print(json.dumps(rounded(figures, digits=3)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
