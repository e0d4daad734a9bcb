"""Runs the `gpu` tests, then `world/full` and Wan's VAE at full size on random weights, and writes one JSON file.

It needs no download and no samples. Each part is a process with a time limit, so one that fails, crashes or hangs does
not stop the others, and the whole ends within ten minutes. The status is 1 if any part failed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = {"tests": 120, "train": 90, "lora": 40, "distill": 90, "cache": 40, "rollout": 50, "train_compiled": 150}
"""Each part's limit. What a part leaves goes to the next."""


def run(command: list[str], limit: float) -> tuple[list[str], str | None]:
    """The lines that it printed, and what went wrong."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=limit)
            if process.returncode == 0:
                return out.splitlines(), None
            output = out + err
            return out.splitlines(), f"status {process.returncode}: {output[-1500:]}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            out, err = process.communicate()
            return out.splitlines(), f"stopped after {limit:.0f} s: {err[-1500:]}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_tests(tiny: bool, limit: float) -> tuple[dict, str | None]:
    """pytest's summary, and what went wrong."""
    workers = 0
    if not tiny:
        workers = min(6, os.cpu_count() or 1)
    words = f"-m pytest -q -m gpu --tb=line --disable-warnings -n {workers}".split()
    lines, error = run([sys.executable, *words], limit)
    found = {}
    if lines:
        found["summary"] = lines[-1]
    return found, error


def run_measurements(part: str, batch: int, limit: float) -> tuple[dict, str | None]:
    """The figures that the part printed, and what went wrong."""
    lines, error = run([sys.executable, str(ROOT / "benchmarks/gpu_parts.py"), part, str(batch)], limit)
    found = {}
    for line in lines:
        if line.startswith("{"):
            with suppress(ValueError):  # A library may print such a line too.
                found.update(json.loads(line))
    return found, error


def has_failed(found: dict) -> bool:
    """Whether the part, or one of its measurements, reports an error."""
    measurements = [value for value in found.values() if isinstance(value, dict)]
    return any("error" in result for result in (found, *measurements))


def main() -> int:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--tiny", action="store_true", help="run the same code at a tiny size, on the CPU")
    flags.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="(default: gpu-check.json)")
    flags.add_argument("--batch", type=int, default=8, help="clips in a training step (default: 8)")
    flags.add_argument("--parts", nargs="+", choices=SECONDS, default=list(SECONDS), help="(default: all)")
    args = flags.parse_args()
    if args.tiny:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["LITLOOM_TINY_BENCHMARKS"] = "1"
    else:
        os.environ.pop("LITLOOM_TINY_BENCHMARKS", None)
    import torch

    if not args.tiny and not torch.cuda.is_available():
        flags.error(f"torch {torch.__version__} sees no GPU. Check the driver (docs/wan.md), or give --tiny.")
    device = "cpu" if args.tiny else torch.cuda.get_device_name()
    report = {"device": device, "torch": torch.__version__, "cuda": torch.version.cuda, "tiny": args.tiny, "failed": []}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    # With fewer parts, each has more time.
    scale = sum(SECONDS.values()) / sum(SECONDS[part] for part in args.parts)
    deadline = time.monotonic()
    for part in args.parts:
        start = time.monotonic()
        deadline += scale * SECONDS[part]
        limit = max(deadline - start, 1)
        if part == "tests":
            found, error = run_tests(args.tiny, limit)
        else:
            found, error = run_measurements(part, args.batch, limit)
        found["wall_seconds"] = round(time.monotonic() - start)
        if error:
            found["error"] = error
        report[part] = found
        if has_failed(found):
            report["failed"].append(part)
        print(f"{part}: {json.dumps(report[part])}", flush=True)
        args.out.write_text(json.dumps(report, indent=2) + "\n")
    print(f"Wrote {args.out}")
    print(json.dumps(report))
    return 1 if report["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
