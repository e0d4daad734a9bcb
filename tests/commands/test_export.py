"""An export is what people hand on: it checks itself, names no path, and holds footage only on request."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from litloom.lit_models import KNNLM, InterventionPolicy, Simulator, UserError, VideoVAE
from litloom.lit_models.core.io.export_paths import without_paths
from support.hand import hand_frame
from support.running import checkpoint, litloom
from support.world import footage_of

RELEASED = Path(__file__).parents[1] / "released/v1_0.2"


def configs(folder):
    return "".join(path.read_text() for path in Path(folder).rglob("*") if path.suffix in (".json", ".md"))


def test_footage_goes_in_only_on_request(robot_demo, refused, capsys):
    for number, ckpt in enumerate([robot_demo / "world/checkpoints/best.ckpt", robot_demo / "model"]):
        assert litloom("export", "--ckpt", ckpt, "--out", f"shared/{number}") == 0
        assert "holds no footage" in capsys.readouterr().out
        files = {path.name for path in Path(f"shared/{number}").rglob("*")}
        assert files - {"state"} == {"README.md", "config.json", "model.safetensors", "test_record.json", "vae"}
    sim = Simulator.from_pretrained("shared/0")
    assert sim.starts == []
    assert sim.reset(hand_frame(0, 0)).shape == (24, 32, 3)
    assert "--cache" in refused("rollout", "--ckpt", "shared/0", "--out", "a.mp4")
    assert "--cache" in refused("export", "--ckpt", "shared/0", "--out", "lacking", "--footage")
    assert litloom("export", "--ckpt", robot_demo / "model", "--out", "whole", "--footage") == 0
    assert "the first picture, the first state and the recorded actions of 6 episodes" in capsys.readouterr().out
    assert len(list(Path("whole/videos").iterdir())) == len(Simulator.from_pretrained("whole").starts) == 6


@pytest.mark.parametrize("name", ["video_vae", "world", "memory_lm", "knn_lm", "detector", "intervention", "ppo"])
def test_no_export_names_a_path(name):
    saved = torch.load(RELEASED / f"{name}.ckpt", weights_only=True)
    if name != "ppo":
        saved["datamodule_hyper_parameters"]["path"] = "/home/alice/data"
    saved["hyper_parameters"]["init_from"] = "alice/runs/first.ckpt"
    torch.save(saved, "last.ckpt")
    assert litloom("export", "--ckpt", "last.ckpt", "--out", "export") == 0
    assert not any(word in configs("export") for word in ("alice", "/tmp/", "./backbone"))
    if cls := {"knn_lm": KNNLM, "intervention": InterventionPolicy}.get(name):
        torch.testing.assert_close(cls.from_pretrained("export").state_dict(), saved["state_dict"])


def test_the_demos_export_names_no_path_and_asks_for_its_data_once_it_has_moved(robot_demo, refused):
    assert str(robot_demo.parent) not in configs(robot_demo / "model")
    shutil.copytree(robot_demo / "model", "model")
    assert "Give it with --data.path" in refused("test", "--ckpt_path", "model")
    assert litloom("rollout", "--ckpt", "model", "--out", "a.mp4", "--compare") == 0
    torch.testing.assert_close(*(footage_of(path).episode(5).picture for path in ("model", robot_demo / "model")))


def test_the_rooms_export_compares_without_its_cache(demo):
    shutil.copytree(demo / "model", "model")
    assert litloom("rollout", "--ckpt", "model", "--out", "a.mp4", "--compare", "--frames", 3) == 0


def test_a_robots_run_resumes_under_its_own_config_file(robot_demo, capsys):
    run = robot_demo / "world"
    flags = "--config", run / "config.yaml", "--ckpt_path", run / "checkpoints/last.ckpt", "--trainer.max_steps", 21
    assert litloom("fit", *flags, "--trainer.default_root_dir", "more") == 0
    assert "memory_selection" not in capsys.readouterr().err


def test_what_only_looks_like_a_path_stays_and_what_a_class_of_the_users_needs_is_named():
    origin = {"views": ["/camera/rgb"], "vae": {"name": "Wan-AI/Wan2.2"}, "cache": "C:\\Users\\alice\\cache"}
    network = {"class_path": "mine.Net", "init_args": {"table": "/data/table.npy"}}
    config = {"litloom": {"class_path": "litloom.X", "origin": origin}, "hyper_parameters": {"network": network}}
    with pytest.warns(match="The export names /data/table.npy"):
        hidden = without_paths(config)
    assert hidden["litloom"]["origin"] == origin | {"cache": "<path 1>"}
    assert hidden["hyper_parameters"] == config["hyper_parameters"]


@pytest.mark.parametrize("name", ["model.safetensors", "starts.safetensors", "vae/model.safetensors"])
def test_changed_tensors_are_refused(robot_demo, name):
    path = shutil.copytree(robot_demo / "model", Path("model")) / name
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    max(tensors.values(), key=torch.numel).view(-1)[:5] = 0
    save_file(tensors, path)
    with pytest.raises(UserError, match="fails its checksum"):
        Simulator.from_pretrained("model")


def test_wans_vae_checks_itself_too():
    assert litloom("export", "--ckpt", RELEASED.with_name("v1") / "wan_vae.ckpt", "--out", "export") == 0
    path = Path("export/diffusion_pytorch_model.safetensors")
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    with pytest.raises(UserError, match="fails its checksum"):
        VideoVAE.from_pretrained("export")


def test_an_export_leaves_out_what_is_gone_and_says_so(robot_demo, capsys):
    saved = checkpoint(robot_demo / "world")
    saved["litloom"]["origin"]["cache"] = "/gone/cache"
    saved["litloom"]["origin"]["vae"]["name"] = "/gone/vae.ckpt"
    torch.save(saved, "last.ckpt")
    assert litloom("export", "--ckpt", "last.ckpt", "--out", "neither") == 0
    assert "holds no VAE" in capsys.readouterr().err
    with pytest.raises(UserError, match="vae="):
        Simulator.from_pretrained("neither")
    assert Simulator.from_pretrained("neither", vae=robot_demo / "model/vae").starts == []

    header = shutil.copytree(robot_demo / "cache", Path("moved")) / "cache.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"dataset_root": "/gone/set"}))
    moved = "--cache", "moved", "--vae", robot_demo / "model"
    assert litloom("export", "--ckpt", "last.ckpt", *moved, "--out", "again", "--footage") == 0
    assert "starting pictures are decoded latents" in capsys.readouterr().err


def test_a_released_export_loads_with_its_footage():
    sim = Simulator.from_pretrained(RELEASED / "robot/demo/model")
    sim.reset(sim.starts[0])
    assert [start.episode for start in sim.starts[:2]] == [5, 2]
    assert sim.step(sim.starts[0].actions[:4]).shape == (1, 24, 32, 3)
