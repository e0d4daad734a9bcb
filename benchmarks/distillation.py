"""How much of a teacher's quality at 50 steps its student keeps at 4, on flights over maps that neither has seen.

It trains the teacher, and distils it by `distill/demo` with a shift that was chosen on validation flights. The
baseline is the teacher at 4 steps, with the shift and the guidance that serve it best on those flights. The models and
a picture of long rollouts are kept if a folder is given: distillation.py [FOLDER].
"""

import json
import sys
import tempfile
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import yaml
from flights import Flights, flights, houses_per_frame
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.cli import LightningArgumentParser
from measure import DEVICE, QUIET_TRAINER, real_or_tiny, rounded, seconds_in_turns
from torch.utils.data import DataLoader
from torchvision.utils import make_grid, save_image

from litloom.configs import presets
from litloom.lit_models import WorldDistiller, WorldModel, WorldTransformer
from litloom.lit_models.video_vae import Perceptual, psnr_from_mse
from litloom.lit_models.world.evaluation.frechet import FeatureMaps, frechet_scores, video_features
from litloom.lit_models.world.inference.sampling import Sampler
from litloom.lit_models.world.objectives.objective import FlowMatching

STEPS = 4
FRAMES = real_or_tiny(17, 3)
LONG_FRAMES = real_or_tiny(65, 5)
VALIDATION_CLIPS = real_or_tiny(200, 16)
TEST_CLIPS = real_or_tiny(400, 16)
CONTROL_CLIPS = real_or_tiny(100, 2)
LONG_CLIPS = real_or_tiny(100, 16)
BATCH = 50
VALIDATION_SEED = 1
TEST_SEED = 2
LONG_SEED = 3
TEACHER_SEED = 1_000_000
STUDENT_SEED = 2_000_000
SHIFTS = real_or_tiny((0.3, 0.5, 1.0), (0.5,))
GUIDANCES = real_or_tiny((1.0, 1.25, 1.5), (1.0, 1.5))
STUDENT_SHIFT = 0.5
ENLARGEMENT = 4
"""The ResNet sees each picture at this many times its size."""

Batch = dict[str, torch.Tensor]


def fit(model: WorldModel, batches: Flights, *callbacks: Callback) -> None:
    trainer = Trainer(
        devices=1, max_steps=len(batches), callbacks=list(callbacks), enable_model_summary=False, **QUIET_TRAINER
    )
    trainer.fit(model, DataLoader(batches, batch_size=None))


def train_teacher(path: Path) -> None:
    """Its shift and its guidance are the best of four settings that were tried on the validation flights."""
    seed_everything(0, verbose=False)
    teacher = WorldModel(
        WorldTransformer(real_or_tiny(3, 1), attention_head_dim=real_or_tiny(32, 4), ffn_dim=384, patch_size=4),
        chunk_latent_num=1,
        memory_window_size=1,
        lone_first_frame=True,
        layerwise=True,
        prediction="velocity",
        sigma_distribution="logit_normal",
        sigma_shift=1,
        sigma_per_chunk=True,
        action_dropout=0.1,
        sampling_steps=real_or_tiny(50, 6),
        sampling_shift=1,
        guidance=1.25,
        lr=2e-3,
        muon_lr=8e-3,
        betas=(0.9, 0.95),
        warmup_steps=20,
        total_steps=None,
        min_lr_ratio=0.01,
    )
    fit(teacher, Flights(real_or_tiny(2000, 20), batch_size=32, frames=4, first_seed=TEACHER_SEED))
    teacher.save_checkpoint(path)


