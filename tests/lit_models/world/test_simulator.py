"""Stepping a world model: `Simulator` against `litloom rollout`, and `WorldEnv`."""

import shutil
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from PIL import Image

from litloom.commands.rollout import command as rollout_command
from litloom.datamodules.sources import Room, open_source
from litloom.lit_models import Simulator, UserError, WorldEnv, WorldModel, WorldTransformer
from litloom.lit_models.world.batch import InputSpec
from litloom.lit_models.world.data.normalizer import Normalizer
from litloom.lit_models.world.data.origin import DataMetadata
from litloom.lit_models.world.inference import sampling
from litloom.lit_models.world.inference import simulator as simulator_module
from litloom.lit_models.world.inference.actions import ActionReader
from litloom.lit_models.world.inference.batch_size import default_batch_size
from litloom.lit_models.world.networks.state import activations
from litloom.lit_models.world.rendering.renderer import Renderer
from support.data import CAMERA
from support.hand import hand_actions, hand_frame, hand_robot
from support.pretend import DEVICE, pretending
from support.running import litloom
from support.wan import save_text_encoder, wan_vae

RELEASED = Path(__file__).parents[2] / "released/v1"


@pytest.fixture
def rolled_out(monkeypatch):
    """Run `litloom rollout`, and return its frames before the renderer and the video codec touch them."""
    monkeypatch.setattr(Renderer, "video_frame", lambda _, frame, area: (frame, 1.0))

    def run(*flags):
        frames = []
        monkeypatch.setattr(rollout_command, "write_video", lambda _, pictures, fps: frames.extend(pictures))
        assert litloom("rollout", "--out", "out.mp4", *flags) == 0
        return np.stack(frames)

    return run


@pytest.fixture
def sim(robot_demo):
    simulator = Simulator.from_pretrained(robot_demo / "model", device="cpu")
    simulator.reset(hand_frame(5, 0))
    return simulator


def recorded(root, episode, view=CAMERA):
    source = open_source(root)
    return np.stack(list(source.frames(episode, view, 0, source.lengths[episode])))


def stepped(sim, rows, pictures):
    """Step through as many of the rows as fill whole steps."""
    pictures = [pictures]
    while len(rows) >= (count := sim.rows_per_step):
        pictures.append(sim.step(rows[:count]))
        rows = rows[count:]
    return np.concatenate(pictures)


def assert_same_pictures(ours, theirs):
    """A sum in another order may round a pixel the other way."""
    assert (ours.shape, ours.dtype) == (theirs.shape, np.uint8)
    assert np.abs(ours.astype(int) - theirs).max() <= 1
    assert (ours != theirs).mean() < 0.01


def fit_world(*flags):
    short = "--trainer.max_steps", 12, "--trainer.limit_val_batches", 0, "--trainer.default_root_dir", "run"
    assert litloom("fit", "--config", "world/tiny", "--model.warmup_steps", 1, *short, *flags) == 0
    return "run/checkpoints/last.ckpt"


@pytest.mark.parametrize(("start", "given"), [(0, 1), (3, 1), (2, 3)])
def test_a_robot_steps_to_the_frames_of_rollout(robot_demo, sim, rolled_out, start, given):
    expected = rolled_out("--ckpt", robot_demo / "model", "--episode", 5, "--start", start, "--given", given)
    frames, rows, known = recorded(robot_demo.parent / "set", 5)[start:], hand_actions(5, 24)[start:], 4 * (given - 1)
    first = sim.reset(frames[: known + 1], rows[:known])
    assert (sim.rows_per_step, sim.fps, sim.size, first.shape) == (4, 7.5, (24, 32), (24, 32, 3))
    assert_same_pictures(stepped(sim, rows[known:], first[None]), expected[given - 1 :])


