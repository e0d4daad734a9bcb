"""Corpora as people save them, and the windows that are cut from them."""

import json
import os
import pickle
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from litloom.datamodules import TextDataModule
from litloom.datamodules.memory_lm import corpus
from litloom.datamodules.memory_lm.recall import RecallTask
from litloom.datamodules.memory_lm.windows import DocumentLoader
from litloom.lit_models.memory_lm.common import tokens
from litloom.lit_models.memory_lm.common.tokens import Tokenizer


def read(path):
    found = corpus.Corpus(Path(path), Tokenizer(None), 256, Path("cache"))
    return [[part.tolist() for part in found.read(n, 0, length)] for n, length in enumerate(found.lengths)]


def numbered(lengths):
    """Documents whose tokens are 1000·document + position."""
    lines = (json.dumps({"input_ids": list(range(1000 * n, 1000 * n + length))}) for n, length in enumerate(lengths))
    Path("set.jsonl").write_text("\n".join(lines))
    return "set.jsonl"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "é b\nc"),
        ("a.json", '{\n  "text": "é b\\nc"\n}'),
        ("a b.TXT", "\ufeffé b\r\nc"),
        ("a.jsonl", '\ufeff\r\n{"Text": "é b\\nc", "id": 3, "labels": null}\r\n\r\n'),
        ("a.json", '[\n{"input_ids": [0, 195, 169, 32, 98, 10, 99], "attention_mask": [0, 1, 1, 1, 1, 1, 1]}\n]'),
    ],
)
def test_every_form_gives_the_same_tokens(name, content):
    Path("set").mkdir()
    Path("set", name).write_bytes(content.encode())
    assert read("set") == read(f"set/{name}") == [[list("é b\nc".encode())] * 2]


def test_labels_stay_aligned():
    Path("a.jsonl").write_text('{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}\n{"text": "ab"}')
    assert read("a.jsonl") == [[[1, 2, 3], [-100, -100, 3]], [[97, 98], [97, 98]]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "a.txt is empty"),
        ("a.jsonl", b"", "a.jsonl is empty"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", b'{"text": "ab"}\n{"input_ids": [1, 256]}', "line 2: input_ids has the token id 256"),
        ("a.jsonl", b'{"input_ids": [1, -100]}', "line 1: input_ids has the token id -100"),
        ("a.jsonl", b'{"input_ids": [[1, 2]]}', "flat list"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1]}', "2 input_ids and 1 labels"),
        ("a.jsonl", b'\n{"content": "ab"}', "line 2: has neither"),
        ("a.jsonl", b'{"text": "ab"}\n{"text": "a', "line 2: not valid JSON"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1, -100]}', "nothing to predict"),
        ("a.jsonl", b'{"text": "a"}', "nothing to predict"),
    ],
)
def test_a_fault_is_named_and_leaves_no_token_file(name, content, message, refused):
    Path(name).write_bytes(content)
    assert message in refused("fit", "--config", "memory_lm/tiny", "--data.path", name, "--data.cache_dir", "cache")
    assert len(list(Path("cache").glob("*.tokens"))) == (message == "nothing to predict")


def test_a_file_is_tokenised_once_until_it_changes_and_is_never_pickled(monkeypatch):
    Path("a.txt").write_text("x" * 100_000)
    first = corpus.Corpus(Path("a.txt"), Tokenizer(None), 256, Path("cache"))
    assert isinstance(first.tokens, np.memmap)
    assert len(pickle.dumps(first)) < 2000
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "documents", None)
        assert read("a.txt")[0][0] == [120] * 100_000
    before = Path("a.txt").stat()
    Path("a.txt").write_text("y" * 100_000)
    os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read("a.txt")[0][0][0] == 121


@pytest.mark.downloads
def test_tokenising_in_pieces_equals_tokenising_whole(monkeypatch):
    tokenizer = Tokenizer("distilbert/distilgpt2")
    text = "".join(np.random.default_rng(0).choice(["the", " ", " ", "\n", "é", "'s", ".", "12", "night"], 5000))
    monkeypatch.setattr(tokens, "PIECE_CHARACTERS", 100)
    assert tokenizer.encode(text) == tokenizer.backend.encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("seed", range(10))
def test_rows_follow_their_documents_and_a_pass_predicts_every_token(seed):
    rng = np.random.default_rng(seed)
    lengths, rows = [40, *rng.integers(2, 40, rng.integers(4))], int(rng.integers(1, 4))
    batches = list(TextDataModule(numbered(lengths), window=6, batch_size=rows, val_fraction=0).train_dataloader())
    windows = [
        [ids[real].tolist() for ids, real in zip(b["input_ids"], b["attention_mask"], strict=True)] for b in batches
    ]
    predicted = {token for step in windows for window in step for token in window[1:]}
    assert predicted == {1000 * n + t for n, length in enumerate(lengths) for t in range(1, length)}
    for batch in batches:
        assert batch["in_order"]
        assert batch["start"].tolist() == (batch["input_ids"][:, 0] % 1000).tolist()
        assert (batch["labels"][~batch["attention_mask"]] == -100).all()
    for before, after in pairwise(windows):
        for a, b in zip(before, after, strict=True):
            assert b[0] == a[-1] or (b[0] % 1000 == 0 and a[-1] % 1000 == lengths[a[-1] // 1000] - 1)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_evaluation_predicts_each_held_out_token_once_in_equally_many_batches(world):
    lengths = [9, 30, 3, 4, 2, 14, 5]
    windows = TextDataModule(test_path=numbered(lengths), window=6).test_dataloader().windows
    ranks = [list(DocumentLoader(windows, 2, rank, world)) for rank in range(world)]
    assert {len(batches) for batches in ranks} == {len(DocumentLoader(windows, 2, 0, world))}
    labels = [b["labels"][:, 1:].flatten().tolist() for batches in ranks for b in batches if "filler" not in b]
    expected = [1000 * n + t for n, length in enumerate(lengths) for t in range(1, length)]
    assert sorted(token for part in labels for token in part if token != -100) == expected


def test_the_end_is_held_out_and_short_examples_are_shuffled():
    data = TextDataModule(numbered([100]), window=200, val_fraction=0.1)
    assert next(iter(data.val_dataloader()))["input_ids"].tolist() == [list(range(90, 100))]
    assert next(iter(data.test_dataloader()))["input_ids"].tolist() == [list(range(80, 90))]
    batch = next(iter(data.train_dataloader()))
    assert (batch["input_ids"].max(), batch["in_order"]) == (79, False)


@pytest.mark.parametrize(("lengths", "held"), [([100, 100], [[1, 80, 100]]), ([5] * 20, [[18, 0, 5], [19, 0, 5]])])
def test_the_share_that_is_held_out_is_of_the_tokens(lengths, held):
    assert TextDataModule(numbered(lengths), window=8, val_fraction=0.1).val_dataloader().windows.spans.tolist() == held


def test_each_answer_was_shown_exactly_sixteen_windows_earlier_and_never_since():
    task = RecallTask(16, 256)
    ids, labels = task.read(5, 0, task.length)
    (answers,) = (labels != -100).nonzero()
    assert len(answers) == 128
    for place in answers:
        (shown,) = (ids[: place - 1] == ids[place - 1]).nonzero()[0]
        assert (ids[shown + 1], place // 17 - shown // 17) == (labels[place], 16)
    assert not np.array_equal(task.read(6, 0, task.length)[0], ids)
