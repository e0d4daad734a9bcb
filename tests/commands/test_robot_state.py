"""The robot's state in a simulator, and in the export that holds it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from litloom.commands.demo.state import choose_state
from litloom.datamodules.sources import open_source
from litloom.lit_models import Simulator, StateModel, UserError
from litloom.lit_models.core.errors import LitloomWarning
from litloom.lit_models.world.inference.robot_state import RobotState
from support.cards import card_of
from support.data import CAMERA, rewrite_parquet
from support.hand import hand_actions, hand_frame, hand_robot
from support.running import litloom

STATE = "observation.state"
RELEASED = Path(__file__).parents[1] / "released/v1_0.2/robot"


@pytest.fixture(scope="module")
def loaded(robot_demo):
    return Simulator.from_pretrained(robot_demo / "model")


@pytest.fixture
def sim(loaded):
    return loaded.fork()


def true_states(episode):
    return -hand_actions(episode, 25)


def test_observe_gives_the_state_after_each_step_and_a_fork_has_its_own(sim, robot_demo):
    start = sim.starts[0]
    assert np.array_equal(start.state, true_states(start.episode)[0])
    model = StateModel.from_pretrained(robot_demo / "state/checkpoints/best.ckpt")
    (expected,) = model(torch.tensor(start.state)[None], torch.tensor(start.actions)[None]).detach().numpy()
    sim.reset(start)
    fork = sim.fork()
    for row in range(0, 24, 4):
        sim.observe()[STATE][:] = 0
        sim.imagine(rows=start.actions[None, :4])
        sim.step(start.actions[row : row + 4])
        assert list(sim.observe()) == [CAMERA, STATE]
        assert np.array_equal(sim.observe()[STATE], expected[row + 3])
    assert np.abs(sim.observe()[STATE] - true_states(start.episode)[24]).max() < 0.1
    assert np.array_equal(fork.observe()[STATE], start.state)


def test_the_state_comes_from_the_argument_or_an_observation_and_never_from_an_earlier_episode(sim):
    start = sim.starts[0]
    sim.reset(start, state=[0.25, 0.5, -1])
    assert sim.observe()[STATE].tolist() == [0.25, 0.5, -1]
    sim.reset(sim.observe())
    assert sim.observe()[STATE].tolist() == [0.25, 0.5, -1]
    sim.reset(start._replace(actions=None))
    assert np.array_equal(sim.observe()[STATE], start.state)
    for without in (start.picture, start._replace(picture=255 - start.picture)):
        sim.reset(without)
        sim.step(start.actions[:4])
        assert list(sim.observe()) == [CAMERA]


def test_several_states_show_how_the_robot_is_moving(sim):
    actions = hand_actions(5, 25)
    states = true_states(5)
    observations = [{CAMERA: hand_frame(5, row), STATE: states[row]} for row in range(5)]
    sim.reset(observations, actions[:4])
    assert np.array_equal(sim.observe()[STATE], states[4])
    errors = {}
    for name, given in {"moving": states[:5], "at rest": states[4]}.items():
        started = RobotState.start(sim.state_model, given, 5, actions[:4])
        errors[name] = np.abs(started.after(actions[4:5]).values - states[5]).max()
    assert errors["moving"] < errors["at rest"] / 2


def test_a_wrong_state_is_named_and_changes_nothing(sim):
    start = sim.starts[0]
    sim.reset(start)
    for state, words in (([1, 2], r"must have \[3\], as in observation.state"), ([0, 1e40, 0], "finite")):
        with pytest.raises(UserError, match=words):
            sim.reset(start.picture, state=state)
    assert np.array_equal(sim.observe()[STATE], start.state)
    with pytest.warns(LitloomWarning, match="units and order"):
        sim.reset(start, state=np.array([-1, 0, 90.0])[::-1])


def test_a_released_model_says_that_it_has_no_state():
    sim = Simulator.from_pretrained(RELEASED / "demo/model")
    with pytest.raises(UserError, match="has no state"):
        sim.reset(sim.starts[0], state=[0, 0, 0])


def test_a_world_model_alone_takes_a_start_that_has_a_state(sim):
    alone = Simulator(sim.model)
    alone.reset(sim.starts[0])
    assert list(alone.observe(size=(24, 32))) == [CAMERA]


def test_an_export_of_an_export_keeps_the_state_model_and_its_scores(robot_demo):
    shutil.copytree(robot_demo / "model", "moved")
    error = json.loads((robot_demo / "state/test_metrics.json").read_text())["test/error"]
    for out, flags in {"shared": (), "whole": ("--footage",)}.items():
        assert litloom("export", "--ckpt", "moved", "--out", out, *flags) == 0
        assert f"mean absolute error is {error:.3g}" in card_of(out)
        assert ("the first state and" in card_of(out)) == bool(flags)
        assert str(robot_demo.parent) not in Path(out, "state/config.json").read_text()
    assert Simulator.from_pretrained("shared").state_model.widths == (3, 3)
    assert np.array_equal(Simulator.from_pretrained("whole").starts[0].state, true_states(5)[0])


def test_another_state_model_brings_its_own_columns_and_one_of_another_robot_is_refused(robot_demo, refused):
    fit = "fit", "--config", "state/tiny", "--trainer.max_steps", 1, "--trainer.default_root_dir"
    assert litloom(*fit, "wide", "--data.path", robot_demo.parent / "set", "--data.state_keys", f"action,{STATE}") == 0
    export = "export", "--ckpt", robot_demo / "model", "--footage", "--state-model"
    assert litloom(*export, "wide/checkpoints/last.ckpt", "--out", "model") == 0
    assert "It is untested" in card_of("model")
    assert Simulator.from_pretrained("model").starts[0].state.shape == (6,)

    shutil.copytree(robot_demo / "model", "moved")
    moved = "export", "--ckpt", "moved", "--footage", "--state-model", "wide/checkpoints/last.ckpt", "--out", "far"
    assert litloom(*moved) == 0
    assert Simulator.from_pretrained("far").starts[0].state is None

    assert litloom(*fit, "arm") == 0
    assert "differ in fps" in refused(*export, "arm/checkpoints/last.ckpt", "--out", "new")
    assert "Give a checkpoint of state" in refused(*export, robot_demo / "vae/checkpoints/last.ckpt", "--out", "new")
    assert not Path("new").exists()


def test_export_says_if_the_state_model_trained_on_the_world_models_test_episodes(robot_demo, capsys):
    data = "--data.path", robot_demo.parent / "set", "--data.val_fraction", 0, "--data.test_fraction", 0
    assert (
        litloom("fit", "--config", "state/tiny", *data, "--trainer.max_steps", 1, "--trainer.default_root_dir", "all")
        == 0
    )
    for out, run in {"same": robot_demo / "state", "leaky": Path("all")}.items():
        state_model = run / "checkpoints/last.ckpt"
        assert litloom("export", "--ckpt", robot_demo / "model", "--state-model", state_model, "--out", out) == 0
        assert ("holds out for testing" in capsys.readouterr().err) == (out == "leaky")


def test_the_demo_leaves_out_a_damaged_state_unless_it_was_named():
    root = hand_robot(Path("set"), lengths=(9,) * 3)
    assert choose_state(open_source(root), [], [0, 1, 2]).keys == [STATE]
    assert choose_state(open_source(root), ["none"], [0, 1, 2]) is None
    rewrite_parquet(root, "data/*/episode_000001.parquet", lambda table: table.drop_columns(STATE))
    with pytest.warns(LitloomWarning, match=r"will have no state.*episode_000001"):
        assert choose_state(open_source(root), [], [0, 1, 2]) is None
    with pytest.raises(UserError, match=r"no column observation\.state"):
        choose_state(open_source(root), [STATE], [0, 1, 2])
