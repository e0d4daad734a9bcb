"""The built-in synthetic data: one ray-cast room, seen by a moving camera with exact poses and actions.

Axes are OpenCV's: x right, y down, z forward. The room spans ±2 in x and z, and the camera stays level at y = 0.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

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
        rotated_position = matrices[:, :3, [0, 2]] @ self.position[..., None]
        matrices[:, :3, 3] = -rotated_position[..., 0]
        return matrices


def advance(pose: tuple[float, float, float], label: int) -> tuple[float, float, float]:
    x, z, yaw = pose
    move_code, turn_code = divmod(label, 9)
    right, forward = MOVES[move_code]
    cos = math.cos(yaw)
    sin = math.sin(yaw)
    x += MOVE * (right * cos + forward * sin)
    z += MOVE * (forward * cos - right * sin)
    yaw += math.radians(TURN_DEGREES) * TURNS[turn_code]
    return x, z, yaw


def is_within_reach(pose: tuple[float, float, float]) -> bool:
    x, z, _ = pose
    return max(abs(x), abs(z)) <= REACH


def random_pose(rng: np.random.Generator) -> tuple[float, float, float]:
    x, z = rng.uniform(-1, 1, 2).tolist()
    yaw = rng.uniform(-math.pi, math.pi)
    return x, z, yaw


def camera_path(start: tuple[float, float, float], labels: list[int], step_frames: int = STEP_FRAMES) -> CameraPath:
    """The path from (x, z, yaw) under one command for each step."""
    poses = [start]
    for label in labels:
        poses.append(advance(poses[-1], label))
    times = np.arange(step_frames * len(labels) + 1) / step_frames
    pose_times = np.arange(len(poses))
    step_x, step_z, step_yaw = zip(*poses, strict=True)
    x = np.interp(times, pose_times, step_x)
    z = np.interp(times, pose_times, step_z)
    yaw = np.interp(times, pose_times, step_yaw)
    frame_labels = np.append(np.repeat(labels, step_frames), 0)  # No command follows the last frame.
    return CameraPath(np.stack([x, z], axis=1), yaw, frame_labels.astype(np.int64))


def random_walk(rng: np.random.Generator, steps: int) -> CameraPath:
    """A path that keeps moving, and holds each command for 2 to 8 steps or until a wall is near."""
    start = random_pose(rng)
    pose = start
    move_codes = (0, 0, 1, 1, 2, 3, 4)
    labels: list[int] = []
    while len(labels) < steps:
        move = move_codes[rng.integers(len(move_codes))]
        turn = int(rng.integers(3))
        label = 9 * move + turn
        if label == 0:
            continue
        for _ in range(rng.integers(2, 9)):
            ahead = advance(pose, label)
            if not is_within_reach(ahead):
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
            waves = (3 + face // 2) * u + (face % 2) * v
            stripes = np.tanh(2 * np.sin(2 * np.pi * waves))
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
            dark_tile = 0.85 if face == 4 else 0.93
            texture = colour * np.where(tiles, 1.0, dark_tile)[..., None]
        faces.append(texture)
    return np.stack(faces).round().astype(np.uint16).reshape(-1, 3)


def _ray_slopes(pixels: int) -> np.ndarray:
    """Return the slopes of two rays for each pixel along one side of the picture."""
    rays = 2 * pixels
    centres = (np.arange(rays, dtype=np.float32) + 0.5) / rays
    return (centres - 0.5) / FOCAL


def render(
    position: np.ndarray,
    yaw: np.ndarray,
    height: int,
    width: int,
    textures: np.ndarray | None = None,
    texels: int = TEXELS,
) -> np.ndarray:
    """Render positions [T,2] and yaws [T] as uint8 [T,height,width,3], with 2×2 rays per pixel."""
    across = _ray_slopes(width)
    down = _ray_slopes(height)[:, None]
    x = position[:, 0, None, None].astype(np.float32)
    z = position[:, 1, None, None].astype(np.float32)
    yaw = yaw[:, None, None].astype(np.float32)
    # The camera is level, so all rays of one column meet the same wall at the same depth.
    dx = np.sin(yaw) + across * np.cos(yaw)
    dz = np.cos(yaw) - across * np.sin(yaw)
    with np.errstate(divide="ignore"):
        depth_x = (np.copysign(HALF_WIDTH, dx) - x) / dx
        depth_z = (np.copysign(HALF_WIDTH, dz) - z) / dz
    wall_depth = np.minimum(depth_x, depth_z)
    plane_depth = HALF_HEIGHT / np.abs(down)
    meets_x_wall = depth_x < depth_z
    x_wall = np.where(dx > 0, 1, 3)
    z_wall = np.where(dz > 0, 0, 2)
    wall = np.where(meets_x_wall, x_wall, z_wall).astype(np.int32)
    along = np.where(meets_x_wall, z + wall_depth * dz, x + wall_depth * dx)
    floor_or_ceiling = np.where(down > 0, 4, 5).astype(np.int32)

    def texel(values: np.ndarray, half: float) -> np.ndarray:
        scaled = values * (texels / (2 * half)) + texels / 2
        return np.clip(scaled.astype(np.int32), 0, texels - 1)

    wall_row = wall * texels + texel(wall_depth * down, HALF_HEIGHT)
    on_wall = wall_row * texels + texel(along, HALF_WIDTH)
    plane_row = floor_or_ceiling * texels + texel(z + plane_depth * dz, HALF_WIDTH)
    on_plane = plane_row * texels + texel(x + plane_depth * dx, HALF_WIDTH)
    if textures is None:
        textures = _textures()
    rays = textures.take(np.where(wall_depth < plane_depth, on_wall, on_plane), axis=0)
    row_sums = rays[:, ::2] + rays[:, 1::2]
    pixel_sums = row_sums[:, :, ::2] + row_sums[:, :, 1::2]
    rounded_means = (pixel_sums + 2) // 4
    return rounded_means.astype(np.uint8)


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

    @staticmethod
    def path_controls(path: CameraPath) -> dict[str, np.ndarray]:
        intrinsic = np.tile([[FOCAL, 0, 0.5], [0, FOCAL, 0.5], [0, 0, 1]], (len(path.yaw), 1, 1))
        return {"action": path.labels, "w2c": path.w2c(), "intrinsic": intrinsic}

    def controls(self, episode: int) -> dict[str, np.ndarray]:
        return super().controls(episode) | self.path_controls(self.path(episode))
