"""Frame n is the nth that a plain decode shows, from any start, however the file was encoded, cut or copied."""

import io
import struct
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from litloom.datamodules.formats import video_files
from litloom.datamodules.formats.video_files import read_frames, write_video
from litloom.datamodules.formats.video_index import index_video
from support.data import decode_video, encode_video, marked_frame, read_mark

CONTAINERS = {
    "libx264": ["mp4", "mkv", "ts", "avi", "flv", "mov"],
    "libx265": ["mp4", "mkv", "ts"],
    "mpeg4": ["mp4", "avi", "mkv"],
    "mpeg2video": ["ts", "mpg", "mkv"],
    "libvpx": ["webm"],
    "libvpx-vp9": ["webm", "mp4"],
    "libsvtav1": ["mp4", "mkv"],
    "mjpeg": ["avi", "mov"],
}
KINDS = [(codec, suffix) for codec, suffixes in CONTAINERS.items() for suffix in suffixes]


def plain_decode(path):
    """As the ffmpeg command does, which passes over packets that it cannot decode."""
    frames = []
    with av.open(str(path)) as container:
        for packet in container.demux(container.streams.best("video")):
            with suppress(av.InvalidDataError):
                frames += [frame.to_ndarray(format="rgb24", threads=1) for frame in packet.decode()]
    return np.stack(frames)


def encode(path, codec, rng, first=0):
    group, b_frames, is_open = (int(rng.choice(values)) for values in ([2, 5, 12], [0, 2, 3], [0, 1]))
    refresh = ":intra-refresh=1" if rng.random() < 0.15 else ""
    options = {
        "libx264": {"x264-params": f"bframes={b_frames}:open-gop={is_open}:scenecut=0:b-adapt=0{refresh}"},
        "libx265": {"x265-params": f"bframes={b_frames}:open-gop={is_open}:scenecut=0:log-level=none:pools=none"},
        "mpeg4": {"bf": str(b_frames)},
        "mpeg2video": {"bf": str(b_frames)},
    }.get(codec, {})
    rates = [25, Fraction(30000, 1001)] if codec == "mpeg2video" else [10, 30, Fraction(30000, 1001), 60]
    frames = [marked_frame(0, first + n, height=64, width=96) for n in range(36)]
    pixels = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    return encode_video(path, frames, codec, rates[rng.integers(len(rates))], pixels, g=str(group), **options)


def copy(source, change):
    """Copy the packets without decoding them, as `change` returns them."""
    path = source.with_stem("copy")
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
        for packet in change([packet for packet in old.demux(video=0) if packet.size]):
            packet.stream = stream
            new.mux(packet)
    return path


def cut_at_a_keyframe(packets):
    return packets[[n for n, packet in enumerate(packets) if packet.is_keyframe][:2][-1] :]


def cut_by_an_edit_list(packets):
    start = sorted(packet.pts for packet in packets)[7]
    for packet in packets:
        packet.pts, packet.dts = packet.pts - start, packet.dts - start
    return packets


def stamped_in_decode_order(packets):
    for packet, time in zip(packets, sorted(packet.pts for packet in packets), strict=True):
        packet.pts = packet.dts = time
    return packets


def variants(path, codec, rng):
    yield "as encoded", path
    if path.suffix in (".ts", ".mpg"):
        data = path.read_bytes()
        other = encode(path.with_stem("other"), codec, rng, first=50).read_bytes()
        unit = 188 if path.suffix == ".ts" else 2048
        for name, content in {
            "joined": data + other,
            "cut by bytes": (data + other)[len(data) // 3 // unit * unit :],
        }.items():
            path.with_stem(name).write_bytes(content)
            yield name, path.with_stem(name)
    if path.suffix == ".mpg":
        return
    yield "cut at a keyframe", copy(path, cut_at_a_keyframe)
    if path.suffix in (".mp4", ".mov"):
        yield "cut by an edit list", copy(path, cut_by_an_edit_list)
    if path.suffix != ".avi":
        yield "stamped in decode order", copy(path, stamped_in_decode_order)
        yield "both", copy(path, lambda packets: stamped_in_decode_order(cut_at_a_keyframe(packets)))
    if codec in ("libx264", "libx265"):
        yield "cut between keyframes", copy(path, lambda packets: packets[3:])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
@pytest.mark.parametrize(("codec", "suffix"), KINDS)
def test_any_window_equals_a_plain_decode(codec, suffix, seed):
    rng = np.random.default_rng([seed, KINDS.index((codec, suffix))])
    for name, path in variants(encode(Path(f"é:a.{suffix}").absolute(), codec, rng), codec, rng):
        whole = plain_decode(path)
        assert index_video(path).frames == len(whole), name
        for start in range(len(whole)) if seed else sorted({0, len(whole) - 1, *rng.integers(len(whole), size=8)}):
            stop, step = min(len(whole), start + rng.integers(1, 7)), rng.integers(1, 3)
            assert np.array_equal(list(read_frames(path, start, stop, step)), whole[start:stop:step]), (name, start)


@pytest.mark.parametrize("suffix", ["mp4", "ts", "mkv", "avi"])
def test_a_late_window_decodes_only_from_its_keyframe(suffix, monkeypatch):
    path = encode_video(f"a.{suffix}", [marked_frame(0, n) for n in range(120)]).absolute()
    index, decode, packets = index_video(path), video_files.decode, []

    def counting(stream, given, first=0):
        return decode(stream, (packets.append(packet) or packet for packet in given), first)

    monkeypatch.setattr(video_files, "decode", counting)
    assert [read_mark(frame)[1] for frame in read_frames(path, 100, 103, index=index)] == [100, 101, 102]
    assert len(packets) < 16


def test_a_cover_picture_before_the_video_is_passed_over():
    path, cover = encode_video("a.mp4", [marked_frame(0, n) for n in range(9)]), io.BytesIO()
    Image.fromarray(marked_frame(7, 77)).save(cover, "JPEG")

    def box(kind, body):
        return struct.pack(">I", 8 + len(body)) + kind + body

    art = box(b"ilst", box(b"covr", box(b"data", struct.pack(">II", 13, 0) + cover.getvalue())))
    tags = box(b"udta", box(b"meta", bytes(4) + box(b"hdlr", bytes(8) + b"mdirappl" + bytes(9)) + art))
    before, _, movie = path.read_bytes().rpartition(b"moov")
    header = int.from_bytes(movie[:4])
    path.write_bytes(before[:-4] + box(b"moov", movie[:header] + tags + movie[header:]))
    assert [read_mark(frame)[1] for frame in read_frames(path, 0, index_video(path).frames)] == list(range(9))


def test_a_colon_in_a_relative_path_is_no_protocol():
    write_video(Path("2026-12-25T20:55/o.mp4"), [marked_frame(0, 0)] * 3, 10)
    assert len(decode_video(Path("2026-12-25T20:55/o.mp4").absolute())) == 3
