"""A robot that a model can learn in seconds: a red square that goes where it is told, in front of a fixed camera."""

from functools import cache

import numpy as np

from support.data import CAMERA, lerobot

HEIGHT, WIDTH, SIDE = 48, 64, 12


@cache
def _path(episode):
    rng, time = np.random.default_rng(episode), np.arange(400)[:, None]
    return np.sin(rng.uniform(0.04, 0.1, 2) * time + rng.uniform(0, 7, 2)).astype(np.float32)


def hand_actions(episode, length):
    """Row t is where the hand is in frame t + 1, from -1 to 1, and a gripper that never moves."""
    return np.hstack([_path(episode)[1 : length + 1], np.ones((length, 1), np.float32)])


def hand_frame(episode, frame, camera=0):
    rows, columns = np.mgrid[:HEIGHT, :WIDTH]
    pixels = np.stack([40 + 0 * rows, 60 + 3 * rows + 20 * camera, 200 - 2 * columns], axis=-1).astype(np.uint8)
    top, left = ((_path(episode)[frame] + 1) / 2 * (HEIGHT - SIDE, WIDTH - SIDE)).round().astype(int)
    pixels[top : top + SIDE, left : left + SIDE] = 250, 30, 30
    return pixels


def hand_robot(root, lengths=(25,) * 6, cameras=(CAMERA,), version="v2.1"):
    return lerobot(root, version, lengths, cameras, picture=hand_frame, acts=hand_actions)
