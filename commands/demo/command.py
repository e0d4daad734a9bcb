"""Run the whole pipeline, from videos to an interactive world model: train a VAE, cache latents, train, export."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from ...callbacks.run_folder import VERDICT_FILE
from ...callbacks.score_record import ScoreRecord
from ...datamodules.clips import Span
from ...datamodules.episode_lists import as_names
from ...datamodules.sources import source_path
from ...datamodules.sources.hub import local_dataset
from ...lit_models import Simulator
from ...lit_models.core.errors import UserError
from ...lit_models.core.quoting import command_line, quote
from ...lit_models.objects.dynamics import NothingMoves
from ...lit_models.objects.verdict import faults
from ...lit_models.reward.verdict import judges_reward, judges_success
from ..cache import cache
from ..calling import command
from ..export.card.state import describe_state_scores
from ..export.card.writing import write_card
from ..export.command import export
from ..flag_values import device_flag, episodes_flag
from ..rollout.command import rollout
from ..rollout.footage import ModelFootage
from ..train.command import fit, test, validate
from .budget import check_minutes
from .folder import DemoFolder
from .objects import startable, why_unsuited
from .plan import Plan, make_plan
from .recipes import FitArguments, StageArguments, dataset_recipe, room_recipe, rooms_recipe
from .sizes import SizeChoice
from .sizing import Sizing
from .stages import Stages
from .videos import write_comparison, write_object_videos, write_preview


@command
def demo(
    *,
    out: str | Path = "runs/demo",
    preset: Literal["tiny", "demo"] = "demo",
    dataset_root: str | Path | None = None,
    views: str | Sequence[str] | None = None,
    episodes: str | Sequence[int] | None = None,
    action_key: str | Sequence[str] | None = None,
    rooms: bool = False,
    device: str | torch.device | None = None,
    minutes: float | None = None,
    height: int | None = None,
    width: int | None = None,
    state_key: str | Sequence[str] | None = None,
    seed: int | None = None,
) -> Path:
    """Run the whole pipeline, from videos to an interactive world model: train a VAE, cache latents, train the world
    model, and export it.

    With the same inputs, each stage resumes. With others, the stages that depend on them are made again.

    Args:
        out: The folder for the exported model, the videos and each stage's files.
        preset: demo learns in minutes; tiny is a smoke test that takes seconds.
        dataset_root: A LeRobot data set or its Hub name, a video, or a folder of videos or of posed scenes. Default: a
            built-in room.
        views: Up to four cameras, comma-separated. Default: all colour cameras, up to four.
        episodes: The episodes to use, such as 0,3,10-19. Default: all.
        action_key: The action columns, comma-separated. Default: action or actions, or else all action.*.
        rooms: Use a different built-in room for each episode, and train a model that remembers what it has seen.
        device: The device to compute on, such as cpu, cuda:1 or mps. Default: cuda if available, or else cpu.
        minutes: About how long the whole demo may take. More time buys more updates, and then a larger network.
            Default: 18 for one camera, and half as much again for each further one. A small data set takes less.
        height: The height at which the model predicts each camera. Default: about 48, or about 96 on a GPU.
        width: The width. If only one side is given, the other follows the camera's aspect ratio.
        state_key: The columns of the robot's state, comma-separated, or none. Default: observation.state or state, or
            else all the columns under one of those names.
        seed: The random seed of the object model, for seeing how much a ranking depends on it. Default: its preset's.

    Returns:
        The folder of the exported model, which `Simulator.from_pretrained` opens.
    """
    began = time.monotonic()
    out = Path(out)
    preview_device = device_flag(device)
    check_minutes(minutes)
    size_choice = SizeChoice(preset, height, width, on_gpu=preview_device.type == "cuda")
    if dataset_root is None and (height or width):
        raise UserError("--height and --width size a data set's pictures. Give one with --dataset-root.")
    if dataset_root is None and (views or episodes or action_key or state_key):
        raise UserError(
            "--views, --episodes, --action-key and --state-key choose from a data set. Give one with --dataset-root."
        )
    if rooms and dataset_root is not None:
        raise UserError("--rooms is built-in data. Leave it out, or leave out --dataset-root.")
    if action_key is not None and not isinstance(action_key, str):
        action_key = ",".join(action_key)
    root = None
    if dataset_root is not None:
        root = local_dataset(dataset_root, as_names(views), episodes_flag(episodes))
    folder = DemoFolder(out)
    folder.require_usable(root)

    inputs: dict[str, Any] = {"preset": preset, "rooms": rooms, "minutes": minutes, "dataset_root": None}
    if seed is not None:
        inputs["seed"] = seed
    test_spans: Sequence[Span] = []
    plan = None
    if root is not None:
        size_choice = replace(size_choice, earlier=folder.recorded_size())
        chosen = episodes_flag(episodes)
        plan = make_plan(root, preset, views, chosen, action_key, folder, size_choice, as_names(state_key))
        inputs["dataset_root"] = str(source_path(root))
        inputs.update(plan.inputs())
        test_spans = plan.split.test
        recipe = dataset_recipe(preset, root, plan, action_key)
        print(plan.describe())
    elif rooms:
        recipe = rooms_recipe(preset)
    else:
        recipe = room_recipe(preset)

    stage_count = 6 if recipe.is_tested else 5
    if recipe.state is not None:
        stage_count += 2
    with folder.locked():
        folder.follow_inputs(inputs)
        sizing = Sizing.of(recipe, plan, preset, folder.recorded_minutes(), began)
        tries_objects = root is not None and _suits_objects(recipe, folder, root)
        if plan is not None and plan.state is not None and len(plan.views) > 1:
            print("Objects: none with several cameras. For an object model, give --views one fixed camera.")
        if tries_objects:
            stage_count += 3
        elif recipe.reward is not None:
            stage_count += 2
        stages = Stages(stage_count, device, sizing.budget)
        # Every path is given anew, since those in the checkpoints are wrong once the folder has been moved or copied.
        _fit_vae(stages, folder, sizing, root)
        folder.follow_vae()
        caching_began = time.monotonic()
        stages.run(cache, what="latents", **recipe.cache, vae=folder.vae, out=folder.cache)
        caching_seconds = folder.record_caching(time.monotonic() - caching_began)
        if recipe.state is not None:
            _fit_and_test_state(stages, folder, sizing, root)
        object_model = None
        if tries_objects:
            object_model = _choose_objects(stages, folder, sizing, root, seed)
        reward_model = None
        about_success = ""
        needs_judge = object_model is None or not _judges_anything(folder.out / "objects")
        if needs_judge and recipe.reward is not None:
            if tries_objects:
                stages.total += 2
            reward_model = _fit_and_test_reward(stages, folder, sizing, root)
            about_success = (out / "reward" / VERDICT_FILE).read_text(encoding="utf-8").strip()
        elif needs_judge and plan is not None and plan.labels is not None:
            about_success = f"there is no judge. {plan.labels.fault}"
        is_brief = object_model is not None and sizing.may_be_brief
        folder.follow_objects(object_model is not None, is_brief)
        if is_brief:
            sizing = sizing.brief()
        _fit_world(stages, folder, sizing, caching_seconds)
        if recipe.is_tested:
            stages.run(test, ckpt_path=folder.best, data={"path": folder.cache})
        _export(stages, folder, object_model, reward_model)

        simulator = Simulator.from_pretrained(folder.model, preview_device)
        stages.run(rollout, ckpt=folder.model, out=out / "rollout.mp4", **recipe.rollout)
        _write_videos(simulator, folder, plan, test_spans)
    _print_what_next(folder, recipe.is_tested, preset, object_model is not None, about_success)
    return folder.model


def _fit_vae(stages: Stages, folder: DemoFolder, sizing: Sizing, root: Path | None) -> None:
    arguments = FitArguments()  # A stage that has begun goes on with its own settings, which the user may have changed.
    if not folder.has_begun("vae"):
        arguments = sizing.vae()
    stages.run(fit, **_fit_keywords(arguments, folder.out / "vae", root))


def _fit_and_test_state(stages: Stages, folder: DemoFolder, sizing: Sizing, root: Path | None) -> None:
    arguments = FitArguments()
    if not folder.has_begun("state"):
        arguments = sizing.state()
    stages.run(fit, **_fit_keywords(arguments, folder.out / "state", root))
    stages.run(test, ckpt_path=folder.state_model, data={"path": root})


def _judges_anything(run_folder: Path) -> bool:
    record = ScoreRecord.read(run_folder)
    return record is not None and (judges_success(record.scores) or judges_reward(record.scores))


def _fit_and_test_reward(stages: Stages, folder: DemoFolder, sizing: Sizing, root: Path | None) -> Path:
    arguments = FitArguments()
    if not folder.has_begun("reward"):
        arguments = sizing.reward()
    stages.run(fit, **_fit_keywords(arguments, folder.out / "reward", root))
    checkpoint = folder.best_of("reward")
    stages.run(test, ckpt_path=checkpoint, data={"path": root})
    return checkpoint


def _suits_objects(recipe: StageArguments, folder: DemoFolder, root: Path) -> bool:
    if recipe.objects is None:
        return False
    if folder.has_begun("objects"):
        return True
    reason = why_unsuited(recipe.objects, root)
    print("Objects: found" if reason is None else f"Objects: none, so the world model is the simulator. {reason}")
    return reason is None


def _choose_objects(
    stages: Stages, folder: DemoFolder, sizing: Sizing, root: Path | None, seed: int | None
) -> Path | None:
    """Train the object model, and return its checkpoint if it passes the controls on the validation episodes."""
    arguments = FitArguments()
    if not folder.has_begun("objects"):
        arguments = sizing.objects()
    keywords = _fit_keywords(arguments, folder.out / "objects", root)
    if seed is not None and arguments.config is not None:
        keywords["seed_everything"] = seed
    try:
        stages.run(fit, **keywords)
    except NothingMoves as error:
        print(f"The world model is the simulator. {error}")
        stages.total -= 2
        return None
    checkpoint = folder.best_of("objects")
    result = stages.run(validate, ckpt_path=checkpoint, data={"path": root})
    found = faults({key.removeprefix("val/"): value for key, value in result.metrics.items()})
    if found:
        print(f"The world model is the simulator. The object model cannot judge policies: {'; '.join(found)}.")
        stages.total -= 1
        return None
    print("The object model passes the controls on the validation episodes, so it is the simulator.")
    stages.run(test, ckpt_path=checkpoint, data={"path": root})
    return checkpoint


def _write_videos(simulator: Simulator, folder: DemoFolder, plan: Plan | None, spans: Sequence[Span]) -> None:
    mp4 = folder.out / "comparison.mp4"
    gif = folder.out / "preview.gif"
    model = simulator.object_model
    if model is not None and plan is not None and (shown := startable(model, plan.source, spans)):
        write_object_videos(model, plan.source, shown, mp4, gif)
        return
    footage = ModelFootage(simulator, folder.cache)
    write_preview(footage, gif, spans)
    write_comparison(footage, mp4, spans)


def _fit_world(stages: Stages, folder: DemoFolder, sizing: Sizing, caching_seconds: float) -> None:
    """Train the world model. If it pauses, its pace so far decides how many more updates it gets."""
    run_folder = folder.out / "world"
    arguments = FitArguments()
    if not folder.has_begun("world"):
        arguments = sizing.world(folder.cache, stages.device, caching_seconds)
    began = time.monotonic()
    stages.run(fit, **_fit_keywords(arguments, run_folder, folder.cache))
    if sizing.budget is None or "max_time" not in arguments.trainer:
        return
    rest = sizing.budget.second_part(folder.world_updates(), time.monotonic() - began)
    print("\nTraining has paused, so that its pace so far can decide how many more updates fit in the time.")
    stages.run_again(fit, **_fit_keywords(rest, run_folder, folder.cache))


def _fit_keywords(arguments: FitArguments, run_folder: Path, data_path: Path | None) -> dict[str, Any]:
    data = dict(arguments.data)
    if data_path is not None:
        data["path"] = data_path
    trainer = dict(arguments.trainer)
    trainer["default_root_dir"] = run_folder
    return {"config": arguments.config, "data": data, "model": arguments.model, "trainer": trainer, "ckpt_path": "last"}


def _export(stages: Stages, folder: DemoFolder, object_model: Path | None, reward_model: Path | None) -> None:
    if folder.export_is_current(object_model, reward_model):
        stages.announce(f"{folder.model} holds these weights already.")
        write_card(folder.model)  # An export that was stopped at its last step has none.
        return
    folder.set_aside("model", "that export is of other weights, of an earlier version, or unfinished")
    stages.run(
        export,
        ckpt=folder.best,
        cache=folder.cache,
        vae=folder.vae,
        state_model=folder.state_model,
        object_model=object_model,
        reward_model=reward_model,
        out=folder.model,
        footage=True,
    )


def _print_what_next(folder: DemoFolder, is_tested: bool, preset: str, has_objects: bool, about_success: str) -> None:
    out = folder.out
    model = str(folder.model)
    print(f"\n{out / 'comparison.mp4'} and {out / 'preview.gif'} show held-out episodes beside the truth.")
    print(f"Step the model with litloom.lit_models.Simulator.from_pretrained({model!r}).")
    sharing = command_line("litloom", "export", "--ckpt", model, "--out", out / "to_share")
    print(f"{model} holds footage of your episodes. For a copy without it, to share: {sharing}")
    state_record = ScoreRecord.read(out / "state")
    if state_record is not None and not has_objects:
        print(f"State: {describe_state_scores(state_record.scores)}")
    if about_success:
        print(f"Success: {about_success}")
    if has_objects:
        print(f"Verdict: {(out / 'objects' / VERDICT_FILE).read_text(encoding='utf-8').strip()}")
        print(f"Rank your policies: litloom evaluate --ckpt {quote(model)} --policy A --policy B")
    elif is_tested:
        verdict = (out / "world" / VERDICT_FILE).read_text(encoding="utf-8")
        print(f"Verdict: {verdict.strip()}")
        print("To train longer, give --minutes, or run the last fit with more --trainer.max_steps and then the demo.")
    if preset == "tiny":
        print("The tiny preset only shows that every part runs, so expect a blur. --preset demo learns.")
    print(f"Play it in a browser: litloom play --ckpt {quote(model)}")
