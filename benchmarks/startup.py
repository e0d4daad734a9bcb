"""The time from a cache on disk to its first training batch, at 10,000 episodes and at 100,000."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
from measure import seconds

from litloom.datamodules import LatentDataModule
from litloom.datamodules.encoding.cache import Cache

SMALL, LARGE, LATENTS = 10_000, 100_000, 20


def grow(cache: Cache, episodes: range) -> None:
    """Every episode is a copy of one. A start reads headers, so the latents' size does not matter."""
    if not episodes.start:
        rng = np.random.default_rng(0)
        with cache.writing_latents(0, (LATENTS, 4, 4, 4)) as write:
            write(rng.normal(size=(LATENTS, 4, 4, 4)).astype(np.float16))
        cache.write_controls(0, {"action": rng.normal(size=(LATENTS, 7)).astype(np.float32)}, {})
    for path_of in (cache.latents_path, cache.controls_path):
        content = path_of(0).read_bytes()
        for episode in episodes:
            path_of(episode).write_bytes(content)
    os.sync()


def first_start(cache: Cache) -> float:
    """Nothing is kept between starts, so each is a first one, though the files are in the system's page cache."""
    return seconds(lambda: next(iter(LatentDataModule(cache.root, batch_size=16).train_dataloader())), repeats=2)


def open_every_episode(cache: Cache, episodes: int) -> None:
    for episode in range(episodes):
        np.load(cache.latents_path(episode), mmap_mode="r")
        with np.load(cache.controls_path(episode)) as controls:
            controls["action"]


def main(cache: Cache) -> None:
    grow(cache, range(SMALL))
    small = first_start(cache)
    grow(cache, range(SMALL, LARGE))
    large, plain = first_start(cache), seconds(lambda: open_every_episode(cache, LARGE))
    figures = {"seconds": large, "startup_growth": large / small, "over_opening_every_episode": large / plain}
    print(json.dumps({key: float(f"{value:.3g}") for key, value in figures.items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Cache(Path(folder)))
