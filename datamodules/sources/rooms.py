"""Built-in rooms with new random textures for each episode, so that a model cannot memorise them."""

import numpy as np

from .room import HALF_HEIGHT, HALF_WIDTH, CameraPath, Room, advance, camera_path, is_within_reach, random_pose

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
        colour = rng.uniform(50, 230, 3)
        stripes = np.tanh(2 * np.sin(2 * np.pi * waves))
        texture = colour * (0.9 + 0.1 * stripes)[..., None]
        for across in np.array([0.2, 0.5, 0.8]) + rng.uniform(-0.06, 0.06, 3):
            down = rng.uniform(0.3, 0.7)
            radius = rng.uniform(0.2, 0.4)
            inside = np.hypot((u - across) * 2 * HALF_WIDTH, (v - down) * 2 * HALF_HEIGHT) < radius
            texture[inside] = rng.uniform(30, 240, 3)
        faces.append(texture)
    tiles = (np.floor(4 * u) + np.floor(4 * v)) % 2 == 0
    floor = rng.uniform(80, 150, 3) * np.where(tiles, 1, 0.85)[..., None]
    ceiling = rng.uniform(160, 230, 3) * np.where(tiles, 1, 0.93)[..., None]
    faces += [floor, ceiling]
    return np.stack(faces).round().astype(np.uint16).reshape(-1, 3)


def explore(rng: np.random.Generator, steps: int) -> CameraPath:
    """Sample a path that holds each command for 2 to 14 steps, and often reverses the last one to revisit views."""
    start = random_pose(rng)
    pose = start
    move_codes = (0, 0, 0, 1, 1, 2, 3, 4)
    turn_codes = (0, 1, 1, 2, 2)
    labels: list[int] = []
    while len(labels) < steps:
        move = move_codes[rng.integers(len(move_codes))]
        turn = turn_codes[rng.integers(len(turn_codes))]
        turns = [label % 9 for label in labels if label % 9]
        if turns and rng.random() < BACKTRACK_SHARE:
            move = 0
            also_moves_back = rng.integers(2) == 1
            if also_moves_back:
                move = OPPOSITE_MOVES[labels[-1] // 9]
            turn = OPPOSITE_TURNS[turns[-1]]
        label = 9 * move + turn
        if label == 0:
            continue
        longest = 14 if turn else 6
        for _ in range(rng.integers(2, longest + 1)):
            ahead = advance(pose, label)
            if not is_within_reach(ahead):
                break
            pose = ahead
            labels.append(label)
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
    if rooms:
        return Rooms(episodes, height, width)
    return Room(episodes, height, width)
