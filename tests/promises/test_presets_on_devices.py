"""Every preset and every command, on the pretend device under CUDA's rules and under Apple's."""

import json
from itertools import product
from pathlib import Path

import pytest
import torch
import torchvision
import transformers

from litloom.configs import presets
from litloom.lit_models.video_vae import perceptual
from support.faults import Spy, using
from support.hand import hand_robot
from support.memory import save_backbone
from support.player import SMALL_ROOMS
from support.pretend import DETERMINISTIC, DEVICE, in_passes, pretending
from support.running import history, litloom

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parents[1] / "released/v1"
VIDEO = "--data.room_episodes", 3, "--data.batch_size", 2, "--data.num_workers", 0, "--data.val_fraction", 0.3
CAUSAL = "--model.network.widths", "[4,4,4,4]", "--model.network.groups", 2, "--model.discriminator.width", 2
CAUSAL += "--data.height", 32, "--data.clip_frames", 9, "--model.discriminator.layers", 2, "--model.disc_start", 0
WORLD = "--data.batch_size", 2, "--model.sampling_steps", 1, "--model.val_rollout_clips", 2
ROOM = *WORLD, "--data.room_episodes", 6, "--data.val_clip_frames", 5, "--model.network.num_layers", 1
ROBOT = *WORLD, "--model.network.width", 8, "--data.horizon_seconds", 0.2
CLIPS = "--data.batch_size", 2, "--data.room_episodes", 6, "--data.val_clip_frames", 5
BOOK = "--data.path", "book.txt", "--data.val_fraction", 0.3, "--data.batch_size", 1
DIALOGUE = "--data.synthetic_conversations", 24, "--model.bootstrap_samples", 2
ENCODER = *DIALOGUE, "--model.model_name", "./encoder", "--model.max_tokens", 48
ROLLOUT = "--model.n_rollout_steps", 16, "--model.batch_size", 16, "--model.n_epochs", 1
AGENT = *ROLLOUT, "--model.eval_episodes", 1
POLICY = *DIALOGUE, *ROLLOUT, "--model.bc_epochs", 1, "--data.detector", RELEASED / "detector.ckpt"
SMALL = {
    "video_vae/demo": VIDEO,
    "video_vae/full": (*VIDEO, *CAUSAL),
    "video_vae/gan": (*VIDEO, "--model.freeze_encoder", "false"),
    "video_vae/robot": VIDEO[2:],
    "video_vae/rooms": VIDEO,
    "world/demo": ROOM,
    "world/game": ROBOT,
    "world/play": ROOM,
    "world/robot": ROBOT,
    "world/simulator": ROBOT,
    "world/rooms": (*SMALL_ROOMS[2:], *WORLD),
    "distill/demo": (*CLIPS, "--model.teacher", "builtin", "--model.consistency_steps", 1),
    "memory_lm/book": (*BOOK, "--model.network.model_name", "./backbone", "--data.window", 200),
    "memory_lm/demo": ("--data.batch_size", 2, "--data.recall_documents", 3),
    "memory_lm/distilgpt2": (*BOOK, "--model.network.model_name", "./backbone", "--model.network.window", 32),
    "memory_lm/full": (*BOOK, "--model.tokenizer", "./backbone", "--model.network.vocab_size", 256),
    "detector/demo": ENCODER,
    "detector/full": ENCODER,
    "detector/minilm": ENCODER,
    "intervention/demo": POLICY,
    "intervention/full": POLICY,
    "ppo/continuous": AGENT,
    "ppo/demo": AGENT,
    "ppo/full": AGENT,
    "ppo/pendulum": AGENT,
    "ppo/pixels": AGENT,
    "objects/robot": ("--data.episodes", "0-11", "--data.batch_size", 2),
    "reward/robot": ("--data.episodes", "0-11", "--data.batch_size", 2, "--data.side", 16),
    "state/robot": ("--data.horizon_seconds", 0.2),
}
"""The flags that make each preset small. test_devices.py has the tiny ones, and test_wan_presets.py has Wan's."""
OTHER_NETWORKS = (
    "video_vae/full",
    "world/simulator",
    "memory_lm/book",
    "memory_lm/distilgpt2",
    "detector/demo",
    "ppo/pixels",
)
"""One preset for each network that no tiny preset has."""


