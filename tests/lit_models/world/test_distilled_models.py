"""What a distiller takes as its teacher, and its student as an ordinary world model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from litloom.datamodules import LatentDataModule
from litloom.lit_models import Simulator, UserError, WorldDistiller, WorldModel, WorldTransformer
from support.data import lerobot
from support.hand import hand_robot
from support.mixture import MixtureFlow, exact_teacher, mixture_clips
from support.player import SMALL_ROOMS
from support.running import assert_identical, checkpoint, history, in_processes, litloom, plain_trainer, weights
from support.world import random_batch, random_model

DATA = "--data.room_episodes", 6, "--data.val_clip_frames", 5
SHORT = "--model.consistency_steps", 2, "--trainer.max_steps", 4, "--trainer.val_check_interval", 4
LORA = "--model.lora_rank", 2, "--model.lr", 1e-2, "--model.activation_checkpointing", True


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    guided = "--model.action_dropout", 0.2, "--model.guidance", 2, "--model.sampling_steps", 9, "--model.ema_decay", 0.5
    where = "--trainer.default_root_dir", folder, "--trainer.max_steps", 4
    assert litloom("fit", "--config", "world/tiny", *DATA, *guided, *where) == 0
    return folder / "checkpoints/last.ckpt"


def distill(teacher, folder, *flags):
    where = "--model.teacher", teacher, "--trainer.default_root_dir", folder
    return "fit", "--config", "distill/tiny", *DATA, *SHORT, *where, *flags


def batch_sizes_of_a_step(simulator):
    sizes = []

    def record(_, args, kwargs):
        if not kwargs.get("remember"):
            sizes.append(len(args[0]))

    simulator.reset(torch.zeros(32, 32, 3, dtype=torch.uint8).numpy())
    (simulator.model.ema or simulator.model.network).register_forward_pre_hook(record, with_kwargs=True)
    simulator.imagine([[9]])
    return sizes


@pytest.mark.parametrize("flags", [(), LORA], ids=["whole", "lora"])
def test_the_checkpoint_and_its_export_run_at_four_unguided_steps_with_no_flag(teacher, flags):
    shutil.copy(teacher, "teacher.ckpt")
    assert litloom(*distill("teacher.ckpt", "run", *flags)) == 0
    Path("teacher.ckpt").unlink()
    last = "run/checkpoints/last.ckpt"
    assert litloom("fit", "--ckpt_path", last, "--trainer.max_steps", 6) == 0
    assert litloom("test", "--ckpt_path", last, "--model.perceptual", "none") == 0
    assert litloom("export", "--ckpt", last, "--out", "export") == 0
    assert litloom("rollout", "--ckpt", last, "--pose", "w-4", "--out", "out.mp4") == 0
    card = Path("export/README.md").read_text()
    for words in (
        "measured these scores",
        "it samples in 4 steps",
        "compare it with its teacher",
        "started from another model's weights",
    ):
        assert words in card

    assert batch_sizes_of_a_step(Simulator.from_pretrained(teacher)) == [2] * 9
    for name in (last, "export"):
        assert batch_sizes_of_a_step(Simulator.from_pretrained(name)) == [1] * 4
    exported = WorldModel.from_pretrained("export")
    assert type(WorldModel.from_pretrained(last)) is WorldModel
    assert_identical(WorldModel.from_pretrained(last).state_dict(), exported.state_dict())
    assert all(key.startswith(("network.", "normalizer.")) and "lora" not in key for key in exported.state_dict())
    assert "teacher" not in Path("export/config.json").read_text()

    scores = json.loads(Path("run/test_metrics.json").read_text())
    where = "--trainer.default_root_dir", "again"
    assert litloom("test", "--ckpt_path", "export", "--model.perceptual", "none", *where) == 0
    again = json.loads(Path("again/test_metrics.json").read_text())
    for key in ("test/loss", "test/psnr"):
        assert again[key] == pytest.approx(scores[key], rel=1e-4)


@pytest.mark.parametrize("flags", [(), LORA], ids=["whole", "lora"])
def test_the_teacher_is_its_ema_and_never_changes(teacher, flags):
    assert litloom(*distill(teacher, "run", *flags)) == 0
    source = torch.load(teacher, weights_only=True)
    prefix = "network." if flags else "teacher."
    kept = {}
    for key, value in weights("run").items():
        if key.startswith(prefix) and "lora_" not in key:
            kept["ema." + key.removeprefix(prefix).replace(".base_layer", "")] = value
    assert_identical(kept, {key: value for key, value in source["state_dict"].items() if key.startswith("ema.")})
    assert checkpoint("run")["litloom"]["origin"]["held_out"] == source["litloom"]["origin"]["held_out"]
    assert ["consistency_loss" in row for row in history("run")] == [True, True, False, False]
    assert ["dmd_loss" in row for row in history("run")] == [False, False, False, True]


def test_the_student_is_never_tested_on_episodes_that_its_teacher_trained_on(teacher):
    assert litloom(*distill(teacher, "run", "--data.val_fraction", 0.4, "--data.room_episodes", 10)) == 0
    trained_on = torch.load(teacher, weights_only=True)["litloom"]["origin"]["trained_on"]
    assert set(trained_on).isdisjoint(checkpoint("run")["litloom"]["origin"]["held_out"])


@pytest.mark.parametrize("strategy", [pytest.param("ddp", marks=pytest.mark.slow), "fsdp"])
def test_with_lora_two_ranks_equal_one_process_and_resume_exactly(teacher, strategy):
    two = "--config", strategy, "--trainer.devices", 2, "--data.batch_size", 2, "--ckpt_path", "last"
    flags = *LORA, "--model.lr", 1e-3, "--model.rollout_chunks", 2, "--trainer.limit_val_batches", 0
    assert litloom(*distill(teacher, "one", *flags)) == 0
    assert in_processes(2, *distill(teacher, "two", *flags, *two)) == [0, 0]
    torch.testing.assert_close(weights("two"), weights("one"), rtol=0, atol=5e-5)
    for steps in (3, 4):
        assert in_processes(2, *distill(teacher, "broken", *flags, *two, "--trainer.max_steps", steps)) == [0, 0]
    assert_identical(weights("broken"), weights("two"))


@pytest.mark.parametrize("flags", [(), LORA], ids=["whole", "lora"])
@pytest.mark.slow
def test_init_from_goes_on_from_an_earlier_student(teacher, flags, refused):
    assert litloom(*distill(teacher, "first", *flags)) == 0
    still = "--model.consistency_lr", 0, "--model.lr", 0, "--model.critic_lr", 0, "--model.ema_decay", "null"
    assert litloom(*distill(teacher, "second", *flags, *still, "--model.init_from", "first/checkpoints/last.ckpt")) == 0
    first, second = (WorldModel.from_pretrained(f"{run}/checkpoints/last.ckpt") for run in ("first", "second"))
    assert_identical(second.state_dict(), first.state_dict())

    other = torch.load(teacher, weights_only=True)
    other["state_dict"]["ema.proj_out.bias"] += 1
    torch.save(other, "other.ckpt")
    start = "--model.init_from", "first/checkpoints/last.ckpt"
    assert "had another teacher" in refused(*distill("other.ckpt", "third", *flags, *start))


@pytest.mark.slow
def test_the_first_stage_can_be_cut_short_on_resuming_but_not_in_the_past(teacher, refused, capsys):
    assert litloom(*distill(teacher, "whole")) == 0
    assert litloom(*distill(teacher, "run", "--model.consistency_steps", 9, "--trainer.max_steps", 2)) == 0
    assert "has no second stage" in capsys.readouterr().err
    resume = distill(teacher, "run", "--ckpt_path", "last")
    assert "consistency_steps 1 cannot take effect" in refused(*resume, "--model.consistency_steps", 1)
    assert litloom(*resume) == 0
    assert_identical(weights("run"), weights("whole"))


def test_the_best_checkpoint_is_one_of_the_second_stage(teacher):
    """The second stage's rate ruins the student, so an earlier one has the better score."""
    assert litloom(*distill(teacher, "run", "--trainer.val_check_interval", 2, "--model.lr", 1)) == 0
    first_stage, second_stage = (row["val/loss"] for row in history("run") if "val/loss" in row)
    assert first_stage < second_stage
    assert checkpoint("run", "best")["global_step"] == 4


