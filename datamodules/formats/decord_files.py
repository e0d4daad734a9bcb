"""Reading frames with decord, as the published caching scripts do."""

import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ...lit_models.core.errors import UserError
from .video_files import read_frames
from .video_index import VideoIndex, index_video


def decord_reader() -> Callable[..., Iterator[np.ndarray]]:
    """Return a decord-based replacement for `read_frames`."""
    if importlib.util.find_spec("decord") is None:
        raise UserError("decord is not installed. Run `pip install decord`, or use --decoder pyav.")
    return _read_frames


def _looks_alike(frame: np.ndarray, other: np.ndarray) -> bool:
    """Allow for the decoders' different rounding in converting colours."""
    if frame.shape != other.shape:
        return False
    return np.abs(frame - other.astype(int)).mean() <= 2


def _read_frames(
    path: Path, start: int, stop: int, step: int = 1, index: VideoIndex | None = None
) -> Iterator[np.ndarray]:
    """Read frames with decord.

    It trusts timestamps, so its frame count, order and first frame are checked against PyAV.
    """
    import decord

    index = index_video(path)  # The checksum rows hold the timestamps in display order.
    first = next(read_frames(path, start, start + 1, index=index))
    remedy = "Use --decoder pyav."
    try:
        video = decord.VideoReader(str(path.absolute()), num_threads=1)
        has_ordered_times = index.times is not None and (np.diff(index.checksums[:, 0]) >= 0).all()
        if len(video) != index.frames or not has_ordered_times:
            raise UserError(f"decord would misplace the frames of {path}. {remedy}")
        for number in range(start, stop, step):
            frame = video[number].asnumpy()
            if number == start and not _looks_alike(frame, first):
                raise UserError(f"decord shows frame {number} of {path} otherwise than a player does. {remedy}")
            yield frame
    except (decord.DECORDError, RuntimeError) as error:
        raise UserError(f"decord cannot read {path}; it knows no AV1, for one. {remedy}") from error
