"""Reading images, from files and from the cells of a parquet file."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ...lit_models.core.checkpoint import require_real_file
from ...lit_models.core.errors import UserError

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "AVIF", "GIF", "PPM")


@contextmanager
def open_image(source: Path | bytes, name: str = "") -> Iterator[Image.Image]:
    """Open an image from a path or from bytes. `name` identifies it in error messages."""
    if isinstance(source, Path):
        require_real_file(source)
    try:
        with Image.open(source if isinstance(source, Path) else io.BytesIO(source), formats=_FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "its format is not known" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UserError(
            f"{name or source!s} is not an image, or is damaged or too large ({cause}). Replace or remove it."
        ) from error


def read_image(source: Path | bytes, name: str = "") -> np.ndarray:
    """Return RGB uint8 [H,W,3], with the EXIF orientation applied and any transparency composited on white."""
    with open_image(source, name) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F":
            raise ValueError("its pixels are floats, whose range is not known")
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255.
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.array(image.convert("RGB"))
