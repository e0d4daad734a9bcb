"""Warping frames into a new view, choosing them by coverage, and forgetting them."""

import math

import numpy as np
import pytest
import torch

from litloom.datamodules.sources import built_in, room
from litloom.lit_models.world.batch import Controls, Frames
from litloom.lit_models.world.context.chunks import Chunking
from litloom.lit_models.world.context.retrieval import Retrieval
from litloom.lit_models.world.geometry.projection import project, resample
from support.player import bar, turning_simulator

LENS = torch.tensor([[room.FOCAL, 0, 0.5], [0, room.FOCAL, 0.5], [0, 0, 1]])


def turning(degrees):
    w2c = torch.tensor(room.CameraPath(np.zeros((len(degrees), 2)), np.radians(degrees), None).w2c()).float()
    return Controls(w2c=w2c[None], intrinsic=LENS.expand(1, len(degrees), 3, 3))


def chosen(degrees, **changes):
    retrieval = Retrieval(1, 1.3, "coverage")._replace(**changes)
    return retrieval.choose(turning(degrees), Chunking(1, None, True).cut(len(degrees)), 1)[0][0].tolist()


@pytest.mark.parametrize("seed", range(10))
def test_projection_equals_moving_each_point_through_the_world(seed):
    torch.manual_seed(seed)
    w2c, lenses = torch.eye(4).double().repeat(2, 1, 1), LENS.double() + 0.1 * torch.rand(2, 3, 3) * (LENS % 1 > 0)
    w2c[:, :3, :3] = torch.linalg.matrix_exp((twist := 0.4 * torch.randn(2, 3, 3).double()) - twist.mT)
    w2c[:, :3, 3], depth = 0.3 * torch.randn(2, 3), 0.5 + 2 * torch.rand(3, 5).double()
    places, inside = project(w2c[None, :1], lenses[None, :1], w2c[1:], lenses[1:], 1 / depth[None])
    for y, x in np.ndindex(3, 5):
        point = depth[y, x] * lenses[1].inverse() @ torch.tensor([(x + 0.5) / 5, (y + 0.5) / 3, 1]).double()
        seen = lenses[0] @ (w2c[0] @ w2c[1].inverse() @ torch.cat([point, torch.ones(1)]))[:3]
        assert inside[0, 0, y, x] == (seen[2] > 0 and all(0 <= value / seen[2] <= 1 for value in seen[:2]))
        if seen[2] > 0.01:
            torch.testing.assert_close(places[0, 0, y, x], seen[:2] / seen[2], rtol=1e-5, atol=1e-6)


def test_a_warped_room_is_the_room_from_the_new_camera():
    """Both cameras face the wall at z = 2, from so near that they see nothing else."""
    path = room.CameraPath(np.array([[0.2, 1.0], [0.0, 1.2]]), np.array([0.1, 0.0]), None)
    old, new = torch.tensor(built_in(True, 1, 64, 64).views(0, path.position, path.yaw)).permute(0, 3, 1, 2).float()
    w2c = torch.tensor(path.w2c()).float()
    places, inside = project(w2c[None, :1], LENS[None, None], w2c[1:], LENS[None], torch.full((1, 64, 64), 1 / 0.8))
    errors = [
        (frame - new).abs()[:, inside[0, 0]].mean()
        for frame in (resample(old[None, None], places, "bicubic")[0, 0], old)
    ]
    assert errors[0] < 2 < 6 < errors[1]


def test_coverage_takes_the_oldest_frames_that_show_the_view():
    away_and_back = [*range(0, 90, 6), *range(78, 12, -6)]
    first, second, latest = chosen(away_and_back)
    assert (first, latest) == (0, len(away_and_back) - 2)
    assert 1 <= second <= 3  # For the strip at the right, which the first frame lacks.
    assert chosen(away_and_back, latest_only=True) == [latest - 2, latest - 1, latest]
    assert chosen([0, 6]) == [0, 0, 0]
    assert chosen([0, 6, 180]) == [1, 1, 1]


@pytest.mark.parametrize(("size", "selection"), [(1, "coverage"), (2, "overlap")])
def test_past_the_cap_repeated_views_are_forgotten_and_the_oldest_stay(size, selection):
    chunking, context = Chunking(size, None, True, Retrieval(1, 1.3, selection, 25)), None
    degrees = [40 * (frame // size % 9) for frame in range(size - 1, 200 + size)]
    controls, numbers = turning(degrees), torch.arange(len(degrees)).float()[None]
    for frames in chunking.cut(len(degrees)):
        context = chunking.extended(context, Frames(numbers[:, frames], numbers[:, frames], controls.frames(frames)))
        assert context.latents.shape[1] <= 25
    kept = context.latents[0].long().tolist()
    assert kept[: 1 + 8 * size] == list(range(1 + 8 * size))
    assert kept[-3:] == [198, 199, 200]
    assert torch.equal(context.controls.w2c, controls.w2c[:, kept])


def test_a_long_walk_holds_no_more_frames_than_the_cap(rooms_model):
    simulator = turning_simulator(rooms_model)
    simulator.reset(bar())
    for _ in range(120):
        picture = simulator.step("right")
    assert simulator._world.sampler.history.latents.shape[1] == simulator.model.options.max_memory_frames
    assert math.isfinite(picture.mean())
