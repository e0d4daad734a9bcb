"""Finding the zoom, turn and shift that best carry a picture onto a prediction, by trying a coarse grid of them.

A camera on a wrist moves further than the flow of `alignment` can follow. A transform is a matrix [2,3] that maps a
position in the prediction to one in the picture. Both run from -1 to 1.
"""

import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .images import Size, blurred

THUMBNAIL = (12, 16)
"""Images are compared at this size, and shifts are whole pixels of it."""
LARGEST_SHIFT = (6, 8)
CANVAS = (THUMBNAIL[0] + 2 * LARGEST_SHIFT[0], THUMBNAIL[1] + 2 * LARGEST_SHIFT[1])
"""The picture is drawn on a canvas for each zoom and turn. Every thumbnail-sized window of that is one shift."""
SCALES = (0.4, 0.5, 0.63, 0.8, 1.0, 1.25, 1.6, 2.0, 2.5)
ANGLES = (-0.25, 0.0, 0.25)
OUTSIDE_COST = 0.02
"""This is added to the squared error of a pixel that the picture does not cover."""
OVERSAMPLING = 2


class Registration:
    """Searches the transforms of one image [3,H,W], whose camera has this ratio of height to width."""

    def __init__(self, image: Tensor, aspect: float) -> None:
        self.matrices = torch.stack([_matrix(*pair, aspect) for pair in itertools.product(SCALES, ANGLES)])
        rows, columns = CANVAS
        stretch = self.matrices.new_tensor([columns / THUMBNAIL[1], rows / THUMBNAIL[0], 1])
        grids = _grids(self.matrices * stretch, (OVERSAMPLING * rows, OVERSAMPLING * columns))
        smooth = blurred(F.adaptive_avg_pool2d(image, (3 * THUMBNAIL[0], 3 * THUMBNAIL[1])), 0.8)
        canvases = _sampled(smooth.expand(len(grids), -1, -1, -1), grids)
        canvases = F.avg_pool2d(canvases, OVERSAMPLING)
        self.spectra = torch.fft.rfft2(canvases)

        is_outside = grids.abs().amax(dim=3) > 1
        outside_share = F.avg_pool2d(is_outside.to(image.dtype), OVERSAMPLING)
        fixed_costs = canvases.square().sum(dim=1) + OUTSIDE_COST * outside_share
        by_window_row = fixed_costs.unfold(1, THUMBNAIL[0], 1).sum(dim=3)
        self.fixed_costs = by_window_row.unfold(2, THUMBNAIL[1], 1).sum(dim=3)

    def best(self, prediction: Tensor) -> Tensor | None:
        """Return the transform that fits a prediction [3,h,w] best, or None if the image fits best as it is."""
        thumbnail = F.adaptive_avg_pool2d(prediction, THUMBNAIL)
        cross_spectra = (self.spectra * torch.fft.rfft2(thumbnail, CANVAS).conj()).sum(dim=1)
        correlations = torch.fft.irfft2(cross_spectra, CANVAS)
        costs = self.fixed_costs - 2 * correlations[:, : self.fixed_costs.shape[1], : self.fixed_costs.shape[2]]
        number, row, column = np.unravel_index(int(costs.argmin()), costs.shape)
        matrix = self.matrices[number].clone()
        down = 2 * (row - LARGEST_SHIFT[0]) / THUMBNAIL[0]
        right = 2 * (column - LARGEST_SHIFT[1]) / THUMBNAIL[1]
        matrix[:, 2] = matrix[:, :2] @ matrix.new_tensor([right, down])
        if torch.equal(matrix, _matrix(1, 0, 1)):
            return None
        return matrix


def transformed(image: Tensor, matrix: Tensor, size: Size) -> Tensor:
    """Return the image [3,*size] that a transform shows. Beyond the picture's edges, they repeat."""
    return _sampled(image[None], _grids(matrix[None], size))[0]


def distance_outside(matrix: Tensor, size: Size) -> Tensor:
    """Return how far beyond the picture's edge each pixel [*size] falls, in units of half its side."""
    return (_grids(matrix[None], size)[0].abs().amax(dim=2) - 1).clamp_min(0)


def _matrix(scale: float, angle: float, aspect: float) -> Tensor:
    cosine = scale * math.cos(angle)
    sine = scale * math.sin(angle)
    rows = [[cosine, -sine * aspect, 0], [sine / aspect, cosine, 0]]
    return torch.tensor(rows, dtype=torch.float32, device="cpu")


def _grids(matrices: Tensor, size: Size) -> Tensor:
    return F.affine_grid(matrices, [len(matrices), 1, *size], align_corners=False)


def _sampled(images: Tensor, grids: Tensor) -> Tensor:
    return F.grid_sample(images, grids, "bilinear", "border", align_corners=False)
