"""Following the objects through recorded episodes, also while the robot hides them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .sprites import Matcher, Sprite

EPISODES_AT_ONCE = 128
IN_VIEW = 0.4
"""With less evidence than this near its last place, an object is also searched for in the whole picture."""
CARRYING_COST = 0.03
MOVING_COST = 0.02
COST_PER_RADIUS = 0.1
MOST_COST = 0.45
"""The evidence that it takes to believe that an object went with the robot, or moved otherwise, and how far."""


def as_pictures(frames: Tensor) -> Tensor:
    """Convert uint8 frames [B,H,W,3] to [B,3,H,W] in [0,1]."""
    return frames.permute(0, 3, 1, 2) / 255


def track(sprite: Sprite, background: Tensor, videos: Sequence[Tensor], robot: Sequence[Tensor]) -> list[Tensor]:
    """Return the sprite's poses [T,3] for each video [T,H,W,3] and the robot's places [T,2].

    The angles are continuous, and so not limited to one turn.
    """
    tracks = [torch.zeros(len(video), 3) for video in videos]
    for first in range(0, len(videos), EPISODES_AT_ONCE):
        group = range(first, min(first + EPISODES_AT_ONCE, len(videos)))
        for row in range(max(len(videos[episode]) for episode in group)):
            running = [episode for episode in group if row < len(videos[episode])]
            pictures = as_pictures(torch.stack([videos[episode][row] for episode in running]))
            matcher = Matcher(sprite, pictures, background)
            if row == 0:
                poses = matcher.search()
            else:
                last = torch.stack([tracks[episode][row - 1] for episode in running])
                moves = torch.stack([robot[episode][row] - robot[episode][row - 1] for episode in running])
                poses = _next_poses(matcher, last, moves)
            for episode, own in zip(running, poses, strict=True):
                tracks[episode][row] = own
    return tracks


def _next_poses(matcher: Matcher, last: Tensor, robot_moves: Tensor) -> Tensor:
    """Choose whether each object stayed, went with the robot, moved a little, or is somewhere else."""
    sprite = matcher.sprite
    carried = last.clone()
    carried[:, :2] += robot_moves
    expected = torch.stack([last, carried], dim=1)
    nearby = matcher.refine(matcher.best(torch.stack([last, carried, (last + carried) / 2], dim=1)))

    anywhere = nearby.clone()
    is_unsure = matcher.evidence(nearby[:, None])[:, 0] < IN_VIEW
    if is_unsure.any():
        anywhere[is_unsure] = Matcher(sprite, matcher.pictures[is_unsure], matcher.background).search()
        turn = anywhere[:, 2] - last[:, 2]
        anywhere[:, 2] = last[:, 2] + (turn + math.pi) % math.tau - math.pi

    moved = torch.stack([nearby, anywhere], dim=1)
    in_radii = torch.tensor([1 / sprite.radius, 1 / sprite.radius, 1])
    surprise = ((moved[:, :, None] - expected[:, None]) * in_radii).norm(dim=3).amin(dim=2)
    moving_costs = (MOVING_COST + COST_PER_RADIUS * surprise).clamp(max=MOST_COST)
    costs = torch.cat([torch.tensor([0, CARRYING_COST]).expand(len(last), -1), moving_costs], dim=1)
    poses = torch.cat([expected, moved], dim=1)
    return poses[torch.arange(len(poses)), (matcher.evidence(poses) - costs).argmax(dim=1)]
