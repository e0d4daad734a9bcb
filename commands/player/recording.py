"""Recording a session's frames on disk until the user downloads them as an mp4."""

import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from ...datamodules.formats.image_files import read_image
from ...datamodules.formats.video_files import write_video

RECORDING_BYTES = 256 * 2**20
SMALLEST_SIDE = 256


class Recording:
    """Length-prefixed JPEGs in a temporary file. One thread may add frames while another saves them."""

    def __init__(self) -> None:
        self._file, self._lock, self._bytes = tempfile.TemporaryFile(), threading.Lock(), 0  # noqa: SIM115
        self.is_full = False

    def __del__(self) -> None:
        self._file.close()

    def add(self, jpeg: bytes) -> None:
        self.is_full |= self._bytes + len(jpeg) > RECORDING_BYTES
        if not self.is_full:
            with self._lock:
                self._file.seek(self._bytes)
                self._bytes += self._file.write(len(jpeg).to_bytes(4) + jpeg)

    def _pictures(self) -> Iterator[np.ndarray]:
        place, end = 0, self._bytes
        while place < end:
            with self._lock:
                self._file.seek(place)
                jpeg = self._file.read(int.from_bytes(self._file.read(4)))
            place += 4 + len(jpeg)
            image = Image.fromarray(read_image(jpeg))
            zoom = -(-SMALLEST_SIDE // min(image.size))
            yield np.asarray(image.resize((zoom * image.width, zoom * image.height), Image.Resampling.BICUBIC))

    def mp4(self, fps: float) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            write_video(path := Path(folder, "walk.mp4"), self._pictures(), fps)
            return path.read_bytes()
