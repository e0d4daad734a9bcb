"""Run the whole pipeline, from videos to an interactive world model: train a VAE, cache latents, train, export."""

import gc
import sys
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from ...callbacks.run_folder import VERDICT_FILE
from ...datamodules.episode_lists import format_episodes
from ...datamodules.sources import source_path
from ...lit_models.core.errors import UserError
from ...lit_models.core.quoting import command_line, quote
from .. import cache
from ..export import command as export
from ..flag_values import device_flag, episodes_flag
from ..flags import PARSERS
from ..rollout import command as rollout
from ..rollout.source import Rollout
from ..train import command as train
from .folder import DemoFolder
from .plan import TEST_FRACTION, VAL_FRACTION, Plan, plan
from .videos import write_comparison, write_preview

ROOM_EPISODES = {"tiny": 8, "demo": 2000}
ROOMS_EPISODES = {"tiny": 12, "demo": 2000}
ROLLOUT_STEPS = 240
"""The most steps in rollout.mp4, which is about half a minute of a robot."""
COMMANDS = {"cache": cache, "rollout": rollout, "export": export}
TINY = {
    "vae": ["--trainer.max_steps", 30, "--trainer.val_check_interval", 30],
    "world": ["--trainer.max_steps", 20, "--trainer.val_check_interval", 10, "--model.network.width", 8],
}
"""What `--preset tiny` changes in the presets for robots, games and rooms."""

Words = list[object]


@dataclass(frozen=True)
class StageFlags:
    """The flags of the three stages that depend on the data. `tested` is whether `test` then gives a verdict."""

    vae: Words
    cache: Words
    world: Words
    tested: bool


class Stages:
    """Runs commands as the user would, and prints each one's command line."""

    def __init__(self, total: int, device: str | None) -> None:
        self.total = total
        self.device = [] if device is None else ["--device", device]
        self.number = 0

    def run(self, name: str, *words: object) -> None:
        # A path that begins with a hyphen would be taken for a flag.
        args = [str(word.absolute() if isinstance(word, Path) and str(word)[0] == "-" else word) for word in words]
        args += self.device
        self.announce(command_line("litloom", name, *args))
        try:
            if name in COMMANDS:
                COMMANDS[name].run(PARSERS[name]().parse_args(args))
            else:
                train.run(name, args)
        except (SystemExit, KeyboardInterrupt):
            print("The demo has stopped. The same command continues it.", file=sys.stderr)
            raise
        gc.collect()  # The stage's trainer and its decoded frames are in a reference cycle.

    def announce(self, text: str) -> None:
        self.number += 1
        print(f"\n[{self.number}/{self.total}] {text}", flush=True)


def run(flags: Namespace) -> None:
    """With the same inputs, each stage resumes. With others, the stages that depend on them are made again."""
    device = device_flag(flags.device)
    folder = DemoFolder(flags.out)
    root = flags.dataset_root
    if root is None and (flags.views or flags.episodes or flags.action_key):
        raise UserError("--views, --episodes and --action-key choose from a data set. Give one with --dataset-root.")
    if flags.rooms and root is not None:
        raise UserError("--rooms is built-in data. Leave it out, or leave out --dataset-root.")
    folder.require_usable(root)

    inputs = {"preset": flags.preset, "rooms": flags.rooms, "dataset_root": None}
    robot = None
    if root is not None:
        robot = plan(root, flags.preset, flags.views, episodes_flag(flags.episodes), flags.action_key)
        inputs |= {"dataset_root": str(source_path(root))} | robot.inputs()
        recipe = _robot_recipe(flags, robot)
        print(robot.describe())
    elif flags.rooms:
        recipe = _rooms_recipe(flags.preset)
    else:
        recipe = _room_recipe(flags.preset)

    with folder.locked():
        folder.follow_inputs(inputs)
        stages = Stages(6 if recipe.tested else 5, flags.device)
        _train(stages, folder, recipe, root)
        _export(stages, folder)
        model = Rollout(folder.model, folder.cache, device=device)
        stages.run("rollout", "--ckpt", folder.model, "--out", flags.out / "rollout.mp4", *_rollout_flags(robot))
        spans = robot.split.test if robot else []
        write_preview(model, flags.out / "preview.gif", spans)
        write_comparison(model, flags.out / "comparison.mp4", spans)
    _print_what_next(folder, recipe.tested, flags.preset)


def _train(stages: Stages, folder: DemoFolder, recipe: StageFlags, root: Path | None) -> None:
    """Every place is given anew, since those in the checkpoints are wrong once the folder has been moved or copied."""

    def fit(stage: str, settings: Words, data: Path | None) -> None:
        # A run that has begun goes on with its own settings, which the user may have changed since.
        words = [] if folder.has_begun(stage) else settings
        place = [] if data is None else ["--data.path", data]
        stages.run("fit", *words, *place, "--trainer.default_root_dir", folder.out / stage, "--ckpt_path", "last")

    fit("vae", recipe.vae, root)
    folder.follow_vae()
    stages.run("cache", "--what", "latents", *recipe.cache, "--vae", folder.vae, "--out", folder.cache)
    fit("world", recipe.world, folder.cache)
    if recipe.tested:
        stages.run("test", "--ckpt_path", folder.best, "--data.path", folder.cache)


