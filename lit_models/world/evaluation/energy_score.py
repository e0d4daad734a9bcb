"""The energy score (Gneiting and Raftery, 2007), which is lowest for rollouts with the true distribution."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..batch import generated_frames
from ..data.features import mean_squares, pack

if TYPE_CHECKING:
    from ..module import WorldModel


def energy_score(model: "WorldModel", batch: Mapping[str, Any], seeds: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return each clip's mean score over its generated frames [B], and the number of those frames.

    The score is two rollouts' mean distance from the truth, less half their distance from each other. The first term
    alone would favour blur, as PSNR does. A distance is the root mean square difference of standardised frames.
    """
    features = model.normalizer.inputs.features

    def standardized(observation: Mapping[str, Any]) -> Tensor:
        return pack(model.normalizer.observation(observation), features)

    def distance(ours: Tensor, theirs: Tensor) -> Tensor:
        return mean_squares(ours - theirs, features).sqrt()

    truth = standardized(batch)
    first = standardized(model.generate(batch, seeds[0]))
    second = standardized(model.generate(batch, seeds[1]))
    scores = (distance(first, truth) + distance(second, truth) - distance(first, second)) / 2
    generated = generated_frames(batch)
    frames = generated.sum(dim=1)
    return torch.where(generated, scores, 0).sum(dim=1) / frames.clamp_min(1), frames
