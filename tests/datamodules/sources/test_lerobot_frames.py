"""Each row meets its own frame, or the episode is refused, whatever the metadata says."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from PIL import Image

from litloom.datamodules import EpisodeDataModule
from litloom.datamodules.encoding import module as episode_data
from litloom.datamodules.encoding.cache import Cache
from litloom.datamodules.encoding.finished import is_current
from litloom.datamodules.encoding.records import EpisodeRecords
from litloom.datamodules.encoding.source_video import SourceVideo
from litloom.datamodules.formats.image_files import read_image
from litloom.datamodules.sources import LeRobotSet
from litloom.datamodules.sources.hashing import episode_digest
from litloom.datamodules.sources.lerobot.matching import FrameMismatch, Rows, frames_of_rows
from litloom.datamodules.sources.lerobot.placement import Listing, place_episodes
from litloom.lit_models import UserError
from litloom.lit_models.world.inference.pictures import to_uint8
from support.data import CAMERA, edit_info, encode_video, lerobot, marked_frame, read_mark, rewrite_parquet, timed_video
from support.records import recorded
from support.running import litloom

SHARED = f"set/videos/{CAMERA}/chunk-000/file-000.mp4"


def set_columns(pattern, **columns):
    def change(table):
        for name, values in columns.items():
            name = (
                name
                if name in ("frame_index", "timestamp")
                else name.replace("video", f"videos/{CAMERA}").replace("__", "/")
            )
            own = values if pattern.startswith("data") else [values[n] for n in table["episode_index"].to_pylist()]
            table = table.drop_columns([name] * (name in table.column_names)).append_column(name, pa.array(own))
        return table

    rewrite_parquet("set", pattern, change)


def marks(episode):
    source = LeRobotSet(Path("set"))
    return [read_mark(frame)[:2] for frame in source.frames(episode, CAMERA, 0, source.lengths[episode])]


def joined_with_pauses(pause, lost=(), late=0):
    """Three episodes of 10 frames in one file, whose clock pauses between them. Returns their starts."""
    lerobot("set", "v3.0", (10, 10, 10))
    starts = [episode * (10 + pause) / 30 for episode in range(3)]
    kept = [divmod(n, 10) for n in range(30) if n not in lost]
    times = [late + starts[episode] + number / 30 for episode, number in kept]
    timed_video(SHARED, [marked_frame(*place) for place in kept], times)
    set_columns("meta/episodes/*/*", video__from_timestamp=starts, video__to_timestamp=[t + 1 / 3 for t in starts])
    return starts


@pytest.mark.parametrize("declared", [30, 29.97, 10])
def test_an_episode_starts_at_the_frame_that_has_its_time(declared):
    joined_with_pauses(0.4)
    edit_info("set", fps=declared)
    assert [marks(episode) for episode in range(3)] == [[(episode, n) for n in range(10)] for episode in range(3)]


def test_a_sound_episode_gets_its_own_frames_and_a_short_one_never_a_neighbours():
    for seed in range(400):
        assert is_placed_rightly(seed), seed


def is_placed_rightly(seed):
    rng = np.random.default_rng(seed)
    lengths, rate, declared = rng.integers(4, 20, rng.integers(1, 9)), rng.choice([10, 29.97, 30]), rng.choice([25, 30])
    found = lengths + rng.choice([0, 0, 0, -1, -2, 1], len(lengths))
    edges = np.cumsum([0, *found])
    times = (np.arange(edges[-1]) + np.repeat(np.arange(len(found)), found) * rng.choice([0, 0.02, 0.3])) / rate
    clock_start = rng.choice([0, 1.4])
    begins = times[edges[:-1]] + clock_start * rng.integers(2)
    ends = [begins + found / rate, begins + (found - 1) / rate, begins + lengths / rate, [None] * len(found)][seed % 4]
    listings = {n: Listing(*row) for n, row in enumerate(zip(begins, ends, lengths.tolist(), strict=True))}
    spans, _, rivals, doubt = place_episodes(listings, times + clock_start, declared)
    if doubt:  # Only a table that does not say where the last episode really ends may be doubted.
        return found[-1] != lengths[-1] and seed % 4 >= 2
    placed = [(span.start, min(len(span), lengths[episode])) for episode, span in spans.items()]
    return placed == list(zip(edges, np.minimum(found, lengths), strict=False)) and (
        not rivals or (found < lengths).any()
    )


def test_a_table_that_counts_rows_is_right_whatever_the_videos_clock():
    listings = {n: Listing(n * 10 / 30, (n + 1) * 10 / 30, 10) for n in range(5)}
    placed = place_episodes(listings, np.arange(50) / 25, 30)
    assert placed.spans == {n: range(10 * n, 10 * n + 10) for n in range(5)}
    assert not placed.rivals
    assert not placed.doubt


def test_episodes_that_claim_the_same_frames_are_refused_with_the_unused_file(refused):
    lerobot("set", "v3.0", (10,) * 6)
    set_columns("meta/episodes/*/*", video__file_index=[1] * 6)
    message = refused("verify", "set")
    assert all(f"episodes {n} and {n + 3} claim the same frames" in message for n in range(3))
    assert "No episode is listed under" in message.partition("file-000.mp4")[0]


def test_an_episode_that_is_listed_inside_another_is_refused():
    listings = {0: Listing(0, 1, 10), 1: Listing(0.5, 1.5, 10), 2: Listing(2, 3, 10)}
    assert place_episodes(listings, np.arange(30) / 10, 10).rivals == {0: 1, 1: 0}


def test_rows_are_read_from_the_file_that_holds_them():
    lerobot("set", "v3.0", (5, 6, 7, 8))
    set_columns("meta/episodes/*/*", data__file_index=[0, 0, 0, 1])
    assert LeRobotSet(Path("set")).controls(2)["action"][:, :2].tolist() == [[2, n] for n in range(7)]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    ("frame_index", "timestamp", "expected"),
    [
        (range(8, 13), np.arange(8, 13) / 30, range(8, 13)),
        (range(8, 13), None, range(8, 13)),
        (range(5), np.arange(8, 13) / 30, range(8, 13)),
        ([0, 1, 7, 8, 19], np.array([0, 1, 7, 8, 19]) / 30, [0, 1, 7, 8, 19]),
        (range(5), np.arange(5) / 10, range(0, 15, 3)),
        (range(5), np.arange(5) / 23 + 0.01, range(5)),
        (range(1, 6), np.arange(5) / 30, range(5)),
        (range(8, 13), np.arange(5) / 30, None),
        (range(18, 23), None, None),
    ],
    ids=["trimmed", "by index", "by time", "gaps", "slower", "wall clock", "from 1", "at odds", "past the end"],
)
def test_fewer_rows_than_frames(version, frame_index, timestamp, expected):
    lerobot("set", version, (5,))
    encode_video(next(Path("set").rglob("*.mp4")), [marked_frame(0, n) for n in range(20)])
    set_columns("meta/episodes/*/*", video__to_timestamp=[20 / 30])
    set_columns("data/*/*", frame_index=list(frame_index), **({} if timestamp is None else {"timestamp": timestamp}))
    if expected is None:
        with pytest.raises(UserError, match=r"20 frames for the 5 rows of episode 0.* do not agree"):
            marks(0)
    else:
        assert marks(0) == [(0, n) for n in expected]


def test_wherever_a_frame_is_lost_in_a_gap_only_its_own_episode_is_short():
    for lost in range(1, 29):
        kept = np.delete(np.arange(30), lost)
        placed = place_episodes({n: Listing(n / 3, (n + 1) / 3, 10) for n in range(3)}, kept / 30, 30)
        assert [kept[placed.spans[n]].tolist() for n in range(3)] == [kept[kept // 10 == n].tolist() for n in range(3)]
        assert not placed.rivals
        assert not placed.doubt


@pytest.mark.parametrize(("lost", "late"), [([0], 0), ([0, 1, 2], 0), ([0, 15], 0), ([29], 0), ([29], 2 / 30)])
def test_a_video_that_lost_its_first_frames_or_its_last_has_no_sound_episode(lost, late):
    joined_with_pauses(0, lost, late)
    for episode in range(3):
        with pytest.raises(UserError, match="before the episode table says, so any of its episodes may be shifted"):
            marks(episode)


def test_a_late_clock_is_not_taken_for_lost_frames():
    joined_with_pauses(0, late=2 / 30)
    assert [marks(episode) for episode in range(3)] == [[(episode, n) for n in range(10)] for episode in range(3)]


def test_a_video_may_hold_a_last_episode_that_the_table_lacks():
    lerobot("set", "v3.0")
    rewrite_parquet("set", "meta/episodes/*/*", lambda table: table.filter(pc.field("episode_index") < 2))
    assert marks(1) == [(1, n) for n in range(17)]


def test_the_advice_for_a_shared_video_that_lost_its_last_frame_gives_every_row_its_frame():
    joined_with_pauses(0, [29])
    set_columns("meta/episodes/*/*", video__to_timestamp=[10 / 30, 20 / 30, 29 / 30])
    assert marks(1) == [(1, n) for n in range(10)]
    with pytest.raises(UserError, match="--cut-to-shortest"):
        marks(2)


@pytest.mark.parametrize("ratio", [0.5, 2 / 3, 2])
def test_a_camera_whose_videos_state_the_wrong_rate_is_not_taken_to_stop_early_or_late(ratio):
    lengths = (12, 30, 18)
    lerobot("set", lengths=lengths)
    for episode, path in enumerate(sorted(Path("set").rglob("*.mp4"))):
        encode_video(path, [marked_frame(episode, n) for n in range(round(lengths[episode] * ratio))])
    with pytest.raises(UserError, match=f"seems to have taken {30 * ratio:.0f} frames a second"):
        LeRobotSet(Path("set")).cut_to_shortest(1, [CAMERA])


@pytest.mark.parametrize(
    ("frame_index", "timestamp", "fault"),
    [
        ([0, 1, 2, 0, 1], None, "frame_index goes from 2 to 0 at row 3"),
        ([0, 1, 2, 0, 1], [0, 1, 2, 0, 1], "frame_index goes from 2 to 0 at row 3"),
        ([0, 1, 1, 2, 3], [0, 1, 1, 2, 3], "frame_index goes from 1 to 1 at row 2"),
        ([3, 4, 0, 1, 2], [0, 1, 2, 3, 4], "frame_index and timestamp put the rows in different orders"),
        ([0, 0, 0, 0, 0], [0, 1, 2, 0, 1], "the timestamps go back"),
        ([0, 1, 2, 0, 1], [0, 1, 2, 3, 4], None),
        ([0, 0, 0, 0, 0], None, None),
        ([0, 1, 2, 3, 4], [0, 1, np.nan, 3, 2], None),
    ],
)
def test_rows_keep_their_true_order_or_are_refused(frame_index, timestamp, fault):
    lerobot("set", lengths=(5,))
    set_columns("data/*/*", frame_index=frame_index)
    if timestamp is not None:
        set_columns("data/*/*", timestamp=np.array(timestamp) / 30)
    if fault is None:
        assert LeRobotSet(Path("set")).controls(0)["action"][:, 1].tolist() == [0, 1, 2, 3, 4]
    else:
        with pytest.raises(UserError, match=f"in episode 0, {fault}"):
            LeRobotSet(Path("set")).controls(0)


JITTER = np.array([0, 3, -2, 4, 2, -3, 1, 3, 0, 2]) / 1000


@pytest.mark.parametrize(
    ("times", "first_index", "timestamp", "expected"),
    [
        (np.arange(20) / 60, 0, np.arange(10) / 30 + 2 * JITTER, range(0, 20, 2)),
        (np.arange(30) / 30, 0, np.arange(8, 18) / 30 + 0.005, range(8, 18)),
        (np.arange(30) / 30, 0, np.arange(8, 18) / 30 + 0.015, None),
        (np.arange(20) / 30, 1, np.arange(1, 11) / 30 + 0.011, range(1, 11)),
        (np.delete(np.arange(30), 4) / 30, 0, np.arange(10) / 30, None),
        (np.arange(12) / 30, 0, np.arange(10) / 28 + JITTER, range(10)),
        (np.arange(30) / 30, 0, np.arange(10) / 30 + 1.7e9, range(10)),
    ],
    ids=["slower", "trimmed", "between two frames", "both agree", "lost frame", "drift", "since 1970"],
)
def test_timestamps_that_are_not_exact(times, first_index, timestamp, expected):
    rows = Rows(10, 30, first_index + np.arange(10), timestamp)
    if expected is None:
        with pytest.raises(FrameMismatch):
            frames_of_rows(times, rows)
    else:
        assert frames_of_rows(times, rows).tolist() == list(expected)


def test_a_misplaced_folder_is_named_by_the_path_that_was_tried(refused):
    (lerobot("set") / "videos").rename("set/video")
    assert f"set/videos/chunk-000/{CAMERA}/episode_000000.mp4" in refused("verify", "set")


def test_verify_warns_of_a_black_or_frozen_camera(capsys):
    pictures = [lambda n: np.zeros((32, 48, 3), np.uint8), lambda n: marked_frame(1, 3), lambda n: marked_frame(2, n)]
    assert litloom("verify", lerobot("set", picture=lambda episode, n, camera: pictures[episode](n))) == 0
    warnings = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert [("black" in line, "frozen" in line) for line in warnings] == [(True, False), (False, True)]


@pytest.mark.parametrize("kind", ["16 bits", "transparent", "turned"])
def test_a_picture_in_a_parquet_file_is_read_as_the_same_file_is(kind):
    exif, pixels = Image.Exif(), marked_frame(1, 2)
    exif[0x0112] = 3 if kind == "turned" else 1
    pixels = {"16 bits": pixels[..., 1].astype(np.uint16) * 128, "transparent": pixels[..., [0, 1, 2, 1]]}.get(
        kind, pixels
    )
    Image.fromarray(pixels).save("a.png", exif=exif)
    cell = {"bytes": Path("a.png").read_bytes(), "path": "a.png"}
    lerobot("set", lengths=(2,), codec="png")
    rewrite_parquet("set", "data/*/*", lambda table: table.drop_columns(CAMERA).append_column(CAMERA, [[cell] * 2]))
    source = LeRobotSet(Path("set"))
    assert np.array_equal(next(source.frames(0, CAMERA, 0, 1)), read_image(Path("a.png")))
    assert len(source.frame_checksums(0, CAMERA)) > 2 * 32, "what version 0.1.0 cached of it must not match"


def test_frames_that_an_earlier_version_misplaced_are_found_and_only_those_are_mended(
    vae, refused, monkeypatch, capsys
):
    joined_with_pauses(0.4)
    cache = "cache", "--what", "latents", "--dataset-root", "set", "--vae", vae, "--height", 32, "--width", 48, "--out"

    def last_one_misplaced(source, episode, view):
        return Path(SHARED), [0, 10, 19][episode] + np.arange(10)

    def as_released(source, episode, views, controls):
        return {"stamp": source.stamp(episode, views), "digest": episode_digest(source, episode, views, controls)}

    with monkeypatch.context() as patch:
        patch.setattr(LeRobotSet, "_frame_numbers", last_one_misplaced)
        patch.setattr(episode_data, "episode_record", as_released)
        assert litloom(*cache, "old") == 0
    message = refused("verify", "old")
    assert ["episode 0:" in message, "episode 1:" in message, "episode 2:" in message] == [False, False, True]
    assert litloom(*cache, "old") == 0
    assert "Encoded 1 episode(s) into old, and kept 2" in capsys.readouterr().out
    assert [litloom(*cache, "new"), litloom("verify", "old")] == [0, 0]
    assert np.array_equal(Cache("old").latents(2), Cache("new").latents(2))


def test_a_corrected_time_in_the_table_is_a_change_to_the_episode():
    joined_with_pauses(0.4)
    source = LeRobotSet(Path("set"))
    records = recorded(source, 0)
    set_columns("meta/episodes/*/*", video__from_timestamp=[2 / 3, 1 / 3, 0], video__to_timestamp=[None] * 3)
    assert not records.matches(LeRobotSet(Path("set")), 0, [CAMERA])


def test_an_episode_is_cut_to_its_shortest_camera_on_request(vae, refused, capsys):
    lerobot("set", cameras=(CAMERA, "wrist"))
    encode_video("set/videos/chunk-000/wrist/episode_000001.mp4", [marked_frame(1, n, 1) for n in range(14)])
    cache = "cache", "--what", "latents", "--dataset-root", "set", "--views", f"{CAMERA},wrist", "--vae", vae
    cache += "--height", 32, "--width", 48, "--out", "cache"
    assert "--cut-to-shortest" in refused(*cache)
    assert litloom(*cache, "--cut-to-shortest") == 0
    assert "Cut 1 episode(s) to their shortest camera (1), which left out 3 row(s)" in capsys.readouterr().err
    assert (
        Cache("cache").controls(1)["action"][:, 1].tolist()
        == list(range(len(Cache("cache").latents(1))))
        == [*range(14)]
    )
    assert [litloom("verify", "cache"), litloom(*cache)] == [0, 0]

    source = LeRobotSet(Path("set"))
    assert EpisodeRecords(Cache("cache")).matches(source, 1, [CAMERA, "wrist"])
    assert source.lengths[1] == 17, "a comparison must not cut the source"
    data = EpisodeDataModule("set")
    assert is_current(EpisodeRecords(Cache("cache")), data, 1, [CAMERA, "wrist"])
    assert data.source.lengths[1] == 17
    video = SourceVideo(Cache("cache").origin(), {2: 1})
    assert sum(map(len, video.frames(1, 0, 14))) == 14

    encode_video("set/videos/chunk-000/wrist/episode_000001.mp4", [marked_frame(1, n, 1) for n in range(12)])
    assert "--cut-to-shortest" in refused(*cache), "a new loss of frames needs the flag again"


@pytest.mark.parametrize(("version", "codec"), [("v2.1", "libx264"), ("v3.0", "libx264"), ("v3.0", "mpeg4")])
def test_decord_gives_pyavs_frames(version, codec):
    pytest.importorskip("decord")
    lerobot("set", version, codec=codec, picture=lambda *place: marked_frame(*place, width=96))
    loaders = (
        EpisodeDataModule("set", height=32, width=48, decoder=name).predict_dataloader() for name in ("pyav", "decord")
    )
    for ours, theirs in zip(*loaders, strict=True):
        assert "fault" not in ours | theirs, theirs["fault"]
        assert np.abs(to_uint8(ours["frames"]).astype(int) - to_uint8(theirs["frames"])).max() <= 3


def test_decord_is_refused_for_av1():
    pytest.importorskip("decord")
    encode_video("a.mp4", [marked_frame(0, n, height=64, width=96) for n in range(3)], "libsvtav1")
    assert "--decoder pyav" in next(EpisodeDataModule("a.mp4", decoder="decord").predict_dataloader())["fault"]
