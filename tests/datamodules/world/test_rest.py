"""Telling positions from velocities by how the pictures move."""

import numpy as np
import pytest

from litloom.datamodules.clips import Span
from litloom.datamodules.world.rest import idle_dimensions, velocity_dimensions
from litloom.datamodules.world.summary import mean_and_std

STEPS = 120


def episode(rng, actions_of, belt=0.0):
    """A blob that moves and pauses in a noisy picture, and a second one that a belt may carry."""
    time = np.arange(STEPS)[:, None]
    velocity = 0.03 * np.sin(rng.uniform(0.1, 0.3, 2) * time + rng.uniform(0, 7, 2))
    velocity *= np.sin(0.15 * time + rng.uniform(0, 7)) > -0.5
    position = velocity.cumsum(axis=0) + rng.uniform(-0.1, 0.1, 2)
    gripper = np.where(time < STEPS // 2, -1.0, 1.0)
    on_belt = np.hstack([belt * time % 2 - 1, np.full_like(gripper, 0.8)])
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 16)] * 2), axis=-1)
    blobs = [np.exp(-20 * np.square(grid - centre[:, None, None]).sum(axis=-1)) for centre in (position, on_belt)]
    video = sum(blobs) + rng.normal(0, 0.01, blobs[0].shape)
    return {"video": video[:, None], "action": np.hstack([actions_of(position, velocity, rng), gripper])}


def found(seed, actions_of, belt=0.0, steps=STEPS):
    rng = np.random.default_rng(seed)
    episodes = [episode(rng, actions_of, belt) for _ in range(6)]
    dimensions = velocity_dimensions(episodes, [Span(number, 0, steps) for number in range(6)])
    return None if dimensions is None else dimensions.tolist()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("actions_of", "expected"),
    [
        (lambda position, *_: position, [False, False, False]),
        (lambda position, *_: 300 + 200 * position, [False, False, False]),
        (lambda _, velocity, __: velocity, [True, True, False]),
        (lambda _, velocity, rng: velocity + rng.normal(0, 0.002, velocity.shape), [True, True, False]),
        (lambda _, velocity, __: np.round(velocity / 0.03), [True, True, False]),
        (lambda position, _, rng: rng.normal(size=position.shape), None),
        (lambda position, *_: 0 * position, None),
    ],
    ids=["positions", "pixels", "velocities", "noisy velocities", "keys", "unrelated", "constant"],
)
def test_it_reads_each_kind_of_action(seed, actions_of, expected):
    assert found(seed, actions_of) == expected


@pytest.mark.parametrize("seed", range(5))
def test_a_scene_that_moves_by_itself_is_never_at_rest(seed):
    assert found(seed, lambda position, *_: position, belt=0.06) is None


def test_a_few_steps_decide_nothing():
    assert found(0, lambda position, *_: position, steps=5) is None


@pytest.mark.parametrize("seed", range(5))
def test_a_speed_of_one_sign_is_a_velocity(seed):
    assert found(seed, lambda _, velocity, __: np.round(np.abs(velocity), 2)) == [True, True, False]


@pytest.mark.parametrize("seed", range(5))
def test_a_position_beside_velocities_may_cross_zero(seed):
    def actions_of(position, velocity, _):
        offset = position[:, :1] - position[:, :1].min() - 0.001
        return np.hstack([velocity, offset])

    assert found(seed, actions_of) == [True, True, False, False]


@pytest.mark.parametrize("seed", range(3))
def test_only_a_position_that_hardly_moves_within_episodes_is_idle(seed):
    rng = np.random.default_rng(seed)
    episodes = []
    for number in range(20):
        working = rng.normal(size=STEPS) + rng.normal(0, 0.5)
        unused = rng.normal(0, 0.01, STEPS) + rng.normal(0, 0.1)
        seldom_used = unused + (number == 0) * np.linspace(0, 2, STEPS)
        constant = np.full(STEPS, 0.3)
        steady_speed = np.full(STEPS, rng.normal())
        episodes.append(np.stack([working, unused, seldom_used, constant, steady_speed], axis=1).astype(np.float32))
    _, std = mean_and_std(episodes)
    is_idle = idle_dimensions(episodes, std.numpy(), is_velocity=np.arange(5) == 4)
    assert is_idle.tolist() == [False, True, False, True, False]