def _export(stages: Stages, folder: DemoFolder) -> None:
    if folder.export_is_current():
        stages.announce(f"{folder.model} holds these weights already.")
        return
    folder.set_aside("model", "that export is of other weights, of an earlier version, or unfinished")
    stages.run("export", *_export_flags(folder), "--out", folder.model, "--footage")


def _export_flags(folder: DemoFolder) -> Words:
    return ["--ckpt", folder.best, "--cache", folder.cache, "--vae", folder.vae]


def _rollout_flags(robot: Plan | None) -> Words:
    """Roll out the first test episode, or the held-out end of the only one, for a bounded time."""
    if robot is None:
        return []
    span = robot.split.test[0]
    start = ["--start", span.start * robot.stride] if span.start else []
    return ["--episode", span.episode, *start, "--frames", min(span.length, ROLLOUT_STEPS)]


def _print_what_next(folder: DemoFolder, tested: bool, preset: str) -> None:
    out = folder.out
    model = str(folder.model)
    print(f"\n{out / 'comparison.mp4'} and {out / 'preview.gif'} show held-out episodes beside the truth.")
    print(f"Step the model with litloom.lit_models.Simulator.from_pretrained({model!r}).")
    sharing = command_line("litloom", "export", "--ckpt", model, "--out", out / "to_share")
    print(f"{model} holds footage of a few episodes. For a copy without it, to share: {sharing}")
    if tested:
        print(f"Verdict: {(out / 'world' / VERDICT_FILE).read_text(encoding='utf-8').strip()}")
        print("To train longer, run a fit command above with a larger --trainer.max_steps, and then the demo again.")
    if preset == "tiny":
        print("The tiny preset only shows that every part runs, so expect a blur. --preset demo learns.")
    print(f"Play it in a browser: litloom play --ckpt {quote(model)}")


def _room_recipe(preset: str) -> StageFlags:
    episodes: Words = ["--episodes", f"0-{ROOM_EPISODES[preset] - 1}"]
    world: Words = ["--config", "world/play"]
    if preset == "tiny":
        # With a lone first frame, every simulator step takes equally many action rows.
        world = ["--config", "world/tiny", "--model.lone_first_frame", "true"]
    return StageFlags(
        vae=["--config", f"video_vae/{preset}"],
        cache=[*episodes, "--mode", "clip", "--batch", 64, "--height", 32, "--width", 32],
        world=world,
        tested=False,
    )


def _rooms_recipe(preset: str) -> StageFlags:
    vae: Words = ["--config", "video_vae/rooms"]
    world: Words = ["--config", "world/rooms"]
    if preset == "tiny":
        vae += [*TINY["vae"], "--data.room_episodes", 8]
        world += TINY["world"]
    episodes: Words = ["--episodes", f"0-{ROOMS_EPISODES[preset] - 1}"]
    return StageFlags(vae, ["--rooms", *episodes, "--batch", 64, "--height", 32, "--width", 32], world, tested=True)


def _robot_recipe(flags: Namespace, robot: Plan) -> StageFlags:
    views = ",".join(robot.views)
    episodes = format_episodes(robot.episodes)
    height, width = robot.size
    split: Words = ["--data.val_fraction", VAL_FRACTION, "--data.test_fraction", TEST_FRACTION]

    vae: Words = ["--config", "video_vae/robot", "--data.views", views, "--data.height", height, "--data.width", width]
    last = robot.split.train[-1]
    if last.episode in {span.episode for span in (*robot.split.val, *robot.split.test)}:
        # The end of the only training episode is held out. The VAE counts frames differently, so give it the same cut.
        share = 1 - last.stop * robot.stride / robot.source.lengths[last.episode]
        vae += ["--data.episodes", last.episode, "--data.val_fraction", share, "--data.test_fraction", 0]
        vae += ["--data.target_fps", "null"]
    else:
        vae += ["--data.episodes", episodes, *split]

    latents: Words = ["--dataset-root", flags.dataset_root, "--views", views, "--episodes", episodes]
    latents += ["--height", height, "--width", width]
    if flags.action_key:
        latents += ["--action-key", flags.action_key]

    world: Words = ["--config", f"world/{robot.kind}", "--data.frame_stride", robot.stride, *split]
    if flags.preset == "tiny":
        vae += TINY["vae"]
        world += TINY["world"]
    return StageFlags(vae, latents, world, tested=True)
