"""Posed scenes, tested by projecting their 3D points into the pictures that are read."""

import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from litloom.commands.rollout.controls import _pose_file_rows
from litloom.datamodules.encoding.cache import Cache
from litloom.datamodules.encoding.records import EpisodeRecords
from litloom.datamodules.formats.cameras.frames import MEAN_STEP, natural_key, normalized_path
from litloom.datamodules.formats.pose_files import read_poses
from litloom.datamodules.sources import open_source
from litloom.datamodules.stored_split import StoredSplit
from litloom.lit_models import UserError
from litloom.lit_models.core.errors import LitloomWarning
from litloom.lit_models.core.io.checkpoint import read_checkpoint
from litloom.lit_models.core.io.episode_history import recorded_split
from litloom.lit_models.world.geometry.cameras import Steps
from support.data import encode_video
from support.posed_scenes import HEIGHT, WIDTH, PointScene, reprojection_error, rotation
from support.running import litloom

needs_pycolmap = pytest.mark.skipif(importlib.util.find_spec("pycolmap") is None, reason="pycolmap is not installed")
A_FIFTH_OF_A_PIXEL = 0.2 / HEIGHT
ROOT = Path("scene")


def error_of(scene, root=ROOT, episode=0, turn=None):
    source = open_source(root)
    controls = source.controls(episode)
    pictures = source.frames(episode, "video", 0, source.lengths[episode])
    return reprojection_error(scene, pictures, controls["w2c"], controls["intrinsic"], turn)


def as_binary(folder):
    import pycolmap

    pycolmap.Reconstruction(str(folder)).write_binary(str(folder))
    for path in folder.glob("*.txt"):
        path.unlink()


def write(kind, scene, root=ROOT):
    if kind == "realestate":
        times = 5_000_000 + 33_367 * np.arange(len(scene.w2c))
        scene.realestate(root / "test/clip.txt", times)
        scene.photographs(root / "frames/clip", lambda frame: f"{times[frame]}.png")
        return root / "test/clip.txt"
    scene.photographs(root / "images")
    if kind == "transforms":
        scene.transforms(root / "transforms.json")
        return root / "transforms.json"
    scene.colmap(root / "sparse/0")
    if kind == "binary":
        as_binary(root / "sparse/0")
    return root / "sparse/0" / ("images.bin" if kind == "binary" else "images.txt")


KINDS = ["transforms", "realestate", *(pytest.param(kind, marks=needs_pycolmap) for kind in ("text", "binary"))]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_points_project_onto_their_pictures_in_time_order_at_one_scale(kind, seed):
    scene = PointScene(seed)
    path = write(kind, scene)
    assert error_of(scene) < A_FIFTH_OF_A_PIXEL
    w2c = open_source(ROOT).controls(0)["w2c"]
    assert np.allclose(w2c[0], np.eye(4))
    assert np.linalg.norm(np.diff(np.linalg.inv(w2c)[:, :3, 3], axis=0), axis=1).mean() == pytest.approx(MEAN_STEP)
    assert np.allclose(read_poses(path, (HEIGHT, WIDTH)).w2c, w2c)


@needs_pycolmap
@pytest.mark.parametrize("kind", ["transforms", "binary"])
@pytest.mark.parametrize("k1", [-0.2, 0.2])
def test_distortion_is_removed_and_no_border_is_made_up(kind, k1):
    scene = PointScene(k1=k1)
    write(kind, scene)
    assert error_of(scene) < A_FIFTH_OF_A_PIXEL
    source = open_source(ROOT)
    controls = source.controls(0)
    assert reprojection_error(scene, scene.pictures(), controls["w2c"], controls["intrinsic"]) > 3 * A_FIFTH_OF_A_PIXEL
    framed = np.pad(np.zeros((HEIGHT - 2, WIDTH - 2, 3), np.uint8), ((1, 1), (1, 1), (0, 0)), constant_values=255)
    assert source.footage[0].frames[0].lens.undistorted(framed)[3:-3, 3:-3].max() < 30