def test_the_students_loss_is_logged_although_every_logged_update_is_the_critics(teacher):
    schedule = "--model.consistency_steps", 1, "--trainer.max_steps", 10, "--trainer.log_every_n_steps", 4
    assert litloom(*distill(teacher, "run", *schedule, "--trainer.limit_val_batches", 0)) == 0
    assert [row["step"] for row in history("run")] == [1, 4, 5, 8, 9, 10]
    assert [row["step"] for row in history("run") if "dmd_loss" in row] == [5, 9]


@pytest.mark.slow
def test_fit_scores_only_the_first_validation_clips_whatever_the_batch_size(teacher):
    losses = []
    for name, clips, size in (("pairs", 3, 2), ("single", 3, 1), ("all", 0, 2)):
        flags = "--model.val_rollout_clips", clips, "--data.batch_size", size
        flags += "--model.accumulate_grad_batches", 2 // size
        assert litloom(*distill(teacher, name, *flags, "--data.val_clip_frames", 2)) == 0
        losses.append(history(name)[-1]["val/loss"])
    pairs, single, of_all = losses
    assert pairs == pytest.approx(single, rel=1e-4)
    assert pairs != pytest.approx(of_all, rel=1e-3)


@pytest.mark.slow
def test_a_student_that_would_be_no_faster_is_warned_of(teacher, capsys):
    assert litloom(*distill(teacher, "run", "--model.sampling_steps", 9, "--model.teacher_guidance", 1)) == 0
    assert "a student of 9 is no faster" in capsys.readouterr().err


