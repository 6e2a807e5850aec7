from itertools import permutations

import numpy as np
import pytest
from scipy import stats

from tile_assets._src.evaluation.metrics import expected_best, graph_scores, kendall_tau
from tile_assets._src.kinds import KINDS


def test_tile_scores_on_a_worked_example():
    runtimes = np.array([150, 140, 130, 120, 110, 200, 100])
    labels = runtimes / np.array([100, 100, 100, 100, 100, 100, 125])
    assert graph_scores(KINDS["tile"].scores, labels, runtimes, np.arange(7.0)) == pytest.approx(
        {
            "top_1_slowdown": 1.5 / 0.8 - 1,
            "top_5_slowdown": 1.1 / 0.8 - 1,
            "top_10_slowdown": 0,
            "kaggle_score": 2 - 110 / 100,
        }
    )


def test_ties_score_as_the_mean_over_every_way_to_break_them():
    rng = np.random.default_rng(0)
    for _ in range(60):
        costs, predictions, count = (
            rng.random(6),
            rng.integers(3, size=6).astype(float),
            rng.integers(1, 8),
        )
        bests = [
            costs[np.lexsort((lots, predictions))[:count]].min() for lots in permutations(range(6))
        ]
        assert expected_best(costs, predictions, count) == pytest.approx(np.mean(bests))


def test_a_constant_prediction_gains_nothing_from_config_zero_being_best():
    assert expected_best(np.array([0.0, 3, 6]), np.zeros(3), 1) == 3


def test_kendall_tau_agrees_with_scipy():
    rng = np.random.default_rng(0)
    for size, levels in [(2, 10**9), (9, 3), (100, 5), (257, 10**9), (20_000, 500)] * 4:
        runtimes, predictions = rng.integers(levels, size=size), rng.integers(levels, size=size) / 7
        assert kendall_tau(runtimes, predictions) == pytest.approx(
            stats.kendalltau(runtimes, predictions).statistic
        )
    assert kendall_tau(np.array([1, 2, 3, 4]), np.array([1.0, 3, 2, 4])) == pytest.approx(4 / 6)
    assert kendall_tau(np.array([1, 2]), np.zeros(2)) == 0
    assert kendall_tau(np.array([5, 5]), np.arange(2.0)) is None
