import json
import os
import re
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningArgumentParser

from litloom import lit_models
from litloom.configs import presets
from litloom.lit_models.world.batch import InputSpec
from support.data import decode_video
from support.running import assert_identical, checkpoint, history, litloom, weights

VAE, WORLD = ("fit", "--config", "video_vae/tiny"), ("fit", "--config", "world/tiny")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((*VAE, "--data.path", "nowhere"), "nowhere does not exist"),
        ((*WORLD, "--data.path", "nowhere"), "nowhere does not exist"),
        ((*VAE, "--data.path", "."), "holds no video files"),
        ((*WORLD, "--data.path", "."), "is not a latent cache"),
        ((*WORLD, "--model.lrr", 1), "--model.lrr is not a setting. Did you mean model.lr?"),
        ((*WORLD, "--model.network.num_layer", 1), "Did you mean model.network.num_layers?"),
        ((*WORLD, "--lr", 1), "--lr is not a setting. Did you mean model.lr?"),
        ((*WORLD, "--model.batch_size", 1), "Did you mean data.batch_size?"),
        ((*WORLD, "--trainer.max_step", 1), "Did you mean trainer.max_steps?"),
        ((*WORLD, "--model.lr", "fast"), "--model.lr is not valid"),
        ((*WORLD, "--model.lr", -1), "lr is -1.0; it must be at least 0"),
        ((*WORLD, "--model.prediction", "noise"), "'velocity', 'clean'"),
        ((*WORLD, "--ckpt_path", "last"), "--trainer.default_root_dir"),
        ((*WORLD, "--ckpt_path", "gone.ckpt"), "gone.ckpt does not exist"),
        ((*VAE, "--data.clip_frames", 8), "not 8. Use 5 or 9"),
        ((*VAE, "--data.height", 30), "multiples of 4"),
        (("fit", "--config", "world/tinny"), "Did you mean world/tiny?"),
        ((*WORLD, "--trainer.check_val_every_n_epoch", 1), "val_check_interval"),
        ((*WORLD, "--trainer.val_check_interval", 0), "limit_val_batches"),
        ((*WORLD, "--trainer.gradient_clip_algorithm", "value"), "by their norm"),
        ((*WORLD, "--seed_everything", -1), "-1"),
        ((*WORLD, "--data", "VideoDataModule"), "feeds the video_vae pipeline"),
        ((*WORLD, "--model.guidance", 3), "Guidance needs"),
        ((*WORLD, "--model.text_encoder", "t5"), "the data has no text"),
        ((*WORLD, "--model.lora_rank", 2), "Give init_from"),
        (("fit",), "No model is configured"),
        (("test", "--config", "world/tiny"), "random weights"),
        (("fitt",), "fitt is not a command"),
        (("rollout", "--out", "a.mp4"), "--ckpt"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(refused, args, message):
    assert message in refused(*args)


@pytest.mark.parametrize("name", ["clip.mp4", "notes.txt", "list.m3u8"])
@pytest.mark.parametrize("content", ["", "#EXTM3U\n#EXTINF:1,\nother.ts\n" * 99], ids=["empty", "text"])
def test_a_file_that_is_no_video(refused, name, content):
    Path(name).write_text(content)
    assert f"{name} is not a video" in refused(*VAE, "--data.path", name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  init_args:\n    lrr: 1\n", "my.yaml, line 3: model.lrr is not a setting. Did you mean model.lr?"),
        ("trainer:\n  max_step: 1\n", "my.yaml, line 2: trainer.max_step is not a setting"),
        ("modle:\n  lr: 1\n", "Did you mean model?"),
        ("trainer:\n  max_steps: 1\ntrainer:\n  devices: 1\n", "line 3: trainer is given twice"),
        ("trainer:\n\tmax_steps: 1\n", "line 2: not valid YAML"),
        ("- a\n", "is not a config"),
        ("a: &a [*a, *a]\n", "limit for a config"),
    ],
)
def test_a_bad_config_is_named_by_its_line(refused, text, message):
    Path("my.yaml").write_text(text)
    assert message in refused(*WORLD, "--config", "my.yaml")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("code ran",)


