"""A LeRobot camera whose pictures are a parquet column: encoded images, paths of image files, or arrays of pixels."""

import hashlib
import io
import math
import os
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PureWindowsPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from ....lit_models.core.errors import UserError
from ....lit_models.core.io.checkpoint import require_real_file
from ...formats.image_files import pixel_range, read_image, read_pixels
from ..base import sizes_and_times
from .columns import declared_shape
from .layout import LeRobotLayout
from .rows import is_list

Picture = bytes | Path | np.ndarray


class ParquetCamera:
    """Streams one camera's pictures, without holding the column in memory."""

    def __init__(self, layout: LeRobotLayout, view: str) -> None:
        self.layout = layout
        self.view = view
        self.shape = declared_shape(layout.features[view])
        self._ranges: dict[int, tuple[float, float]] = {}

    def frames(self, episode: int, wanted: range) -> Iterator[np.ndarray]:
        """Yield these frames as RGB uint8 [H,W,3]."""
        for number, picture in zip(wanted, self._pictures(episode, wanted), strict=False):
            name = self._name(episode, number)
            if isinstance(picture, np.ndarray):
                if picture.dtype == np.uint8:
                    black = 0.0
                    white = 255.0
                else:
                    black, white = self._range(episode)
                yield read_pixels(picture, black, white, name)
            else:
                yield read_image(picture, name)

    def checksums(self, episode: int, length: int) -> bytes:
        """Hash each of the first `length` pictures. An image has one hash, whether it is embedded or in a file."""
        parts = []
        shown_otherwise = False
        for number, picture in enumerate(self._pictures(episode, range(length))):
            if isinstance(picture, np.ndarray):
                content = repr(picture.shape).encode() + picture.tobytes()
                parts.append(hashlib.sha256(content).digest())
                continue
            if isinstance(picture, Path):
                require_real_file(picture)
                encoded = picture.read_bytes()
            else:
                encoded = picture
            parts.append(hashlib.sha256(encoded).digest())
            if number == 0:
                shown = read_image(encoded, self._name(episode, 0))
                stored = Image.open(io.BytesIO(encoded)).convert("RGB")
                shown_otherwise = not np.array_equal(shown, np.asarray(stored))
        # Version 0.1.0 clipped 16-bit images and ignored orientation and transparency, so invalidate those caches.
        if shown_otherwise:
            parts.append(b"as shown")
        return b"".join(parts)

    def checksum_of_files(self, episode: int) -> int:
        """Return a checksum of the sizes and times of the episode's image files, if the column names files."""
        if not self._names_files:
            return 0
        try:
            pictures = self._pictures(episode, range(self.layout.rows[episode]["length"]))
            paths = [picture for picture in pictures if isinstance(picture, Path)]
        except UserError:
            return -1
        return zlib.crc32(repr(sizes_and_times(paths)).encode())

    @cached_property
    def _names_files(self) -> bool:
        for episode in self.layout.rows:
            try:
                return isinstance(next(self._pictures(episode, range(1))), Path)
            except UserError:
                continue
        return False

    def _name(self, episode: int, number: int) -> str:
        return f"{self.layout.data_path(episode)}: frame {number} of {self.view}"

    def _range(self, episode: int) -> tuple[float, float]:
        """Return the values of black and white, judged from the whole episode, since one dark frame would mislead."""
        if episode not in self._ranges:
            pictures = self._pictures(episode, range(self.layout.rows[episode]["length"]))
            arrays = (picture for picture in pictures if isinstance(picture, np.ndarray))
            extremes = np.array([(array.min(), array.max()) for array in arrays])
            self._ranges[episode] = pixel_range(extremes, f"{self.layout.data_path(episode)}: {self.view}")
        return self._ranges[episode]

    def _pictures(self, episode: int, wanted: range) -> Iterator[Picture]:
        file, rows = self.layout.episode_rows(episode)
        if self.view not in file.names:
            raise UserError(
                f"{file.path} has no column {self.view}, which info.json declares. Choose another with --views."
            )
        for number, cell in zip(wanted, file.cells(self.view, rows[wanted]), strict=False):
            yield self._picture(cell, episode, number)

    def _picture(self, cell: pa.Array, episode: int, number: int) -> Picture:
        """Interpret a cell, given as an array of length 1."""
        shape = self.shape
        if isinstance(cell, pa.ExtensionArray):
            shape = list(getattr(cell.type, "shape", shape))
            cell = cell.storage
        if is_list(cell.type):
            return _array(cell, shape, self._name(episode, number))
        value = cell[0].as_py()
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, bytes) and value:
            return value
        if isinstance(value, str) and value:
            return self._file(value, episode, number)
        raise UserError(f"{self._name(episode, number)} holds no picture; its type is {cell.type}. Repair the file.")

    def _file(self, text: str, episode: int, number: int) -> Path:
        """Find an image file inside the data set. LeRobot stores its path on the machine that recorded it."""
        parts = [part for part in text.replace("\\", "/").split("/") if part not in ("", ".")]
        candidates = []
        if parts and ".." not in parts and "\0" not in text:
            for start in range(max(1, len(parts) - 1)):
                tail = parts[start:]
                if not any(PureWindowsPath(part).drive for part in tail):
                    candidates.append(tail)
        is_bare_name = len(parts) == 1 and len(candidates) == 1
        if is_bare_name:
            name = parts[0]
            candidates = [
                ["images", self.view, f"episode_{episode:06d}", name],
                ["images", self.view, f"episode-{episode:06d}", name],
                [name],
            ]
        for tail in candidates:
            path = self.layout.root.joinpath(*tail)
            # `Path.is_file` raises for a name that is too long.
            if os.path.isfile(path):  # noqa: PTH113
                return path
        raise UserError(
            f"{self._name(episode, number)} is only a path, {text[:200]!r}, and {self.layout.root} has no such file. "
            "Copy the pictures into the data set's folder, with the folders that they are in."
        )


def _array(cell: pa.Array, declared: list[int], name: str) -> np.ndarray | bytes:
    """Convert nested lists to an array. A flat list has the declared shape, or else is an encoded image's bytes."""
    shape = []
    while is_list(cell.type) and not cell.null_count:
        sizes = pc.list_value_length(cell).unique()
        flat = cell.flatten()
        if len(sizes) != 1 or not len(flat):
            break
        shape.append(len(flat) // len(cell))
        cell = flat
    if cell.null_count or not (pa.types.is_integer(cell.type) or pa.types.is_floating(cell.type)):
        raise UserError(f"{name} is not an array of numbers with rows of one length. Repair the file.")
    values = cell.to_numpy(zero_copy_only=False)
    if len(shape) > 1:
        return values.reshape(shape)
    if len(values) == math.prod(declared):
        return values.reshape(declared)
    if values.dtype == np.uint8:
        return values.tobytes()
    raise UserError(f"{name} has {len(values)} numbers, and info.json gives the shape {declared}. Correct the shape.")
