"""Writing LeRobot's v3.0 layout, and claiming the folder."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from litloom.datamodules.sources import open_source
from litloom.datamodules.sources.lerobot import writer as lerobot_writer
from litloom.datamodules.sources.lerobot.writer import CAMERA, LeRobotWriter, Row, claiming
from litloom.lit_models import UserError
from support.windows import on_windows

ROOT = Path("set")
RELEASED = Path(__file__).parents[2] / "released/v1_0.2/recording"


def episode(length, width=2):
    rng = np.random.default_rng(length)
    pictures = [np.full((8, 10, 3), rng.integers(256, size=3), np.uint8) for _ in range(length)]
    return [Row(picture, rng.normal(size=width).astype(np.float32), rng.normal()) for picture in pictures]


def write(episodes, fps=10.0, width=2):
    with claiming(ROOT):
        writer = LeRobotWriter(ROOT, fps, list("ab")[:width], "walk")
        for rows in episodes:
            writer.add(rows)


def files():
    return {path: path.read_bytes() for path in ROOT.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("fps", "width"), [(10.0, 2), (8.75, 1)])
def test_episodes_read_back_across_chunks(fps, width, monkeypatch):
    monkeypatch.setattr(lerobot_writer, "CHUNK", 2)
    episodes = [episode(length, width) for length in (3, 1, 5)]
    write(episodes, fps, width)
    source = open_source(ROOT)
    assert (source.fps, source.lengths, source.tasks()) == (fps, {0: 3, 1: 1, 2: 5}, {0: "walk"})
    for number, rows in enumerate(episodes):
        np.testing.assert_array_equal(source.controls(number)["action"], [row.action for row in rows])
        frames = np.array(list(source.frames(number, CAMERA, 0, len(rows))), int)
        np.testing.assert_allclose(frames, [row.picture for row in rows], atol=6)

    listed = pq.read_table(ROOT / "meta/episodes").to_pydict()
    assert (listed["dataset_from_index"], listed["dataset_to_index"]) == ([0, 3, 4], [3, 4, 9])
    assert listed["meta/episodes/file_index"] == [0, 0, 1]
    rows = pq.read_table(ROOT / "data")
    assert rows["index"].to_pylist() == list(range(9))
    assert rows["action"].type == (pa.float32() if width == 1 else pa.list_(pa.float32(), 2))


def test_the_statistics_are_those_of_all_rows():
    episodes = [episode(length) for length in (3, 7, 5)]
    write(episodes)
    stored = json.loads((ROOT / "meta/stats.json").read_text())
    rows = [row for rows in episodes for row in rows]
    pixels = np.array([row.picture for row in rows]).reshape(-1, 3, 1, 1) / 255
    columns = {CAMERA: pixels, "action": [row.action for row in rows], "next.reward": [[row.reward] for row in rows]}
    assert stored.keys() == json.loads((ROOT / "meta/info.json").read_text())["features"].keys()
    for name, values in columns.items():
        assert stored[name]["count"] == [15]
        for statistic in ("min", "max", "mean", "std"):
            expected = getattr(np, statistic)(values, axis=0)
            np.testing.assert_allclose(stored[name][statistic], expected, atol=1e-6)
            assert np.shape(stored[name][statistic]) == expected.shape
    first = pq.read_table(ROOT / "meta/episodes").to_pylist()[0]
    np.testing.assert_allclose(first[f"stats/{CAMERA}/q50"], np.median(pixels[: 3 * 80], axis=0))


@pytest.mark.parametrize("system", [nullcontext, on_windows])
def test_a_second_recording_is_refused_while_the_first_goes_on(system):
    def interrupted():
        yield from episode(2)
        with pytest.raises(UserError, match="Another `litloom record`"):
            write([episode(9)])
        yield from episode(1)

    with system():
        write([interrupted(), episode(2)])
    assert open_source(ROOT).lengths == {0: 3, 1: 2}


@pytest.mark.parametrize("tables", [0, 1, 2])
def test_a_recording_that_was_killed_in_its_first_episode_can_be_retried(tables, monkeypatch):
    """A copy taken just before a table is written is what a kill at that moment leaves."""
    moments = iter(range(9))
    original = pq.write_table

    def write_table(*args):
        if next(moments) == tables:
            shutil.copytree(ROOT, "killed", ignore=shutil.ignore_patterns("*.lock"))
        original(*args)

    monkeypatch.setattr(pq, "write_table", write_table)
    write([episode(2)])
    shutil.rmtree(ROOT)
    Path("killed").rename(ROOT)
    assert list(ROOT.rglob("*.partial"))
    write([episode(4)])
    assert open_source(ROOT).lengths == {0: 4}
    assert not list(ROOT.rglob("*.partial"))


@pytest.mark.parametrize("name", [".notes.partial", "meta/info.json", "data/chunk-000/file-000.parquet", "a/b.txt"])
def test_a_users_file_is_never_taken_for_a_leftover(name):
    (ROOT / name).parent.mkdir(parents=True)
    (ROOT / name).write_text("[]")
    with pytest.raises(UserError, match="not empty"):
        write([episode(2)])
    assert files() == {ROOT / name: b"[]"}


def test_a_finished_episode_is_never_overwritten():
    write([episode(2)])
    before = files()
    with pytest.raises(UserError, match="not empty"):
        write([episode(3)])
    assert files() == before


def test_a_released_recording_still_opens():
    source = open_source(RELEASED)
    assert source.lengths == dict.fromkeys(range(4), 11)
    assert source.controls(3)["action"].sum(axis=1).tolist() == [1] * 11
    ball = [frame[..., 0].max(axis=1).argmax() // 4 for frame in source.frames(3, CAMERA, 0, 11)]
    assert ball == list(range(11))
