"""A text file as people save it gives the clean file's value or a named refusal. So does a checkpoint."""

import json
import os
import re
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from litloom.commands.train.config_files import read_config
from litloom.datamodules.detector.module import read_turns
from litloom.datamodules.encoding.cache import Cache
from litloom.datamodules.formats.arrays import read_array
from litloom.datamodules.formats.pose_files import read_poses
from litloom.datamodules.memory_lm.corpus import documents
from litloom.datamodules.sources import LeRobotSet, open_source
from litloom.datamodules.sources.media import list_media
from litloom.lit_models import UserError
from litloom.lit_models.core.errors import LitloomWarning
from litloom.lit_models.detector import MISSING, Taxonomy
from litloom.lit_models.memory_lm.common.tokens import Tokenizer
from support.data import CAMERA, edit_info, encode_video, lerobot, marked_frame, rewrite_parquet, write_lines
from support.pipelines import PIPELINES
from support.running import checkpoint, litloom

TURN = {"conversation_id": 7, "user_input": "café?", "ai_response": "oui", "risk_level": "high"}
K = [[500, 0, 320], [0, 400, 200], [0, 0, 1]]


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def indented(value):
    return json.dumps(value, indent=1, ensure_ascii=False) + "\n"


def moved(x):
    return [[1, 0, 0, x], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]


def captions_and_actions(path):
    source = open_source(path)
    return [*source.tasks().values(), *(source.controls(n)["action"].tolist() for n in source.lengths)]


def camera_places(path):
    return np.linalg.inv(read_poses(path).w2c)[:, 0, 3].round(6).tolist()


def texts(path):
    found = documents(path, Tokenizer(None), 256)
    return [b"".join(map(bytes, pieces)).decode() for pieces, _ in found]


def robot(path):
    source = LeRobotSet(path.parents[1])
    return source.fps, source.lengths, source.tasks()


INFO = {"codebase_version": "v2.1", "fps": 30, "robot_type": "é", "features": {}}
ROBOT = 30, {0: 5, 1: 6}, {0: "café", 1: "thé"}
FORMATS = {
    "a.yaml": ("trainer:\n  default_root_dir: é\n", lambda path: read_config(path)["trainer.default_root_dir"][0], "é"),
    "posed.jsonl": (
        lines(*({"video_path": "é 0.mp4", "caption": f"café {n}", "action": [n]} for n in (1, 2))),
        captions_and_actions,
        ["café 1", "café 2", [1], [2]],
    ),
    "media.jsonl": (
        lines({"video": "é 0.mp4"}, {"image": "b.png"}),
        lambda path: [file.name for files in list_media(path).values() for file in files],
        ["é 0.mp4", "b.png"],
    ),
    "poses.json": (indented({n: {"extrinsic": moved(n / 2), "K": K} for n in range(3)}), camera_places, [0, 0.5, 1]),
    "poses.txt": ("d-1,\nd-1\n", camera_places, [0, 0.08, 0.16]),
    "actions.json": (indented([[0.5, 1], [2, 3]]), lambda path: read_array(path).tolist(), [[0.5, 1], [2, 3]]),
    "meta/info.json": (indented(INFO), robot, ROBOT),
    "meta/episodes.jsonl": (lines(*({"episode_index": n, "length": 5 + n} for n in (0, 1))), robot, ROBOT),
    "meta/tasks.jsonl": (lines(*({"task_index": n, "task": task} for n, task in ROBOT[2].items())), robot, ROBOT),
    "cache.json": (
        indented({"format_version": 1, "episodes": "0-1"}),
        lambda path: Cache(path.parent).requested_episodes(),
        [0, 1],
    ),
    "turns.jsonl": (
        lines(TURN, TURN | {"user_input": "thé?", "category": "privacy"}),
        lambda path: [(turn.context, turn.labels(Taxonomy())) for turn in read_turns(path)],
        [("café?", (3, MISSING)), ("user: café?\nai: oui\nuser: thé?", (3, 5))],
    ),
    "documents.jsonl": (lines({"text": "café\nthé"}, {"input_ids": [97, 98]}), texts, ["café\nthé", "ab"]),
    "book.txt": ("café\n\nthé\n", texts, ["café\n\nthé\n"]),
}
JSON = [name for name in FORMATS if ".json" in name]


