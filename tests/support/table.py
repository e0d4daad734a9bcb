"""The built-in table as a LeRobot data set, as an export, and as samples for a user's own loader."""

from functools import cache

import numpy as np
import torch
from recordings import write_episodes

from litloom.datamodules.objects import table
from litloom.lit_models import Recording, Scene
from support.running import litloom

CAMERA = table.VIEW
STATE = "observation.state"
TASK = "Push the <puck> & stop."
COLUMNS = {"video": CAMERA, "state": STATE, "action": "action", "reward": "next.reward", "success": "next.success"}


def table_set(root, episodes=40, change=lambda number, columns: columns):
    recorded = [{COLUMNS[key]: values for key, values in table.table_episode(n).items()} for n in range(episodes)]
    write_episodes(root, [change(number, columns) for number, columns in enumerate(recorded)], table.FPS, TASK)
    return root


def table_export(folder):
    """A tiny demo in `demo`, an object model that has learnt the table in `objects`, and both in `model`."""
    root = table_set(folder / "set")
    assert litloom("demo", "--preset", "tiny", "--dataset-root", root, "--out", folder / "demo") == 0
    sizes = "--model.width", 48, "--model.robot_width", 16, "--data.batch_size", 32, "--data.clip_rows", 4
    length = "--trainer.max_steps", 320, "--trainer.val_check_interval", 320, "--model.lr", 0.01
    where = "--data.path", root, "--trainer.default_root_dir", folder / "objects"
    assert litloom("fit", "--config", "objects/robot", *sizes, *length, *where) == 0
    objects = folder / "objects/checkpoints/best.ckpt"
    assert litloom("test", "--ckpt_path", objects) == 0
    parts = "--ckpt", folder / "demo/model", "--object-model", objects, "--footage"
    assert litloom("export", *parts, "--out", folder / "model") == 0
    return folder


def recording(episode):
    recorded = table.table_episode(episode)
    return Recording(torch.from_numpy(recorded["video"]), torch.from_numpy(recorded["state"]))


@cache
def table_scene():
    return Scene.fit([recording(episode) for episode in range(12)])


@cache
def _tracks():
    return table_scene().track([recording(episode) for episode in range(4)])


def table_sample():
    """Eight rows in which the puck is pushed."""
    episode = int(torch.randint(4, ()))
    video, state = recording(episode)
    recorded = table.table_episode(episode)
    rows = slice(10, 19)
    sample = {"state": state[rows], "poses": _tracks()[episode][rows], "pictures": video[10:11]}
    labels = {key: torch.from_numpy(recorded[key][10:18]) for key in ("action", "reward")}
    return {**sample, **labels, "picture_rows": torch.zeros(1, dtype=torch.long)}


def observation_of(scene):
    return {CAMERA: scene.picture(), STATE: scene.hand.astype(np.float32)}


def centre_of(picture, colour):
    """Where a disc of this colour is, as a policy would see it."""
    rows, columns = (np.abs(picture - colour).sum(axis=2) < 90).nonzero()
    return np.array([columns.mean(), rows.mean()])


class Pusher:
    """Pushes the puck to a place `error` pixels beside the goal, which it notes before the puck can hide it."""

    def __init__(self, error=0):
        self.error = np.array([0, float(error)])

    def reset(self):
        self.goal = None

    def __call__(self, observation):
        picture = observation[CAMERA]
        if self.goal is None:
            self.goal = centre_of(picture, table.GOAL)
        seen = table.Table(observation[STATE], centre_of(picture, table.PUCK), self.goal)
        return seen.push_towards(self.goal + self.error)
