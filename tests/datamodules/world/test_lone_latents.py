"""In `clip` mode a clip begins with the latent of one picture, as a rollout does."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from litloom.datamodules import LatentDataModule
from litloom.datamodules.encoding.source_video import SourceVideo
from litloom.lit_models import UserError
from litloom.lit_models.encoding.loading import load_codec
from support.running import litloom


def test_the_given_frame_is_its_picture_encoded_alone(narrow_wan):
    data, codec = (
        LatentDataModule(narrow_wan / "vectors", clip_frames=3, batch_size=8),
        load_codec(narrow_wan / "original"),
    )
    batch, starts = next(iter(data.train_dataloader())), set()
    for video, action in zip(batch["video"], batch["action"], strict=True):
        episode, start = int(action[1, 0]), int(action[1, 1]) // 4
        picture = next(SourceVideo(data.summary.origin, {episode: start + 1}).frames(episode, start, start + 1))
        causal = torch.tensor(np.load(narrow_wan / f"vectors/latents/episode_{episode:06d}.npy")).float()
        torch.testing.assert_close(video[0], codec.encode_frames(picture)[0], rtol=2e-3, atol=2e-3)
        assert torch.equal(video[1:], causal[start + 1 : start + 3])
        assert torch.allclose(video[0], causal[start], atol=1e-2) == (start == 0)
        starts.add(start)
    assert len(starts) > 2
    assert batch["action_mask"].tolist() == [[False, True, True]] * 8


def test_a_cache_without_them_is_refused_and_gains_them_without_losing_its_latents(narrow_wan, refused):
    shutil.copytree(narrow_wan / "vectors", "cache", ignore=shutil.ignore_patterns("lone_latents"))
    with pytest.raises(UserError, match=r"4 episode\(s\) have no single-frame latents"):
        LatentDataModule("cache").setup()
    assert "no single-frame latents" in refused("verify", "cache")
    before = {path: path.stat().st_ino for path in Path("cache/latents").iterdir()}
    command = "cache", "--what", "latents", "--dataset-root", narrow_wan / "robot", "--out", "cache", "--batch", 5
    assert litloom(*command, "--mode", "clip", "--height", 32, "--width", 32) == litloom("verify", "cache") == 0
    assert before == {path: path.stat().st_ino for path in before}
    name = "lone_latents/episode_000001.npy"
    np.testing.assert_allclose(lone := np.load(f"cache/{name}"), np.load(narrow_wan / "vectors" / name), atol=1e-2)
    np.save(f"cache/{name}", lone[::-1])
    assert f"{name} fails its checksum" in refused("verify", "cache")


def test_each_file_is_opened_once(narrow_wan, monkeypatch):
    opened, load = [], np.load
    monkeypatch.setattr(np, "load", lambda path, **options: opened.append(Path(path)) or load(path, **options))
    data = LatentDataModule(narrow_wan / "vectors", clip_frames=3, batch_size=32)
    next(iter(data.train_dataloader()))
    lone = [path for path in opened if path.parent.name == "lone_latents"]
    assert 0 < len(lone) == len(set(lone))
