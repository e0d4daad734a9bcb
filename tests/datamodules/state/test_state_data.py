"""Finding a data set's state, cutting it into clips, and refusing data that a model cannot take."""

import json

import numpy as np
import pyarrow as pa
import pytest

from litloom.datamodules import StateDataModule
from litloom.datamodules.sources.lerobot.columns import default_state_keys
from litloom.lit_models import UserError
from litloom.lit_models.core.errors import LitloomWarning
from support.data import edit_info, lerobot, rewrite_parquet
from support.running import litloom

FIT = "fit", "--config", "state/tiny", "--trainer.max_steps", 1, "--data.path", "set", "--trainer.default_root_dir"
LAST = "run/checkpoints/last.ckpt"


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ("action state observation.state observation.state.arm", "observation.state"),
        ("state state.arm observation.state.arm", "state"),
        ("observation.state.hand observation.state.arm state.arm", "observation.state.arm observation.state.hand"),
        ("state.joints state.gripper", "state.gripper state.joints"),
        ("action observation.environment_state next.state statement", ""),
    ],
)
def test_the_default_columns(columns, expected):
    assert default_state_keys(columns.split()) == expected.split()


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_clip_has_consecutive_rows_of_one_episode_and_masks_its_padding(version):
    """The sample's action is (episode, row, 7), and its state is the negative of that."""
    lerobot("set", version, lengths=(20, 4, 18, 15, 12))
    data = StateDataModule("set", horizon_seconds=0.2, batch_size=5, val_fraction=0.2)
    data.setup("fit")
    seen = set()
    for batch in data.train_dataloader():
        assert batch["state"].shape == (5, 7, 3)
        for state, action, mask in zip(batch["state"], batch["action"], batch["mask"], strict=True):
            episode, first, _ = action[0].tolist()
            steps = 3 if episode == 1 else 6
            assert mask.tolist() == [row < steps for row in range(6)]
            expected = [[episode, first + row, 7] for row in range(steps + 1)]
            assert (-state[: steps + 1]).tolist() == expected
            assert action[:steps].tolist() == expected[:-1]
            seen.add(episode)
    assert seen == {0, 1, 3}
    assert {trajectory.action[0, 0].item() for trajectory in data.trajectories()} == seen


def test_episodes_that_are_not_downloaded_are_left_out_with_a_warning():
    root = lerobot("set", lengths=(9,) * 5)
    next(root.glob("data/*/episode_000001.parquet")).unlink()
    with pytest.warns(LitloomWarning, match=r"Left out 1 episode.*\(1\)"):
        assert "trains on 2 episode(s) (0,3)" in StateDataModule("set", val_fraction=0.2).describe_split()
    with pytest.raises(UserError, match="episode_000001"):
        StateDataModule("set", episodes="0-4").setup()


def with_state(values):
    def change(table):
        column = pa.array(np.tile(values, (len(table), 1)).tolist())
        return table.set_column(table.column_names.index("observation.state"), "observation.state", column)

    return change


@pytest.mark.parametrize(
    ("values", "words"),
    [([0.0, np.nan, 0.0], "not finite"), ([0.0, 1.0], "3 and 3 in episode 0; 2 and 3 in episode 1")],
)
def test_a_faulty_state_is_named(refused, values, words):
    lerobot("set")
    rewrite_parquet("set", "data/*/episode_000001.parquet", with_state(values))
    assert words in refused(*FIT, "run")


def test_a_data_set_without_a_state_lists_its_columns(refused):
    root = lerobot("set")
    assert "Choose from: action, observation.state" in refused(*FIT, "run", "--data.state_keys", "joints")
    features = json.loads((root / "meta/info.json").read_text())["features"]
    del features["observation.state"]
    edit_info(root, features=features)
    assert "--data.state_keys from: action" in refused(*FIT, "run")
    assert "no LeRobot data set" in refused(*FIT, "run", "--data.path", "set/videos")


def test_a_model_refuses_other_columns_and_another_rate(refused):
    root = lerobot("set", lengths=(9,) * 5)
    assert litloom(*FIT, "run") == 0
    assert "differ in state_keys" in refused("test", "--ckpt_path", LAST, "--data.state_keys", "action")
    edit_info(root, fps=15)
    assert "differ in fps" in refused("test", "--ckpt_path", LAST)
    assert "differ in fps" in refused(*FIT, "tuned", "--model.init_from", LAST)


def test_what_trained_a_model_is_never_held_out_later(capsys):
    lerobot("set", lengths=(9,) * 8)
    assert litloom(*FIT, "run", "--data.episodes", "2-7") == 0
    assert "validates on 1 episode(s) (4); tests on 1 episode(s) (7)" in capsys.readouterr().out
    assert litloom(*FIT, "tuned", "--model.init_from", LAST, "--data.episodes", "0-6") == 0
    assert "validates on 1 episode(s) (4); tests on 1 episode(s) (1)" in capsys.readouterr().out
