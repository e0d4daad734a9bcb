"""Run policies in a simulator from the same starts, and rank them."""

import json
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from ...callbacks.progress import ProgressMeter
from ...datamodules.episode_lists import format_episodes
from ...datamodules.formats.text_files import read_object
from ...datamodules.sources.hub import local_dataset
from ...lit_models import Simulator
from ...lit_models.core.errors import UserError, require_at_least
from ...lit_models.core.io.atomic import atomic_write
from ...lit_models.world.inference.worlds import as_starts, default_steps, open_worlds, with_every_object
from ...lit_models.world.weights.evaluation_starts import EvaluationStart, read_evaluation_starts
from ..calling import command
from ..flag_values import device_flag, episodes_flag
from .judging import Judging
from .policies import IDLE, RANDOM, IdlePolicy, PolicyFailure, PolicyProcess, RandomPolicy, policy_specs
from .report import page
from .results import Results, as_text, summarize
from .starts import starts_of_dataset
from .trials import Outcome, Trials

JSON_FILE = "evaluation.json"
PAGE_FILE = "evaluation.html"
MOST_STARTS = 2000
LONGEST_TIMEOUT = 24 * 3600


@command
def evaluate(
    *,
    ckpt: str | Path,
    policy: Sequence[str | Callable[..., Any]],
    out: str | Path | None = None,
    success: str | Callable[..., Any] | None = None,
    steps: int | None = None,
    dataset_root: str | Path | None = None,
    episodes: str | Sequence[int] | None = None,
    videos: int = 4,
    timeout: float = 60,
    lerobot_python: str | Path | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> dict[str, Any]:
    """Run policies in a simulator from the same held-out starts, beside an idle and a random one, and rank them.

    Args:
        ckpt: A world model's export, such as the demo's model folder, or the export's Hub name.
        policy: A policy. Give the flag once for each: FILE.py:NAME or MODULE:NAME for a callable that takes an
            observation and returns an action or a chunk of them, FILE.py:NAME:ARGUMENT for a function that returns
            such a callable, or a LeRobot checkpoint's folder. LABEL= before any of these names it.
        out: The folder for evaluation.json and evaluation.html. Default: a new folder under runs/.
        success: Your own function of an observation, as FILE.py:NAME or MODULE:NAME. It returns whether the task is
            done, or a number. Default: the model's judge.
        steps: The most rows of actions in an episode. Default: the length of the longest held-out episode.
        dataset_root: Start from the first pictures of this LeRobot data set, leaving out episodes that the model
            trained on unless --episodes names them. Default: the export's held-out episodes.
        episodes: Start from only these episodes, such as 0,3,10-19.
        videos: The number of starts that the page shows videos of.
        timeout: A policy has hung if one call takes more seconds than this. Loading may take ten times as long.
        lerobot_python: The Python of the environment that has LeRobot. Default: this one.
        seed: The seed of the policies' own randomness, and of the model's.
        device: The device of the world model, such as cpu or cuda:1. An object model runs on the CPU.

    Returns:
        The content of evaluation.json.
    """
    require_at_least(1, **{"--steps": steps})
    require_at_least(0, **{"--videos": videos, "--seed": seed})
    if not 0 < timeout <= LONGEST_TIMEOUT:
        raise UserError(f"--timeout is {timeout}; it must be above 0, and at most {LONGEST_TIMEOUT} seconds.")
    if not policy:
        raise UserError("There is no policy to evaluate. Give --policy.")
    folder = _output_folder(out)
    specs = policy_specs(policy, _interpreter(lerobot_python))
    if Path(ckpt, "demo.json").is_file():
        raise UserError(f"{ckpt} is the folder of a demo. Give its model: --ckpt {Path(ckpt, 'model')}")
    sim = Simulator.from_pretrained(ckpt, device_flag(device))
    open_worlds(sim, 1)  # It refuses a model that no policy can act in.
    judging = Judging.of(sim, Path(ckpt), success)
    starts, trained = _starts(sim, dataset_root, episodes_flag(episodes))
    if judging.kind == "none":
        starts = starts[: max(1, videos)]
    trials = Trials(sim, starts, judging, steps or default_steps(sim, starts), videos, seed)
    folder.mkdir(parents=True, exist_ok=True)

    players: dict[str, Any] = {IDLE: nullcontext(IdlePolicy(sim)), RANDOM: nullcontext(RandomPolicy(sim))}
    players.update({spec.name: PolicyProcess(spec, timeout) for spec in specs})
    outcomes = []
    with _few_threads(sim), ProgressMeter("evaluate", "episodes", len(players) * len(starts)) as meter:
        for name, player in players.items():
            outcome = Outcome(name, is_control=name in (IDLE, RANDOM))
            try:
                with player as running:
                    trials.run(running, outcome, lambda: meter.advance(1))
            except PolicyFailure as failure:
                outcome.failure = str(failure)
                outcome.traceback = failure.traceback
                meter.advance(len(starts) - len(outcome.scores))
            outcomes.append(outcome)
            results = summarize(_name_of(ckpt), judging, starts, trials.steps, outcomes)
            results["warnings"] += _further_warnings(trials, outcomes, trained)
            results["unfinished"] = list(players)[len(outcomes) :]
            _write(folder, results, outcomes)  # If the command is stopped, the finished policies' results remain.

    print(f"\n{as_text(results)}\n\nWrote the page {folder / PAGE_FILE}, and {folder / JSON_FILE}")
    if len(results["failed"]) == len(specs):
        raise UserError(f"Every policy failed. {folder / JSON_FILE} has the traceback of each that raised an error.")
    return results


def _further_warnings(trials: Trials, outcomes: Sequence[Outcome], trained: Sequence[int]) -> list[str]:
    warnings = []
    if trained:
        warnings.append(f"The model trained on {len(trained)} of these episodes ({format_episodes(trained)[:80]}).")
    for outcome in outcomes:
        if trials.looks_normalized(outcome):
            warnings.append(
                f"No action of {outcome.name} exceeds {outcome.largest_action:.2g}, and the recorded ones are far "
                "larger. If its actions are normalised, make it return the data set's units."
            )
    return warnings


def _has_only_failures(folder: Path) -> bool:
    """Return whether the folder's evaluation finished without any result, as after a mistyped name."""
    try:
        results = read_object(folder / JSON_FILE)
        return not results["unfinished"] and all(policy["is_control"] for policy in results["policies"])
    except (UserError, OSError, KeyError, TypeError):
        return False


def _output_folder(out: str | Path | None) -> Path:
    folder = Path(out or time.strftime("runs/evaluation-%Y%m%d-%H%M%S"))
    if folder.is_file():
        raise UserError(f"--out {folder} is a file. Give a folder.")
    for name in (JSON_FILE, PAGE_FILE):
        if (folder / name).exists() and not _has_only_failures(folder):
            raise UserError(f"{folder / name} exists, and would be replaced. Give another --out.")
    return folder


def _interpreter(given: str | Path | None) -> str | None:
    if given is not None and shutil.which(given) is None:
        raise UserError(f"--lerobot-python {given} is no program. Give one such as ~/lerobot/.venv/bin/python.")
    return None if given is None else str(given)


def _starts(
    sim: Simulator, root: str | Path | None, episodes: Sequence[int] | None
) -> tuple[list[EvaluationStart], list[int]]:
    """Return the starts, and those of their episodes that the model trained on."""
    trained: list[int] = []
    if root is not None:
        starts, trained = starts_of_dataset(sim, local_dataset(root, sim.model.origin.camera_names, episodes), episodes)
    else:
        starts = read_evaluation_starts(sim.export)
        if not starts:
            raise UserError(
                "The model holds no held-out starts. Name a data set with --dataset-root, or give an export that "
                "`litloom demo` or `litloom export --footage` made."
            )
        held = [start.episode for start in starts if start.episode is not None]
        if episodes is not None and not set(episodes) <= set(held):
            raise UserError(f"The export holds only episodes {format_episodes(held)}. For others, give --dataset-root.")
        starts = [start for start in starts if episodes is None or start.episode in episodes]
    if len(starts) > MOST_STARTS:
        raise UserError(f"There are {len(starts)} starts, and the limit is {MOST_STARTS}. Choose with --episodes.")
    return as_starts(sim, with_every_object(sim, starts)), trained


@contextmanager
def _few_threads(sim: Simulator) -> Iterator[None]:
    """One world of an object model is too small to share among threads, and the policy needs the other cores."""
    threads = torch.get_num_threads()
    if sim.object_model is not None:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _name_of(ckpt: str | Path) -> str:
    """The page is made to be handed on, so it names the model without the whole path."""
    return "/".join(Path(ckpt).resolve().parts[-2:])


def _write(folder: Path, results: Results, outcomes: Sequence[Outcome]) -> None:
    with atomic_write(folder / JSON_FILE) as file:
        file.write(json.dumps(results, indent=2).encode() + b"\n")
    with atomic_write(folder / PAGE_FILE) as file:
        file.write(page(results, outcomes).encode(errors="replace"))
