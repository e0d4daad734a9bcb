"""Whether an agent suits an environment, and whether the observations suit the default networks."""

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UserError, warn
from .environments import Environments, Spaces
from .layout import Layout

COUNT_OPTIONS = (
    "state_hidden",
    "n_epochs",
    "batch_size",
    "n_rollout_steps",
    "total_timesteps",
    "eval_episodes",
    "accumulate_grad_batches",
)
"""The options of `PPO` that must be at least 1."""
LARGE_OBSERVATION = 20
PROBED_STEPS = 256
"""The most random steps that each environment takes, to find out whether its observations need normalising."""


def require_same_spaces(trained_spaces: Spaces, trained_layout: Layout, spaces: Spaces, layout: Layout) -> None:
    """Refuse an environment that does not fit the agent. An agent for flat vectors also takes images of that size."""
    _require_equal(trained_spaces, spaces)
    _require_equal(list(trained_layout.choices), list(layout.choices))
    if trained_layout.pictures:
        _require_equal(trained_layout.pictures, layout.pictures)


def _require_equal(trained: object, found: object) -> None:
    if trained != found:
        raise UserError(f"The agent was trained for {trained}, and this environment has {found}. Use its own.")


def flat_observations(observations: np.ndarray | Tensor, spaces: Spaces, device: torch.device) -> Tensor:
    """Return a caller's observations [N,…] as floats [N,D], and refuse those of another size."""
    tensor = torch.as_tensor(observations, dtype=torch.float32, device=device)
    if tensor.ndim < 2 or tensor[0].numel() != spaces.observation_size:
        raise UserError(f"The observations are {list(tensor.shape)}; give [N,{spaces.observation_size}].")
    return tensor.flatten(1)


def has_large_observations(envs: Environments, seed: int, steps: int) -> bool:
    """Take random actions, and return whether the observations would saturate the default networks."""
    if not len(envs.layout.non_image_indices(envs.spaces.observation_size)):
        return False
    observations = torch.from_numpy(envs.random_observations(seed, min(steps, PROBED_STEPS)))
    return largest_mean_size(observations, envs.layout) > LARGE_OBSERVATION


def largest_mean_size(observations: Tensor, layout: Layout) -> float:
    """Return the largest mean absolute value of any number of observations [N,D] that is not part of an image."""
    places = torch.from_numpy(layout.non_image_indices(observations.shape[1])).to(observations.device)
    if not len(places):
        return 0.0
    return observations[:, places].float().abs().mean(dim=0).max().item()


def warn_of_poor_scales(observations: Tensor, layout: Layout) -> None:
    for picture in layout.pictures:
        low, high = torch.stack(observations[:, picture.start : picture.stop].aminmax()).tolist()
        width = picture.high - picture.low
        if 0 < high - low < width / 100:
            effect = "looks blank"
        elif max(high - picture.high, picture.low - low) > width:
            effect = "is far too bright or dark"
        else:
            continue
        warn(
            f"A picture's values run from {low:.3g} to {high:.3g}, but it is scaled by its bounds, "
            f"{picture.low:g} to {picture.high:g}, so it {effect}. Correct the observation space's bounds."
        )
    size = largest_mean_size(observations, layout)
    if size > LARGE_OBSERVATION:
        warn(
            f"Some observations average {size:.3g} in size, which saturates the network's tanh layer. Start a new "
            "run with --model.normalize_observations true."
        )
