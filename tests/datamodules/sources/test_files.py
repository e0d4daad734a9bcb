"""Folders of videos as episodes."""

from pathlib import Path

import av
import numpy as np
import pytest

from litloom.datamodules.sources import VideoFiles, open_source, source_path
from litloom.datamodules.sources.files import files_in
from litloom.datamodules.sources.hashing import episode_digest, episode_fingerprints
from litloom.datamodules.sources.media import list_media
from litloom.lit_models import UserError
from litloom.lit_models.core.errors import LitloomWarning
from support.data import lerobot, marked_frame, read_mark, timed_video, write_lines


def clip(episode, seconds):
    return timed_video(f"set/{episode}.mp4", [marked_frame(episode, n) for n in range(len(seconds))], seconds)


def clips(*rates):
    """Videos of one second."""
    for episode, rate in enumerate(rates):
        clip(episode, np.arange(round(rate)) / rate)


def shown(source, episode, step=1, start=0):
    return [read_mark(frame)[1] for frame in source.every(step, episode, "video", start, source.lengths[episode])]


def digest(source, episode):
    return episode_digest(source, episode, ["video"])


@pytest.mark.parametrize(
    ("beside", "is_ours"),
    [
        ({"demo.json": "{}"}, True),
        ({"cache.json": "{}"}, True),
        ({"config.yaml": "", "metrics.csv": ""}, True),
        ({"config.yaml": "", "checkpoints/last.ckpt": ""}, True),
        ({"config.json": '{"litloom": {}}'}, True),
        ({"config.json": '{"camera": "litloom"}'}, False),
        ({"config.json": "not JSON"}, False),
        ({"config.yaml": ""}, False),
    ],
)
def test_what_litloom_wrote_is_not_data(beside, is_ours):
    for name, text in (beside | {"media/a.mp4": ""}).items():
        path = Path("clips/runs/one", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    video = Path("clips/runs/one/media/a.mp4")
    assert (video in files_in(Path("clips"))) != is_ours
    assert video in files_in(Path("clips/runs/one")), "a folder that the user names is read"


def test_videos_of_several_rates_are_read_at_the_median_rate():
    clips(60, 10, 10, 25, 6, 10.1, 4)
    source = open_source(Path("set"))
    with pytest.warns(LitloomWarning, match="3 video.* read at 10 frames a second"):
        assert source.fps == pytest.approx(10, rel=0.01)
    assert {source.rate(episode) for episode in range(6)} == {source.fps}
    assert shown(source, 0) == list(range(0, 60, 6))
    assert shown(source, 0, step=2, start=3) == [18, 30, 42, 54]
    assert shown(source, 1) == shown(source, 5) == list(range(10))
    assert np.abs(np.array(shown(source, 3)) / 25 - np.arange(10) / 10).max() <= 0.021
    assert shown(source, 4) == [0, 0, 1, 2, 2, 3, 3, 4, 5, 5]
    assert len(source.controls(0)["task_index"]) == 10
    with pytest.raises(UserError, match=r"6\.mp4 has too few frames"):
        source.check(6, "video")
    as_recorded = VideoFiles(Path("set"))
    assert [digest(source, n) == digest(as_recorded, n) for n in range(6)] == [False, True, True, False, False, True]
    assert episode_fingerprints(source, 0, ["video"]) == episode_fingerprints(as_recorded, 0, ["video"])


@pytest.mark.filterwarnings("ignore:.*variable frame rate")
def test_a_variable_rate_video_shows_what_a_player_shows_at_each_time():
    clips(30, 30)
    seconds = np.concatenate([np.arange(15) / 30, 0.5 + np.arange(8) / 15, 31 / 30 + np.arange(1, 15) / 30])
    clip(2, seconds)
    source = open_source(Path("set"))
    expected = [max(n for n, time in enumerate(seconds) if time < tick / 30 + 0.001) for tick in range(46)]
    assert shown(source, 2) == expected


def test_a_phones_slight_jitter_changes_nothing():
    clip(0, (np.arange(30) + np.random.default_rng(0).uniform(0, 0.4, 30)) / 30)
    assert shown(open_source(Path("set")), 0) == list(range(30))


def test_a_stamp_opens_no_video_and_changes_with_the_folders_rate(monkeypatch):
    clips(20)
    before = open_source(Path("set")).stamp(0, ["video"])
    clip(1, np.arange(10) / 10)
    source = open_source(Path("set"))
    monkeypatch.delattr(av, "open")
    assert list(source.lengths) == [0, 1]
    assert source.stamp(0, ["video"]) != before


@pytest.mark.filterwarnings("ignore:.*variable frame rate")
def test_poses_follow_their_resampled_frames_and_actions_are_never_resampled():
    clips(20, 10, 10)
    lines = []
    for episode, frames in enumerate((20, 10, 10)):
        w2c = np.tile(np.eye(4), (frames, 1, 1))
        w2c[:, 0, 3] = range(frames)
        lines.append({"video_path": f"{episode}.mp4", "w2c": w2c.tolist(), "intrinsic": [30, 30, 24, 16]})
    write_lines(Path("set/list.jsonl"), lines)
    source = open_source(Path("set/list.jsonl"))
    assert source.controls(0)["w2c"][:, 0, 3].round().tolist() == shown(source, 0) == list(range(0, 20, 2))

    write_lines(Path("set/list.jsonl"), [line | {"Actions": [9] * len(line["w2c"])} for line in lines])
    source = open_source(Path("set/list.jsonl"))
    assert source.controls(1)["action"].tolist() == [9] * 10
    with pytest.raises(UserError, match=r"line 1 has an action for each of 20.* frames a second"):
        source.controls(0)


def test_an_outputs_name_is_a_valid_file_name_whatever_the_camera_is_called():
    source = open_source(lerobot("set", lengths=(1,), codec="png"))
    assert source.label(3, "../left: rgb?") == "000003_.._left_ rgb_"


def test_a_hugging_face_snapshot_is_read_through_its_links():
    clips(10)
    write_lines(Path("set/list.jsonl"), [{"video_path": "0.mp4"}])
    lerobot("set/robot", "v3.0", lengths=(3,))
    Path("blobs").mkdir()
    for number, path in enumerate(files_in(Path("set"))):
        path.symlink_to(path.rename(f"blobs/{number:040d}").absolute())
    for name in ("list.jsonl", "0.mp4"):
        assert shown(open_source(source_path(f"set/{name}")), 0) == list(range(10))
    robot = open_source(source_path("set/robot"))
    assert [read_mark(frame)[1] for frame in robot.frames(0, robot.cameras[0], 0, 3)] == [0, 1, 2]


def test_a_link_to_a_manifest_elsewhere_finds_the_videos_beside_its_target():
    clips(10)
    write_lines(Path("set/list.jsonl"), [{"video_path": "0.mp4"}])
    Path("link.jsonl").symlink_to("set/list.jsonl")
    assert open_source(source_path("link.jsonl")).lengths == {0: 10}
    assert list_media(Path("link.jsonl"))["video"] == [Path("set/0.mp4").resolve()]


def test_a_lerobot_set_is_never_read_as_plain_videos_without_its_actions():
    root = lerobot("sets/one", lengths=(3,))
    with pytest.raises(UserError, match="Give that one's folder, sets/one"):
        open_source(Path("sets"))
    (root / "meta/info.json").unlink()
    with pytest.raises(UserError, match=r"has no meta/info\.json"):
        open_source(root)
    assert open_source(root / "videos").lengths == {0: 3}
