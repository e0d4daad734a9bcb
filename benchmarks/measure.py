"""What the benchmarks share."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from samples import default_folder

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DEMOS = {name: ("--config", f"{name}/demo") for name in ("video_vae", "world", "memory_lm", "detector", "ppo")}
DEMOS["intervention"] = "--config", "intervention/demo", "--data.detector", "builtin", "--model.bc", False
"""The flags that run each pipeline's `demo` preset on built-in data."""


def sample(name: str) -> Path:
    if not (path := default_folder() / name).exists():
        sys.exit(f"{path} does not exist. Run `make samples`, or set LITLOOM_SAMPLES to their folder.")
    return path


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


def _peak_after(work: Callable[..., object], *args: Any) -> tuple[Any, int]:
    result = work(*args)
    # On Linux, getrusage would report the peak of the parent that forked this process, if that was higher.
    status = Path("/proc/self/status")
    if status.exists():
        return result, 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def with_peak_bytes(work: Callable[..., object], *args: Any) -> tuple[Any, int]:
    """The result of this work in a fresh process, and that process's peak resident memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peak_after, work, *args).result()


def peak_bytes(work: Callable[..., object], *args: Any) -> int:
    return with_peak_bytes(work, *args)[1]
