"""A reward model: what it learns, when it is trusted, and its place beside a world model."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from litloom.callbacks.score_record import ScoreRecord
from litloom.commands.evaluate.judging import Judging
from litloom.commands.export.scores import store_scores
from litloom.datamodules import RewardDataModule
from litloom.datamodules.objects.table import table_episode
from litloom.lit_models import RewardModel, RobotVectorEnv, Simulator, UserError
from litloom.lit_models.reward.network import augmented
from litloom.lit_models.reward.scores import judge_metrics, judge_scores
from litloom.lit_models.reward.verdict import judges_success
from support.cards import card_of
from support.running import litloom, plain_trainer
from support.table import CAMERA, table_set

pytestmark = pytest.mark.xdist_group("table")

PASSING = {
    "success_balanced_accuracy": 0.9,
    "episode_balanced_accuracy": 0.9,
    "successful_episodes": 3,
    "failed_episodes": 3,
}


def brightness_episode(succeeds):
    """Success shows as a white last picture."""
    pictures = torch.zeros(4, 1, 8, 8, 3, dtype=torch.uint8)
    pictures[-1] = 255 * succeeds
    return {"pictures": pictures, "success": torch.tensor([0, 0, 0, succeeds])}


def test_it_learns_the_tables_reward_and_success_on_held_out_episodes():
    small = "--model.width", 8, "--model.lr", 0.01, "--data.side", 20, "--data.batch_size", 32
    length = "--trainer.max_steps", 400, "--trainer.val_check_interval", 400, "--data.test_fraction", 0.3
    assert litloom("fit", "--config", "reward/robot", *small, *length, "--trainer.default_root_dir", "run") == 0
    assert litloom("test", "--ckpt_path", "run/checkpoints/best.ckpt") == 0
    scores = json.loads(Path("run/test_metrics.json").read_text())
    assert scores["test/reward_r2"] > 0.9
    assert scores["test/success_balanced_accuracy"] > 0.75
    assert "tells success from failure" in Path("run/test_verdict.txt").read_text()

    unseen = table_episode(1000)
    enlarged = unseen["video"][1:].repeat(2, axis=1).repeat(3, axis=2)
    judged = RewardModel.from_pretrained("run/checkpoints/best.ckpt").judge([enlarged])
    assert np.corrcoef(judged["reward"], unseen["reward"][:-1])[0, 1] > 0.9


def test_it_is_trusted_on_success_only_once_it_has_told_a_failed_episode_apart():
    model = RewardModel(4, lr=0.02, warmup_steps=1)
    both = DataLoader([brightness_episode(1), brightness_episode(0)], batch_size=2)
    plain_trainer(max_steps=25).fit(model, both)
    (on_both,) = plain_trainer().test(model, both, verbose=False)
    assert on_both["test/episode_balanced_accuracy"] == on_both["test/success_balanced_accuracy"] == 1
    assert on_both["test/failed_episodes"] == on_both["test/successful_episodes"] == 1
    assert "only with 3 of each" in model.verdict
    (on_successes,) = plain_trainer().test(model, DataLoader([brightness_episode(1)]), verbose=False)
    assert "test/success_balanced_accuracy" not in on_successes
    assert "is untested on success" in model.verdict
    assert not judges_success({"success_balanced_accuracy": 0.95, "episode_balanced_accuracy": 0.5})


def test_the_scores_are_those_of_counting_by_hand():
    logits = torch.tensor([[-1.0, 1, 1], [-1, 1, 9]])
    batch = {"success": torch.tensor([[-1, 0, 1], [0, 0, 0]]), "reward": torch.tensor([[0.0, 1, 2], [1, 1, 9]])}
    mask = torch.tensor([[True, True, True], [True, True, False]])
    scores = judge_scores(torch.ones(2, 3), logits, batch, mask, ["reward", "success"])
    metrics = judge_metrics({key: values.mean() for key, values in scores.items()})
    assert metrics["success_balanced_accuracy"] == pytest.approx((1 + 1 / 3) / 2)
    assert metrics["episode_success_accuracy"] == 0.5
    assert metrics["reward_r2"] == pytest.approx(0, abs=1e-6)  # It predicts the mean.


def test_without_noise_the_augmentation_changes_nothing():
    pictures = torch.rand(2, 3, 6, 10)
    torch.testing.assert_close(augmented(pictures, torch.zeros(2, 4)), pictures)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pictures": torch.zeros(1, 4, 1, 8, 8, 3)}, "Give uint8"),
        ({"success": torch.zeros(1, 3)}, r"success is \[1, 3\], and must be \[1, 4\]"),
        ({"pictures": torch.zeros(1, 4, 2, 8, 8, 3, dtype=torch.uint8)}, "cameras, height and width"),
    ],
)
def test_a_wrong_batch_is_refused(change, message):
    batch = next(iter(DataLoader([brightness_episode(1)])))
    model = RewardModel(4)
    model.build(batch)
    with pytest.raises(UserError, match=message):
        model.loss(batch | change)


def test_the_demos_world_model_is_judged_by_its_own_pictures(table_models):
    sim = Simulator.from_pretrained(table_models / "demo/model")
    assert "## The reward model" in card_of(table_models / "demo/model")
    assert sim.reward_model.judged_labels == []
    untrusted = RobotVectorEnv(sim, 1)
    untrusted.reset(seed=0)
    sim.reward_model.network.head[-1].bias.data[1] = 100
    _, rewards, terminated, _, _ = untrusted.step(np.ones((1, 2), np.float32))
    assert (rewards.tolist(), terminated.tolist()) == ([0], [False])

    sim.reward_model.failed_labels = ["success"]
    sim.reward_model.network.head[-1].bias.data[0] = 2  # Its untrained rewards would all be clipped.
    envs = RobotVectorEnv(sim, 2, dataset_keys=True)
    envs.reset(seed=0)
    for _ in range(sim.rows_per_step + 1):
        observations, rewards, *_ = envs.step(np.ones((2, 2), np.float32))
        assert rewards == pytest.approx(sim.reward_model.judge([observations[CAMERA]])["reward"], abs=1e-6)
    assert rewards[0] != rewards[1]


@pytest.mark.parametrize(
    ("scores", "kind"),
    [({}, "none"), ({"reward_r2": 0.9}, "reward"), (PASSING, "success"), (PASSING | {"failed_episodes": 2}, "none")],
)
def test_evaluate_scores_by_the_reward_model_only_if_it_passed_its_test(table_models, scores, kind):
    reward = Path(shutil.copytree(table_models / "demo/model/reward", "reward"))
    record = ScoreRecord.read(reward)
    store_scores(replace(record, scores=record.scores | scores), reward)
    assert litloom("export", "--ckpt", table_models / "demo/model", "--reward-model", reward, "--out", "copy") == 0
    assert Judging.of(Simulator.from_pretrained("copy"), Path("copy"), None).kind == kind


def test_it_judges_an_object_models_pictures_where_that_models_own_judge_failed(table_models):
    sim = Simulator.from_pretrained(table_models / "model")
    sim.reward_model.failed_labels = []
    sim.reward_model.network.head[-1].bias.data[1] = 100
    for failed, succeeds in (([], False), (["success"], True)):
        sim.object_model.failed_labels = failed
        envs = RobotVectorEnv(sim, 1)
        envs.reset(seed=0)
        assert envs.step(np.zeros((1, 2), np.float32))[4]["is_success"].tolist() == [succeeds]


def test_failures_that_were_recorded_last_are_trained_on_and_held_out():
    def failures_last(number, columns):
        return columns | {"next.success": (np.arange(len(columns["action"])) > 20) & (number < 15)}

    data = RewardDataModule(table_set(Path("set"), 20, failures_last), val_fraction=0.1, test_fraction=0.2)
    data.setup()
    train, _, test = ([span.episode for span in spans] for spans in data.split.spans)
    assert test == [12, 13, 14, 19]
    assert sum(episode >= 15 for episode in train) >= 3


def test_a_reward_model_of_other_cameras_is_refused(table_models, robot_demo, refused):
    reward = "--reward-model", table_models / "demo/model/reward"
    assert "differ in their cameras" in refused("export", "--ckpt", robot_demo / "model", *reward, "--out", "other")


def test_successes_alone_are_refused_with_what_to_record(refused):
    def all_succeed(_, columns):
        del columns["next.reward"]
        return columns | {"next.success": np.arange(len(columns["action"])) > 20}

    root = table_set(Path("set"), 12, all_succeed)
    assert "Record episodes that fail" in refused("fit", "--config", "reward/tiny", "--data.path", root)
