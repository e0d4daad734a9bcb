import itertools

import numpy as np
import pytest

from litloom.datamodules.sources import Room, room


def label_from_poses(before, after):
    """WorldPlay's rule."""
    step = before @ np.linalg.inv(after)
    x, _, z = step[:3, 3] / max(np.linalg.norm(step[:3, 3]), 1e-2)
    yaw = np.degrees(-np.arcsin(step[2, 0]))
    return 9 * ((z > 0.5) + 2 * (z < -0.5) + 3 * (x > 0.5) + 4 * (x < -0.5)) + (yaw > 0.05) + 2 * (yaw < -0.05)


@pytest.mark.parametrize("episode", range(20))
def test_the_labels_are_those_of_the_poses_and_the_steps_are_exact(episode):
    controls = Room(20).controls(episode)
    w2c = controls["w2c"][::4]
    for step, (before, after) in enumerate(itertools.pairwise(w2c)):
        label, motion = label_from_poses(before, after), before @ np.linalg.inv(after)
        assert label != 0
        assert controls["action"][4 * step : 4 * step + 4].tolist() == [label] * 4
        assert np.linalg.norm(motion[:3, 3]) == pytest.approx(0.12 * (label >= 9), abs=1e-9)
        assert np.degrees(abs(np.arcsin(motion[2, 0]))) == pytest.approx(6 * (label % 9 > 0), abs=1e-9)
    assert np.abs(np.linalg.inv(w2c)[:, :3, 3]).max() <= room.REACH


@pytest.mark.parametrize("episode", range(4))
def test_the_pictures_are_what_a_camera_with_those_poses_and_intrinsics_sees(episode):
    source, height, width, frame = Room(4, 10, 14), 10, 14, 21
    controls, picture = source.controls(episode), next(source.frames(episode, "camera", frame, frame + 1))
    c2w, half = np.linalg.inv(controls["w2c"][frame]), np.array([2.0, 1.0, 2.0])
    textures, expected = room._textures().reshape(6, 256, 256, 3), np.zeros((height, width, 3))
    for row, column in np.ndindex(2 * height, 2 * width):
        ray = c2w[:3, :3] @ np.linalg.solve(
            controls["intrinsic"][frame], [(column + 0.5) / (2 * width), (row + 0.5) / (2 * height), 1]
        )
        depths = (np.sign(ray) * half - c2w[:3, 3]) / ray
        axis = depths.argmin()
        x, y, z = np.minimum(((c2w[:3, 3] + depths[axis] * ray) / half + 1) * 128, 255).astype(int)
        face = [(3, 1), (5, 4), (2, 0)][axis][int(ray[axis] > 0)]
        expected[row // 2, column // 2] += textures[face][[(y, z), (z, x), (y, x)][axis]] / 4
    assert (np.abs(picture - expected) > 1).mean() < 0.01