@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--model.memory_window_size", 1, "--model.memory_noise", [0.1, 0.5], "--model.ema_decay", 0.5),
        ("--model.memory_selection", "overlap", "--model.recent_chunks", 1, "--model.lone_first_frame", True),
        ("--model.action_dropout", 0.2, "--model.guidance", 2),
    ],
    ids=["first chunk holds the given frame", "window", "overlap", "guidance"],
)
def test_a_camera_steps_and_imagines_the_frames_of_rollout(demo, rolled_out, flags):
    path, picture = fit_world("--data.path", demo / "cache", *flags), next(Room(1, 50, 70).frames(0, "camera", 0, 1))
    Image.fromarray(picture).save("first.png")
    sim = Simulator.from_pretrained(path)
    pictures, steps = [sim.reset(picture, seed=3)[None]], []
    imagined = sim.imagine([[["w+left"], ["right"], [9], ["d"], ["left"]], [["s"]] * 5])
    at_the_datas_rate = sim.imagine(rows=[["w"] * 20 + ["left"] * 4])
    for word in ("w+left", "right", "w", "d", "left"):
        steps.append(f"{word}-{sim.rows_per_step // 4}")
        pictures.append(sim.step(word))
    expected = rolled_out("--ckpt", path, "--image", "first.png", "--pose", ",".join(steps), "--seed", 3)
    assert_same_pictures(np.concatenate(pictures), expected)
    assert_same_pictures(imagined[0], expected[1:])
    assert not np.array_equal(*imagined)
    if not flags:  # These rows end inside a chunk.
        expected = rolled_out("--ckpt", path, "--image", "first.png", "--pose", "w-5,left-1", "--seed", 3)
        assert_same_pictures(at_the_datas_rate[0], expected[1:])


@pytest.mark.slow
def test_text_several_cameras_and_wans_vae_work_from_an_export_alone(rolled_out, capsys, refused):
    hand_robot("set", (29, 29, 29), ("left", "right"))
    wan_vae().save_pretrained("wan")
    save_text_encoder("t5")
    where, latents = ("--dataset-root", "set", "--out", "cache"), ("--vae", "wan", "--mode", "clip", "--height", 32)
    assert litloom("cache", "--what", "latents", *where, *latents, "--width", 32, "--views", "left,right") == 0
    assert litloom("cache", "--what", "text", *where, "--text-encoder", "t5") == 0
    path = fit_world(
        "--data.path", "cache", "--model.caption_dropout", 0.2, "--model.guidance", 2, "--data.test_fraction", 0
    )
    expected = rolled_out("--ckpt", path, "--episode", 1)
    frames = {view: recorded(Path("set"), 1, view)[0] for view in ("right", "left")}
    assert litloom("export", "--ckpt", path, "--out", "model", "--footage") == 0
    assert "The text encoder is not copied" in capsys.readouterr().err
    for folder in ("set", "cache", "wan", "t5", "run"):
        shutil.rmtree(folder)
    shutil.move("model", "moved")

    sim = Simulator.from_pretrained("moved")
    pictures = stepped(sim, hand_actions(1, 28), sim.reset(frames, prompt=" place the  cube")[None])
    assert_same_pictures(pictures, expected)
    assert not np.array_equal(
        stepped(sim, hand_actions(1, 28), sim.reset(frames, prompt="pick the cube")[None]), pictures
    )
    assert_same_pictures(rolled_out("--ckpt", "moved", "--episode", 1)[:1], sim.reset(sim.starts[2].picture)[None])
    with pytest.raises(UserError, match=r"These prompts need no encoder: .*'pick the cube'"):
        sim.reset(frames, prompt="juggle")
    with pytest.raises(UserError, match="has 'lfet', which is no camera of the model and lacks 'left'"):
        sim.reset({"lfet": frames["left"], "right": frames["right"]})
    with pytest.raises(UserError, match="sees the cameras left, right in one picture"):
        sim.reset(frames["left"])
    Image.fromarray(frames["left"]).save("left.png")
    assert "cameras left, right in one" in refused(
        "rollout", "--ckpt", "moved", "--image", "left.png", "--out", "a.mp4"
    )
    sim.model.hparams["caption_dropout"] = 0
    with pytest.raises(UserError, match="never with the empty prompt"):
        Simulator(sim.model, guidance=1).reset(frames)
    assert np.array_equal(
        sim.reset(start := sim.starts[0]), (twin := sim.fork()).reset(start.picture, prompt=start.prompt)
    )
    assert np.array_equal(sim.step([0, 0, 1]), twin.step([0, 0, 1]))


