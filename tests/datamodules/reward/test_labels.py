"""Reward and success, in the forms that data sets hold them."""

import json

import numpy as np
import pytest

from litloom.datamodules.reward.labels import read_labels, teachable
from litloom.datamodules.sources import LeRobotSet
from litloom.lit_models import UserError
from support.table import table_set

ROWS = np.arange(26)


def labels_of(tmp_path, columns, listed=None):
    def change(number, recorded):
        return {key: values for key, values in recorded.items() if "next" not in key} | columns(number)

    root = table_set(tmp_path / "set", 2, change)
    if listed is not None:
        path = root / "meta/episodes.jsonl"
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        path.write_text(
            "".join(json.dumps(row | {"success": own}) + "\n" for row, own in zip(rows, listed, strict=True))
        )
    return list(read_labels(LeRobotSet(root), [0, 1]).values())


def test_a_dense_reward_teaches_and_a_success_that_is_never_true_does_not(tmp_path):
    labels = labels_of(tmp_path, lambda _: {"next.reward": ROWS / 32, "next.success": ROWS < 0})
    assert teachable(labels) == ["reward"]
    assert np.array_equal(labels[0]["reward"], ROWS / 32)


def test_a_sparse_reward_marks_success_and_one_in_the_last_row_gets_a_picture(tmp_path):
    labels = labels_of(tmp_path, lambda number: {"next.reward": 5.0 * (ROWS == 25) * number})
    assert teachable(labels) == ["success"]
    assert [own["success"].nonzero()[0].tolist() for own in labels] == [[], [24, 25]]


@pytest.mark.parametrize("in_column", [True, False])
def test_an_episodes_success_labels_its_end_and_a_failure_all_its_rows(tmp_path, in_column):
    if in_column:
        labels = labels_of(tmp_path, lambda number: {"success": np.full(26, number == 1)})
    else:
        labels = labels_of(tmp_path, lambda _: {}, [False, True])
    assert teachable(labels) == ["success"]
    assert [own["success"].tolist() for own in labels] == [[0] * 26, [0] * 3 + [-1] * 19 + [1] * 4]


@pytest.mark.parametrize("listed", [None, [True, True]])
def test_no_labels_or_only_successes_teach_nothing(tmp_path, listed):
    assert teachable(labels_of(tmp_path, lambda _: {"next.reward": 0.0 * ROWS}, listed)) == []


def test_a_success_that_is_neither_true_nor_false_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"Episode 1 .* has no success"):
        labels_of(tmp_path, lambda _: {}, [True, None])
