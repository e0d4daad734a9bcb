"""`make gpu-check`, at its tiny size."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks/gpu_check.py"


@pytest.fixture
def gpu_check():
    spec = importlib.util.spec_from_file_location("gpu_check", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.slow
def test_every_part_runs_and_reports():
    command = sys.executable, SCRIPT, "--tiny", "--batch", "2", "--out", "report.json"
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    report = json.loads(Path("report.json").read_text())
    assert (done.returncode, report["failed"]) == (0, []), report
    assert json.loads(done.stdout.splitlines()[-1]) == report
    assert "skipped" in report["tests"]["summary"]
    for part in ("train", "train_compiled"):
        for name in ("layerwise", "chunked", "published"):
            assert {"seconds", "peak_gib", "share_of_peak_flops"} == set(report[part][name])
    assert report["lora"]["update"]["seconds"] > 0
    assert report["distill"]["updates"]["critic_and_student_seconds"] > 0
    assert report["cache"]["clip_bf16"]["frames_per_second"] > 0
    assert report["rollout"]["steps_4"]["frames_per_second"] > 0


def test_a_part_that_crashes_or_hangs_does_not_stop_the_others(gpu_check, monkeypatch):
    Path("benchmarks").mkdir()
    Path("benchmarks/gpu_parts.py").write_text(
        "import os, sys, time\n"
        "print('{noise')\n"
        'print(\'{"before": {"seconds": 1}}\', flush=True)\n'
        "{'train': os.abort, 'cache': lambda: time.sleep(60), 'rollout': int}[sys.argv[1]]()"
    )
    monkeypatch.setattr(gpu_check, "ROOT", Path.cwd())
    monkeypatch.setattr(gpu_check, "SECONDS", {"train": 1, "cache": 1, "rollout": 20})
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--tiny"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_check.main() == 1
    report = json.loads(Path("gpu-check.json").read_text())
    assert report["failed"] == ["train", "cache"]
    assert "stopped after" in report["cache"]["error"]
    assert report["cache"]["before"] == report["rollout"]["before"] == {"seconds": 1}
