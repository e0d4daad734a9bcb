import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms.v2.functional import resize

from litloom.lit_models import VideoVAE
from support.data import CAMERA, actions, decode_video, lerobot
from support.running import litloom


@pytest.fixture
def cache(vae):
    return (
        "cache",
        "--what",
        "latents",
        "--dataset-root",
        "set",
        "--out",
        "cache",
        "--vae",
        vae,
        "--height",
        16,
        "--width",
        24,
    )


def plain_pixels(episode, camera=CAMERA):
    (path,) = Path("set").glob(f"videos/*/{camera}/episode_{episode:06d}.mp4")
    return resize(torch.from_numpy(decode_video(path)).permute(0, 3, 1, 2), [16, 24], antialias=True)


def stored(episode):
    latents = np.load(f"cache/latents/episode_{episode:06d}.npy")
    assert latents.dtype == np.float16
    return torch.from_numpy(latents).float()


@pytest.mark.parametrize("batch", [1, 7, 64])
@pytest.mark.parametrize("mode", ["frames", "clip"])
def test_latents_equal_a_plain_encode_of_the_whole_episode(cache, vae, mode, batch, capsys):
    lerobot("set")
    assert litloom(*cache, "--mode", mode, "--batch", batch) == 0
    assert ("Left out 1 frame(s)" in capsys.readouterr().err) == (mode == "clip")
    model = VideoVAE.from_pretrained(vae).requires_grad_(False)
    for episode, length in enumerate((13, 17, 10)):
        frames = plain_pixels(episode) / 127.5 - 1
        if mode == "frames":
            expected = model.encode(frames[:, :, None])[:, :, 0]
        else:
            expected = model.encode(frames[: length - (length - 1) % 4].transpose(0, 1)[None])[0].transpose(0, 1)
        torch.testing.assert_close(stored(episode), expected, rtol=1e-3, atol=1e-4)
        assert np.array_equal(np.load(f"cache/controls/episode_{episode:06d}.npz")["action"], actions(episode, length))
    header = json.loads(Path("cache/cache.json").read_text())
    assert (header["format_version"], header["latents"]["vae"]["fingerprint"]) == (1, model.fingerprint())


def test_three_cameras_make_the_composite(cache, vae):
    views = [f"observation.images.{name}" for name in ("head_left", "left_wrist", "right_wrist")]
    lerobot("set", lengths=(5,), cameras=["other", *reversed(views)])
    assert litloom(*cache) == 0
    head, left, right = (plain_pixels(0, view) for view in views)
    canvas = torch.cat([torch.cat([head, right], 3), torch.cat([left, torch.zeros_like(left)], 3)], 2)
    frames = F.interpolate(canvas / 127.5 - 1, (16, 24), mode="bilinear")
    expected = VideoVAE.from_pretrained(vae).encode(frames[:, :, None])[:, :, 0]
    torch.testing.assert_close(stored(0), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "several cameras. Choose one to four with --views: a, b"),
        (("--views", "c"), "c is not a camera"),
        (("--views", "a", "--episodes", "0,7"), "has no episode 7"),
        (("--views", "a", "--episodes", "0;1"), "--episodes"),
        (("--views", "a", "--height", 18), "multiples of 4"),
        (("--views", "a", "--vae", "gone.ckpt"), "gone.ckpt does not exist"),
        (("--dataset-root", "gone"), "gone does not exist"),
    ],
)
def test_a_mistake_writes_nothing(cache, refused, flags, message):
    lerobot("set", lengths=(3,), cameras=("a", "b"))
    assert message in refused(*cache, *flags)
    assert not Path("cache").exists()
