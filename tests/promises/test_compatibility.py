"""What was released keeps working: the stored files in tests/released/, and the public names and flags."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from litloom import callbacks, datamodules, lit_models
from litloom.cli import COMMANDS, TRAINING_COMMANDS, parser_of
from litloom.configs import presets
from litloom.lit_models import MemoryLM, VideoVAE, WorldModel
from support.faults import using
from support.running import assert_identical, checkpoint, history, litloom

RELEASED = Path(__file__).parents[1] / "released"
each_release = pytest.mark.parametrize("stored", sorted(RELEASED.glob("v*")), ids=lambda path: path.name)


@each_release
@pytest.mark.shipped
def test_a_checkpoint_opens_whole_scores_the_same_and_resumes(pipeline, stored):
    path = stored / f"{pipeline.name}.ckpt"
    saved = torch.load(path, weights_only=True)
    assert_identical(dict(type(pipeline.module()).from_pretrained(path).state_dict()), dict(saved["state_dict"]))
    Path("run").mkdir()
    assert litloom("validate", "--ckpt_path", path, "--trainer.default_root_dir", "run", *using("Scores")) == 0
    score = json.loads(Path("run/validate.json").read_text())[f"val/{pipeline.score}"]
    assert score == pytest.approx(json.loads((stored / "scores.json").read_text())[pipeline.name], rel=1e-2)
    more = "--trainer.max_steps", saved["global_step"] + 1, "--trainer.limit_val_batches", 0
    assert litloom("fit", "--ckpt_path", path, "--trainer.default_root_dir", "run", *more) == 0
    assert [row["step"] for row in history("run")] == [saved["global_step"] + 1]


@each_release
@pytest.mark.shipped
def test_a_config_still_builds_the_same_model(pipeline, stored):
    short = "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0, "--trainer.default_root_dir", "run"
    assert litloom("fit", "--config", stored / f"{pipeline.name}.yaml", *short) == 0
    then = torch.load(stored / f"{pipeline.name}.ckpt", weights_only=True)
    assert checkpoint("run")["hyper_parameters"].items() >= then["hyper_parameters"].items()


@each_release
def test_shards_an_export_a_cache_and_a_memory_open(stored):
    vae = VideoVAE.from_pretrained(stored / "video_vae.ckpt")
    for other in ("sharded.ckpt", "export"):
        theirs = VideoVAE.from_pretrained(stored / other).network.state_dict()
        torch.testing.assert_close(theirs, vae.network.state_dict(), rtol=0, atol=2e-5)

    shutil.copytree(stored / "cache", "cache")
    assert litloom("verify", "cache") == 0
    flags = "--data.path", "cache", "--model.vae", stored / "export", "--trainer.max_steps", 1
    assert litloom("fit", "--config", "world/tiny", *flags, "--trainer.default_root_dir", "run") == 0
    assert list(Path("run/media").glob("*.mp4"))

    reader, loaded = (MemoryLM.from_pretrained(stored / "memory_lm.ckpt") for _ in range(2))
    reader.remember("The key is in the blue teapot.")
    loaded.load_memory(stored / "memory.safetensors")
    torch.testing.assert_close(loaded.memory[0].entries, reader.memory[0].entries, rtol=0, atol=1e-4)


def test_an_export_of_version_0_3_still_ranks_policies():
    table = RELEASED / "v1_0.3/table"
    Path("mine.py").write_text("still = lambda observation: observation['observation.state']\n")
    flags = "--policy", "mine.py:still", "--steps", 3, "--out", "ranking"
    assert litloom("evaluate", "--ckpt", table, *flags) == 0
    assert litloom("export", "--ckpt", table, "--footage", "--out", "again") == 0
    for part in ("state", "objects", "reward"):
        stored, again = (load_file(Path(folder, part, "model.safetensors")) for folder in (table, "again"))
        assert_identical(again, stored)


def test_a_student_and_a_cache_of_two_cameras_of_version_0_3_open():
    stored = RELEASED / "v1_0.3"
    student = WorldModel.from_pretrained(stored / "student")
    assert_identical(student.state_dict(), WorldModel.from_pretrained(stored / "distill.ckpt").state_dict())
    assert (student.sampler().method, len(student.sampler().sigmas)) == ("consistency", 5)

    shutil.copytree(stored / "cameras_cache", "cache")
    flags = "--data.path", "cache", "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0
    assert litloom("fit", "--config", "world/tiny", *flags, "--trainer.default_root_dir", "run") == 0
    assert checkpoint("run")["litloom"]["inputs"]["views"] == 2


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def surface(methods):
    """Every public name, with its arguments, keys or flags in their order."""
    found = {"presets": list(presets())}
    for package in (lit_models, datamodules, callbacks):
        for name in package.__all__:
            cls = getattr(package, name)
            keys = list(cls.__annotations__) if hasattr(cls, "__total__") else []
            function = cls.__init__ if isinstance(cls, type) else cls
            found[name] = keys or ([] if cls is lit_models.UserError else arguments(function))
    for name in methods:
        owner, method = name.split(".")
        cls = getattr(lit_models, owner, None) or getattr(datamodules, owner)
        member = None if method in cls.__annotations__ else getattr(cls, method)
        found[name] = arguments(member) if callable(member) else []
    for command in COMMANDS:
        flags = []
        if command not in TRAINING_COMMANDS:
            _help, *actions = parser_of(command)._actions
            for action in actions:
                flags += action.option_strings or [action.dest]
        found[f"litloom {command}"] = flags
    return {name: " ".join(words) for name, words in found.items()}


def test_the_public_names_and_flags_are_the_listed_ones():
    """Add new ones to the list, after those that it has. One leaves only with an upgrade step in CHANGELOG.md."""
    listed = json.loads((RELEASED / "public_names.json").read_text())
    assert surface([name for name in listed if "." in name]) == listed
