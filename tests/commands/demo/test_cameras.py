"""The cameras that `demo` takes, in a new folder and in one that version 0.2 began."""

import json
from pathlib import Path

import numpy as np
import pytest

from litloom.commands.demo.folder import DemoFolder
from litloom.commands.demo.plan import make_plan
from litloom.commands.demo.recipes import dataset_recipe
from litloom.commands.demo.sizes import SizeChoice
from litloom.lit_models import UserError
from litloom.lit_models.encoding.layouts import DEFAULT_VIEWS
from support.data import lerobot
from support.hand import hand_actions, hand_frame

ROOT = Path("set")


def robot(cameras, picture=hand_frame):
    return lerobot(ROOT, lengths=(5,) * 4, cameras=cameras, picture=picture, acts=hand_actions)


def video(camera, episode):
    return next(ROOT.glob(f"videos/*/{camera}/episode_{episode:06d}.mp4"))


def plan(views=None, episodes=None, preset="tiny"):
    return make_plan(ROOT, preset, views, episodes, None, DemoFolder(Path("out")), SizeChoice(preset))


def test_it_takes_four_colour_cameras_and_loses_no_episode_to_another():
    cameras = ("rare", "top_depth", "infrared", "damaged", "depth_cam_rgb", "b", "c", "d", "fifth")

    def picture(episode, frame, camera):
        pixels = hand_frame(episode, frame, camera)[::3, ::4]
        if cameras[camera] == "infrared":
            return pixels[..., :1].repeat(3, axis=-1)
        return pixels

    robot(cameras, picture)
    for episode in (0, 1, 3):
        video("rare", episode).unlink()
    video("damaged", 1).write_bytes(b"not a video")
    found = plan()
    assert found.views == ["depth_cam_rgb", "b", "c", "d"]
    assert found.episodes == [0, 1, 2, 3]
    reasons = (
        "rare, since it would cost 3 of 4 episode(s) (0-1,3), whose files it lacks.",
        "top_depth, since it seems to be a depth map",
        "infrared, since its pictures are grey.",
        "damaged, since it would cost 1 of 4 episode(s) (1). Episode 1: ",
        "fifth, since a model takes at most 4 cameras.",
    )
    for reason in reasons:
        assert f"Left out {reason}" in found.describe()
    assert plan(episodes=[0, 2, 3]).views == ["damaged", "depth_cam_rgb", "b", "c"]
    assert plan("infrared,top_depth").views == ["infrared", "top_depth"]


def test_an_episode_that_no_camera_can_give_is_left_out_or_reported():
    robot(("a", "b"))
    for camera in "ab":
        video(camera, 1).unlink()
    with pytest.warns(UserWarning, match="Left out 1 episode"):
        assert plan().views == ["a", "b"]
    for camera in "ab":
        video(camera, 2).write_bytes(b"not a video")
    with pytest.warns(UserWarning, match="Left out 1 episode"), pytest.raises(UserError, match="--episodes 0,3"):
        plan()


def test_cameras_of_several_shapes_get_the_median_one():
    widths = (24, 96, 64)
    robot("abc", lambda episode, frame, camera: np.tile(hand_frame(episode, frame), (1, 2, 1))[:, : widths[camera]])
    assert "Size: 48×64 for each camera, from their 48×24, 48×96, 48×64" in plan(preset="demo").describe()


def follow(found, preset="tiny"):
    """Record the plan as the demo does, and return whether the VAE stays."""
    inputs = {"preset": preset, "rooms": False, "dataset_root": str(ROOT.resolve())}
    DemoFolder(Path("out")).follow_inputs(inputs | found.inputs())
    return Path("out/vae").exists()


def begin_as_the_release_did(views):
    Path("out").mkdir()
    follow(plan(views))
    record = json.loads(Path("out/demo.json").read_text())
    for key in ("layout", "rooms", "kind", "frames", "controls"):
        del record[key]
    Path("out/demo.json").write_text(json.dumps(record))
    Path("out/vae/checkpoints").mkdir(parents=True)
    Path("out/vae/checkpoints/last.ckpt").touch()


@pytest.mark.parametrize(
    ("cameras", "named", "taken"),
    [(("a", "b"), None, ["a"]), (("a", "b"), "b,a", ["b", "a"]), (("a", *DEFAULT_VIEWS), None, list(DEFAULT_VIEWS))],
)
def test_a_released_folder_keeps_its_cameras_until_its_vae_is_out_of_date(cameras, named, taken):
    robot(cameras)
    begin_as_the_release_did(taken)
    for _ in range(2):
        found = plan(named)
        assert found.views == taken
        assert dataset_recipe("tiny", ROOT, found, None).cache.get("layout", "composite") == "composite"
        assert "as an earlier version began it" in found.describe()
        assert follow(found)
    found = plan(named, preset="demo")
    assert found.layout == "separate"
    assert len(found.views) == len(cameras)
    assert not follow(found, preset="demo")


def test_a_new_folder_of_one_camera_is_not_taken_for_a_released_one():
    robot(("a", "b"))
    Path("out").mkdir()
    follow(plan("a"))
    Path("out/vae/checkpoints").mkdir(parents=True)
    Path("out/vae/checkpoints/last.ckpt").touch()
    assert plan().views == ["a", "b"]
