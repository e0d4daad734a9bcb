"""The built-in synthetic data: one ray-cast room, seen by a moving camera with exact poses and actions.

Axes are OpenCV's: x right, y down, z forward. The room spans ±2 in x and z, and the camera stays level at y = 0.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ..fingerprints import built_in_fingerprints
from .base import Source

HALF_WIDTH = 2.0
HALF_HEIGHT = 1.0
REACH = 1.3
"""The camera stays within this distance of the centre on both axes."""
FOCAL = 0.5 / math.tan(math.radians(80) / 2)
"""The focal length for an 80° field of view, as a fraction of the image side."""
STEP_FRAMES = 4
MOVE = 0.12
TURN_DEGREES = 6.0
"""In one step of four video frames the camera moves this far, turns this much, or both."""
TEXELS = 256

MOVES = {0: (0, 0), 1: (0, 1), 2: (0, -1), 3: (1, 0), 4: (-1, 0)}
"""Maps a move code to its (right, forward) direction."""
TURNS = {0: 0, 1: 1, 2: -1}
"""Maps a turn code to its direction: 1 is right and -1 is left."""


class CameraPath(NamedTuple):
    """For each video frame: the position (x, z), the yaw in radians, and the label of the command given after it."""

    position: np.ndarray
    yaw: np.ndarray
    labels: np.ndarray

    def w2c(self) -> np.ndarray:
        cos = np.cos(self.yaw)
        sin = np.sin(self.yaw)
        matrices = np.tile(np.eye(4), (len(self.yaw), 1, 1))
        matrices[:, 0, 0] = cos
        matrices[:, 0, 2] = -sin
        matrices[:, 2, 0] = sin
        matrices[:, 2, 2] = cos
        matrices[:, :3, 3] = -(matrices[:, :3, [0, 2]] @ self.position[..., None])[..., 0]
        return matrices


def advance(pose: tuple[float, float, float], label: int) -> tuple[float, float, float]:
    x, z, yaw = pose
    right, forward = MOVES[label // 9]
    cos = math.cos(yaw)
    sin = math.sin(yaw)
    turn = math.radians(TURN_DEGREES) * TURNS[label % 9]
    return x + MOVE * (right * cos + forward * sin), z + MOVE * (forward * cos - right * sin), yaw + turn


def camera_path(start: tuple[float, float, float], labels: list[int], step_frames: int = STEP_FRAMES) -> CameraPath:
    """The path from (x, z, yaw) under one command for each step."""
    poses = [start]
    for label in labels:
        poses.append(advance(poses[-1], label))
    times = np.arange(step_frames * len(labels) + 1) / step_frames
    x, z, yaw = (np.interp(times, np.arange(len(poses)), values) for values in zip(*poses, strict=True))
    return CameraPath(np.stack([x, z], axis=1), yaw, np.append(np.repeat(labels, step_frames), 0).astype(np.int64))


def random_walk(rng: np.random.Generator, steps: int) -> CameraPath:
    """A path that keeps moving, and holds each command for 2 to 8 steps or until a wall is near."""
    x, z = rng.uniform(-1, 1, 2).tolist()
    pose = start = (x, z, rng.uniform(-math.pi, math.pi))
    labels: list[int] = []
    while len(labels) < steps:
        label = 9 * (0, 0, 1, 1, 2, 3, 4)[rng.integers(7)] + int(rng.integers(3))
        for _ in range(rng.integers(2, 9) if label else 0):
            ahead = advance(pose, label)
            if max(abs(ahead[0]), abs(ahead[1])) > REACH:
                break
            pose = ahead
            labels.append(label)
    return camera_path(start, labels[:steps])


@cache
def _textures() -> np.ndarray:
    """Return the textures of four walls, the floor and the ceiling as RGB rows. Each has its own colour and pattern."""
    colours = np.array(
        [[205, 95, 80], [95, 170, 100], [90, 125, 205], [215, 185, 90], [140, 120, 100], [190, 190, 200]]
    )
    v, u = np.mgrid[:TEXELS, :TEXELS] / TEXELS
    faces = []
    for face, colour in enumerate(colours):
        if face < 4:
            stripes = np.tanh(2 * np.sin(2 * np.pi * ((3 + face // 2) * u + (face % 2) * v)))
            texture = colour * (0.9 + 0.1 * stripes)[..., None]
            for disc, across in enumerate((0.2, 0.5, 0.8)):
                down = 0.35 + 0.15 * ((face + disc) % 3)
                radius = 0.22 + 0.07 * ((2 * face + disc) % 3)
                inside = np.hypot((u - across) * 2 * HALF_WIDTH, (v - down) * 2 * HALF_HEIGHT) < radius
                if disc == face % 3:
                    texture[inside] = (230, 230, 230)
                else:
                    texture[inside] = colours[(face + disc % 2 + 1) % 4]
        else:
            tiles = (np.floor(4 * u) + np.floor(4 * v)) % 2 == 0
            texture = colour * np.where(tiles, 1.0, 0.85 if face == 4 else 0.93)[..., None]
        faces.append(texture)
    return np.stack(faces).round().astype(np.uint16).reshape(-1, 3)


def render(
    position: np.ndarray,
    yaw: np.ndarray,
    height: int,
    width: int,
    textures: np.ndarray | None = None,
    texels: int = TEXELS,
) -> np.ndarray:
    """Render positions [T,2] and yaws [T] as uint8 [T,height,width,3], with 2×2 rays per pixel."""
    across, down = (((np.arange(2 * n, dtype=np.float32) + 0.5) / (2 * n) - 0.5) / FOCAL for n in (width, height))
    x, z, yaw = (values.astype(np.float32)[:, None, None] for values in (*position.T, yaw))
    down = down[:, None]
    # The camera is level, so all rays of one column meet the same wall at the same depth.
    dx = np.sin(yaw) + across * np.cos(yaw)
    dz = np.cos(yaw) - across * np.sin(yaw)
    with np.errstate(divide="ignore"):
        depth_x = (np.copysign(HALF_WIDTH, dx) - x) / dx
        depth_z = (np.copysign(HALF_WIDTH, dz) - z) / dz
    wall_depth = np.minimum(depth_x, depth_z)
    plane_depth = HALF_HEIGHT / np.abs(down)
    wall = np.where(depth_x < depth_z, np.where(dx > 0, 1, 3), np.where(dz > 0, 0, 2)).astype(np.int32)
    along = np.where(depth_x < depth_z, z + wall_depth * dz, x + wall_depth * dx)

    def texel(values: np.ndarray, half: float) -> np.ndarray:
        return np.clip((values * (texels / (2 * half)) + texels / 2).astype(np.int32), 0, texels - 1)

    on_wall = (wall * texels + texel(wall_depth * down, HALF_HEIGHT)) * texels + texel(along, HALF_WIDTH)
    plane = np.where(down > 0, 4, 5).astype(np.int32) * texels + texel(z + plane_depth * dz, HALF_WIDTH)
    on_plane = plane * texels + texel(x + plane_depth * dx, HALF_WIDTH)
    if textures is None:
        textures = _textures()
    rays = textures.take(np.where(wall_depth < plane_depth, on_wall, on_plane), axis=0)
    rays = rays[:, ::2] + rays[:, 1::2]
    return ((rays[:, :, ::2] + rays[:, :, 1::2] + 2) // 4).astype(np.uint8)


class Room(Source):
    """Random camera paths through the room. Episode n is always the same path, at any resolution."""

    STEPS = 16
    STEP_FRAMES = STEP_FRAMES
    FPS = 16.0
    TEXELS = TEXELS

    def __init__(self, episodes: int, height: int = 32, width: int = 32) -> None:
        self.root = None
        self.fps = self.FPS
        self.cameras = ["camera"]
        self.lengths = dict.fromkeys(range(episodes), 1 + self.STEP_FRAMES * self.STEPS)
        self.height = height
        self.width = width

    def path(self, episode: int) -> CameraPath:
        return random_walk(np.random.default_rng(episode), self.STEPS)

    def textures(self, episode: int) -> np.ndarray:
        return _textures()

    def views(self, episode: int, position: np.ndarray, yaw: np.ndarray) -> np.ndarray:
        """Render the episode's room from arbitrary positions [T,2] and yaws [T]."""
        return render(position, yaw, self.height, self.width, self.textures(episode), self.TEXELS)

    def frames(self, episode: int, view: str, start: int, stop: int) -> Iterator[np.ndarray]:
        path = self.path(episode)
        textures = self.textures(episode)
        for first in range(start, stop, 16):
            some = slice(first, min(first + 16, stop))
            yield from render(path.position[some], path.yaw[some], self.height, self.width, textures, self.TEXELS)

    def fingerprints(
        self, episode: int, views: Sequence[str], controls: dict[str, np.ndarray] | None = None
    ) -> list[str]:
        return built_in_fingerprints(self.settings().get("built_in") == "rooms", episode)

    @staticmethod
    def path_controls(path: CameraPath) -> dict[str, np.ndarray]:
        intrinsic = np.tile([[FOCAL, 0, 0.5], [0, FOCAL, 0.5], [0, 0, 1]], (len(path.yaw), 1, 1))
        return {"action": path.labels, "w2c": path.w2c(), "intrinsic": intrinsic}

    def controls(self, episode: int) -> dict[str, np.ndarray]:
        return super().controls(episode) | self.path_controls(self.path(episode))
