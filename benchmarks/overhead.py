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
from measure import DEMOS, DEVICE, sample, seconds, synchronize

from litloom.cli import main as litloom
from litloom.datamodules.loader import ResumableLoader

WARM_UP = 5
STEPS = {"video_vae": 400, "world": 80, "memory_lm": 200, "detector": 25, "ppo": 30, "intervention": 20}
MAKE_THEIR_DATA = ("ppo", "intervention")


class Race(Callback):
    ours = bare = waiting = 0.0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx) -> None:
        synchronize()
        if trainer.global_step == 1:
            self.loop = Loop(module)
        if trainer.global_step > WARM_UP:
            Race.ours += time.perf_counter() - self.resumed
        Race.bare += seconds(self.loop.prepare(batch))
        if trainer.global_step == WARM_UP:
            Race.ours = Race.bare = Race.waiting = 0.0
        if trainer.global_step == trainer.max_steps:
            save = seconds(lambda: trainer.save_checkpoint(Path(trainer.default_root_dir, "timed.ckpt")))
            saver = trainer.checkpoint_callback
            updates = (
                saver.every_n_timesteps / (module.timesteps / trainer.global_step)
                if hasattr(module, "timesteps")
                else saver.every_n_steps
            )
            Race.ours += save * (trainer.global_step - WARM_UP) / updates
        self.resumed = time.perf_counter()


def timed(batches):
    def iterate(loader):
        started = time.perf_counter()
        for batch in batches(loader):
            Race.waiting += time.perf_counter() - started
            yield batch
            started = time.perf_counter()

    return iterate


def main(work: Path) -> None:
    ResumableLoader.__iter__ = timed(ResumableLoader.__iter__)
    ratios, waits, milliseconds = {}, {}, {}
    paths = {"video_vae": sample("video"), "world": work / "cache"}
    paths |= {"memory_lm": sample("text/shakespeare.txt"), "detector": sample("dialogue/train.json")}
    for name, steps in STEPS.items():
        if name == "world":
            room = "--episodes", "0-199", "--mode", "clip", "--height", 32, "--width", 32, "--batch", 64
            litloom(["cache", "--what", "latents", *room, "--vae", work / "video_vae/timed.ckpt", "--out", paths[name]])
        flags = "--trainer.max_steps", WARM_UP + steps + 1, "--trainer.limit_val_batches", 0
        flags += ("--data.path", paths[name]) if name in paths else ()
        litloom(
            [
                "fit",
                *DEMOS[name],
                *flags,
                "--trainer.default_root_dir",
                work / name,
                "--trainer.callbacks+",
                "__main__.Race",
            ]
        )
        ratios[name], waits[name] = round(Race.ours / Race.bare, 3), round(Race.waiting / Race.ours, 4)
        milliseconds[name] = round(1000 * Race.ours / (steps + 1), 1)
    apart = {f"{name}_ratio": ratios.pop(name) for name in MAKE_THEIR_DATA}
    waits = {name: waits[name] for name in ratios}
    figures = {"worst_ratio": max(ratios.values()), "worst_data_wait": max(waits.values()), **apart}
    print(json.dumps({"device": DEVICE.type, **figures, "ratios": ratios, "data_wait": waits, "ms": milliseconds}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
