"""Reading exact runs of frames from a video file, and writing one that a browser plays."""

import hashlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from ..lit_models.core.atomic import atomic_write
from ..lit_models.core.checkpoint import require_real_file
from ..lit_models.core.errors import UserError

_SUFFIXES = "mp4 m4v mov 3gp mkv webm avi mpg mpeg ts mts m2ts flv wmv ogv gif mxf y4m"
VIDEO_SUFFIXES = frozenset(f".{suffix}" for suffix in _SUFFIXES.split())
# FFmpeg would also render a text file as video, and follow a playlist to other files and hosts.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,gif,ivf,nut,mxf,yuv4mpegpipe"
INDEXING_THREADS = 8
"""Not the number of cores: on a network disk they mostly wait."""
_DEMUXING = threading.Lock()
"""PyAV gives up the GIL for each packet. Threads that all pass it back and forth take twice as long as one."""

Item = TypeVar("Item")
Result = TypeVar("Result")


class VideoIndex(NamedTuple):
    """A file's frames in the order shown, from its packets alone.

    Attributes:
        fps: The mean frame rate.
        frames: How many there are.
        times: Each frame's presentation time in the stream's units, or None where the file does not give them.
        checksums: A checksum of each frame's packet.
        pixel_aspect: A stored pixel's width over its height.
    """

    fps: float
    frames: int
    times: np.ndarray | None
    checksums: np.ndarray
    pixel_aspect: float


@contextmanager
def _open(path: Path) -> Iterator[InputContainer]:
    require_real_file(path)
    try:
        options = {"format_whitelist": _CONTAINERS}
        with av.open(str(path.absolute()), container_options=options, metadata_errors="ignore") as container:
            if not container.streams.video:
                raise UserError(f"{path} is not a video: it has no picture stream. Give a video file.")
            yield container
    except av.FFmpegError as error:
        raise UserError(f"{path} is not a video, or is damaged ({error.strerror}). Replace or remove it.") from error


