import json

import numpy as np
import pytest

from litloom.datamodules.sources import LeRobotSet
from litloom.datamodules.sources.lerobot.columns import default_action_keys
from litloom.lit_models import UserError
from litloom.lit_models.core.errors import LitloomWarning
from support.data import CAMERA, TASKS, actions, edit_info, lerobot, read_mark, rewrite_parquet

LENGTHS = (13, 17, 10, 11)


def assert_exact(root, cameras=(CAMERA,), lengths=LENGTHS):
    source = LeRobotSet(root)
    assert source.lengths == dict(enumerate(lengths))
    assert source.layout.tasks == dict(enumerate(TASKS))
    for episode, length in enumerate(lengths):
        controls = source.controls(episode)
        assert np.array_equal(controls["action"], actions(episode, length))
        assert controls["task_index"].tolist() == [2 * (episode % 2)] * length
        for number, camera in enumerate(cameras):
            for start in (0, 5):
                found = [read_mark(frame) for frame in source.frames(episode, camera, start, length)]
                assert found == [(episode, frame, number) for frame in range(start, length)]


@pytest.mark.parametrize("codec", ["libx264", "mpeg4", "png"])
@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_every_frame_meets_its_own_row(tmp_path, version, codec):
    cameras = (CAMERA, "wrist")
    assert_exact(lerobot(tmp_path / "données d'été", version, LENGTHS, cameras, codec), cameras)


def test_a_v3_table_without_files_or_times_and_rows_without_indices(tmp_path):
    root = lerobot(tmp_path, "v3.0", LENGTHS)
    rewrite_parquet(root, "meta/episodes/*/*", lambda table: table.select(["episode_index", "tasks", "length"]))
    rewrite_parquet(root, "data/*/*", lambda table: table.drop_columns(["frame_index", "task_index"]))
    rewrite_parquet(root, "meta/tasks.parquet", lambda table: table.rename_columns(["task_index", "task"]))
    edit_info(root, fps=30.0, data_path="data/chunk-{episode_chunk:03d}/file-{episode_file:03d}.parquet")
    assert_exact(root)


@pytest.mark.parametrize("codec", ["libx264", "png"])
def test_v3_rows_are_found_by_episode_and_frame_in_any_order(tmp_path, codec):
    root = lerobot(tmp_path, "v3.0", LENGTHS, codec=codec)
    rewrite_parquet(root, "data/*/*", lambda table: table.take(np.random.default_rng(0).permutation(len(table))))
    assert_exact(root)


def test_a_v2_template_with_chunk_index(tmp_path):
    root = lerobot(tmp_path, "v2.0", LENGTHS)
    edit_info(root, data_path="data/chunk-{chunk_index:03d}/episode_{episode_index:06d}.parquet")
    assert_exact(root)


@pytest.mark.parametrize("seed", range(6))
def test_metadata_as_people_save_it(tmp_path, seed):
    rng, root = np.random.default_rng(seed), lerobot(tmp_path, lengths=(7, 6))
    for path in sorted(root.glob("meta/*")):
        lines = path.read_text().splitlines()
        if path.suffix == ".jsonl" and rng.random() < 0.4:
            lines = json.dumps([json.loads(line) for line in reversed(lines)], indent=2).splitlines()
        ending = str(rng.choice(["\n", "\r\n", "\r", "\n\n", " \r\n\r\n"]))
        path.write_bytes((rng.choice(["", "\ufeff"]) + ending.join(lines) + rng.choice(["", ending])).encode())
    assert_exact(root, lengths=(7, 6))


def test_action_columns_are_chosen_by_name(tmp_path):
    root = lerobot(tmp_path)
    names = {"action": "action.z", "observation.state": "action.a"}
    rewrite_parquet(root, "data/*/*", lambda table: table.rename_columns(names))
    features = json.loads((root / "meta/info.json").read_text())["features"]
    depth = {"depth": {"dtype": "video", "info": {"video.is_depth_map": True}}}
    edit_info(root, features={names.get(key, key): value for key, value in features.items()} | depth)
    source = LeRobotSet(root)
    assert source.cameras == [CAMERA]
    assert np.array_equal(source.controls(1)["action"], np.hstack([-actions(1, 17), actions(1, 17)]))
    assert np.array_equal(LeRobotSet(root, ["action.z"]).controls(1)["action"], actions(1, 17))
    with pytest.raises(UserError, match=r"Choose from: action\.z, action\.a"):
        LeRobotSet(root, ["action"])
    edit_info(root, features={CAMERA: features[CAMERA]})
    with pytest.warns(LitloomWarning, match=r"without actions, but has the column\(s\) action\.a, action\.z"):
        assert "action" not in LeRobotSet(root).controls(0)
    assert np.array_equal(LeRobotSet(root, ["action.z"]).controls(1)["action"], actions(1, 17))


@pytest.mark.parametrize(
    ("columns", "chosen"),
    [
        ("actions.hand actions.arm observation.state", "actions.arm actions.hand"),
        ("Action action_left", "Action"),
        ("action_left action/right action_is_pad", "action/right action_left"),
        ("joint_action observation.last_action", "joint_action"),
        ("leftArmAction traction next.action", "leftArmAction"),
        ("action.arm actions.arm", "action.arm"),
        ("observation.state contact", ""),
    ],
)
def test_actions_as_converters_spell_them(columns, chosen):
    assert default_action_keys(columns.split()) == chosen.split()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_path": "../{episode_index}.parquet"}, "leads outside"),
        ({"data_path": "/tmp/{episode_index}.parquet"}, "leads outside"),
        ({"data_path": "data/{episode_index.real}.parquet"}, "unknown field"),
        ({"data_path": "data/{episode_index:999999999d}.parquet"}, "unknown field"),
        ({"data_path": None}, "must be a path template"),
        ({"codebase_version": "v1.6"}, r"reads v2\.0"),
        ({"fps": "fast"}, "fps is 'fast'"),
        ({"features": []}, "features must"),
    ],
)
def test_a_bad_info_file_is_named(tmp_path, change, message):
    edit_info(lerobot(tmp_path, lengths=(3,)), **change)
    with pytest.raises(UserError, match=f"info.json.*{message}"):
        LeRobotSet(tmp_path).controls(0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"episode_index": 1,', "not valid JSON"),
        ('{"episode_index": 1}', "length is missing"),
        ('{"episode_index": 0, "length": 3}', "episode 0 is listed twice"),
        ("7", "expected a JSON object"),
        ('{"a":' * 100_000, "a value is nested too deeply"),
    ],
    ids=range(5),
)
def test_a_bad_line_is_named(tmp_path, line, message):
    path = lerobot(tmp_path, lengths=(3,)) / "meta/episodes.jsonl"
    path.write_text(f"{path.read_text()}\n{line}\n")
    with pytest.raises(UserError, match=f"episodes.jsonl, line 3: {message}"):
        LeRobotSet(tmp_path)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["x", "y", "grip"], "x,y,grip"),
        ([["x", "y", "grip"]], "x,y,grip"),
        ({"motors": ["x", "y", "grip"]}, "x,y,grip"),
        ({"grip": 2, "x": 0, "y": 1}, "x,y,grip"),
        (["action"], "action 0,action 1,action 2"),
        (None, "action 0,action 1,action 2"),
    ],
)
def test_the_actions_names_as_writers_give_them(names, expected):
    features = LeRobotSet(root := lerobot("set", lengths=(3,))).layout.features
    features["action"]["names"] = names
    edit_info(root, features=features)
    assert ",".join(LeRobotSet(root).action_names()) == expected
