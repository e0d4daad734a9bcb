"""Videos and images as people have them: manifests, phones' files, mixtures, and files that fail."""

import json
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

from litloom.datamodules import VideoDataModule
from litloom.datamodules.formats.video_files import index_video, read_frames
from litloom.datamodules.sources.media import list_media, read_image
from litloom.datamodules.video_vae import module as video
from litloom.lit_models import UserError, VideoVAE
from litloom.lit_models.world.inference.pictures import to_uint8
from support.data import decode_video, encode_video, lerobot, marked_frame, read_mark
from support.running import history, in_processes, litloom, weights

UPRIGHT = np.array([[(200, 30, 30), (30, 200, 30)], [(30, 30, 200), (220, 220, 40)]], np.uint8)
UPRIGHT = UPRIGHT.repeat(16, axis=0).repeat(24, axis=1)


def corners(pixels):
    return pixels[[4, 4, -4, -4], [4, -4, 4, -4]].astype(int)


def assert_upright(pixels, expected=UPRIGHT):
    assert pixels.shape == expected.shape
    assert np.abs(corners(pixels) - corners(expected)).max() <= 6


def mixed_set(videos=3, images=12, frames=20):
    lines = [{"video": f"v{n}.mp4", "caption": "unused"} for n in range(videos)]
    for n in range(videos):
        encode_video(f"set/v{n}.mp4", [marked_frame(n, t) for t in range(frames)])
    for n in range(images):
        Image.fromarray(marked_frame(7, n)).save(f"set/i{n}.png")
        lines.append({"image": f"i{n}.png"})
    Path("set/all.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return Path("set/all.jsonl")


def marks(batch):
    return [[read_mark(frame)[:2] for frame in to_uint8(clip.transpose(0, 1))] for clip in batch["video"]]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_rotation_flag_is_obeyed(turns, mirrored):
    stored = np.rot90(UPRIGHT[:, ::-1] if mirrored else UPRIGHT, -turns)
    path = encode_video("a.mov", [stored] * 9, prepare=lambda s: s.set_display_rotation(90 * turns, hflip=mirrored))
    for start in (0, 8):
        assert_upright(next(read_frames(path, start, start + 1)))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_pixels_that_are_not_square_are_stretched_before_a_turn(name):
    def anamorphic(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)

    assert_upright(next(read_frames(encode_video(name, [np.rot90(UPRIGHT, -1)[:, ::2]], prepare=anamorphic), 0, 1)))


@pytest.mark.parametrize("pix_fmt", ["yuv420p10le", "yuv444p", "yuvj420p", "gray", "gray10le"])
def test_depths_ranges_grey_and_odd_sizes(pix_fmt):
    picture = UPRIGHT if "420" in pix_fmt else UPRIGHT[:31, :47]
    picture = picture[..., [0, 0, 0]] if "gray" in pix_fmt else picture
    codec = "ffv1" if "gray" in pix_fmt else "libx264"
    assert_upright(next(read_frames(encode_video("a.mkv", [picture], codec, pix_fmt=pix_fmt), 0, 1)), picture)


def test_hd_colours_are_read_by_their_own_matrix():
    with av.open("a.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, height=32, width=48)
        stream.codec_context.colorspace = 1
        frame = av.VideoFrame.from_ndarray(UPRIGHT).reformat(format="yuv420p", dst_colorspace="ITU709", threads=1)
        container.mux([*stream.encode(frame), *stream.encode()])
    assert_upright(next(read_frames(Path("a.mp4"), 0, 1)))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_frame_rate_gives_every_frame_once_at_the_mean_rate(name):
    times = np.cumsum(np.random.default_rng(0).choice([17, 33, 200], 30))
    with av.open(name, "w") as container:
        stream = container.add_stream("libx264", 30, {"g": "7"}, height=32, width=48, time_base=Fraction(1, 1000))
        for number, time in enumerate(times.tolist()):
            frame = av.VideoFrame.from_ndarray(marked_frame(0, number))
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    assert len(set(np.diff(index_video(Path(name)).times))) == 3
    assert index_video(Path(name)).fps == pytest.approx(29_000 / (times[-1] - times[0]), rel=0.05)
    for start in range(27):
        assert [read_mark(f)[1] for f in read_frames(Path(name), start, start + 4)] == [*range(start, start + 4)]


def test_fast_videos_keep_every_nth_frame():
    for episode, fps in enumerate((30, 60, 100)):
        encode_video(f"set/{episode}.mp4", [marked_frame(episode, n) for n in range(21)], fps=fps)
    data = VideoDataModule("set", clip_frames=5, height=32, width=48, val_fraction=0, iters_per_epoch=9)
    clips = [clip for batch in data.train_dataloader() for clip in marks(batch)]
    assert len(clips) == 9 * 4
    assert {(a[0], b[1] - a[1]) for clip in clips for a, b in pairwise(clip)} == {(0, 1), (1, 2), (2, 4)}


def test_images_look_as_in_a_viewer():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(UPRIGHT)).save("turned.jpg", exif=exif, quality=98)
    Image.fromarray(UPRIGHT).convert("CMYK").save("print.jpg", quality=98)
    Image.fromarray(UPRIGHT).quantize().save("palette.png")
    for name in ("turned.jpg", "print.jpg", "palette.png"):
        assert_upright(read_image(Path(name)))
    Image.fromarray(UPRIGHT[..., 0].astype(np.uint16) * 257).save("deep.png")
    assert_upright(read_image(Path("deep.png")), UPRIGHT[..., [0, 0, 0]])
    Image.fromarray(np.array([[(9, 9, 9, 0), (0, 0, 255, 128), (1, 2, 3, 255)]], np.uint8)).save("alpha.png")
    assert read_image(Path("alpha.png")).tolist() == [[[255, 255, 255], [127, 127, 255], [1, 2, 3]]]


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"Video": " é dir\\\\a.mp4"}\r\n\r\n{"image": "b.png", "video": null, "size": 3}\r\n',
        '[{"video_path": "é dir/a.mp4"},\n {"IMAGE": "./b.png"}]',
    ],
)
def test_a_manifest_as_people_save_it(tmp_path, text):
    (tmp_path / "list.jsonl").write_bytes(text.encode())
    assert list_media(tmp_path / "list.jsonl") == {"video": [tmp_path / "é dir/a.mp4"], "image": [tmp_path / "b.png"]}


