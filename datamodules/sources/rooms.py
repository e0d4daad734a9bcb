"""Built-in rooms with new random textures for each episode, so that a model cannot memorise them."""

import math

import numpy as np

from .room import HALF_HEIGHT, HALF_WIDTH, REACH, CameraPath, Room, advance, camera_path

TEXELS = 128
OPPOSITE_MOVES = (0, 2, 1, 4, 3)
OPPOSITE_TURNS = (0, 2, 1)
BACKTRACK_SHARE = 0.35


def paint(rng: np.random.Generator) -> np.ndarray:
    """Four striped walls with discs, a tiled floor and a ceiling, as rows of RGB."""
    v, u = (np.mgrid[:TEXELS, :TEXELS].astype(np.float32) + 0.5) / TEXELS
    faces = []
    for _ in range(4):
        waves = rng.integers(2, 6) * u + rng.integers(-1, 2) * v + rng.random()
        texture = rng.uniform(50, 230, 3) * (0.9 + 0.1 * np.tanh(2 * np.sin(2 * np.pi * waves)))[..., None]
        for across in np.array([0.2, 0.5, 0.8]) + rng.uniform(-0.06, 0.06, 3):
            down = rng.uniform(0.3, 0.7)
            radius = rng.uniform(0.2, 0.4)
            inside = np.hypot((u - across) * 2 * HALF_WIDTH, (v - down) * 2 * HALF_HEIGHT) < radius
            texture[inside] = rng.uniform(30, 240, 3)
        faces.append(texture)
    tiles = (np.floor(4 * u) + np.floor(4 * v)) % 2 == 0
    faces += [
        rng.uniform(low, low + 70, 3) * np.where(tiles, 1, dark)[..., None] for low, dark in ((80, 0.85), (160, 0.93))
    ]
    return np.stack(faces).round().astype(np.uint16).reshape(-1, 3)


def explore(rng: np.random.Generator, steps: int) -> CameraPath:
    """Sample a path that holds each command for 2 to 14 steps, and often reverses the last one to revisit views."""
    x, z = rng.uniform(-1, 1, 2).tolist()
    pose = start = (x, z, rng.uniform(-math.pi, math.pi))
    labels: list[int] = []
    while len(labels) < steps:
        move = (0, 0, 0, 1, 1, 2, 3, 4)[rng.integers(8)]
        turn = (0, 1, 1, 2, 2)[rng.integers(5)]
        turns = [label % 9 for label in labels if label % 9]
        if turns and rng.random() < BACKTRACK_SHARE:
            move = OPPOSITE_MOVES[labels[-1] // 9] * int(rng.integers(2))
            turn = OPPOSITE_TURNS[turns[-1]]
        if not (move or turn):
            continue
        longest = 14 if turn else 6
        for _ in range(rng.integers(2, longest + 1)):
            ahead = advance(pose, 9 * move + turn)
            if max(abs(ahead[0]), abs(ahead[1])) > REACH:
                break
            pose = ahead
            labels.append(9 * move + turn)
    return camera_path(start, labels[:steps], step_frames=1)


class Rooms(Room):
    """A different room and path for each episode, determined by its number. Each video frame is one step."""

    STEPS = 39
    STEP_FRAMES = 1
    FPS = 8.0
    TEXELS = TEXELS

    def path(self, episode: int) -> CameraPath:
        return explore(np.random.default_rng([episode, 0]), self.STEPS)

    def textures(self, episode: int) -> np.ndarray:
        return paint(np.random.default_rng([episode, 1]))

    def settings(self) -> dict[str, object]:
        return {"built_in": "rooms"} | super().settings()


def built_in(rooms: bool, episodes: int, height: int = 32, width: int = 32) -> Room:
    return (Rooms if rooms else Room)(episodes, height, width)
