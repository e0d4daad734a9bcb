"""What `test` says of its scores, and how sure it is."""

import json
from pathlib import Path

import numpy as np
import pytest

from litloom.datamodules.sources import open_source
from litloom.lit_models import Simulator
from litloom.lit_models.world.evaluation.verdict import verdict
from litloom.lit_models.world.inference.pictures import preprocess_frames, to_uint8
from support.data import CAMERA
from support.hand import hand_actions, hand_robot
from support.running import litloom


@pytest.mark.parametrize(
    ("psnr", "repeated", "wrong", "vae", "outcome", "advice"),
    [
        (27.0, 38.8, 26.9, 27.3, "loses to repeating", "No model could win, since the VAE alone scores only 27.3 dB"),
        (38.9, 38.8, 38.0, 45.0, "ties with repeating", "Almost nothing moves"),
        (26.0, 18.0, 18.0, 28.0, "beats repeating", "The VAE bounds it"),
        (20.0, 18.0, 19.9, 40.0, "ties with its own rollout under wrong controls", "does not follow its controls"),
        (23.0, 18.0, 18.0, 40.0, "and its own rollout under wrong controls", "The world model bounds it, not the VAE"),
        (19.0, 18.0, None, 40.0, "beats repeating the first frame (18.0 dB).", "record actions too"),
    ],
)
def test_the_verdict_names_the_cause(psnr, repeated, wrong, vae, outcome, advice):
    scores = {"psnr": psnr, "psnr_repeat_first_frame": repeated, "psnr_vae": vae}
    text = verdict(scores | ({"psnr_wrong_controls": wrong} if wrong else {}), 2)
    assert text.startswith(f"Over 2 s the model scores {psnr} dB.")
    assert outcome in text
    assert advice in text


def test_the_scores_and_their_intervals_are_those_of_stepping_each_episode(robot_demo):
    root = hand_robot(Path("set"), lengths=(25,) * 8)  # Two more episodes than the model has seen.
    vae = robot_demo / "vae/checkpoints/last.ckpt"
    size = Simulator.from_pretrained(robot_demo / "model").size
    latents = "--what", "latents", "--dataset-root", root, "--vae", vae, "--height", size[0], "--width", size[1]
    assert litloom("cache", *latents, "--out", "cache") == 0
    flags = "--data.path", "cache", "--data.test_fraction", 0.4
    flags += "--data.horizon_seconds", 0.4, "--data.from_episode_start", True
    flags += "--trainer.default_root_dir", "out", "--model.perceptual", "none", "--data.batch_size", 2
    assert litloom("test", "--ckpt_path", robot_demo / "world/checkpoints/best.ckpt", *flags) == 0
    scores = json.loads(Path("out/test_metrics.json").read_text())

    source, sim = open_source(root), Simulator.from_pretrained(robot_demo / "model")
    frames = [np.stack(list(source.frames(episode, CAMERA, 0, 25)))[::4] for episode in range(8)]
    truth = [to_uint8(preprocess_frames([each], sim.model.origin.cameras, sim.size)) / 255 for each in frames]
    mean, each = (
        np.mean([truth[episode] for episode in sim.model.origin.trained_on], axis=(0, 1)),
        {"psnr": [], "psnr_repeat_first_frame": [], "psnr_mean_picture": []},
    )
    for episode in (5, 6, 7):
        sim.reset(frames[episode][0])
        generated = sim.imagine(hand_actions(episode, 12).reshape(1, 3, 4, 3))[0] / 255
        for values, video in zip(each.values(), (generated, truth[episode][0], mean), strict=True):
            values.append(-10 * np.log10(np.square(video - truth[episode][1:4]).mean()))
    assert [scores[f"test/{key}"] for key in ("horizon_seconds", "episodes", "clips")] == pytest.approx([0.4, 3, 3])
    for key, values in each.items():
        found = [scores[f"test/{key}{end}"] for end in ("_low", "", "_high")]
        assert found == pytest.approx([min(values), np.mean(values), max(values)], abs=0.02)
