from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from litloom.lit_models.core.resampling import gather_sample, grid_sample


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(5, 7), (1, 2)])
def test_gathering_gives_torchs_values_and_gradients_inside_and_outside_the_frame(mode, size):
    frames = torch.randn(2, 3, *size, dtype=torch.float64, requires_grad=True)
    grid = torch.randn(2, 6, 9, 2, dtype=torch.float64, requires_grad=True)
    ours = gather_sample(frames, grid, mode)
    theirs = F.grid_sample(frames, grid, mode, "border", align_corners=False)
    torch.testing.assert_close(ours, theirs)
    upstream = torch.randn_like(ours)
    gradients = [torch.autograd.grad(sampled, (frames, grid), upstream) for sampled in (ours, theirs)]
    torch.testing.assert_close(*gradients)


def test_a_position_that_is_not_finite_reads_no_pixel_outside_the_frame():
    grid = torch.tensor([[[[torch.nan, torch.inf], [-torch.inf, 1e30], [0, 0]]]])
    assert gather_sample(torch.ones(1, 1, 3, 3), grid, "bicubic")[0, 0, 0, 2] == 1


def test_the_cpu_keeps_torchs_bits_in_deterministic_mode():
    frames = torch.randn(2, 3, 5, 7)
    grid = torch.randn(2, 6, 9, 2)
    with patch("torch.are_deterministic_algorithms_enabled", return_value=True):
        ours = grid_sample(frames, grid, "bicubic")
    assert torch.equal(ours, F.grid_sample(frames, grid, "bicubic", "border", align_corners=False))


def test_a_position_that_is_not_a_number_does_not_crash_the_backward_pass():
    frames = torch.rand(1, 2, 8, 8, requires_grad=True)
    grid = torch.full((1, 3, 16, 2), torch.nan, requires_grad=True)
    grid_sample(frames, grid, "bilinear").sum().backward()
    assert frames.grad.sum() == 2 * 3 * 16
