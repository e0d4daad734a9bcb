"""An object model that has learnt the built-in table, against the table itself."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from litloom.datamodules.objects.table import PUCK, PUCK_RADIUS, Table
from litloom.lit_models import ObjectModel, Scene, Simulator, UserError
from litloom.lit_models.core.errors import LitloomWarning
from litloom.lit_models.objects import ObjectWorlds
from litloom.lit_models.objects.contact import Contact
from litloom.lit_models.objects.evaluation import metrics
from litloom.lit_models.objects.renderer import opacity_of
from litloom.lit_models.objects.sprites import Sprite, pixel_grid
from litloom.lit_models.objects.verdict import faults, verdict
from litloom.lit_models.objects.whitening import LIMIT, ContactWhitening
from litloom.lit_models.reward.verdict import describe_judge, judges_success
from litloom.lit_models.state import StateHistory
from support.cards import card_of
from support.player import Client, serving
from support.running import litloom, plain_trainer
from support.table import CAMERA, STATE, centre_of, observation_of, table_sample, table_scene, table_set

pytestmark = pytest.mark.xdist_group("table")
SCENE = Table(np.array([5.0, 20]), np.array([15.0, 20]), np.array([31.0, 21]))


@pytest.fixture(scope="module")
def sim(table_models):
    return Simulator.from_pretrained(table_models / "model")


@pytest.fixture(scope="module")
def scores(table_models):
    metrics = json.loads((table_models / "objects/test_metrics.json").read_text())
    return {key.removeprefix("test/"): value for key, value in metrics.items()}


def started(sim):
    return ObjectWorlds.start(sim.object_model, [SCENE.picture()], SCENE.hand[None])


def test_it_learns_and_passes_its_controls_on_held_out_episodes(table_models, scores):
    assert scores["object_error_ratio"] < 0.3
    assert scores["progress_recorded"] > 0.7
    assert scores["idle_drift"] == scores["progress_idle"] == 0
    assert scores["success_balanced_accuracy"] > 0.85
    assert scores["reward_r2"] > 0.9
    assert "passes the controls" in (table_models / "objects/test_verdict.txt").read_text()
    assert "passes the controls" in card_of(table_models / "model")


@pytest.mark.parametrize(
    "change",
    [{"psnr": 0}, {"object_error_ratio": 0.9}, {"progress_wrong": 0.9}, {"progress_idle": 0.9}, {"psnr": np.nan}],
)
def test_a_model_that_fails_one_control_says_that_it_cannot_judge_policies(scores, change):
    assert len(faults(scores | change)) == 1
    assert "It cannot judge policies" in verdict(scores | change, 2.0)


def test_a_judge_is_not_trusted_on_held_out_episodes_of_one_kind():
    keys = "mse", "mse_background", "object_error", "object_error_held", "negatives", "true_negatives"
    keys += ("episode_success_accuracy",)
    means = dict.fromkeys(keys, torch.ones(())) | dict.fromkeys(["positives", "true_positives"], torch.zeros(()))
    scores = metrics(means)
    assert not judges_success(scores)
    assert "is untested on success" in describe_judge(scores)


@pytest.mark.slow
def test_labels_that_the_data_has_gained_are_learnt_from_an_earlier_models_weights():
    table_set(Path("bare"), 12, lambda _, columns: {key: own for key, own in columns.items() if "next" not in key})
    table_set(Path("labelled"), 12)
    fit = "fit", "--config", "objects/tiny", "--trainer.max_steps", 1, "--trainer.default_root_dir"
    assert litloom(*fit, "first", "--data.path", "bare") == 0
    assert ObjectModel.from_pretrained("first/checkpoints/last.ckpt").labels == []
    assert litloom(*fit, "second", "--data.path", "labelled", "--model.init_from", "first/checkpoints/last.ckpt") == 0
    assert ObjectModel.from_pretrained("second/checkpoints/last.ckpt").labels == ["reward", "success"]


def test_without_labels_the_verdict_says_what_to_record(scores):
    unlabelled = {key: value for key, value in scores.items() if "success" not in key and "reward" not in key}
    assert "Record episodes that fail" in verdict(unlabelled, None)


def test_a_pushed_puck_moves_as_the_true_one_and_a_missed_one_stays(sim):
    truth = SCENE
    for _ in range(12):
        truth = truth.after(np.array([1.0, 0]))
    pushed = started(sim).after(np.tile([1.0, 0], (1, 12, 1)))
    assert np.linalg.norm(centre_of(pushed.pictures()[0], PUCK) - truth.puck) < PUCK_RADIUS
    assert pushed.judged()["reward"] > started(sim).judged()["reward"] + 0.2

    around = np.array([[0, 1.0]] * 9 + [[1.0, 0]] * 14)
    missed = started(sim).after(around[None])
    assert torch.equal(missed.poses, started(sim).poses)
    assert missed.judged()["success"].tolist() == [False]


def test_a_push_from_a_side_that_no_recording_shows_moves_the_puck_too(sim):
    truth = SCENE._replace(hand=np.array([26.0, 20]), goal=np.array([33.0, 10]))
    worlds = ObjectWorlds.start(sim.object_model, [truth.picture()], truth.hand[None])
    _, networks = sim.object_model.parts
    action = networks.dynamics.action_low.numpy() * (1, 0)
    while truth.puck[0] > 9:
        truth = truth.after(action)
        worlds = worlds.after(action[None, None])
    assert np.linalg.norm(centre_of(worlds.pictures()[0], PUCK) - truth.puck) < 4


def test_an_object_that_is_pushed_clear_turns_about_where_it_is_touched():
    texture = torch.zeros(4, 15, 15)
    texture[:, 6:9, 1:14] = 1
    bar = Sprite(texture, turns=True, perspective=torch.zeros(3))
    contact = Contact(Scene.of(torch.zeros(3, 8, 8), torch.zeros(3, 2), [bar]), 0)
    contact.clearance.fill_(2)
    poses = torch.zeros(3, 3)
    places = torch.tensor([[0, -2.5], [5, -2.5], [0, -4]])
    middle, end, clear = contact.pushed_out(poses, places, torch.ones(3, 1), torch.tensor(bar.radius))
    assert middle.tolist() == pytest.approx([0, 0.5, 0])
    assert end[2] > 0
    assert end[1] + 5 * end[2] == pytest.approx(0.5)
    assert clear.tolist() == [0, 0, 0]


def test_whatever_the_weights_nothing_moves_out_of_reach_or_beside_a_robot_at_rest(table_models):
    _, networks = ObjectModel.from_pretrained(table_models / "model/objects").parts
    dynamics = networks.dynamics
    with torch.no_grad():
        dynamics.objects[0][-1].bias.fill_(3)
        poses = torch.tensor([[[20.0, 20, 0], [30, 30, 0]]])
        near = torch.tensor([[15.0, 20]])
        resting = dynamics(StateHistory.at_rest(near), poses, dynamics.holding_action(near).expand(1, 200, 2))
        assert (resting.poses - poses).abs().max() < 0.1
        far = near - dynamics.reach[0]
        wandering = dynamics(StateHistory.at_rest(far), poses, -torch.rand(1, 200, 2))
        assert (wandering.poses == poses).all()
        assert (dynamics(StateHistory.at_rest(near), poses, torch.ones(1, 1, 2)).poses != poses).any()


def test_drawing_the_robot_only_where_it_is_leaves_out_nothing_but_faint_specks(sim):
    _, networks = sim.object_model.parts
    state = 3 + 34 * torch.rand(16, 2)
    poses = torch.cat([40 * torch.rand(16, 2, 2), torch.zeros(16, 2, 1)], dim=2)
    inputs = networks.dynamics.standardized(state), networks.dynamics.place(state), poses
    with torch.no_grad():
        every, logits = networks.renderer(*inputs, pixel_grid(40, 40).flatten(0, 1).expand(16, -1, -1))
        fast = networks.renderer.pictures(*inputs)
    error = (fast.flatten(2).transpose(1, 2) - every).abs().amax(dim=2)
    opacity = opacity_of(logits)
    assert error[opacity == 0].max() < 1e-5
    assert error[opacity > 0.25].max() < 1e-4
    assert (error > 1e-4).sum() < 0.2 * (opacity > 0).sum()


def test_an_episode_with_a_state_runs_in_the_object_model(sim):
    sim = sim.fork()
    sim.reset(observation_of(SCENE))
    assert np.array_equal(sim.observe()[CAMERA], SCENE.picture())
    rows = np.tile([1.0, 0.1], (6 * sim.rows_per_step, 1))
    imagined = sim.imagine(rows=np.stack([rows, 0 * rows]))
    fork = sim.fork()
    frames = np.concatenate([sim.step(some) for some in np.split(rows, 6)])
    assert frames.shape == (6, *sim.size, 3)
    assert np.abs(imagined[0].astype(int) - frames).max() <= 1
    expected = started(sim).after(rows[None])
    assert np.array_equal(sim.observe()[CAMERA], expected.pictures()[0])
    assert np.array_equal(sim.observe()[STATE], expected.states[0])
    assert sim.observe((64, 80))[CAMERA].shape == (64, 80, 3)
    assert np.array_equal(fork.observe()[STATE], SCENE.hand)


def test_the_player_shows_the_object_models_own_picture(sim, table_models):
    with serving(sim, table_models / "model") as server, Client(server) as client:
        shown = client.connect().picture()
    assert np.abs(shown - sim.starts[0].cameras[CAMERA].astype(int)).mean() < 2


def test_without_a_state_the_world_model_runs_and_says_so(sim):
    sim = sim.fork()
    with pytest.warns(LitloomWarning, match="Without state=, the world model runs"):
        sim.reset(SCENE.picture())
    sim.step([0.5, 0])
    assert list(sim.observe()) == [CAMERA]


def test_a_picture_without_an_object_is_refused_and_the_episode_goes_on(sim):
    sim = sim.fork()
    sim.reset(observation_of(SCENE))
    with pytest.raises(UserError, match="Object 1 of the model's 2 is not in the picture"):
        sim.reset(observation_of(SCENE._replace(puck=np.array([-20.0, 0]))))
    assert np.array_equal(sim.observe()[CAMERA], SCENE.picture())


def test_a_copy_has_the_object_model_only_on_request_and_of_its_own_robot(table_models, robot_demo, refused, capsys):
    objects = "--object-model", table_models / "model/objects"
    assert litloom("export", "--ckpt", table_models / "model", "--out", "bare") == 0
    assert "holds no footage" in capsys.readouterr().out
    assert Simulator.from_pretrained("bare").object_model is None
    assert litloom("export", "--ckpt", table_models / "model", *objects, "--out", "shared") == 0
    assert "a picture of the background and of each object" in capsys.readouterr().out
    assert Simulator.from_pretrained("shared").object_model is not None
    assert "differ in" in refused("export", "--ckpt", robot_demo / "model", *objects, "--out", "other")
    world = table_models / "demo/world/checkpoints/best.ckpt"
    assert "needs the robot's state model" in refused("export", "--ckpt", world, *objects, "--out", "other")


def test_whitening_finds_the_offset_between_hand_and_object_whatever_the_camera():
    hand = torch.rand(500, 2)
    offset = 0.03 * torch.randn(500, 2)
    position = (hand + offset) @ torch.tensor([[80.0, 10], [-20, 50]])
    rows = torch.cat([hand, position], dim=1)
    whitening = ContactWhitening(2)
    whitening.fit([rows], rows.std(dim=0))
    features = whitening(hand, position)
    variances = torch.linalg.eigvalsh(features.T.cov())
    assert variances.min() > 0.3
    assert variances.max() < 1.1
    assert torch.linalg.eigvalsh(rows.T.corrcoef()).min() < 0.01
    assert whitening(hand, position + 1000).norm(dim=1).max() <= LIMIT


def test_an_objects_error_does_not_teach_the_robot(table_models):
    _, networks = ObjectModel.from_pretrained(table_models / "model/objects").parts
    dynamics = networks.dynamics.requires_grad_()
    poses = torch.tensor([[[20.0, 20, 0], [30, 30, 0]]])
    pushing = torch.tensor([1.0, 0]).expand(1, 8, 2)
    dynamics(StateHistory.at_rest(torch.tensor([[13.0, 20]])), poses, pushing).poses.sum().backward()
    assert all(parameter.grad is None for parameter in dynamics.robot.parameters())
    assert dynamics.objects[0][0].weight.grad.abs().sum() > 0


def test_a_robot_that_has_faded_away_comes_back():
    batch = next(iter(DataLoader([table_sample() for _ in range(8)], 8)))
    model = ObjectModel(8, 16).use(table_scene())
    model.build(batch)
    _, networks = model.parts
    robot = networks.renderer.robot
    with torch.no_grad():
        robot.outputs.bias[3] = -6
    optimizer = torch.optim.Adam(robot.parameters(), 0.01, betas=(0.9, 0.98))
    for _ in range(120):
        optimizer.zero_grad()
        networks._picture_loss(batch, torch.randn(networks.noise_shapes(batch)[0])).mean().backward()
        optimizer.step()
    _, logits = networks.draw(batch, batch["state"][:, :1].round())
    assert logits.median() > 0


def test_the_best_checkpoint_is_one_whose_rate_has_decayed():
    model = ObjectModel(8, 16).use(table_scene())
    eligible = []
    watch = LambdaCallback(on_train_batch_end=lambda *_: eligible.append(model.may_be_best))
    plain_trainer(max_steps=10, callbacks=[watch]).fit(model, DataLoader([table_sample() for _ in range(10)]))
    assert eligible == [False] * 8 + [True] * 2
