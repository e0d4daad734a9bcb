"""The linear fit against known systems and a plain regression, and the model's scores against plain loops."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from litloom.lit_models import StateModel, UserError
from litloom.lit_models.state import StateHistory
from support.running import litloom, plain_trainer


def clips(step, state_dim, seed=0, count=16, rows=30):
    """Clips of a system whose next state is `step(state, previous state, action)`, under random actions."""
    rng = np.random.default_rng(seed)
    action = rng.normal(size=(count, rows, 3))
    states = [rng.normal(size=(count, state_dim))]
    previous = states[0]
    for row in range(rows):
        states.append(step(states[-1], previous, action[:, row]))
        previous = states[-2]
    return {"state": torch.tensor(np.stack(states, axis=1)).float(), "action": torch.tensor(action).float()}


def robot(state, previous, action):
    """A joint with a sagging spring, an integrator of a velocity, a joint that copies its target, and a constant."""
    spring = state[:, 0] + 0.6 * (state[:, 0] - previous[:, 0]) + 0.2 * (action[:, 2] - state[:, 0]) - 0.01
    return np.stack([spring, state[:, 1] + 0.1 * action[:, 0], action[:, 1], state[:, 3]], axis=1)


def built(batch):
    model = StateModel(width=8)
    model.build(batch)
    return model


def with_random_corrections(model):
    torch.nn.init.normal_(model.network.outputs.weight)
    torch.nn.init.normal_(model.network.outputs.bias)
    return model


@pytest.mark.parametrize("seed", range(3))
def test_a_linear_robot_is_found_exactly_whatever_the_mlp_says(seed):
    model = with_random_corrections(built(clips(robot, 4, seed)))
    other = clips(robot, 4, seed + 100)
    predicted = model(other["state"][:, 0], other["action"])
    torch.testing.assert_close(predicted, other["state"][:, 1:], rtol=0, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_the_weights_are_those_of_a_plain_regression_on_the_terms_that_were_chosen(seed):
    batch = clips(lambda state, _, action: 0.5 * state + np.sin(action[:, 1:2]), 1, seed)
    linear = built(batch).network.linear
    assert linear.action_weight[[0, 2, 3, 5]].count_nonzero() == 0
    state = batch["state"][..., 0].double().numpy()
    action = batch["action"][..., 1].double().numpy()
    terms = [
        (linear.state_weight / linear.state_std, state[:, 1:-1]),
        (linear.state_change_weight / linear.state_change_std, np.diff(state)[:, :-1]),
        (linear.action_weight[1] / linear.action_std[1], action[:, 1:]),
        (linear.action_weight[4] / linear.action_change_std[1], np.diff(action)),
    ]
    used = {weight.item(): values.ravel() for weight, values in terms if weight}
    target = np.diff(state)[:, 1:].ravel()
    inputs = np.stack([*used.values(), np.ones_like(target)], axis=1)
    weights, *_ = np.linalg.lstsq(inputs, target)
    assert list(used) == pytest.approx(weights[:-1], abs=1e-5)
    assert linear.residual_std.item() == pytest.approx(np.sqrt(np.square(inputs @ weights - target).mean()), rel=1e-4)


@pytest.mark.parametrize("delay", [0, 1])
def test_a_state_that_was_recorded_as_the_action_obeys_other_actions(delay):
    """In such recordings, momentum alone explains each step."""
    path = torch.sin(torch.arange(41.0)[:, None] * (0.05 + 0.1 * torch.rand(16, 1, 3)) + 6 * torch.rand(16, 1, 3))
    model = built({"state": path, "action": path[:, delay : 40 + delay]})
    target = torch.tensor([0.5, -0.7, 0.1])
    states = model(path[:, 0], target.expand(16, 5, 3))
    torch.testing.assert_close(states[:, -1], target.expand(16, 3), rtol=0, atol=0.02)


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_a_joint_that_was_parked_in_every_recording_follows_its_target(noise):
    batch = clips(lambda state, *_: state, 3)
    batch["action"] = batch["action"].cumsum(dim=1)
    batch["state"][:, 1:] = batch["action"]
    batch["action"][..., 2] = 0.5 + noise * torch.randn(16, 30)
    batch["state"][..., 2] = 0.45 + noise * torch.randn(16, 31)
    states = built(batch)(torch.tensor([[0, 0, 0.45]]), torch.tensor([0, 0, 0.8]).expand(1, 40, 3))
    assert states[0, -1, 2].item() == pytest.approx(0.75, abs=1e-3)


def test_a_joint_that_several_actions_move_reads_them_all():
    def step(state, _, action):
        return state + action @ np.array([[0.1], [-0.2], [0.1]])

    other = clips(step, 1, seed=1)
    predicted = built(clips(step, 1))(other["state"][:, 0], other["action"])
    torch.testing.assert_close(predicted, other["state"][:, 1:], rtol=0, atol=1e-3)


def test_a_few_rows_of_noise_are_not_fitted_exactly():
    linear = built({"state": torch.randn(1, 9, 2), "action": torch.randn(1, 8, 3)}).network.linear
    assert linear.action_weight.count_nonzero(dim=0).max() <= 2
    assert linear.residual_std.min() > 0.01


def test_recordings_that_grow_give_no_model_that_explodes():
    batch = clips(lambda state, _, action: 1.1 * state + 0.01 * action[:, :1], 1)
    model = with_random_corrections(built(batch))
    states = model(batch["state"][:, 0], torch.zeros(16, 400, 3))
    assert states.abs().max() < 100 * batch["state"].abs().max()


def test_stepping_row_by_row_gives_the_clips_prediction():
    batch = clips(lambda state, previous, action: np.tanh(robot(state, previous, action)), 4)
    model = with_random_corrections(built(batch))
    history = StateHistory.at_rest(batch["state"][:, 0])
    rows = []
    for start, stop in pairwise([0, 1, 2, 7, 30]):
        states, history = model.network(history, batch["action"][:, start:stop])
        rows.append(states)
    assert torch.equal(torch.cat(rows, dim=1), model(batch["state"][:, 0], batch["action"]))


def test_the_scores_are_those_of_each_clips_last_real_state():
    batch = clips(lambda state, _, action: np.tanh(state + action), 3, count=3, rows=6)
    lengths = [6, 1, 4]
    batch["mask"] = torch.arange(6) < torch.tensor(lengths)[:, None]
    batch["state"][:, 1:][~batch["mask"]] = 1e3
    model = with_random_corrections(built(batch))
    assert model.network.linear.state_std.max() < 2

    expected = {"loss": [], "error": [], "error_held": [], "error_last_action": []}
    for state, action, length in zip(batch["state"], batch["action"], lengths, strict=True):
        (predicted,) = model(state[:1], action[None, :length]).detach()
        expected["loss"].append(((predicted - state[1 : length + 1]) / model.network.linear.state_std).abs().mean())
        for key, guess in {"": predicted[-1], "_held": state[0], "_last_action": action[length - 1]}.items():
            expected[f"error{key}"].append((guess - state[length]).abs().mean())
    means = {f"test/{key}": np.mean(values) for key, values in expected.items()}
    means["test/error_ratio"] = means["test/error"] / min(means["test/error_held"], means["test/error_last_action"])
    (scores,) = plain_trainer().test(model, DataLoader([batch], batch_size=None), verbose=False)
    assert scores == pytest.approx(means, rel=1e-5)


def test_training_improves_on_the_linear_model_of_an_arm_with_contact():
    def error_after(folder, *flags):
        assert litloom("fit", "--config", "state/tiny", "--trainer.default_root_dir", folder, *flags) == 0
        assert litloom("test", "--ckpt_path", f"{folder}/checkpoints/last.ckpt") == 0
        return json.loads(Path(folder, "test_metrics.json").read_text())

    linear = error_after("linear", "--model.lr", 0, "--trainer.max_steps", 1)
    trained = error_after("trained", "--data.batch_size", 32)
    assert trained["test/error"] < 0.9 * linear["test/error"]
    assert trained["test/error_ratio"] < 0.4


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        ({"state": torch.zeros(2, 5, 3)}, "'action'"),
        ({"state": torch.zeros(2, 5, 3), "action": torch.zeros(2, 5, 3)}, "end after the last"),
        ({"state": torch.full((2, 5, 3), torch.nan), "action": torch.zeros(2, 4, 3)}, "not finite"),
    ],
)
def test_a_wrong_batch_is_named(batch, words):
    with pytest.raises(UserError, match=words):
        built(batch)


def test_a_model_without_data_or_with_other_widths_says_so():
    batch = clips(robot, 4)
    with pytest.raises(UserError, match="build"):
        StateModel().loss(batch)
    with pytest.raises(UserError, match="the model takes 4 and 3"):
        built(batch).loss(clips(lambda state, *_: state, 2))
