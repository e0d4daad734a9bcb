"""Scores of tiled cameras count only the cameras' pixels."""

import pytest
import torch
from torch.utils.data import DataLoader

from litloom.lit_models import VideoVAE, WorldModel
from litloom.lit_models.encoding import compose
from litloom.lit_models.video_vae import camera_pixels
from litloom.lit_models.video_vae.scoring import psnr, video_ssim
from litloom.lit_models.world.batch import InputSpec
from litloom.lit_models.world.data.origin import DataMetadata
from litloom.lit_models.world.data.summary import DataSummary
from support.running import plain_trainer


def filled(views, height, width):
    """A mask [H,W] of the pixels that `compose` fills from the cameras alone."""
    return compose([torch.full((1, 3, height, width), 255, dtype=torch.uint8)] * views)[0, 0] == 1


@pytest.mark.parametrize("size", [(8, 12), (7, 9)])
@pytest.mark.parametrize("views", [1, 2, 3, 4])
def test_the_cameras_pixels_are_those_that_compose_fills(views, size):
    numbers = torch.arange(size[0] * size[1]).view(size)
    assert sorted(camera_pixels(numbers, views).tolist()) == numbers[filled(views, *size)].tolist()


@pytest.mark.parametrize("views", [2, 3])
def test_the_vaes_scores_ignore_the_black_quarters(views):
    mask = filled(views, 24, 32)
    truth = torch.where(mask, 2 * torch.rand(1, 3, 1, 24, 32) - 1, -1)
    model = VideoVAE(disc_weight=0)
    loader = DataLoader([{"video": truth, "views": views}], batch_size=None)
    (scores,) = plain_trainer().test(model, loader, verbose=False)

    shown = model(truth).detach().clamp(-1, 1)
    error = (shown - truth)[..., mask].square().mean()
    left = video_ssim(shown[..., :16], truth[..., :16])
    top_right = video_ssim(shown[..., :12, 16:], truth[..., :12, 16:])
    assert scores["test/psnr"] == pytest.approx(-10 * (error / 4).log10().item(), abs=1e-3)
    assert scores["test/loss"] == pytest.approx(10 * error.item(), rel=1e-4)
    assert scores["test/ssim"] == pytest.approx((left if views == 2 else (2 * left + top_right) / 3).item(), abs=1e-5)
    assert psnr(torch.where(mask, truth, 1), truth, views) == 80


class MeanError:
    """It stands in for a perceptual distance."""

    metric = "resnet_distance"

    def __call__(self, video, truth):
        return (video - truth).abs().flatten(1).mean(dim=1)


@pytest.mark.parametrize("views", [2, 3])
def test_no_score_of_a_world_model_depends_on_the_black_quarters(views):
    mask = filled(views, 24, 24)
    pixels = 2 * torch.rand(1, 5, 3, 24, 24) - 1
    batch = {"video": torch.rand(1, 2, 3, 6, 6), "mean_picture": torch.zeros(3, 24, 24), "wrong_controls": {}}
    origin = DataMetadata(mode="clip", views=list("abc"[:views]), vae={"name": "pooling", "time_stride": 4})
    model = WorldModel(sampling_steps=1)
    model.adapt(DataSummary(InputSpec.of(batch), {}, origin))
    model.scorer.distances = [MeanError()]
    model.scorer.load_distances = lambda *_: None

    def scores(fill):
        loader = DataLoader([batch | {"pixels": torch.where(mask, pixels, fill)}], batch_size=None)
        return plain_trainer().test(model, loader, verbose=False)[0]

    black = scores(-1)
    assert {"test/ssim", "test/psnr_vae", "test/psnr_mean_picture", "test/resnet_distance"} <= black.keys()
    assert black == pytest.approx(scores(torch.rand_like(pixels)))
    error = ((pixels[:, 1:] - pixels[:, :1]) / 2)[..., mask].square().mean()
    assert black["test/psnr_repeat_first_frame"] == pytest.approx(-10 * error.log10().item(), abs=1e-3)
