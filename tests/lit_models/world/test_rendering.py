"""Drawing a small prediction at the camera's size from real pictures."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from litloom.lit_models import UserError
from litloom.lit_models.world.data.origin import DataMetadata
from litloom.lit_models.world.rendering import alignment, references, registration
from litloom.lit_models.world.rendering.camera import CameraRenderer, FirstPicture
from litloom.lit_models.world.rendering.images import blurred, bounding_box, interpolated, resized_pixels
from litloom.lit_models.world.rendering.references import ReferenceFrames, compress
from litloom.lit_models.world.rendering.renderer import Renderer, gains_from_references, tiled

FULL = (96, 128)
SMALL = (24, 32)
SIDE = 32


def scene(*boxes):
    """A textured table with striped boxes at (top, left, colour). The small picture shows neither texture."""
    rows, columns = np.mgrid[: FULL[0], : FULL[1]]
    pixels = np.stack([80 + rows // 2, 90 + columns // 3, 110 + 0 * rows], axis=-1)
    pixels += 12 * ((rows // 2 + columns // 2) % 2)[..., None]
    for top, left, colour in boxes:
        stripes = 30 * (np.arange(SIDE) // 2 % 2)
        pixels[top : top + SIDE, left : left + SIDE] = np.array(colour) + stripes[None, :, None]
    return pixels.astype(np.uint8)


RED = (200, 20, 20)
GREEN = (10, 210, 10)


def small(pixels):
    return resized_pixels(pixels, SMALL)


def error(first, second):
    return np.abs(first.astype(float) - second).mean()


def detail(pixels):
    return np.abs(np.diff(pixels.astype(float), axis=1)).mean()


@pytest.fixture(scope="module")
def frames():
    places = [(top, left) for top in range(0, 65, 8) for left in range(0, 97, 8)]
    return ReferenceFrames.of([compress(scene((top, left, RED))) for top, left in places])


def renderer_from(first, frames=None):
    return CameraRenderer(frames, FirstPicture(first, small(first)))


def test_the_blur_is_a_gaussian_that_is_normalised_at_the_edges():
    images = torch.randn(2, 3, 9, 12)
    line = torch.exp(-0.5 * (torch.arange(-6, 7) / 1.5) ** 2)
    kernel = torch.outer(line, line)[None, None]
    sums = F.conv2d(images.view(6, 1, 9, 12), kernel, padding=6)
    weights = F.conv2d(torch.ones(1, 1, 9, 12), kernel, padding=6)
    torch.testing.assert_close(blurred(images, 1.5), (sums / weights).view_as(images))


@pytest.mark.parametrize("size", [(31, 50), (5, 4)])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_interpolation_by_matrices_is_torchs(mode, size):
    images = torch.randn(3, 9, 12)
    expected = F.interpolate(images[None], size, mode=mode)[0]
    torch.testing.assert_close(interpolated(images, size, mode), expected)
    torch.testing.assert_close(interpolated(images, size, mode, np.s_[1:4, 2:3]), expected[:, 1:4, 2:3])


@pytest.mark.parametrize("seed", range(5))
def test_the_bounding_box_is_the_enlarged_weights(seed):
    torch.manual_seed(seed)
    weight = torch.zeros(9, 12)
    assert bounding_box(weight, (31, 50)) is None
    weight.view(-1)[torch.randint(108, (2,))] = 0.1
    rows, columns = F.interpolate(weight[None, None], (31, 50), mode="bilinear")[0, 0].nonzero().T
    assert bounding_box(weight, (31, 50)) == np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]


def test_the_gauss_newton_matrix_is_the_jacobians_square():
    gradients = torch.randn(2, 3, 10, 13)
    basis = torch.kron(alignment._interpolation(10, alignment.GRID[0]), alignment._interpolation(13, alignment.GRID[1]))
    jacobian = torch.cat([(own.flatten(1)[..., None] * basis).flatten(0, 1) for own in gradients], dim=1)
    torch.testing.assert_close(alignment._gauss_newton_matrix(gradients), jacobian.T @ jacobian)


def test_a_warp_is_grid_sample_at_the_interpolated_offsets_and_a_box_is_its_crop():
    images = torch.randn(2, 3, 20, 28)
    flows = 0.1 * torch.randn(2, 2, *alignment.GRID)
    identity = F.affine_grid(torch.eye(2, 3).expand(2, 2, 3), [2, 3, 20, 28], align_corners=False)
    offsets = F.grid_sample(flows, identity, align_corners=True).movedim(1, 3)
    expected = F.grid_sample(images, identity + offsets, padding_mode="border", align_corners=False)
    torch.testing.assert_close(alignment.warp(images, flows), expected, atol=1e-4, rtol=0)
    box = slice(3, 11), slice(5, 6)
    torch.testing.assert_close(alignment.warp(images, flows, box=box), expected[..., 3:11, 5:6], atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_alignment_recovers_a_shift_whatever_the_exposure(seed):
    torch.manual_seed(seed)
    image = 3 * blurred(torch.randn(1, 3, 48, 64), 3.0)
    shift = 0.12 * (torch.rand(1, 2, 1, 1) - 0.5)
    target = alignment.warp(image, shift.expand(1, 2, *alignment.GRID))[0]
    found = alignment.align(torch.cat([image + 0.2, target[None]]), target)
    assert (found[0] - shift[0])[:, 1:-1, 1:-1].abs().max() < 0.01
    assert found[1].abs().max() < 1e-4


@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_what_comparing_every_thumbnail_does(seed):
    rng = np.random.default_rng(seed)
    pictures = rng.integers(256, size=(31, *references.THUMBNAIL, 3), dtype=np.uint8)
    centred = pictures - pictures.mean(axis=(1, 2), keepdims=True)
    squared = np.square(centred[:30] - centred[30]).sum(axis=3)
    expected = set(np.argsort(squared.sum(axis=(1, 2)))[: references.NEAREST_IN_ALL])
    for top in (0, 4):
        for left in (0, 4, 8):
            expected.add(squared[:, top : top + 8, left : left + 8].sum(axis=(1, 2)).argmin())
    frames = ReferenceFrames.of([compress(pixels) for pixels in pictures[:30]])
    assert frames.nearest(pictures[30]) == sorted(expected)


@pytest.mark.parametrize("seed", range(8))
def test_registration_recovers_a_zoom_a_turn_and_a_shift(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    image = 8 * blurred(torch.randn(3, 48, 64), 4.0)
    scale = rng.choice(registration.SCALES[2:7])
    angle = rng.choice(registration.ANGLES)
    in_pixels = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear = np.diag([1 / 64, 1 / 48]) @ in_pixels @ np.diag([64, 48])
    shift = rng.choice([-2, -1, 1, 2], 2) / [8, 6]
    matrix = torch.tensor(np.column_stack([linear, linear @ shift]), dtype=torch.float32)
    search = registration.Registration(image, 48 / 64)
    torch.testing.assert_close(search.best(registration.transformed(image, matrix, (48, 64))), matrix)
    assert search.best(image) is None


def test_a_camera_that_has_moved_far_still_shows_the_first_pictures_detail():
    first = scene((30, 8, RED), (50, 48, GREEN))
    truth = np.pad(first[:, :-32], [(0, 0), (32, 0), (0, 0)], mode="edge")
    drawn, _ = renderer_from(first).draw(small(truth), FULL)
    box = np.s_[34:58, 44:68]
    assert detail(drawn[box]) > 0.6 * detail(truth[box])
    assert error(small(drawn), small(truth)) < 3


def test_what_moved_is_as_sharp_as_the_camera_and_where_it_was_predicted(frames):
    truth = scene((42, 74, RED))  # No reference has the box there.
    drawn, enlarged_share = renderer_from(scene((4, 4, RED)), frames).draw(small(truth), FULL)
    enlarged = resized_pixels(small(truth), FULL)
    box = np.s_[46:70, 78:102]
    assert detail(drawn[box]) > 0.6 * detail(truth[box]) > 3 * detail(enlarged[box])
    assert error(small(drawn), small(truth)) < 3
    assert enlarged_share < 0.05


def test_an_unchanged_prediction_gives_the_first_picture_exactly(frames):
    first = scene((10, 50, RED))
    for renderer in (renderer_from(first, frames), renderer_from(first)):
        drawn, enlarged_share = renderer.draw(small(first), FULL)
        assert np.array_equal(drawn, first)
        assert enlarged_share == 0


def test_an_object_that_no_reference_has_is_drawn_enlarged_and_not_replaced(frames):
    predicted = small(scene((40, 72, GREEN)))
    drawn, enlarged_share = renderer_from(scene((4, 4, RED)), frames).draw(predicted, FULL)
    assert error(drawn[44:68, 76:100], resized_pixels(predicted, FULL)[44:68, 76:100]) < 3
    assert 0.05 < enlarged_share < 0.5


def test_an_object_that_every_reference_has_is_not_pasted_in(frames):
    drawn, _ = CameraRenderer(frames).draw(small(scene()), FULL)
    assert drawn[..., 0].max() < 160


@pytest.mark.parametrize("colour", [(105, 110, 60), (30, 40, 50)], ids=["of another hue", "darker"])
def test_a_faint_object_that_has_gone_leaves_no_ghost(colour):
    first = scene((30, 40, colour))
    drawn, _ = renderer_from(first).draw(small(scene()), FULL)
    box = np.s_[8:15, 10:18]
    assert error(small(drawn)[box], small(scene())[box]) < 0.15 * error(small(first)[box], small(scene())[box])


def test_without_references_still_parts_keep_their_detail():
    first = scene((4, 4, RED))
    drawn, _ = renderer_from(first).draw(small(scene((4, 48, RED))), FULL)
    assert error(drawn[72:], first[72:]) < 0.5
    assert drawn[12:28, 56:72, 0].min() > 180


def test_a_steady_motion_does_not_flicker(frames):
    renderer = renderer_from(scene((30, 0, RED)), frames)
    drawn = np.stack([renderer.draw(small(scene((30, left, RED))), FULL)[0] for left in range(40, 56, 2)])
    assert np.abs(np.diff(drawn[:, 80:].astype(float), axis=0)).mean() < 0.5
    centres = [np.nonzero(pixels[..., 0] > 170)[1].mean() for pixels in drawn]
    assert np.abs(np.diff(centres) - 2).max() < 1.5


def origin_of(views, **fields):
    return DataMetadata(dataset_root="set", height=SMALL[0], width=SMALL[1], views=views, **fields)


@pytest.mark.parametrize("layout", [None, "separate"])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_each_camera_gets_its_own_part_at_its_own_size(layout, count):
    views = list("abcd"[:count])
    origin = origin_of(views, layout=layout, camera_sizes=[[30 + number, 50] for number in range(count)])
    levels = [torch.full((1, 3, *SMALL), 40 * (number + 1), dtype=torch.uint8) for number in range(count)]
    frame = ((origin.cameras.join(levels)[0] + 1) * 127.5).round().byte().movedim(0, 2).numpy()
    renderer = Renderer.of(origin, {})
    for number, (name, pixels) in enumerate(renderer.render(frame).pictures.items()):
        assert (name, pixels.shape) == (views[number], (30 + number, 50, 3))
        assert (pixels == 40 * (number + 1)).all()
    assert {pixels.shape for pixels in renderer.render(frame, (7, 9)).pictures.values()} == {(7, 9, 3)}


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (24, 32), (97, 131), (600, 800)])
def test_any_size_is_drawn(frames, size):
    truth = scene((40, 72, RED))
    drawn, _ = renderer_from(scene((4, 4, RED)), frames).draw(small(truth), size)
    assert error(drawn, resized_pixels(truth, size)) < 12


@pytest.mark.parametrize("size", [224, (224,), (0, 4), (4.0, 4), "ab", (4, 4, 3), (4, 10**6)])
def test_a_bad_size_is_refused(size):
    with pytest.raises(UserError, match=r"Give \(height, width\)"):
        Renderer.of(origin_of(["a"]), {}).render(small(scene()), size)


@pytest.mark.parametrize("frame", [small(scene())[None], small(scene()) / 255, scene(), None])
def test_what_is_no_frame_of_the_model_is_refused(frame):
    with pytest.raises(UserError, match=r"one frame|the model's own"):
        Renderer.of(origin_of(["a"]), {}).render(frame)


def test_a_model_that_records_no_camera_size_lacks_references_once_it_is_enlarged():
    renderer = Renderer.of(origin_of(["a"]), {})
    frame = small(scene())[..., ::-1]
    assert np.array_equal(renderer.render(frame).pictures["a"], frame)
    assert not renderer.lacks_references(frame)
    assert renderer.lacks_references(frame, FULL)


def test_a_used_renderer_pickles_and_ignores_the_callers_precision(frames):
    renderer = Renderer.of(origin_of(["a"]), {"a": frames}).starting_from([scene()], small(scene()))
    frame = small(scene((40, 72, RED)))
    expected = renderer.render(frame).pictures["a"]
    assert expected.shape == (*FULL, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert np.array_equal(pickle.loads(pickle.dumps(renderer)).render(frame).pictures["a"], expected)


def test_only_a_small_prediction_of_a_larger_camera_gains_from_references():
    assert gains_from_references(origin_of(["a"]), FULL)
    assert not gains_from_references(origin_of(["a"]), SMALL)
    assert not gains_from_references(DataMetadata(dataset_root="set", height=480, width=832), (1080, 1920))
    assert not gains_from_references(DataMetadata(height=32, width=32), FULL)


def test_cameras_of_different_sizes_are_tiled_whole():
    pictures = [np.full((2 + number, 3, 3), number + 1, np.uint8) for number in range(4)]
    assert tiled(pictures[:2])[:, ::3, 0].tolist() == [[1, 2], [1, 2], [0, 2]]
    assert tiled(pictures)[:, ::3, 0].T.tolist() == [[1, 1, 2, 2, 2, 0, 0, 0, 0], [3] * 4 + [4] * 5]
