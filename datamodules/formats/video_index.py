"""An index of a video file's frames. Frame n is the nth frame obtained by decoding the file from its start."""

import hashlib
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from av.container import InputContainer

from ...lit_models.core.errors import UserError
from ...lit_models.core.io.checkpoint import require_real_file

# A whitelist, since FFmpeg would also render a text file as video, and follow a playlist to other files and hosts.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,gif,ivf,nut,mxf,yuv4mpegpipe"
_DEMUXING = threading.Lock()
"""Serialises demuxing. PyAV releases the GIL for each packet, so competing threads take twice as long as one."""
PROBED_PACKETS = 32
"""The maximum number of packets decoded to check that the timestamps give the display order."""
NOT_CODED_BYTES = 7
"""An MPEG-4 packet of at most this size holds no picture."""


class Keyframe(NamedTuple):
    """A keyframe's number, the byte position and size of its packet, and the time to seek to."""

    frame: int
    pos: int
    size: int
    seek_time: int


class VideoIndex(NamedTuple):
    """A file's frames in display order. Packets are numbered in storage order, not counting empty ones.

    Attributes:
        fps: The mean frame rate.
        pixel_aspect: A stored pixel's width over its height.
        packets: The number of each frame's packet.
        keyframes: A row for each `Keyframe` that a seek can find again.
        times: The frames' times in units of `tick`, ascending. None where the file has none, or its clock restarts.
        tick: The time base, in seconds.
        checksums: Rows of (timestamp, checksum), one for each frame's packet. Empty unless they were asked for.
    """

    fps: float
    pixel_aspect: float
    packets: np.ndarray
    keyframes: np.ndarray = np.zeros((0, 4), np.int64)
    times: np.ndarray | None = None
    tick: float = 0.0
    checksums: np.ndarray = np.zeros((0, 2), np.int64)

    @property
    def frames(self) -> int:
        return len(self.packets)

    def seconds(self) -> np.ndarray:
        """Return each frame's presentation time in seconds."""
        if self.times is None:
            return np.arange(self.frames) / (self.fps or 1)
        return self.times * self.tick

    def fingerprint(self, frames: np.ndarray | slice) -> bytes:
        """Return these frames' packet checksums, sorted by timestamp.

        Caches hash this, so the order must not change.
        """
        rows = self.checksums[frames]
        timestamps, checksums = rows.T
        order = np.lexsort((checksums, timestamps))
        return checksums[order].tobytes()


class _Packet(NamedTuple):
    pts: int | None
    dts: int | None
    pos: int | None
    size: int
    is_keyframe: bool
    is_discard: bool
    checksum: int


@contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Yield the container and the video stream that a player would show, ignoring cover art."""
    require_real_file(path)
    try:
        options = {"format_whitelist": _CONTAINERS}
        with av.open(str(path.absolute()), container_options=options, metadata_errors="ignore") as container:
            cover_art = av.stream.Disposition.attached_pic
            streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
            if not streams:
                raise UserError(f"{path} is not a video: it has no picture stream. Give a video file.")
            best = container.streams.best("video")
            stream = streams[0]
            for candidate in streams:
                if best is not None and candidate.index == best.index:
                    stream = candidate
            if stream.codec_context is None:
                raise UserError(f"{path} is in a codec that FFmpeg cannot decode. Convert it to H.264.")
            yield container, stream
    except av.FFmpegError as error:
        raise UserError(f"{path} is not a video, or is damaged ({error.strerror}). Replace or remove it.") from error


def packets_of(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    return (packet for packet in container.demux(stream) if packet.size)


def decode(stream: av.VideoStream, packets: Iterable[av.Packet], first: int = 0) -> Iterator[av.VideoFrame]:
    """Decode packets, numbering them from `first`. Each frame's `pts` is replaced by its packet's number."""
    shown = False
    for number, packet in enumerate(packets, first):
        packet.pts = number
        try:
            frames = stream.codec_context.decode(packet)
        except av.InvalidDataError:
            if shown:
                raise
            continue  # A file that was cut between two keyframes begins with packets that refer to lost ones.
        if frames:
            shown = True
        yield from frames
    yield from stream.codec_context.decode(None)


def size_and_mtime(path: Path) -> tuple[int, int]:
    """Return a file's size and modification time, for use as a cache key. The file must exist."""
    require_real_file(path)
    status = path.stat()
    return status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)  # A copy may keep its modification time.


def index_video(path: Path, checksums: bool = True, by_decoding: bool = False) -> VideoIndex:
    """Index a file from its packets. The whole file is decoded if they are unreliable, or with `by_decoding`."""
    size, modified = size_and_mtime(path)
    return _index(path, size, modified, checksums, by_decoding)


def _read_packets(
    container: InputContainer, stream: av.VideoStream, checksums: bool
) -> tuple[list[_Packet], list[av.Packet]]:
    """Return a description of every packet, and the first `PROBED_PACKETS` themselves."""
    packets = []
    first_packets: list[av.Packet] = []
    with _DEMUXING:
        for packet in packets_of(container, stream):
            checksum = _checksum(packet) if checksums else 0
            packets.append(
                _Packet(
                    packet.pts, packet.dts, packet.pos, packet.size, packet.is_keyframe, packet.is_discard, checksum
                )
            )
            if len(first_packets) < PROBED_PACKETS:
                first_packets.append(packet)
    return packets, first_packets


def _frame_rate(stated: float, times: np.ndarray, tick: float) -> float:
    """Matroska's frame rate comes from its header. Keep it if the timestamps agree, since those are rounded."""
    seconds = float(times[-1] - times[0]) * tick
    steps = len(times) - 1
    if seconds and abs(seconds * stated - steps) > 1:
        return steps / seconds
    return stated


