"""Reading an uploaded picture. Whatever is wrong with it is said in one sentence."""

import numpy as np
from PIL import Image

from ...datamodules.formats.image_files import open_image, read_image
from ...lit_models.core.errors import UserError

UPLOAD_BYTES = 16 * 2**20
UPLOAD_PIXELS = 50_000_000
KEPT_SIDE = 2048
"""A longer side is shrunk to this at once, since a tab keeps its picture, and resizes it again at each reset."""
TOO_MANY_BYTES = f"The file is larger than {UPLOAD_BYTES // 2**20} MiB, so choose a smaller picture."
_TOO_MANY_PIXELS = f"The picture has more than {UPLOAD_PIXELS // 10**6} megapixels, so choose a smaller one."
_NOT_A_PICTURE = "The file is not a picture that can be read, so choose a JPEG, PNG or WebP."
_DAMAGED = "The picture is damaged or incomplete, so choose another one."


def read_upload(content: bytes) -> np.ndarray:
    """Return RGB uint8 [H,W,3]."""
    if _pixel_count(content) > UPLOAD_PIXELS:
        raise UserError(_TOO_MANY_PIXELS)
    try:
        image = Image.fromarray(read_image(content))
    except Exception as error:  # Pillow's decoders raise many kinds of error on damaged data.
        raise UserError(_DAMAGED) from error
    size = (min(image.width, KEPT_SIDE), min(image.height, KEPT_SIDE))
    return np.array(image.resize(size, Image.Resampling.BOX))


def _pixel_count(content: bytes) -> int:
    try:
        with open_image(content, "The upload") as image:
            return image.width * image.height
    except Exception as error:
        cause = error.__cause__ or error
        if isinstance(cause, Image.DecompressionBombError | Image.DecompressionBombWarning):
            raise UserError(_TOO_MANY_PIXELS) from error
        raise UserError(_NOT_A_PICTURE) from error
