"""Finding where in the picture a robot is, as a linear function of its state."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .sprites import pixel_grid

NOISE = 0.03
"""A pixel that changes by less than this between two frames has not moved."""
WINDOWS = torch.logspace(0.2, -1.3, 16).tolist()
"""The widths of the Gaussian window in successive rounds, as shares of the picture's longer side."""
NARROW_WINDOWS = 3
RIDGE = 0.1
CONSTANT = 1e-4


def project(states: Tensor, weights: Tensor) -> Tensor:
    """Return the robot's x and y [...,2] in states [...,S], under the weights [S+1,2] of a state and a 1."""
    return (states[..., None] * weights[:-1]).sum(dim=-2) + weights[-1]  # Autocast would round a matmul.


def regress(states: Tensor, places: Tensor, importance: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return a ridge regression's weights [S+1,2] of a state and a 1, and its leave-one-out residuals [N,2]."""
    mean = states.mean(dim=0)
    std = states.std(dim=0, correction=0)
    std = torch.where(std > CONSTANT * mean.abs().clamp_min(1), std, torch.inf)  # Such a number gets no weight.
    inputs = F.pad((states - mean) / std, (0, 1), value=1)
    weighted = inputs.T if importance is None else inputs.T * importance
    centre = places.mean(dim=0)
    solver = torch.linalg.solve(weighted @ inputs + RIDGE * torch.eye(len(weighted)), weighted)
    solution = solver @ (places - centre)
    leverage = (inputs * solver.T).sum(dim=1, keepdim=True)
    residuals = (places - centre - inputs @ solution) / (1 - leverage).clamp_min(1e-6)
    slopes = solution[:-1] / std[:, None]
    return torch.cat([slopes, solution[-1:] + centre - mean @ slopes]), residuals


def fit_projection(before: Tensor, after: Tensor, states: Tensor, guess: Tensor | None) -> Tensor:
    """Return the weights [S+1,2] that take a state and a 1 to the robot's x and y in pixels.

    `before` and `after` are uint8 pictures [N,H,W,3] a moment apart, and `states` [N,S] lie between them. Each round
    takes the centre of the motion within a window around the last estimate, and regresses it on the state. The window
    shrinks, as in mean shift, so the estimate ends on the part that follows the state best, and not on an object.
    A `guess` of the weights needs only the narrow windows.
    """
    pairs = zip(before.split(64), after.split(64), strict=True)
    motion = torch.cat([_motion(first, second) for first, second in pairs])
    places = 2 * pixel_grid(*motion.shape[1:]).flatten(0, 1) + 0.5
    motion = motion.flatten(1)
    inputs = F.pad(states, (0, 1), value=1)

    weights = F.pad(places.mean(dim=0)[None], (0, 0, states.shape[1], 0))
    windows = WINDOWS
    if guess is not None:
        weights = guess
        windows = WINDOWS[-NARROW_WINDOWS:]
    for window in windows:
        estimates = inputs @ weights
        distances = torch.cdist(estimates, places) / (window * max(before.shape[1:3]))
        nearby = motion * (-distances.square() / 2).exp()
        totals = nearby.sum(dim=1) + 1e-9
        centres = (nearby @ places + 1e-9 * estimates) / totals[:, None]
        weights, _ = regress(states, centres, totals / (totals + 0.3 * totals.mean()))
    return weights


def _motion(before: Tensor, after: Tensor) -> Tensor:
    """Return how much each block of 2×2 pixels has changed, [N,H/2,W/2]."""
    change = (before.float() - after).abs().mean(dim=3) / 255
    return F.avg_pool2d((change - NOISE).relu(), 2)