def each_record(change):
    return lambda text: lines(*(change(json.loads(line)) for line in text.splitlines()))


ANY_TEXT = {
    "clean": str,
    "BOM": "\ufeff{}".format,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
}
STRUCTURED = {
    "no last line end": str.rstrip,
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n  \n"),
}
RECORDS = {
    "array": lambda text: indented([json.loads(line) for line in text.splitlines()]),
    "array on one line": lambda text: f"[{','.join(text.splitlines())}]",
    "files joined, each with a BOM": lambda text: "".join(f"\ufeff{line}" for line in text.splitlines(True)),
    "headings as keys": each_record(lambda row: {k.replace("_", " ").title(): v for k, v in row.items()}),
    "empty cells": each_record(lambda row: {"history": float("nan"), "pose_path": None} | row),
}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return encode_video(tmp_path_factory.mktemp("clip") / "a.mp4", [marked_frame(0, 0)]).read_bytes()


@pytest.fixture
def read(clip, tmp_path):
    """Save this content as one of the formats, beside the clean files of the others, and read it."""
    folder = tmp_path / "données (1)"
    (folder / "meta").mkdir(parents=True)
    (folder / "é 0.mp4").write_bytes(clip)
    for name, (text, _, _) in FORMATS.items():
        (folder / name).write_bytes(text.encode())

    def save_and_read(name, content):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return FORMATS[name][1](folder / name)

    return save_and_read


@pytest.mark.parametrize("name", FORMATS)
def test_every_saved_form_gives_the_clean_value(read, name):
    text, _, value = FORMATS[name]
    forms = dict(ANY_TEXT)
    if name != "book.txt":
        forms |= STRUCTURED
    if name.endswith(".jsonl"):
        forms |= RECORDS
    assert {form: read(name, save(text)) for form, save in forms.items()} == dict.fromkeys(forms, value)


