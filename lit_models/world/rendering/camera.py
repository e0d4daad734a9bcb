"""Drawing one camera's prediction from real pictures, by image-based rendering after Hays and Efros (2007).

The sources are the episode's first picture, that picture as a moved camera would see it, and the reference frames that
resemble the prediction. Each is warped onto the prediction, and every region is taken from the source that fits it
best, or else from the enlarged prediction.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .alignment import GRID, align, warp
from .images import Size, blurred, bounding_box, interpolated, resized_pixels, size_of, to_image
from .references import ReferenceFrames
from .registration import Registration, distance_outside, transformed

Source = Callable[[Size], Tensor]
"""Returns a picture as an image of the given size. Most sources are never needed at the full size."""

LARGEST_PREDICTION = 128 * 192
"""A prediction with more pixels is only enlarged. The method has been tried only on small ones."""

# Lengths are in pixels of the prediction, and colours run from -1 to 1.
SOURCE_SIGMA = 1.2
"""The sources are blurred by this much before they are compared, since a prediction is blurred too."""
FURTHER_SIGMA = 1.5
CHOICE_SIGMA = 2.0
"""What has moved far is predicted with more blur. A source gets this much more, in any region of that size where it
then fits better."""
REGION_SIGMA = 5.0
"""The size of the regions over which errors are averaged."""
COLOUR_SIGMA = 6.0
"""The sources take the prediction's colours over regions of this size. Smaller ones would bring back its blur."""
FORGIVEN_COLOUR = 0.5
"""The share of a region's mean error that does not count against a source, since it is corrected afterwards."""
NOISE_FLOOR = 1e-3
"""Squared errors below this are all as good as each other."""
UNCHANGED_FLOOR = 3e-4
UNCHANGED_SIGMA = 1.2
"""The unwarped first picture has a lower floor and smaller regions, so that whatever the model did not change stays
exactly as it was, even beside something that moves."""
LARGEST_ERROR = 0.025
"""Where every source has a larger squared error than this, the enlarged prediction is shown."""
OBJECT_SIGMA = 1.5
LARGEST_BRIGHTNESS_ERROR = 0.3
LARGEST_COLOUR_ERROR = 0.07
WRONG_OBJECT_COST = 12.0
"""No blur explains larger errors than these over a patch of this size. There the source shows an object that was not
predicted, or lacks one that was, which adds this much to its log error."""
FIRST_PICTURE_BONUS = 0.3
"""This is taken off the first picture's log error, since it alone shows this very scene."""
OUTSIDE_SLOPE = 12.0
"""Beyond the edges of the moved first picture, its log error rises at this rate by up to 1."""
SHARPNESS = 3.5
"""The inverse temperature of the softmax over the sources' log errors."""
LEAST_WEIGHT = 0.03
"""A source is left out where its weight is lower, so that most of it need not be warped at the full size."""
LEAST_LEAD = 0.8
"""A source is left out altogether unless its weight somewhere exceeds this share of the best source's."""


class FirstPicture:
    """The picture that an episode began with, and the model's own small frame of it. Both are uint8 [·,·,3]."""

    def __init__(self, pixels: np.ndarray, shown: np.ndarray) -> None:
        self.pixels = pixels.copy()  # A camera's driver may write its next picture into the same array.
        self.shown = shown

    def __getstate__(self) -> dict[str, np.ndarray]:
        return {"pixels": self.pixels, "shown": self.shown}

    @cached_property
    def image(self) -> Source:
        return lru_cache(4)(partial(to_image, self.pixels))

    @cached_property
    def registration(self) -> Registration:
        height, width = size_of(self.pixels)
        return Registration(self.image(size_of(self.shown)), height / width)

    def moved(self, matrix: Tensor, size: Size) -> Tensor:
        """Return the picture under a transform of its `registration`."""
        return transformed(self.image(size), matrix, size)


class _Candidates(NamedTuple):
    """N sources, their flows [N,2,*GRID], the prediction less each of them [N,3,h,w], and their log errors [N,h,w]."""

    sources: list[Source]
    flows: Tensor
    errors: Tensor
    costs: Tensor


