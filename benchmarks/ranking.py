"""Whether the demo's simulator ranks policies as the true simulator does, on Push-T and on Meta-World's push.

It takes about 90 minutes on two cores. Given a folder as its argument, it keeps its files there, and resumes from it.
The model sees no object's pose, and no episode of a ranked policy.
"""

import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cloning import Policy, Recipe, clone, validation_errors
from measure import real_or_tiny, rounded, sample, with_peak_bytes
from recordings import Episode, read_episodes, record, write_episodes
from true_tasks import STATE, BuiltInTable, MetaWorldPush, PushT, Task, require_simulators, true_score

from litloom.commands.api import demo, evaluate

TASKS = real_or_tiny({"pusht": PushT, "metaworld": MetaWorldPush}, {"pusht": BuiltInTable, "metaworld": BuiltInTable})
MODELS = {"pusht": "pusht", "metaworld": "metaworld", "metaworld_successes": "metaworld"}
"""The name of each data set that models are made from, and its task."""
SEEDS = real_or_tiny((0, 1, 2), (0,))
STARTS = real_or_tiny({"pusht": 100, "metaworld": 100}, {"pusht": 2, "metaworld": 2})
FIRST_START = {"pusht": 100_000, "metaworld": 200_000}
FIRST_EPISODE = 2000
EPISODES = real_or_tiny(400, 24)
CLUMSINESS = 0.6
"""Every fourth episode is the expert's. The others are a clumsy expert's, and two in five of those fail."""
TINY_RECIPES = [Recipe(4, (1, 2, 3), 8, 4, 0)]
RECIPES = {
    "pusht": [
        Recipe(185, (500, 2000, 5000), 256, 8, 101),
        Recipe(90, (700, 3500), 192, 4, 102),
        Recipe(15, (500, 2500), 256, 8, 103),
        Recipe(150, (2500,), 48, 4, 104),
        Recipe(185, (3000,), 256, 3, 105),
        Recipe(40, (2500,), 128, 6, 106),
        Recipe(185, (200,), 128, 8, 107),
        Recipe(140, (1500,), 128, 6, 108),
    ],
    "metaworld": [
        Recipe(90, (200, 600, 2500), 192, 3, 201),
        Recipe(40, (300, 1200), 128, 4, 202),
        Recipe(5, (300, 1500), 128, 2, 203),
        Recipe(70, (900,), 32, 4, 204),
        Recipe(60, (800,), 96, 1, 205),
        Recipe(12, (1200,), 128, 6, 206),
        Recipe(90, (1000,), 128, 8, 207),
        Recipe(25, (500,), 256, 3, 208),
    ],
}
"""They differ in their data, size, training and chunks. The model was developed on other policies, starts and, for
Meta-World, recordings."""


def recorded_episodes(task: Task) -> Iterator[Episode]:
    rng = np.random.default_rng(2)
    for number in range(EPISODES):
        task.reset(FIRST_EPISODE + number)
        yield record(task, task.expert(rng, 0 if number % 4 == 0 else CLUMSINESS), task.steps + 1)


def dataset_of(name: str, work: Path) -> Path:
    if name == "pusht" and TASKS[name] is PushT:
        return sample("lerobot/pusht_v21_human")
    return work / name / "data"


def write_datasets(name: str, task: Task, work: Path) -> None:
    """Record what is not among the samples, and the first picture of each start as a data set of its own."""
    if not (dataset_of(name, work) / "meta/info.json").exists():
        episodes = list(recorded_episodes(task))
        successes = [episode for episode in episodes[::4] if episode["next.success"].any()]
        write_episodes(dataset_of(f"{name}_successes", work), successes, task.fps, "Push the puck to the goal.")
        write_episodes(dataset_of(name, work), episodes, task.fps, "Push the puck to the goal.")
    starts = []
    for number in range(STARTS[name]):
        task.reset(FIRST_START[name] + number)
        starts.append(record(task, lambda: np.zeros(task.action_dim, np.float32), rows=1))
    write_episodes(work / name / "starts", starts, task.fps, "")


def split_demonstrations(name: str, work: Path) -> tuple[list[Episode], list[Episode]]:
    """Return the demonstrations that policies are cloned from, and the last tenth, which validates them."""
    demonstrations = read_episodes(dataset_of(name if name == "pusht" else f"{name}_successes", work))
    cut = round(0.9 * len(demonstrations))
    return demonstrations[:cut], demonstrations[cut:]


def baseline_figures(name: str, work: Path, true: Sequence[float]) -> dict[str, float]:
    """Rank by twelve kinds of validation error, and give the best figure that any of them reaches."""
    _, held_out = split_demonstrations(name, work)
    files = [work / name / own["file"] for own in true_results(name, work).values()]
    errors = [validation_errors(Policy.load(file), held_out) for file in files]
    rankings = [[-own[kind] for own in errors] for kind in errors[0]]
    return {
        "pearson_validation_error": max(pearson(ranking, true) for ranking in rankings),
        "mmrv_validation_error": min(mmrv(ranking, true) for ranking in rankings),
    }


def true_results(name: str, work: Path) -> dict[str, dict[str, Any]]:
    """Train the task's policies, and return each one's file and its true score from each start."""
    path = work / name / "truth.json"
    if path.exists():
        return json.loads(path.read_text())
    task = TASKS[name]()
    write_datasets(name, task, work)
    demonstrations, _ = split_demonstrations(name, work)
    results = {}
    for recipe in real_or_tiny(RECIPES[name], TINY_RECIPES):
        for updates, policy in clone(demonstrations, recipe):
            label = f"{recipe.demonstrations} demos, {updates} updates, width {recipe.width}, chunk {recipe.chunk}"
            file = f"policy_{recipe.seed}_{updates}.pt"
            policy.save(work / name / file)
            scores = [true_score(task, policy.act, FIRST_START[name] + number) for number in range(STARTS[name])]
            results[label] = {"file": file, "scores": scores}
            print(f"{name}: {label}: true score {statistics.mean(scores):.3f}", flush=True)
    task.close()
    path.write_text(json.dumps(results))
    return results


