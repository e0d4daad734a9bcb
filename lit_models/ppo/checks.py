"""Whether an agent suits an environment, and whether the observations suit the default networks."""

from typing import Any

import torch
from torch import Tensor

from ..core.errors import UserError, warn
from .environments import Spaces
from .layout import Layout

LARGE_OBSERVATION = 20
PROBED_STEPS = 256
"""The most random steps that each environment takes, to find out whether its observations need normalising."""


def require_same_spaces(trained: tuple[Spaces, Layout], found: tuple[Spaces, Layout]) -> None:
    """Refuse an environment that does not fit the agent. An agent for flat vectors also takes images of that size."""
    pairs: list[tuple[Any, Any]] = [(trained[0], found[0]), (list(trained[1].choices), list(found[1].choices))]
    if trained[1].pictures:
        pairs.append((trained[1].pictures, found[1].pictures))
    for ours, theirs in pairs:
        if ours != theirs:
            raise UserError(f"The agent was trained for {ours}, and this environment has {theirs}. Use its own.")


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
        is_blank = 0 < high - low < width / 100
        if is_blank or max(high - picture.high, picture.low - low) > width:
            effect = "looks blank" if is_blank else "is far too bright or dark"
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