@pytest.mark.parametrize(
    ("line", "message"),
    [('{"path": "a"}', "names no file"), ('{"video": 3}', "not a path"), ('{"video": "a", "image": "b"}', "two files")],
)
def test_a_bad_line_is_named(line, message):
    Path("list.jsonl").write_text(f'{{"video": "a.mp4"}}\n{line}\n')
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        list_media(Path("list.jsonl"))


def test_images_take_their_share_of_the_steps_and_are_held_out_too():
    data = VideoDataModule(mixed_set(), height=32, width=48, image_ratio=0.25, iters_per_epoch=12, val_fraction=0.2)
    batches = list(data.train_dataloader())
    assert [batch["identifier"] for batch in batches] == ["video", "video", "video", "image"] * 3
    stacks = [stack for batch in batches[3::4] for stack in marks(batch)]
    assert {len(stack) for stack in stacks} == {2}
    assert {mark for stack in stacks for mark in stack} == {(7, n) for n in (0, 1, 3, 4, 5, 6, 8, 9)}
    val, test = (
        [(batch["identifier"], clip[0]) for batch in loader for clip in marks(batch)]
        for loader in (data.val_dataloader(), data.test_dataloader())
    )
    assert val == [*(("video", (1, t)) for t in (0, 9, 11)), ("image", (7, 2)), ("image", (7, 7))]
    assert test == [*(("video", (2, t)) for t in (0, 9, 11)), ("image", (7, 10)), ("image", (7, 11))]


@pytest.mark.slow
def test_a_mixture_on_two_ranks_equals_one_process():
    fit = "fit", "--config", "video_vae/tiny", "--data.path", mixed_set(), "--data.image_ratio", 0.4
    fit += "--data.clip_frames", 9, "--trainer.max_steps", 5, "--data.height", 16, "--trainer.default_root_dir"
    assert litloom(*fit, "one") == 0
    assert in_processes(2, *fit, "two", "--config", "fsdp", "--trainer.devices", 2, "--data.batch_size", 2) == [0, 0]
    torch.testing.assert_close(weights("two"), weights("one"), rtol=0, atol=2e-5)
    assert history("two")[-1]["val/psnr"] == pytest.approx(history("one")[-1]["val/psnr"], rel=1e-4)


@pytest.mark.parametrize("test_path", [None, "set/v2.mp4"])
def test_val_path_is_held_out_whole_and_is_not_what_a_fit_tests_on(test_path):
    mixed_set(images=0)
    sizes = {"clip_frames": 5, "height": 32, "width": 48, "iters_per_epoch": 30}
    data = VideoDataModule("set/v0.mp4", val_path="set/v1.mp4", test_path=test_path, **sizes)
    train, val, test = (
        {m for batch in loader for clip in marks(batch) for m in clip}
        for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
    )
    assert train == {(0, t) for t in range(20 if test_path else 15)}
    assert val == {(1, t) for t in range(20)}
    assert test == ({(2, t) for t in range(20)} if test_path else {(0, t) for t in range(15, 20)})


