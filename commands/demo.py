"""Run the whole pipeline, from videos to an interactive world model: train a VAE, cache latents, train, export."""

import gc
import json
import shlex
import shutil
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..callbacks.run_folder import VERDICT_FILE
from ..datamodules.episode_lists import format_episodes
from ..datamodules.formats.text_files import read_object
from ..datamodules.sources import open_source
from ..lit_models.core.checkpoint import read_checkpoint, write_json
from ..lit_models.core.errors import UserError
from . import cache, export, rollout, train
from .demo_plan import TEST_FRACTION, VAL_FRACTION, Plan, plan
from .demo_videos import write_comparison, write_preview
from .flag_values import episodes_flag
from .flags import PARSERS
from .rollout_source import Rollout

ROOM_EPISODES, ROOMS_EPISODES = {"tiny": 8, "demo": 2000}, {"tiny": 12, "demo": 2000}
PLAN_FILE = "demo.json"
COMMANDS = {"cache": cache, "rollout": rollout, "export": export}
TINY = {
    "vae": ["--trainer.max_steps", 30, "--trainer.val_check_interval", 30],
    "world": ["--trainer.max_steps", 20, "--trainer.val_check_interval", 10, "--model.network.width", 8],
}
"""What `--preset tiny` changes in the presets for robots, games and rooms."""

Stage = list[object]


def run(flags: Namespace) -> None:
    """Each stage resumes, so the same command continues a demo that was stopped."""
    flags.episodes = episodes_flag(flags.episodes)
    out, robot = flags.out, None
    if out.is_file():
        raise UserError(f"--out {out} is a file. Give a folder.")
    chooses = flags.views or flags.episodes or flags.action_key
    if flags.dataset_root is None and chooses:
        raise UserError("--views, --episodes and --action-key choose from a data set. Give one with --dataset-root.")
    if flags.rooms and flags.dataset_root is not None:
        raise UserError("--rooms is built-in data. Leave it out, or leave out --dataset-root.")
    unrecorded = any(out.glob("vae/checkpoints/*.ckpt")) and not (out / PLAN_FILE).exists()
    if unrecorded and (chooses or flags.rooms):
        raise UserError(f"{out} holds a demo that was begun without these flags. Leave them out, or use another --out.")
    if flags.dataset_root is None:
        _check_and_record_settings(
            out, {"preset": flags.preset, "dataset_root": None, "rooms": flags.rooms}, record=not unrecorded
        )
        stages = (_rooms_stages if flags.rooms else _room_stages)(out, flags.preset)
    elif unrecorded:
        stages = _stages_of_version_01(out, flags.preset, flags.dataset_root)
    else:
        robot = plan(flags.dataset_root.expanduser(), flags.preset, flags.views, flags.episodes, flags.action_key)
        _check_and_record_settings(out, _settings(flags, robot), record=True)
        print(robot.describe())
        stages = _robot_stages(flags, robot)
    tested = robot is not None or flags.rooms
    _run_stages(stages, out, tested)

    model, spans = Rollout(out / "model"), robot.split.test if robot else []
    write_preview(model, out / "preview.gif", spans)
    write_comparison(model, out / "comparison.mp4", spans)
    print(f"\n{out / 'comparison.mp4'} and {out / 'preview.gif'} show held-out episodes beside the truth.")
    print(f"Step the model with litloom.lit_models.Simulator.from_pretrained({str(out / 'model')!r}).")
    if tested:
        print(f"Verdict: {(out / 'world' / VERDICT_FILE).read_text().strip()}")
        print("To change a flag, add it to that stage's command above, run that, and then run the demo again.")
    if flags.preset == "tiny":
        print("The tiny preset only shows that every part runs, so expect a blur. --preset demo learns.")
    print(f"Play it in a browser: litloom play --ckpt {shlex.quote(str(out / 'model'))}")


def _run_stages(stages: list[Stage], out: Path, tested: bool) -> None:
    """Train, and then test, export and roll out the best checkpoint. An earlier export is replaced only at the end."""
    total, best, new = len(stages) + tested + 2, out / "world/checkpoints/best.ckpt", out / ".model"

    def run_stage(number: int, words: Sequence[object]) -> None:
        name, *args = map(str, words)
        print(f"\n[{number}/{total}] litloom {shlex.join([name, *args])}", flush=True)
        if name in COMMANDS:
            COMMANDS[name].run(PARSERS[name]().parse_args(args))
        else:
            train.run(name, args)
        gc.collect()  # The stage's trainer and its decoded frames are in a reference cycle.

    for number, words in enumerate(stages, 1):
        run_stage(number, words)
    best = best if best.exists() else best.with_name("last.ckpt")
    if tested:
        run_stage(total - 2, ["test", "--ckpt_path", best])
    shutil.rmtree(new, ignore_errors=True)
    replaces = (out / "model").exists()
    run_stage(total - 1, ["export", "--ckpt", best, "--out", new if replaces else out / "model"])
    if replaces:
        shutil.rmtree(out / "model")
        new.rename(out / "model")
    run_stage(total, ["rollout", "--ckpt", out / "model", "--out", out / "rollout.mp4"])


def _settings(flags: Namespace, robot: Plan) -> dict[str, Any]:
    return {
        "preset": flags.preset,
        "dataset_root": str(flags.dataset_root.expanduser().resolve()),
        "views": robot.views,
        "episodes": format_episodes(robot.episodes),
        "action_keys": robot.source.settings().get("action_keys"),
        "size": robot.size,
        "frame_stride": robot.stride,
    }


