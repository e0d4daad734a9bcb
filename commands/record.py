"""Play a gymnasium environment, and record its frames and actions as a data set for `litloom demo`."""

import json
import shlex
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import Image

from ..callbacks.progress import ProgressMeter
from ..datamodules.sources.lerobot_writer import LeRobotWriter, Row
from ..lit_models import PPO
from ..lit_models.core.errors import UserError, require_at_least
from ..lit_models.ppo import for_environment
from .flags import DEFAULT_FPS
from .game import Game

Policy = Callable[[Any], Any]


def _json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError("--env-kwargs: give a JSON object, such as '{\"frame_skip\": 2}'.") from error


def _trained_policy(path: str, game: Game) -> Policy:
    agent, seen = PPO.from_pretrained(path), game.env.observation_space
    own = spaces.flatdim(seen), game.width, isinstance(game.space, spaces.Box)
    if (
        agent.spaces is None
        or agent.spaces[:3] != own
        or agent.layout.choices
        or isinstance(game.space, spaces.MultiBinary)
    ):
        raise UserError(f"{path} was trained on other observations or actions than those of {game.name}.")
    return lambda observation: for_environment(game.space, agent.act(np.array([spaces.flatten(seen, observation)])))[0]


def _shrunk(picture: np.ndarray, side: int) -> np.ndarray:
    """Shrink a frame so that its longer side is at most about `side`. Both sides become even, as H.264 requires."""
    scale = min(1, side / max(picture.shape[:2]))
    height, width = (max(2, 2 * round(scale * n / 2)) for n in picture.shape[:2])
    return np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.BILINEAR))


def _episode(game: Game, policy: Policy | None, flags: Namespace, fps: float, number: int) -> Iterator[Row]:
    """Yield one episode's rows. No action follows the last frame, so its row repeats the previous action."""
    rng, left = np.random.default_rng([flags.seed, number]), 0
    observation, _ = game.env.reset(seed=int(rng.integers(2**31)))
    for _frame in range(flags.frames - 1):
        if left <= 0:
            left = round(rng.uniform(0.25, 1.75) * flags.hold * fps)
            held = game.random_action(rng) if policy is None or rng.random() < flags.explore else None
        picture, action = game.picture(observation), policy(observation) if policy and held is None else held
        row, left = game.row(action), left - 1
        observation, reward, terminated, truncated, _ = game.env.step(action)
        yield _shrunk(picture, flags.size), row, float(reward)
        if terminated or truncated:
            # Some environments, ViZDoom among them, show a blank picture once they have ended.
            if not game.picture(observation).any():
                return
            break
    yield _shrunk(game.picture(observation), flags.size), row, 0.0


def run(flags: Namespace) -> None:
    flags.env_kwargs = _json_object(flags.env_kwargs)
    flags.out = flags.out.expanduser()
    require_at_least(1, **{"--episodes": flags.episodes})
    require_at_least(2, **{"--frames": flags.frames, "--size": flags.size})
    require_at_least(0, **{"--seed": flags.seed})
    if not 0 <= flags.hold <= 3600 or not (flags.fps is None or 0 < flags.fps <= 1000):
        raise UserError("--hold must be a number from 0 to 3,600, and --fps one above 0 and up to 1,000.")
    if flags.explore is not None and not (flags.ckpt and 0 <= flags.explore <= 1):
        raise UserError("--explore is a share from 0 to 1, and goes with --ckpt.")
    flags.explore = 0.2 if flags.explore is None else flags.explore
    if flags.out.exists() and (flags.out.is_file() or any(path.is_file() for path in flags.out.rglob("*"))):
        raise UserError(f"--out {flags.out} is not empty. Give a new folder.")
    game = Game(flags.env, flags.env_kwargs)
    with closing(game.env):
        if flags.action_names is not None:
            game.names = [name.strip() for name in flags.action_names.split(",")]
        if flags.action_names is not None and not len(game.names) == len(set(game.names) - {""}) == game.width:
            raise UserError(
                f"--action-names must hold {game.width} names, a different one for each action of {flags.env}."
            )
        policy = _trained_policy(flags.ckpt, game) if flags.ckpt else None
        fps = flags.fps or game.fps or DEFAULT_FPS
        writer = LeRobotWriter(flags.out, fps, game.names, flags.env)
        with ProgressMeter("record", "episodes", flags.episodes) as meter:
            for number in meter.over(range(flags.episodes)):
                writer.add(_episode(game, policy, flags, fps, number))
    print(f"Wrote {writer.episodes} episodes, {writer.frames:,} frames at {fps:g} a second, to {flags.out}")
    hint = "" if game.has_names or flags.action_names else " (--action-names names them)"
    print(f"Actions: {', '.join(game.names)}{hint}")
    print(f"Train on them with: litloom demo --dataset-root {shlex.quote(str(flags.out))} --out runs/game")