@pytest.mark.parametrize("name", FORMATS)
def test_another_encoding_is_refused_at_its_line(read, name):
    text = FORMATS[name][0]
    saved = [(text.encode(encoding), 1) for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")]
    for content, line in [*saved, (text.encode() + "é".encode("latin-1"), text.count("\n") + 1)]:
        with pytest.raises(UserError, match=f"{name}, line {line}: not UTF-8 text .* Save it as UTF-8"):
            read(name, content)


@pytest.mark.parametrize("name", JSON)
def test_what_is_not_json_is_refused_with_its_cause(read, name):
    text = FORMATS[name][0].rstrip()
    for content, cause in (
        (f"// notes\n{text}", "line 1: .* at '// notes'.* no comments"),
        (f"```json\n{text}\n```", "line 1: .* at '```json'"),
        (f"{text[:-1]},{text[-1]}", "line .* trailing commas"),
        (text[:-1], "line .* ends too early"),
        (text + text, "line .* follows a whole value"),
        ('{"a": 1, "a": 2}', "'a' is given twice"),
    ):
        with pytest.raises(UserError, match=f"{name}[,:] .*{cause}"):
            read(name, content)


def test_keys_that_differ_only_in_case_must_agree(read):
    assert read("documents.jsonl", lines({"text": "ab", "Text": "ab"})) == ["ab"]
    with pytest.raises(UserError, match="line 1: 'text' is given twice"):
        read("documents.jsonl", lines({"text": "ab", "Text": "cd"}))


@pytest.mark.parametrize(("name", "row"), [("documents.jsonl", {}), ("turns.jsonl", TURN)])
def test_half_an_emoji_is_counted(read, name, row):
    with pytest.warns(LitloomWarning, match="1 .* half of a character"):
        assert "ab?" in str(read(name, json.dumps(row | {"text": "ab\ud83d", "user_input": "ab\ud83d"})))


@pytest.mark.parametrize(("stored", "listed"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_a_manifest_finds_a_file_however_its_accents_are_stored(clip, stored, listed):
    Path(unicodedata.normalize(stored, "~é.mp4")).write_bytes(clip)
    write_lines(Path("a.jsonl"), [{"video": unicodedata.normalize(listed, "~é.mp4")}])
    assert open_source(Path("a.jsonl")).lengths == {0: 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pose_path": ""}, "pose_path: '' is not a path"),
        ({"action": [[1, 2], [3, None]]}, "row 1 is [3, None]"),
        ({"action": [[1, 2], [3]]}, "row 1 has shape [1] and row 0 [2]"),
        ({"action": ["1"]}, "row 0 is '1'"),
    ],
)
def test_a_bad_cell_of_a_manifest_is_named(read, change, message):
    with pytest.raises(UserError, match=f"line 1: .*{re.escape(message)}"):
        read("posed.jsonl", lines({"video_path": "é 0.mp4", "action": [1]} | change))


@pytest.mark.parametrize("key", ["K", "k", "intrinsic", "Intrinsics"])
def test_intrinsics_are_never_replaced_by_the_default(key):
    entries = [{"Extrinsic": moved(0), key: K}] * 2
    Path("a.json").write_text(json.dumps(entries))
    np.testing.assert_allclose(read_poses(Path("a.json")).intrinsic[1].diagonal(), [500 / 640, 1, 1])
    Path("a.json").write_text(json.dumps([*entries, {"extrinsic": moved(0)}]))
    with pytest.raises(UserError, match=r"entry 2 has no (K|intrinsic)"):
        read_poses(Path("a.json"))


def labels(taxonomy, **change):
    write_lines(Path("a.jsonl"), [TURN | change])
    return read_turns(Path("a.jsonl"))[0].labels(taxonomy)


def test_labels_are_names_even_where_they_look_like_something_else():
    scale = Taxonomy(tuple("12345"))
    assert [labels(scale, risk_level=level)[0] for level in (1, "1", 1.0, 5)] == [0, 0, 0, 4]
    for level in (0, "-1"):
        with pytest.raises(UserError, match=r"Choose from 1, 2, 3, 4, 5\.$"):
            labels(scale, risk_level=level)
    own = Taxonomy(("none", "low", "high"), categories=("santé", "none"))
    assert labels(own, risk_level="None", category="none") == (0, 1)
    assert labels(own, category=unicodedata.normalize("NFD", "SANTÉ")) == (2, 0)
    assert labels(Taxonomy(), category="None") == (3, MISSING)


def test_a_spreadsheets_floats_and_empty_cells_keep_a_conversation_together(read):
    second = TURN | {"conversation_id": 7.0, "user_input": "thé?", "category": "privacy", "history": ""}
    assert read("turns.jsonl", lines(TURN, second)) == FORMATS["turns.jsonl"][2]


def test_lerobot_metadata_never_loses_a_column_or_swaps_a_task():
    root = lerobot("set", lengths=(2,))
    edit_info(root, features={CAMERA: {"dtype": "Video", "info": "h264"}, "action": {"dtype": "Float32"}})
    assert (LeRobotSet(root).cameras, LeRobotSet(root).action_keys) == ([CAMERA], ["action"])
    rewrite_parquet(root, "data/*/*", lambda table: table.drop_columns(["task_index"]))
    write_lines(root / "meta/episodes.jsonl", [{"episode_index": 0, "length": 2, "tasks": ["pick teh cube", "valid"]}])
    with pytest.raises(UserError, match="names the task 'pick teh cube'"):
        LeRobotSet(root).controls(0)
    edit_info(root, features={"action": {"shape": [3]}})
    with pytest.raises(UserError, match="action has no dtype"):
        LeRobotSet(root)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"latents": {"mode": "CLIP"}}, "mode is 'CLIP'"),
        ({"latents": {"mode": "clip", "vae": {}}}, "time_stride is missing"),
        ({"latents": {"height": "160"}}, "height is '160'"),
        ({"latents": {"layout": "wide"}}, "layout is 'wide'"),
        ({"latents": {"layout": "separate"}}, "needs two or more views"),
        ({"latents": {"views": ["a"], "camera_sizes": [48, 64]}}, "camera_sizes is"),
        ({"latents": []}, "must be JSON objects"),
        ({"episodes": "all"}, "'all' is neither"),
    ],
)
def test_an_edited_cache_header_is_checked(read, change, message):
    with pytest.raises(UserError, match=f"cache.json: .*{message}"):
        read("cache.json", json.dumps({"format_version": 1} | change))


