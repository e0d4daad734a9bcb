"""Playing one episode of a game, with random actions or a trained policy's."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from PIL import Image

from ...datamodules.sources.lerobot.writer import Row
from ...lit_models import PPO
from ...lit_models.core.errors import UserError
from ...lit_models.ppo import Layout, Spaces, for_environment
from ...lit_models.ppo.wrappers import require_numbers
from .game import Game

Policy = Callable[[Any], Any]
SUCCESS_KEYS = ("is_success", "success")
"""Where environments report success in a step's info."""


def trained_policy(path: str | Path, game: Game, device: torch.device) -> Policy:
    agent = PPO.from_pretrained(path).to(device)
    observation_space = game.env.observation_space
    require_numbers(observation_space, game.name)
    is_continuous = isinstance(game.space, spaces.Box)
    sizes = Spaces(spaces.flatdim(observation_space), game.width, is_continuous)
    has_same_sizes = agent.spaces == sizes and not isinstance(game.space, spaces.MultiBinary)
    if not has_same_sizes or agent.layout not in (Layout(), Layout.of(observation_space, game.space)):
        raise UserError(f"{path} was trained on other observations or actions than those of {game.name}.")

    def policy(observation: Any) -> Any:
        flat = np.asarray(spaces.flatten(observation_space, observation))
        actions = for_environment(game.space, agent.act(flat[None]))
        return actions[0]

    return policy


@dataclass(frozen=True)
class EpisodePlayer:
    """Plays episodes in stretches. Each stretch either holds one random action or follows the policy.

    Attributes:
        game: The environment.
        policy: A trained policy, or None for random actions throughout.
        explore: The probability that a stretch is random although there is a policy.
        hold_seconds: The mean length of a stretch.
        fps: Steps per second.
        max_frames: The maximum number of frames in an episode.
        max_side: The maximum length of a frame's longer side.
        seed: With an episode's number, this determines the episode.
    """

    game: Game
    policy: Policy | None
    explore: float
    hold_seconds: float
    fps: float
    max_frames: int
    max_side: int
    seed: int

    def play(self, number: int) -> Iterator[Row]:
        """Yield an episode's rows. No action follows the last frame, so its row repeats the one before, unrewarded."""
        game = self.game
        rng = np.random.default_rng([self.seed, number])
        observation, _ = game.env.reset(seed=int(rng.integers(2**31)))
        steps_to_hold = 0
        for step in range(1, self.max_frames):
            if steps_to_hold <= 0:
                steps_to_hold = round(rng.uniform(0.25, 1.75) * self.hold_seconds * self.fps)
                held_action = None
                if self.policy is None or rng.random() < self.explore:
                    held_action = game.random_action(rng)
            steps_to_hold -= 1

            picture = _shrunk(game.picture(observation), self.max_side)
            action = held_action
            if action is None and self.policy is not None:
                action = self.policy(observation)
            action_vector = game.row(action)
            # An environment may change the array that it is given, and a held action is given again.
            observation, reward, terminated, truncated, info = game.env.step(copy(action))
            has_ended = terminated or truncated
            is_cut = step == self.max_frames - 1 and not terminated
            row = Row(picture, action_vector, reward, terminated, truncated or is_cut, _is_success(info))
            yield row
            if has_ended:
                break

        last_picture = game.picture(observation)
        # Some environments, ViZDoom among them, show a blank picture once they have ended.
        if last_picture.any() or not has_ended:
            yield row._replace(picture=_shrunk(last_picture, self.max_side), reward=0.0)


def _shrunk(picture: np.ndarray, max_side: int) -> np.ndarray:
    """Shrink a frame so that its longer side is at most about `max_side`. Both sides become even, as H.264 requires."""
    height, width = picture.shape[:2]
    scale = min(1, max_side / max(height, width))
    size = (_nearest_even(scale * width), _nearest_even(scale * height))
    return np.asarray(Image.fromarray(picture).resize(size, Image.Resampling.BILINEAR))


def _nearest_even(length: float) -> int:
    return max(2, 2 * round(length / 2))


def _is_success(info: dict[str, Any]) -> bool:
    return any(np.all(info[key]) for key in SUCCESS_KEYS if key in info)
