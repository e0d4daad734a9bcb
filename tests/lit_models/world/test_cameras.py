import numpy as np
import pytest
import torch

from litloom.datamodules.formats.pose_files import read_poses
from litloom.datamodules.sources import Room
from litloom.lit_models import UserError
from litloom.lit_models.world.geometry.cameras import (
    Steps,
    labels_from_poses,
    parse_pose_string,
    poses_from_labels,
    typical_steps,
    view_overlap,
)
from support.world import random_batch, random_model, rigid


@pytest.mark.parametrize(
    ("word", "label", "position", "looks"),
    [
        ("w", 9, (0, 0, 1), (0, 0, 1)),
        ("s", 18, (0, 0, -1), (0, 0, 1)),
        ("d", 27, (1, 0, 0), (0, 0, 1)),
        ("sa", 72, (-(0.5**0.5), 0, -(0.5**0.5)), (0, 0, 1)),
        ("right", 1, (0, 0, 0), (0.5, 0, 0.75**0.5)),
        ("up", 3, (0, 0, 0), (0, -0.5, 0.75**0.5)),
        (" W + left ", 11, (0, 0, 1), (-0.5, 0, 0.75**0.5)),
    ],
)
def test_each_word_moves_the_camera_its_way_and_gets_its_label(word, label, position, looks):
    labels = parse_pose_string(f"{word}-1")
    w2c = poses_from_labels(labels, Steps(1, 30))
    assert labels.tolist() == labels_from_poses(w2c).tolist() == [0, label]
    np.testing.assert_allclose(np.linalg.inv(w2c[1])[:3, 2:].T, [looks, position], atol=1e-12)


@pytest.mark.parametrize("seed", range(10))
def test_labels_and_step_sizes_survive_becoming_poses_anywhere_in_the_world(seed):
    torch.manual_seed(seed)
    labels = np.append(0, np.random.default_rng(seed).integers(81, size=60))
    w2c = poses_from_labels(labels, Steps(0.3, 2)) @ rigid(1, distance=5000).numpy()
    assert labels_from_poses(w2c).tolist() == labels.tolist()
    assert typical_steps([w2c]) == pytest.approx((0.3, 2), rel=1e-2)


def test_the_rooms_paths_are_pose_strings_in_its_own_steps():
    controls = Room(1).controls(0)
    w2c = controls["w2c"][::4]
    rebuilt = poses_from_labels(np.append(0, controls["action"][:-1:4]), typical_steps([w2c]))
    np.testing.assert_allclose(rebuilt, w2c @ np.linalg.inv(w2c[0]), atol=1e-9)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("w-3,rihgt-2", "'rihgt' is not a word.*right, left, up, down"),
        ("w3", "a word and a count"),
        ("w-0", "a word and a count"),
        ("", "a word and a count"),
        ("w+s-2", "both ways"),
        ("w-999999999", "limit is 1,000,000"),
    ],
)
def test_a_bad_pose_string_is_named(text, message):
    with pytest.raises(UserError, match=message):
        parse_pose_string(text)


def test_overlap_is_the_share_of_a_balls_points_that_both_cameras_see():
    w2c = torch.from_numpy(poses_from_labels(parse_pose_string("right-2,w-3,a-2,left-5,up-1,left-6"), Steps(1, 15)))[
        None
    ]
    intrinsic = torch.tensor([[0.87, 0, 0.45], [0, 1.6, 0.5], [0, 0, 1]]).double().expand(1, w2c.shape[1], 3, 3)
    points = 16 * torch.rand(3, 400_000).double() - 8
    seen = w2c[0, :, :3, :3] @ points + w2c[0, :, :3, 3:]
    pixels = intrinsic[0] @ seen
    uv = pixels[:, :2] / pixels[:, 2:]
    visible = (seen[:, 2] > 0) & ((uv > 0) & (uv < 1)).all(1) & (seen.norm(dim=1) < 8)
    expected = (visible & visible[0]).sum(1) / visible[0].sum()
    torch.testing.assert_close(
        view_overlap(w2c, intrinsic, w2c, intrinsic, 8.0)[0, 0].float(), expected, rtol=0, atol=0.06
    )


def bf16_error(w2c):
    """The relative error that bf16 makes in a rollout of these poses, scaled as training would scale them."""
    torch.manual_seed(0)
    batch = {key: value.float() for key, value in random_batch(len(w2c), size=1).items()}
    model = random_model(batch, sampling_steps=1).float()
    model.normalizer.camera_scale.fill_(Steps().move / typical_steps([w2c]).move)
    batch["w2c"] = torch.from_numpy(w2c)[None].float()
    exact = model(batch)
    with torch.autocast("cpu", torch.bfloat16):
        return ((model(batch) - exact).norm() / exact.norm()).item()


def test_bf16_is_as_accurate_far_from_the_origin_and_on_long_paths():
    labels = parse_pose_string("w-12,wd+right-12,w-11")
    far = poses_from_labels(labels, Steps(5.0, 3)) @ rigid(1, distance=5000).numpy()
    assert bf16_error(far) < 1.2 * bf16_error(poses_from_labels(labels, Steps())) < 0.05


@pytest.mark.realdata
@pytest.mark.parametrize("name", ["00", "01"])
def test_bf16_is_as_accurate_on_real_paths(samples, name):
    w2c = read_poses(samples / "poses" / name).w2c[-144::4]
    assert bf16_error(w2c) < 1.3 * bf16_error(poses_from_labels(labels_from_poses(w2c), Steps()))
