"""Camera geometry, with OpenCV's axes: x right, y down, z forward."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.errors import UserError
from ...core.precision import at_least_float32, no_autocast

MOVES = ("", "forward", "back", "right", "left", "forward right", "forward left", "back right", "back left")
TURNS = ("", "right", "left", "up", "down", "right up", "right down", "left up", "left down")
ACTION_LABELS = len(MOVES) * len(TURNS)
"""WorldPlay's discrete commands: a label is 9·move + turn."""

DEFAULT_INTRINSIC = np.array([[969.697 / 1920, 0, 0.5], [0, 969.697 / 1080, 0.5], [0, 0, 1]])
"""WorldPlay's camera intrinsics, divided by the image width and height."""
MAX_POSE_STEPS = 1_000_000
_SIGNS = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (1, -1), (-1, 1), (-1, -1))
"""Each code's signs along two axes: (forward, right) for a move, and (right, up) for a turn."""
_MOVE_WORDS = {"w": 1, "s": 2, "d": 3, "a": 4, "wd": 5, "wa": 6, "sd": 7, "sa": 8}
_TURN_WORDS = {"right": 1, "left": 2, "up": 3, "down": 4}


class Steps(NamedTuple):
    """How far one command moves and turns the camera in a latent frame. The defaults are WorldPlay's."""

    move: float = 0.08
    turn_degrees: float = 3.0


