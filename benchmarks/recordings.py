"""Writing episodes of a true simulator as a LeRobot v2.1 data set, and reading one back whole."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from true_tasks import CAMERA, STATE, Task

from litloom.datamodules.formats.video_files import writing_video
from litloom.datamodules.sources import LeRobotSet

Episode = dict[str, np.ndarray]
DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"


def record(task: Task, act: Callable[[], np.ndarray], rows: int) -> Episode:
    """Record a task that has just been reset."""
    steps = []
    for _ in range(rows):
        observation = task.observe()
        action = act()
        reward, success = task.step(action)
        steps.append({**observation, "action": action, "next.reward": np.float32(reward), "next.success": success})
    return {key: np.stack([step[key] for step in steps]) for key in steps[0]}


def write_episodes(root: Path, episodes: Iterable[Episode], fps: int, task: str) -> None:
    """Write info.json last, so that a data set which has one is whole."""
    listed = []
    for number, episode in enumerate(episodes):
        place = {"episode_chunk": 0, "episode_index": number, "video_key": CAMERA}
        with writing_video(root / VIDEO_PATH.format(**place), fps) as add_frame:
            for picture in episode[CAMERA]:
                add_frame(picture)
        rows = np.arange(len(episode[CAMERA]))
        columns = {key: list(values) for key, values in episode.items() if key != CAMERA}
        columns |= {"timestamp": rows / fps, "frame_index": rows, "episode_index": np.full_like(rows, number)}
        columns["task_index"] = np.zeros_like(rows)
        path = root / DATA_PATH.format(**place)
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path)
        listed.append({"episode_index": number, "tasks": [task], "length": len(rows)})

    features = {}
    for key, values in episode.items():
        dtype = "video" if key == CAMERA else str(values.dtype)
        features[key] = {"dtype": dtype, "shape": values.shape[1:] or [1], "names": None}
    info = {"codebase_version": "v2.1", "fps": fps, "chunks_size": 1000, "total_episodes": len(listed)}
    info |= {"data_path": DATA_PATH, "video_path": VIDEO_PATH, "features": features}
    (root / "meta").mkdir(exist_ok=True)
    (root / "meta/episodes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in listed))
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": task}) + "\n")
    (root / "meta/info.json").write_text(json.dumps(info))


def read_episodes(root: Path) -> list[Episode]:
    source = LeRobotSet(root)
    episodes = []
    for number, length in source.lengths.items():
        episode = {key: source.numbers(number, [key]).astype(np.float32) for key in (STATE, "action")}
        episode[CAMERA] = np.stack(list(source.frames(number, CAMERA, 0, length)))
        episodes.append(episode)
    return episodes