@pytest.mark.parametrize(("orientation", "degrees"), [(3, 180), (6, 90), (8, -90)])
def test_a_phones_photographs_are_set_upright_with_their_cameras(orientation, degrees):
    scene = PointScene()
    exif = Image.Exif()
    exif[0x0112] = orientation
    scene.photographs(ROOT / "images", "frame_{}.jpg".format, exif=exif, quality=100, subsampling=0)
    scene.transforms(ROOT / "transforms.json")
    assert error_of(scene, turn=rotation(np.radians([0, 0, degrees]))) < A_FIFTH_OF_A_PIXEL
    of_rollout = _pose_file_rows(ROOT, 1, Steps(MEAN_STEP), None)
    for key in ("w2c", "intrinsic"):
        assert np.allclose(of_rollout[key], open_source(ROOT).controls(0)[key])


def test_smaller_copies_of_the_photographs_serve_and_cropped_ones_are_refused():
    scene = PointScene()
    scene.photographs(ROOT / "images_2")
    scene.transforms(ROOT / "transforms.json", w=WIDTH, h=HEIGHT)
    for path in (ROOT / "images_2").iterdir():
        Image.open(path).reduce(2).save(path)
    assert error_of(scene) < A_FIFTH_OF_A_PIXEL
    Image.new("RGB", (48, 48)).save(ROOT / "images_2/frame_3.png")
    with pytest.raises(UserError, match="frame_3 is 48 wide and 48 high"):
        error_of(scene)


def test_a_field_of_view_gives_square_pixels_about_the_centre():
    PointScene().photographs(ROOT / "images")
    frames = [{"file_path": "images/frame_0", "transform_matrix": np.eye(4).tolist()}]
    (ROOT / "transforms_train.json").write_text(json.dumps({"camera_angle_x": np.pi / 2, "frames": frames}))
    with pytest.warns(LitloomWarning, match="Left out 10 picture"):
        (intrinsic,) = open_source(ROOT).controls(0)["intrinsic"]
    assert np.allclose(intrinsic, [[0.5, 0, 0.5], [0, 0.5 * WIDTH / HEIGHT, 0.5], [0, 0, 1]])


@pytest.mark.parametrize(("name", "before", "after"), [("a-B_c", 30, 9), ("clip", 30, 9), ("clip", 0, 0)])
def test_realestate_poses_meet_a_whole_or_a_cut_videos_frames_by_time(name, before, after):
    scene = PointScene()
    scene.realestate(ROOT / "clip.txt", [round(1e6 * (30 + 3 * frame) / 30) for frame in range(11)])
    black = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    spaced = [frame for picture in scene.pictures() for frame in (picture, black, black)][:-2]
    encode_video(ROOT / f"videos/{name}.mp4", [black] * before + spaced + [black] * after, pix_fmt="yuv444p", crf="0")
    assert error_of(scene) < A_FIFTH_OF_A_PIXEL
    assert open_source(ROOT).fps == pytest.approx(10)


def test_names_number_a_videos_frames_only_if_they_span_it():
    scene = PointScene()
    scene.transforms(ROOT / "transforms.json", lambda frame: f"images/frame_{frame + 1:05}.png")
    encode_video(ROOT / "walk.mp4", scene.pictures(), pix_fmt="yuv444p", crf="0")
    assert error_of(scene) < A_FIFTH_OF_A_PIXEL
    encode_video(ROOT / "walk.mp4", 3 * scene.pictures())
    with pytest.raises(UserError, match="not clear which frames"):
        open_source(ROOT)


@needs_pycolmap
def test_many_scenes_are_episodes_and_a_second_form_of_one_is_left_out():
    scenes = [PointScene(seed) for seed in range(3)]
    for name, kind, scene in zip("abc", ("text", "transforms", "realestate"), scenes, strict=True):
        write(kind, scene, ROOT / name)
    scenes[1].colmap(ROOT / "b/colmap/sparse/0")
    with pytest.warns(LitloomWarning, match="whose pictures another one has too"):
        errors = [error_of(scene, episode=number) for number, scene in enumerate(scenes)]
    assert max(errors) < A_FIFTH_OF_A_PIXEL


@needs_pycolmap
def test_a_rigs_cameras_are_episodes_and_names_may_hold_spaces():
    scene = PointScene(frames=6)

    def name(frame):
        return f"{'left' if frame % 2 else 'right'} eye/my {frame}.png"

    for side in ("left", "right"):
        (ROOT / f"images/{side} eye").mkdir(parents=True)
    scene.photographs(ROOT / "images", name)
    scene.colmap(ROOT / "sparse", name)
    source = open_source(ROOT)
    assert source.lengths == {0: 3, 1: 3}
    assert source.scene(0) == source.scene(1) is not None
    assert np.array_equal(list(source.frames(0, "video", 0, 3)), scene.pictures()[1::2])


