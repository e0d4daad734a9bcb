"""What the data tells a model: whole task texts, its only task, and which pixels are the cameras'."""

from pathlib import Path

import numpy as np
import torch

from litloom.datamodules import LatentDataModule, VideoDataModule
from litloom.lit_models import Simulator, TextEncoder
from litloom.lit_models.encoding import compose
from litloom.lit_models.encoding.codec import PoolingCodec
from support.data import lerobot, write_lines
from support.running import litloom
from support.wan import save_text_encoder

LONG = "pick the cube " * 30


def cached(name, tasks, *text_flags):
    lerobot(name, lengths=(9,) * 4)
    write_lines(Path(name, "meta/tasks.jsonl"), [{"task_index": n, "task": task} for n, task in enumerate(tasks)])
    where = "--dataset-root", name, "--out", f"{name}-cache"
    assert litloom("cache", "--what", "latents", *where, "--vae", "pooling", "--height", 16, "--width", 16) == 0
    text = "cache", "--what", "text", *where, "--text-encoder", "t5", "--batch", 2
    assert litloom(*text, *text_flags) == 0
    return text


def test_no_task_is_cut_by_default_and_a_cache_that_was_cut_is_embedded_again(capsys):
    save_text_encoder("t5")
    tasks = ["valid", LONG + "pick", LONG + "place"]
    text = cached("long", tasks, "--max-text-tokens", 64)
    for encoded in (3, 0):
        assert litloom(*text) == 0
        assert f"Encoded {encoded} task(s)" in capsys.readouterr().out.splitlines()[-1]
    stored = np.load("long-cache/text_cache.npz")
    assert stored["mask"].sum(axis=1).tolist() == [2, 92, 92]
    np.testing.assert_allclose(stored["tokens"], TextEncoder("t5")(tasks).tokens, rtol=1e-3, atol=1e-3)

    text = cached("short", ["pick the cube"] * 3, "--max-text-tokens", 64)
    assert litloom(*text) == 0
    assert "Encoded 0 task(s)" in capsys.readouterr().out.splitlines()[-1]
    batch = next(iter(LatentDataModule(["long-cache", "short-cache"], batch_size=4).train_dataloader()))
    assert batch["text"].shape[:2] == (4, 93)

    fit = "fit", "--config", "world/tiny", "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0
    assert litloom(*fit, "--data.path", "short-cache", "--trainer.default_root_dir", "run") == 0
    sim = Simulator.from_pretrained("run/checkpoints/last.ckpt")
    assert sim.model.embed([LONG])["text_mask"].sum() == 91
    sim.reset(np.zeros((16, 16, 3), np.uint8))
    assert torch.equal(sim._world.text["text"], sim.model.embed(["pick the cube"])["text"])


def test_the_vaes_batches_and_the_caches_score_count_only_the_cameras(capsys):
    stripes = np.zeros((16, 16, 3), np.uint8)
    stripes[::4] = stripes[1::4] = 255
    lerobot("set", lengths=(9, 9), cameras=("left", "right"), codec="png", picture=lambda *_: stripes)
    data = VideoDataModule("set", clip_frames=1, height=16, as_cached=True, views="left,right")
    assert next(iter(data.train_dataloader()))["views"] == 2

    flags = "--views", "left,right", "--height", 16, "--width", 16, "--out", "cache"
    assert litloom("cache", "--what", "latents", "--dataset-root", "set", "--vae", "pooling", *flags) == 0
    truth = compose([torch.tensor(stripes).permute(2, 0, 1)[None]] * 2)
    decoded = PoolingCodec().decode_piece(PoolingCodec().encode_frames(truth)[:, :, None], {})[:, :, 0]
    error = ((decoded - truth) / 2)[..., :8].square().mean()
    assert f"at {-10 * error.log10():.1f} dB" in capsys.readouterr().out
