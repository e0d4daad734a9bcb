"""Frame-accurate video reading, and writing mp4 files that browsers can play."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

import av
import numpy as np
from av.container import InputContainer
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from ...lit_models.core.errors import UserError
from ...lit_models.core.io.atomic import atomic_write
from .video_index import Keyframe, VideoIndex, decode, index_video, open_video, packets_of

_SUFFIXES = "mp4 m4v mov 3gp mkv webm avi mpg mpeg ts mts m2ts flv wmv ogv gif mxf y4m"
VIDEO_SUFFIXES = frozenset(f".{suffix}" for suffix in _SUFFIXES.split())
INDEXING_THREADS = 8
"""This is independent of the core count, because on a network disk the threads mostly wait for I/O."""
REORDERED_FRAMES = 16
"""The most frames that H.264 can show before a keyframe that they follow in the file."""

Item = TypeVar("Item")
Result = TypeVar("Result")


class _NotAsIndexed(Exception):
    """The decoded frame is not the one that the index lists at this position."""


def thread_map(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """A threaded `map` for opening many files.

    `Executor.map` queues every task at once, so that Ctrl-C would wait for them all. This queues only a few at a time.
    """
    with ThreadPoolExecutor(INDEXING_THREADS) as threads:
        waiting: deque[Future[Result]] = deque()
        for item in items:
            waiting.append(threads.submit(work, item))
            if len(waiting) > 4 * INDEXING_THREADS:
                yield waiting.popleft().result()
        for future in waiting:
            yield future.result()


def read_frames(
    path: Path, start: int, stop: int, step: int = 1, index: VideoIndex | None = None
) -> Iterator[np.ndarray]:
    """Yield frames `range(start, stop, step)` as displayed, uint8 [H,W,3], decoding from the preceding keyframe."""
    if index is None:
        index = index_video(path)
    if stop > index.frames:
        raise UserError(f"{path} has {index.frames} frames, and frame {stop - 1} was asked for. Replace it.")
    # Use our own converter: `to_ndarray(format=...)` keeps a hidden threaded one, which hangs after a fork.
    reformatter = VideoReformatter()
    frames = islice(_frames_from(path, index, start), stop - start)
    for position, frame in enumerate(frames, start):
        if frame.is_corrupt:
            raise UserError(f"{path} is damaged at frame {position}. Replace it.")
        if (position - start) % step == 0:
            width = max(1, round(frame.width * index.pixel_aspect))
            rgb = reformatter.reformat(frame, width, format="rgb24", threads=1)
            yield _upright(rgb.to_ndarray(), frame)


def _upright(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Apply the display matrix, in which phones record rotation and mirroring."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    # A stored pixel (x, y) is shown at (a·x + c·y, b·x + d·y).
    a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
    if abs(b) > abs(a):  # A quarter turn.
        pixels = pixels.swapaxes(0, 1)
        flips_rows = b < 0
        flips_columns = c < 0
    else:
        flips_rows = d < 0
        flips_columns = a < 0
    if flips_rows:
        pixels = pixels[::-1]
    if flips_columns:
        pixels = pixels[:, ::-1]
    return pixels.copy()


def _frames_from(path: Path, index: VideoIndex, start: int) -> Iterator[av.VideoFrame]:
    """Yield frames from `start` on, checked against the index. After a mismatch, retry from the same frame."""
    for used, keyframe in _attempts(path, index, start):
        try:
            for frame in _checked_frames(path, used, keyframe, start):
                yield frame
                start += 1
            return
        except _NotAsIndexed:
            continue
    raise UserError(f"{path} changed while it was read, or is damaged at frame {start}. Replace it.")


def _attempts(path: Path, index: VideoIndex, start: int) -> Iterator[tuple[VideoIndex, Keyframe | None]]:
    """Yield (index, keyframe) pairs to try decoding from. A keyframe of None is the start of the file.

    First come the two nearest preceding keyframes, then those of an index rebuilt by decoding, and last the start.
    """

    keyframes = _nearest_keyframes(index, start)
    for keyframe in keyframes:
        yield index, keyframe
    if len(keyframes) < 2:
        yield index, None

    decoded = index_video(path, checksums=False, by_decoding=True)
    if decoded.frames != index.frames:
        raise UserError(
            f"{path} is damaged: {decoded.frames} frames decode, and its packets promise {index.frames}. "
            "Replace it, or encode it again."
        )
    for keyframe in _nearest_keyframes(decoded, start):
        yield decoded, keyframe
    yield decoded, None


def _nearest_keyframes(index: VideoIndex, frame: int) -> list[Keyframe]:
    """Return up to two keyframes at or before a frame, the nearest first. The file's first frame needs no seek."""
    count = index.keyframes[:, 0].searchsorted(frame, side="right")
    last_two = index.keyframes[max(0, count - 2) : count]
    keyframes = [Keyframe._make(row) for row in reversed(last_two.tolist())]
    return [keyframe for keyframe in keyframes if keyframe.frame > 0]


