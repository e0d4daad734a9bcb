"""What a fixed camera sees: a background, a robot, and rigid objects. It is fitted to recordings, without labels."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ..core.errors import UserError
from .discovery import discover, is_foreground
from .robot import fit_projection, project
from .sprites import Matcher, Sprite
from .tracking import as_pictures, track

FEWEST_EPISODES = 8
PICTURES_FOR_DISCOVERY = 48
PAIRS_FOR_ROBOT = 1500
MOST_FOREGROUND = 0.25
"""If more of a typical first picture differs from the others, the camera or the whole scene moves."""


class Recording(NamedTuple):
    """An episode's pictures, uint8 [T,H,W,3], and the robot's state [T,S] in each."""

    video: Tensor
    state: Tensor


class Scene(nn.Module):
    """The background, the objects' sprites and the robot's place. It has buffers, and no parameters.

    Args:
        size: The pictures' height and width.
        state_dim: The numbers in the robot's state.
        sides: The side of each object's square sprite, in pixels.
        turns: Whether each object has an angle.
    """

    background: Tensor
    projection: Tensor
    perspective: Tensor

    def __init__(self, size: Sequence[int], state_dim: int, sides: Sequence[int], turns: Sequence[bool]) -> None:
        super().__init__()
        self.arguments = {"size": list(size), "state_dim": state_dim, "sides": list(sides), "turns": list(turns)}
        self.size = size[0], size[1]
        self.state_dim = state_dim
        self.turns = list(turns)
        self.register_buffer("background", torch.zeros(3, *size))
        self.register_buffer("projection", torch.zeros(state_dim + 1, 2))
        self.register_buffer("perspective", torch.zeros(len(sides), 3))
        for number, side in enumerate(sides):
            self.register_buffer(f"texture_{number}", torch.zeros(4, side, side))

    @classmethod
    def of(cls, background: Tensor, projection: Tensor, sprites: Sequence[Sprite]) -> Self:
        sides = [sprite.texture.shape[1] for sprite in sprites]
        scene = cls(background.shape[1:], len(projection) - 1, sides, [sprite.turns for sprite in sprites])
        scene.background.copy_(background)
        scene.projection.copy_(projection)
        for number, sprite in enumerate(sprites):
            scene.get_buffer(f"texture_{number}").copy_(sprite.texture)
            scene.perspective[number] = sprite.perspective
        return scene

    @classmethod
    def fit(cls, recordings: Sequence[Recording]) -> Self:
        """Find the scene of these training episodes. Raise `UserError` if they show none, and say why."""
        if len(recordings) < FEWEST_EPISODES:
            raise UserError(f"Finding objects takes {FEWEST_EPISODES} training episodes, not {len(recordings)}.")
        firsts = as_pictures(torch.stack([recording.video[0] for recording in recordings]))
        background = firsts.median(dim=0).values
        changing = is_foreground(firsts, background).float().mean(dim=(1, 2)).median()
        if changing > MOST_FOREGROUND:
            raise UserError(
                f"The camera is not fixed, or the scene changes: {changing:.0%} of an episode's first picture differs "
                "from the others'."
            )
        first_states = torch.stack([recording.state[0] for recording in recordings])
        step = math.ceil(len(recordings) / PICTURES_FOR_DISCOVERY)
        sprites, robot = discover(firsts[::step], background, first_states[::step])
        if not sprites:
            raise UserError(
                "No object was found. One must be in view at the start of nearly every episode, look alike each time, "
                "and start in different places."
            )
        return cls.of(background, fit_projection(*_pairs(recordings), robot), sprites)

    @property
    def sprites(self) -> list[Sprite]:
        """The sprites, on the CPU."""
        sprites = []
        for number, turns in enumerate(self.turns):
            texture = self.get_buffer(f"texture_{number}").cpu()
            sprites.append(Sprite(texture, turns, self.perspective[number].cpu()))
        return sprites

    def equals(self, other: "Scene") -> bool:
        if self.arguments != other.arguments:
            return False
        return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(self.buffers(), other.buffers(), strict=True))

    def robot(self, states: Tensor) -> Tensor:
        """Return the robot's x and y [...,2] in states [...,S]."""
        return project(states, self.projection.to(states.device))

    def locate(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return the objects' poses [B,K,3] in uint8 frames [B,H,W,3], and the evidence [B,K] that they are there."""
        poses = []
        evidence = []
        for sprite in self.sprites:
            matcher = Matcher(sprite, as_pictures(frames), self.background.cpu())
            poses.append(matcher.search())
            evidence.append(matcher.evidence(poses[-1][:, None])[:, 0])
        return torch.stack(poses, dim=1), torch.stack(evidence, dim=1)

    def track(self, recordings: Sequence[Recording]) -> list[Tensor]:
        """Return the objects' poses [T,K,3] in each recording: x and y in pixels, and an angle in radians."""
        videos = [recording.video for recording in recordings]
        robot = [self.robot(recording.state) for recording in recordings]
        by_object = [track(sprite, self.background.cpu(), videos, robot) for sprite in self.sprites]
        return [torch.stack(poses, dim=1) for poses in zip(*by_object, strict=True)]


def _pairs(recordings: Sequence[Recording]) -> tuple[Tensor, Tensor, Tensor]:
    """Return evenly spaced pictures, the next one after each, and the states halfway between."""
    step = math.ceil(sum(len(recording.video) for recording in recordings) / PAIRS_FOR_ROBOT)
    before = []
    after = []
    states = []
    for number, (video, state) in enumerate(recordings):
        rows = torch.arange(len(video) - 1)[number % step :: step]
        before.append(video[rows])
        after.append(video[rows + 1])
        states.append((state[rows] + state[rows + 1]) / 2)
    return torch.cat(before), torch.cat(after), torch.cat(states)
