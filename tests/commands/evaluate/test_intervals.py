import itertools

import numpy as np
import pytest
from ranking import mmrv

from litloom.commands.evaluate.intervals import interval, paired_difference


def test_successes_get_wilsons_interval():
    assert interval(np.ones(20)) == pytest.approx((1, 0.8389, 1), abs=1e-4)
    assert interval(np.arange(10) < 5) == pytest.approx((0.5, 0.2366, 0.7634), abs=1e-4)


def test_other_scores_get_about_the_normal_interval():
    values = np.random.default_rng(0).random(200)
    half = 1.96 * values.std() / np.sqrt(200)
    assert interval(values) == pytest.approx(values.mean() + np.array([0, -half, half]), abs=0.002)


def test_pairing_calls_a_small_gain_on_starts_that_differ_much():
    starts = np.random.default_rng(0).random(20)
    assert paired_difference(starts + 0.01, starts)[1]
    assert not paired_difference(starts + 0.01, starts[::-1])[1]


def test_winning_every_one_of_too_few_starts_is_not_called():
    assert not paired_difference(np.ones(5), np.zeros(5))[1]
    assert paired_difference(np.ones(6), np.zeros(6))[1]


def test_equal_policies_are_seldom_called_different():
    rng = np.random.default_rng(0)
    assert np.mean([paired_difference(*rng.random((2, 10)))[1] for _ in range(200)]) < 0.08


def test_the_rank_violation_is_that_of_its_definition():
    predicted, true = np.random.default_rng(0).random((2, 7))
    worst = [0.0] * 7
    for i, j in itertools.permutations(range(7), 2):
        if (predicted[i] < predicted[j]) != (true[i] < true[j]):
            worst[i] = max(worst[i], abs(true[i] - true[j]))
    assert mmrv(predicted, true) == pytest.approx(np.mean(worst))
    assert mmrv(true**2, true) == 0
