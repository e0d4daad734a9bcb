"""The default demo's pictures on held-out episodes against a frozen frame, their speed, and the speed of training.

It runs the demo on two robots, and the recipe of version 0.2 beside today's, which takes about an hour on two cores.
The perceptual distance uses a ResNet-50, which litloom neither trains with nor tests with.
"""

import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torchvision
from measure import DEVICE, real_or_tiny, rounded, sample, with_peak_bytes
from samples import default_folder

from litloom.commands.api import demo, fit
from litloom.datamodules.sources import open_source
from litloom.lit_models import Simulator
from litloom.lit_models.core.io.pretrained import locate, read_weights
from litloom.lit_models.world.rendering.images import resized_pixels

SIZE = real_or_tiny((192, 256), (48, 64))
HORIZON_SECONDS = real_or_tiny(2, 0.3)
HOLD_SECONDS = real_or_tiny(60, 1)
PRESET = real_or_tiny("demo", "tiny")
RESNET = "timm/resnet50.a1_in1k"
BASELINE_UPDATES = real_or_tiny(2000, 2)
OUR_UPDATES = real_or_tiny((900, 1300, 2000, 3000), (2,))
"""Today's recipe is trained afresh for each of these lengths, until one reaches the baseline's score."""
RIGHT_HAND = slice(20, 26)
"""The humanoid's fingers among its actions. Higher values open them."""


class Clip(NamedTuple):
    """True pictures at the model's rate, and the rows of actions between the first and the last."""

    pictures: list[np.ndarray]
    actions: np.ndarray