def test_the_data_sees_the_teachers_network_before_its_weights_are_loaded():
    exact_teacher().save_checkpoint("teacher.ckpt")
    data = LatentDataModule(room_episodes=4)
    data.module = WorldDistiller("teacher.ckpt")
    data.setup("fit")
    assert isinstance(data.module.network, MixtureFlow)


def test_dropout_in_the_teachers_network_is_off_in_every_pass():
    exact_teacher().save_checkpoint("teacher.ckpt")
    model = WorldDistiller("teacher.ckpt", consistency_steps=1, critic_updates=1)
    batch = {"video": mixture_clips(4, 3)}
    model.build(batch)
    modes = set()
    for network in model.sharded_networks():
        network.correction.register_forward_pre_hook(lambda layer, _: modes.add(layer.training))
    plain_trainer(max_steps=2).fit(model, DataLoader([batch] * 2, batch_size=None))
    assert modes == {False}


def test_a_teacher_that_warps_retrieved_frames():
    short = "--trainer.max_steps", 2, "--trainer.limit_val_batches", 0, "--trainer.default_root_dir", "teacher"
    assert litloom("fit", *SMALL_ROOMS, *short) == 0
    assert litloom(*distill("teacher/checkpoints/last.ckpt", "run", "--data.rooms", True, "--data.batch_size", 2)) == 0
    assert history("run")[-1]["dmd_loss"] > 0


