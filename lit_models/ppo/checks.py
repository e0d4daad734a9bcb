"""Whether an agent suits an environment, and whether the observations suit the default networks."""

from typing import Any

import torch
from torch import Tensor

from ..core.errors import UserError, warn
from .environments import Spaces
from .layout import Layout

LARGE_OBSERVATION = 20


def require_same_spaces(trained: tuple[Spaces, Layout], found: tuple[Spaces, Layout]) -> None:
    """Refuse an environment that does not fit the agent. An agent for flat vectors also takes images of that size."""
    pairs: list[tuple[Any, Any]] = [(trained[0], found[0]), (list(trained[1].choices), list(found[1].choices))]
    for ours, theirs in pairs + [(trained[1].pictures, found[1].pictures)] * bool(trained[1].pictures):
        if ours != theirs:
            raise UserError(f"The agent was trained for {ours}, and this environment has {theirs}. Use its own.")


def warn_of_poor_scales(observations: Tensor, layout: Layout) -> None:
    for picture in layout.pictures:
        low, high = torch.stack(observations[:, picture.start : picture.stop].aminmax()).tolist()
        if 0 < high - low < (picture.high - picture.low) / 100:
            warn(
                f"A picture's values run from {low:.3g} to {high:.3g}, but it is scaled by its bounds, "
                f"{picture.low:g} to {picture.high:g}, so it looks blank. Correct the observation space's bounds."
            )
    places = torch.from_numpy(layout.non_image_indices(observations.shape[1])).to(observations.device)
    if len(places) and (size := observations[:, places].float().abs().mean(dim=0).max().item()) > LARGE_OBSERVATION:
        warn(
            f"Some observations average {size:.3g} in size, which saturates the network's tanh layer. Start a new "
            "run with --model.normalize_observations true."
        )
