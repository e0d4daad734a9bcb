"""Both stages on a Gaussian mixture, whose teacher is exact. Two steps of that teacher are far too few."""

import pytest
import torch
from torch.utils.data import DataLoader

from litloom.lit_models import WorldDistiller
from support.mixture import WEIGHTS, WIDTHS, draws_of, exact_teacher, mixture_clips, weights_and_widths
from support.running import plain_trainer

RECIPE = {
    "consistency_levels": 24,
    "consistency_lr": 1e-2,
    "critic_lr": 1e-2,
    "critic_updates": 3,
    "min_lr_ratio": 0.05,
}


def errors_of(model, steps=None):
    """Return the largest error of a mode's weight, and the largest relative error of a mode's width, in rollouts."""
    chunks = model.rollout(mixture_clips(2000, 1), 5, steps=steps)
    weights, widths = weights_and_widths(draws_of(torch.cat(list(chunks), dim=1)))
    return (weights - WEIGHTS).abs().max(), (widths / WIDTHS - 1).abs().max()


def student(updates, **settings):
    exact_teacher().save_checkpoint("teacher.ckpt")
    model = WorldDistiller("teacher.ckpt", sampling_steps=2, **RECIPE, **settings)
    batches = [{"video": mixture_clips(256, 3)} for _ in range(50)]
    plain_trainer(max_steps=updates).fit(model, DataLoader(batches, batch_size=None))
    return model


def test_the_teacher_is_right_at_fifty_steps_and_wrong_at_two():
    weight_error, width_error = errors_of(exact_teacher(), 50)
    assert weight_error < 0.015
    assert width_error < 0.06
    weight_error, width_error = errors_of(exact_teacher(), 2)
    assert weight_error > 0.06
    assert width_error > 1


def test_consistency_distillation_finds_every_mode_with_its_weight_and_width():
    weight_error, width_error = errors_of(student(600, consistency_steps=600, ema_decay=0.5, betas=(0.9, 0.99)))
    assert weight_error < 0.035
    assert width_error < 0.15


def test_distribution_matching_alone_finds_them_too():
    model = student(1000, consistency_steps=0, lr=6e-3, ema_decay=0.9, betas=(0.5, 0.99))
    weight_error, width_error = errors_of(model)
    assert weight_error < 0.035
    assert width_error < 0.35


@pytest.mark.slow
def test_the_second_stage_keeps_what_the_first_has_found():
    model = student(1200, consistency_steps=600, lr=1e-3, ema_decay=0.5, betas=(0.5, 0.99))
    weight_error, width_error = errors_of(model)
    assert weight_error < 0.035
    assert width_error < 0.25
