"""The Fréchet distance between generated and true clips."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch.utils.data import DataLoader

from litloom.lit_models import VideoVAE, WorldModel
from litloom.lit_models.encoding import CameraLayout
from litloom.lit_models.video_vae import perceptual
from litloom.lit_models.world.evaluation.frechet import clip_features, frechet_distance, frechet_scores
from litloom.lit_models.world.evaluation.scoring import DecodedClip
from support.running import plain_trainer


@pytest.mark.parametrize("samples", [5, 200])
def test_it_is_the_textbooks_formula_with_few_samples_or_many(samples):
    first = torch.randn(samples, 12).double() @ torch.randn(12, 12).double()
    second = 1 + torch.randn(samples + 3, 12).double()
    ours, theirs = first.T.cov(), second.T.cov()
    root_trace = torch.linalg.eigvals(ours @ theirs).real.clamp_min(0).sqrt().sum()
    expected = (first.mean(0) - second.mean(0)).square().sum() + ours.trace() + theirs.trace() - 2 * root_trace
    assert frechet_distance(first, second).item() == pytest.approx(expected.item(), rel=1e-5)


def test_true_samples_score_the_floor_and_their_mean_does_not_although_its_error_is_lower():
    truth, sampled = torch.randn(2, 400, 6).double()
    mean = torch.zeros_like(truth)
    assert F.mse_loss(mean, truth) < F.mse_loss(sampled, truth)
    scores = frechet_scores(sampled, truth)
    assert scores["frechet_distance"] == pytest.approx(scores["frechet_distance_floor"], rel=0.5)
    assert frechet_scores(mean, truth)["frechet_distance"] > 20 * scores["frechet_distance_floor"]
    shuffled = torch.randperm(400)
    assert frechet_scores(sampled[shuffled], truth[shuffled]) == scores
    assert frechet_scores(sampled[:15], truth[:15]) == {}


def test_a_clips_features_show_its_motion_and_ignore_its_padding():
    moving = torch.rand(1, 3, 4, 4).expand(6, -1, -1, -1).clone()
    still = moving.clone()
    moving[1::2] = moving[1::2].flip(3)
    moving[4:] = torch.nan
    scored = torch.tensor([False, True, True, True, False, False])
    ours, theirs = clip_features(DecodedClip({"psnr": still}, moving, scored, CameraLayout()), lambda frames: [frames])
    torch.testing.assert_close(ours[:3], theirs[:3])
    assert not ours[3:].any()
    torch.testing.assert_close(theirs[3:], (moving[1] - moving[0]).abs().mean(dim=(1, 2)))


def test_test_reports_it_whatever_the_batch_size(vae, monkeypatch):
    resnet = torchvision.models.resnet18().state_dict()
    monkeypatch.setattr(perceptual, "locate", lambda *_: None)
    monkeypatch.setattr(perceptual, "read_weights", lambda _: resnet)
    autoencoder = VideoVAE.from_pretrained(vae).requires_grad_(False)
    latents = autoencoder.encode(2 * torch.rand(16, 3, 5, 16, 16) - 1).transpose(1, 2)
    clips = [{"video": video} for video in latents]
    model = WorldModel(chunk_latent_num=1, lone_first_frame=True, sampling_steps=1, vae=str(vae))
    model.build({"video": latents})
    reports = []
    for size in (8, 16):
        plain_trainer().test(model, DataLoader(clips, size), verbose=False)
        reports.append(model.report)
    assert reports[0]["frechet_distance"] > reports[0]["frechet_distance_floor"] > 0
    assert reports[0]["frechet_distance"] == pytest.approx(reports[1]["frechet_distance"], rel=1e-3)
    assert "Fréchet distance of" in model.evaluation.verdict
