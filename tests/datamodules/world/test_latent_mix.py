"""Several caches in one run."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from litloom.datamodules import LatentDataModule
from litloom.lit_models import Simulator, UserError, WorldModel
from support.cards import run_card_program
from support.data import decode_video, lerobot
from support.faults import using
from support.running import assert_identical, in_processes, litloom, weights

CACHE = "cache", "--what", "latents", "--vae", "pooling", "--height", 16, "--width", 16


def cache(root, name, width, scale, *flags, sign=1):
    """A robot whose first action sets the next frame's brightness."""

    def actions(episode, length):
        return scale * np.random.default_rng([episode, width]).uniform(-1, 1, (length, width)).astype(np.float32)

    def picture(episode, frame, _):
        return np.full((32, 48, 3), 128 + 100 * sign * actions(episode, 30)[frame - 1, 0] / scale, np.uint8)

    data = lerobot(root / f"{name}-set", lengths=[30] * 5, codec="png", picture=picture, acts=actions)
    info = data / "meta/info.json"
    info.write_text(info.read_text().replace('"shape": [\n    3\n   ]', f'"shape": [{width}]'))
    assert litloom(*CACHE, "--dataset-root", data, "--out", root / name / "cache", *flags) == 0
    return root / name / "cache"


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    root = tmp_path_factory.mktemp("robots")
    return {"arm": cache(root, "arm", 2, 100), "hand": cache(root, "hand", 5, 0.01, sign=-1)}


def fit(caches, folder, *flags):
    path = "--data.path", json.dumps([str(path) for path in caches.values()])
    return "fit", "--config", "world/tiny", *path, "--trainer.default_root_dir", folder, *flags


def test_batches_follow_the_weights_and_each_set_keeps_its_statistics(caches):
    data = LatentDataModule(list(caches.values())[::-1], batch_size=8, weights=[1, 3], frame_stride=[2, 1])
    data.setup()
    model = WorldModel()
    model.adapt(data.summary)
    batches = [batch for _ in range(20) for batch in data.train_dataloader()][:20]
    controls = torch.cat([model.normalizer.controls(batch).action for batch in batches]).unflatten(2, (2, 9))
    which = controls[:, 0, 0, -2:].argmax(dim=1)
    assert Counter(which.tolist()) == {0: 120, 1: 40}
    for number, own in enumerate((slice(0, 2), slice(2, 7))):
        rows = controls[which == number]
        assert rows[:, 1:, :, own].std() == pytest.approx(1, abs=0.1)
        rows[..., own] = 0
        assert (rows == torch.eye(9)[7 + number]).all()  # Also at an episode's first frame, which has no action.

    for name, stride in (("arm", 1), ("hand", 2)):
        alone = LatentDataModule(caches[name], frame_stride=stride, batch_size=8)
        alone.setup()
        view = model.for_dataset(name)
        assert_identical(view.normalizer.action_std, alone.summary.statistics["action_std"])
        mixed = next(batch for batch in data.val_dataloader() if batch["dataset_batch"] == (name, 0))
        own = next(iter(alone.val_dataloader()))
        assert_identical(view.normalizer.controls(own).action, model.normalizer.controls(mixed).action)


