"""Play a gymnasium environment, and record its frames and actions as a data set for `litloom demo`."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from ...callbacks.progress import ProgressMeter
from ...datamodules.sources.lerobot.writer import LeRobotWriter, claiming
from ...lit_models.core.errors import UserError, require_at_least
from ...lit_models.core.quoting import quote
from ..calling import command
from ..flag_values import device_flag
from ..own_modules import find_in_working_folder
from .episodes import EpisodePlayer, trained_policy
from .game import Game
from .views import RENDER

DEFAULT_FPS = 30
DEFAULT_EXPLORE = 0.2


@command
def record(
    *,
    env: str,
    out: str | Path,
    episodes: int = 100,
    frames: int = 500,
    hold: float = 0.6,
    ckpt: str | Path | None = None,
    explore: float | None = None,
    seed: int = 0,
    size: int = 160,
    fps: float | None = None,
    action_names: str | Sequence[str] | None = None,
    env_kwargs: str | Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    view: str | None = None,
) -> Path:
    """Play a gymnasium environment, and record its frames and actions as a data set for `litloom demo`.

    Args:
        env: A gymnasium id such as ALE/Pong-v5, or a factory's module:name.
        out: A new or empty folder for the data set.
        episodes: The number of episodes to record.
        frames: The maximum number of frames per episode.
        hold: The mean number of seconds to hold each random action.
        ckpt: A PPO checkpoint or export to choose the actions. Default: random actions.
        explore: With `ckpt`, the fraction of time spent on random actions. Default: 0.2.
        seed: The random seed.
        size: The maximum length of a frame's longer side.
        fps: Steps per second. Default: the environment's own rate, or 30.
        action_names: The actions' names, such as left,right; `litloom play` binds keys by name.
        env_kwargs: The environment's arguments, as JSON.
        device: The device to compute on, such as cpu, cuda:1 or mps. Default: cuda if available, or else cpu.
        view: What to record: a key of the observation, observation, or render. Default: the colour picture.

    Returns:
        The data set's folder.
    """
    out = Path(out)
    env_arguments = _env_arguments(env_kwargs)
    require_at_least(1, **{"--episodes": episodes})
    require_at_least(2, **{"--frames": frames, "--size": size})
    require_at_least(0, **{"--seed": seed})
    is_valid_fps = fps is None or 0.01 <= fps <= 1000
    if not 0 <= hold <= 3600 or not is_valid_fps:
        raise UserError("--hold must be a number from 0 to 3,600, and --fps one from 0.01 to 1,000.")
    if explore is None:
        explore = DEFAULT_EXPLORE
    elif not ckpt or not 0 <= explore <= 1:
        raise UserError("--explore is a share from 0 to 1, and goes with --ckpt.")
    device = device_flag(device)

    find_in_working_folder(env)
    game = Game(env, env_arguments, view)
    with closing(game.env):
        if action_names is not None:
            game.names = _checked_names(action_names, game)
        policy = None
        if ckpt:
            policy = trained_policy(ckpt, game, device)
        if fps is None:
            fps = game.fps or DEFAULT_FPS
        player = EpisodePlayer(
            game, policy, explore=explore, hold_seconds=hold, fps=fps, max_frames=frames, max_side=size, seed=seed
        )
        writer = LeRobotWriter(out, fps, game.names, env)
        with claiming(out), ProgressMeter("record", "episodes", episodes) as meter:
            for number in meter.over(range(episodes)):
                writer.add(player.play(number))

    print(f"Wrote {writer.episodes} episodes, {writer.frames:,} frames at {fps:g} a second, to {out}")
    view_name = RENDER if game.view is None else game.view.name
    print(f"Pictures: {view_name} (--view chooses others)")
    if game.has_names or action_names:
        print(f"Actions: {', '.join(game.names)}")
    else:
        print(f"Actions: {', '.join(game.names)} (--action-names names them)")
    print(f"Train on them with: litloom demo --dataset-root {quote(out)} --out runs/game")
    return out


def _env_arguments(env_kwargs: str | Mapping[str, Any] | None) -> dict[str, Any]:
    if env_kwargs is None:
        return {}
    if not isinstance(env_kwargs, str):
        return dict(env_kwargs)
    message = "--env-kwargs: give a JSON object, such as '{\"frame_skip\": 2}'."
    try:
        arguments = json.loads(env_kwargs)
    except (ValueError, RecursionError) as error:
        raise UserError(message) from error
    if not isinstance(arguments, dict):
        raise UserError(message)
    return arguments


def _checked_names(action_names: str | Sequence[str], game: Game) -> list[str]:
    if isinstance(action_names, str):
        action_names = action_names.split(",")
    names = [name.strip() for name in action_names]
    are_distinct = len(set(names)) == len(names)
    if len(names) != game.width or not are_distinct or "" in names:
        raise UserError(f"--action-names must hold {game.width} names, a different one for each action of {game.name}.")
    return names