def timed_demo(root: Path, out: Path, seed: int) -> float:
    torch.set_num_threads(1)
    began = time.perf_counter()
    demo(dataset_root=root, out=out, seed=seed, preset=real_or_tiny("demo", "tiny"), device="cpu")
    return time.perf_counter() - began


def model_results(name: str, seed: int, work: Path) -> dict[str, Any]:
    """Run the demo and `evaluate`. After the first seed, the demo makes only its object model and its export anew."""
    path = work / name / f"seed_{seed}.json"
    if path.exists():
        return json.loads(path.read_text())
    task = MODELS[name]
    seconds, peak_bytes = with_peak_bytes(timed_demo, dataset_of(name, work), work / name / "demo", seed)
    truth = true_results(task, work)
    results = evaluate(
        ckpt=work / name / "demo/model",
        policy=[f"{label}=cloning:load_policy:{work / task / own['file']}" for label, own in truth.items()],
        dataset_root=work / task / "starts",
        steps=TASKS[task].steps,
        success=real_or_tiny(None, lambda observation: observation[STATE][0]),  # A tiny model has no judge.
        out=tempfile.mkdtemp(prefix=f"evaluation_{seed}_", dir=work / name),
    )
    if results["failed"]:
        raise RuntimeError(f"Policies failed: {results['failed']}")
    starts = results["episodes"]
    kept = {key: results[key] for key in ("can_judge", "score", "episodes")}
    kept |= {"seconds": seconds, "peak_bytes": peak_bytes}
    kept["scores"] = {policy["name"]: policy.get("scores", [0.0] * len(starts)) for policy in results["policies"]}
    path.write_text(json.dumps(kept))
    return kept


def pearson(first: Sequence[float], second: Sequence[float]) -> float:
    if len(set(first)) == 1 or len(set(second)) == 1:
        return 0.0
    return statistics.correlation(first, second)


def mmrv(predicted: Sequence[float], true: Sequence[float]) -> float:
    """Return the mean maximum rank violation (Li et al., 2024): each policy's largest true gap to one put wrongly."""
    ours = np.array(predicted)
    theirs = np.array(true)
    is_wrong = (ours[:, None] < ours) != (theirs[:, None] < theirs)
    return float((is_wrong * np.abs(theirs[:, None] - theirs)).max(axis=1).mean())


def figures_of(name: str, work: Path) -> dict[str, Any]:
    truth = true_results(MODELS[name], work)
    true_episodes = np.array([own["scores"] for own in truth.values()])
    true = true_episodes.mean(axis=1).tolist()
    runs = [model_results(name, seed, work) for seed in SEEDS]
    by_seed = {}
    for seed, run in zip(SEEDS, runs, strict=True):
        episodes = np.array([run["scores"][label] for label in truth])
        ours = episodes.mean(axis=1).tolist()
        by_seed[str(seed)] = {
            "pearson": pearson(ours, true),
            "mmrv": mmrv(ours, true),
            "episode_pearson": pearson(episodes.ravel().tolist(), true_episodes[:, run["episodes"]].ravel().tolist()),
            "bias": statistics.mean(ours) - statistics.mean(true),
            "idle": statistics.mean(run["scores"]["idle"]),
            "can_judge": float(run["can_judge"]),
            "scores_success": float(run["score"] == "success"),
            "starts": len(run["episodes"]),
        }
    figures = {key: statistics.mean(own[key] for own in by_seed.values()) for key in by_seed[str(SEEDS[0])]}
    figures.update(baseline_figures(MODELS[name], work, true))
    figures["demo_minutes"] = runs[0]["seconds"] / 60
    figures["demo_gigabytes"] = max(run["peak_bytes"] for run in runs) / 1e9
    figures["by_seed"] = {seed: rounded(own, 3) for seed, own in by_seed.items()}
    return {f"{name}_{key}": value for key, value in figures.items()}


def plot(work: Path) -> None:
    """Draw each policy's score in our model, as the mean over the seeds, against its true one."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.2, 3.5), layout="constrained")
    titles = {"pusht": "Push-T: best reward", "metaworld": "Meta-World push: success"}
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        truth = true_results(name, work)
        runs = [model_results(name, seed, work) for seed in SEEDS]
        true = [np.mean(own["scores"]) for own in truth.values()]
        ours = [np.mean([run["scores"][label] for run in runs]) for label in truth]
        top = 1.08 * max(*true, *ours)
        axes.plot([0, top], [0, top], color="0.8", linewidth=1, zorder=0)
        axes.scatter(true, ours)
        axes.set(title=title, xlabel="in the true simulator", ylabel="in litloom's model", xlim=(0, top), ylim=(0, top))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(work / "ranking.png", dpi=100)


def run_task(task: str, work: Path) -> dict[str, Any]:
    torch.set_num_threads(1)
    true_results(task, work)
    figures = {}
    for name in MODELS:
        if MODELS[name] == task:
            figures.update(figures_of(name, work))
    return figures


def main(work: Path) -> None:
    if TASKS["pusht"] is PushT:
        require_simulators()
    figures = {}
    with ProcessPoolExecutor(len(TASKS), multiprocessing.get_context("spawn")) as processes:
        for own in processes.map(run_task, TASKS, [work] * len(TASKS)):
            figures.update(own)
    plot(work)
    print(json.dumps(rounded(figures)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else folder).absolute())