@needs_pycolmap
@pytest.mark.parametrize(
    ("model", "pictures"),
    [
        ("colmap_sparse/0", None),
        ("sparse/0/text", None),
        ("dense/0/sparse", "dense/0/images"),
        ("distorted/sparse/0", "input"),
    ],
)
def test_the_further_models_that_tools_leave_in_a_scene_are_left_out(model, pictures):
    scene = PointScene()
    write("transforms", scene)
    scene.colmap(ROOT / model)
    if pictures:
        scene.photographs(ROOT / pictures)
    with pytest.warns(LitloomWarning, match="whose pictures another one has too"):
        source = open_source(ROOT)
    assert source.lengths == {0: 11}
    assert source.footage[0].path.name == "transforms.json"


@needs_pycolmap
def test_a_deleted_photograph_is_not_taken_from_the_distorted_ones():
    write("text", PointScene())
    PointScene().photographs(ROOT / "input")
    (ROOT / "images/frame_4.png").unlink()
    with pytest.warns(LitloomWarning, match=r"Left out 1 pose\(s\)"):
        assert {file.parent.name for file in open_source(ROOT).footage[0].pictures.files} == {"images"}


def test_a_long_gap_ends_an_episode_and_another_machines_paths_are_found():
    scene = PointScene(frames=20)
    scene.photographs(ROOT / "images")
    scene.listed = [0, 1, 3, 4, 17, 18, 19]
    scene.transforms(ROOT / "transforms.json", "C:\\data\\fox\\images\\frame_{}.png".format)
    with pytest.warns(LitloomWarning, match="Left out 13 picture"):
        assert open_source(ROOT).lengths == {0: 4, 1: 3}


def test_an_unrelated_file_leaves_a_folder_of_videos_as_it_is():
    encode_video(ROOT / "a.mp4", PointScene().pictures())
    (ROOT / "transforms.json").write_text('{"crop": 224}')
    (ROOT / "images.bin").write_bytes(b"other")
    (ROOT / "source.txt").write_text("https://www.youtube.com/watch?v=a")
    assert "w2c" not in open_source(ROOT).controls(0)


def test_a_realestate_file_that_is_cut_in_its_last_number_or_after_its_address_is_refused():
    path = Path("0123456789abcdef.txt")
    numbers = " ".join(f"{number:.9f}" for number in (0.5, 0.9, 0.5, 0.5, 0, 0, *np.eye(4)[:3].ravel()))
    whole = f"https://youtu.be/a\n100 {numbers}"
    path.write_text(whole)
    assert len(read_poses(path).w2c) == 1
    for text in (whole[:-3], whole[:19]):
        path.write_text(text)
        with pytest.raises(UserError, match="cut short"):
            read_poses(path)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_anywhere_is_refused_or_read_rightly(kind):
    path = write(kind, PointScene())
    whole = path.read_bytes()
    expected = read_poses(path).w2c
    for length in np.random.default_rng(0).integers(len(whole) // 8, len(whole) - 30, 25).tolist():
        path.write_bytes(whole[:length])
        if kind == "realestate" and len(whole[:length].rpartition(b"\n")[2].split()) in (0, 19):
            continue  # Nothing in the format says how many frames it has.
        with pytest.raises(UserError, match=r"cut short|not valid JSON"):
            open_source(ROOT)
    path.write_bytes(whole)
    assert np.array_equal(read_poses(path).w2c, expected)


@pytest.mark.parametrize("kind", [*KINDS[:3]])
def test_a_file_saved_on_windows_is_the_same(kind):
    scene = PointScene()
    path = write(kind, scene)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
    assert error_of(scene) < A_FIFTH_OF_A_PIXEL


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"camera_model": "EQUIRECTANGULAR"}, "camera model EQUIRECTANGULAR is not read"),
        ({"k4": 0.1}, "what k4 means"),
        ({"fl_x": "110"}, "fl_x is '110'"),
        ({"w": 40, "h": 30}, "principal point lies outside"),
        ({"frames": []}, "no frame with a pose"),
    ],
)
def test_a_camera_that_is_not_read_is_named(changes, message):
    scene = PointScene()
    scene.photographs(ROOT / "images")
    scene.transforms(ROOT / "transforms.json", **changes)
    with pytest.raises(UserError, match=message):
        open_source(ROOT)


