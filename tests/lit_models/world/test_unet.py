"""`WorldUNet` with several cameras and when it holds still, and the loss for each camera."""

import pytest
import torch

from litloom.lit_models import InputSpec, WorldModel, WorldUNet
from litloom.lit_models.world.data.summary import DataSummary
from litloom.lit_models.world.objectives.patch_loss import patch_errors

REST = (None, 0.5)
"""A position, and a velocity whose standardised 0 is 0.5."""


def model_of(views=1, rest=None, idle=(), **settings):
    """The weights are random, so the network would change any picture."""
    model = WorldModel(WorldUNet(width=8, condition_dim=8, holds_still=True), **settings)
    model.adapt(DataSummary(InputSpec(3 * views, action_dim=2, views=views, rest_action=rest, idle_actions=idle)))
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    return model.eval()


def last_change(model, action, steps=60, tremor=0.0, ramp=0.0):
    """Return how much the model changes a picture that it is given after 35 steps of this action."""
    actions = torch.randn(1, steps, 2)
    actions[:, 5:] = torch.tensor(action)
    actions[0, :, 0] += tremor * (-1) ** torch.arange(steps) + ramp * torch.arange(steps)
    sampler = model.sampler()
    batch = {"video": torch.randn(1, steps, 3, 8, 8), "action": actions}
    frames = sampler.clip(batch, given=40, seed=0)["video"]
    return (frames[0, -1] - frames[0, 39]).abs().max()


def test_any_weights_hold_still_when_the_actions_rest_and_only_then():
    assert last_change(model_of(rest=REST), [3.0, 0.5]) < 1e-3
    assert last_change(model_of(rest=REST), [3.0, 0.0]) > 0.1
    assert last_change(model_of(rest=None), [3.0, 0.5]) > 0.1


def test_a_tremor_is_rest_and_a_slow_ramp_is_not():
    assert last_change(model_of(rest=REST), [3.0, 0.505], tremor=0.03) < 1e-3
    assert last_change(model_of(rest=REST), [3.0, 0.5], ramp=0.01) > 0.1


def test_what_rests_travels_with_the_weights():
    other = model_of(rest=(None, None))
    other.load_state_dict(model_of(rest=REST).state_dict())
    assert last_change(other, [3.0, 0.0]) > 0.1
    assert last_change(other, [3.0, 0.5]) < 1e-3


def test_an_idle_position_counts_only_by_its_changes_also_in_loaded_weights():
    model = model_of(rest=(None, None))
    model.load_state_dict(model_of(rest=(None, None), idle=(1,)).state_dict())
    batch = {"video": torch.randn(1, 3, 3, 8, 8), "action": torch.randn(1, 3, 2)}

    def effect(offset):
        return (model({**batch, "action": batch["action"] + torch.tensor(offset)}) - model(batch))[:, 1:].abs().max()

    assert effect([0.0, 3.0]) < 1e-4
    assert effect([3.0, 0.0]) > 1e-2
    assert effect([[0.0, 0.0], [0.0, 0.0], [0.0, 3.0]]) > 1e-2


def test_cameras_meet_only_in_the_scenes_embedding_and_samples_never():
    model = model_of(views=2)
    batch = {"video": torch.randn(2, 3, 6, 8, 8), "action": torch.randn(2, 3, 2)}
    changed = {**batch, "video": batch["video"].clone()}
    changed["video"][0, :, 3:] = torch.randn(3, 3, 8, 8)

    def difference():
        return (model(changed) - model(batch))[:, 1:].abs()

    assert difference()[0, :, :3].max() > 1e-3
    assert difference()[1].max() < 1e-5
    model.network.scene_in.weight.data.zero_()
    assert difference()[0, :, :3].max() < 1e-5


def test_each_camera_has_its_own_motion():
    model = model_of(views=2)
    same = torch.randn(1, 2, 3, 8, 8).repeat(1, 1, 2, 1, 1)
    first, second = model({"video": same, "action": torch.randn(1, 2, 2)})[0, 1].chunk(2)
    assert (first - second).abs().mean() > 0.01


def test_the_loss_is_the_mean_of_each_cameras_own():
    model = model_of(views=2, patch_loss_share=0.4, cauchy_delta=0.5).train()
    batch = {"video": torch.randn(2, 2, 6, 8, 8), "action": torch.randn(2, 2, 2)}
    predicted = model(batch)[:, 1]
    losses = []
    for sample in range(2):
        for channels in (slice(0, 3), slice(3, 6)):
            ours = predicted[sample, channels]
            truth = batch["video"][sample, 1, channels]
            error = 0.6 * (ours - truth).square().mean() + 0.4 * patch_errors(ours[None], truth[None])[0]
            losses.append(0.25 * torch.log(1 + error / 0.25))
    assert model.loss(batch).item() == pytest.approx(torch.stack(losses).mean().item(), rel=1e-4)
