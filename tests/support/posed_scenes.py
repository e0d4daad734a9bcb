"""A scene of three coloured points, photographed through a known lens, in each tool's files."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 96, 128
FOCAL = 110.0, 108.5
CENTRE = 66.0, 45.0
POINTS = np.array([[1.4, 0.8, 4.0], [-1.5, -0.7, 4.5], [0.2, -1.0, 3.5]])
"""The red, the green and the blue point, before the first camera."""


def rotation(vector):
    angle = np.linalg.norm(vector)
    cross = np.cross(np.eye(3), vector / angle)
    return np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross


def quaternion(matrix):
    w = np.sqrt(1 + np.trace(matrix)) / 2
    antisymmetric = (matrix - matrix.T) / (4 * w)
    return w, antisymmetric[2, 1], antisymmetric[0, 2], antisymmetric[1, 0]


class PointScene:
    """A random walk of a camera, in a world of a random place, turn and scale."""

    def __init__(self, seed=0, frames=11, k1=0.0):
        rng = np.random.default_rng(seed)
        self.k1 = k1
        scale = 10 ** rng.uniform(-2, 2)
        world = np.eye(4)
        world[:3] = np.c_[rotation(rng.uniform(-1, 1, 3)), scale * rng.uniform(-50, 50, 3)]
        self.points = scale * POINTS @ world[:3, :3].T + world[:3, 3]
        self.c2w = np.tile(np.eye(4), (frames, 1, 1))
        for c2w in self.c2w:
            c2w[:3] = np.c_[rotation(rng.uniform(-0.03, 0.03, 3)), scale * rng.uniform(-0.1, 0.1, 3)]
        self.c2w = world @ self.c2w
        self.w2c = np.linalg.inv(self.c2w)
        self.listed = rng.permutation(frames).tolist()

    def picture(self, frame):
        seen = self.points @ self.w2c[frame, :3, :3].T + self.w2c[frame, :3, 3]
        rays = seen[:, :2] / seen[:, 2:]
        x, y = (rays * (1 + self.k1 * np.square(rays).sum(axis=1, keepdims=True)) * FOCAL + CENTRE).T
        rows, columns = np.mgrid[:HEIGHT, :WIDTH, 0:1][:2] + 0.5
        return (255 * np.exp(-(np.square(columns - x) + np.square(rows - y)) / 8)).round().astype(np.uint8)

    def pictures(self):
        return [self.picture(frame) for frame in range(len(self.w2c))]

    def photographs(self, folder, name="frame_{}.png".format, **options):
        Path(folder).mkdir(parents=True, exist_ok=True)
        for frame, pixels in enumerate(self.pictures()):
            Image.fromarray(pixels).save(Path(folder, name(frame)), **options)

    def colmap(self, folder, name="frame_{}.png".format):
        Path(folder).mkdir(parents=True, exist_ok=True)
        numbers = " ".join(map(str, (*FOCAL, *CENTRE, self.k1, 0, 0, 0)))
        Path(folder, "cameras.txt").write_text(f"# Number of cameras: 1\n7 OPENCV {WIDTH} {HEIGHT} {numbers}\n")
        lines = [f"# Number of images: {len(self.listed)}, mean observations per image: 0"]
        for number, frame in enumerate(self.listed, 1):
            pose = " ".join(map(str, (*quaternion(self.w2c[frame, :3, :3]), *self.w2c[frame, :3, 3])))
            lines += [f"{number} {pose} 7 {name(frame)}", "1.5 2.5 -1" * (number % 2)]
        Path(folder, "images.txt").write_text("\n".join(lines) + "\n")
        Path(folder, "points3D.txt").write_text("")

    def transforms(self, path, name="./images/frame_{}".format, **changes):
        opengl = self.c2w * [1, -1, -1, 1]
        frames = [{"file_path": name(frame), "transform_matrix": opengl[frame].tolist()} for frame in self.listed]
        lens = {"fl_x": FOCAL[0], "fl_y": FOCAL[1], "cx": CENTRE[0], "cy": CENTRE[1], "k1": self.k1}
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(json.dumps({**lens, "frames": frames, **changes}, indent=1))

    def realestate(self, path, microseconds, video="a-B_c"):
        lens = *np.divide(FOCAL, (WIDTH, HEIGHT)), *np.divide(CENTRE, (WIDTH, HEIGHT)), 0, 0
        lines = [
            " ".join(map(str, (time, *lens, *w2c[:3].ravel())))
            for time, w2c in zip(microseconds, self.w2c, strict=True)
        ]
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(f"https://www.youtube.com/watch?v={video}\n" + "\n".join(lines) + "\n")


def found_points(picture):
    """Where the three points are [3,2], as shares of the picture."""
    weights = np.square((picture / 255 - 0.2).clip(0))
    rows, columns = np.mgrid[: picture.shape[0], : picture.shape[1], 0:1][:2] + 0.5
    x, y = ((weights * places).sum(axis=(0, 1)) / weights.sum(axis=(0, 1)) for places in (columns, rows))
    return np.stack([x / picture.shape[1], y / picture.shape[0]], axis=1)


def reprojection_error(scene, pictures, w2c, intrinsic, turn=None):
    """The worst distance, as a share of the picture, between a point and its projection by the cameras that were read.

    The points go into the first camera's frame, at the scale of the path that was read.
    """
    lengths = [np.linalg.norm(np.diff(c2w[:, :3, 3], axis=0), axis=1).sum() for c2w in (np.linalg.inv(w2c), scene.c2w)]
    points = (scene.points @ scene.w2c[0, :3, :3].T + scene.w2c[0, :3, 3]) * lengths[0] / lengths[1]
    if turn is not None:
        points = points @ turn.T
    errors = []
    for picture, own, matrix in zip(pictures, w2c, intrinsic, strict=True):
        projected = (points @ own[:3, :3].T + own[:3, 3]) @ matrix.T
        errors.append(np.abs(projected[:, :2] / projected[:, 2:] - found_points(picture)).max())
    return max(errors)
