"""Which keys a model gets, and what they stand for."""

from itertools import permutations

import pytest

from litloom.commands.player.controls import CameraKeys, GameKeys
from litloom.lit_models.world.cameras import command_label

ROOM = [9 * move + turn for move in range(5) for turn in range(3)][1:]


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