@dataclass(frozen=True)
class CameraRenderer:
    """Draws one camera. The picture depends only on the prediction and on these fields.

    Attributes:
        references: Frames of the training episodes, if the model has any.
        first: The episode's first picture, if it is larger than the predictions.
    """

    references: ReferenceFrames | None = None
    first: FirstPicture | None = None

    def draw(self, pixels: np.ndarray, size: Size) -> tuple[np.ndarray, float]:
        """Draw a prediction, uint8 [h,w,3], at this size. Also return the share that is only the prediction."""
        own_size = size_of(pixels)
        if not self._can_improve(own_size, size):
            return resized_pixels(pixels, size).copy(), 1.0
        prediction = to_image(pixels, own_size)
        candidates = self._aligned(pixels, prediction)
        if self.first is not None:
            candidates = _joined(_unchanged(self.first, prediction), candidates)
        sources, flows, errors, costs = candidates
        weights = _weights(costs + WRONG_OBJECT_COST * _wrong_objects(errors))
        source_weights = weights[:-1]
        enlarged_weight = weights[-1]
        colour_correction = blurred((source_weights[:, None] * errors).sum(dim=0), COLOUR_SIGMA)
        picture = interpolated(colour_correction, size, "bilinear")
        box = bounding_box(enlarged_weight, size)
        if box is not None:
            part = interpolated(prediction, size, "bicubic", box)
            picture[:, *box].addcmul_(part, interpolated(enlarged_weight, size, "bilinear", box))
        for source, flow, weight in zip(sources, flows, source_weights, strict=True):
            _add_source(picture, source, flow, weight)
        drawn = picture.add_(1).mul_(127.5).round_().clamp_(0, 255).byte()
        return np.stack(list(drawn.numpy()), axis=2), enlarged_weight.mean().item()

    def _can_improve(self, own_size: Size, size: Size) -> bool:
        """References sharpen what moves at any size. The first picture alone only adds detail to a larger picture."""
        own_area = math.prod(own_size)
        if own_area > LARGEST_PREDICTION:
            return False
        if self.references is not None:
            return True
        return self.first is not None and math.prod(size) > own_area

    def _aligned(self, pixels: np.ndarray, prediction: Tensor) -> _Candidates:
        """Warp the first picture, its moved copy and the nearest reference frames onto the prediction."""
        size = size_of(pixels)
        sources: list[Source] = []
        penalties = []
        if self.first is not None:
            sources.append(self.first.image)
            penalties.append(prediction.new_full(size, -FIRST_PICTURE_BONUS))
            matrix = self.first.registration.best(prediction)
            if matrix is not None:
                sources.append(partial(self.first.moved, matrix))
                penalties.append((OUTSIDE_SLOPE * distance_outside(matrix, size)).clamp_max(1))
        if self.references is not None:
            for index in self.references.nearest(pixels):
                sources.append(partial(self.references.image, index))
                penalties.append(prediction.new_zeros(size))

        small = blurred(torch.stack([source(size) for source in sources]), SOURCE_SIGMA)
        flows = align(small, prediction)
        errors = _errors(prediction, warp(small, flows))
        in_detail = errors - FORGIVEN_COLOUR * blurred(errors, REGION_SIGMA)
        squared = blurred(in_detail.square().mean(dim=1), REGION_SIGMA)
        return _Candidates(sources, flows, errors, torch.log(squared + NOISE_FLOOR) + torch.stack(penalties))


def _unchanged(first: FirstPicture, prediction: Tensor) -> _Candidates:
    """Offer the first picture unwarped, for the regions in which the model changed nothing."""
    change = prediction[None] - to_image(first.shown, (prediction.shape[1], prediction.shape[2]))
    squared = blurred(change.square().mean(dim=1), UNCHANGED_SIGMA)
    costs = torch.log(squared + UNCHANGED_FLOOR) - FIRST_PICTURE_BONUS
    return _Candidates([first.image], prediction.new_zeros(1, 2, *GRID), change, costs)


def _joined(first: _Candidates, second: _Candidates) -> _Candidates:
    return _Candidates(
        sources=first.sources + second.sources,
        flows=torch.cat([first.flows, second.flows]),
        errors=torch.cat([first.errors, second.errors]),
        costs=torch.cat([first.costs, second.costs]),
    )


def _errors(prediction: Tensor, sources: Tensor) -> Tensor:
    """Return the prediction less each source [N,3,h,w], which is blurred further wherever that fits better."""
    errors = prediction - sources
    with_more_blur = prediction - blurred(sources, FURTHER_SIGMA)
    gain = blurred((errors.square() - with_more_blur.square()).mean(dim=1, keepdim=True), CHOICE_SIGMA)
    return torch.where(gain > 0, with_more_blur, errors)


def _weights(costs: Tensor) -> Tensor:
    """Turn the sources' costs [N,h,w] into weights [N+1,h,w], the last of which is the enlarged prediction's."""
    costs = torch.cat([costs, torch.full_like(costs[:1], math.log(LARGEST_ERROR))])
    weights = torch.softmax(-SHARPNESS * costs, dim=0)
    weights = (weights - LEAST_WEIGHT).clamp_min(0)  # A plain threshold would make a source appear abruptly.
    lead = (weights / weights.amax(dim=0)).amax(dim=(1, 2), keepdim=True)
    weights = weights * (lead - LEAST_LEAD).clamp_min(0)
    return weights / weights.sum(dim=0)


def _wrong_objects(errors: Tensor) -> Tensor:
    """Return how far each source's errors [N,3,h,w] exceed the limits on a patch, spread a little, as [N,h,w]."""
    patches = blurred(errors, OBJECT_SIGMA)
    exposure = patches[..., ::4, ::4].flatten(2).median(dim=2).values
    patches = patches - exposure[..., None, None]
    brightness = patches.mean(dim=1)
    squared_colour = (patches - brightness[:, None]).square().mean(dim=1)
    relative = (brightness.square() / LARGEST_BRIGHTNESS_ERROR**2 + squared_colour / LARGEST_COLOUR_ERROR**2).sqrt()
    return blurred((relative - 1).clamp_min(0), OBJECT_SIGMA)


def _add_source(picture: Tensor, source: Source, flow: Tensor, small_weight: Tensor) -> None:
    """Add a weighted, warped source to the picture, within the box outside which its weight is 0."""
    size = picture.shape[1], picture.shape[2]
    box = bounding_box(small_weight, size)
    if box is None:
        return
    image = source(size)
    if flow.any() or image.shape != picture.shape:
        part = warp(image[None], flow[None], box, size)[0]
    else:
        part = image[:, *box]
    picture[:, *box].addcmul_(part, interpolated(small_weight, size, "bilinear", box))
