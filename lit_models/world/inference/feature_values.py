"""Checking the values of the features that a user starts a simulator with."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.errors import UserError, warn
from ..data.features import Feature
from ..data.normalizer import Normalizer
from .actions import as_array

FAR_DEVIATIONS = 20


def read_features(given: Mapping[str, Any] | None, normalizer: Normalizer, video: Tensor) -> dict[str, Tensor]:
    """Return each feature as [1,t,...], for the given latents `video` [1,t,C,h,w]."""
    features = normalizer.inputs.features
    if given is None:
        given = {}
    names = [feature.name for feature in features]
    if not isinstance(given, Mapping):
        raise UserError(f"features is {type(given).__name__}. Give a dictionary with a value for each of {names}.")
    if set(given) != set(names):
        raise UserError(f"This model has the features {names}, and reset was given {list(given)} as features=.")
    values = {feature.name: _read(given[feature.name], feature, video) for feature in features}
    for name in names:
        deviations = normalizer.standardize(name, values[name]).abs().max().item()
        if deviations > FAR_DEVIATIONS:
            warn(f"The feature {name} is {deviations:.3g} standard deviations from its training mean. Check its units.")
    return values


def _read(given: Any, feature: Feature, video: Tensor) -> Tensor:
    values = as_array(given, f"feature {feature.name}")
    frames = video.shape[1]
    shape = feature.shape
    if feature.kind == "latent":
        shape = (*shape, *video.shape[3:])
    if frames == 1 and values.shape == shape:
        values = values[None]
    if values.shape != (frames, *shape):
        needed = shape if frames == 1 else (frames, *shape)
        raise UserError(f"The feature {feature.name} has shape {list(values.shape)}, and must have {list(needed)}.")
    if values.dtype.kind not in "fiub" or not np.isfinite(values).all():
        raise UserError(f"The feature {feature.name} must be finite numbers.")
    return torch.tensor(values, dtype=torch.float32, device=video.device)[None]
