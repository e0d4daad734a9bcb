"""Text and conversations that have trained a model, or chosen it, are not held out later, however the data changes."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from litloom.datamodules import DialogueDataModule, InterventionDataModule, TextDataModule
from litloom.datamodules.memory_lm import shingles
from litloom.lit_models import KNNLM, InterventionPolicy, MemoryLM, MemoryTransformer, RiskDetector, UserError
from litloom.lit_models.detector.split import DialogueSplit, Role
from litloom.lit_models.detector.turns import turns_from
from support.running import litloom, plain_trainer

RELEASED = Path(__file__).parents[1] / "released/v1_0.2"


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def language_model(**settings):
    sizes = {"vocab_size": 4096, "hidden_size": 4, "num_heads": 1, "num_layers": 1, "window": 64}
    return MemoryLM(MemoryTransformer(**sizes), replay_capacity=1, **settings)


def texts(documents, name="text.jsonl"):
    return write(name, [{"input_ids": list(document)} for document in documents])


def token_sets(model, **settings):
    """The tokens that are trained, validated and tested on. The model then records the split, as training would."""
    data = TextDataModule(**settings)
    data.module = model
    data.setup("fit")
    parts = data.train_dataloader().data, data.val_dataloader().windows, data.test_dataloader().windows
    model.split.add(data)
    return [{token for span in part.spans for token in part.source.read(*span)[0].tolist()} for part in parts]


def changed(pieces, rng):
    """Shuffle the pieces, join some into one document, repeat one and drop another."""
    rng.shuffle(pieces)
    documents = [[]]
    for piece in pieces[1:]:
        if rng.random() < 0.4:
            documents.append([])
        documents[-1] += piece
    documents = [document for document in documents if document]
    return [*documents, documents[0]]


@pytest.mark.parametrize("seed", range(4))
def test_a_passage_keeps_its_role_wherever_it_moves(seed, monkeypatch):
    """Every token id occurs in one piece only, so the ids show exactly which text each part has."""
    monkeypatch.setattr(shingles, "BLOCK", 500)
    rng = random.Random(seed)
    model = language_model()
    trained = set()
    validated = set()
    for count in (10, 14, 40):
        path = texts(changed([list(range(100 * n, 100 * n + 100)) for n in range(count)], rng))
        train, val, test = token_sets(model, path=path, val_fraction=0.2)
        trained |= train
        validated |= val
        assert val
        assert test
        assert len((val | test) & trained) < 4  # A cut can leave a scrap of a piece that is too short to recognise.
        assert not test & validated
        assert token_sets(model, path=path, val_fraction=0.2) == [train, val, test]


def test_a_little_more_text_leaves_the_held_out_parts_as_they_were_and_a_template_hides_nothing():
    def documents(numbers):
        return [[*range(4000, 4050), n, n] for n in numbers]

    model = language_model()
    _, val, test = token_sets(model, path=texts(documents(range(40))))
    assert token_sets(model, path=texts(documents(range(44, -1, -1))))[1:] == [val, test]
    _, val, test = token_sets(model, path=texts(documents(range(100, 140))))
    assert (min(val), min(test)) == (138, 136)


def test_a_validation_file_in_the_training_folder_neither_trains_nor_tests():
    Path("set").mkdir()
    texts([range(200)], "set/a.jsonl")
    train, val, test = token_sets(language_model(), path="set", val_path=texts([range(200, 300)], "set/b.jsonl"))
    assert [train, val, test] == [set(range(190)), set(range(200, 300)), set(range(190, 200))]


def conversations(numbers, name="turns.jsonl"):
    return write(name, [{"user_input": f"q{n}", "ai_response": "a", "risk_level": n % 5, "id": n} for n in numbers])


def parts_of(data):
    if isinstance(data, InterventionDataModule):
        return [{turn.identity["id"] for turn in data.turns[part]} for part in ("train", "val", "test")]
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    if isinstance(data, DialogueDataModule):
        return [{turn.identity["id"] for turn in loader.data.turns} for loader in loaders]
    windows = loaders[0].data, loaders[1].windows, loaders[2].windows
    return [{int(part.source.read(*span)[0][0]) for span in part.spans} for part in windows]


def trained(module, data, name, steps=1, **resuming):
    trainer = plain_trainer(max_steps=steps, limit_val_batches=0)
    trainer.fit(module, data, **resuming)
    trainer.save_checkpoint(name)
    return parts_of(data)


def policy(**settings):
    return InterventionPolicy(state_hidden=4, bc=False, n_rollout_steps=16, batch_size=16, n_epochs=1, **settings)


@pytest.mark.filterwarnings("ignore::litloom.lit_models.core.errors.LitloomWarning")
@pytest.mark.parametrize("pipeline", ["memory_lm", "detector", "intervention"])
def test_a_resume_and_init_from_keep_the_split_as_the_data_grows(pipeline):
    def data(count):
        numbers = random.Random(count).sample(range(count), count)
        if pipeline == "memory_lm":
            return TextDataModule(texts([[n] * 5 for n in numbers]))
        if pipeline == "detector":
            return DialogueDataModule(conversations(numbers))
        return InterventionDataModule(conversations(numbers), "detector.ckpt")

    make = {"memory_lm": language_model, "detector": RiskDetector, "intervention": policy}[pipeline]
    runs = []
    if pipeline == "intervention":
        runs.append(trained(RiskDetector(), DialogueDataModule(conversations(range(40))), "detector.ckpt"))
    runs.append(first := trained(make(), data(60), "first.ckpt"))
    runs.append(resumed := trained(make(), data(66), "resumed.ckpt", steps=2, ckpt_path="first.ckpt"))
    assert resumed[1:] == first[1:]
    assert litloom("export", "--ckpt", "resumed.ckpt", "--out", "export") == 0
    runs.append(last := trained(make(init_from="export"), data(300), "last.ckpt"))
    assert last[1] > first[1]
    assert last[2] > first[2]
    for number, (_, val, test) in enumerate(runs):
        for train_before, val_before, _ in runs[: number + 1]:
            assert not (val | test) & train_before
            assert not test & val_before


def test_with_a_validation_file_the_detector_tests_on_other_conversations():
    data = DialogueDataModule(conversations(range(60)), val_path=conversations(range(20), "val.jsonl"))
    train, val, test = parts_of(data)
    assert (len(train), val, len(test)) == (28, set(range(20)), 6)
    assert not (train | val) & test
    assert not train & val


@pytest.mark.parametrize("pipeline", ["memory_lm", "detector"])
def test_a_validation_file_that_has_moved_is_not_taken_for_test_data(pipeline):
    if pipeline == "memory_lm":
        path = texts([[n] * 5 for n in range(40)])
        val_path = texts([[n] * 5 for n in range(40, 50)], "val.jsonl")
    else:
        path = conversations(range(40))
        val_path = conversations(range(40, 50), "val.jsonl")
    data = "--data.path", path, "--data.val_path", val_path
    run = "--trainer.max_steps", 1, "--trainer.default_root_dir", "run"
    assert litloom("fit", "--config", f"{pipeline}/tiny", *data, *run) == 0
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt") == 0
    scores = Path("run/test_metrics.json").read_text()
    Path(val_path).rename("moved.jsonl")
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt", "--data.val_path", "moved.jsonl") == 0
    assert Path("run/test_metrics.json").read_text() == scores


def test_conversations_keep_their_roles_when_they_are_written_another_way():
    def talk(number):
        return [("Hello", "Hi"), (f"What is {number}?", "A number."), ("Thanks", "Welcome")]

    def turns(records):
        return turns_from(("", record) for record in records)

    grouped = [
        turns({"conversation_id": n, "user_input": asked, "ai_response": reply} for asked, reply in talk(n))
        for n in range(3)
    ]
    split = DialogueSplit.from_header(DialogueSplit().with_turns(*grouped).header())
    for number, role in enumerate(Role):
        history = []
        for place, (asked, reply) in enumerate(talk(number)):
            lone = turns([{"history": history, "user_input": asked.upper(), "ai_response": f"{reply} "}])
            assert list(split.roles(lone).values()) == [role if place else Role.TRAIN]
            history += [{"role": "user", "text": asked}, {"role": "ai", "text": reply}]
    new = turns({"conversation_id": 7, "user_input": asked, "ai_response": reply} for asked, reply in talk(7))
    assert split.roles(new) == {}


def test_test_refuses_to_score_the_validation_data_unless_it_is_asked_to():
    path = conversations(range(2))
    with pytest.raises(UserError, match=r"--data\.test_path"):
        DialogueDataModule(path).test_dataloader()
    with pytest.warns(UserWarning, match="scores the validation data"):
        train, val, test = parts_of(DialogueDataModule(path, test_fraction=0))
    assert val == test != train


@pytest.mark.parametrize("name", ["detector", "intervention"])
def test_a_released_checkpoint_is_tested_on_its_validation_data_and_says_so_once(name, capsys):
    where = "--ckpt_path", RELEASED / f"{name}.ckpt", "--trainer.default_root_dir", "run"
    assert litloom("test", *where) == 0
    assert capsys.readouterr().err.count("scores the validation data") == 1
    score = "loss" if name == "detector" else "reward"
    found = json.loads(Path("run/test_metrics.json").read_text())[f"test/{score}"]
    assert found == pytest.approx(json.loads((RELEASED / "scores.json").read_text())[name], rel=1e-4)


def test_a_released_language_model_keeps_its_split_and_holds_nothing_out_of_a_text_that_has_changed():
    def data_for(text):
        Path("book.txt").write_text(text)
        saved = torch.load(RELEASED / "knn_lm.ckpt")
        arguments = saved["datamodule_hyper_parameters"]
        arguments |= {"path": str(Path("book.txt").absolute()), "window": 100, "max_train_windows": None}
        saved["TextDataModule"]["items"] = 9
        data = TextDataModule(arguments["path"], window=100, val_fraction=0.2)
        torch.save(saved, "released.ckpt")
        data.module = KNNLM.from_pretrained("released.ckpt")
        return data

    text = "".join(np.random.default_rng(0).choice(list("abcdef"), 1000))
    data = data_for(text)
    assert data.train_dataloader().data.spans.tolist() == [[0, 0, 800]]
    with pytest.warns(UserWarning, match="scores the validation data"):
        assert data.test_dataloader().windows.spans.tolist() == [[0, 800, 1000]]
    with pytest.warns(UserWarning, match="no validation"), pytest.warns(UserWarning, match=r"since version 0\.2"):
        assert data_for("new " * 100 + text).val_dataloader() == []
