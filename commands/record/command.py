"""Play a gymnasium environment, and record its frames and actions as a data set for `litloom demo`."""

import json
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing
from copy import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from PIL import Image

from ...callbacks.progress import ProgressMeter
from ...datamodules.sources.lerobot.writer import LeRobotWriter, Row, claiming
from ...lit_models import PPO
from ...lit_models.core.errors import UserError, require_at_least
from ...lit_models.core.quoting import quote
from ...lit_models.ppo import Layout, Spaces, for_environment
from ...lit_models.ppo.wrappers import require_numbers
from ..flag_values import device_flag
from ..flags import DEFAULT_FPS
from ..own_modules import find_in_working_folder
from .game import Game
from .views import RENDER

Policy = Callable[[Any], Any]
SUCCESS_KEYS = ("is_success", "success")
"""Where environments report success in a step's info."""


def _json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError("--env-kwargs: give a JSON object, such as '{\"frame_skip\": 2}'.") from error


def _trained_policy(path: str, game: Game, device: torch.device) -> Policy:
    agent = PPO.from_pretrained(path).to(device)
    seen = game.env.observation_space
    require_numbers(seen, game.name)
    own = Spaces(spaces.flatdim(seen), game.width, isinstance(game.space, spaces.Box))
    fits = agent.spaces == own and not isinstance(game.space, spaces.MultiBinary)
    if not fits or agent.layout not in (Layout(), Layout.of(seen, game.space)):
        raise UserError(f"{path} was trained on other observations or actions than those of {game.name}.")

    def policy(observation: Any) -> Any:
        flat = np.asarray(spaces.flatten(seen, observation))
        return for_environment(game.space, agent.act(flat[None]))[0]

    return policy


def _shrunk(picture: np.ndarray, side: int) -> np.ndarray:
    """Shrink a frame so that its longer side is at most about `side`. Both sides become even, as H.264 requires."""
    scale = min(1, side / max(picture.shape[:2]))
    height, width = (max(2, 2 * round(scale * n / 2)) for n in picture.shape[:2])
    return np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.BILINEAR))


def _is_success(info: dict[str, Any]) -> bool:
    return any(np.all(info[key]) for key in SUCCESS_KEYS if key in info)


def _episode(game: Game, policy: Policy | None, flags: Namespace, fps: float, number: int) -> Iterator[Row]:
    """Yield one episode's rows. No action follows the last frame, so its row repeats the one before, without reward."""
    rng = np.random.default_rng([flags.seed, number])
    observation, _ = game.env.reset(seed=int(rng.integers(2**31)))
    steps_to_hold = 0
    for step in range(1, flags.frames):
        if steps_to_hold <= 0:
            steps_to_hold = round(rng.uniform(0.25, 1.75) * flags.hold * fps)
            held = game.random_action(rng) if policy is None or rng.random() < flags.explore else None
        steps_to_hold -= 1
        picture = _shrunk(game.picture(observation), flags.size)
        action = policy(observation) if policy and held is None else held
        taken = game.row(action)
        # An environment may change the array that it is given, and a held action is given again.
        observation, reward, terminated, truncated, info = game.env.step(copy(action))
        is_cut = step == flags.frames - 1 and not terminated
        row = Row(picture, taken, reward, terminated, truncated or is_cut, _is_success(info))
        yield row
        if terminated or truncated:
            break
    last = game.picture(observation)
    # Some environments, ViZDoom among them, show a blank picture once they have ended.
    if last.any() or not (terminated or truncated):
        yield row._replace(picture=_shrunk(last, flags.size), reward=0.0)


def run(flags: Namespace) -> None:
    flags.env_kwargs = _json_object(flags.env_kwargs)
    require_at_least(1, **{"--episodes": flags.episodes})
    require_at_least(2, **{"--frames": flags.frames, "--size": flags.size})
    require_at_least(0, **{"--seed": flags.seed})
    if not 0 <= flags.hold <= 3600 or not (flags.fps is None or 0.01 <= flags.fps <= 1000):
        raise UserError("--hold must be a number from 0 to 3,600, and --fps one from 0.01 to 1,000.")
    if flags.explore is not None and not (flags.ckpt and 0 <= flags.explore <= 1):
        raise UserError("--explore is a share from 0 to 1, and goes with --ckpt.")
    if flags.explore is None:
        flags.explore = 0.2
    device = device_flag(flags.device)
    find_in_working_folder(flags.env)
    game = Game(flags.env, flags.env_kwargs, flags.view)
    with closing(game.env):
        if flags.action_names is not None:
            game.names = [name.strip() for name in flags.action_names.split(",")]
        if flags.action_names is not None and not len(game.names) == len(set(game.names) - {""}) == game.width:
            raise UserError(
                f"--action-names must hold {game.width} names, a different one for each action of {flags.env}."
            )
        policy = _trained_policy(flags.ckpt, game, device) if flags.ckpt else None
        fps = flags.fps or game.fps or DEFAULT_FPS
        writer = LeRobotWriter(flags.out, fps, game.names, flags.env)
        with claiming(flags.out), ProgressMeter("record", "episodes", flags.episodes) as meter:
            for number in meter.over(range(flags.episodes)):
                writer.add(_episode(game, policy, flags, fps, number))
    print(f"Wrote {writer.episodes} episodes, {writer.frames:,} frames at {fps:g} a second, to {flags.out}")
    print(f"Pictures: {game.view.name if game.view else RENDER} (--view chooses others)")
    hint = "" if game.has_names or flags.action_names else " (--action-names names them)"
    print(f"Actions: {', '.join(game.names)}{hint}")
    print(f"Train on them with: litloom demo --dataset-root {quote(flags.out)} --out runs/game")
