"""Data sets and exports that are given by their names on the Hub."""

from pathlib import Path

import numpy as np
import pytest

from litloom.datamodules.sources.hub import local_dataset
from litloom.lit_models import Simulator, UserError, WorldModel
from support.data import CAMERA, lerobot
from support.hub import local_hub
from support.running import assert_identical, litloom
from support.wan import save_text_encoder


@pytest.fixture
def hub(monkeypatch):
    with local_hub(monkeypatch) as server:
        yield server


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_cache_from_the_hub_equals_a_local_one_and_fetches_only_its_videos(hub, vae, version):
    hub.repositories["dataset", "lab/robot"] = lerobot("set", version, cameras=(CAMERA, "observation.images.wrist"))
    flags = (
        "cache",
        "--what",
        "latents",
        "--vae",
        vae,
        "--views",
        CAMERA,
        "--episodes",
        1,
        "--height",
        16,
        "--width",
        16,
    )
    for _ in range(2):
        assert litloom(*flags, "--dataset-root", "lab/robot", "--out", "from_hub") == 0
    assert litloom(*flags, "--dataset-root", "set", "--out", "local") == 0
    file = "latents/episode_000001.npy"
    assert np.array_equal(np.load(f"from_hub/{file}"), np.load(f"local/{file}"))
    (video,) = [name for name in hub.sent if name.endswith(".mp4")]
    assert CAMERA in video
    assert litloom("verify", "from_hub") == 0


def test_without_views_only_four_colour_cameras_are_fetched(hub):
    hub.repositories["dataset", "lab/robot"] = lerobot("set", lengths=(2,), cameras=("a_depth", *"abcde"))
    local_dataset("lab/robot")
    assert {Path(name).parent.name for name in hub.sent if name.endswith(".mp4")} == set("abcd")


def test_the_text_is_cached_without_any_video(hub):
    hub.repositories["dataset", "lab/robot"] = lerobot("set")
    save_text_encoder("t5")
    assert litloom("cache", "--what", "text", "--dataset-root", "lab/robot", "--text-encoder", "t5", "--out", "c") == 0
    assert not [name for name in hub.sent if name.endswith(".mp4")]


def test_an_export_opens_by_its_name_and_again_without_the_network(hub, robot_demo, monkeypatch):
    hub.repositories["model", "lab/simulator"] = robot_demo / "model"
    local = WorldModel.from_pretrained(robot_demo / "model").state_dict()
    assert_identical(WorldModel.from_pretrained("lab/simulator").state_dict(), local)
    assert litloom("rollout", "--ckpt", "lab/simulator", "--out", "out.mp4", "--frames", 2, "--compare") == 0
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Path("lab").mkdir()
    assert Simulator.from_pretrained("hf://lab/simulator").starts
    with pytest.raises(UserError, match="lab/simulator does not exist"):
        Simulator.from_pretrained("lab/simulator")


def test_a_wrong_name_a_wrong_camera_and_anothers_model_are_named_before_anything_large_is_fetched(hub, refused):
    hub.repositories["dataset", "lab/robot"] = lerobot("set")
    Path("other").mkdir()
    Path("other/config.json").write_text("{}")
    Path("other/model.safetensors").write_text("large")
    hub.repositories["model", "lab/other"] = Path("other")
    assert "did not download from Hugging Face" in refused("demo", "--dataset-root", "lab/robt")
    assert f"Choose from: {CAMERA}" in refused("demo", "--dataset-root", "lab/robot", "--views", "top")
    assert "not written by `litloom export`" in refused("rollout", "--ckpt", "lab/other", "--out", "out.mp4")
    assert not [name for name in hub.sent if name.endswith((".mp4", ".safetensors"))]


@pytest.mark.slow
def test_the_demo_runs_from_a_hub_name(hub, robot_demo):
    hub.repositories["dataset", "lab/robot"] = robot_demo.parent / "set"
    assert litloom("demo", "--preset", "tiny", "--dataset-root", "hf://datasets/lab/robot", "--out", "out") == 0
    assert_identical(*(WorldModel.from_pretrained(out / "model").state_dict() for out in (Path("out"), robot_demo)))
    assert "datasets:\n- lab/robot\n" in Path("out/model/README.md").read_text()
