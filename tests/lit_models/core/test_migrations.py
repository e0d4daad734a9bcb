"""Checkpoints and exports of earlier releases, in today's form."""

import copy
import json
from pathlib import Path

import pytest
import torch

from litloom.lit_models import KNNLM, PPO, InterventionPolicy, MemoryLM, RiskDetector, UserError, VideoVAE
from litloom.lit_models.core.io.checkpoint import read_checkpoint
from litloom.lit_models.core.io.migrations import migrate
from support.running import assert_identical, litloom

RELEASED = Path(__file__).parents[2] / "released"
KNN_LM = RELEASED / "v1_0.2/knn_lm.ckpt"
FILES = sorted(path for path in RELEASED.glob("v*/*.ckpt") if path.is_file())


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_checkpoint_is_migrated_once_and_keeps_what_it_had(path):
    stored = torch.load(path, weights_only=True)["litloom"]
    checkpoint = read_checkpoint(path)
    header = copy.deepcopy(checkpoint["litloom"])
    assert {"keywords", "loss_scales", "precision"} <= header.keys()
    if "inputs" in stored:
        stored["inputs"]["action_rows"] = header["inputs"]["action_rows"]
    changed = [key for key in stored if repr(stored[key]) != repr(header[key])]
    assert changed == (["pipeline"] if path == KNN_LM else [])
    migrate(checkpoint)
    assert repr(checkpoint["litloom"]) == repr(header)


@pytest.mark.parametrize("checkpoint", [{}, {"litloom": None}, {"litloom": {"format_version": 2}}])
def test_a_foreign_or_newer_checkpoint_is_left_alone(checkpoint):
    before = copy.deepcopy(checkpoint)
    migrate(checkpoint)
    assert checkpoint == before


def test_a_knn_lm_that_says_memory_lm_opens_as_a_checkpoint_and_as_an_export():
    stored = torch.load(KNN_LM, weights_only=True)
    assert stored["litloom"]["pipeline"] == "memory_lm"
    assert litloom("export", "--ckpt", KNN_LM, "--out", "export") == 0
    config = json.loads(Path("export/config.json").read_text())
    assert config["litloom"]["pipeline"] == "knn_lm"
    config["litloom"]["pipeline"] = "memory_lm"
    del config["litloom"]["split"]
    Path("export/config.json").write_text(json.dumps(config))

    for path in (KNN_LM, "export"):
        assert_identical(dict(KNNLM.from_pretrained(path).state_dict()), dict(stored["state_dict"]))
        assert litloom("generate", "--ckpt", path, "--prompt", "a", "--max-new-tokens", 1, "--sources") == 0
        with pytest.raises(UserError, match=r"KNNLM\.from_pretrained"):
            MemoryLM.from_pretrained(path)
    with pytest.raises(UserError, match="is of the memory_lm pipeline"):
        KNNLM.from_pretrained(RELEASED / "v1_0.2/memory_lm.ckpt")


def test_what_lightning_reads_by_itself_is_migrated_too():
    assert "released" in KNNLM.load_from_checkpoint(KNN_LM).split.record
    vae = VideoVAE.load_from_checkpoint(RELEASED / "v1/video_vae.ckpt")
    assert "room_episodes" in vae.episode_history.own["arguments"]


@pytest.mark.parametrize("cls", [VideoVAE, PPO, RiskDetector, InterventionPolicy])
def test_a_raw_checkpoint_of_the_first_release_loads(cls):
    path = RELEASED / f"v1/{cls.pipeline}.ckpt"
    stored = torch.load(path, weights_only=True)
    for module in (cls.from_content(copy.deepcopy(stored), path), cls.load_from_checkpoint(path)):
        assert_identical(dict(module.state_dict()), dict(stored["state_dict"]))


def test_from_content_migrates_before_it_checks_the_pipeline():
    assert "released" in KNNLM.from_content(torch.load(KNN_LM, weights_only=True), KNN_LM).split.record


def test_a_released_dialogue_split_is_still_one_after_it_is_stored_again():
    detector = RiskDetector.from_pretrained(RELEASED / "v1_0.2/detector.ckpt")
    again = RiskDetector.from_description(detector.description(), detector.state_dict())
    assert again.split.is_released
    assert again.split == detector.split


@pytest.mark.parametrize(("views", "kept"), [("head", 30.0), ("head,wrist", None), (["a", "b", "c"], None)])
def test_an_earlier_releases_score_is_dropped_if_it_counted_black_quarters(views, kept):
    def migrated_score(**header):
        checkpoint = torch.load(RELEASED / "v1_0.2/video_vae.ckpt", weights_only=True)
        checkpoint["datamodule_hyper_parameters"].update(as_cached=True, views=views)
        checkpoint["litloom"].update(header, validation_psnr=30.0)
        migrate(checkpoint)
        return checkpoint["litloom"]["validation_psnr"]

    assert migrated_score() == kept
    assert migrated_score(scores_only_cameras=True) == 30