@pytest.mark.slow
def test_one_model_learns_two_robots_that_answer_oppositely(caches, refused, capsys):
    assert litloom(*fit(caches, "run", "--trainer.max_steps", 120, "--trainer.val_check_interval", 120)) == 0
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt", "--model.perceptual", "none") == 0
    scores = json.loads(Path("run/test_metrics.json").read_text())
    assert litloom("export", "--ckpt", "run/checkpoints/last.ckpt", "--out", "export", "--footage") == 0
    for name, action, sign in (("arm", [80, 0], 1), ("hand", [0.008, 0, 0, 0, 0], -1)):
        assert scores[f"test/{name}/psnr"] > scores[f"test/{name}/psnr_wrong_controls"] + 5
        assert scores[f"test/{name}/clips"] == 2
        assert f"### Scores of `{name}`\n\nThe model generated 2 clips" in Path("export/README.md").read_text()
        assert f"{name}: Over" in Path("run/test_verdict.txt").read_text()
        assert {f"test_{name}.mp4", f"test_{name}_horizon.png"} <= {path.name for path in Path("run/media").iterdir()}
        sim = Simulator.from_pretrained("export", dataset=name)
        assert sim.starts[0].actions.shape[1] == len(action)
        sim.reset(sim.starts[0])
        assert sign * (sim.step(action).mean() - 128) > 40
        assert litloom("rollout", "--ckpt", "export", "--dataset", name, "--out", "a.mp4") == 0
        assert len(decode_video("a.mp4")) == 30
    assert run_card_program("export")["frames"].shape[1:] == (16, 16, 3)
    assert "from: arm, hand" in refused("rollout", "--ckpt", "export", "--out", "a.mp4")
    with pytest.raises(UserError, match="no data set leg"):
        Simulator.from_pretrained("export", dataset="leg")
    assert "[arm, hand] and a single cache" in refused("test", "--ckpt_path", "export", "--data.path", caches["arm"])
    renamed = "--data.path", json.dumps({"z": str(caches["arm"]), "a": str(caches["hand"])})
    assert "[arm, hand], and the data is [a, z]" in refused(*fit(caches, "b", "--model.init_from", "export", *renamed))
    assert litloom(*fit(caches, "c", "--model.init_from", "export", "--trainer.max_steps", 1)) == 0
    assert litloom("predict", "--ckpt_path", "run/checkpoints/last.ckpt") == 0
    assert len(list(Path("run/predictions").glob("*/*.mp4"))) == 4


@pytest.mark.slow
def test_it_resumes_exactly_after_a_cache_has_moved_and_two_ranks_equal_one(caches):
    flags = "--trainer.max_steps", 6, "--data.weights", "[1, 2]", "--ckpt_path", "last"
    assert litloom(*fit(caches, "whole", *flags)) == 0
    assert litloom(*fit(caches, "run", *flags, *using("Terminate", batch=3))) == 143
    moved = json.dumps({"hand": str(shutil.copytree(caches["hand"], "elsewhere")), "arm": str(caches["arm"])})
    assert litloom("fit", "--ckpt_path", "run/checkpoints/last.ckpt", "--data.path", moved) == 0
    assert_identical(weights("run"), weights("whole"))
    two = "--config", "fsdp", "--trainer.devices", 2, "--data.batch_size", 2, "--trainer.val_check_interval", 3
    assert in_processes(2, *fit(caches, "two", *flags, *two)) == [0, 0]
    torch.testing.assert_close(weights("two"), weights("whole"), rtol=0, atol=5e-5)


def test_labels_with_cameras_mix_too(tmp_path):
    for name, episodes in (("near", "0-1"), ("far", "2-3")):
        assert litloom(*CACHE, "--mode", "clip", "--episodes", episodes, "--out", name) == 0
    command = "fit", "--config", "world/tiny", "--data.path", "near,far", "--trainer.max_steps", 2
    assert litloom(*command, "--trainer.default_root_dir", "run") == 0
    assert weights("run")["normalizer.camera_scale"].shape == (2,)
    sim = Simulator(WorldModel.from_pretrained("run/checkpoints/last.ckpt"), dataset="far")
    sim.reset(np.zeros((16, 16, 3), np.uint8))
    assert sim.step("w").shape == (4, 16, 16, 3)


@pytest.mark.parametrize(
    ("flags", "setting"), [(("--height", 32), "height"), (("--mode", "clip"), "mode"), (("--vae", None), "vae")]
)
def test_caches_that_do_not_fit_are_refused_by_the_settings_name(caches, tmp_path, refused, vae, flags, setting):
    other = cache(tmp_path, "odd", 2, 1, flags[0], flags[1] or vae)
    assert f"arm and odd differ in {setting}" in refused(*fit({"a": caches["arm"], "b": other}, "run"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--data.weights", "[1]"), "one for each data set"),
        (("--data.weights", "[1, 0]"), "above 0"),
        (("--data.weights", "{arm: 1, leg: 2}"), "arm, hand"),
        (("--data.episodes", "0-2"), "within one cache"),
        (("--data.path", "[a, a]"), "distinct names"),
        (("--data.path", "{a/b: c}"), "letters"),
        (("--data.path", "one", "--data.weights", "[1]"), "several caches"),
    ],
)
def test_mistakes_are_named(caches, refused, flags, cause):
    assert cause in refused(*fit(caches, "run", *flags))
