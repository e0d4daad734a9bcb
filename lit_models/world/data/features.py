"""Named signals, such as a robot's state, that a world model predicts together with its video.

A network sees them as more channels of each frame, after the latents' own, with a vector repeated at every position
(as in Finn et al., 2016, arXiv 1605.07157). So every network and every objective can take any feature.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from ...core.errors import UserError


@dataclass(frozen=True)
class Feature:
    """The description of one signal.

    Attributes:
        name: Its key in a batch.
        kind: A `vector` of numbers, or a `latent` picture with the height and the width of the video's latents.
        shape: Its shape in one frame: () or (D,) for a vector, and (C,) for a latent.
    """

    name: str
    kind: Literal["vector", "latent"]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, batch: Mapping[str, Any], name: str) -> Self:
        """Describe the batch's entry of this name, and refuse one that does not have a value for each frame."""
        values = batch.get(name)
        if not isinstance(values, Tensor):
            keys = ", ".join(map(str, batch))
            raise UserError(f"The model's features include {name!r}, and the batch has no such tensor. It has {keys}.")
        video = batch["video"]
        if values.shape[:2] == video.shape[:2]:
            if values.ndim <= 3:
                return cls(name, "vector", tuple(values.shape[2:]))
            if values.ndim == 5 and values.shape[3:] == video.shape[3:]:
                return cls(name, "latent", (values.shape[2],))
        raise UserError(
            f"The batch's {name} is {list(values.shape)}. A feature has one value for each frame of 'video' "
            f"{list(video.shape)}: give [B,T], [B,T,D], or latents [B,T,C,H,W] of the same height and width."
        )

    @property
    def channels(self) -> int:
        return self.shape[0] if self.shape else 1


def channels_of(features: Sequence[Feature]) -> int:
    return sum(feature.channels for feature in features)


def pack(observation: Mapping[str, Tensor], features: Sequence[Feature]) -> Tensor:
    """Join `video` [B,T,C,H,W] and the features into the frames that a network sees."""
    video = observation["video"]
    if not features:
        return video
    size, length, _, height, width = video.shape
    parts = [video]
    for feature in features:
        values = observation[feature.name].to(video.dtype)
        if feature.kind == "vector":
            values = values.reshape(size, length, feature.channels, 1, 1).expand(-1, -1, -1, height, width)
        parts.append(values)
    return torch.cat(parts, dim=2)


def unpack(frames: Tensor, features: Sequence[Feature]) -> dict[str, Tensor]:
    """Split a network's frames into `video` and the features. A vector is the mean over the positions."""
    if not features:
        return {"video": frames}
    sizes = [feature.channels for feature in features]
    video, *parts = frames.split([frames.shape[2] - sum(sizes), *sizes], dim=2)
    observation = {"video": video}
    for feature, values in zip(features, parts, strict=True):
        if feature.kind == "vector":
            values = values.mean(dim=(3, 4)).reshape(*frames.shape[:2], *feature.shape)
        observation[feature.name] = values
    return observation


def mean_squares(frames: Tensor, features: Sequence[Feature]) -> Tensor:
    """Return each frame's mean square [B,T], summed over `video` and the features, so that each counts as much."""
    total = frames.new_zeros(frames.shape[:2])
    for values in unpack(frames, features).values():
        total = total + values.square().reshape(*total.shape, -1).mean(dim=2)
    return total


def with_uniform_vectors(frames: Tensor, features: Sequence[Feature]) -> Tensor:
    """Make each vector in predicted frames the same at every position, as it is in true frames."""
    return pack(unpack(frames, features), features)


def with_uniform_noise(noise: Tensor, features: Sequence[Feature]) -> Tensor:
    """Give each vector the same noise at every position. Independent noise would average out, and reveal the vector."""
    if not features:
        return noise
    sizes = [feature.channels for feature in features]
    video, *parts = noise.split([noise.shape[2] - sum(sizes), *sizes], dim=2)
    signals = {"video": video}
    for feature, values in zip(features, parts, strict=True):
        if feature.kind == "vector":
            values = values[..., 0, 0]
        signals[feature.name] = values
    return pack(signals, features)
