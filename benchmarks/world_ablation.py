"""What PRoPE and overlap memory each add, in rooms that are drawn anew for every path and so cannot be learnt by heart.

Each pair of models differs in that one setting. Latents are the picture at 3×8×8, one a step, and PSNR is
that of rollouts in 256 further rooms, against those latents.
"""

import json
import math
from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
from lightning.pytorch import Trainer
from measure import DEVICE, QUIET_TRAINER, real_or_tiny
from torch.utils.data import DataLoader, IterableDataset

from litloom.commands.reporting import reporting_errors
from litloom.datamodules.sources import room
from litloom.lit_models import WorldModel, WorldTransformer
from litloom.lit_models.world.geometry.cameras import labels_from_poses

STEPS = real_or_tiny(800, 1)
BATCH = real_or_tiny(24, 2)
TEST_ROOMS = real_or_tiny(256, 2)
PANELS = 4
_ROWS = (np.arange(room.TEXELS) * PANELS // room.TEXELS).astype(np.intp)


class Panels:
    """Stands for the textures of a room whose walls are upright panels of random colours, without painting them."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.colours = rng.integers(30, 226, (6, PANELS, 3)).astype(np.uint16)
        self.colours[4:] = self.colours[4:, :1]

    def take(self, texels: np.ndarray, axis: int) -> np.ndarray:
        return self.colours[texels // room.TEXELS**2, _ROWS[texels % room.TEXELS]]


def wandering(rng: np.random.Generator) -> room.CameraPath:
    """Eight steps of 0.12 and 6°, as in the built-in room."""
    every_frame = room.random_walk(rng, 8)
    every_step = {name: values[:: room.STEP_FRAMES] for name, values in every_frame._asdict().items()}
    return room.CameraPath(**every_step)


def away_and_back(rng: np.random.Generator) -> room.CameraPath:
    """Six steps of 30° one way, then six back. The last four frames see what only frames 0 to 3 saw."""
    steps = np.cumsum([0] + [1] * 6 + [-1] * 6)
    turns = steps * rng.choice([-1, 1]) * math.radians(30)
    position = np.tile(rng.uniform(-1, 1, 2), (len(turns), 1))
    yaw = rng.uniform(0, 2 * math.pi) + turns
    return room.CameraPath(position, yaw, turns)


def sample(paths, seed: tuple[int, int]) -> dict[str, torch.Tensor]:
    rng = np.random.default_rng(seed)
    path = paths(rng)
    pixels = torch.from_numpy(room.render(path.position, path.yaw, 16, 16, Panels(rng))).permute(0, 3, 1, 2)
    intrinsic = torch.tensor([[room.FOCAL, 0, 0.5], [0, room.FOCAL, 0.5], [0, 0, 1]])
    return {
        "video": torch.nn.functional.avg_pool2d(pixels / 127.5 - 1, 2),
        "action": torch.from_numpy(labels_from_poses(path.w2c())),
        "w2c": torch.from_numpy(path.w2c()).float(),
        "intrinsic": intrinsic.expand(len(pixels), 3, 3),
    }


class Rooms(IterableDataset):
    def __init__(self, paths) -> None:
        self.paths = paths

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        return (sample(self.paths, (0, number)) for number in count())


def psnr(video: torch.Tensor, truth: torch.Tensor) -> float:
    errors = ((video - truth) / 2).square().mean(dim=(1, 2, 3, 4))
    return round(-10 * errors.log10().mean().item(), 2)


def score(paths, scored: slice, prope: bool, **memory) -> dict[str, float]:
    torch.manual_seed(0)
    model = WorldModel(
        WorldTransformer(num_layers=3, patch_size=4, prope=prope),
        chunk_latent_num=2,
        lone_first_frame=True,
        prediction="clean",
        sigma_distribution="logit_normal",
        sampling_steps=1,
        lr=2e-3,
        muon_lr=1e-2,
        warmup_steps=20,
        total_steps=STEPS,
        **memory,
    )
    trainer = Trainer(devices=1, max_steps=STEPS, limit_val_batches=0, enable_model_summary=False, **QUIET_TRAINER)
    trainer.fit(model, DataLoader(Rooms(paths), BATCH))
    test = torch.utils.data.default_collate([sample(paths, (1, number)) for number in range(TEST_ROOMS)])
    truth = test["video"]
    model.to(DEVICE)
    video = model({key: value.to(DEVICE) for key, value in test.items()}).cpu()
    return {"psnr": psnr(video[:, scored], truth[:, scored]), "repeat": psnr(truth[:, :1], truth[:, scored])}


def main() -> None:
    overlap = {"memory_selection": "overlap", "recent_chunks": 1}
    runs = {
        "labels_only": (wandering, slice(1, None), False, {"memory_window_size": 2}),
        "prope": (wandering, slice(1, None), True, {"memory_window_size": 2}),
        "window": (away_and_back, slice(-4, None), True, {"memory_window_size": 3}),
        "overlap": (away_and_back, slice(-4, None), True, overlap),
    }
    figures = {}
    for name, (paths, scored, prope, memory) in runs.items():
        with reporting_errors():
            found = score(paths, scored, prope, **memory)
        print(name, found, flush=True)
        figures[f"psnr_{name}"] = found["psnr"]
        figures[f"psnr_repeat_{paths.__name__}"] = found["repeat"]
    figures["prope_gain_db"] = round(figures["psnr_prope"] - figures["psnr_labels_only"], 2)
    figures["overlap_gain_db"] = round(figures["psnr_overlap"] - figures["psnr_window"], 2)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
