"""`Simulator.observe` on a demo's export, and the reference frames that the export holds for it."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

from litloom.commands.export import references
from litloom.lit_models import Simulator, UserError
from litloom.lit_models.core.errors import LitloomWarning
from litloom.lit_models.world.weights.bundle import REFERENCES_FILE, read_references
from support.cards import card_of
from support.data import CAMERA, decode_video, encode_video
from support.hand import hand_frame
from support.running import litloom

STRIDE = 4


def steps_of(start):
    return start.actions[: 3 * STRIDE].reshape(3, STRIDE, -1)


def which_frames(frames, candidates):
    """Return the key of the candidate that each reference frame shows."""
    found = []
    for index in range(len(frames)):
        errors = {key: np.abs(frames.pixels(index).astype(int) - pixels).mean() for key, pixels in candidates.items()}
        found.append(min(errors, key=errors.get))
    return found


def test_it_gives_the_cameras_own_picture_and_looking_changes_nothing(robot_demo):
    sim = Simulator.from_pretrained(robot_demo / "model")
    with pytest.raises(UserError, match="Call reset first"):
        sim.observe()
    start = sim.starts[0]
    given = start.cameras[CAMERA].copy()
    sim.reset({CAMERA: given})
    given[:] = 0
    unobserved = sim.fork()
    assert list(sim.observe()) == [CAMERA]
    assert np.array_equal(sim.observe()[CAMERA], start.cameras[CAMERA])
    for rows in steps_of(start):
        sim.observe(size=(20, 30))[CAMERA][:] = 0
        frames = sim.step(rows)
        assert np.array_equal(frames, unobserved.step(rows))
        frames[:] = 0
    assert sim.observe()[CAMERA].shape == (48, 64, 3)
    assert np.array_equal(sim.observe()[CAMERA], unobserved.observe()[CAMERA])
    assert sim.reset(sim.observe()).shape == (24, 32, 3)


def test_a_start_with_other_actions_keeps_its_full_size_pictures(robot_demo):
    sim = Simulator.from_pretrained(robot_demo / "model")
    start = sim.starts[0]
    sim.reset(start._replace(actions=start.actions[::-1]))
    assert np.array_equal(sim.observe()[CAMERA], start.cameras[CAMERA])


def test_a_start_is_four_values_and_an_edited_one_shows_the_edit(robot_demo):
    sim = Simulator.from_pretrained(robot_demo / "model")
    picture, _, _, episode = sim.starts[0]
    assert episode == 5
    sim.reset(sim.starts[0]._replace(picture=255 - picture))
    assert np.abs(sim.observe()[CAMERA].astype(int) - hand_frame(5, 0)).mean() > 50


def test_rollout_draws_what_observe_does(robot_demo, monkeypatch, capsys):
    written = []
    monkeypatch.setattr("litloom.commands.rollout.command.write_video", lambda _, frames, __: written.extend(frames))
    assert litloom("rollout", "--ckpt", robot_demo / "model", "--frames", 4, "--out", "a.mp4") == 0
    assert "where no real picture fitted" in capsys.readouterr().out
    sim = Simulator.from_pretrained(robot_demo / "model")
    sim.reset(sim.starts[0])
    for rows, expected in zip(steps_of(sim.starts[0]), written[1:], strict=True):
        sim.step(rows)
        assert np.abs(sim.observe()[CAMERA].astype(int) - expected).mean() < 0.5


def test_the_references_are_the_training_episodes_at_the_models_rate(robot_demo):
    frames = read_references(robot_demo / "model")[CAMERA]
    places = [(episode, frame) for episode in (0, 1, 3, 4) for frame in range(0, 25, STRIDE)]
    assert len(frames) == len(places)
    for index, place in enumerate(places):
        assert np.abs(frames.pixels(index).astype(int) - hand_frame(*place)).mean() < 5
    assert f"28 pictures of training episodes, in `{REFERENCES_FILE}`" in card_of(robot_demo / "model")


@pytest.mark.parametrize(("limit", "value"), [("MOST_FRAMES", 10), ("MOST_BYTES", 12_000)])
def test_the_references_keep_to_their_limits(robot_demo, monkeypatch, limit, value):
    monkeypatch.setattr(references, limit, value)
    assert litloom("export", "--ckpt", robot_demo / "world/checkpoints/best.ckpt", "--out", "model", "--footage") == 0
    frames = read_references(Path("model"))[CAMERA]
    used = len(frames) if limit == "MOST_FRAMES" else len(frames.jpegs)
    assert value / 2 < used <= value


def test_a_single_videos_held_out_end_is_no_reference():
    pictures = [hand_frame(0, frame) for frame in range(60)]
    for frame, pixels in enumerate(pictures):
        pixels[:16] = 4 * frame
    encode_video("clip.mp4", pictures)
    assert litloom("demo", "--preset", "tiny", "--dataset-root", "clip.mp4", "--out", "out") == 0
    (frames,) = read_references(Path("out/model")).values()
    shown = which_frames(frames, dict(enumerate(pictures)))
    (cut,) = set(map(tuple, Simulator.from_pretrained("out/model").model.episode_history.own["cuts"].values()))
    assert shown == list(range(0, cut[0], STRIDE))
    assert cut[0] < 55


def test_an_export_without_footage_still_draws_and_says_once_what_it_lacks(robot_demo):
    assert litloom("export", "--ckpt", robot_demo / "model", "--out", "shared") == 0
    assert not list(Path("shared").glob("*reference*"))
    assert "holds no reference frames" in card_of("shared")
    sim = Simulator.from_pretrained("shared")
    sim.reset(hand_frame(5, 0))
    with pytest.warns(LitloomWarning, match="no reference frames.*--footage"):
        assert np.array_equal(sim.observe()[CAMERA], hand_frame(5, 0))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sim.observe()


def test_an_export_of_an_export_keeps_the_references_and_works_anywhere(robot_demo):
    shutil.copytree(robot_demo / "model", "moved")
    assert litloom("export", "--ckpt", "moved", "--out", "again", "--footage") == 0
    assert Path("again", REFERENCES_FILE).read_bytes() == Path("moved", REFERENCES_FILE).read_bytes()
    assert litloom("rollout", "--ckpt", "again", "--compare", "--frames", 2, "--out", "a.mp4") == 0
    truth = decode_video("a.mp4")[1, 24::3, 192::3]
    assert np.abs(truth.astype(int) - hand_frame(5, STRIDE)).mean() < 8


def test_a_model_of_built_in_data_observes_its_own_frames(demo):
    sim = Simulator.from_pretrained(demo / "model")
    sim.reset(sim.starts[0])
    frame = sim.step("w")[-1]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (pixels,) = sim.observe().values()
    assert np.array_equal(pixels, frame)