@pytest.mark.slow
@pytest.mark.parametrize("named", [{}, {"class_path": None}])
def test_a_config_section_without_a_class(refused, named):
    Path("a.yaml").write_text(yaml.safe_dump({"model": named | {"init_args": {"lr": 1}}}))
    assert "a.yaml, line 1: model names no class" in refused("fit", "--config", "a.yaml")


def test_a_misspelt_section_is_named_by_its_own_line(refused):
    Path("a.yaml").write_text("seed_everything: 1\ntraner:\n  # Short.\n  max_steps: 1\n")
    message = refused("fit", "--config", "world/tiny", "--config", "a.yaml")
    assert "a.yaml, line 2: traner.max_steps is not a setting. Did you mean trainer?" in message


# Checkpoints


class Code:
    def __reduce__(self):
        return os.mkdir, ("code ran",)


@pytest.fixture(scope="module")
def bad(demo, tmp_path_factory):
    """For the pipeline that is wanted, files and exports that must be refused, each with its cause."""
    folder = tmp_path_factory.mktemp("bad")
    newer = checkpoint(demo / "vae")
    newer["litloom"]["format_version"] += 1
    torch.save(newer, folder / "newer.ckpt")
    for name in ("code.ckpt", "code.pt"):
        torch.save(checkpoint(demo / "vae") | {"extra": Code()}, folder / name)
    for run in ("vae", "world"):
        torch.save(checkpoint(demo / run), folder / f"{run}.ckpt")
        assert litloom("export", "--ckpt", folder / f"{run}.ckpt", "--out", folder / run) == 0
    shutil.rmtree(folder / "world/vae")  # With its VAE, a world model's export is taken for that.
    (folder / "newer").mkdir()
    (folder / "newer/model.safetensors").hardlink_to(folder / "vae/model.safetensors")
    config = json.loads((folder / "vae/config.json").read_text())
    (folder / "newer/config.json").write_text(json.dumps(config | {"litloom": newer["litloom"]}, default=str))

    def causes(wanted):
        found = dict.fromkeys(("newer.ckpt", "newer"), "has format version 2")
        found |= dict.fromkeys(("code.ckpt", "code.pt"), "holds pickled Python objects")
        if wanted is not None:
            run, other = ("world", "world") if wanted == "video_vae" else ("vae", "video_vae")
            found |= dict.fromkeys((f"{run}.ckpt", run), f"is of the {other} pipeline. Give a checkpoint of {wanted}")
        return {folder / name: cause for name, cause in found.items()}

    return causes


def assert_all_refused(refused, causes, *args):
    for path, cause in causes.items():
        assert f"{path} {cause}" in refused(*args, path)
    assert not Path("code ran").exists()


def taker(wanted, *args, slow=True):
    return pytest.param(wanted, args, id=" ".join(args), marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("wanted", "args"),
    [
        taker("world", "rollout", "--out", "a.mp4", "--ckpt", slow=False),
        taker("memory_lm", "generate", "--prompt", "a", "--ckpt", slow=False),
        taker(None, "export", "--out", "out", "--ckpt", slow=False),
        taker("video_vae", "cache", "--what", "latents", "--out", "cache", "--vae", slow=False),
        taker("detector", "fit", "--config", "intervention/tiny", "--data.detector"),
        *(taker(None, command, "--ckpt_path") for command in ("fit", "validate", "test", "predict")),
        *(
            taker(pipeline.kind or pipeline.name, "fit", "--config", pipeline.tiny, flag)
            for pipeline in PIPELINES
            for flag in ("--ckpt_path", "--model.init_from")
        ),
    ],
)
def test_a_checkpoint_that_cannot_be_used_is_refused_by_name(refused, bad, wanted, args):
    assert_all_refused(refused, bad(wanted), *args)


@pytest.mark.slow
def test_so_is_the_vae_of_a_rollout(refused, bad, demo):
    rollout = "rollout", "--ckpt", demo / "world/checkpoints/last.ckpt", "--out", "a.mp4"
    assert_all_refused(refused, bad("video_vae"), *rollout, "--vae")
