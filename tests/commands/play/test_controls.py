"""Which keys a model gets, and what they stand for."""

from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from litloom.commands.play.controls import PlayerControls
from litloom.commands.play.keys import CameraKeys, GameKeys
from litloom.lit_models.world.data.origin import DataMetadata
from litloom.lit_models.world.geometry.cameras import command_label
from litloom.lit_models.world.weights.bundle import Start

ROOM = [9 * move + turn for move in range(5) for turn in range(3)][1:]
ATARI = "NOOP FIRE UP RIGHT LEFT DOWN UPRIGHT UPLEFT DOWNRIGHT DOWNLEFT UPFIRE RIGHTFIRE LEFTFIRE DOWNFIRE"
ATARI = f"{ATARI} UPRIGHTFIRE UPLEFTFIRE DOWNRIGHTFIRE DOWNLEFTFIRE".split()


@pytest.mark.parametrize(
    ("held", "command"),
    [(["w", "left"], "w+left"), (["w", "d"], "d"), (["left", "w", "right"], "w+right"), (["w", "s"], "s"), ([], None)],
)
def test_the_latest_keys_win_where_training_had_no_such_command(held, command):
    assert CameraKeys(ROOM).action(held) == (command and command_label(command))


def test_any_keys_give_a_trained_command_and_only_trained_keys_are_offered():
    room, free = CameraKeys(ROOM), CameraKeys(None)
    assert {key.id: key.codes for key in room.keys}["w"] == ["KeyW", "ArrowUp"]
    assert [key.id for key in room.keys] == ["w", "a", "s", "d", "left", "right"]
    assert {room.action(held) for held in permutations([key.id for key in room.keys], 3)} <= set(ROOM)
    assert (free.action([]), free.action(["w", "d", "up"])) == (0, command_label("wd+up"))


def test_a_games_actions_get_their_usual_keys_and_the_rest_digits():
    names = ["NOOP", "MOVE_RIGHT", "MOVE_LEFT", "MOVE_FORWARD", "TURN_RIGHT", "TURN_LEFT", "ATTACK", "dance"]
    keys = GameKeys(names, exclusive=True, can_rest=False)
    assert [key.codes for key in keys.keys] == [
        *(["KeyD"], ["KeyA"], ["KeyW", "ArrowUp"], ["ArrowRight"], ["ArrowLeft"], ["Space"], ["Digit1"])
    ]
    assert [keys.action(held).nonzero()[0].tolist() for held in ([], ["3", "5"])] == [[0], [5]]


def test_buttons_combine_and_a_game_without_rest_waits():
    assert GameKeys(["a", "b"], exclusive=False, can_rest=True).action(["0", "1"]).tolist() == [1, 1]
    assert GameKeys(["a", "b"], exclusive=False, can_rest=True).action([]).tolist() == [0, 0]
    assert GameKeys(["left", "right"], exclusive=True, can_rest=False).action([]) is None


def played(names, *codes):
    """The name of the action that these keyboard keys play."""
    keys = GameKeys(names, exclusive=True, can_rest=False)
    ids = {code: key.id for key in keys.keys for code in key.codes}
    (column,) = keys.action([ids[code] for code in codes]).nonzero()[0]
    return names[column]


def test_five_keys_play_every_atari_action_in_any_order():
    codes = {"UP": "ArrowUp", "DOWN": "ArrowDown", "LEFT": "ArrowLeft", "RIGHT": "ArrowRight", "FIRE": "Space"}
    assert {key.label for key in GameKeys(ATARI, exclusive=True, can_rest=False).keys} == set(codes)
    for name in ATARI:
        for held in permutations(code for button, code in codes.items() if button in name):
            assert played(ATARI, *held) == name


@pytest.mark.parametrize(
    ("names", "codes", "action"),
    [
        (ATARI, ["ArrowLeft", "Space", "ArrowRight"], "RIGHTFIRE"),
        (["NOOP", "FIRE", "RIGHT", "LEFT"], ["Space", "ArrowRight"], "RIGHT"),
        (["NOOP", "UP", "UPFIRE", "UPRIGHTFIRE"], ["Space"], "UPFIRE"),
        (
            ["NOOP", "TURN_LEFT", "MOVE_FORWARD", "MOVE_FORWARD+TURN_LEFT"],
            ["ArrowLeft", "KeyW"],
            "MOVE_FORWARD+TURN_LEFT",
        ),
        (["NOOP", "right", "right A", "A"], ["Digit1", "ArrowRight"], "right A"),
        (["LEFT", "NOOP", "RIGHT"], ["KeyA"], "LEFT"),
        (["left", "stay", "right"], [], "stay"),
        (["move left", "move right", "do nothing"], ["ArrowRight"], "move right"),
        (["same", "same"], ["Digit1"], "same"),
    ],
)
def test_held_keys_play_the_action_that_names_most_of_them(names, codes, action):
    assert played(names, *codes) == action


def controls_of(rows, recorded=(), **origin):
    """The controls of a model that was trained on these actions, with starts that have the `recorded` ones."""
    rows = np.asarray(rows, np.float32)
    origin = DataMetadata.from_dict(origin)
    reader = SimpleNamespace(width=rows.shape[1], commands=False, origin=origin, range=(rows.min(0), rows.max(0)))
    normalizer = SimpleNamespace(action_mean=torch.tensor(rows.mean(0)), action_std=torch.tensor(rows.std(0)))
    simulator = SimpleNamespace(action_reader=reader, model=SimpleNamespace(normalizer=normalizer, origin=origin))
    return PlayerControls(simulator, None, [Start(None, np.float32(actions), None, 0) for actions in recorded])


def test_a_game_is_known_by_its_statistics_without_any_recorded_episode():
    one_hot = controls_of(np.eye(4)[[0, 0, 1, 3]])
    assert [key.label for key in one_hot.keys] == ["action 1", "action 2", "action 4"]
    assert one_hot.action(["0", "3"], [])["action"].tolist() == [0, 0, 0, 1]
    buttons = controls_of([[0, 0], [1, 1], [1, 1]])
    assert buttons.action(["0", "1"], [])["action"].tolist() == [1, 1]
    assert buttons.action(["wait"], [])["action"].tolist() == [0, 0]
    fingers = controls_of([[0, 0], [1, 1], [0.5, 1]])
    assert (len(fingers.sliders), fingers.keys) == (2, [])


def test_an_idle_arm_is_known_by_how_little_it_moves_within_an_episode():
    episodes = [[[place, 0, 5], [place + 0.01, 1, 5]] for place in (0, 1, 2)]
    for known in ({"recorded": episodes}, {"action_travel": [0.01, 1, 0]}):
        sliders = controls_of(np.vstack(episodes), **known).sliders
        assert [slider.moves_little for slider in sliders] == [True, False, True]


def test_a_slider_reaches_the_recorded_actions_and_moves_alone():
    controls = controls_of([[0, 0], [2, 2]], recorded=[[[-0.5, 3]]])
    assert [slider[1:5] for slider in controls.sliders] == [(0, 2, -0.5, 2), (0, 2, 0, 3)]
    assert controls.moved_values([-0.5, 3], [None, 1]) == [-0.5, 1]
    assert controls.moved_values([-0.5, 3], [9, None]) == [2, 3]
