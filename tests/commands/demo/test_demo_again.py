"""Running `litloom demo` again: it continues, or redoes what its changed inputs affect, and loses nothing."""

import json
import shutil
from functools import partial
from pathlib import Path

import pyarrow as pa
import pytest
import torch

from litloom.commands.demo import recipes
from litloom.commands.demo.folder import OUTPUTS, DemoFolder
from litloom.commands.demo.plan import make_plan
from litloom.commands.demo.recipes import FitArguments
from litloom.commands.demo.sizes import SizeChoice
from litloom.lit_models import Simulator
from support.data import decode_video, encode_video, rewrite_parquet
from support.hand import hand_frame
from support.running import checkpoint, litloom

RELEASED = Path(__file__).parents[2] / "released/v1_0.2/robot"
DEMO = "demo", "--preset", "tiny", "--dataset-root", "set", "--out", "out"


@pytest.fixture(autouse=True)
def _short(monkeypatch):
    steps = {"max_steps": 1, "val_check_interval": 1}
    world = FitArguments(model={"network.width": 8, "perceptual": "none"}, trainer=steps)
    short = FitArguments(trainer=steps)
    monkeypatch.setattr(recipes, "TINY", {"vae": short, "state": short, "world": world})


@pytest.fixture
def copied(robot_demo):
    """A copy of a finished demo and of its data, whose files still name the originals."""
    shutil.copytree(robot_demo, "out")
    shutil.copytree(robot_demo.parent / "set", "set")
    Path("out/model/README.md").write_text("my model card")


def moved_aside():
    return {path.name for path in Path("out/previous").glob("*/*")}


def follow_inputs(preset="tiny", episodes=None, action_key=None):
    inputs = {"preset": preset, "rooms": False, "dataset_root": str(Path("set").resolve())}
    plan = make_plan(Path("set"), preset, None, episodes, action_key, DemoFolder(Path("new")), SizeChoice(preset))
    DemoFolder(Path("out")).follow_inputs(inputs | plan.inputs())
    return moved_aside()


def doubled(table, key="action"):
    column = pa.array([[2 * value for value in row] for row in table[key].to_pylist()])
    return table.set_column(table.column_names.index(key), key, column)


def change_actions():
    rewrite_parquet("set", "data/*/episode_000003.parquet", doubled)


def change_states():
    rewrite_parquet("set", "data/*/episode_000003.parquet", partial(doubled, key="observation.state"))


def change_frames():
    encode_video(next(Path("set").glob("videos/*/*/episode_000003.mp4")), [hand_frame(9, n) for n in range(25)])


@pytest.mark.usefixtures("copied")
@pytest.mark.slow
def test_in_another_place_it_continues_and_follows_a_vae_that_trained_on(robot_demo):
    before = Path("out/model/model.safetensors").stat().st_ino
    assert litloom(*DEMO) == 0
    assert (moved_aside(), Path("out/model/model.safetensors").stat().st_ino) == (set(), before)
    assert str(robot_demo.parent) not in Path("out/cache/cache.json").read_text()

    longer = "--ckpt_path", "out/vae/checkpoints/last.ckpt", "--data.path", "set", "--trainer.max_steps", 31
    assert litloom("fit", *longer) == litloom(*DEMO) == 0
    assert moved_aside() == set(OUTPUTS) - {"vae", "objects", "reward"}
    assert (checkpoint("out/vae")["global_step"], checkpoint("out/world")["global_step"]) == (31, 1)
    assert Path("out/previous/1/model/README.md").read_text() == "my model card"
    assert Simulator.from_pretrained("out/previous/1/model").starts


@pytest.mark.usefixtures("copied")
@pytest.mark.parametrize(
    ("change", "settings", "first"),
    [
        (change_frames, {}, "vae"),
        (None, {"episodes": [0, 1, 2, 3]}, "vae"),
        (None, {"preset": "demo"}, "vae"),
        (None, {"action_key": "observation.state"}, "cache"),
        (change_actions, {}, "world"),
        (change_states, {}, "state"),
    ],
)
def test_a_changed_input_sets_aside_just_what_depends_on_it(change, settings, first):
    assert follow_inputs() == set()
    if change:
        change()
    assert follow_inputs(**settings) == set(OUTPUTS[OUTPUTS.index(first) :]) - {"objects", "reward"}