def _check_and_record_settings(out: Path, settings: dict[str, Any], record: bool) -> None:
    """Refuse to resume with different settings, which could test on training episodes or mix frame formats."""
    path, settings = out / PLAN_FILE, json.loads(json.dumps(settings))
    begun = any(out.glob("*/checkpoints/*.ckpt"))
    if not begun and (out / "model").exists():
        raise UserError(f"{out / 'model'} exists, and the demo would replace it. Use another --out.")
    saved: dict[str, Any] = {"rooms": False} | read_object(path) if begun and path.exists() else {}
    for key in saved.keys() & settings.keys():
        moved = key == "dataset_root" and saved[key] and settings[key] and not Path(saved[key]).exists()
        if saved[key] != settings[key] and not moved:
            raise UserError(
                f"{out} holds a demo with {key} {saved[key]}, and this one has {settings[key]}. "
                "Give the same settings to continue it, or use another --out."
            )
    if record:
        write_json(path, settings)


def _fit(config: str, folder: Path, *flags: object) -> Stage:
    return ["fit", "--config", config, "--trainer.default_root_dir", folder, "--ckpt_path", "last", *flags]


def _cache(out: Path, height: int, width: int, *flags: object) -> Stage:
    places = "--vae", out / "vae/checkpoints/last.ckpt", "--out", out / "cache"
    return ["cache", "--what", "latents", *flags, "--height", height, "--width", width, *places]


def _room_stages(out: Path, preset: str) -> list[Stage]:
    episodes = "--episodes", f"0-{ROOM_EPISODES[preset] - 1}", "--mode", "clip", "--batch", 64
    # With a lone first frame, every simulator step takes equally many action rows. A resumed run keeps its setting.
    is_new = not any(out.glob("world/checkpoints/*.ckpt"))
    chunks = ("--model.lone_first_frame", "true") if preset == "tiny" and is_new else ()
    world = "world/play" if preset == "demo" and (is_new or _chunk_length(out) == 1) else f"world/{preset}"
    return [
        _fit(f"video_vae/{preset}", out / "vae"),
        _cache(out, 32, 32, *episodes),
        _fit(world, out / "world", "--data.path", out / "cache", *chunks),
    ]


def _chunk_length(out: Path) -> int:
    """Read the chunk length from the run's checkpoint, so that a run started with `world/demo` resumes with it."""
    checkpoint = read_checkpoint(next(out.glob("world/checkpoints/*.ckpt")), checksum=False)
    return checkpoint["hyper_parameters"]["chunk_latent_num"]


def _rooms_stages(out: Path, preset: str) -> list[Stage]:
    tiny = preset == "tiny"
    return [
        _fit("video_vae/rooms", out / "vae", *[*TINY["vae"], "--data.room_episodes", 8] * tiny),
        _cache(out, 32, 32, "--rooms", "--episodes", f"0-{ROOMS_EPISODES[preset] - 1}", "--batch", 64),
        _fit("world/rooms", out / "world", "--data.path", out / "cache", *TINY["world"] * tiny),
    ]


def _robot_stages(flags: Namespace, robot: Plan) -> list[Stage]:
    out, root, views, (height, width) = flags.out, flags.dataset_root, ",".join(robot.views), robot.size
    episodes, tiny = format_episodes(robot.episodes), flags.preset == "tiny"
    split: Stage = ["--data.episodes", episodes, "--data.val_fraction", VAL_FRACTION]
    split += ["--data.test_fraction", TEST_FRACTION]
    vae_split, last = split, robot.split.train[-1]
    if last.episode in {span.episode for span in (*robot.split.val, *robot.split.test)}:
        # The end of the only training episode is held out. The VAE counts frames differently, so give it the same cut.
        share = 1 - last.stop * robot.stride / robot.source.lengths[last.episode]
        vae_split = ["--data.episodes", last.episode, "--data.val_fraction", share, "--data.test_fraction", 0]
        vae_split += ["--data.target_fps", "null"]
    pictures = "--data.path", root, "--data.views", views, "--data.height", height, "--data.width", width
    columns = ("--action-key", flags.action_key) if flags.action_key else ()
    latents = "--data.path", out / "cache", "--data.frame_stride", robot.stride
    return [
        _fit("video_vae/robot", out / "vae", *pictures, *vae_split, *TINY["vae"] * tiny),
        _cache(out, height, width, "--dataset-root", root, "--views", views, "--episodes", episodes, *columns),
        _fit(f"world/{robot.kind}", out / "world", *latents, *split, *TINY["world"] * tiny),
    ]


def _stages_of_version_01(out: Path, preset: str, root: Path) -> list[Stage]:
    """Return version 0.1.0's stages, to resume a data set demo that it started. That version wrote no demo.json."""
    source, side = open_source(root), {"tiny": 32, "demo": 64}[preset]
    source.require_views([])
    view = source.available_views()[0]
    episodes = format_episodes(episode for episode in source.lengths if source.has(episode, view))
    return [
        _fit(f"video_vae/{preset}", out / "vae", "--data.path", root, "--data.views", view),
        _cache(out, side, side, "--dataset-root", root, "--views", view, "--episodes", episodes),
        _fit(f"world/{preset}", out / "world", "--data.path", out / "cache"),
    ]