def test_a_released_checkpoint_steps(rolled_out):
    expected = rolled_out("--ckpt", RELEASED / "world.ckpt", "--episode", 0, "--pose", "w-3")
    sim = Simulator.from_pretrained(RELEASED / "world.ckpt")
    first = sim.reset(next(Room(1).frames(0, "camera", 0, 1)))
    assert_same_pictures(stepped(sim, ["w"] * (len(expected) - 1), first[None]), expected)


def test_imagining_equals_stepping_forks_and_changes_nothing(sim):
    sim.step(hand_actions(5, 4))
    twin, candidates = sim.fork(), np.stack([hand_actions(n, 12).reshape(3, 4, 3) for n in range(3)])
    futures = sim.imagine(torch.tensor(candidates))
    assert futures.shape == (3, 3, 24, 32, 3)
    assert not np.array_equal(futures[0], futures[1])
    for future, steps in zip(futures, candidates, strict=True):
        fork = sim.fork()
        assert_same_pictures(np.concatenate([fork.step(rows) for rows in steps]), future)
    assert np.array_equal(sim.step([0.5, 0, 1]), twin.step(torch.tensor([[0.5, 0, 1]] * 4, requires_grad=True)))


def test_rows_play_at_the_datas_rate_however_the_batch_is_cut(sim):
    rows = np.stack([hand_actions(n, 13) for n in range(3)])
    expected = np.stack([stepped(sim.fork(), own, np.zeros((0, 24, 32, 3), np.uint8)) for own in rows])
    sizes = []
    first_layer = next(layer for layer in sim.model.network.modules() if isinstance(layer, torch.nn.Linear))
    first_layer.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    assert_same_pictures(sim.imagine(rows=rows, batch_size=2), expected)
    assert set(sizes) == {1, 2}
    assert_same_pictures(sim.imagine(rows=rows), expected)
    with pytest.warns(UserWarning, match=r"holds each of these actions for a step of 4 rows.*imagine\(rows="):
        held = sim.imagine(rows[:, :2])
    assert_same_pictures(held, sim.imagine(rows=rows[:, :2].repeat(4, axis=1)))


def test_the_default_batch_of_the_full_model_fits_in_memory():
    with torch.device("meta"):
        model = WorldModel(WorldTransformer(30, 24, 128, 14336))
    model.origin = DataMetadata(mode="clip", vae={"time_stride": 4})
    size = default_batch_size(model, torch.empty(10, 20), 16, 100, 5, torch.bfloat16)
    # With guidance, each candidate has two copies of the keys and values of 36 frames of 50 tokens.
    kv_cache = 2 * (2 * 30 * 36 * 50 * 3072 * 2)
    frames = 16 * 160 * 320 * 1024
    assert size == 2**33 // (kv_cache + frames) == 3
    assert default_batch_size(model, torch.empty(44, 80), 16, 100, 5, None) == 1
    assert default_batch_size(WorldModel(), torch.empty(8, 8), 4, 100, 1, None) == 64


def test_the_noise_comes_from_the_cpus_generator_on_the_default_device(demo, monkeypatch):
    devices = []

    def normal_rows(seeds, size, device):
        devices.append(device.type)
        return torch.zeros(len(seeds), size, device=device)

    monkeypatch.setattr(sampling, "normal_rows", normal_rows)
    monkeypatch.setattr(simulator_module, "default_device", lambda: DEVICE)
    with pretending():
        sim = Simulator.from_pretrained(demo / "model")
        sim.reset(np.zeros((32, 32, 3), np.uint8))
        sim.step("w")
    assert sim.model.device == DEVICE
    assert set(devices) == {"cpu"}


