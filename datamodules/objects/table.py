"""Built-in data: a round hand on a table pushes a puck to a goal, which it reaches in about half of the episodes."""

from functools import cache
from typing import NamedTuple

import numpy as np

SIDE = 40
ROWS = 26
FPS = 10.0
EPISODES = 60
VIEW = "observation.image"
HAND_RADIUS = 2.5
PUCK_RADIUS = 3.5
GOAL_RADIUS = 3.0
TOP_SPEED = 1.5
NEAR_GOAL = 4.0
TABLE, GOAL, PUCK, HAND = np.array([(225, 220, 205), (60, 180, 80), (200, 40, 40), (40, 60, 200)])
_PIXELS = np.stack(np.meshgrid(np.arange(SIDE), np.arange(SIDE)), axis=-1)


class Table(NamedTuple):
    """The x and y of each thing, in pixels. The hand's are the robot's state."""

    hand: np.ndarray
    puck: np.ndarray
    goal: np.ndarray

    @classmethod
    def at_random(cls, rng: np.random.Generator) -> "Table":
        return cls(rng.uniform((3, 8), (6, 32)), rng.uniform((13, 12), (17, 28)), rng.uniform((27, 10), (34, 30)))

    def after(self, action: np.ndarray) -> "Table":
        """An action is the hand's velocity, from -1 to 1."""
        hand = (self.hand + TOP_SPEED * np.clip(action, -1, 1)).clip(1, SIDE - 2)
        apart = self.puck - hand
        distance = np.linalg.norm(apart)
        overlap = max(0.0, HAND_RADIUS + PUCK_RADIUS - distance)
        return Table(hand, self.puck + overlap * apart / max(distance, 1e-6), self.goal)

    @property
    def succeeds(self) -> bool:
        return bool(np.linalg.norm(self.puck - self.goal) < NEAR_GOAL)

    @property
    def reward(self) -> float:
        return float(np.exp(-np.linalg.norm(self.puck - self.goal) / 10))

    def picture(self) -> np.ndarray:
        pixels = np.broadcast_to(TABLE, (SIDE, SIDE, 3))
        discs = (self.goal, GOAL_RADIUS, GOAL), (self.puck, PUCK_RADIUS, PUCK), (self.hand, HAND_RADIUS, HAND)
        for centre, radius, colour in discs:
            cover = (radius + 0.5 - np.linalg.norm(_PIXELS - centre, axis=2)).clip(0, 1)
            pixels = pixels + cover[..., None] * (colour - pixels)
        return pixels.round().astype(np.uint8)

    def push_towards(self, target: np.ndarray) -> np.ndarray:
        """Return the action that gets behind the puck, and pushes it to the target."""
        way = target - self.puck
        distance = np.linalg.norm(way)
        direction = way / max(distance, 1e-6)
        to_behind = self.puck - (HAND_RADIUS + PUCK_RADIUS) * direction - self.hand
        is_behind = np.exp(-np.square(to_behind).sum() / 4)
        velocity = min(1.0, distance / 3) * (to_behind / TOP_SPEED + is_behind * direction)
        return velocity / max(1.0, np.abs(velocity).max())


@cache
def table_episode(episode: int) -> dict[str, np.ndarray]:
    """Return an episode's "video", "state", "action", "reward" and "success", with one row for each picture."""
    rng = np.random.default_rng(episode)
    table = Table.at_random(rng)
    target = table.goal + rng.normal(0, 4, 2)
    rows = []
    for _ in range(ROWS):
        action = (table.push_towards(target) + rng.normal(0, 0.15, 2)).clip(-1, 1)
        row = {"video": table.picture(), "state": table.hand.astype(np.float32), "action": action.astype(np.float32)}
        table = table.after(action)
        rows.append({**row, "reward": np.float32(table.reward), "success": np.int8(table.succeeds)})
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}
