"""What more time buys: the demo's scores on the humanoid's test episodes at three values of --minutes.

It takes an hour and a half. The scores are those of `pictures.py`, and their baselines are the still pictures.
"""

import json
import tempfile
import time
from pathlib import Path

from measure import DEVICE, real_or_tiny, rounded
from pictures import PRESET, robot, score_demo

from litloom.commands.api import demo
from litloom.lit_models import WorldModel
from litloom.lit_models.core.io.checkpoint import read_checkpoint

MINUTES = real_or_tiny((10, 20, 60), (0.01,))
SCORES = ("small_psnr", "small_gain_db", "distance_ratio", "psnr", "enlarged_psnr")


def figures_at(minutes: float, root: Path, out: Path) -> dict[str, float]:
    began = time.perf_counter()
    model = demo(dataset_root=root, out=out, preset=PRESET, minutes=minutes)
    seconds = time.perf_counter() - began
    scores = score_demo(out, root, velocities=0)
    network = WorldModel.from_pretrained(model).network
    return {
        "taken_minutes": seconds / 60,
        "updates": read_checkpoint(out / "world/checkpoints/last.ckpt")["global_step"],
        "scored_update": read_checkpoint(out / "world/checkpoints/best.ckpt")["global_step"],
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        **{key: scores[key] for key in SCORES},
    }


def main(work: Path) -> None:
    root = robot("g1_v21_bottle")
    by_minutes = {str(minutes): figures_at(minutes, root, work / str(minutes)) for minutes in MINUTES}
    print(json.dumps(rounded({"device": DEVICE.type, "by_minutes": by_minutes})))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
