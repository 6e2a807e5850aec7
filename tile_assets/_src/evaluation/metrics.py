"""The scores of one graph. Lower predictions mean faster, and NaN means not ranked."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tile_assets._src.utils.numbers import Floats, Ints

HIGHER_IS_BETTER = ("kaggle_score", "kendall_tau")


def direction(name: str) -> str:
    return "higher is better" if name in HIGHER_IS_BETTER else "lower is better"


def value_range(name: str) -> tuple[float, float]:
    """Return the lowest and the highest value that a score can have."""
    return {"kendall_tau": (-1, 1), "kaggle_score": (-math.inf, 1)}.get(name, (0, math.inf))


def graph_scores(
    names: Sequence[str], labels: Floats, runtimes: Ints, predictions: Floats
) -> dict[str, float | None]:
    def slowdown(costs: Floats, count: int) -> float:
        return expected_best(costs / costs.min() - 1, predictions, count)

    scores: dict[str, Callable[[], float | None]] = {
        **{f"top_{count}_slowdown": partial(slowdown, labels, count) for count in (1, 5, 10, 100)},
        "kaggle_score": lambda: 1 - slowdown(runtimes.astype(np.float64), 5),
        "kendall_tau": lambda: kendall_tau(runtimes, predictions),
    }
    return {name: scores[name]() for name in names}


def expected_best(costs: Floats, predictions: Floats, count: int) -> float:
    """Return the lowest cost among the `count` ranked first, averaged over every way to break ties.

    Breaking them by position would favour config 0, which is nearly always a good one.
    """
    ranked = ~np.isnan(predictions)
    costs, predictions = costs[ranked], predictions[ranked]
    if len(costs) <= count:
        return float(costs.min())
    last = np.partition(predictions, count - 1)[count - 1]
    ahead = costs[predictions < last]
    tied = np.minimum(np.sort(costs[predictions == last]), ahead.min(initial=np.inf))
    # The chance that the places left go to none of the 1, 2, … best of the tied configs.
    remaining = np.arange(len(tied), 1, -1)
    missed = np.cumprod(np.maximum(remaining - (count - len(ahead)), 0) / remaining)
    return float(tied[0] + missed @ np.diff(tied))


def kendall_tau(runtimes: Ints, predictions: Floats) -> float | None:
    """Return Kendall's tau-b: None if all runtimes are equal, and 0 if all predictions are."""
    truth, guess = (np.unique(values, return_inverse=True)[1] for values in (runtimes, predictions))
    pairs = len(truth) * (len(truth) - 1) // 2
    tied_truth, tied_guess, tied_both = map(_tied_pairs, (truth, guess, truth * len(truth) + guess))
    if tied_truth == pairs or np.isnan(predictions).any():
        return None
    if tied_guess == pairs:
        return 0.0
    discordant = _inversions(guess[np.lexsort((guess, truth))])
    surplus = pairs - tied_truth - tied_guess + tied_both - 2 * discordant
    return surplus / math.sqrt((pairs - tied_truth) * (pairs - tied_guess))


def _tied_pairs(values: Ints) -> int:
    counts = np.unique(values, return_counts=True)[1]
    return int((counts * (counts - 1) // 2).sum())


def _inversions(ranks: Ints) -> int:
    """Count the pairs that are out of order, each at the highest bit in which the two differ."""
    total = 0
    for bit in reversed(range(int(ranks.max()).bit_length())):
        prefix, ones = ranks >> (bit + 1), (ranks >> bit) & 1
        before = np.cumsum(ones) - ones
        before -= before[np.searchsorted(prefix, prefix)]
        total += int(before[ones == 0].sum())
        ranks = ranks[np.argsort(ranks >> bit, kind="stable")]
    return total