@pytest.mark.slow
def test_a_teacher_of_several_data_sets_gives_a_student_of_each():
    hand_robot("hand_set")
    lerobot("arm_set", lengths=(12,) * 6)
    for name in ("hand", "arm"):
        pooled = "--vae", "pooling", "--height", 32, "--width", 32
        assert litloom("cache", "--what", "latents", *pooled, "--dataset-root", f"{name}_set", "--out", name) == 0
    data = "--data.path", "[hand,arm]", "--data.val_clip_frames", 3
    short = "--trainer.max_steps", 2, "--trainer.limit_val_batches", 0, "--trainer.default_root_dir", "teacher"
    assert litloom("fit", "--config", "world/tiny", *data, *short) == 0
    assert litloom(*distill("teacher/checkpoints/last.ckpt", "run", *data)) == 0
    assert {"val/hand/loss", "val/arm/loss"} <= history("run")[-1].keys()
    assert litloom("export", "--ckpt", "run/checkpoints/last.ckpt", "--footage", "--out", "export") == 0
    for name in ("hand", "arm"):
        assert litloom("rollout", "--ckpt", "export", "--dataset", name, "--frames", 3, "--out", f"{name}.mp4") == 0


def test_a_teacher_with_text_and_features_on_padded_clips():
    batch = {key: value.float() for key, value in random_batch(6).items()}
    batch["state"] = torch.randn(2, 6, 3)
    batch["text"] = torch.randn(2, 4, 8)
    batch["frame_mask"] = torch.arange(6) < torch.tensor([[6], [3]])
    batch["state"][1, 3:] = torch.nan
    settings = {"chunk_latent_num": 2, "features": ["state"], "caption_dropout": 0.3, "guidance": 3}
    random_model(batch, **settings).float().save_checkpoint("teacher.ckpt")
    model = WorldDistiller("teacher.ckpt", consistency_steps=1, critic_updates=1, max_bad_updates=1)
    trainer = plain_trainer(max_steps=2)
    loader = DataLoader([batch] * 2, batch_size=None)
    trainer.fit(model, loader, loader)
    assert trainer.callback_metrics["dmd_loss"] > 0
    assert trainer.callback_metrics["val/loss"].isfinite()
    assert model.generate(batch)["state"].shape == (2, 6, 3)


@pytest.mark.slow
def test_what_cannot_be_distilled_is_refused_by_name(teacher, refused):
    released = Path(__file__).parents[2] / "released/v1"
    assert "--model.teacher" in refused("fit", "--config", "distill/demo")
    assert "missing.ckpt does not exist" in refused(*distill("missing.ckpt", "a"))
    assert "detector checkpoint" in refused(*distill(released / "detector.ckpt", "a"))
    assert "critic_updates" in refused(*distill(teacher, "a", "--model.critic_updates", 0))
    assert "init_from takes an earlier distiller's" in refused(*distill(teacher, "a", "--model.init_from", teacher))
    assert "that the teacher was trained on, as --data.path" in refused(*distill(teacher, "a", "--data.rooms", True))

    one_step = "--model.sigma_distribution", "pure_noise", "--trainer.max_steps", 1, "--trainer.default_root_dir", "one"
    assert litloom("fit", "--config", "world/tiny", *DATA, *one_step) == 0
    assert "in one step already" in refused(*distill("one/checkpoints/last.ckpt", "a"))

    assert litloom(*distill(teacher, "run")) == 0
    student = "run/checkpoints/last.ckpt"
    assert "itself a distilled model" in refused(*distill(student, "a"))
    assert "guidance built in" in refused(
        "rollout", "--ckpt", student, "--pose", "w-4", "--guidance", 2, "--out", "a.mp4"
    )
    assert "model.teacher is" in refused("fit", "--ckpt_path", student, "--model.teacher", "one/checkpoints/last.ckpt")
    with pytest.raises(UserError, match="from_pretrained loads its student"):
        WorldModel.load_from_checkpoint(student, weights_only=True)
    with pytest.raises(UserError, match="or give it as the teacher"):
        WorldDistiller.from_pretrained(teacher)
    with pytest.raises(UserError, match="save_checkpoint"):
        WorldDistiller(WorldModel(WorldTransformer()))