class SaveFirstStage(Callback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step == module.hparams.consistency_steps:
            module.save_checkpoint(self.path)


def distill(folder: Path) -> None:
    seed_everything(0, verbose=False)
    config = yaml.safe_load(presets()["distill/demo"].read_text())
    parser = LightningArgumentParser()
    parser.add_class_arguments(WorldDistiller)
    settings = dict(parser.parse_object(config["model"]["init_args"] | real_or_tiny({}, {"consistency_steps": 2})))
    settings.update(teacher=folder / "teacher.ckpt", sampling_steps=STEPS, sampling_shift=STUDENT_SHIFT)
    distiller = WorldDistiller(**settings)
    data = config["data"]["init_args"]
    updates = real_or_tiny(config["trainer"]["max_steps"], 5)
    batches = Flights(updates, data["batch_size"], data["clip_frames"], STUDENT_SEED)
    fit(distiller, batches, SaveFirstStage(folder / "first_stage.ckpt"))
    distiller.save_checkpoint(folder / "student.ckpt")


def on_device(batch: Batch) -> Batch:
    return {key: values.to(DEVICE) for key, values in batch.items()}


def rows_of(batch: Batch, start: int, stop: int) -> Batch:
    return {key: values[start:stop] for key, values in batch.items()}


def roll_out(sampler: Sampler, batch: Batch) -> torch.Tensor:
    starts = range(0, len(batch["video"]), BATCH)
    return torch.cat([sampler.clip(rows_of(batch, start, start + BATCH), 1, start)["video"] for start in starts])


@torch.no_grad()
def features_of(clips: torch.Tensor, feature_maps: FeatureMaps) -> torch.Tensor:
    """The features that `litloom test` compares, of every second frame."""
    features = []
    for clip in clips:
        pictures = F.interpolate(clip[::2], scale_factor=ENLARGEMENT, mode="bilinear")
        features.append(video_features(pictures, feature_maps))
    return torch.stack(features).cpu().double()


def frechet_distances(rollouts: dict[str, torch.Tensor], truth: torch.Tensor, maps: FeatureMaps) -> dict[str, float]:
    true_features = features_of(truth, maps)
    distances = {}
    for name, clips in rollouts.items():
        scores = frechet_scores(features_of(clips, maps), true_features)
        distances["floor"] = scores["frechet_distance_floor"]
        distances[name] = scores["frechet_distance"]
    return distances


def best_few_step_sampler(teacher: WorldModel, maps: FeatureMaps) -> Sampler:
    validation = on_device(flights(VALIDATION_CLIPS, FRAMES, VALIDATION_SEED))
    samplers = {}
    for shift, guidance in product(SHIFTS, GUIDANCES):
        sigmas = FlowMatching(sampling_shift=shift).sampling_sigmas(STEPS)
        samplers[f"shift {shift}, guidance {guidance}"] = replace(teacher.sampler(STEPS, guidance), sigmas=sigmas)
    rollouts = {name: roll_out(sampler, validation) for name, sampler in samplers.items()}
    distances = frechet_distances(rollouts, validation["video"], maps)
    best = min(samplers, key=distances.__getitem__)
    print(f"At {STEPS} steps the teacher is best with {best}: {rounded(distances)}", flush=True)
    return samplers[best]


def mean_psnr(clips: torch.Tensor, truth: torch.Tensor) -> float:
    errors = (clips.clamp(-1, 1) - truth)[:, 1:].square().mean(dim=(1, 2, 3, 4))
    return psnr_from_mse(errors).mean().item()


def control_gain(sampler: Sampler, batch: Batch, rollouts: torch.Tensor) -> float:
    """PSNR with the true actions less PSNR with another flight's, at the same noise."""
    some = rows_of(batch, 0, CONTROL_CLIPS)
    wrongly_steered = roll_out(sampler, some | {"action": some["action"].roll(1, dims=0)})
    return mean_psnr(rollouts[:CONTROL_CLIPS], some["video"]) - mean_psnr(wrongly_steered, some["video"])


def speedup(teacher: Sampler, student: Sampler, batch: Batch) -> float:
    works = [partial(sampler.clip, batch, 1, 0) for sampler in (teacher, student)]
    teacher_times, student_times = seconds_in_turns(works, repeats=3)
    return min(teacher_times) / min(student_times)


def long_rollouts(samplers: dict[str, Sampler], maps: FeatureMaps, picture: Path) -> dict[str, dict[str, float]]:
    """Score the ends of long flights. The picture shows two of them, with the truth above each model's row."""
    batch = on_device(flights(LONG_CLIPS, LONG_FRAMES, LONG_SEED))
    rollouts = {name: roll_out(sampler, batch) for name, sampler in samplers.items()}
    rows = []
    for flight in range(2):
        rows += [clips[flight, ::4] for clips in (batch["video"], *rollouts.values())]
    frames = F.interpolate(torch.cat(rows), scale_factor=3)
    save_image(make_grid(frames, len(rows[0]), normalize=True, value_range=(-1, 1), pad_value=1), picture)
    ends = {name: clips[:, -FRAMES:] for name, clips in rollouts.items()}
    true_ends = batch["video"][:, -FRAMES:]
    houses = {name: houses_per_frame(clips) for name, clips in {"truth": true_ends, **ends}.items()}
    return {"long_frechet": frechet_distances(ends, true_ends, maps), "long_houses": houses}


def pixels_as_features(frames: torch.Tensor) -> list[torch.Tensor]:
    return [frames]


def measure(folder: Path) -> dict[str, Any]:
    train_teacher(folder / "teacher.ckpt")
    distill(folder)
    names = "teacher", "first_stage", "student"
    teacher, first_stage, student = (WorldModel.from_pretrained(folder / f"{name}.ckpt").to(DEVICE) for name in names)
    maps = pixels_as_features
    if real_or_tiny(True, False):
        maps = Perceptual("resnet").feature_maps

    samplers = {
        "teacher": teacher.sampler(),
        "teacher_4_steps": teacher.sampler(STEPS),
        "teacher_4_steps_tuned": best_few_step_sampler(teacher, maps),
        "first_stage": first_stage.sampler(),
        "student": student.sampler(),
    }
    test = on_device(flights(TEST_CLIPS, FRAMES, TEST_SEED))
    rollouts = {name: roll_out(sampler, test) for name, sampler in samplers.items()}
    distances = frechet_distances(rollouts, test["video"], maps)
    print(f"Fréchet distances: {rounded(distances)}", flush=True)
    gains = {name: control_gain(sampler, test, rollouts[name]) for name, sampler in samplers.items()}

    def gap_closed(name: str, baseline: str) -> float:
        return (distances[baseline] - distances[name]) / (distances[baseline] - distances["teacher"])

    timed = partial(speedup, samplers["teacher"], samplers["student"])
    figures = {
        "gap_closed": gap_closed("student", "teacher_4_steps_tuned"),
        "gap_closed_own_settings": gap_closed("student", "teacher_4_steps"),
        "gap_closed_first_stage": gap_closed("first_stage", "teacher_4_steps_tuned"),
        "control_loss_db": gains["teacher"] - gains["student"],
        "speedup": timed(rows_of(test, 0, 1)),
        "speedup_batched": timed(rows_of(test, 0, 16)),
    }
    del samplers["teacher_4_steps"]
    at_the_end = long_rollouts(samplers, maps, folder / "long_rollouts.png")
    tables = {"frechet": distances, "control_gain_db": gains, **at_the_end}
    return rounded(figures, 3) | {name: rounded(table, 3) for name, table in tables.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        folder.mkdir(parents=True, exist_ok=True)
        print(json.dumps(measure(folder)))


if __name__ == "__main__":
    main()
