"""Finding and tracking objects in pictures whose true poses are known."""

import math

import pytest
import torch
from PIL import Image, ImageDraw
from torchvision.transforms.functional import pil_to_tensor

from litloom.datamodules.objects import table
from litloom.lit_models import Recording, Scene, UserError
from litloom.lit_models.objects.sprites import Matcher, rotated
from litloom.lit_models.objects.tracking import as_pictures
from support.table import recording, table_scene

CORNERS = torch.tensor([(-7.0, -5), (7, -5), (7, -1), (-3, -1), (-3, 7), (-7, 7)])
ZOOM = 8


def frame(pose, hand):
    """An L on a grey table, 44×56, with a hand in front of it."""
    image = Image.new("RGB", (56 * ZOOM, 44 * ZOOM), (120, 120, 120))
    draw = ImageDraw.Draw(image)
    draw.polygon(((rotated(CORNERS, pose[2]) + pose[:2] + 0.5) * ZOOM).flatten().tolist(), fill=(240, 200, 30))
    draw.circle(((hand + 0.5) * ZOOM).tolist(), 3 * ZOOM, fill=(20, 30, 160))
    return pil_to_tensor(image.reduce(ZOOM)).permute(1, 2, 0)


def episode(seed, rows=6):
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(2, 5, generator=generator)
    first = draws[0] * torch.tensor([30, 18, math.tau, 50, 38]) + torch.tensor([13, 13, 0, 3, 3])
    path = first + torch.arange(rows)[:, None] * (draws[1] - 0.5) * torch.tensor([1, 1, 0.3, 3, 3])
    return Recording(torch.stack([frame(row[:3], row[3:]) for row in path]), path[:, 3:]), path[:, :3]


@pytest.fixture(scope="module")
def scene():
    return Scene.fit([episode(seed)[0] for seed in range(24)])


def test_an_object_that_turns_is_tracked_to_a_fraction_of_a_pixel_and_the_hand_is_no_object(scene):
    assert scene.turns == [True]
    episodes = [episode(seed) for seed in range(100, 110)]
    found = torch.cat(scene.track([own for own, _ in episodes]))[:, 0]
    true = torch.cat([poses for _, poses in episodes])
    # The sprite's own origin and angle are arbitrary, and must be the same in every picture.
    origins = rotated(found[:, :2] - true[:, :2], -true[:, 2])
    turns = torch.polar(torch.ones(len(true)), found[:, 2] - true[:, 2])
    assert (origins - origins.mean(dim=0)).norm(dim=1).max() < 0.5
    assert (turns - turns.mean()).abs().max() < 0.1


def test_the_search_by_fourier_transform_finds_what_trying_every_pose_does(scene):
    (sprite,) = scene.sprites
    matcher = Matcher(sprite, as_pictures(episode(200)[0].video[:1]), scene.background)
    every = torch.cartesian_prod(torch.arange(10.0, 46), torch.arange(10.0, 34), torch.arange(24) * math.tau / 24)
    best = matcher.best(every[None])
    found = matcher.search()
    assert (found - best)[0, :2].norm() < 1
    assert matcher.evidence(found[:, None]) >= matcher.evidence(best[:, None]) - 0.01


def test_the_robot_is_found_from_its_state_and_round_objects_get_no_angle():
    scene = table_scene()
    assert scene.turns == [False, False]
    states = recording(30).state
    assert (scene.robot(states) - states).abs().max() < 2


def test_a_hidden_goal_stays_where_it_was():
    succeeding = [number for number in range(12) if table.table_episode(number)["success"][-2]]
    for poses in table_scene().track([recording(number) for number in succeeding]):
        puck, goal = poses[:, :, :2].unbind(dim=1)
        assert (puck[-1] - goal[-1]).norm() < table.NEAR_GOAL + 0.5
        assert (goal - goal[0]).norm(dim=1).max() < 1


def test_two_objects_that_look_alike_are_refused():
    recordings = []
    for number in range(12):
        video, state = recording(number)
        is_goal = (video[..., 1:2] > 150) & (video[..., :1] < 150)
        is_puck = video[..., 2:] < 130
        rolled = (is_puck & ~is_goal)[:1].roll((int(torch.randint(-6, 6, ())), 14), dims=(1, 2))
        colours = torch.tensor(table.PUCK).byte(), torch.tensor(table.TABLE).byte()
        recordings.append(Recording(torch.where((is_puck & ~is_goal) | rolled, *colours), state))
    with pytest.raises(UserError, match="look alike"):
        Scene.fit(recordings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda video: torch.randint_like(video, 256), "camera is not fixed"),
        (lambda video: torch.full_like(video, 90), "No object was found"),
    ],
)
def test_recordings_without_such_a_scene_are_refused_with_the_reason(change, message):
    recordings = [recording(number) for number in range(8)]
    with pytest.raises(UserError, match=message):
        Scene.fit([own._replace(video=change(own.video)) for own in recordings])
    with pytest.raises(UserError, match="takes 8 training episodes, not 7"):
        Scene.fit(recordings[1:])
