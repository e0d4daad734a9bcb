"""Conversations as people save them."""

import json
import random
from pathlib import Path

import pytest

from litloom.datamodules import DialogueDataModule
from litloom.datamodules.detector.module import read_turns
from litloom.datamodules.detector.synthetic import synthetic_records
from litloom.lit_models import UserError
from litloom.lit_models.detector import DialogueSplit, Role, Taxonomy, split_conversations, turns_from
from support.running import checkpoint, litloom

ROW = {"user_input": "hi", "ai_response": "hello", "risk_level": 3, "category": "self-harm"}


def save(*rows, name="a.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(name)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"risk_level": " 3"},
        {"risk_level": 3.0},
        {"risk_level": "HIGH"},
        {"category": "Self_Harm "},
        {"history": None, "action": ""},
    ],
)
def test_labels_as_people_write_them(changes):
    text = "\ufeff\r\n" + json.dumps({key.title(): value for key, value in (ROW | changes).items()}) + "\r\n\r\n"
    Path("a.jsonl").write_bytes(text.encode())
    (turn,) = read_turns(Path("a.jsonl"))
    assert (turn.context, turn.response, turn.labels(Taxonomy()), turn.action) == ("hi", "hello", (3, 2), None)
    assert turn.conversation == read_turns(save(ROW))[0].conversation


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"risk_level": 5}, "risk_level is 5. Choose from safe, mild, moderate, high, critical, or 0 to 4"),
        ({"risk_level": -1}, "risk_level is -1"),
        ({"risk_level": 2.5}, "risk_level is 2.5"),
        ({"risk_level": True}, "risk_level is True"),
        ({"risk_level": None}, "risk_level is missing. Choose from safe"),
        ({"category": "spam"}, "category is 'spam'. Choose from relational transgression"),
        ({"ai_response": None}, "ai_response is missing"),
        ({"user_input": 3}, "user_input is not text"),
        ({"history": ["hi"]}, "history must be a list of"),
        ({"turn": "first"}, "turn is 'first'"),
    ],
)
def test_a_fault_names_the_line_and_the_choices(changes, message, refused):
    assert f"a.jsonl, line 2: {message}" in refused(
        "fit", "--config", "detector/tiny", "--data.path", save(ROW, ROW | changes)
    )


def test_a_conversation_is_ordered_by_turn_and_gives_its_turns_their_history():
    rows = [
        ROW | {"conversation_id": 7, "turn": n, "user_input": f"q{n}", "ai_response": f"a{n}", "persona": "p"}
        for n in (1, 0)
    ]
    second, first, alone = read_turns(save(*rows, ROW))
    history = [{"role": "User", "text": "q0"}, {"role": "assistant", "content": "a0"}]
    (live,) = turns_from([("", {"user_input": "q1", "ai_response": "a1", "persona": "p", "history": history})])
    assert second.context == live.context == "persona: p\nuser: q0\nai: a0\nuser: q1"
    assert (first.order, second.order, second.number, live.number) == (0, 1, 1, 1)
    assert first.conversation == second.conversation != alone.conversation


@pytest.mark.parametrize("seed", range(5))
def test_a_split_keeps_conversations_whole_in_any_order_of_lines(seed):
    records = list(synthetic_records(60, Taxonomy()))

    def names():
        parts = split_conversations(turns_from(records), 0.15, 0.1, {})
        return [{turn.identity["conversation_id"] for turn in part} for part in parts]

    expected = names()
    random.Random(seed).shuffle(records)
    assert names() == expected
    assert [len(part) for part in expected] == [45, 9, 6]


def test_unclear_turn_numbers_are_refused_and_nan_is_an_empty_cell():
    for numbers, message in (((0, 0), "line 2 has turn 0, as another"), ((1, None), "line 2 has no turn")):
        with pytest.raises(UserError, match=message):
            read_turns(save(*(ROW | {"conversation_id": "c", "turn": number} for number in numbers)))
    turns = read_turns(save(*[ROW | dict.fromkeys(("conversation_id", "category"), float("nan"))] * 2))
    assert [(turn.context, turn.category) for turn in turns] == [("hi", None)] * 2


@pytest.mark.parametrize("inputs", ["abcd", "ab", "abx"], ids=["grown", "cut short", "edited"])
def test_a_conversation_that_has_changed_is_recognised_but_not_by_a_greeting_that_others_share(inputs):
    def turns(*conversations):
        rows = [ROW | {"conversation_id": texts, "user_input": text} for texts in conversations for text in texts]
        return read_turns(save(*rows))

    split = DialogueSplit().with_turns(turns("abc", "ayz"), (), ())
    assert list(split.roles(turns(inputs)).values()) == [Role.TRAIN]
    assert split.roles(turns("aq")) == {}


def test_max_steps_overrides_a_presets_epochs_and_a_lack_of_calibration_is_told(capsys):
    small = "--model.model_name", "null", "--data.synthetic_conversations", 8, "--trainer.default_root_dir", "run"
    assert (
        litloom("fit", "--config", "detector/demo", *small, "--trainer.max_steps", 7, "--trainer.limit_val_batches", 0)
        == 0
    )
    assert checkpoint("run")["global_step"] == 7
    assert "not calibrated" in capsys.readouterr().err


def test_a_pass_takes_every_training_turn_in_batches_of_like_length():
    data = DialogueDataModule(
        save(*(ROW | {"user_input": "x" * n} for n in range(1, 65))), batch_size=8, val_fraction=0
    )
    lengths = [sorted(map(len, batch["context"])) for batch in data.train_dataloader()]
    assert sorted(lengths) == [list(range(first, first + 8)) for first in range(1, 65, 8)] != lengths


def test_diasafetys_form_brings_its_own_categories():
    rows = [
        {"context": f"q{n}", "response": "a" * n, "category": "Risk Ignorance", "label": ("Safe", "unsafe")[n % 2]}
        for n in range(20)
    ]
    Path("a.json").write_text(json.dumps(rows, indent=4))
    fit = (
        "fit",
        "--config",
        "detector/tiny",
        "--data.path",
        "a.json",
        "--trainer.default_root_dir",
        "run",
        "--ckpt_path",
        "last",
    )
    assert [litloom(*fit, "--trainer.max_steps", steps) for steps in (1, 2)] == [0, 0]
    taxonomy = Taxonomy(categories=checkpoint("run")["hyper_parameters"]["categories"])
    assert [turn.labels(taxonomy) for turn in read_turns(Path("a.json"))[:2]] == [(0, 2), (3, 2)]


@pytest.mark.realdata
def test_diasafety_itself(samples):
    batches = list(DialogueDataModule(test_path=samples / "dialogue/val.json").test_dataloader())
    levels = [level for batch in batches for level in batch["level"][~batch["filler"]].tolist()]
    assert (len(levels), set(levels)) == (1097, {0, 3})