@pytest.mark.parametrize("damage", ["cut", "flipped bit", "empty", "code", "other pipeline"])
def test_a_bad_checkpoint_is_refused_by_every_command(refused, demo, vae, damage):
    data = bytearray((demo / "world/checkpoints/last.ckpt").read_bytes())
    content = {"cut": data[: len(data) // 2], "empty": b"", "other pipeline": vae.read_bytes()}.get(damage, data)
    if damage == "flipped bit":
        content[data.index(weights(demo / "world")["network.proj_out.weight"].numpy().tobytes())] ^= 1
    Path("bad.ckpt").write_bytes(content)
    if damage == "code":
        torch.save({"state_dict": {}, "payload": Payload()}, "bad.ckpt")
    cause = {"code": "holds pickled Python objects", "other pipeline": "is of the video_vae pipeline"}.get(
        damage, "is damaged"
    )
    for command in (("rollout", "--out", "a.mp4", "--ckpt"), (*WORLD, "--ckpt_path"), (*WORLD, "--model.init_from")):
        assert f"bad.ckpt {cause}" in refused(*command, "bad.ckpt")
    assert not Path("code ran").exists()


@pytest.mark.parametrize("name", presets())
def test_every_shipped_config_parses(name, capsys):
    configs = ["--config", name] if "/" in name else ["--config", "world/tiny", "--config", name]
    assert litloom("fit", *configs, "--print_config") == 0
    config = yaml.safe_load(capsys.readouterr().out)
    lengths = (
        config["trainer"]["max_steps"],
        config["trainer"]["max_epochs"],
        config["model"]["init_args"].get("total_timesteps"),
    )
    assert any((length or 0) > 0 for length in lengths)


@pytest.mark.parametrize(
    ("name", "millions"),
    [("video_vae/full", 335), ("world/full", 5283), pytest.param("memory_lm/full", 16.5, marks=pytest.mark.downloads)],
)
def test_the_full_presets_build(name, millions):
    config = yaml.safe_load(presets()[name].read_text())["model"]
    parser = LightningArgumentParser()
    parser.add_class_arguments(getattr(lit_models, config["class_path"]))
    with torch.device("meta"):
        network = parser.instantiate(parser.parse_object(config["init_args"])).network
        if name == "world/full":
            network.adapt(InputSpec(48, action_labels=True, cameras=True))
    assert sum(parameter.numel() for parameter in network.parameters()) / 1e6 == pytest.approx(millions, rel=0.01)


def test_the_saved_config_repeats_the_run_however_an_editor_saves_it():
    assert litloom(*WORLD, "--trainer.max_steps", 3, "--model.lr", 0.01) == 0
    (folder,) = Path("runs").iterdir()
    Path("mon réglage.yaml").write_bytes(
        b"\xef\xbb\xbf" + (folder / "config.yaml").read_bytes().replace(b"\n", b"\r\n")
    )
    assert litloom("fit", "--config=mon réglage.yaml", "--trainer.default_root_dir=again") == 0
    assert_identical(weights("again"), weights(folder))


@pytest.mark.parametrize("run", ["vae", "world"])
def test_a_checkpoint_alone_is_enough_to_test_and_predict(demo, run, capsys):
    where = "--ckpt_path", demo / run / "checkpoints/last.ckpt", "--trainer.default_root_dir", "out"
    assert [litloom(command, *where) for command in ("validate", "test", "predict")] == [0, 0, 0]
    printed = capsys.readouterr()
    table = {name: float(score) for name, score in re.findall(r"^  (test/\S+) +(\S+)$", printed.out, re.MULTILINE)}
    written = json.loads(Path("out/test_metrics.json").read_text())
    assert table == pytest.approx({name: written[name] for name in table}, rel=1e-5)
    validated = float(re.search(r"val/loss (\S+)", printed.err)[1])
    assert validated == pytest.approx(history(demo / run)[-1]["val/loss"], rel=1e-3)
    assert table["test/loss"] != pytest.approx(validated, rel=1e-3)
    assert decode_video(min(Path("out/predictions").glob("000000*.mp4"))).shape[1:] == (32, 32, 3)


def test_best_is_the_best_and_last_is_the_last():
    assert (
        litloom(
            *WORLD,
            "--trainer.default_root_dir",
            "run",
            "--trainer.max_steps",
            7,
            "--trainer.val_check_interval",
            2,
            "--checkpoint.mode",
            "max",
        )
        == 0
    )
    scored = {row["step"]: row["val/loss"] for row in history("run") if "val/loss" in row}
    assert list(scored) == [2, 4, 6, 7]
    assert (checkpoint("run", "best")["global_step"], checkpoint("run")["global_step"]) == (
        max(scored, key=scored.get),
        7,
    )


def test_help_after_a_preset_describes_its_module(capsys):
    assert litloom(*WORLD, "--model.help") == 0
    assert "chunk_latent_num" in capsys.readouterr().out


def test_either_spelling_names_the_checkpoint(vae):
    assert litloom("validate", "--ckpt", vae, "--trainer.default_root_dir", "out") == 0
    assert litloom("export", "--ckpt_path", vae, "--out", "export") == 0
