"""The augmentations that change a fixed camera's scenery."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from litloom.lit_models import InputSpec, WorldModel, WorldUNet
from litloom.lit_models.world.data.summary import DataSummary
from litloom.lit_models.world.objectives.augmentation import Stillness, with_distractors, zoomed
from support.running import plain_trainer

FRAMES = 4


def fixed_camera():
    """A bright square crosses a textured background."""
    clip = torch.randn(2, 24, 32).repeat(FRAMES, 1, 1, 1)
    for frame in range(FRAMES):
        clip[frame, :, 8:14, 4 * frame : 4 * frame + 6] = 5
    return clip


def moving_camera():
    """The camera pans over a faint table with one object, and sees its own gripper, which has most of the edges."""
    picture = 0.4 * torch.randn(2, 24, 32)
    picture[:, 4:10, 2:8] = 3 * torch.randn(2, 6, 6)
    clip = torch.stack([picture.roll(3 * frame, dims=2) for frame in range(FRAMES)])
    clip[:, :, 16:, 8:24] = 4 * torch.randn(2, 8, 16)
    return clip


def test_distractors_stand_still_and_cover_nothing_that_moves():
    clips = torch.stack([fixed_camera() for _ in range(8)])
    changed = with_distractors(clips, clips[:, 0], Stillness.of(clips), torch.rand(8, 3, 6))
    torch.testing.assert_close(changed.diff(dim=1), clips.diff(dim=1))
    moves = clips.diff(dim=1).ne(0).any(dim=1, keepdim=True).expand_as(clips)
    torch.testing.assert_close(changed[moves], clips[moves])
    assert 0.1 < (changed - clips).abs().gt(0.1).float().mean() < 0.6


def test_a_distractor_is_the_picture_from_another_place():
    clips = torch.randn(1, 1, 2, 24, 32).expand(-1, FRAMES, -1, -1, -1)
    uniform = torch.tensor([[[0.25, 0.5, 0.5, 0.25, 0.5, 0.5]]])
    changed = with_distractors(clips, clips[:, 0], Stillness.of(clips), uniform)
    torch.testing.assert_close(changed[..., 10:15, 6:11], clips[..., 16:21, 22:27])
    assert torch.equal(changed[..., 16:], clips[..., 16:])


def test_a_zoom_is_a_similarity_transform_in_pixels():
    clips = fixed_camera()[None]
    scale = math.exp(0.2)
    cosine = scale * math.cos(-0.1)
    sine = scale * math.sin(-0.1)
    in_pixels = torch.tensor([[cosine, -sine, 0.5], [sine, cosine, -0.25]])
    matrix = torch.diag(torch.tensor([1 / 16, 1 / 12])) @ in_pixels @ torch.diag(torch.tensor([16.0, 12, 1]))
    grid = F.affine_grid(matrix.expand(FRAMES, 2, 3), list(clips.shape[1:]), align_corners=False)
    expected = F.grid_sample(clips[0], grid, "bicubic", "border", align_corners=False)
    found = zoomed(clips, 0.2, Stillness.of(clips), torch.tensor([[1, 0.25, 1, 0.25]]))
    torch.testing.assert_close(found[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("setting", [{"latent_zoom": 0.2}, {"latent_distractors": 4}])
def test_of_two_cameras_only_the_fixed_one_changes_and_only_in_training(setting):
    model = WorldModel(WorldUNet(width=8), **setting)
    model.adapt(DataSummary(InputSpec(4, views=2)))
    video = torch.cat([moving_camera(), fixed_camera()], dim=1).expand(3, -1, -1, -1, -1)

    def draw(*shapes):
        return [torch.randn(shape) for shape in shapes]

    clean = model.training_pass({"video": video}, draw, step=0, position=0).clip.clean
    difference = (clean - video).abs()
    assert difference[:, :, :2].max() < 1e-4
    assert difference[:, :, 2:].amax(dim=(1, 2, 3, 4)).min() > 0.5
    assert torch.equal(model.evaluation_pass({"video": video}, draw).clip.clean, video)


class Watched(WorldUNet):
    """Keeps the first frame that it is given in each update."""

    def __init__(self):
        super().__init__(width=8)
        self.first_frames = []

    def update(self, state, frames):
        if state is None:
            self.first_frames.append(frames.latents[:, 0])
        return super().update(state, frames)


@pytest.mark.parametrize(
    ("setting", "stops"),
    [({"latent_zoom": 0.2}, True), ({"latent_jitter": 0.3}, True), ({"latent_distractors": 4}, False)],
)
def test_training_ends_on_undistorted_pictures_and_a_loop_of_your_own_does_not(setting, stops):
    batch = {"video": fixed_camera()[None]}
    model = WorldModel(Watched(), augmented_share=0.6, total_steps=None, self_forcing_start=0, **setting)
    plain_trainer(max_steps=5).fit(model, DataLoader([batch] * 5, batch_size=None))
    model.train().loss(batch)
    true_frame = model.normalizer.standardize("video", batch["video"])[:, 0]
    are_true = [torch.equal(frame, true_frame) for frame in model.network.first_frames]
    assert are_true == [False, False, False, stops, stops, False]