def version_of(path: Path) -> tuple[int, int]:
    """The size and the time of a file that must be there, as the key to what is remembered of it."""
    require_real_file(path)
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def index_video(path: Path, checksums: bool = True) -> VideoIndex:
    """Without `checksums` they are all 0."""
    return _index(path, *version_of(path), checksums)


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` in threads, for opening many files. Only a few wait at a time, so that Ctrl-C takes effect at once."""
    with ThreadPoolExecutor(INDEXING_THREADS) as threads:
        waiting: deque[Future[Result]] = deque()
        for item in items:
            waiting.append(threads.submit(work, item))
            if len(waiting) > 4 * INDEXING_THREADS:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _checksum(packet: Any) -> int:
    return int.from_bytes(hashlib.sha1(packet, usedforsecurity=False).digest()[:7])


def _element_size(file: BinaryIO) -> int:
    """Pass a top-level Matroska element's id, and read its size (RFC 8794). One that was left open counts as 0."""
    first = file.read(5)[4:]
    width = 9 - int.from_bytes(first).bit_length()
    unknown = 2 ** (7 * width) - 1
    size = int.from_bytes(first + file.read(width - 1)) & unknown
    return 0 if size == unknown else size


def _declared_size(path: Path, container: InputContainer) -> int:
    """The fewest bytes that the file must have, by its own account. FFmpeg takes an early end for the real one."""
    kind = container.format.name.partition(",")[0]
    if kind == "mov":
        entries = container.streams.video[0].index_entries
        return entries[len(entries) - 1].pos + entries[len(entries) - 1].size if len(entries) else 0
    with path.open("rb") as file:
        if kind == "matroska":
            file.seek(_element_size(file), os.SEEK_CUR)
            is_segment = file.peek(4).startswith(b"\x18\x53\x80\x67")
            return _element_size(file) + file.tell() if is_segment else 0
        if kind == "avi":
            size = int.from_bytes(file.read(8)[4:], "little")
            return 0 if size == 2**32 - 1 else size
    return 0


@lru_cache(maxsize=1024)
def _index(path: Path, size: int, modified: int, checksums: bool) -> VideoIndex:
    with _open(path) as container, _DEMUXING:
        stream = container.streams.video[0]
        shown = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
        packets = [(packet.pts, _checksum(packet) if checksums else 0) for packet in shown]
        if (declared := _declared_size(path, container)) > size:
            promised = stream.frames or round((container.duration or 0) / av.time_base * (stream.average_rate or 0))
            raise UserError(
                f"{path} is cut short: it has {size:,} of at least {declared:,} bytes, and {len(packets):,} of "
                f"{f'about {promised:,}' if promised else 'its'} frames. Get a whole copy, or keep what is there with "
                "`ffmpeg -i CUT -c copy WHOLE`."
            )
        fps, tick = float(stream.average_rate or stream.guessed_rate or 0), float(stream.time_base or 0)
        aspect = float(stream.sample_aspect_ratio or 1)
        reorders = stream.codec_context.has_b_frames and container.format.name in ("avi", "asf")
    if not packets:
        raise UserError(f"{path} is a video without frames. Replace or remove it.")
    timed = all(time is not None for time, _ in packets)
    # AVI and ASF store no presentation times. FFmpeg numbers the packets, which is wrong where frames are reordered.
    timed = timed and not (reorders and packets == sorted(packets))
    if timed:
        packets.sort()
    times = np.array([time for time, _ in packets]) if timed else None
    # Matroska's rate is only what its header says. It is kept where the times bear it out, since they are rounded.
    if (
        times is not None
        and (seconds := float(times[-1] - times[0]) * tick)
        and abs(seconds * fps - (len(times) - 1)) > 1
    ):
        fps = (len(times) - 1) / seconds
    return VideoIndex(fps, len(packets), times, np.array([checksum for _, checksum in packets]), aspect)


def read_frames(
    path: Path, start: int, stop: int, step: int = 1, index: VideoIndex | None = None
) -> Iterator[np.ndarray]:
    """Decode frames `range(start, stop, step)` from the keyframe before them, as a player shows them: uint8 [H,W,3]."""
    index = index or index_video(path)
    # A converter of our own: `to_ndarray(format=...)` keeps a hidden threaded one, which hangs after a fork.
    reformatter = VideoReformatter()
    position = start
    for frame in islice(_decode_from(path, index, start), stop - start):
        if frame.is_corrupt:
            raise UserError(f"{path} is damaged at frame {position}. Replace it.")
        if (position - start) % step == 0:
            width = max(1, round(frame.width * index.pixel_aspect))
            yield _upright(reformatter.reformat(frame, width, format="rgb24", threads=1).to_ndarray(), frame)
        position += 1
    if position < stop:
        raise UserError(f"{path} is damaged: only {position} of its {index.frames} frames decode. Replace it.")


def _upright(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Apply the display matrix, by which phones record a turn or a mirror image."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    # A stored pixel (x, y) is shown at (a·x + c·y, b·x + d·y).
    (a, b), (c, d) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1].copy()


def _decode_from(path: Path, index: VideoIndex, start: int) -> Iterator[av.VideoFrame]:
    if index.times is not None and 0 < start < index.frames:
        target = int(index.times[start])
        with _open(path) as container:
            container.seek(target, stream=container.streams.video[0])
            frames = _frames_from(container, target)
            first = next(frames, None)
            if first is not None and first.pts == target:
                yield from chain([first], frames)
                return
    # Some containers seek past the frame asked for. Counting from the start is always right.
    with _open(path) as container:
        yield from islice(container.decode(video=0), start, None)


def _frames_from(container: InputContainer, target: int) -> Iterator[av.VideoFrame]:
    """On the way to the time `target`, leave out the frames that no other one is predicted from."""
    stream = container.streams.video[0]
    # Other decoders take the setting only as they open, or drop frames that are needed.
    may_skip = stream.codec_context.name == "h264"
    for packet in container.demux(stream):
        if may_skip:
            stream.codec_context.skip_frame = "NONREF" if packet.pts is not None and packet.pts < target else "DEFAULT"
        yield from (frame for frame in packet.decode() if frame.pts is None or frame.pts >= target)


@contextmanager
def writing_video(path: Path, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that adds an RGB uint8 frame [H,W,3] to an H.264 mp4 as browsers need it."""
    reformatter = VideoReformatter()
    # faststart moves the index to the front, for which FFmpeg reopens the file by its name.
    with atomic_write(path) as file, av.open(file.name, "w", "mp4", {"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "12"})
        stream.pix_fmt = "yuv420p"
        # Say that the colours are BT.601, which is how they are converted; players guess otherwise from the size.
        stream.codec_context.colorspace = 6

        def add(pixels: np.ndarray) -> None:
            even = np.pad(pixels, ((0, len(pixels) % 2), (0, pixels.shape[1] % 2), (0, 0)), mode="edge")
            if not stream.codec_context.is_open:
                stream.height, stream.width = even.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(even), format="rgb24")
            container.mux(stream.encode(reformatter.reformat(frame, format="yuv420p", threads=1)))

        yield add
        container.mux(stream.encode())


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float) -> int:
    """Stream frames into an mp4, and return their number."""
    count = 0
    with writing_video(path, fps) as add:
        for count, pixels in enumerate(frames, 1):  # noqa: B007
            add(pixels)
    return count
