"""The scores and the perceptual distances, against their definitions."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch.utils.data import DataLoader

from litloom.lit_models import UserError, VideoVAE
from litloom.lit_models.video_vae import perceptual
from litloom.lit_models.video_vae.perceptual import Perceptual
from litloom.lit_models.video_vae.scoring import pooled, psnr, video_ssim
from support.running import plain_trainer


@pytest.fixture
def random_vgg(monkeypatch):
    """VGG16 with random weights, in place of the download. LPIPS's learned heads ship with torchmetrics."""
    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    for layer in features:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    monkeypatch.setattr("torchmetrics.functional.image.lpips._get_tv_model_features", lambda *_, **__: features)
    return features


def smooth(*shape):
    return F.interpolate(torch.rand(*shape[:3], 6, 6) * 2 - 1, shape[2:], mode="trilinear")


def test_psnr_is_clamped_and_by_frame():
    truth = torch.ones(1, 3, 2, 4, 4)
    video = torch.stack([truth[:, :, 0] - 0.2, truth[:, :, 0] + 5], dim=2)
    assert psnr(video, truth).item() == pytest.approx((20 + 80) / 2, abs=1e-3)


def test_ssim_is_the_unpadded_gaussian_one():
    truth = smooth(2, 3, 2, 14, 17)
    video = (truth + 0.2 * torch.randn_like(truth)).clamp(-1, 1)
    line = torch.exp(-(torch.arange(-5.0, 6) ** 2) / (2 * 1.5**2))
    window = line[:, None] * line / line.sum() ** 2
    x, y = (((v + 1) / 2).unfold(3, 11, 1).unfold(4, 11, 1) for v in (video, truth))
    mx, my, xx, yy, xy = ((v * window).sum(dim=(-1, -2)) for v in (x, y, x * x, y * y, x * y))
    scores = (2 * mx * my + 0.01**2) * (2 * (xy - mx * my) + 0.03**2)
    scores /= (mx**2 + my**2 + 0.01**2) * (xx - mx**2 + yy - my**2 + 0.03**2)
    torch.testing.assert_close(video_ssim(video, truth), scores.flatten(1).mean(1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("channels", "side"), [(3, 4), (4, 5), (12, 8), (48, 16)])
def test_pooling_keeps_about_as_many_numbers_as_the_latents(channels, side):
    video = torch.rand(1, 3, 9, 16, 16)
    small = F.avg_pool3d(video.repeat_interleave(side, 3).repeat_interleave(side, 4), (3, 16, 16))
    assert small.numel() == pytest.approx(channels * 3 * 4 * 4, rel=0.2)
    expected = F.interpolate(small, (9, 16, 16), mode="trilinear")
    torch.testing.assert_close(pooled(video, (channels, 3, 4, 4)), expected, rtol=0, atol=1e-4)


def test_lpips_follows_its_formula_and_training_never_wakes_its_dropout(random_vgg):
    model, (video, truth) = VideoVAE(perceptual="lpips", disc_weight=0), smooth(2, 3, 1, 16, 16).split(1)
    trainer = plain_trainer(max_steps=1)
    trainer.fit(model, DataLoader([{"video": video[0]}]))
    model.train()
    shift, scale = torch.tensor([[-0.030, -0.088, -0.188], [0.458, 0.448, 0.450]])[..., None, None]
    expected = 0
    for depth, head in zip((4, 9, 16, 23, 30), model.perceptual.network.lins, strict=True):
        ours, theirs = (F.normalize(random_vgg[:depth]((x[:, :, 0] - shift) / scale)) for x in (video, truth))
        expected += F.conv2d((ours - theirs).square(), head.model[-1].weight).mean()
    assert model.perceptual(video, truth).item() == pytest.approx(expected.item(), rel=1e-3)
    small = video[..., :8, :], truth[..., :8, :]
    enlarged = (x.repeat_interleave(2, dim=3).repeat_interleave(2, dim=4) for x in small)
    assert model.perceptual(*small) == model.perceptual(*enlarged)
    assert all(key.startswith("network.") for key in model.state_dict())
    assert "test/lpips" in trainer.test(model, DataLoader([{"video": video[0]}]), verbose=False)[0]


@pytest.mark.downloads
def test_the_resnet_distance_rises_with_noise_and_blur_and_is_never_called_lpips():
    distance, truth = Perceptual("resnet"), smooth(1, 3, 2, 64, 64).sign() * 0.7
    noisy = [distance(truth + level * torch.randn_like(truth), truth).item() for level in (0, 0.03, 0.1, 0.3)]
    blurs = (F.avg_pool3d(truth, (1, k, k), 1, (0, k // 2, k // 2), count_include_pad=False) for k in (1, 3, 5, 9))
    for values in (noisy, [distance(blurred, truth).item() for blurred in blurs]):
        assert values[0] == pytest.approx(0, abs=1e-6)
        assert values == sorted(set(values))
    model = VideoVAE(perceptual="resnet")
    (scores,) = plain_trainer().test(model, DataLoader([{"video": truth[0]}]), verbose=False)
    assert scores.keys() == {f"test/{key}" for key in ("loss", "psnr", "ssim", "psnr_pooling", "resnet_distance")}


def test_a_perceptual_weight_of_zero_trains_without_the_network(tmp_path, monkeypatch):
    monkeypatch.setattr(perceptual, "RESNET", str(tmp_path / "absent"))
    loader, trainer = DataLoader([{"video": smooth(1, 3, 1, 16, 16)[0]}]), plain_trainer(max_steps=1)
    model = VideoVAE(perceptual="resnet", perceptual_weight=0)
    trainer.fit(model, loader, loader)
    assert trainer.callback_metrics["perception_loss"] == 0
    with pytest.warns(UserWarning, match="is not scored"):
        trainer.test(model, loader, verbose=False)
    with pytest.raises(UserError, match=r"--model\.perceptual"):
        plain_trainer(max_steps=1).fit(VideoVAE(perceptual="resnet"), loader)
