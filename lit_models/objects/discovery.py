"""Finding a scene's objects without labels, one after another (Williams and Titsias, 2004).

An object is what differs from the background in most episodes' first pictures, looks alike in them, and does not
simply go where the robot goes.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.errors import UserError
from .robot import regress
from .sprites import Matcher, Sprite, pixel_grid, rotated, sample

FOREGROUND = 0.12
"""A pixel whose colour is this far from the background's shows something."""
FEWEST_PIXELS = 6
MOST_OBJECTS = 6
MOST_TRIES = 9
CANDIDATES = 5
PICTURES_FOR_CANDIDATES = 12
MARGIN = 3
ALIGNMENTS = 2
FOUND = 0.4
"""An object with this much evidence has been found."""
FOUND_SHARE = 0.8
MOST_CONFUSED = 0.1
TURNING_GAIN = 1.15
"""An object gets an angle only if that explains this much more."""
LEAST_SPREAD = 1.0
OWN_SPREAD = 0.3
"""The robot's state leaves more than this share of the variation of an object's place unexplained."""


class Fit(NamedTuple):
    """A sprite, with its pose [N,3] and its evidence [N] in each picture."""

    sprite: Sprite
    poses: Tensor
    evidence: Tensor

    @property
    def explained(self) -> float:
        return float(self.evidence.clamp_min(0).mean()) * self.sprite.area


def is_foreground(pictures: Tensor, background: Tensor) -> Tensor:
    return (pictures - background).square().sum(dim=1) > FOREGROUND**2


def discover(pictures: Tensor, background: Tensor, states: Tensor) -> tuple[list[Sprite], Tensor | None]:
    """Return the objects of episodes' first pictures [N,3,H,W], the largest first, given the robot's states [N,S].

    If a part of the robot was found too, also return the weights [S+1,2] that take a state and a 1 to its place.
    """
    whole = pictures
    sprites: list[Sprite] = []
    robot = None
    for attempt in range(MOST_TRIES):
        fit = _next_fit(pictures, background, attempt)
        if fit is None or len(sprites) == MOST_OBJECTS:
            break
        pictures = _erased(pictures, background, fit)
        is_found = fit.evidence > FOUND
        positions = fit.poses[is_found, :2]
        if is_found.float().mean() < FOUND_SHARE or _spread(positions) < LEAST_SPREAD:
            continue
        weights, residuals = regress(states[is_found], positions)
        if _spread(residuals) >= OWN_SPREAD * _spread(positions):
            _require_unlike_others(fit, whole, background)
            sprites.append(fit.sprite)
        elif robot is None:
            robot = weights
    return sprites, robot


def _require_unlike_others(fit: Fit, whole: Tensor, background: Tensor) -> None:
    """Refuse an object that is found elsewhere once the earlier ones are back in the pictures, as in tracking."""
    again = _search(fit.sprite, whole, background)
    is_elsewhere = (again.poses - fit.poses)[:, :2].norm(dim=1) > fit.sprite.radius
    if is_elsewhere[fit.evidence > FOUND].float().mean() > MOST_CONFUSED:
        raise UserError("Two things in the scene look alike, so that one would be taken for the other.")


def _next_fit(pictures: Tensor, background: Tensor, attempt: int) -> Fit | None:
    """Cut candidates from a few pictures, and align the one that explains most. None if too little is left."""
    sources = (attempt * CANDIDATES + torch.arange(CANDIDATES)) % len(pictures)
    cut = [_cut_out(pictures[source], background) for source in sources]
    candidates = [sprite for sprite in cut if sprite is not None]
    if len(candidates) < CANDIDATES / 2:
        return None
    few = pictures[-PICTURES_FOR_CANDIDATES:]
    best = max(candidates, key=lambda sprite: _search(sprite, few, background).explained)
    turning = _aligned(best, pictures, background)
    upright = _aligned(replace(best, turns=False), pictures, background)
    if turning.explained > TURNING_GAIN * upright.explained:
        return turning
    return upright


