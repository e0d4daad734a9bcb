"""The moments that a reward model is given."""

import numpy as np
import pytest
import torch

from litloom.datamodules.clips import Span
from litloom.datamodules.loader import SampleKey
from litloom.datamodules.reward import moments
from litloom.datamodules.reward.episodes import LabelledEpisodes
from litloom.datamodules.reward.moments import JudgedEpisodes, Moments, TrainingMoments

SPANS = [Span(0, 0, 250), Span(1, 10, 15)]
ONLY_SUCCESS = 101


def numbered_frames(episode, view, start, stop):
    """A picture shows its row in red, its episode in green, and its camera in blue."""
    return (np.full((12, 16, 3), (row, episode, int(view)), np.uint8) for row in range(start, stop))


def numbered(labels=("reward", "success")):
    rows = np.arange(250)
    own = {"reward": rows.astype(np.float32), "success": (rows == ONLY_SUCCESS).astype(np.int8)}
    return Moments(LabelledEpisodes(["3", "7"], {}, {0: own, 1: own}, numbered_frames), SPANS, labels, side=8)


def test_a_rows_label_goes_with_the_picture_after_its_action_in_every_camera():
    batch = JudgedEpisodes(numbered())[[SampleKey(0, None), SampleKey(1, None)]]
    row, episode, camera = batch["pictures"][:, :, :, 0, 0].long().unbind(dim=3)
    assert torch.equal(row, 1 + batch["reward"].long()[..., None].expand_as(row))
    assert episode.flatten(1).unique(dim=1).tolist() == [[0], [1]]
    assert camera.flatten(0, 1).unique(dim=0).tolist() == [[3, 7]]
    assert batch["reward"][1, batch["mask"][1]].tolist() == [10, 11, 12, 13]


def test_within_the_memorys_limit_a_success_of_one_row_is_kept(monkeypatch):
    monkeypatch.setattr(moments, "MOST_BYTES", 20 * 2 * 8 * 8 * 3)
    few = numbered()
    assert len(few.pictures) <= 20
    assert few.values["reward"][few.values["success"] == 1].tolist() == [ONLY_SUCCESS]


def test_a_rare_success_is_drawn_more_often():
    data = TrainingMoments(numbered(["success"]))
    batch = data[[SampleKey(draw % len(data), draw) for draw in range(800)]]
    assert batch["success"].float().mean() == pytest.approx(1 / moments.DRAWS_FOR_A_SUCCESS, abs=0.02)
