"""Splitting a model's picture into its cameras, and scoring each on its own."""

import pytest
import torch
from torch.utils.data import DataLoader

from litloom.lit_models import WorldModel
from litloom.lit_models.encoding import CameraLayout
from litloom.lit_models.video_vae import ssim
from litloom.lit_models.world.batch import InputSpec
from litloom.lit_models.world.data.origin import DataMetadata
from litloom.lit_models.world.data.summary import DataSummary
from litloom.lit_models.world.evaluation.scoring import DecodedClip
from litloom.lit_models.world.evaluation.verdict import verdict
from litloom.lit_models.world.inference.decoding import with_detail
from support.running import plain_trainer

each_layout = pytest.mark.parametrize("kind", ["composite", "separate"])


@each_layout
@pytest.mark.parametrize("size", [(8, 12), (7, 9)])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_splitting_gives_each_cameras_pixels_and_no_others(kind, count, size):
    layout = CameraLayout(count, kind)
    levels = [50 * (1 + camera) for camera in range(count)]
    frames = layout.join([torch.full((2, 3, *size), level, dtype=torch.uint8) for level in levels])
    assert frames.shape[2:] == layout.picture_size(*size)
    if kind == "composite" and count > 1:
        size = (size[0] // 2, size[1] // 2)
    for part, level in zip(layout.split(frames), levels, strict=True):
        torch.testing.assert_close(part, torch.full((2, 3, *size), level / 127.5 - 1))


class EdgeError:
    """It stands in for a perceptual distance. Like one, it would see a seam."""

    metric = "resnet_distance"

    def __call__(self, video, truth):
        return (video - truth).diff(dim=-1).abs().flatten(1).mean(dim=1)


@each_layout
def test_a_cameras_scores_are_those_of_its_pixels_alone(kind):
    layout = CameraLayout(3, kind)
    truth, ours = 2 * torch.rand(2, 3, 3, *layout.picture_size(24, 24)) - 1
    videos = {"psnr": ours, "psnr_repeat_first_frame": truth[0].expand_as(truth)}
    scored = torch.tensor([False, True, True])
    scores = DecodedClip(videos, truth, scored, layout).scores([EdgeError()], views="abc")

    errors = []
    for view, own, true in zip("abc", layout.split(ours[1:]), layout.split(truth[1:]), strict=True):
        errors.append(((own - true) / 2).square().mean())
        torch.testing.assert_close(scores[f"{view}/psnr"], -10 * errors[-1].log10())
        torch.testing.assert_close(scores[f"{view}/ssim"], ssim((own + 1) / 2, (true + 1) / 2).mean())
        torch.testing.assert_close(scores[f"{view}/resnet_distance"], EdgeError()(own, true).mean())
    torch.testing.assert_close(scores["psnr"], -10 * torch.stack(errors).mean().log10())
    overall = [key for key in scores if "/" not in key]
    assert scores.keys() == {*overall, *(f"{view}/{key}" for view in "abc" for key in overall)}
    if kind == "separate":
        for key in ("ssim", "resnet_distance", "resnet_distance_last_frame_repeat_first_frame"):
            torch.testing.assert_close(scores[key], sum(scores[f"{view}/{key}"] for view in "abc") / 3)


@each_layout
def test_test_gives_each_camera_its_baselines_and_intervals(kind):
    origin = DataMetadata(mode="clip", views=["a", "b"], layout=kind, vae={"name": "pooling", "time_stride": 4})
    views = origin.cameras.separate_views
    size = origin.cameras.picture_size(8, 8)
    pixels = 2 * torch.rand(2, 5, 3, *size) - 1
    batch = {"video": torch.rand(2, 2, 3 * views, 2, 2), "pixels": pixels, "episode": torch.arange(2)}
    batch.update(mean_picture=torch.zeros(3, *size), wrong_controls={})
    origin.vae["fingerprint"] = "pooling"
    model = WorldModel(sampling_steps=1, perceptual="none")
    model.adapt(DataSummary(InputSpec(3 * views, views=views), {}, origin))
    (scores,) = plain_trainer().test(model, DataLoader([batch], batch_size=None), verbose=False)

    assert {"test/b/psnr_vae", "test/b/psnr_wrong_controls", "test/a/psnr_repeat_first_frame"} <= scores.keys()
    second = origin.cameras.split(pixels)[1]
    by_episode = -10 * (second[:, 1:] / 2).square().flatten(1).mean(dim=1).log10()
    interval = [model.report[f"b/psnr_mean_picture_{end}"] for end in ("low", "high")]
    assert interval == pytest.approx(sorted(by_episode.tolist()), abs=1e-4)
    assert f"b {scores['test/b/psnr']:.1f} dB against {by_episode.mean():.1f}" in model.evaluation.verdict


def test_the_verdict_names_a_camera_that_does_not_beat_its_best_still_picture():
    scores = {"psnr": 22.0, "psnr_repeat_first_frame": 18.0}
    scores.update({"front/psnr": 26.0, "front/psnr_repeat_first_frame": 21.0, "front/psnr_mean_picture": 19.0})
    scores.update({"wrist/psnr": 17.2, "wrist/psnr_repeat_first_frame": 14.0, "wrist/psnr_mean_picture": 17.0})
    text = verdict(scores, 2, views=["front", "wrist"])
    assert "front 26.0 dB against 21.0; wrist 17.2 dB against 17.0." in text
    assert "It does not beat a still picture of wrist." in text
    assert "does not beat" not in verdict(scores | {"wrist/psnr": 18.0}, 2, views=["front", "wrist"])


def test_detail_is_kept_as_if_each_camera_were_alone():
    picture, reconstruction = torch.rand(2, 1, 3, 6, 16)
    frames = reconstruction[:, None] + 0.1 * torch.randn(1, 2, 3, 6, 16)
    halves = [values.chunk(2, dim=-1) for values in (frames, picture, reconstruction)]
    alone = [with_detail(*own) for own in zip(*halves, strict=True)]
    torch.testing.assert_close(with_detail(frames, picture, reconstruction, views=2), torch.cat(alone, dim=-1))


def test_the_views_are_stored_only_if_there_are_several():
    assert "views" not in InputSpec(4).to_dict()
    assert InputSpec.from_dict(InputSpec(8, views=2).to_dict()) == InputSpec(8, views=2)