def test_a_bounded_window_keeps_a_bounded_state(sim):
    def held():
        state = sim._world.sampler
        return [tensor.shape for tensor in activations(state.network_state)], state.history.latents.shape

    sim.step([0, 0, 1])
    early = held()
    for _ in range(20):
        sim.step([0, 0, 1])
    assert held() == early


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sim: sim.step([0, 1]), "A row has 3 numbers, not 2"),
        (lambda sim: sim.step(np.zeros((3, 4))), "last two axes are swapped"),
        (lambda sim: sim.step(np.zeros((5, 3))), r"takes \[4, 3\], or \[3\]"),
        (lambda sim: sim.step([0, np.nan, 1]), "not finite"),
        (lambda sim: sim.step("w"), "not camera commands"),
        (lambda sim: sim.step(), "the action is None"),
        (lambda sim: sim.step({"actoin": [0, 0, 1]}), "has the keys .'actoin'"),
        (lambda sim: sim.step([0, 0, 1], prompt="lift"), "trained without text"),
        (lambda sim: sim.imagine(np.zeros((5, 3))), r"takes \[candidates, steps, 4, 3\]"),
        (lambda sim: sim.imagine(np.zeros((0, 2, 3))), "Give at least one"),
        (lambda sim: sim.imagine(rows=np.zeros((1, 3, 3))), "Give at least one, of 4 rows"),
        (lambda sim: sim.imagine(rows=np.zeros((8, 3))), r"takes \[candidates, rows, 3\].*rows\[None\]"),
        (lambda sim: sim.imagine(rows=np.zeros((1, 8, 2))), "A row has 3 numbers, not 2"),
        (lambda sim: sim.imagine(), "either rows="),
        (lambda sim: sim.reset(np.zeros((3, 24, 32), np.uint8)), "colour axis comes first"),
        (lambda sim: sim.reset(np.zeros((24, 32, 3))), "is float64"),
        (lambda sim: sim.reset("frame.png"), "is text"),
        (lambda sim: sim.reset(np.zeros((3, 24, 32, 3), np.uint8)), "1 . a multiple of 4 frames, not 3"),
        (lambda sim: sim.reset(np.zeros((5, 24, 32, 3), np.uint8)), "array of given actions is None"),
        (lambda sim: sim.reset(sim.starts[0], 0), "a seed as seed="),
        (lambda sim: sim.reset(sim.starts[0], seed=None), "whole number"),
        (lambda sim: sim.reset([{"a": 0, "b": 0}, {"a": 0}]), "Frame 1 lacks the camera 'b'"),
        (lambda sim: Simulator("model"), "from_pretrained"),
        (lambda sim: WorldEnv("model"), "from_pretrained"),
        (lambda sim: Simulator(sim.model).step([0, 0, 1]), "Call reset first"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_simulator_as_it_was(sim, call, message):
    twin = sim.fork()
    with pytest.raises(UserError, match=message):
        call(sim)
    assert np.array_equal(sim.step([0, 0, 1]), twin.step([0, 0, 1]))


def test_degrees_for_radians_get_one_warning(sim):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for action in ([1.1, -1.1, 1], [0, 57, 1], [57, 0, 1]):
            sim.step(action)
    assert [str(warning.message)[:58] for warning in caught] == [
        "Dimension 1 of an action is 57, far outside the training r"
    ]


ARM = np.array([[-90, -100, 15, 35, -90], [90, 10, 100, 100, -20]])
CENTRED = np.array([[-90] * 5, [90] * 5])
CHANGES = CENTRED.copy()
"""The same range, for changes of position, which are mostly tiny."""
POSE = np.array([40.0, -30, 60, 50, -45])


@pytest.mark.parametrize(
    ("bounds", "action", "warns"),
    [
        (ARM, POSE, False),
        (ARM, [0, 0, 12, 105, -20], False),
        (ARM, [180, -30, 60, 50, -45], False),
        (CENTRED, np.zeros(5), False),
        (CENTRED, [0.5, 0.5, 0.5, 30, -20], False),
        (CHANGES, np.radians(POSE), False),
        (ARM, np.radians(POSE), True),
        (CENTRED, np.radians(POSE), True),
        (ARM, [0.4, -0.2, 0.1, -0.5, 0.3], True),
        (ARM, [60, 40, -30, -45, 50], True),
        (np.radians(ARM), POSE, True),
        (np.array([[12, 25], [511, 511]]), [0.3, -0.8], True),
        (np.array([[200, -300], [600, 300]]), [0.4, 0.1], True),
    ],
)
def test_actions_in_other_units_get_a_warning_and_those_near_the_range_get_none(bounds, action, warns, recwarn):
    origin = DataMetadata(action_low=bounds[0].tolist(), action_high=bounds[1].tolist())
    statistics = {"action_std": torch.tensor(bounds[1] - bounds[0]) / (50 if bounds is CHANGES else 4)}
    reader = ActionReader(Normalizer(InputSpec(3, action_dim=len(action)), statistics), origin)
    reader.read(np.asarray(action, float), (), 4)
    assert ["in the data set's units" in str(warning.message) for warning in recwarn] == ([True] if warns else [])


def test_it_keeps_to_its_device_and_takes_a_dtype(robot_demo, sim):
    expected = sim.imagine(np.ones((2, 2, 1, 3)))
    with pretending():
        moved = Simulator.from_pretrained(robot_demo / "model", device=DEVICE)
        moved.reset(hand_frame(5, 0))
        assert_same_pictures(moved.imagine(np.ones((2, 2, 1, 3))), expected)
    coarse = Simulator.from_pretrained(robot_demo / "model", dtype=torch.bfloat16)
    coarse.reset(hand_frame(5, 0))
    assert 0 < np.abs(coarse.imagine(np.ones((2, 2, 1, 3))).astype(int) - expected).mean() < 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_it_steps_on_cuda_as_on_the_cpu(robot_demo, sim, dtype):
    cuda = Simulator.from_pretrained(robot_demo / "model", device="cuda", dtype=dtype)
    cuda.reset(hand_frame(5, 0))
    assert np.abs(cuda.imagine(np.ones((2, 2, 1, 3))).astype(int) - sim.imagine(np.ones((2, 2, 1, 3)))).mean() < 2


@pytest.mark.filterwarnings("ignore:.*Box action spaces|.*Box action space maximum")
@pytest.mark.parametrize("kind", ["demo", "robot_demo"])
def test_the_environment_passes_gymnasiums_check(request, kind):
    env = WorldEnv(Simulator.from_pretrained(request.getfixturevalue(kind) / "model"), render_mode="rgb_array")
    env.spec = gymnasium.envs.registration.EnvSpec("World-v0", lambda **how: WorldEnv(env.sim, **how))
    check_env(env)
    assert isinstance(env.action_space, gymnasium.spaces.Discrete if kind == "demo" else gymnasium.spaces.Box)


def test_the_environment_rewards_truncates_and_spans_the_training_actions(sim):
    env = WorldEnv(sim, [hand_frame(5, 0)], lambda picture, action: picture.mean() + action[0], max_episode_steps=2)
    rows = np.concatenate([hand_actions(episode, 24) for episode in (0, 1, 3, 4)])
    margin = np.float32([0, 0, 1e-3])  # The gripper never moves.
    np.testing.assert_allclose(
        [env.action_space.low, env.action_space.high], [rows.min(0) - margin, rows.max(0) + margin]
    )
    env.reset(seed=0)
    for last in (False, True):
        picture, reward, terminated, truncated, _ = env.step(rows[0])
        assert np.array_equal(picture, sim.step(rows[0])[-1])
        assert (reward, terminated, truncated) == (pytest.approx(picture.mean() + rows[0, 0]), False, last)
    env.reward = None
    assert np.array_equal(env.step(rows[:4])[0], sim.step(rows[:4])[-1])
