"""Which pictures, rate and action names `litloom record` takes from an environment."""

import enum

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import MaxAndSkipObservation

from litloom.commands.record.game import Game
from litloom.lit_models import UserError
from litloom.lit_models.ppo.catch import Catch
from litloom.lit_models.ppo.frames import steps_per_second

RENDERED = 222


def picture(brightest, shape=(40, 40, 3)):
    pixels = np.zeros(shape, np.uint8)
    pixels[0] = brightest
    return pixels


def space_of(seen):
    if isinstance(seen, dict):
        return spaces.Dict({key: space_of(part) for key, part in seen.items()})
    if isinstance(seen, tuple):
        return spaces.Tuple(map(space_of, seen))
    return spaces.Box(0, 255, seen.shape, np.uint8)


class Still(gymnasium.Env):
    """Always observes `seen`."""

    action_space = spaces.Discrete(2)

    def __init__(self, seen, renders=True, render_mode=None):
        self.seen = seen
        self.observation_space = space_of(seen)
        self.metadata = {"render_modes": ["rgb_array"] if renders else []}
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        return self.seen, {}

    def step(self, action):
        return self.seen, 0.0, False, False, {}

    def render(self):
        return picture(RENDERED) if self.render_mode == "rgb_array" else None


gymnasium.register("Still-v0", lambda **kwargs: Still(**kwargs))


def brightest(seen, renders=True, view=None):
    game = Game("Still-v0", {"seen": seen, "renders": renders}, view)
    return game.picture(game.env.reset()[0]).max()


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        (picture(100), 100),
        (picture(100, (40, 40)), 100),
        ({"depth": picture(50, (40, 40, 1)), "rgb": picture(100)}, 100),
        ({"automap": picture(50), "labels": picture(60, (40, 40)), "screen": picture(100, (40, 40, 1))}, 100),
        ({"a": picture(50, (40, 40)), "b": picture(100)}, 100),
        ({"map": picture(50), "wrist": {"depth": picture(60), "image": picture(100)}}, 100),
        ((picture(50, (3,)), picture(100)), 100),
        ({"camera_semantic": picture(50), "camera_rgb": picture(100)}, 100),
        ({"cam_ids": picture(50), "cam_rgb": picture(100)}, 100),
        ({"front_seg": picture(50), "image_flow": picture(60), "wrist": picture(100)}, 100),
        ({"d": picture(50, (40, 40)), "rgb": picture(100).transpose(2, 0, 1)}, 100),
        ({"depth": picture(50, (40, 40)), "rgb": picture(100, (40, 40, 4))}, 100),
        ({"depth": picture(50)}, RENDERED),
        ({"image": picture(10)}, RENDERED),
        (picture(100, (9, 9, 3)), RENDERED),
        (picture(100, (4, 40, 40)), RENDERED),
    ],
)
def test_the_cameras_picture_is_recorded(seen, expected):
    assert brightest(seen) == expected


@pytest.mark.parametrize("seen", [{"depth": picture(50)}, {"image": picture(10, (9, 9, 3))}])
def test_what_is_no_picture_is_recorded_only_on_request(seen):
    ((key, pixels),) = seen.items()
    with pytest.raises(UserError, match=f"give --view {key}"):
        brightest(seen, renders=False)
    assert brightest(seen, renders=False, view=key) == pixels.max()
    assert brightest(seen, view="render") == RENDERED
    with pytest.raises(UserError, match=f"Choose from: {key}, render"):
        brightest(seen, view="other")


@pytest.mark.parametrize("drawn", [None, picture(9, (40, 40, 2)), picture(9) / 255, picture(9, (30, 40, 3))])
def test_a_rendering_that_is_no_picture_or_changes_its_size_is_refused(drawn):
    game = Game("Still-v0", {"seen": picture(1, (3,))})
    game.env.reset()
    game.picture(None)
    game.env.unwrapped.render = lambda: drawn
    with pytest.raises(UserError, match="picture"):
        game.picture(None)


def test_skipped_frames_lower_the_rate():
    atari = Catch()
    atari.ale = object()
    for skip, rate in [(4, 15), (1, 60), ((2, 5), 20)]:
        atari._frameskip = skip
        assert steps_per_second(atari) == rate
    assert steps_per_second(MaxAndSkipObservation(atari, 4)) == 5
    assert steps_per_second(MaxAndSkipObservation(Catch(), 2)) == 2.5
    assert steps_per_second(Still(picture(0))) is None


def test_actions_get_the_environments_names(monkeypatch):
    catch = Game("litloom.lit_models.ppo.catch:Catch", {})
    for name, move in {"LEFT": -1, "NOOP": 0, "RIGHT": 1}.items():
        catch.env.reset()
        catch.env.unwrapped.paddle = 5
        catch.env.step(catch.names.index(name))
        assert catch.env.unwrapped.paddle == 5 + move
    monkeypatch.setattr(Still, "actions", enum.IntEnum("Actions", {"right": 1, "left": 0}), raising=False)
    assert Game("Still-v0", {"seen": picture(100)}).names == ["left", "right"]
