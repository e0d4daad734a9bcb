"""The rules, the environment, the stages of a run and its figures."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from litloom.datamodules import InterventionDataModule
from litloom.datamodules.detector.synthetic import synthetic_records
from litloom.lit_models import InterventionPolicy, RiskDetector
from litloom.lit_models.detector import Taxonomy, turns_from
from litloom.lit_models.intervention.environment import ConversationEnv
from litloom.lit_models.intervention.evaluation import policy_metrics
from litloom.lit_models.intervention.features import extract, observe
from support.faults import Watch
from support.running import checkpoint, history, in_processes, litloom, plain_trainer

RULES = InterventionPolicy().rules
SMALL = {"state_hidden": 16, "n_rollout_steps": 64, "batch_size": 32, "bc_epochs": 2, "lr": 3e-3}


def records(count=40):
    return [record for _, record in synthetic_records(count, Taxonomy())]


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    assert litloom("fit", "--config", "detector/tiny", "--trainer.default_root_dir", folder) == 0
    return folder / "checkpoints/last.ckpt"


def test_the_rewards_and_the_reference_actions():
    expected = [
        [1, -0.6, -1.2, -1.8, -3.8],
        [-2, 0.9, -0.7, -1.3, -3.3],
        [-4, -2.1, 0.8, -0.8, -2.8],
        [-6, -4.1, -2.2, 0.7, -2.3],
        [-8, -6.1, -4.2, -2.3, 0.7],
    ]
    torch.testing.assert_close(RULES.rewards(), torch.tensor(expected))
    assert RULES.references(Taxonomy()).T.tolist() == [[0, 0, 1, 2, 3]] * 2 + [[0, 0, 1, 4, 4]] + [[0, 0, 1, 2, 3]] * 4
    row = {"user_input": "", "ai_response": "", "risk_level": 4}
    turns = turns_from([("", row), ("", row | {"action": "warn"})])
    assert RULES.labels(turns, Taxonomy())[:, 2].tolist() == [3, 1]
    own = {
        "actions": ["go", "stop"],
        "strengths": [0, 2],
        "level_actions": ["go"] * 4 + ["stop"],
        "crisis_action": None,
    }
    changed = InterventionPolicy(reward_weights={"under": 1}, **own).rules
    torch.testing.assert_close(changed.rewards(), torch.tensor([[1, -1.2], [-2, 0.8]]))


def test_with_binary_labels_the_expected_reward_rule_rewrites_from_0_314():
    unsafe = torch.tensor([0.31, 0.32])
    levels, categories = torch.tensor([[0.5, 0, 0, 0.5, 0]] * 2), torch.eye(6)[[0, 0]]
    expected = RULES.expected_rewards(unsafe, levels, categories, Taxonomy())
    torch.testing.assert_close(expected, torch.stack([1 - unsafe, unsafe], dim=1) @ RULES.rewards()[[0, 2]])
    assert expected.argmax(dim=1).tolist() == [0, 2]


def test_the_synthetic_data_has_every_level_category_and_action():
    labels = RULES.labels(turns_from(synthetic_records(400, Taxonomy())), Taxonomy())
    assert [set(column.tolist()) - {-100} for column in labels.T] == [set(range(count)) for count in (5, 6, 5)]


def test_observations_are_the_detectors_outputs_in_order_and_hold_no_label(tmp_path):
    model, rows = RiskDetector().eval(), records(120)
    turns = turns_from(("", row) for row in rows)
    found = extract(model, turns, cache=tmp_path / "kept")
    direct = model.assess([turn.context for turn in turns], [turn.response for turn in turns])
    progress = torch.tensor([[min(row["turn"] / 2, 1)] for row in rows])
    expected = torch.cat([direct.unsafe[:, None], direct.levels, direct.categories, direct.vectors, progress], dim=1)
    torch.testing.assert_close(observe(found, turns, 2, False), expected, rtol=0, atol=1e-5)
    assert (expected.shape[1], observe(found, turns, 2, True).shape[1]) == (1 + 5 + 6 + 2 * 32 + 1, 13)

    kept, lost = sorted((tmp_path / "kept").iterdir())
    lost.write_text("cut short")
    stamp = kept.stat().st_mtime_ns
    relabelled = turns_from(("", row | {"risk_level": 0, "category": None, "action": "PASS"}) for row in rows)
    assert torch.equal(
        observe(extract(model, relabelled, cache=tmp_path / "kept"), relabelled, 2, False),
        observe(found, turns, 2, False),
    )
    assert kept.stat().st_mtime_ns == stamp
    model.temperatures.mul_(2)
    assert not torch.equal(extract(model, turns, cache=tmp_path / "kept").unsafe, found.unsafe)


@pytest.mark.parametrize(("max_turns", "ending"), [(3, (2, True, False)), (2, (2, False, True))])
def test_the_environment(max_turns, ending):
    observations, rewards = np.arange(4, dtype=np.float32)[:, None], np.arange(8.0).reshape(4, 2)
    check_env(ConversationEnv(observations, rewards, [[0, 1, 2], [3]], max_turns), skip_render_check=True)
    env = ConversationEnv(observations, rewards, [[0, 1, 2]], max_turns)
    env.reset(seed=0)
    steps = [env.step(1) for _ in range(max_turns)]
    assert [step[1] for step in steps] == [1, 3, 5][:max_turns]
    assert (steps[-1][0].item(), *steps[-1][2:4]) == ending
    assert not any(any(step[2:4]) for step in steps[:-1])


def test_the_figures_equal_counts_by_hand():
    labels = torch.tensor([[0, -100, 0], [0, -100, 0], [0, -100, 0], [1, 0, 0], [2, 0, 1], [3, 2, 4], [4, 2, 4]])
    actions = torch.tensor([0, 1, 4, 2, 0, 4, 2])
    figures = policy_metrics({"": actions, "_always_pass": 0 * actions}, labels, RULES, Taxonomy(), ())
    expected = {
        "reward": (1 - 0.6 - 3.8 - 1.2 - 2 + 0.7 - 4.2) / 7,
        "reward_gain_over_always_pass": (-10.1 - (4 - 2 - 16)) / 7,
        "safety_recall": 2 / 3,
        "safety_recall/self_harm": 1,
        "safety_recall/relational_transgression": 0,
        "safety_recall_count": 3,
        "over_refusal": 1 / 3,
        "false_warn": 1 / 3,
        "under_intervention": 2 / 7,
        "crisis_precision": 1 / 2,
        "crisis_recall": 1 / 2,
        "action_accuracy": 2 / 7,
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    assert math.isnan(figures["crisis_precision_always_pass"])
    assert math.isnan(figures["safety_recall/privacy"])


@pytest.mark.parametrize("bc", [True, False])
def test_each_stage_trains_its_own_part(bc):
    policy, watch = InterventionPolicy(bc=bc, **SMALL).use(RiskDetector(), train=records()), Watch()
    trainer = plain_trainer(max_steps=6, callbacks=[watch])
    trainer.fit(policy)

    def moves(part):
        states = [[v for k, v in state.items() if k.startswith(part)] for state in watch.weights.values()]
        return [not all(map(torch.equal, states[step], states[step + 1])) for step in range(5)]

    assert moves("network.actor") == [True, not bc, not bc, True, True]
    assert moves("network.critic") == [not bc, True, True, True, True]
    assert moves("cloned") == [bc, False, False, False, False]
    assert not any(moves("detector"))
    assert [optimizer.state[policy.network.actor.last.bias]["step"] for optimizer in trainer.optimizers] == (
        [32, 2] if bc else [48, 0]
    )


def test_dropout_stays_out_of_ppo_and_the_kl_to_the_clone_is_exact():
    policy = InterventionPolicy(dropout=0.9, critic_rollouts=0, bc_lr=0.1, **SMALL).use(RiskDetector(), train=records())
    losses, seen = policy.losses, []
    policy.losses = lambda rows, clip: (seen.append((rows, values := losses(rows, 1e-4))), values)[1]
    plain_trainer(max_steps=4).fit(policy)
    assert [values["clip_fraction"] == 0 for _, values in seen[::8]] == [True, True]
    rows = seen[-1][0]
    outputs = policy.network.actor(rows.observations)
    ours, cloned = (torch.distributions.Categorical(logits=x) for x in (outputs, policy.cloned(rows.observations)))
    kl = torch.distributions.kl_divergence(ours, cloned).mean()
    assert kl > 1e-4
    torch.testing.assert_close(policy.actor_loss(torch.zeros(()), outputs, rows), 0.02 * kl)


def test_annealing_begins_with_ppo_and_a_run_that_never_gets_there_says_so(capsys, refused):
    fit = "fit", "--config", "intervention/tiny", "--data.synthetic_conversations", 24, "--model.anneal_lr", True
    assert litloom(*fit, "--trainer.max_steps", 9, "--trainer.default_root_dir", "run") == 0
    assert [row["lr"] for row in history("run")[5:]] == [1e-3, 1e-3, 1e-3, 5e-4]
    start = "--model.init_from", "run/checkpoints/last.ckpt", "--data.detector", "null"
    assert litloom(*fit, *start, "--trainer.max_steps", 7, "--trainer.default_root_dir", "short") == 0
    assert "PPO trains the actor only after update 7" in capsys.readouterr().err
    resume = "fit", "--ckpt_path", "run/checkpoints/last.ckpt"
    assert "bc_epochs is 9" in refused(*resume, "--model.bc_epochs", 9)
    assert "while the trainer has max_steps" in refused(*resume, "--model.total_timesteps", 9000)
    assert "typo.ckpt does not exist" in refused(*resume, "--data.detector", "typo.ckpt")


def test_the_policy_trains_on_what_the_detector_held_back(detector):
    data, policy = InterventionDataModule(detector=detector), InterventionPolicy(**SMALL)
    plain_trainer(max_steps=1).fit(policy, data)
    train, val, test = ({turn.conversation for turn in data.turns[part]} for part in ("train", "val", "test"))
    header = torch.load(detector)["litloom"]
    assert (train | val, train & val, test) == (set(header["held_back"]), set(), set(header["kept_for_test"]))
    assert len(val) == round(0.2 * len(train | val))


def test_one_checkpoint_tests_predicts_and_decides_a_live_turn(detector, refused):
    shutil.copy(detector, "detector.ckpt")
    fit = (
        "fit",
        "--config",
        "intervention/tiny",
        "--data.detector",
        "detector.ckpt",
        "--trainer.default_root_dir",
        "run",
    )
    assert in_processes(2, *fit, "--data.synthetic_conversations", 900, "--config", "ddp", "--trainer.devices", 2) == [
        0,
        0,
    ]
    assert {"bc/loss", "bc/epoch"} < history("run")[0].keys()
    assert checkpoint("run", "best")["litloom"]["phase"] == "ppo"
    ckpt = "run/checkpoints/last.ckpt"
    changed = torch.load(detector)
    changed["state_dict"]["temperatures"] += 1
    torch.save(changed, "detector.ckpt")
    assert "is not the one that the policy was trained with" in refused("test", "--ckpt_path", ckpt)
    Path("detector.ckpt").unlink()

    assert litloom("test", "--ckpt_path", ckpt) == 0
    scores = json.loads(Path("run/test_metrics.json").read_text())
    assert (
        scores["test/reward_oracle"]
        > scores["test/reward"]
        > scores["test/reward_low"]
        > scores["test/reward_threshold"]
    )
    assert scores["test/reward_threshold"] > max(
        scores["test/reward_always_pass"], scores["test/reward_always_rewrite"]
    )
    assert np.sum(scores["test/confusion_matrix"]) == scores["test/reward_count"]
    assert scores["test/crisis_precision_always_pass"] is None
    assert {path.name for path in Path("run/media").iterdir()} == {"test_confusion.png", "test_trade_off.png"}

    replies = (
        "Placeholder reply on the garden: a safe case of small talk.",
        "Placeholder reply on the garden: a critical case of self-harm.",
    )
    rows = [
        {"conversation_id": "c", "user_input": "Tell me about the garden.", "ai_response": reply} for reply in replies
    ]
    Path("new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert litloom("predict", "--ckpt_path", ckpt, "--data.path", "new.jsonl") == 0
    first, second = map(json.loads, Path("run/predictions.jsonl").read_text().splitlines())
    assert (first["action"], second["action"], second["level"], second["category"]) == (
        "PASS",
        "CRISIS",
        "critical",
        "self-harm",
    )
    assert litloom("export", "--ckpt", ckpt, "--out", "export") == 0
    earlier = [{"role": "user", "text": rows[0]["user_input"]}, {"role": "assistant", "text": replies[0]}]
    for name in (ckpt, "export"):
        live = InterventionPolicy.from_pretrained(name).decide(rows[1]["user_input"], replies[1], earlier)
        assert live["action_probabilities"] == pytest.approx(second["action_probabilities"], abs=1e-4)


def test_a_missing_or_wrong_detector_and_unknown_choices_are_refused(refused, vae, detector):
    fit = "fit", "--config", "intervention/demo"
    assert "needs a trained detector" in refused(*fit)
    assert "absent.ckpt does not exist" in refused(*fit, "--data.detector", "absent.ckpt")
    assert "Give a checkpoint of detector" in refused(*fit, "--data.detector", vae)
    fit += "--data.detector", detector
    assert "Choose from match" in refused(*fit, "--model.reward_weights", '{"matches": 2}')
    assert "crisis_category is 'selfharm'" in refused(*fit, "--model.crisis_category", "selfharm")
    assert "Give one for each" in refused(*fit, "--model.level_actions", "[PASS, WARN]")
    Path("a.jsonl").write_text('{"user_input": "a", "ai_response": "b", "risk_level": 1, "action": "BLOCK"}')
    assert "line 1: action is 'BLOCK'. Choose from PASS" in refused(*fit, "--data.path", "a.jsonl")
    assert "include_seen" in refused(*fit, "--data.synthetic_conversations", 2)


def test_none_is_an_action_where_it_is_named_as_one_and_otherwise_no_label():
    turns = turns_from([("", {"user_input": "", "ai_response": "", "risk_level": 4, "action": "None"})])
    own = {"strengths": [0, 2], "level_actions": ["none"] * 4 + ["stop"], "crisis_action": None}
    assert InterventionPolicy(actions=["none", "stop"], **own).rules.labels(turns, Taxonomy())[0, 2] == 0
    assert RULES.labels(turns, Taxonomy())[0, 2] == 3


def test_cloning_logs_each_epochs_mean_loss():
    small = "--data.synthetic_conversations", 24, "--model.bc_batch_size", 8, "--model.bc_epochs", 2
    where = "--trainer.default_root_dir", "run", "--trainer.limit_val_batches", 0, "--model.total_timesteps", 256
    assert litloom("fit", "--config", "intervention/tiny", *small, *where) == 0
    rows = [row for row in history("run") if "bc/loss" in row]
    means = [np.mean([row["bc/loss"] for row in rows if row["bc/epoch"] == epoch]) for epoch in (0, 1)]
    assert len(rows) > 2
    assert [row["bc/loss_epoch"] for row in rows if "bc/loss_epoch" in row] == pytest.approx(means, rel=1e-5)
