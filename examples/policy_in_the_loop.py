"""Step a robot's world model with a policy that sees its pictures: python policy_in_the_loop.py MODEL [OUT.gif]

MODEL is the `model` folder of `litloom demo --dataset-root ROBOT`. Put your own policy in the place of `Replay`.
"""

import sys

import numpy as np
from PIL import Image

from litloom.lit_models import Simulator


class Replay:
    """It stands in for a learnt policy, and replays the recorded episode whose start looks most like its own."""

    def __init__(self, sim: Simulator, picture: np.ndarray) -> None:
        nearest = min(sim.starts, key=lambda start: np.square(start.picture - picture.astype(float)).mean())
        self.actions = nearest.actions

    def __call__(self, observation: dict[str, np.ndarray], rows: int) -> np.ndarray | None:
        """The next raw actions [rows,A] for the cameras' pictures and the robot's state, or None when it is done."""
        if len(self.actions) < rows:
            return None
        actions = self.actions[:rows]
        self.actions = self.actions[rows:]
        return actions


def first_camera(observation: dict[str, np.ndarray]) -> Image.Image:
    return Image.fromarray(next(iter(observation.values())))


if len(sys.argv) < 2:
    sys.exit(__doc__)
out = sys.argv[2] if len(sys.argv) > 2 else "policy.gif"
sim = Simulator.from_pretrained(sys.argv[1])
if not sim.starts or sim.starts[0].actions is None:
    sys.exit(f"{sys.argv[1]} holds no recorded actions to replay. Export the model with --footage.")
policy = Replay(sim, sim.reset(sim.starts[0]))
observations = [sim.observe()]
while True:
    actions = policy(observations[-1], sim.rows_per_step)
    if actions is None:
        break
    sim.step(actions)
    observations.append(sim.observe())

first, *later = map(first_camera, observations)
step_seconds = sim.pictures_per_chunk / sim.fps
first.save(out, save_all=True, append_images=later, duration=1000 * step_seconds, loop=0)
print(f"Wrote {len(later) * step_seconds:.1f} simulated seconds to {out}")
