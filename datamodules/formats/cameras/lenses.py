"""A camera's intrinsics and distortion, and resampling its pictures as an ideal pinhole camera would take them."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ....lit_models.core.errors import UserError

PINHOLE = "PINHOLE"
GRID_SIDE = 129
"""The distortion is computed at this many points each way, and interpolated between them."""
ZOOMS = np.geomspace(1, 4, 280)
SAME_ASPECT = 0.03


def import_pycolmap(purpose: str) -> Any:
    try:
        import pycolmap
    except ImportError as error:
        raise UserError(
            f"{purpose} needs pycolmap. Install it with `pip install pycolmap`, or from conda-forge."
        ) from error
    return pycolmap


class Lens(NamedTuple):
    """One of COLMAP's camera models, with lengths as shares of the picture, whose corner is the origin.

    Attributes:
        focal: fx over the width, and fy over the height.
        centre: cx over the width, and cy over the height.
        aspect: The width over the height of the pictures that it was calibrated on.
        model: COLMAP's name for the model of distortion.
        distortion: That model's parameters after the focal lengths and the centre.
    """

    focal: tuple[float, float]
    centre: tuple[float, float]
    aspect: float
    model: str = PINHOLE
    distortion: tuple[float, ...] = ()

    def checked(self, place: object) -> "Lens":
        if not all(map(math.isfinite, (*self.focal, *self.centre, *self.distortion))) or min(self.focal) <= 0:
            raise UserError(f"{place}: the focal lengths must be positive, and all intrinsics finite.")
        if not all(0 < share < 1 for share in self.centre):
            raise UserError(f"{place}: the principal point lies outside the picture. Give the pictures' own size.")
        return self

    def fits(self, height: int, width: int) -> bool:
        """Return whether a picture may be a resized one of this camera. A small one's sides are rounded."""
        return abs(math.log(width / height / self.aspect)) <= SAME_ASPECT + 1 / min(height, width)

    def intrinsic(self) -> np.ndarray:
        """Return the normalised intrinsic matrix [3,3] of the undistorted pictures."""
        zoom = 1.0 if self.model == PINHOLE else _zoom(self)
        (fx, fy), (cx, cy) = self.focal, self.centre
        return np.array([[zoom * fx, 0, cx], [0, zoom * fy, cy], [0, 0, 1]])

    def undistorted(self, picture: np.ndarray) -> np.ndarray:
        """Resample a uint8 picture [H,W,3]."""
        if self.model == PINHOLE:
            return picture
        pixels = torch.tensor(picture).permute(2, 0, 1)[None].float()
        resampled = F.grid_sample(pixels, _sampling_grid(self, *picture.shape[:2]), "bicubic", "border", False)
        return resampled[0].permute(1, 2, 0).round().clamp(0, 255).byte().contiguous().numpy()


def _distorted(lens: Lens, places: np.ndarray, zoom: float) -> np.ndarray:
    """Return where the lens shows what a pinhole camera with this zoom has at these places [N,2]."""
    pycolmap = import_pycolmap(f"Removing the distortion of the camera model {lens.model}")
    camera = pycolmap.Camera.create_from_model_name(1, lens.model, 1.0, 2, 2)
    parameters = camera.params.copy()
    parameters[camera.principal_point_idxs()] = 0
    parameters[camera.extra_params_idxs()] = lens.distortion
    camera.params = parameters
    rays = (places - lens.centre) / lens.focal / zoom
    return camera.img_from_cam(np.pad(rays, ((0, 0), (0, 1)), constant_values=1)) * lens.focal + lens.centre


@lru_cache(maxsize=4096)
def _zoom(lens: Lens) -> float:
    """Return the least zoom at which every undistorted pixel was seen, so that no border is made up."""
    along = np.linspace(0, 1, 33)
    edges = [np.stack([along, np.full_like(along, edge)], axis=1) for edge in (0, 1)]
    border = np.concatenate([*edges, *(edge[:, ::-1] for edge in edges)])
    for zoom in ZOOMS.tolist():
        if (np.abs(_distorted(lens, border, zoom) - 0.5) <= 0.5 + 1e-9).all():
            return zoom
    raise UserError(f"The distortion of the camera model {lens.model} is too strong to remove: {lens.distortion}.")


@lru_cache(maxsize=4)
def _sampling_grid(lens: Lens, height: int, width: int) -> torch.Tensor:
    """Return [1,H,W,2], the place in the recorded picture of each undistorted pixel, from -1 to 1."""
    x, y = (np.linspace(0.5 / side, 1 - 0.5 / side, GRID_SIDE) for side in (width, height))
    places = np.stack(np.meshgrid(x, y), axis=2)
    coarse = _distorted(lens, places.reshape(-1, 2), _zoom(lens)).reshape(places.shape)
    grid = torch.from_numpy(2 * coarse - 1).float().permute(2, 0, 1)[None]
    return F.interpolate(grid, (height, width), mode="bilinear", align_corners=True).permute(0, 2, 3, 1)
