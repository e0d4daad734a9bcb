"""Stores what users would keep from this version: python tests/released/store.py tests/released/<name>

Run it for a release, or when a stored format changes, into a new folder. The earlier folders never change.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))

from support.hand import hand_robot
from support.memory import save_backbone
from support.pipelines import PIPELINES
from support.running import history, in_processes, litloom
from support.table import table_export
from support.wan import save_text_encoder

STEPS = 6


def run(*args):
    assert litloom(*args) == 0


def store_robot(out: Path) -> None:
    """A robot's data set, the demo's folder for it, and a cache of its tasks."""
    hand_robot("robot/set")
    run("demo", "--preset", "tiny", "--dataset-root", "robot/set", "--out", "robot/demo")
    save_text_encoder(encoder := Path("encoder").absolute())
    run("cache", "--what", "text", "--dataset-root", "robot/set", "--text-encoder", encoder, "--out", "robot/text")
    redrawn = shutil.ignore_patterns(".*", "media", "*.png", "*.gif", "comparison.mp4", "rollout.mp4")
    shutil.copytree("robot", out / "robot", ignore=redrawn)


def store_table(out: Path) -> None:
    """An export that ranks policies: with footage, a state model, an object model and a reward model."""
    table_export(Path("table"))
    reward = "--data.path", "table/set", "--trainer.max_steps", 2, "--trainer.default_root_dir", "table/reward"
    run("fit", "--config", "reward/tiny", *reward)
    judge = "--reward-model", "table/reward/checkpoints/last.ckpt"
    run("export", "--ckpt", "table/model", *judge, "--footage", "--out", out / "table")


def store_cameras(out: Path) -> None:
    """A cache of two cameras that were encoded separately."""
    hand_robot("cameras", lengths=(9,) * 3, cameras=("observation.images.left", "observation.images.right"))
    views = "--views", "observation.images.left,observation.images.right", "--layout", "separate"
    size = "--vae", "pooling", "--height", 16, "--width", 16
    run("cache", "--what", "latents", "--dataset-root", "cameras", *views, *size, "--out", "cameras_cache")
    shutil.copytree("cameras_cache", out / "cameras_cache", ignore=shutil.ignore_patterns(".*"))


def store_datastore(out: Path) -> None:
    """A frozen language model, a `KNNLM` checkpoint of it, and a saved memory."""
    save_backbone("./backbone")
    shutil.copytree("backbone", out / "backbone")
    Path("book.txt").write_text("The key is in the blue teapot. The map is under the stairs. " * 60)
    data = "--data.path", "book.txt", "--data.val_fraction", 0.2
    short = "--trainer.max_steps", 2, "--trainer.val_check_interval", 2, "--trainer.default_root_dir", "knn"
    run("fit", "--config", "memory_lm/book", "--model.network.model_name", "./backbone", *data, *short)
    shutil.copy("knn/checkpoints/last.ckpt", out / "knn_lm.ckpt")
    run("generate", "--ckpt", "./backbone", "--remember", "notes.txt", "--save-memory", out / "datastore.safetensors")


def store_recording(out: Path) -> None:
    run("record", "--env", "litloom.lit_models.ppo.catch:Catch", "--episodes", 4, "--out", "recording")
    shutil.copytree("recording", out / "recording", ignore=shutil.ignore_patterns(".*"))


def main(out: Path) -> None:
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
    store_robot(out)
    store_table(out)
    store_cameras(out)
    run("export", "--ckpt", out / "distill.ckpt", "--out", out / "student")
    store_datastore(out)
    store_recording(out)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir()
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        os.environ["LITLOOM_CACHE"] = work
        main(folder)
