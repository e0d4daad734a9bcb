"""The controls for judging policies, on two made-up models of a hand that pushes a block along a row of pixels."""

from types import SimpleNamespace

import pytest
import torch

from litloom.lit_models.world.evaluation import controls

ROWS = 20


def picture(hand, block):
    pixels = torch.zeros(3, 1, 60)
    pixels[0, 0, hand] = 1
    pixels[1, 0, block : block + 4] = 1
    return pixels


def obeying(targets):
    block = 20
    frames = [picture(5, block)]
    for hand in targets:
        block = max(block, hand + 1)
        frames.append(picture(hand, block))
    return torch.stack(frames)


def continuing(targets):
    """The hand obeys, and the block goes where the demonstration took it."""
    hands = [5, *targets]
    return torch.stack([picture(hand, max(20, 4 + 2 * row)) for row, hand in enumerate(hands)])


def scores_of(model, monkeypatch):
    def generate(batch):
        return {"video": model(batch["action"][0, 1:, 0].long().tolist())[None]}

    recorded = (3.0 + 2 * torch.arange(ROWS + 1)).view(1, -1, 1)  # The first target is where the hand starts.
    batch = {"video": obeying(recorded[0, 1:, 0].long().tolist())[None], "action": recorded}
    data = SimpleNamespace(whole_test_episodes=lambda: [(batch, recorded.clamp(max=12))])
    world = SimpleNamespace(
        trainer=SimpleNamespace(datamodule=data),
        normalizer=SimpleNamespace(inputs=SimpleNamespace(action_dim=1, cameras=False, rest_action=[None])),
        origin=SimpleNamespace(datasets=None, rows_per_latent=1, pictures=lambda latents: latents),
        feature_names=(),
        names_vae=lambda: True,
        device="cpu",
    )
    decoding = SimpleNamespace(clip=lambda latents, *_: latents)
    simulator = SimpleNamespace(
        model=world, clips=SimpleNamespace(generate=generate), decoding=decoding, action_reader=SimpleNamespace(width=1)
    )
    monkeypatch.setattr(controls, "Simulator", lambda _: simulator)
    return controls.run_controls(world)


def test_a_model_that_obeys_passes(monkeypatch):
    scores = scores_of(obeying, monkeypatch)
    assert scores == pytest.approx({"idle_drift": 0, "untouched_drift": 0, "progress_recorded": 1, "progress_wrong": 0})
    assert "It passes" in controls.describe_controls(scores)


def test_a_model_that_continues_the_demonstration_fails_each_control(monkeypatch):
    scores = scores_of(continuing, monkeypatch)
    assert scores["progress_recorded"] == 1
    assert len(controls.faults(scores)) == 3
    assert "It cannot judge policies" in controls.describe_controls(scores)


def test_a_model_in_which_an_object_vanishes_under_wrong_actions_fails(monkeypatch):
    def vanishing(targets):
        frames = obeying(targets)
        if max(targets) == 12:
            frames[-1] = torch.minimum(frames[-1], picture(targets[-1], 0))
        return frames

    scores = scores_of(vanishing, monkeypatch)
    assert scores["progress_recorded"] > scores["progress_wrong"] + controls.LEAST_MARGIN
    (fault,) = controls.faults(scores)
    assert "melt or vanish" in fault


def test_going_back_undoes_positions_and_velocities():
    rows = torch.tensor([[1.0, 5], [2, 7]])
    played = controls.back_and_forth(rows, torch.tensor([False, True]), 5)
    assert played.tolist() == [[1, 5], [2, 7], [2, -7], [1, -5], [1, 5]]