@pytest.mark.usefixtures("copied")
def test_of_a_linked_export_only_the_link_moves():
    Path("out/model").rename("deployed")
    Path("out/model").symlink_to("../deployed")
    change_actions()
    follow_inputs()
    assert Path("deployed/README.md").exists()
    assert Path("out/previous/1/model").resolve() == Path("deployed").resolve()


@pytest.mark.usefixtures("copied")
def test_an_export_is_current_only_if_it_is_whole_and_has_the_best_weights():
    folder = DemoFolder(Path("out"))
    assert folder.export_is_current(None, None)
    best = folder.best.read_bytes()
    saved = checkpoint("out/world", "best")
    next(tensor for key, tensor in saved["state_dict"].items() if key.startswith("network.")).add_(1)
    torch.save(saved, folder.best)
    assert not folder.export_is_current(None, None)
    folder.best.write_bytes(best)
    Path("out/model/config.json").unlink()
    assert not folder.export_is_current(None, None)


@pytest.mark.parametrize("data", ["the same", "changed", "changed and cached"])
def test_a_released_demo_continues_only_on_the_data_that_trained_it(data):
    shutil.copytree(RELEASED / "demo", "out")
    shutil.copytree(RELEASED / "set", "set")
    if data != "the same":
        change_frames()
    if data == "changed and cached":  # As the release did, without training again.
        cache = "cache", "--what", "latents", "--dataset-root", "set", "--out", "out/cache", "--height", 24
        assert litloom(*cache, "--width", 32, "--vae", "out/vae/checkpoints/last.ckpt") == 0
    assert bool(follow_inputs()) == (data != "the same")
    if data == "the same":
        assert litloom(*DEMO) == 0
        assert moved_aside() == {"model"}
        assert checkpoint("out/world")["global_step"] == 20
        scores, then = (
            json.loads(Path(out, "world/test_metrics.json").read_text()) for out in ("out", RELEASED / "demo")
        )
        assert scores["test/psnr"] == pytest.approx(then["test/psnr"], abs=0.05)


def test_it_never_reads_its_own_videos_and_rolls_out_for_a_bounded_time(monkeypatch, refused):
    monkeypatch.setattr(recipes, "ROLLOUT_STEPS", 3)
    encode_video("clips/only.mp4", [hand_frame(0, frame) for frame in range(200)])
    command = "demo", "--preset", "tiny", "--dataset-root", "clips", "--out"
    assert litloom(*command, "clips/runs/demo") == 0
    assert len(decode_video("clips/runs/demo/rollout.mp4")) == 3
    plan = make_plan(Path("clips"), "tiny", None, None, None, DemoFolder(Path("new")), SizeChoice("tiny"))
    assert plan.episodes == [0]
    assert "read as data" in refused(*command, "clips")
    assert "read as data" in refused("demo", "--dataset-root", "clips/runs/demo", "--out", "other")


@pytest.mark.parametrize("name", ["cache/mine.txt", "rollout.mp4", "demo.json"])
def test_a_folder_with_the_users_own_files_is_refused(name, refused):
    path = Path("out", name)
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    assert "would replace it" in refused("demo", "--out", "out")
    assert [path] == [found for found in Path("out").rglob("*") if found.is_file()]


def test_a_second_demo_in_the_folder_is_refused(refused):
    with DemoFolder(Path("out")).locked():
        assert "Another demo is running" in refused("demo", "--out", "out")


@pytest.mark.usefixtures("copied")
@pytest.mark.slow
def test_a_copy_of_the_data_with_corrected_actions_keeps_the_vae():
    for path in Path("set").glob("data/*/*.parquet"):
        rewrite_parquet("set", f"data/*/{path.name}", doubled)
    assert litloom(*DEMO) == 0
    assert moved_aside() == set(OUTPUTS) - {"vae", "cache", "objects", "reward"}