def label_name(label: int) -> str:
    move = MOVES[label // 9]
    turn = TURNS[label % 9]
    parts = []
    if move:
        parts.append(f"move {move}")
    if turn:
        parts.append(f"turn {turn}")
    return ", ".join(parts) or "stand still"


def _code(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the code of the move or the turn that has these signs."""
    codes = np.zeros(np.shape(first), np.int64)
    for code, (own_first, own_second) in enumerate(_SIGNS):
        codes[(first == own_first) & (second == own_second)] = code
    return codes


def _motions(w2c: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each step's translation [T-1,3], and yaw and pitch in degrees, relative to the previous camera."""
    step = w2c[:-1].astype(np.float64) @ np.linalg.inv(w2c[1:].astype(np.float64))
    yaw = -np.arcsin(step[:, 2, 0].clip(-1, 1))
    pitch = np.arctan2(step[:, 2, 1], step[:, 2, 2])
    return step[:, :3, 3], np.degrees(yaw), np.degrees(pitch)


def labels_from_poses(w2c: np.ndarray, least_move: float = 0.01) -> np.ndarray:
    """The label that led to each of the poses [T,4,4]. The first gets 0."""
    shift, yaw, pitch = _motions(w2c)
    length = np.linalg.norm(shift, axis=1, keepdims=True)
    right, _, forward = np.where(length > least_move, shift / np.maximum(length, least_move), 0).T

    def sign(values: np.ndarray, least: float) -> np.ndarray:
        return np.sign(values) * (np.abs(values) > least)

    labels = 9 * _code(sign(forward, 0.5), sign(right, 0.5)) + _code(sign(yaw, 0.05), sign(pitch, 0.05))
    return np.concatenate([[0], labels]).astype(np.int64)


def typical_steps(paths: Sequence[np.ndarray], otherwise: Steps | None = None) -> Steps:
    """The median move and turn of these paths, counting only the steps that do move or turn."""
    otherwise = otherwise or Steps()
    moves = []
    turns = []
    for path in paths:
        shift, yaw, pitch = _motions(path)
        moves.append(np.linalg.norm(shift, axis=1))
        turns.append(np.maximum(np.abs(yaw), np.abs(pitch)))
    move = _median_above(np.concatenate(moves), 0.01, otherwise.move)
    turn = _median_above(np.concatenate(turns), 0.05, otherwise.turn_degrees)
    return Steps(move, turn)


def _median_above(values: np.ndarray, least: float, default: float) -> float:
    values = values[values > least]
    if len(values) == 0:
        return default
    return float(np.median(values))


def poses_from_labels(labels: np.ndarray, steps: Steps) -> np.ndarray:
    """Integrate labels into world-to-camera matrices [T,4,4]. The first is the identity, and its label is ignored."""
    c2w = [np.eye(4)]
    table = _label_motions(steps)
    for label in labels[1:]:
        c2w.append(c2w[-1] @ table[label])
    return np.linalg.inv(np.stack(c2w))


@lru_cache(maxsize=16)
def _label_motions(steps: Steps) -> np.ndarray:
    """Return each label's motion [81,4,4], relative to the camera's previous pose."""
    table = np.tile(np.eye(4), (ACTION_LABELS, 1, 1))
    for label, step in enumerate(table):
        forward, right = _SIGNS[label // 9]
        yaw, pitch = np.radians(steps.turn_degrees) * np.array(_SIGNS[label % 9])
        about_y = [[math.cos(yaw), 0, math.sin(yaw)], [0, 1, 0], [-math.sin(yaw), 0, math.cos(yaw)]]
        about_x = [[1, 0, 0], [0, math.cos(pitch), -math.sin(pitch)], [0, math.sin(pitch), math.cos(pitch)]]
        step[:3, :3] = np.array(about_y) @ about_x
        step[:3, 3] = steps.move * np.array([right, 0, forward]) / max(1, math.hypot(right, forward))
    return table


@lru_cache(maxsize=256)
def _step_label(words: str) -> int:
    move = np.zeros(2, int)
    turn = np.zeros(2, int)
    for word in map(str.strip, words.split("+")):
        if word in _MOVE_WORDS:
            signs = move
            new = _SIGNS[_MOVE_WORDS[word]]
        elif word in _TURN_WORDS:
            signs = turn
            new = _SIGNS[_TURN_WORDS[word]]
        else:
            choices = ", ".join([*_MOVE_WORDS, *_TURN_WORDS])
            raise UserError(
                f"{word[:40]!r} is not a word of a pose string. Choose from {choices}, or join them with +."
            )
        if (signs * new).any():
            raise UserError(f"{words[:40]!r} gives one direction twice, or both ways. Leave out {word!r}.")
        signs += new
    return 9 * _SIGNS.index(tuple(move)) + _SIGNS.index(tuple(turn))


def command_label(command: str) -> int:
    """Parse one command such as `w+left` into its label. "" and `stay` mean no motion, and a number is a label."""
    words = str(command).strip().lower()
    if words.isdecimal():
        digits = words.lstrip("0") or "0"
        return int(digits[:9])  # Any longer number is out of range too, and Python refuses to parse a huge one.
    if words in ("", "stay"):
        return 0
    return _step_label(words)


def parse_pose_string(text: str) -> np.ndarray:
    """The labels of a path such as `w-8, right-7, w+left-4`: a 0 for the first frame, then one for each step."""
    labels = [0]
    counts = [1]
    parts = [part.strip() for part in re.split(r"[,\n]", text.lower()) if part.strip()]
    if not parts:
        parts = [text]
    for part in parts:
        match = re.fullmatch(r"([^-]+)-\s*([0-9]{1,9})", part)
        if not match or not int(match[2]):
            raise UserError(
                f"{part[:40]!r} is not a step of a pose string. Give a word and a count above 0, as in w-8,right-7."
            )
        labels.append(_step_label(match[1]))
        counts.append(int(match[2]))
    if sum(counts) - 1 > MAX_POSE_STEPS:
        raise UserError(f"The pose string has {sum(counts) - 1:,} steps, and the limit is {MAX_POSE_STEPS:,}.")
    return np.repeat(labels, counts)


def rigid_inverse(matrices: Tensor) -> Tensor:
    """Invert rigid transforms [...,4,4]. `torch.linalg.inv` would synchronise with the host."""
    rotation = matrices[..., :3, :3].mT
    top = torch.cat([rotation, -rotation @ matrices[..., :3, 3:]], dim=-1)
    return torch.cat([top, matrices[..., 3:, :]], dim=-2)


def view_overlap(w2c: Tensor, intrinsic: Tensor, other_w2c: Tensor, other_intrinsic: Tensor, radius: float) -> Tensor:
    """Return the fraction [B,A,C] of each camera's [B,A] view volume that each other camera [B,C] also sees.

    A view reaches as far as `radius`. It is measured on a fixed grid of 512 points, so retrieval is deterministic.
    """
    with no_autocast(w2c.device):
        w2c, intrinsic, other_w2c, other_intrinsic = map(at_least_float32, (w2c, intrinsic, other_w2c, other_intrinsic))
        ticks = (torch.arange(8, device=w2c.device, dtype=w2c.dtype) + 0.5) / 8
        grid = torch.cartesian_prod(ticks, ticks, ticks).T
        focal = intrinsic.diagonal(dim1=-2, dim2=-1)[..., :2, None]
        centre = intrinsic[..., :2, 2:]
        rays = torch.nn.functional.pad((grid[:2] - centre) / focal, (0, 0, 0, 1), value=1.0)
        lengths = rays.norm(dim=-2, keepdim=True)
        # Pixels near the edge span a smaller solid angle.
        points = rays / lengths * radius * grid[2] ** (1 / 3)
        weights = lengths**-3
        relative = other_w2c[:, None] @ rigid_inverse(w2c)[:, :, None]
        seen = relative[..., :3, :3] @ points[:, :, None] + relative[..., :3, 3:]
        pixels = other_intrinsic[:, None] @ seen
        depth = pixels[..., 2:, :]
        inside = ((pixels[..., :2, :] > 0) & (pixels[..., :2, :] < depth)).all(-2) & (seen.norm(dim=-2) < radius)
        return (inside * weights).sum(-1) / weights.sum(-1)
