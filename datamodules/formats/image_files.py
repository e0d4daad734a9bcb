"""Reading images, from files and from the cells of a parquet file."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ...lit_models.core.errors import UserError
from ...lit_models.core.io.checkpoint import require_real_file

IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif"})
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "AVIF", "GIF", "PPM")
CHANNEL_COUNTS = (1, 3, 4)
_QUARTER_TURNS = {3: 2, 6: 3, 8: 1}
"""How often `np.rot90` must turn a picture of each EXIF orientation."""


@contextmanager
def open_image(source: Path | bytes, name: str = "") -> Iterator[Image.Image]:
    """Open an image from a path or from bytes. `name` identifies it in error messages."""
    file: Path | io.BytesIO
    if isinstance(source, Path):
        require_real_file(source)
        file = source
    else:
        file = io.BytesIO(source)
    try:
        with Image.open(file, formats=_FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        if isinstance(error, Image.UnidentifiedImageError):
            cause = "its format is not known"
        else:
            cause = str(error)
        raise UserError(
            f"{name or source!s} is not an image, or is damaged or too large ({cause}). Replace or remove it."
        ) from error


def read_image(source: Path | bytes, name: str = "") -> np.ndarray:
    """Return RGB uint8 [H,W,3], with the EXIF orientation applied and any transparency composited on white."""
    with open_image(source, name) as stored:
        return _as_rgb(ImageOps.exif_transpose(stored))


def read_stored_image(path: Path, longest_side: int) -> np.ndarray:
    """Like `read_image`, but without the EXIF orientation, which camera files ignore. A large picture is shrunk."""
    with open_image(path) as stored:
        stored.thumbnail((longest_side, longest_side))
        return _as_rgb(stored)


def stored_layout(path: Path) -> tuple[int, int, int]:
    """Return the stored height and width, and the quarter turns that the EXIF orientation asks for."""
    with open_image(path) as stored:
        orientation = Image.Image.getexif(stored).get(ExifTags.Base.Orientation, 1)  # A PNG's own would decode it.
        return stored.height, stored.width, _QUARTER_TURNS.get(orientation, 0)


def _as_rgb(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is not known")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255.
        grey = np.asarray(image) / 257
        image = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    return _on_white(image)


def _on_white(image: Image.Image) -> np.ndarray:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def pixel_range(values: np.ndarray, name: str) -> tuple[float, float]:
    """Return the values of black and white in pictures that contain these values."""
    low = values.min()
    high = values.max()
    if values.dtype.kind == "f":  # Resizing overshoots a little.
        if low >= -0.1 and high <= 1.1:
            return 0, 1
        if low >= -1.1 and high <= 1.1:
            return -1, 1
        if low >= -0.1 * high and high <= 280:
            return 0, 255
    elif low >= 0 and high <= 255:
        return 0, 255
    elif values.dtype == np.uint16:
        return 0, 65535
    raise UserError(f"{name} has pixels from {low:.4g} to {high:.4g}. Store them from 0 to 255, or from 0 to 1.")


def read_pixels(pixels: np.ndarray, black: float, white: float, name: str) -> np.ndarray:
    """Convert a grey, RGB or RGBA array, with its channels first or last, to RGB uint8 [H,W,3]."""
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim == 3 and pixels.shape[2] not in CHANNEL_COUNTS and pixels.shape[0] in CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in CHANNEL_COUNTS:
        raise UserError(f"{name} has shape {list(pixels.shape)}. Store pictures as [H,W,3] or [3,H,W].")
    if pixels.dtype != np.uint8:
        scaled = (pixels.astype(np.float32) - black) * (255 / (white - black))
        pixels = scaled.round().clip(0, 255).astype(np.uint8)
    if pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    return _on_white(Image.fromarray(pixels))
