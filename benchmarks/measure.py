"""What the benchmarks share.

With LITLOOM_TINY_BENCHMARKS=1, each runs the same code at a tiny size, where its figures mean nothing.
"""

import multiprocessing
import os
import re
import resource
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from samples import default_folder

T = TypeVar("T")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
NO_VALIDATION = "--trainer.limit_val_batches", 0
QUIET_TRAINER = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def real_or_tiny(real: T, tiny: T) -> T:
    if os.environ.get("LITLOOM_TINY_BENCHMARKS") == "1":
        return tiny
    return real


def preset(name: str, tiny_flags: tuple = ()) -> tuple:
    """The flags that choose a preset, and at the tiny size also shrink it."""
    return "--config", name, *real_or_tiny((), tiny_flags)


DEMOS = {
    "video_vae": preset("video_vae/demo", ("--data.room_episodes", 4)),
    "world": preset("world/demo", ("--data.room_episodes", 4, "--data.batch_size", 2)),
    "memory_lm": preset("memory_lm/demo", ("--model.network.long_term_memory_slots", 256)),
    "detector": preset(real_or_tiny("detector/demo", "detector/tiny")),
    "ppo": preset("ppo/demo", ("--model.n_epochs", 1)),
    "intervention": (*preset("intervention/demo"), "--data.detector", "builtin", "--model.bc", False),
}
"""The flags that run each pipeline's `demo` preset on built-in data."""


def sample(name: str) -> Path:
    path = default_folder() / name
    if not path.exists():
        sys.exit(f"{path} does not exist. Run `make samples`, or set LITLOOM_SAMPLES to their folder.")
    return path


def rounded(figures: dict[str, Any], digits: int = 4) -> dict[str, Any]:
    """The figures with each number cut to these significant digits."""
    result = {}
    for key, value in figures.items():
        if isinstance(value, float):
            value = float(f"{value:.{digits}g}")
        result[key] = value
    return result


def synchronize() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The best of several runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def seconds_in_turns(works: Sequence[Callable[[], object]], repeats: int) -> list[list[float]]:
    """Each work's times. They take turns, so that a busy machine slows all alike."""
    times = [[] for _ in works]
    for _ in range(repeats):
        for work, own_times in zip(works, times, strict=True):
            own_times.append(seconds(work))
    return times


def _peak_after(work: Callable[..., object], *args: Any) -> tuple[Any, int]:
    result = work(*args)
    # On Linux, getrusage would report the peak of the parent that forked this process, if that was higher.
    status = Path("/proc/self/status")
    if status.exists():
        kibibytes = re.search(r"VmHWM:\s*(\d+)", status.read_text()).group(1)
        return result, 1024 * int(kibibytes)
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def with_peak_bytes(work: Callable[..., object], *args: Any) -> tuple[Any, int]:
    """The result of this work in a fresh process, and that process's peak resident memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peak_after, work, *args).result()


def peak_bytes(work: Callable[..., object], *args: Any) -> int:
    _, peak = with_peak_bytes(work, *args)
    return peak
