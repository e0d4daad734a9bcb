"""When a tab's simulation steps, and with what action. These tests run its jobs without a server."""

from dataclasses import replace

import numpy as np
import pytest

from litloom.commands.play.model import ServedModel
from litloom.commands.play.session import Session
from litloom.commands.play.walk import FAR_STEPS
from litloom.datamodules.sources import built_in
from litloom.datamodules.sources.room import REACH, advance
from litloom.lit_models import Simulator
from litloom.lit_models.core.errors import LitloomWarning
from support.player import RELEASED_ROBOT, as_game, bar, without_starts


@pytest.fixture
def actions(monkeypatch):
    """Every action that is stepped. The model does not run."""
    taken = []

    def step(self, action, prompt):
        taken.append(action)
        return np.zeros((self.pictures_per_chunk, 8, 8, 3), np.uint8)

    monkeypatch.setattr(Simulator, "step", step)
    return taken


def run(world, jobs=100, **message):
    """Handle a message, and run jobs until the world waits. Return how many there were."""
    if message:
        world.handle({"type": "input", "id": 1} | message)
    done = 0
    while done < jobs and world.has_work():
        world.next_job()()
        done += 1
    return done


def started(simulator, path):
    world = Session(ServedModel(simulator, path))
    run(world)
    return world


@pytest.fixture
def robot():
    return Simulator.from_pretrained(RELEASED_ROBOT)


def test_a_robot_runs_while_a_slider_is_held_and_for_one_second_more(robot, actions):
    world = started(robot, RELEASED_ROBOT)
    second = np.ceil(robot.fps)
    assert run(world, 2, type="replay") == 2
    assert run(world, values=[0.5, None, None], holding=True) == 100
    assert run(world, holding=False) == second
    assert run(world, values=[0.25, None, None]) == second
    run(world, 1, values=[0.5, None, None])
    assert run(world, type="reset") == 1


def test_a_velocity_returns_to_zero_when_it_is_let_go(robot, actions):
    robot.model.origin = replace(robot.model.origin, action_names=["joint_0_vel", "level", "gripper speed"])
    world = started(robot, RELEASED_ROBOT)
    run(world, 2, values=[0.5, 0.25, None], holding=True)
    run(world, 1, holding=False)
    assert [action["action"].tolist() for action in actions] == [[0.5, 0.25, 1], [0.5, 0.25, 1], [0, 0.25, 1]]
    run(world, values=[0.5, None, None])  # A tap or an arrow key.
    assert actions[-1]["action"].tolist() == [0.5, 0.25, 1]
    assert world.state()["values"] == [0, 0.25, 1]


def test_a_nudge_leaves_the_other_joints_where_the_episode_had_them(robot, actions):
    recorded = robot.starts[0].actions
    recorded[:, 1:] += 3
    world = started(robot, RELEASED_ROBOT)
    run(world, values=[0.25, None, None])
    assert actions[-1]["action"].tolist() == [0.25, *recorded[0, 1:]]
    run(world, 3, type="replay")
    run(world, values=[0.5, None, None])
    assert actions[-1]["action"].tolist() == [0.5, *recorded[2 * robot.rows_per_chunk - 1, 1:]]


def test_a_game_without_footage_has_keys_and_runs_on_for_three_seconds(actions):
    path = without_starts(RELEASED_ROBOT)
    game = as_game(Simulator.from_pretrained(path), ["LEFT", "NOOP", "RIGHT"])
    with pytest.warns(LitloomWarning, match="no starting pictures"):
        world = started(game, path)
    assert [key.label for key in world.model.controls.keys] == ["LEFT", "RIGHT", "let time pass"]
    world.upload(bar())
    assert run(world) == 1
    assert run(world, keys=["2"]) == 100
    assert run(world, keys=[]) == np.ceil(3 * game.fps)
    assert run(world, keys=["wait"]) == 100
    assert [actions[step]["action"].tolist() for step in (99, 100, -1)] == [[0, 0, 1], [0, 1, 0], [0, 1, 0]]


def test_replay_and_reset_go_to_a_start_that_was_chosen_a_moment_before(robot, actions):
    world = started(robot, RELEASED_ROBOT)
    for start, then in ((1, "reset"), (2, "replay")):
        world.handle({"type": "reset", "start": start})
        run(world, 1, type=then)
        assert (world.state()["start"], world.state()["replaying"]) == (start, then == "replay")


@pytest.mark.parametrize("rooms", [False, True])
def test_a_wall_stops_the_camera_where_the_training_paths_stopped(demo, rooms_model, actions, rooms):
    path = rooms_model if rooms else demo / "model"
    simulator = Simulator.from_pretrained(path)
    simulator.model.origin = simulator.action_reader.origin = replace(simulator.model.origin, labels=None)
    world = started(simulator, path)
    latents = simulator.model.chunking.size
    for number, start in enumerate(world.model.starts[:3]):
        run(world, type="reset", start=number)
        actions.clear()
        run(world, 2, type="replay")
        run(world, 30, keys=["w"])
        assert world.state()["at_wall"]

        # The reference walks the same commands with the room's own geometry.
        true_path = built_in(rooms, 1).path(start.episode)
        pose = (*true_path.position[0], true_path.yaw[0])
        labels = actions[0][:: simulator.model.origin.rows_per_latent].tolist()
        for label in labels + [action["camera"] for action in actions[1:] for _ in range(latents)]:
            pose = advance(pose, label)
        assert np.abs(pose[:2]).max() <= REACH
        for _ in range(latents):
            pose = advance(pose, 9)
        assert np.abs(pose[:2]).max() > REACH

        world.handle({"type": "input", "id": 1, "keys": ["s"]})
        assert not world.state()["at_wall"]
        run(world, 1, keys=["w", "left"])
        assert actions[-1] == {"camera": 2}
        run(world, keys=[])


def test_where_the_walls_are_unknown_a_hint_comes_beyond_the_recorded_paths(rooms_model, actions):
    simulator = Simulator.from_pretrained(rooms_model)
    origin = replace(simulator.model.origin, dataset_root="/gone", labels=[9, 18])
    simulator.model.origin = simulator.action_reader.origin = origin
    simulator.starts = [start._replace(actions=np.array([9, 9, 9, 18])) for start in simulator.starts]
    world = started(simulator, rooms_model)
    assert run(world, 3, keys=["w"]) == 3
    assert not world.state()["is_far"]
    run(world, 1)
    assert world.state()["is_far"]
    run(world, 1, keys=["s"])
    assert not world.state()["is_far"]

    path = without_starts(rooms_model)
    with pytest.warns(LitloomWarning, match="no starting pictures"):
        world = started(Simulator.from_pretrained(path), path)
    world.upload(bar())
    run(world, 2 + FAR_STEPS, keys=["w"])
    assert world.state()["is_far"]
