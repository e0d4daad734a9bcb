import ctypes
import platform
from pathlib import Path

import av
import numpy as np
import pytest
import torch

from litloom.datamodules import VideoDataModule
from litloom.datamodules.formats.video_files import index_video, write_video
from litloom.datamodules.objects.table import table_episode
from litloom.datamodules.sources.files import files_in
from litloom.datamodules.video_vae import module as video
from litloom.datamodules.video_vae.clips import resize_to_cover
from litloom.lit_models import UserError
from litloom.lit_models.world.inference.pictures import to_uint8
from support.data import CAMERA, decode_video, encode_video, lerobot, marked_frame, read_mark


def marks(loader):
    clips = [clip for batch in loader for clip in batch["video"]]
    return [[read_mark(frame) for frame in to_uint8(clip.transpose(0, 1))] for clip in clips]


@pytest.mark.parametrize("size", [(32, 48), (31, 33)])
def test_the_written_video_is_what_browsers_play(tmp_path, size):
    frames = [np.full((*size, 3), (200, 10 * n, 30), np.uint8) for n in range(7)]
    assert write_video(tmp_path / "out.mp4", iter(frames), 30000 / 1001) == 7
    with av.open(str(tmp_path / "out.mp4")) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.format.name, float(stream.average_rate)) == (
            "h264",
            "yuv420p",
            30000 / 1001,
        )
    data = (tmp_path / "out.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    assert np.abs(decode_video(tmp_path / "out.mp4")[:, : size[0], : size[1]] - np.stack(frames).astype(int)).max() <= 4


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's mallopt")
def test_the_same_frames_give_the_same_file_whatever_was_in_memory():
    """M_PERTURB makes malloc fill each new block with a chosen byte."""
    libc = ctypes.CDLL(None)
    m_perturb = -6
    frames = np.tile(table_episode(2)["video"], (1, 3, 3, 1))[:, :96, :96]
    files = set()
    try:
        for byte in (1, 128, 200, 255):
            libc.mallopt(m_perturb, byte)
            write_video(Path("out.mp4"), frames, 10)
            files.add(Path("out.mp4").read_bytes())
    finally:
        libc.mallopt(m_perturb, 0)
    assert len(files) == 1


def test_clips_are_consecutive_frames_and_held_out_files_stay_out(tmp_path):
    for episode, name in enumerate(["a.mp4", "b.MP4", "more/c.mkv"]):
        encode_video(tmp_path / "set" / name, [marked_frame(episode, n) for n in range(20)])
    for clutter in ("._a.mp4", "notes.txt"):
        (tmp_path / "set" / clutter).write_text("not a video")
    data = VideoDataModule(tmp_path / "set", clip_frames=5, height=32, width=48)
    train = marks(data.train_dataloader())
    assert all(clip == [(clip[0][0], clip[0][1] + n, 0) for n in range(5)] for clip in train)
    assert {clip[0][0] for clip in train} == {0}
    for episode, loader in ((1, data.val_dataloader()), (2, data.test_dataloader())):
        assert [clip[0] for clip in marks(loader)] == [(episode, start, 0) for start in (0, 5, 10, 15)]


def test_decoding_on_demand_in_workers_gives_the_kept_pixels(tmp_path, monkeypatch):
    root = lerobot(tmp_path / "set", "v3.0", cameras=(CAMERA, "wrist"))
    kept = list(VideoDataModule(root, height=24, crop_size=16).train_dataloader())
    monkeypatch.setattr(video, "MEMORY_BYTES", 0)
    data = VideoDataModule(root, height=24, crop_size=16, num_workers=1)
    decoded = list(data.train_dataloader())
    data.teardown("fit")
    assert kept[0]["video"].shape == (4, 3, 9, 16, 16)
    assert all(torch.equal(a["video"], b["video"]) for a, b in zip(decoded, kept, strict=True))


def test_frames_are_scaled_and_cut_to_the_centre_not_squashed():
    frame = np.zeros((20, 60, 3), np.uint8)
    frame[:, 16:44] = 255
    assert resize_to_cover(frame, 10, 10).min() == 255


def test_short_and_missing_videos_are_counted_and_never_looped(tmp_path):
    root = lerobot(tmp_path / "set", lengths=(13, 4, 10, 12))
    next(root.glob("videos/*/*/episode_000003.mp4")).unlink()
    with pytest.warns(UserWarning, match="lacks 1 of the 4|Left out 1 video") as caught:
        VideoDataModule(root).setup()
    assert len(caught) == 2
    with pytest.raises(UserError, match="13 frames, and a clip needs 17"), pytest.warns(UserWarning, match="lacks"):
        VideoDataModule(root, clip_frames=17).setup()


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mkv", "libx264", {}),
        ("a.webm", "libvpx", {}),
        ("a.avi", "mpeg4", {}),
        ("a.mp4", "libx264", {"movflags": "faststart"}),
    ],
)
def test_a_file_that_is_cut_short_is_refused_with_its_counts(name, codec, options):
    whole = noise_video(name, codec, options)
    assert index_video(whole).frames == 30
    whole.write_bytes(whole.read_bytes()[: whole.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match=rf"{name} is cut short: .* bytes, and \d+ of about 30 frames"):
        index_video(whole)


def test_a_live_recording_states_no_size_and_is_read():
    assert index_video(noise_video("a.webm", "libvpx", {"live": "1"})).frames == 30


def noise_video(name, codec, options):
    with av.open(name, "w", options=options) as container:
        stream = container.add_stream(codec, 30, width=48, height=32)
        for pixels in np.random.default_rng(0).integers(256, size=(30, 32, 48, 3), dtype=np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return Path(name).absolute()


def test_linked_folders_are_read_once_and_loops_end():
    for name in ("set/z/a", "set/.git/b", "other/c"):
        Path(name).parent.mkdir(parents=True)
        Path(name).touch()
    for link, target in {"set/latest": "z", "set/more": "../other", "set/up": "..", "other/back": "../set"}.items():
        Path(link).symlink_to(target)
    assert files_in(Path("set")) == [Path("set/more/c"), Path("set/z/a")]
