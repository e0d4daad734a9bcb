"""Training on the network's own outputs, and the network and augmentations of world/robot."""

from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from litloom.lit_models import WorldUNet
from litloom.lit_models.world.inference.decoding import with_detail
from litloom.lit_models.world.networks.unet import warp
from litloom.lit_models.world.objectives.augmentation import jittered, shifted
from litloom.lit_models.world.objectives.patch_loss import patch_errors
from support.world import chunk_numbers, predict_chunk, random_batch, random_model

FRAMEWISE = {"chunk_latent_num": 1, "memory_window_size": 1, "lone_first_frame": True, "prediction": "clean"}


def training_pass(model, batch, scored=None):
    generator = torch.Generator().manual_seed(1)

    def draw(*shapes):
        return [torch.randn(shape, generator=generator) for shape in shapes]

    return replace(model.training_pass(batch, draw, 0, 0), self_forced=scored)


def gradients(model, errors):
    return torch.autograd.grad(
        errors.sum(), list(model.network.parameters()), allow_unused=True, materialize_grads=True
    )


@pytest.mark.parametrize("prediction", ["velocity", "clean"])
@pytest.mark.parametrize("window", [1, 8])
def test_the_loss_and_its_gradients_are_those_of_a_plain_loop(prediction, window):
    batch = random_batch(7)
    model = random_model(batch, chunk_latent_num=2, memory_window_size=window, prediction=prediction)
    clip_pass = training_pass(model, batch, slice(0, 7))
    chunk_of = chunk_numbers(model, 7)
    clean = batch["video"]
    noise = clip_pass.clip.noise
    sigma = clip_pass.clip.sigma
    level, scored = sigma[..., None, None, None], batch["i2v_mask"]
    noisy, own, expected = (1 - level) * clean + level * noise, clean, 0
    for chunk in range(4):
        output, frames = predict_chunk(model, batch, (own, 0 * sigma), noisy, 1000 * sigma, chunk_of, chunk)
        target = (noise - clean if prediction == "velocity" else clean)[:, frames]
        expected = expected + ((output - target).square().mean(dim=(2, 3, 4)) * scored[:, frames]).sum(dim=1)
        guess = noisy[:, frames] - level[:, frames] * output if prediction == "velocity" else output
        own = own.clone()
        own[:, frames] = torch.where(scored[:, frames, None, None, None] > 0, guess, clean[:, frames])
    errors = clip_pass.errors()
    torch.testing.assert_close(errors, expected)
    torch.testing.assert_close(gradients(model, errors), gradients(model, expected))


@pytest.mark.parametrize("delta", [0.1, 1e4])
def test_the_pseudo_huber_loss_is_the_square_for_small_errors_and_only_trains(delta):
    batch = random_batch(2)
    model = random_model(batch, WorldUNet(4, condition_dim=8), **FRAMEWISE, sampling_steps=1, huber_delta=delta)
    squares = (model(batch) - batch["video"])[:, 1].square().mean(dim=1)
    expected = squares if delta > 1 else 2 * delta**2 * ((1 + squares / delta**2).sqrt() - 1)
    torch.testing.assert_close(training_pass(model, batch).errors(), expected.mean(dim=(1, 2)))
    torch.testing.assert_close(model.eval().loss(batch), squares.mean())


def test_the_scored_chunks_lie_anywhere_and_their_errors_are_those_of_a_rollout():
    batch = random_batch(7)
    model = random_model(batch, WorldUNet(4, condition_dim=8), **FRAMEWISE, sampling_steps=1)
    drawn = [training_pass(model, batch).consecutive_chunks(2, draw) for draw in range(20)]
    places = {(frames.start, frames.stop) for frames in drawn}
    assert places == {(start, start + 2) for start in range(1, 6)}
    expected = (model(batch) - batch["video"]).square().mean(dim=(2, 3, 4))[:, 4:6].sum(dim=1)
    torch.testing.assert_close(training_pass(model, batch, slice(4, 6)).errors(), expected)


