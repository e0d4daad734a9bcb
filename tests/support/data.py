"""Small data sets on disk, in the real layouts, whose every frame and row says where it came from."""

import io
import json
import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from litloom.datamodules.formats.video_files import H264_OPTIONS

FPS = 30
CAMERA = "observation.images.top"
TASKS = ["pick the cube", "valid", "place the cube"]


def marked_frame(episode, frame, camera=0, height=32, width=48):
    """Black and white stripes that spell the three numbers in binary, and so survive any codec."""
    code = (camera << 10) | (episode << 7) | frame
    bits = np.array([(code >> bit) & 1 for bit in range(12)], np.uint8)
    return np.tile((255 * bits).repeat(width // 12)[None, :, None], (height, 1, 3))


def read_mark(pixels):
    """The (episode, frame, camera) of a marked frame [H,W,3], at any size."""
    columns = ((np.arange(12) + 0.5) * pixels.shape[1] / 12).astype(int)
    code = sum(int(value > 127) << bit for bit, value in enumerate(pixels[len(pixels) // 2, columns, 1]))
    return (code >> 7) & 7, code & 127, code >> 10


def encode_video(path, frames, codec="libx264", fps=FPS, pix_fmt="yuv420p", prepare=None, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if codec == "libx264":
        options.setdefault("x264-params", H264_OPTIONS["x264-params"])
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, fps, {"g": "7", **options})
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pix_fmt
        if prepare:
            prepare(stream)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")))
        container.mux(stream.encode())
    if codec == "libsvtav1" and hasattr(os, "sched_setscheduler"):
        # Run by root, this encoder gives its caller real-time priority, which starves every other process.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return path


def timed_video(path, frames, seconds):
    """A video whose frames have these presentation times."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    tick = Fraction(1, 90_000)
    with av.open(str(path), "w") as container:
        options = {"g": "7", "preset": "ultrafast", "qp": "10", "threads": "1"}
        stream = container.add_stream("libx264", FPS, options, height=32, width=48, time_base=tick)
        for pixels, time in zip(frames, seconds, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = round(time / tick)
            frame.time_base = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decode_video(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0)])


def actions(episode, length):
    """Row t is (episode, t, a constant)."""
    return np.stack([np.full(length, episode), np.arange(length), np.full(length, 7)], axis=1).astype(np.float32)


def _png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": "frame.png"}


def _write_parquet(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=9)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def edit_info(root, **changes):
    path = Path(root, "meta/info.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def lerobot(
    root, version="v2.1", lengths=(13, 17, 10), cameras=(CAMERA,), codec="libx264", picture=marked_frame, acts=actions
):
    """In v3.0 two episodes share a data file and three a video, so that the two numberings differ."""
    root, shared, pictures = Path(root), version == "v3.0", codec == "png"
    (root / "meta").mkdir(parents=True, exist_ok=True)
    features = {camera: {"dtype": "image" if pictures else "video", "shape": [3, 32, 48]} for camera in cameras}
    features |= {"action": {"dtype": "float32", "shape": [3]}, "observation.state": {"dtype": "float32", "shape": [3]}}
    if shared:
        data_path = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        video_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    else:
        data_path = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2, "total_episodes": 99, "features": features}
    (root / "meta/info.json").write_text(
        json.dumps(info | {"data_path": data_path, "video_path": video_path}, indent=1)
    )

    tables, videos, clocks, rows = {}, {}, {}, []
    for episode, length in enumerate(lengths):
        task = 2 * (episode % 2)
        columns = {
            "action": acts(episode, length).tolist(),
            "observation.state": (-acts(episode, length)).tolist(),
            "episode_index": [episode] * length,
            "frame_index": list(range(length)),
            "task_index": [task] * length,
        }
        row = {"episode_index": episode, "tasks": [TASKS[task]], "length": length}
        place = {"episode_index": episode, "episode_chunk": episode // 2, "chunk_index": 0}
        for number, camera in enumerate(cameras):
            frames = [picture(episode, frame, number) for frame in range(length)]
            if pictures:
                columns[camera] = [_png(pixels) for pixels in frames]
                continue
            path = root / video_path.format(**place, video_key=camera, file_index=episode // 3)
            videos.setdefault(path, []).extend(frames)
            begin = clocks.get(path, np.float32(0))
            clocks[path] = begin + np.float32(length / FPS)
            times = {
                "chunk_index": 0,
                "file_index": episode // 3,
                "from_timestamp": float(begin),
                "to_timestamp": float(clocks[path]),
            }
            row |= {f"videos/{camera}/{key}": value for key, value in times.items() if shared}
        tables.setdefault(root / data_path.format(**place, file_index=episode // 2), []).append(pa.table(columns))
        rows.append(row | ({"data/chunk_index": 0, "data/file_index": episode // 2} if shared else {}))
    for path, parts in tables.items():
        _write_parquet(path, pa.concat_tables(parts))
    for path, frames in videos.items():
        encode_video(path, frames, codec)
    if shared:
        _write_parquet(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(rows[:1]))
        if rows[1:]:
            _write_parquet(root / "meta/episodes/chunk-000/file-001.parquet", pa.Table.from_pylist(rows[1:]))
        _write_parquet(root / "meta/tasks.parquet", pa.table({"task_index": [0, 1, 2], "__index_level_0__": TASKS}))
    else:
        write_lines(root / "meta/episodes.jsonl", rows)
        write_lines(root / "meta/tasks.jsonl", [{"task_index": n, "task": task} for n, task in enumerate(TASKS)])
    return root


def rewrite_parquet(pattern_root, pattern, change):
    for path in Path(pattern_root).glob(pattern):
        pq.write_table(change(pq.read_table(path)), path)