def test_files_in_val_path_are_never_trained_on_and_scoring_them_needs_no_others():
    for name in ("set/a.mp4", "set/val/b.mp4"):
        encode_video(name, [marked_frame(len(name) % 8, t) for t in range(9)])
    settings = {"val_path": "set/val", "height": 32, "width": 48}
    with pytest.warns(UserWarning, match="1 file.* are not trained on"):
        assert {
            clip[0] for batch in VideoDataModule("set", **settings).train_dataloader() for clip in marks(batch)
        } == {(1, 0)}
    data = VideoDataModule("gone", **settings)
    data.setup("test")
    assert marks(next(iter(data.test_dataloader())))[0][0] == (5, 0)


def test_a_lerobot_sets_damaged_videos_are_all_listed_or_skipped():
    root = lerobot("set")
    for path in sorted(Path(root).glob("videos/*/*/*.mp4"))[:2]:
        path.write_text("damaged")
    with pytest.raises(UserError, match="2 files are unreadable"):
        VideoDataModule(root, val_fraction=0).setup()
    with pytest.warns(UserWarning, match="Going on without 2"):
        VideoDataModule(root, val_fraction=0, skip_unreadable=True).setup()


def test_predict_goes_on_past_a_file_that_fails(vae, capsys):
    Path("set").mkdir()
    for name in "abc":
        Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)).save(
            f"set/{name}.jpg"
        )
    Path("set/b.jpg").write_bytes(Path("set/b.jpg").read_bytes()[:1500])
    assert litloom("predict", "--ckpt_path", vae, "--data.path", "set", "--trainer.default_root_dir", "out") == 0
    assert "b.jpg" in capsys.readouterr().err
    assert sorted(path.name for path in Path("out/predictions").iterdir()) == ["000000_a.png", "000002_c.png"]


def test_unreadable_files_are_all_listed_before_training(refused, capsys):
    fit = "fit", "--config", "video_vae/tiny", "--data.path", mixed_set(), "--trainer.max_steps", 1
    Path("set/v1.mp4").write_text("not a video")
    Path("set/i3.png").write_bytes(b"")
    Path("set/i4.png").unlink()
    message = refused(*fit)
    assert all(name in message for name in ("3 files", "v1.mp4", "i3.png", "i4.png", "skip_unreadable"))
    assert litloom(*fit, "--data.skip_unreadable", True) == 0
    assert "Going on without 3 file(s)" in capsys.readouterr().err


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_fails_later_is_named_once_and_too_many_stop_the_run(monkeypatch, workers):
    monkeypatch.setattr(video, "MEMORY_BYTES", 0)
    settings = {"height": 32, "width": 48, "val_fraction": 0, "iters_per_epoch": 6, "max_bad_files": 1}
    data = VideoDataModule(mixed_set(images=0), num_workers=workers, **settings)
    data.setup()
    Path("set/v1.mp4").write_text("overwritten")
    with pytest.warns(UserWarning, match=r"v1\.mp4 .* 1 bad file\(s\) of 1") as caught:
        clips = [clip for batch in data.train_dataloader() for clip in marks(batch)]
    assert (len(clips), {clip[0][0] for clip in clips}, len(caught)) == (24, {0, 2}, 1)
    Path("set/v2.mp4").unlink()
    with pytest.raises(UserError, match=r"(?s)2 file\(s\) have failed.*v1\.mp4.*v2\.mp4"):
        list(data.train_dataloader())


@pytest.mark.parametrize("ranks", [1, 2])
def test_predict_writes_every_frame_of_every_file(vae, ranks):
    path = mixed_set(videos=2, images=1, frames=40)
    encode_video("set/v1.mp4", [marked_frame(1, t) for t in range(3)], fps=60)
    command = "predict", "--ckpt_path", vae, "--data.path", path, "--data.height", 32, "--data.width", 48
    command += "--trainer.default_root_dir", "out"
    assert in_processes(ranks, *command, *("--config", "fsdp", "--trainer.devices", 2) * (ranks - 1)) == [0] * ranks
    written = sorted(Path("out/predictions").iterdir())
    assert [path.name for path in written] == ["000000_i0.png", "000000_v0.mp4", "000001_v1.mp4"]
    assert [(index_video(path).frames, index_video(path).fps) for path in written[1:]] == [(40, 30), (3, 60)]
    source = torch.from_numpy(decode_video("set/v0.mp4")).permute(3, 0, 1, 2)[None] / 127.5 - 1
    expected = to_uint8(VideoVAE.from_pretrained(vae)(source)[0].transpose(0, 1))
    luma = np.array([0.299, 0.587, 0.114])
    assert np.abs((decode_video(written[1]) - expected.astype(int)) @ luma).mean(axis=(1, 2)).max() < 3
