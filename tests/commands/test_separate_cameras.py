"""The separate layout, in which each camera is a picture of its own: from the cache to the simulator."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2.functional import resize

from litloom.datamodules import EpisodeDataModule, LatentDataModule, VideoDataModule
from litloom.lit_models import Simulator, UserError, VideoVAE, WorldEnv, WorldModel
from litloom.lit_models.encoding.loading import load_codec
from litloom.lit_models.world.inference.decoding import FrameDecoder
from litloom.lit_models.world.inference.pictures import to_uint8
from support.data import decode_video, lerobot
from support.hand import hand_actions, hand_frame
from support.running import litloom, plain_trainer

VIEWS = ("wrist", "front")
LENGTH = 9


def picture(episode, frame, camera):
    """The cameras differ in their content, their size and their aspect ratio."""
    pixels = hand_frame(episode + 10 * camera, 4 * frame, camera)
    pixels[:8] = 50 * episode
    return pixels[:, : 64 - 32 * camera]


def robot(root):
    return lerobot(root, lengths=(LENGTH,) * 4, cameras=VIEWS[::-1], codec="png", picture=picture, acts=hand_actions)


def resized(episode, view):
    camera = VIEWS[::-1].index(view)
    frames = np.stack([picture(episode, frame, camera) for frame in range(LENGTH)])
    return resize(torch.from_numpy(frames).permute(0, 3, 1, 2), [16, 32], antialias=True) / 127.5 - 1


def cache_command(root, vae, out, layout="separate"):
    pictures = "--views", ",".join(VIEWS), "--height", 16, "--width", 32, "--layout", layout
    return "cache", "--what", "latents", "--dataset-root", root, "--vae", vae, "--out", out, *pictures


def edit_settings(cache, change):
    path = Path(cache, "cache.json")
    header = json.loads(path.read_text())
    change(header["latents"])
    path.write_text(json.dumps(header))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, vae):
    """A folder with a `set`, its `cache` in clip mode, its `composite` cache, and a model's `last.ckpt` and `model`."""
    folder = tmp_path_factory.mktemp("separate")
    root = robot(folder / "set")
    assert litloom(*cache_command(root, vae, folder / "cache"), "--mode", "clip") == 0
    assert litloom(*cache_command(root, vae, folder / "composite", "composite"), "--mode", "clip") == 0
    model = WorldModel(chunk_latent_num=1, lone_first_frame=True, sampling_steps=1, keep_detail=True, perceptual="none")
    trainer = plain_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(model, LatentDataModule(folder / "cache", 2, batch_size=1))
    trainer.save_checkpoint(folder / "last.ckpt")
    assert litloom("export", "--ckpt", folder / "last.ckpt", "--out", folder / "model", "--footage") == 0
    return folder


def test_a_latent_is_each_cameras_own_along_the_channels(trained, vae):
    model = VideoVAE.from_pretrained(vae).requires_grad_(False)
    clips = [model.encode(resized(1, view).transpose(0, 1)[None])[0].transpose(0, 1) for view in VIEWS]
    frames = [model.encode(resized(1, view)[:, :, None])[:, :, 0] for view in VIEWS]
    assert litloom(*cache_command(trained / "set", vae, "frames"), "--episodes", 1, "--batch", 4) == 0
    expected = {
        trained / "cache/latents": torch.cat(clips, dim=1),
        trained / "cache/lone_latents": torch.cat(frames, dim=1)[::4],
        Path("frames/latents"): torch.cat(frames, dim=1),
    }
    for folder, latents in expected.items():
        stored = torch.from_numpy(np.load(folder / "episode_000001.npy")).float()
        torch.testing.assert_close(stored, latents, rtol=1e-3, atol=1e-4)
    assert litloom("verify", trained / "cache") == 0


def test_only_the_separate_layout_needs_a_newer_reader_and_both_record_the_cameras_sizes(trained):
    for name, version, layout in (("cache", 2, "separate"), ("composite", 1, None)):
        header = json.loads((trained / name / "cache.json").read_text())
        assert header["format_version"] == version
        assert header["latents"].get("layout") == layout
        assert header["latents"]["camera_sizes"] == [[48, 32], [48, 64]]
    alone = {"path": trained / "set", "views": "front"}
    assert EpisodeDataModule(**alone, layout="separate").settings() == EpisodeDataModule(**alone).settings()


def test_a_cache_without_the_cameras_sizes_is_current_and_gains_them(trained, vae, capsys):
    shutil.copytree(trained / "composite", "cache")
    edit_settings("cache", lambda settings: settings.pop("camera_sizes"))
    LatentDataModule("cache", 2).setup("fit")
    assert litloom(*cache_command(trained / "set", vae, "cache", "composite"), "--mode", "clip") == 0
    assert "Encoded 0 episode(s)" in capsys.readouterr().out
    assert json.loads(Path("cache/cache.json").read_text()) == json.loads(
        (trained / "composite/cache.json").read_text()
    )