def _cut_out(picture: Tensor, background: Tensor) -> Sprite | None:
    """Return the connected piece of foreground around its densest place, unless that is a speck."""
    foreground = is_foreground(picture[None], background).float()
    density = foreground * F.avg_pool2d(foreground, 7, stride=1, padding=3)
    piece = torch.zeros_like(foreground)
    piece.view(-1)[density.argmax()] = 1
    for _ in range(max(picture.shape)):
        piece = foreground * F.max_pool2d(piece, 3, stride=1, padding=1)
    pixels = pixel_grid(*picture.shape[1:])[piece[0] > 0]
    if len(pixels) < FEWEST_PIXELS:
        return None
    centre = pixels.mean(dim=0)
    reach = int((pixels - centre).norm(dim=1).max()) + MARGIN
    places = pixel_grid(2 * reach + 1, 2 * reach + 1) - reach + centre
    texture = sample(torch.cat([picture, piece])[None], places[None])[0]
    return Sprite(texture, turns=True, perspective=torch.zeros(3))


def _search(sprite: Sprite, pictures: Tensor, background: Tensor) -> Fit:
    matcher = Matcher(sprite, pictures, background)
    poses = matcher.search()
    return Fit(sprite, poses, matcher.evidence(poses[:, None])[:, 0])


def _aligned(sprite: Sprite, pictures: Tensor, background: Tensor) -> Fit:
    """Alternate between finding the sprite, and averaging the better half of what was found."""
    fit = _search(sprite, pictures, background)
    for _ in range(ALIGNMENTS):
        sprite = _averaged(fit, pictures, background)
        if sprite.area < FEWEST_PIXELS:
            break
        fit = _search(sprite, pictures, background)
    return fit


def _averaged(fit: Fit, pictures: Tensor, background: Tensor) -> Sprite:
    chosen = fit.evidence >= fit.evidence.quantile(0.25)
    sprite = fit.sprite
    side = sprite.texture.shape[1]
    layers = torch.cat([pictures, is_foreground(pictures, background)[:, None]], dim=1)[chosen]
    places = sprite.places(fit.poses[chosen, None], sprite.offsets.flatten(0, 1))
    patches = sample(layers, places).view(-1, 4, side, side)
    texture = patches.median(dim=0).values

    # The area of foreground near the sprite shows how its size depends on its place.
    near = F.max_pool2d(texture[None, 3], 5, stride=1, padding=2)
    areas = (patches[:, 3] * near).sum(dim=(1, 2)) / texture[3].sum().clamp_min(1)
    positions = fit.poses[chosen, :2]
    log_scales = areas.clamp_min(0.1).log() / 2 + sprite.scale(positions).log()
    return Sprite(texture, sprite.turns, _plane_through(positions, log_scales))


def _plane_through(positions: Tensor, values: Tensor) -> Tensor:
    """Return the weights of x, y and 1 of a ridge regression that is 0 at the mean position."""
    mean = positions.mean(dim=0)
    centred = positions - mean
    slopes = torch.linalg.solve(centred.T @ centred + 100 * torch.eye(2), centred.T @ (values - values.mean()))
    return torch.cat([slopes, -(slopes @ mean)[None]])


def _spread(positions: Tensor) -> float:
    return float((positions - positions.median(dim=0).values).norm(dim=1).quantile(0.75))


def _erased(pictures: Tensor, background: Tensor, fit: Fit) -> Tensor:
    """Put the background over the sprite and a rim around it, wherever it explains anything."""
    sprite = fit.sprite
    positions = fit.poses[:, None, None, :2]
    offsets = rotated(pixel_grid(*pictures.shape[2:]) - positions, -fit.poses[:, None, None, 2])
    texels = offsets / sprite.scale(positions)[..., None] + sprite.texture.shape[1] // 2
    opacity = sample(sprite.texture[None, 3:].expand(len(pictures), -1, -1, -1), texels)
    is_covered = F.max_pool2d(opacity, 3, stride=1, padding=1) > 0.1
    return torch.where(is_covered & (fit.evidence > FOUND / 2)[:, None, None, None], background, pictures)
