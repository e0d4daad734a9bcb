"""`litloom record`."""

import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from litloom.commands.play.model import ServedModel
from litloom.datamodules.sources import open_source
from litloom.lit_models import PPO, Simulator
from support.running import litloom

SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "box": spaces.Box(-1, 1, (2,), np.float32),
    "buttons": spaces.MultiBinary(2),
    "text": spaces.Text(3),
}


class Lamp(gymnasium.Env):
    """Its brightness is its last action, and it reuses its array."""

    def __init__(self, actions="discrete"):
        self.action_space = SPACES[actions]
        self.observation_space = spaces.Box(0, 255, (16, 24, 3), np.uint8)
        self.picture = np.zeros((16, 24, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        self.picture[:] = 128
        return self.picture, {}

    def step(self, action):
        self.steps += 1
        self.picture[:] = 128 + 100 * float(np.ravel(action)[0])
        terminated = self.steps == 39
        info = {"is_success": self.steps >= 38}
        return self.picture, 1.0, terminated, False, info


gymnasium.register("Lamp-v0", Lamp)


def record(actions, *flags):
    return "record", "--env", "Lamp-v0", "--env-kwargs", json.dumps({"actions": actions}), "--episodes", 6, *flags


@pytest.mark.parametrize("kind", ["discrete", "box", "buttons"])
def test_row_t_holds_the_action_that_led_to_frame_t_plus_1(kind):
    assert litloom(*record(kind, "--out", "set", "--hold", 0.2)) == litloom("verify", "set") == 0
    source = open_source(Path("set"))
    assert source.lengths == dict.fromkeys(range(6), 40)
    for episode in (0, 5):
        rows = source.controls(episode)["action"]
        brightness = [frame.mean() for frame in source.frames(episode, source.cameras[0], 0, 40)]
        first = rows.argmax(axis=1) - 1 if kind == "discrete" else rows[:, 0]
        np.testing.assert_allclose(brightness, [128, *(128 + 100 * first[:-1])], atol=4)
        assert 0 < np.diff(rows, axis=0).any(axis=1).sum() < 20
        assert kind != "discrete" or (rows.sum(axis=1) == 1).all()
    assert litloom(*record(kind, "--out", "again", "--hold", 0.2)) == 0
    np.testing.assert_array_equal(open_source(Path("again")).controls(5)["action"], rows)


@pytest.mark.parametrize(("frames", "ending"), [(40, "next.terminated"), (9, "next.truncated")])
def test_the_last_rows_say_how_the_episode_ended(frames, ending):
    assert litloom(*record("discrete", "--out", "set", "--episodes", 1, "--frames", frames)) == 0
    rows = pq.read_table("set/data").to_pydict()
    assert rows["next.reward"] == [1] * (frames - 1) + [0]
    assert rows["next.done"] == rows[ending] == [False] * (frames - 2) + [True, True]
    assert sum(rows["next.terminated"]) + sum(rows["next.truncated"]) == 2
    assert rows["next.success"] == [number >= 37 for number in range(frames)]


def test_a_factory_in_the_working_folder_is_found(monkeypatch):
    Path("my_game.py").write_text("from litloom.lit_models.ppo.catch import Catch as make")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    assert litloom("record", "--env", "my_game:make", "--out", "set", "--episodes", 1) == 0
    del sys.modules["my_game"]
    assert open_source(Path("set")).action_names() == ["LEFT", "NOOP", "RIGHT"]


@pytest.mark.slow
def test_a_recording_trains_and_is_played_with_keys_of_its_names(capsys):
    assert litloom(*record("discrete", "--out", "set", "--action-names", "left,noop,right", "--hold", 0.2)) == 0
    assert litloom("demo", "--preset", "tiny", "--dataset-root", "set", "--out", "out") == 0
    assert "fit --config world/game" in capsys.readouterr().out
    Path("set").rename("gone")
    controls = ServedModel(Simulator.from_pretrained("out/model"), Path("out/model")).controls
    bound = {key.label: key.codes[0] for key in controls.keys}
    assert bound == {"left": "ArrowLeft", "right": "ArrowRight", "let time pass": "KeyX"}
    assert (controls.sliders, controls.action([], [])["action"].tolist()) == ([], [0, 1, 0])


def test_a_ppo_checkpoint_plays(refused):
    run = "--data.path", "Lamp-v0", "--trainer.max_steps", 1, "--trainer.default_root_dir", "run"
    assert litloom("fit", "--config", "ppo/tiny", *run) == 0
    agent = "--ckpt", "run/checkpoints/last.ckpt", "--explore", 0, "--device", "cpu"
    assert litloom(*record("discrete", "--out", "set", *agent)) == 0
    chosen = PPO.from_pretrained(agent[1]).act(Lamp().reset()[0][None])
    assert open_source(Path("set")).controls(0)["action"][0].argmax() == chosen[0]
    assert "other observations or actions" in refused(*record("box", "--out", "other", *agent))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--env", "Nothing-v0"), "cannot be made"),
        (("--env", "litloom.lit_models.ppo.beacon:Beacon", "--env-kwargs", "{}"), "no pictures"),
        (("--env-kwargs", '{"actions": "text"}'), "Discrete, MultiBinary or Box"),
        (("--env-kwargs", "[1]"), "JSON object"),
        (("--action-names", "a,b"), "3 names"),
        (("--action-names", "a,a,b"), "a different one"),
        (("--hold", 1e308), "--hold"),
        (("--explore", 0.5), "--ckpt"),
        (("--hold", "nan"), "--hold"),
        (("--out", "."), "not empty"),
        (("--view", "depth"), "Choose from: observation"),
        (("--device", "abacus"), "--device"),
    ],
)
def test_mistakes_are_named(refused, flags, cause):
    Path("notes.txt").touch()
    assert cause in refused(*record("discrete", "--out", "set", *flags))
    assert not Path("set").exists()


@pytest.mark.slow
def test_vizdooms_actions_get_their_buttons_names():
    pytest.importorskip("vizdoom")
    game = "--env", "VizdoomMyWayHome-v1", "--env-kwargs", '{"frame_skip": 5}'
    assert litloom("record", *game, "--out", "set", "--episodes", 1, "--frames", 20) == 0
    assert open_source(Path("set")).fps == 7
    assert {"NOOP", "MOVE_FORWARD", "TURN_LEFT"} <= set(open_source(Path("set")).action_names())
