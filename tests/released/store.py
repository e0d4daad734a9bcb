"""Stores what users would keep from this version: python tests/released/store.py tests/released/<name>

Run it when a stored format changes, into a new folder. The earlier folders never change.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.pipelines import PIPELINES
from support.running import history, in_processes, litloom

STEPS = 6


def main(out: Path) -> None:
    def run(*args):
        assert litloom(*args) == 0

    scores = {}
    for pipeline in (pipeline for pipeline in PIPELINES if not pipeline.config):
        run(*pipeline.fit(pipeline.name, "--trainer.max_steps", STEPS))
        shutil.copy(f"{pipeline.name}/checkpoints/last.ckpt", out / f"{pipeline.name}.ckpt")
        shutil.copy(f"{pipeline.name}/config.yaml", out / f"{pipeline.name}.yaml")
        scores[pipeline.name] = history(pipeline.name)[-1][f"val/{pipeline.score}"]
    (out / "scores.json").write_text(json.dumps(scores, indent=2) + "\n")

    vae = PIPELINES[0]
    sharded = *vae.on(2, "fsdp"), "--checkpoint.sharded", "true", "--trainer.max_steps", STEPS
    assert in_processes(2, *vae.fit("sharded", *sharded)) == [0, 0]
    shutil.copytree("sharded/checkpoints/last.ckpt", out / "sharded.ckpt")
    run("export", "--ckpt", out / "video_vae.ckpt", "--out", out / "export")
    size = "--episodes", "0-2", "--height", 16, "--width", 16, "--mode", "clip"
    run("cache", "--what", "latents", *size, "--vae", "video_vae/checkpoints/last.ckpt", "--out", "cache")
    shutil.copytree("cache", out / "cache", ignore=shutil.ignore_patterns(".*"))
    Path("notes.txt").write_text("The key is in the blue teapot.")
    run(
        "generate",
        "--ckpt",
        out / "memory_lm.ckpt",
        "--remember",
        "notes.txt",
        "--save-memory",
        out / "memory.safetensors",
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir()
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        os.environ["LITLOOM_CACHE"] = work
        main(folder)
