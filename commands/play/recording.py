"""Recording a session's frames on disk until the user downloads them as an mp4."""

import math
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
_LENGTH_BYTES = 4


class PlayedRecording:
    """Length-prefixed JPEGs in a temporary file. One thread may add frames while another saves them.

    Attributes:
        number: Which of its session's recordings this is.
        frames: How many frames it holds, with the starting picture.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.frames = 0
        self.is_full = False
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        self._bytes = 0

    def __del__(self) -> None:
        self._file.close()

    def add(self, jpeg: bytes) -> None:
        if self._bytes + len(jpeg) > RECORDING_BYTES:
            self.is_full = True
        if self.is_full:
            return
        entry = len(jpeg).to_bytes(_LENGTH_BYTES) + jpeg
        with self._lock:
            self._file.seek(self._bytes)
            self._file.write(entry)
            self._bytes += len(entry)
            self.frames += 1

    def _pictures(self, frames: int) -> Iterator[np.ndarray]:
        place = 0
        for _ in range(frames):
            with self._lock:
                self._file.seek(place)
                length = int.from_bytes(self._file.read(_LENGTH_BYTES))
                jpeg = self._file.read(length)
            place += _LENGTH_BYTES + len(jpeg)
            image = Image.fromarray(read_image(jpeg))
            zoom = math.ceil(SMALLEST_SIDE / min(image.size))
            yield np.asarray(image.resize((zoom * image.width, zoom * image.height), Image.Resampling.BICUBIC))

    def mp4(self, frames: int, fps: float) -> bytes:
        """Encode the first `frames` frames."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "walk.mp4")
            write_video(path, self._pictures(frames), fps)
            return path.read_bytes()


class Recordings:
    """A session's current walk and the one before it, so that a reset loses nothing that was not saved yet."""

    def __init__(self) -> None:
        self.current = PlayedRecording(0)
        self._previous: PlayedRecording | None = None

    def restart(self) -> None:
        if self.current.frames > 1:
            self._previous = self.current
        self.current = PlayedRecording(self.current.number + 1)

    @property
    def latest(self) -> PlayedRecording:
        """The latest walk. Until the first step after a reset, that is the one before the reset."""
        if self.current.frames <= 1 and self._previous is not None:
            return self._previous
        return self.current

    def numbered(self, number: str) -> PlayedRecording | None:
        for recording in (self.current, self._previous):
            if recording is not None and str(recording.number) == number:
                return recording
        return None