@lru_cache(maxsize=1024)
def _index(path: Path, size: int, modified: int, checksums: bool, by_decoding: bool) -> VideoIndex:
    with open_video(path) as (container, stream):
        packets, first_packets = _read_packets(container, stream, checksums)
        _require_whole(path, stream, size, len(packets))
        fps = float(stream.average_rate or stream.guessed_rate or 0)
        tick = float(stream.time_base or 0)
        aspect = float(stream.sample_aspect_ratio or 1)
        stamped = all(packet.pts is not None for packet in packets)
        decoding_times = [packet.dts for packet in packets if packet.dts is not None]
        timed = stamped and all(earlier <= later for earlier, later in pairwise(decoding_times))
        if timed and not by_decoding:
            order = _order_by_time(stream, packets, first_packets)
        else:
            order = None
    if order is None:
        with open_video(path) as (container, stream):
            order = [frame.pts or 0 for frame in decode(stream, packets_of(container, stream))]
    if not order:
        raise UserError(f"{path} is a video without frames that decode. Replace or remove it.")

    if stamped:
        stamps = np.array([packets[number].pts for number in order], np.int64)
    else:
        stamps = np.array(order, np.int64)
    times = None
    if timed:
        times = np.sort(stamps)
        fps = _frame_rate(fps, times, tick)
    index = VideoIndex(fps, aspect, np.array(order, np.int32), _keyframes(packets, order), times, tick)
    if checksums:
        packet_checksums = [packets[number].checksum for number in order]
        index = index._replace(checksums=np.stack([stamps, packet_checksums], axis=1))
    return index


def _order_by_time(stream: av.VideoStream, packets: list[_Packet], first_packets: list[av.Packet]) -> list[int] | None:
    """Return the packet numbers sorted by timestamp, or None if decoding might give other frames or another order."""
    codec = stream.codec_context
    stored = [number for number, packet in enumerate(packets) if not packet.is_discard]
    order = sorted(stored, key=lambda number: packets[number].pts or 0)
    if codec.name == "vp8":  # It stores its hidden reference frames as packets of their own.
        return None
    if codec.name == "mpeg4" and any(packet.size <= NOT_CODED_BYTES for packet in packets):
        return None
    distinct_times = {packets[number].pts for number in order}
    if len(distinct_times) < len(order):
        return None
    # Decoding the first packets reveals a cut stream, separately stored fields, or B-frames stamped in storage order.
    count = 4 if codec.has_b_frames else 2
    if codec.has_b_frames and order == stored:
        count = PROBED_PACKETS
        if all(packet.is_keyframe for packet in packets[::2]):  # As in LeRobot's videos.
            count = 4
    try:
        shown = [frame.pts for frame in decode(stream, first_packets[:count])]
    except av.InvalidDataError:
        return None
    if shown == [number for number in order if number < count]:
        return order
    return None


def _keyframes(packets: list[_Packet], order: list[int]) -> np.ndarray:
    """List the seekable keyframes. A seek identifies a packet by position and size, so that pair must be unique."""
    occurrences = Counter((packet.pos, packet.size) for packet in packets)
    keyframes = []
    for frame, number in enumerate(order):
        packet = packets[number]
        if packet.is_keyframe and packet.pos and occurrences[packet.pos, packet.size] == 1:
            times = [time for time in (packet.pts, packet.dts) if time is not None]
            keyframes.append(Keyframe(frame, packet.pos, packet.size, seek_time=min(times, default=0)))
    return np.array(keyframes, np.int64).reshape(-1, 4)


def _checksum(packet: Any) -> int:
    return int.from_bytes(hashlib.sha1(packet, usedforsecurity=False).digest()[:7])


def _require_whole(path: Path, stream: av.VideoStream, size: int, packets: int) -> None:
    declared = _declared_size(path, stream)
    if declared <= size:
        return
    frames = stream.frames
    duration = getattr(stream.container, "duration", None)
    if not frames and duration and stream.average_rate:
        frames = round(duration / av.time_base * stream.average_rate)
    promised = f"about {frames:,}" if frames else "its"
    raise UserError(
        f"{path} is cut short: it has {size:,} of at least {declared:,} bytes, and {packets:,} of {promised} frames. "
        "Get a whole copy, or keep what is there with `ffmpeg -i CUT -c copy WHOLE`."
    )


def _element_size(file: BinaryIO) -> int:
    """Skip a top-level Matroska element's id and read its size (RFC 8794). An unknown size counts as 0."""
    first = file.read(5)[4:]
    width = 9 - int.from_bytes(first).bit_length()
    unknown = 2 ** (7 * width) - 1
    size = int.from_bytes(first + file.read(width - 1)) & unknown
    if size == unknown:
        return 0
    return size


def _declared_size(path: Path, stream: av.VideoStream) -> int:
    """Return the minimum file size that the container declares. FFmpeg does not report a truncated file."""
    kind = stream.container.format.name.partition(",")[0]
    if kind == "mov":
        entries = stream.index_entries
        if not len(entries):
            return 0
        last = entries[len(entries) - 1]
        return last.pos + last.size
    with path.open("rb") as file:
        if kind == "matroska":
            file.seek(_element_size(file), os.SEEK_CUR)
            is_segment = file.peek(4).startswith(b"\x18\x53\x80\x67")
            if not is_segment:
                return 0
            return _element_size(file) + file.tell()
        if kind == "avi":
            size = int.from_bytes(file.read(8)[4:], "little")
            if size == 2**32 - 1:
                return 0
            return size
    return 0
