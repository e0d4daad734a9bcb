"""In randomly damaged LeRobot sets, each row gets its own frame or its episode is refused."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from litloom.datamodules.sources import LeRobotSet
from litloom.lit_models import UserError
from support.data import FPS, marked_frame, read_mark, timed_video, write_lines

EPISODES = 3
FOREIGN = 7
"""The episode that an extra frame shows."""
LAYOUTS = ["own files", "times from the video", "times from the rows", "inclusive ends", "no times"]
DAMAGE = ["none", "lost in a gap", "lost", "doubled", "doubled in place", "extra", "no video", "rows dropped"]
FRAME_INDEX = ["from 0", "from 0", "from 1", "absent", "constant", "restarts"]
TIMESTAMPS = ["exact", "exact", "absent", "wall clock", "since 1970", "milliseconds"]


@dataclass
class Case:
    layout: str
    rate: int
    damage: str
    place: str
    count: int
    victim: int
    frame_index: str
    timestamps: str
    lengths: list[int]

    @classmethod
    def drawn(cls, rng):
        case = cls(
            layout=str(rng.choice(LAYOUTS)),
            rate=int(rng.choice([FPS] * 8 + [10, 15, 20, 25, 45, 60])),
            damage=str(rng.choice(DAMAGE)),
            place=str(rng.choice(["start", "middle", "end"])),
            count=int(rng.choice([1, 1, 2, 3])),
            victim=int(rng.integers(EPISODES)),
            frame_index=str(rng.choice(FRAME_INDEX)),
            timestamps=str(rng.choice(TIMESTAMPS)),
            lengths=rng.choice([12, 18, 24], EPISODES).tolist(),
        )
        if case.damage == "rows dropped":  # Something must say which rows are left.
            case.frame_index = "from 0"
        return case

    @property
    def table_follows_video(self):
        return self.layout in ("own files", "times from the video", "inclusive ends")

    def leaves_no_trace(self, cut):
        """The manual's limit: the episode's video looks whole, or as if it had only stopped early or late."""
        if self.rate != FPS and len(camera(self, self.victim)[0]) == self.lengths[self.victim]:
            return True
        if not self.table_follows_video or self.place == "end":
            return False
        if self.damage in ("doubled", "extra"):
            return True
        lost = self.damage == "lost" or (self.damage == "lost in a gap" and self.hides_gap_at_start)
        return lost and (cut or self.rate != FPS)

    @property
    def hides_gap_at_start(self):
        return self.place == "start" and self.layout == "own files" and self.rate > FPS

    def position(self, length):
        return {"start": 0, "middle": length // 2, "end": length - self.count}[self.place]


def camera(case, episode):
    """Return an episode's frames as (episode, number), and their times and its duration in camera steps."""
    count = -(-case.lengths[episode] * case.rate // FPS)
    marks = [(episode, number) for number in range(count)]
    steps = list(range(count))
    if episode != case.victim:
        return marks, steps, count
    at = case.position(count)
    if case.damage == "no video":
        return [], [], 0
    if case.damage in ("lost", "lost in a gap"):
        del marks[at : at + case.count]
        del steps[at : at + case.count]
    elif case.damage == "doubled in place":
        marks.insert(at + 1, marks[at])
        steps.insert(at + 1, at + 0.3)
    elif case.damage in ("doubled", "extra") and case.place == "end":
        marks += [(episode, count + number) for number in range(case.count)]
    elif case.damage in ("doubled", "extra"):
        marks[at:at] = [(FOREIGN, 0) if case.damage == "extra" else marks[at]] * case.count
    if case.damage in ("lost", "doubled", "extra"):
        return marks, list(range(len(marks))), len(marks)
    return marks, steps, count


def rows(case, episode, rng):
    """Return an episode's rows. Each action is the number of the row as it was recorded."""
    numbers = np.arange(case.lengths[episode])
    if episode == case.victim and case.damage == "rows dropped":
        at = case.position(len(numbers))
        numbers = np.delete(numbers, range(at, at + case.count))
    columns = {"action": numbers.astype(np.float32), "episode_index": np.full(len(numbers), episode)}
    frame_index = {"from 0": numbers, "from 1": numbers + 1, "constant": 0 * numbers, "restarts": numbers % 7}
    timestamps = {
        "exact": (numbers / FPS).astype(np.float32),
        "wall clock": (numbers + rng.uniform(0, 0.2, len(numbers))) / FPS,
        "since 1970": numbers / FPS + 1.7e9,
        "milliseconds": np.round(1000 * numbers / FPS),
    }
    if case.frame_index in frame_index:
        columns["frame_index"] = frame_index[case.frame_index]
    if case.timestamps in timestamps:
        columns["timestamp"] = timestamps[case.timestamps]
    return pa.table(columns)


def write(case, root, rng):
    (root / "meta/episodes/0").mkdir(parents=True)
    shared = case.layout != "own files"
    name = "all" if shared else "{episode_index}"
    features = {"camera": {"dtype": "video"}, "action": {"dtype": "float32"}}
    info = {"codebase_version": "v3.0" if shared else "v2.1", "fps": FPS, "features": features}
    paths = {"data_path": f"{name}.parquet", "video_path": f"{name}.mp4"}
    (root / "meta/info.json").write_text(json.dumps(info | paths))

    tables = [rows(case, episode, rng) for episode in range(EPISODES)]
    entries = [{"episode_index": episode, "length": len(table)} for episode, table in enumerate(tables)]
    frames = []
    times = []
    video_clock = 0.0
    row_clock = 0.0
    for episode, entry in enumerate(entries):
        marks, steps, duration = camera(case, episode)
        pictures = [marked_frame(*mark) for mark in marks]
        if not shared:
            pq.write_table(tables[episode], root / f"{episode}.parquet")
            if marks:
                timed_video(root / f"{episode}.mp4", pictures, np.array(steps) / case.rate)
            continue
        frames += pictures
        times += [video_clock + step / case.rate for step in steps]
        span = (None, None)
        if case.layout == "times from the rows":
            span = (row_clock, row_clock + case.lengths[episode] / FPS)
        elif case.layout != "no times" and marks:
            span = (video_clock, video_clock + (duration - (case.layout == "inclusive ends")) / case.rate)
        entry["videos/camera/from_timestamp"], entry["videos/camera/to_timestamp"] = span
        video_clock += duration / case.rate
        row_clock += case.lengths[episode] / FPS
    if shared:
        pq.write_table(pa.concat_tables(tables), root / "all.parquet")
        pq.write_table(pa.Table.from_pylist(entries), root / "meta/episodes/0/0.parquet")
        timed_video(root / "all.mp4", frames, times)
    else:
        write_lines(root / "meta/episodes.jsonl", entries)


def read(root, episode, cut):
    """Return each row's number and its frame's (episode, number), or the refusal."""
    source = LeRobotSet(root)
    if cut:
        with suppress(UserError):
            source.cut_to_shortest(episode, ["camera"])
    try:
        numbers = source.controls(episode)["action"][:, 0].tolist()
        frames = source.frames(episode, "camera", 0, source.lengths[episode])
        return list(zip(numbers, (read_mark(frame)[:2] for frame in frames), strict=True))
    except UserError as error:
        return str(error)


def must_be_read(case, episode):
    if case.rate < FPS / 2 or (case.frame_index == "restarts" and case.timestamps == "absent"):
        return False
    if case.rate != FPS and (not case.table_follows_video or case.timestamps == "wall clock"):
        return False
    if case.rate != FPS and case.frame_index == "from 1" and case.timestamps in ("absent", "since 1970"):
        return False
    if case.damage == "none":
        return True
    keeps_times = case.damage in ("lost in a gap", "doubled in place")
    at_an_end_of_the_file = keeps_times and case.place != "middle" and case.layout != "own files"
    return episode != case.victim and case.table_follows_video and not at_an_end_of_the_file


def try_case(seed, root):
    rng = np.random.default_rng(seed)
    case = Case.drawn(rng)
    if case.rate != FPS and sum(len(camera(case, n)[0]) for n in range(EPISODES)) == sum(case.lengths):
        return  # Two faults cancel out, and the video looks whole.
    write(case, root, rng)
    # A camera of another rate has no frame at most rows' times.
    tolerance = 0 if case.rate == FPS else 1.25
    for episode in range(EPISODES):
        plain = read(root, episode, cut=False)
        outcomes = {False: plain}
        if isinstance(plain, str):
            assert not must_be_read(case, episode), (seed, case, episode, plain)
            outcomes[True] = read(root, episode, cut=True)
            assert ("--cut-to-shortest" in plain) != isinstance(outcomes[True], str), (seed, case, episode, plain)
        for cut, pairs in outcomes.items():
            if isinstance(pairs, str) or (episode == case.victim and case.leaves_no_trace(cut)):
                continue
            assert pairs == sorted(pairs), (seed, case, episode)
            for row, (shown_episode, number) in pairs:
                is_own = shown_episode == episode and abs(number * FPS / case.rate - row) <= tolerance
                assert is_own, (seed, case, episode, cut, pairs)


@pytest.mark.filterwarnings("ignore:camera is slower")
@pytest.mark.parametrize(
    "seeds", [range(80), pytest.param(range(80, 1500), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_each_row_gets_its_own_frame_or_its_episode_is_refused(seeds):
    for seed in seeds:
        try_case(seed, Path(str(seed)).absolute())