def _checked_frames(path: Path, index: VideoIndex, keyframe: Keyframe | None, start: int) -> Iterator[av.VideoFrame]:
    expected = index.packets
    with open_video(path) as (container, stream):
        if keyframe is None:
            packets = packets_of(container, stream)
            position = 0
            first_packet = 0
        else:
            packets = _seek(container, stream, keyframe)
            position = keyframe.frame
            first_packet = int(expected[position])
        # Skipped frames are not checked, so skip only if the timestamps are seen to reflect B-frame reordering.
        # Decoders other than H.264's take the setting only as they open, or drop frames that are needed.
        passed = expected[position:start]
        skips = stream.codec_context.name == "h264" and bool((np.diff(passed) < 0).any())
        if skips:
            packets = _skipping(stream, packets, first_packet, set(passed.tolist()))
        frames = decode(stream, packets, first_packet)
        if keyframe is not None:
            frames = _from_keyframe(frames, expected[position : position + 2].tolist(), skips)
        for frame in frames:
            while skips and position < start and frame.pts != expected[position]:
                position += 1
            if position == len(expected) or (frame.pts or 0) != expected[position]:
                raise _NotAsIndexed
            if position >= start:
                yield frame
            position += 1
    if position < len(expected):
        raise _NotAsIndexed


def _seek(container: InputContainer, stream: av.VideoStream, keyframe: Keyframe) -> Iterator[av.Packet]:
    """Seek to the keyframe's packet, and return the packets from there on."""
    try:
        if container.format.name in ("mpegts", "mpeg"):  # They have no index, and their clocks may restart.
            container.seek(keyframe.pos, unsupported_byte_offset=True)
        else:
            container.seek(keyframe.seek_time, stream=stream)
    except av.FFmpegError:
        raise _NotAsIndexed from None
    packets = packets_of(container, stream)
    for packet in packets:
        if packet.pos == keyframe.pos and packet.size == keyframe.size:
            return chain([packet], packets)
        if packet.pos is not None and packet.pos > keyframe.pos:
            break
    raise _NotAsIndexed


def _skipping(
    stream: av.VideoStream, packets: Iterable[av.Packet], first: int, passed: set[int]
) -> Iterator[av.Packet]:
    """Make the decoder skip the non-reference frames among the `passed` packets."""
    for number, packet in enumerate(packets, first):
        stream.codec_context.skip_frame = "NONREF" if number in passed else "DEFAULT"
        yield packet


def _from_keyframe(frames: Iterator[av.VideoFrame], expected: list[int], skips: bool) -> Iterator[av.VideoFrame]:
    """Check that the keyframe is an intra frame. The next frame reveals whether earlier B-frames were miscounted."""
    for keyframe in islice(frames, REORDERED_FRAMES + 1):
        if keyframe.pts == expected[0]:
            break
    else:
        raise _NotAsIndexed
    if keyframe.pict_type != PictureType.I and not keyframe.key_frame:
        raise _NotAsIndexed
    following = list(islice(frames, 1))
    if not skips and [frame.pts for frame in following] != expected[1:]:
        raise _NotAsIndexed
    return chain([keyframe], following, frames)


QUICKLY_ENCODED_AREA = 256 * 384
"""Larger frames get a faster preset of the encoder, since the default would take longer than drawing them."""
H264_OPTIONS = {"crf": "12", "x264-params": "cpu-independent=1"}
"""Without `cpu-independent`, what x264 writes on a processor with AVX-512 depends on uninitialised memory."""


@contextmanager
def writing_video(path: Path, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends an RGB uint8 frame [H,W,3] to an H.264 mp4 that browsers can play."""
    reformatter = VideoReformatter()
    # faststart moves the index to the front, for which FFmpeg reopens the file by its name.
    # The path is absolute, since FFmpeg reads a colon in a relative path as a protocol prefix.
    with atomic_write(path.absolute()) as file, av.open(file.name, "w", "mp4", {"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), dict(H264_OPTIONS))
        stream.pix_fmt = "yuv420p"
        # Tag the colours as BT.601, which the conversion uses. Players would otherwise guess from the frame size.
        stream.codec_context.colorspace = 6

        def add(pixels: np.ndarray) -> None:
            height, width, _ = pixels.shape
            even = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
            if not stream.codec_context.is_open:
                stream.height, stream.width = even.shape[:2]
                if height * width > QUICKLY_ENCODED_AREA:
                    stream.options = {**stream.options, "preset": "veryfast"}
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(even), format="rgb24")
            yuv = reformatter.reformat(frame, format="yuv420p", threads=1)
            container.mux(stream.encode(yuv))

        yield add
        container.mux(stream.encode())


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float) -> int:
    """Stream frames into an mp4, and return their number."""
    count = 0
    with writing_video(path, fps) as add:
        for pixels in frames:
            add(pixels)
            count += 1
    return count
