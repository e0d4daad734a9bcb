"""A step through `litloom fit` over a bare loop's, on the same network and batch, for each `demo` preset.

Ours includes reading real samples, Lightning, the guards, logging, and its share of a save at the preset's interval.
Validation is off. The two take turns, step by step, so that a machine's changes of speed fall on both.
"""

import json
import tempfile
import time
from pathlib import Path

from bare import Loop
from lightning.pytorch import Callback
from measure import DEMOS, DEVICE, NO_VALIDATION, real_or_tiny, sample, seconds, synchronize

from litloom.cli import main as litloom
from litloom.datamodules.loader import ResumableLoader

WARM_UP = real_or_tiny(5, 1)
ROOM_EPISODES = real_or_tiny("0-199", "0-3")
STEPS = {"video_vae": 400, "world": 80, "memory_lm": 200, "detector": 25, "ppo": 30, "intervention": 20}
MAKE_THEIR_DATA = ("ppo", "intervention")


def updates_between_saves(trainer, module) -> float:
    checkpointer = trainer.checkpoint_callback
    if hasattr(module, "timesteps"):
        timesteps_per_update = module.timesteps / trainer.global_step
        return checkpointer.every_n_timesteps / timesteps_per_update
    return checkpointer.every_n_steps


class Race(Callback):
    """The seconds of our steps, of the bare loop's, and of our waits for data, since the warm-up."""

    ours = 0.0
    bare = 0.0
    waiting = 0.0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx) -> None:
        synchronize()
        if trainer.global_step == 1:
            self.loop = Loop(module)
        if trainer.global_step > WARM_UP:
            Race.ours += time.perf_counter() - self.resumed
        Race.bare += seconds(self.loop.prepare(batch))
        if trainer.global_step == WARM_UP:
            Race.ours = 0.0
            Race.bare = 0.0
            Race.waiting = 0.0
        if trainer.global_step == trainer.max_steps:
            save = seconds(lambda: trainer.save_checkpoint(Path(trainer.default_root_dir, "timed.ckpt")))
            saves = (trainer.global_step - WARM_UP) / updates_between_saves(trainer, module)
            Race.ours += save * saves
        self.resumed = time.perf_counter()


def timed(batches):
    def iterate(loader):
        started = time.perf_counter()
        for batch in batches(loader):
            Race.waiting += time.perf_counter() - started
            yield batch
            started = time.perf_counter()

    return iterate


def cache_room(vae: Path, out: Path) -> None:
    room = "--episodes", ROOM_EPISODES, "--mode", "clip", "--height", 32, "--width", 32, "--batch", 64
    litloom(["cache", "--what", "latents", *room, "--vae", vae, "--out", out])


def race(name: str, steps: int, data: Path | None, folder: Path) -> None:
    flags = ["--trainer.max_steps", WARM_UP + steps, *NO_VALIDATION, "--trainer.default_root_dir", folder]
    if data is not None:
        flags += ["--data.path", data]
    litloom(["fit", *DEMOS[name], *flags, "--trainer.callbacks+", "__main__.Race"])


def main(work: Path) -> None:
    ResumableLoader.__iter__ = timed(ResumableLoader.__iter__)
    paths = {
        "video_vae": sample("video"),
        "world": work / "cache",
        "memory_lm": sample("text/shakespeare.txt"),
        "detector": sample("dialogue/train.json"),
    }
    ratios = {}
    waits = {}
    milliseconds = {}
    without_loader = {}
    for name in STEPS:
        if name == "world":
            cache_room(work / "video_vae/timed.ckpt", paths[name])
        steps = real_or_tiny(STEPS[name] + 1, 1)
        race(name, steps, paths.get(name), work / name)
        milliseconds[name] = round(1000 * Race.ours / steps, 1)
        ratio = round(Race.ours / Race.bare, 3)
        if name in MAKE_THEIR_DATA:
            without_loader[f"{name}_ratio"] = ratio
        else:
            ratios[name] = ratio
            waits[name] = round(Race.waiting / Race.ours, 4)
    figures = {
        "device": DEVICE.type,
        "worst_ratio": max(ratios.values()),
        "worst_data_wait": max(waits.values()),
        **without_loader,
        "ratios": ratios,
        "data_wait": waits,
        "ms": milliseconds,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