def test_verify_names_the_one_scene_without_its_pictures(refused):
    for name in "ab":
        write("transforms", PointScene(), ROOT / name)
    shutil.rmtree(ROOT / "b/images")
    message = refused("verify", ROOT)
    assert "episode 1: " in message
    assert "has 0 of the 11 pictures" in message
    assert "episode 0" not in message


def test_a_camera_that_only_turns_is_not_scaled_up_and_names_sort_by_their_numbers():
    c2w = np.tile(np.eye(4), (5, 1, 1))
    for number, pose in enumerate(c2w):
        pose[:3] = np.c_[rotation(np.array([0, 0.1 + number / 10, 0])), [5 + 1e-7 * number, 2, 1]]
    assert not normalized_path(np.linalg.inv(c2w))[:, :3, 3].any()
    c2w[:, :3, 3] = 5e6 + np.arange(5)[:, None]  # A walk in the Earth's coordinates does move.
    assert np.linalg.norm(normalized_path(np.linalg.inv(c2w))[1, :3, 3]) == pytest.approx(MEAN_STEP)
    names = ["IMG_9.JPG", "img_10.jpg", "t1.25.png", "t1.5.png"]
    assert sorted(set(names), key=natural_key) == names


@pytest.mark.slow
def test_the_clips_of_a_realestate_video_are_held_out_together_by_the_vae_and_the_world_model():
    videos = "abcabcadda"
    times = 33_367 * np.arange(11)
    for number, video in enumerate(videos):
        scene = PointScene(number)
        scene.realestate(ROOT / f"clip{number}.txt", times, video)
        scene.photographs(ROOT / f"clip{number}", lambda frame: f"{times[frame]}.png")
    assert litloom("demo", "--preset", "tiny", "--dataset-root", ROOT, "--out", "out") == 0

    fingerprints = EpisodeRecords(Cache(Path("out/cache"))).fingerprints(range(len(videos)))
    found = []
    for run in ("vae", "world"):
        checkpoint = read_checkpoint(f"out/{run}/checkpoints/last.ckpt")
        split = StoredSplit.from_record(recorded_split(checkpoint))
        found.append({(video, split.part_of(fingerprints[number])) for number, video in enumerate(videos)})
    assert found[0] == found[1]
    assert sorted(part for _, part in found[0]) == ["test", "train", "train", "val"]


def test_the_demo_learns_from_scenes_and_a_scenes_file_steers_its_rollout():
    scenes = [PointScene(seed) for seed in range(4)]
    for number, scene in enumerate(scenes):
        path = write("transforms", scene, ROOT / str(number))
    assert litloom("demo", "--preset", "tiny", "--dataset-root", ROOT, "--out", "out") == 0
    cache = Cache(Path("out/cache"))
    cached = cache.controls(3)
    intrinsic = cached["intrinsic"] / [[cache.settings()["width"]], [cache.settings()["height"]], [1]]
    assert reprojection_error(scenes[3], scenes[3].pictures(), cached["w2c"], intrinsic) < A_FIFTH_OF_A_PIXEL
    assert litloom("verify", "out/cache") == 0
    start = "--image", path.parent / "images/frame_0.png"
    assert litloom("rollout", "--ckpt", "out/model", *start, "--pose", path, "--out", "path.mp4") == 0
    assert open_source(Path("path.mp4")).lengths[0] == 11


@needs_pycolmap
@pytest.mark.realdata
def test_a_real_colmap_models_points_land_where_it_observed_them(samples):
    import pycolmap

    model = pycolmap.Reconstruction(str(samples / "poses/colmap/sparse"))
    images = sorted(model.images.values(), key=lambda image: image.name)
    controls = open_source(samples / "poses/colmap").controls(0)
    scale = np.linalg.norm(controls["w2c"][1, :3, 3]) / np.linalg.norm(
        images[1].projection_center() - images[0].projection_center()
    )
    for image, w2c, intrinsic in zip(images, controls["w2c"], controls["intrinsic"], strict=True):
        observed = image.get_observation_points2D()
        points = scale * (
            images[0].cam_from_world() * np.array([model.points3D[own.point3D_id].xyz for own in observed])
        )
        projected = (points @ w2c[:3, :3].T + w2c[:3, 3]) @ intrinsic.T
        pixels = projected[:, :2] / projected[:, 2:] * (1919, 1079)
        assert np.median(np.linalg.norm(pixels - [own.xy for own in observed], axis=1)) < 0.5