@pytest.fixture
def stand_ins(monkeypatch):
    """Networks of the published kinds with random weights, in place of the downloads."""
    resnet = torchvision.models.resnet18().state_dict()
    monkeypatch.setattr(perceptual, "locate", lambda *_: None)
    monkeypatch.setattr(perceptual, "read_weights", lambda _: resnet)
    monkeypatch.setattr("torchmetrics.functional.image.lpips._get_tv_model_features", _vgg)
    Path("book.txt").write_text("It was a dark and stormy night. " * 40)
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_backbone("backbone"))
    tokenizer.pad_token = "!"
    tokenizer.save_pretrained("encoder")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=256, **sizes)).save_pretrained("encoder")


def _vgg(*_, **__):
    return torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])


def test_no_preset_is_left_out():
    elsewhere = {"world/full", "world/worldplay", "distill/full", "video_vae/wan"}
    assert set(SMALL) | elsewhere == {name for name in presets() if "/" in name and not name.endswith("/tiny")}


@pytest.mark.parametrize(("rules", "preset"), [*product(["cuda"], SMALL), *product(["apple"], OTHER_NETWORKS)])
def test_a_preset_trains_validates_and_tests(rules, preset, stand_ins, request):
    apple = rules == "apple"
    small = SMALL[preset]
    if preset.endswith(("/robot", "/game")) and preset not in ("objects/robot", "reward/robot"):
        folder = request.getfixturevalue("robot_demo")
        small += "--data.path", folder / "cache" if preset.startswith("world") else folder.parent / "set"
    short = "--trainer.max_steps", 2, "--trainer.val_check_interval", 2, "--trainer.log_every_n_steps", 1
    short += "--trainer.limit_val_batches", 1, "--trainer.precision", 32, "--trainer.default_root_dir", "run"
    device = ("--device", DEVICE) if apple else DETERMINISTIC
    with pretending(apple) as waits:
        assert litloom("fit", "--config", preset, *small, *short, *device) == 0
        for stage in ("test", "predict"):
            once = f"--trainer.limit_{stage}_batches", 1
            assert litloom(stage, "--ckpt_path", "run/checkpoints/last.ckpt", *once, *device) == 0
    assert apple or preset == "memory_lm/book" or not in_passes(waits)
    assert any(key.startswith("val/") for key in history("run")[-1])
    assert json.loads(Path("run/test_metrics.json").read_text())


def test_a_world_model_validates_more_clips_than_it_rolls_out():
    latents = "--what", "latents", "--vae", "pooling", "--height", 32, "--width", 32, "--episodes", "0-3"
    assert litloom("cache", *latents, "--out", "cache") == 0
    clips = "--data.path", "cache", "--data.val_fraction", 0.5, "--data.val_clip_frames", 2
    short = "--trainer.max_steps", 1, "--trainer.val_check_interval", 1, "--trainer.limit_val_batches", 1.0
    fit = "fit", "--config", "world/tiny", *clips, *short, "--model.sampling_steps", 1, "--data.batch_size", 8
    with pretending():
        assert litloom(*fit, "--device", DEVICE, "--trainer.default_root_dir", "run", *using("Spy")) == 0
    assert 8 * len(Spy.last.validations) >= 40


@pytest.mark.parametrize("apple", [False, True], ids=["cuda", "apple"])
def test_every_stage_of_the_demo_runs_on_the_device(apple, monkeypatch):
    convolved = set()
    convolve = torch.nn.Conv2d.forward

    def watch(layer, x):
        convolved.add(x.device)
        return convolve(layer, x)

    monkeypatch.setattr(torch.nn.Conv2d, "forward", watch)
    with pretending(apple):
        assert litloom("demo", "--preset", "tiny", "--dataset-root", hand_robot(Path("set")), "--device", DEVICE) == 0
    assert convolved == {DEVICE}
    assert Path("runs/demo/comparison.mp4").exists()


def test_a_trained_agent_records_on_the_device():
    short = "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0, "--trainer.default_root_dir", "run"
    assert litloom("fit", "--config", "ppo/pixels", *AGENT, *short) == 0
    record = "record", "--env", "litloom.lit_models.ppo.catch:Catch", "--ckpt", "run/checkpoints/last.ckpt"
    with pretending() as waits:
        assert litloom(*record, "--episodes", 1, "--out", "set", "--device", DEVICE) == 0
    assert len(waits) > 2
    assert litloom("verify", "set") == 0