class ResNet50Distance:
    """The squared distance between unit-length features, summed over the first four stages."""

    def __init__(self) -> None:
        self.network = torchvision.models.resnet50().eval()
        if real_or_tiny(True, False):
            self.network.load_state_dict(read_weights(locate(RESNET, "")))

    @torch.no_grad()
    def features(self, pixels: np.ndarray) -> list[torch.Tensor]:
        network = self.network
        image = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
        x = torchvision.transforms.functional.normalize(image, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        stem = network.relu(network.bn1(network.conv1(x)))
        first = network.layer1(network.maxpool(stem))
        second = network.layer2(first)
        third = network.layer3(second)
        return [torch.nn.functional.normalize(stage, dim=1) for stage in (stem, first, second, third)]

    def __call__(self, pixels: np.ndarray, truth: np.ndarray) -> float:
        pairs = zip(self.features(pixels), self.features(truth), strict=True)
        return sum((ours - theirs).square().sum(dim=1).mean().item() for ours, theirs in pairs)


def robot(name: str) -> Path:
    """Prefer a copy that is shrunk to the scored size, since the published videos take longer to decode."""
    shrunk = default_folder() / f"lerobot/{name}_256"
    if shrunk.exists():
        return shrunk
    return sample(f"lerobot/{name}")


def psnr(pixels: np.ndarray, truth: np.ndarray) -> float:
    error = np.square(pixels.astype(float) - truth).mean()
    return float(10 * np.log10(255**2 / max(error, 1e-2)))


def change(pictures: list[np.ndarray]) -> float:
    """The mean absolute difference between consecutive pictures, which flicker raises."""
    return float(np.abs(np.diff(np.stack(pictures).astype(np.int16), axis=0)).mean())


def held_out_clips(sim: Simulator, root: Path, episodes: list[int]) -> Iterator[Clip]:
    """Cut the episodes into consecutive clips."""
    source = open_source(root)
    (view,) = sim.model.origin.views
    stride = sim.rows_per_step
    rows = stride * round(HORIZON_SECONDS * sim.fps)
    for episode in episodes:
        actions = source.controls(episode)["action"]
        for start in range(0, len(actions) - rows, rows):
            pictures = list(source.every(stride, episode, view, start, start + rows + 1))
            yield Clip(pictures, actions[start : start + rows])


def score_pictures(sim: Simulator, clips: list[Clip]) -> dict[str, float]:
    """Step and observe through each clip, as a policy would, and score the last picture."""
    distance = ResNet50Distance()
    (view,) = sim.model.origin.views
    scores = defaultdict(list)
    seconds = 0.0
    for clip in clips:
        truth = [resized_pixels(pixels, SIZE) for pixels in clip.pictures]
        sim.reset({view: clip.pictures[0]})
        drawn = [truth[0]]
        began = time.perf_counter()
        for rows in clip.actions.reshape(-1, sim.rows_per_step, clip.actions.shape[1]):
            frame = sim.step(rows)[-1]
            drawn.append(sim.observe(SIZE)[view])
        seconds += time.perf_counter() - began

        last_pictures = {"drawn": drawn[-1], "enlarged": resized_pixels(frame, SIZE), "frozen": truth[0]}
        for name, pixels in last_pictures.items():
            scores[f"{name}_distance"].append(distance(pixels, truth[-1]))
            scores[f"{name}_psnr"].append(psnr(pixels, truth[-1]))
        scores["enlarged_share"].append(sim.renderer.render(frame, SIZE).enlarged_shares[view])
        scores["drawn_change"].append(change(drawn))
        scores["true_change"].append(change(truth))

    means = {key: statistics.mean(values) for key, values in scores.items()}
    simulated_seconds = sum(len(clip.pictures) - 1 for clip in clips) / sim.fps
    return {
        "distance_ratio": means["drawn_distance"] / means["frozen_distance"],
        "enlarged_distance_ratio": means["enlarged_distance"] / means["frozen_distance"],
        "psnr": means["drawn_psnr"],
        "enlarged_psnr": means["enlarged_psnr"],
        "frozen_psnr": means["frozen_psnr"],
        "enlarged_share": means["enlarged_share"],
        "change_ratio": means["drawn_change"] / means["true_change"],
        "realtime_factor": simulated_seconds / seconds,
    }


def held_psnr(sim: Simulator, clips: list[Clip], velocities: int) -> float:
    """Stop the robot at the end of a few clips, and compare the picture after a long hold with that at the stop.

    The action's first `velocities` numbers are set to 0, and the others keep their last values.
    """
    scores = []
    for clip in clips[:: 1 + len(clips) // 6]:
        sim.reset(clip.pictures[0])
        for rows in clip.actions.reshape(-1, sim.rows_per_step, clip.actions.shape[1]):
            at_stop = sim.step(rows)[-1]
        rest = clip.actions[-1].copy()
        rest[:velocities] = 0
        for _ in range(round(HOLD_SECONDS * sim.fps)):
            held = sim.step(rest)[-1]
        scores.append(psnr(held, at_stop))
    return statistics.mean(scores)


def is_yellow(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., :2].mean(axis=2) - pixels[..., 2] > 50


def can_stays(sim: Simulator, first: np.ndarray, actions: np.ndarray) -> bool:
    """Return whether the yellow can still covers half of its first place in the picture drawn after these actions."""
    (view,) = sim.model.origin.views
    sim.reset({view: first})
    frame = sim.imagine(rows=actions[None])[0, -1]
    drawn = sim.renderer.render(frame, SIZE).pictures[view]
    place = is_yellow(resized_pixels(first, SIZE))
    return bool((is_yellow(drawn) & place).sum() > place.sum() / 2)


def grasp_figures(folder: Path, root: Path) -> dict[str, float]:
    """Replay the humanoid's test episodes as recorded, and with its fingers held as wide as they ever were in each."""
    sim = Simulator.from_pretrained(folder / "model", DEVICE)
    source = open_source(root)
    (view,) = sim.model.origin.views
    as_recorded = []
    held_open = []
    for episode in tested_episodes(sim, folder):
        (first,) = source.every(1, episode, view, 0, 1)
        actions = source.controls(episode)["action"]
        opened = actions.copy()
        opened[:, RIGHT_HAND] = actions[:, RIGHT_HAND].max(axis=0)
        as_recorded.append(can_stays(sim, first, actions))
        held_open.append(can_stays(sim, first, opened))
    return {"can_stays_as_recorded": statistics.mean(as_recorded), "can_stays_open_hand": statistics.mean(held_open)}


def tested_episodes(sim: Simulator, folder: Path) -> list[int]:
    """The list of held-out episodes has the test episodes first."""
    metrics = json.loads((folder / "world/test_metrics.json").read_text())
    return sim.model.origin.held_out[: metrics["test/episodes"]]


def score_demo(folder: Path, root: Path, velocities: int) -> dict[str, float]:
    """Score a finished demo on its test episodes."""
    metrics = json.loads((folder / "world/test_metrics.json").read_text())
    sim = Simulator.from_pretrained(folder / "model", DEVICE)
    clips = list(held_out_clips(sim, root, tested_episodes(sim, folder)))
    best_still = max(metrics["test/psnr_repeat_first_frame"], metrics["test/psnr_mean_picture"])
    return {
        **score_pictures(sim, clips),
        "held_psnr": held_psnr(sim, clips, velocities),
        "small_psnr": metrics["test/psnr"],
        "small_gain_db": metrics["test/psnr"] - best_still,
    }


def timed_demo(root: Path, out: Path) -> float:
    began = time.perf_counter()
    demo(dataset_root=root, out=out, preset=PRESET)
    return time.perf_counter() - began


def demo_figures(root: Path, out: Path, velocities: int) -> dict[str, float]:
    seconds, peak_bytes = with_peak_bytes(timed_demo, root, out)
    return {**score_demo(out, root, velocities), "demo_minutes": seconds / 60, "demo_gigabytes": peak_bytes / 1e9}


def timed_fit(config: str, updates: int, demo_folder: Path) -> tuple[float, float]:
    """Train on a demo's cache, and return the seconds and the validation PSNR at the end."""
    stride = json.loads((demo_folder / "demo.json").read_text())["frame_stride"]
    data = {"path": demo_folder / "cache", "frame_stride": stride}
    with tempfile.TemporaryDirectory() as folder:
        trainer = {"max_steps": updates, "val_check_interval": updates, "default_root_dir": folder}
        began = time.perf_counter()
        result = fit(config=config, data=data, trainer=trainer)
        return time.perf_counter() - began, result.metrics["val/psnr"]


def training_figures(demo_folder: Path) -> dict[str, float]:
    """The time to the baseline's score is interpolated between the runs on either side of it.

    If no run reaches that score, the speed-up is 0.
    """
    baseline_seconds, baseline_psnr = timed_fit("world/robot", BASELINE_UPDATES, demo_folder)
    runs = []
    speedup = 0.0
    for updates in OUR_UPDATES:
        seconds, val_psnr = timed_fit("world/simulator", updates, demo_folder)
        runs.append((seconds, val_psnr))
        if val_psnr >= baseline_psnr:
            times, scores = zip(*runs[-2:], strict=True)
            speedup = baseline_seconds / float(np.interp(baseline_psnr, scores, times))
            break
    return {"training_speedup": speedup, "baseline_seconds": baseline_seconds, "baseline_val_psnr": baseline_psnr}


def main(work: Path) -> None:
    figures = demo_figures(robot("g1_v21_bottle"), work / "g1", velocities=0)
    figures.update(grasp_figures(work / "g1", robot("g1_v21_bottle")))
    wrist = demo_figures(robot("cr5_v21_wrist"), work / "cr5", velocities=real_or_tiny(6, 0))
    figures.update({f"wrist_{key}": value for key, value in wrist.items()})
    figures.update(training_figures(work / "g1"))
    print(json.dumps(rounded({"device": DEVICE.type, **figures})))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