def test_the_layouts_are_never_mixed(trained, vae, refused):
    for name, other in (("cache", "composite"), ("composite", "separate")):
        command = cache_command(trained / "set", vae, trained / name, other)
        assert f"this run has layout {other}" in refused(*command, "--mode", "clip")
    shutil.copytree(trained / "composite/latents", "foreign/latents")
    assert "another tool's latents" in refused(*cache_command(trained / "set", vae, "foreign"))

    composite = LatentDataModule(trained / "composite", 2)
    with pytest.raises(UserError, match="wrist,front in the separate layout, and wrist,front in the composite"):
        plain_trainer().test(WorldModel.from_pretrained(trained / "model"), composite)
    with pytest.raises(UserError, match="Cache 2 cameras with --layout separate"):
        plain_trainer(max_steps=1).fit(WorldModel(init_from=trained / "model"), composite)
    with pytest.raises(UserError, match=r"encode 2 and 1 picture\(s\) of each frame separately"):
        LatentDataModule([trained / "cache", trained / "composite"], 2).setup("fit")


def test_the_command_that_mends_a_cache_keeps_its_layout(trained):
    shutil.copytree(trained / "cache", "cache")
    Path("cache/latents/episode_000001.npy").unlink()
    with pytest.raises(UserError, match="--layout separate"):
        LatentDataModule("cache", 2).setup("fit")


def test_the_vae_trains_on_each_cameras_cached_pictures_and_on_no_held_out_episode(trained):
    options = {"as_cached": True, "views": list(VIEWS), "height": 16, "width": 32, "clip_frames": 1, "target_fps": None}
    data = VideoDataModule(trained / "set", **options, layout="separate", batch_size=LENGTH)
    data.setup("fit")
    seen = {to_uint8(clip[:, 0]).tobytes() for batch in data.train_dataloader() for clip in batch["video"]}
    episodes = WorldModel.from_pretrained(trained / "model").origin.trained_on
    cached = {frame.tobytes(): (n, view) for n in range(4) for view in VIEWS for frame in to_uint8(resized(n, view))}
    assert {cached[frame] for frame in seen} == {(n, view) for n in episodes for view in VIEWS}
    assert "views" not in next(iter(data.val_dataloader()))


def test_the_simulator_takes_each_camera_or_its_own_picture(trained):
    sim = Simulator.from_pretrained(trained / "model")
    start = sim.starts[0]
    side_by_side = torch.cat([resized(start.episode, view)[0] for view in VIEWS], dim=-1)
    assert np.array_equal(start.picture, to_uint8(side_by_side))
    assert sim.size == (16, 64)
    assert sim.model.normalizer.inputs.views == 2
    assert sim.model.origin.camera_sizes == [[48, 32], [48, 64]]
    assert WorldEnv(sim).observation_space.shape == (16, 64, 3)

    cameras = {"front": picture(start.episode, 0, 0), "wrist": picture(start.episode, 0, 1)}
    latents, _ = sim.encode([cameras[view][None] for view in VIEWS])
    cached = np.load(trained / f"cache/latents/episode_{start.episode:06d}.npy")
    np.testing.assert_allclose(latents[0], cached[:1], atol=1e-3)
    assert np.array_equal(sim.reset(cameras), start.picture)
    from_cameras = sim.step(start.actions[:4])
    sim.reset(start.picture)
    assert np.array_equal(sim.step(start.actions[:4]), from_cameras)
    with pytest.raises(UserError, match="all of them side by side at 16×64"):
        sim.reset(cameras["front"])


def test_rollout_takes_an_image_of_all_cameras_at_any_size(trained, refused):
    front = picture(0, 0, 0)[:32]
    Image.fromarray(np.hstack([front, front])).save("both.png")
    Image.fromarray(front).save("one.png")
    np.save("actions.npy", hand_actions(0, 4))
    command = "rollout", "--ckpt", trained / "model", "--actions", "actions.npy", "--out", "out.mp4", "--image"
    assert "side by side from left to right" in refused(*command, "one.png")
    assert litloom(*command, "both.png") == 0
    frames, height, width, _ = decode_video("out.mp4").shape
    assert (frames, height, width) == (5, 48, 32 + 64)  # Each camera has its own size.


@pytest.mark.parametrize("kind", ["trained", pytest.param("wan", marks=pytest.mark.slow)])
def test_a_repeated_decoder_gives_each_camera_of_each_clip_its_own_past(kind, request):
    if kind == "wan":
        codec = load_codec(request.getfixturevalue("narrow_wan") / "diffusers")
    else:
        codec = load_codec(request.getfixturevalue("vae"))
    first = torch.randn(2, 1, 2 * codec.channels(), 1, 2)
    later = torch.randn(4, 1, 2 * codec.channels(), 1, 2)
    decoder = FrameDecoder(codec.for_views(2), causal=True)
    decoder(first)
    found = decoder.repeated(2)(later)
    whole = torch.cat([first.repeat_interleave(2, dim=0), later], dim=1)
    each = [FrameDecoder(codec, causal=True)(own)[:, 1:] for own in whole.chunk(2, dim=2)]
    torch.testing.assert_close(found, torch.cat(each, dim=-1), rtol=1e-4, atol=1e-4)


def test_two_robots_share_a_model_and_each_keeps_its_cameras_scores(trained):
    data = LatentDataModule({"front": trained / "cache", "other": trained / "cache"}, 2, batch_size=2)
    model = WorldModel(chunk_latent_num=1, lone_first_frame=True, sampling_steps=1, perceptual="none")
    (scores,) = plain_trainer().test(model, data, verbose=False)
    assert {"test/psnr", "test/front/psnr", "test/front/front/psnr", "test/other/wrist/psnr_vae"} <= scores.keys()
    assert "test/wrist/psnr" not in scores
    assert Simulator(model, dataset="other").size == (16, 64)