def test_mixed_precision_keeps_the_gradients_after_steps_without_them():
    batch = {key: value.float() for key, value in random_batch(6).items()}
    model = random_model(batch, WorldUNet(4, condition_dim=8), **FRAMEWISE).float()
    full = gradients(model, training_pass(model, batch, slice(3, 5)).errors())
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):  # As Lightning enters it.
        errors = training_pass(model, batch, slice(3, 5)).errors()
    for ours, theirs in zip(gradients(model, errors), full, strict=True):
        assert (ours - theirs).norm() < 0.5 * theirs.norm()


def test_the_patch_loss_is_that_of_a_plain_search():
    prediction, truth = torch.randn(2, 2, 3, 8, 9, dtype=torch.float64)
    padded, expected = F.pad(prediction.requires_grad_(), (2,) * 4, mode="replicate"), 0
    moved = [(padded[..., y : y + 8, x : x + 9] - truth).square().mean(dim=1) for y in range(5) for x in range(5)]
    errors = torch.stack(moved, dim=1)
    for y, x in product(range(8), range(9)):
        best = errors[..., max(0, y - 3) : y + 4, max(0, x - 3) : x + 4].sum(dim=(2, 3)).argmin(dim=1)
        expected = expected + errors[[0, 1], best, y, x] / 72
    found = patch_errors(prediction, truth)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), prediction) for each in (found, expected)))


def test_the_patch_loss_prefers_a_displaced_object_to_a_blurred_one():
    truth = torch.zeros(1, 1, 16, 16)
    truth[..., 6:9, 6:9] = 1
    displaced, blurred = truth.roll((1, -2), (2, 3)), F.avg_pool2d(truth, 3, 1, 1)
    assert F.mse_loss(blurred, truth) < F.mse_loss(displaced, truth)
    assert patch_errors(displaced, truth) == 0 < patch_errors(blurred, truth)


def test_a_warp_reads_where_its_flow_and_its_affine_map_point():
    frame, still, none = torch.randn(1, 2, 6, 8), torch.zeros(1, 6, 8, 2), torch.zeros(1, 3, 2)
    torch.testing.assert_close(warp(frame, still, none), frame)
    right_and_up = torch.tensor([2 * 2 / 8, -1 * 2 / 6])
    by_affine = torch.cat([none[:, :2], right_and_up[None, None]], dim=1)
    for moved in (warp(frame, still + right_and_up, none), warp(frame, still, by_affine)):
        torch.testing.assert_close(moved[..., 1:, :-2], frame[..., :-1, 2:])
    torch.testing.assert_close(warp(frame, still, torch.tensor([[[-2.0, 0], [0, 0], [0, 0]]])), frame.flip(3))


def test_augmentations_treat_all_of_a_clips_frames_alike():
    clip = torch.randn(2, 3, 2, 5, 6)
    moved = shifted(clip, 2, torch.tensor([[0.5, 0.5], [0.99, 0.3]]))
    assert torch.equal(moved[0], clip[0])
    assert torch.equal(moved[1, ..., :-2, 1:], clip[1, ..., 2:, :-1])
    uniform = torch.tensor([[[1, 0.5], [0.5, 0]]]).expand(2, 2, 2)
    torch.testing.assert_close(
        jittered(clip, 0.25, uniform), torch.stack([1.15 * clip[:, :, 0], clip[:, :, 1] - 0.25], 2)
    )


def test_detail_stays_where_nothing_moved_and_fades_where_something_did():
    picture, reconstruction = torch.rand(1, 3, 12, 12), torch.rand(1, 3, 12, 12)
    frame = reconstruction.clone()
    frame[..., 6:] += 1
    shown = with_detail(frame[:, None], picture, reconstruction)[:, 0]
    torch.testing.assert_close(shown[..., :4], picture[..., :4])
    torch.testing.assert_close(shown[..., 6:], frame[..., 6:])
