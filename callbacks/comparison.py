"""Labelled grids of enlarged images, for side-by-side comparisons."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SMALLEST_SIDE = 128
"""Smaller images are enlarged to at least this side, so that video compression does not blur the model's output."""
WIDEST_BESIDE = 2.5
BAND = 24
"""The height of a line of text, in pixels."""


def comparison(
    rows: Sequence[Sequence[np.ndarray]], titles: Sequence[str], captions: Sequence[str] = (), side: int = SMALLEST_SIDE
) -> np.ndarray:
    """Tile equally sized uint8 images [H,W,3], with a title above each column and any caption below each row."""
    image_height, image_width = rows[0][0].shape[:2]
    zoom = math.ceil(side / min(image_height, image_width))
    width = zoom * image_width
    parts = [np.hstack([_text(title, width) for title in titles])]
    for number, row in enumerate(rows):
        parts.append(np.hstack(row).repeat(zoom, axis=0).repeat(zoom, axis=1))
        if captions:
            parts.append(_text(captions[number], len(row) * width))
    return np.vstack(parts)


def pair_comparison(
    generated: np.ndarray, truth: np.ndarray, title: str, caption: str | None = None, side: int = SMALLEST_SIDE
) -> np.ndarray:
    """Put the truth to the right of a generated image, or below it if that is a wide row of cameras."""
    captions = [] if caption is None else [caption]
    height, width = generated.shape[:2]
    if width <= WIDEST_BESIDE * height:
        return comparison([(generated, truth)], [title, "truth"], captions, side)
    above = comparison([[generated]], [title], side=side)
    below = comparison([[truth]], ["truth"], captions, side)
    return np.vstack([above, below])


@lru_cache(maxsize=64)
def _text(text: str, width: int) -> np.ndarray:
    band = Image.new("RGB", (width, BAND), "white")
    ImageDraw.Draw(band).text((width / 2, BAND / 2), text, "black", ImageFont.load_default(13), "mm")
    return np.asarray(band)
